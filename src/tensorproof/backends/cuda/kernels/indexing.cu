// Gathering, and scattering in a fixed order. A bad index is never used as an address.
#include "bad_index.cuh"
#include "strided_indexing.cuh"

namespace tp {

// T is the unsigned integer of the elements' size. The indexer is over the output, the source
// without its indexed axis, and the indices. A bad index gives zeros.
template <class T, class Index>
__global__ void __launch_bounds__(kThreads)
    gather(T* out, const T* x, const Index* indices, IndexChecker checker, int64 size,
           int64 axis_step, PackIndexer<3> indexer) {
  constexpr int V = kPack<T>;
  Offsets<3> at;
  const PackMask live = indexer.place<V>(at);
  if (!live) return;
  x += at.of[1];
  indices += at.of[2];
  Pack<T> taken{};
  if (indexer.steps[2] == 0) {
    const uint64 index = *indices;
    if (checker.accepts(index, size, kIsSigned<Index>)) {
      taken = load<V>(x + int64(index) * axis_step, live, indexer.steps[1]);
    }
  } else {
    const auto chosen = load<V>(indices, live, indexer.steps[2]);
    taken = make_pack<T, V>([&](int j) {
      const bool is_good = has(live, j) && checker.accepts(chosen[j], size, kIsSigned<Index>);
      return is_good ? x[int64(chosen[j]) * axis_step + j * indexer.steps[1]] : T(0);
    });
  }
  store(out + at.of[0], taken, live);
}

// A bad index becomes `size`, which sorts after every good one.
template <class Index>
__global__ void __launch_bounds__(kThreads)
    check_indices(uint64* out, const Index* indices, IndexChecker checker, int64 count, int64 size,
                  StridedIndexer<1> indexer) {
  const int64 n = thread_number();
  if (n >= count) return;
  const uint64 index = indices[indexer.at(n).of[0]];
  out[n] = checker.accepts(index, size, kIsSigned<Index>) ? index : size;
}

// For each of `targets`, the first of the sorted indices that is not below it.
template <class Index>
__global__ void __launch_bounds__(kThreads)
    find_runs(int64* starts, const Index* sorted, int64 count, int64 targets) {
  const int64 target = thread_number();
  if (target >= targets) return;
  int64 low = 0, high = count;
  while (low < high) {
    const int64 middle = (low + high) / 2;
    if (sorted[middle] < Index(target)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[target] = low;
}

// One thread owns each output pack and adds its run of values in the indices' own order, so there
// are no atomics. The indexer is over the output, x, the values without their indexed axis, and
// `starts`. Without an x, the sums start from zero.
template <class T>
__global__ void __launch_bounds__(kThreads)
    add_runs(T* out, const T* x, const T* values, const int64* starts, const int64* order,
             int64 axis_step, PackIndexer<4> indexer) {
  using Total = If<kIsFloat<T>, double, uint64>;
  constexpr int V = kPack<T>;
  Offsets<4> at;
  const PackMask live = indexer.place<V>(at);
  if (!live) return;
  Pack<T> result = load<V>(x + at.of[1], x ? live : 0, indexer.steps[1]);
  const int64 first = starts[at.of[3]], end = starts[at.of[3] + 1];
  if (first < end) {
    Total totals[V];
#pragma unroll
    for (int j = 0; j < V; ++j) totals[j] = convert<Total>(result[j]);
    for (int64 n = first; n < end; ++n) {
      const auto terms = load<V>(values + at.of[2] + order[n] * axis_step, live, indexer.steps[2]);
#pragma unroll
      for (int j = 0; j < V; ++j) totals[j] += convert<Total>(terms[j]);
    }
    result = make_pack<T, V>([&](int j) { return convert<T>(totals[j]); });
  }
  store(out + at.of[0], result, live);
}

}  // namespace tp
