// Sorting rows into groups of one expert each, which the matmul kernels take as their batches.
#include "bad_index.cuh"
#include "matmul.cuh"

namespace tp {

// A choice is an element of the experts, and each `sharing` of them take one row of x. A group has
// up to `height`. The steps lead to the next row of a and of c, and to the next expert's b.
struct Routing {
  int64 count, sharing, num_experts, height, groups, a_step, b_step, c_step;

  TP_DEVICE Group group(int64 expert, int64 a_row, int64 c_row, int64 rows) const {
    const int64 first_row = height - rows;
    return {first_row, (a_row - first_row) * a_step, expert * b_step, (c_row - first_row) * c_step};
  }
};

// With few choices, each is a group, and its row stays where it is. A bad one takes expert 0.
template <class Index>
__global__ void __launch_bounds__(kThreads)
    group_singly(Group* groups, const Index* experts, IndexChecker checker, Routing routing,
                 StridedIndexer<1> indexer) {
  const int64 n = thread_number();
  if (n >= routing.count) return;
  const uint64 expert = experts[indexer.at(n).of[0]];
  const bool is_good = checker.accepts(expert, routing.num_experts, kIsSigned<Index>);
  groups[n] = routing.group(is_good ? expert : 0, n / routing.sharing, n, 1);
}

// Calls `visit` on this thread's share of the choices of this block's expert. Checked experts hold
// `num_experts` for a bad one, which counts as 0.
template <class Index, class Visit>
TP_DEVICE void each_own_choice(const Index* experts, const Routing& routing, Visit visit) {
  for (int64 n = threadIdx.x; n < routing.count; n += kThreads) {
    const int64 expert = experts[n];
    if ((expert < routing.num_experts ? expert : 0) == blockIdx.x) visit(n);
  }
}

// A block for each expert.
template <class Index>
__global__ void __launch_bounds__(kThreads)
    count_choices(int64* loads, const Index* experts, Routing routing) {
  int64 own = 0;
  each_own_choice(experts, routing, [&](int64) { ++own; });
  own = reduce_group(own, kThreads, Plus{});
  if (threadIdx.x == 0) loads[blockIdx.x] = own;
}

// A block for each expert. It gives each choice its place among the sorted rows, and each place its
// row of x. The last block also empties the groups that are left over.
template <class Index>
__global__ void __launch_bounds__(kThreads)
    group_choices(Group* groups, int64* places, int64* sources, const int64* loads,
                  const Index* experts, Routing routing) {
  __shared__ int64 of_thread[kThreads];
  const int64 height = routing.height, load = loads[blockIdx.x];
  int64 first = 0, first_group = 0, own = 0;
  for (int64 expert = threadIdx.x; expert < blockIdx.x; expert += kThreads) {
    first += loads[expert], first_group += (loads[expert] + height - 1) / height;
  }
  first = reduce_group(first, kThreads, Plus{});
  first_group = reduce_group(first_group, kThreads, Plus{});

  each_own_choice(experts, routing, [&](int64) { ++own; });
  of_thread[threadIdx.x] = own;
  __syncthreads();
  int64 place = first;
  for (int thread = 0; own > 0 && thread < threadIdx.x; ++thread) place += of_thread[thread];
  each_own_choice(experts, routing, [&](int64 n) {
    places[n] = place;
    sources[place++] = n / routing.sharing;
  });

  const bool is_last = blockIdx.x == routing.num_experts - 1;
  const int64 own_groups = is_last ? routing.groups - first_group : (load + height - 1) / height;
  for (int64 g = threadIdx.x; g < own_groups; g += kThreads) {
    const int64 done = lesser(g * height, load), row = first + done;
    groups[first_group + g] = routing.group(blockIdx.x, row, row, lesser(height, load - done));
  }
}

}  // namespace tp
