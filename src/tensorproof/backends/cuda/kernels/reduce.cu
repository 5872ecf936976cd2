// Reductions along dense rows or down columns. One that is cut into parts leaves a State for each
// in `partials`, as [output, part], for reduce_parts.
#include "folds.cuh"
#include "rows.cuh"

namespace tp {

template <class Fold>
struct Merging {
  template <class S>
  TP_DEVICE S operator()(S a, S b) const {
    return Fold::merge(a, b);
  }
};

template <class Fold>
TP_DEVICE void hand_in(const FoldTarget& target, void* partials, int64 parts, int64 part,
                       typename Fold::State state) {
  if (parts == 1) {
    Fold::write(target, state);
  } else {
    static_cast<typename Fold::State*>(partials)[target.at * parts + part] = state;
  }
}

template <template <class> class Op, class T>
__global__ void __launch_bounds__(kMaxGroupSize)
    reduce_rows(void* out, void* partials, const T* x, const void* centres, FoldSettings settings,
                Rows rows) {
  using Fold = Op<T>;
  RowTile<T> tile(x, rows);
  const FoldTarget target{out, centres, tile.exists ? tile.row : 0, settings};
  const Fold fold(target);
  auto state = Fold::identity();
  for (int n = 0; n < tile.tiles; ++n) {
    tile.read(n);
    tile.each([&](int p, int j) {
      if (!has(tile.live[p], j)) return;
      state = Fold::merge(state, fold.of(tile.packs[p][j], tile.column(p) + j));
    });
  }
  state = reduce_group(state, tile.group_size, Merging<Fold>{});
  if (tile.leads()) hand_in<Fold>(target, partials, rows.parts.value, tile.part, state);
}

// Groups of [length, width] elements that are dense along the width.
struct Columns {
  int64 length, step, width, group_size, part_length;
  Divisor strips, parts;
  StridedIndexer<1> groups;
};

// A block takes one part of a strip of columns that is `group_size` packs wide. Its thread groups
// take turns at the rows.
template <template <class> class Op, class T>
__global__ void __launch_bounds__(kThreads)
    reduce_columns(void* out, void* partials, const T* x, const void* centres,
                   FoldSettings settings, Columns columns) {
  using Fold = Op<T>;
  constexpr int V = 4, kRowsInFlight = 4;
  const int group_size = int(columns.group_size), thread_groups = kThreads / group_size;
  int64 group = blockIdx.x;
  const int64 column = (columns.strips.divmod(group) * group_size + threadIdx.x % group_size) * V;
  const int64 part = columns.parts.divmod(group);
  const int64 end = lesser(columns.length, (part + 1) * columns.part_length);
  const PackMask live = live_places<V>(column, columns.width);
  const auto target = [&](int j) {
    return FoldTarget{out, centres, has(live, j) ? group * columns.width + column + j : 0,
                      settings};
  };
  const Fold folds[V] = {Fold(target(0)), Fold(target(1)), Fold(target(2)), Fold(target(3))};
  typename Fold::State states[V];
#pragma unroll
  for (auto& state : states) state = Fold::identity();

  x += columns.groups.at(group).of[0] + column;
  for (int64 first = part * columns.part_length + threadIdx.x / group_size; live && first < end;
       first += kRowsInFlight * thread_groups) {
    Pack<T, V> packs[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64 row = first + i * thread_groups;
      packs[i] = load<V>(x + row * columns.step, row < end ? live : 0);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64 row = first + i * thread_groups;
      if (row >= end) break;
#pragma unroll
      for (int j = 0; j < V; ++j) states[j] = Fold::merge(states[j], folds[j].of(packs[i][j], row));
    }
  }

  // With a thread group as wide as the block there is nothing to merge.
#pragma unroll
  for (int j = 0; j < V; ++j) {
    if (thread_groups > 1) states[j] = reduce_across_groups(states[j], group_size, Merging<Fold>{});
    if (int(threadIdx.x) < group_size && has(live, j)) {
      hand_in<Fold>(target(j), partials, columns.parts.value, part, states[j]);
    }
  }
}

template <template <class> class Op, class T>
__global__ void __launch_bounds__(kThreads)
    reduce_parts(void* out, const void* partials, const void* centres, FoldSettings settings,
                 int64 outputs, int64 parts, int64 group_size) {
  using Fold = Op<T>;
  using Total = typename Fold::Total;
  const int64 at = thread_number() >> __popc(int(group_size) - 1),
              member = thread_number() & (group_size - 1);
  const auto* states = static_cast<const typename Fold::State*>(partials) + at * parts;
  Total total = Fold::identity();
  for (int64 part = member; at < outputs && part < parts; part += group_size) {
    total = Fold::merge(total, Total(states[part]));
  }
  total = reduce_group(total, int(group_size), Merging<Fold>{});
  if (at < outputs && member == 0) Fold::write({out, centres, at, settings}, total);
}

}  // namespace tp
