// Copies between any two layouts, and of a band of each matrix.
#include "../simd/lanes.h"
#include "common.h"

namespace tp::TP_ISA {
namespace {

template <int N>
struct Reversed {
  static constexpr int from(int lane) { return N - 1 - lane; }
};

// `from` is the last element in memory, and `count` is at least one vector.
template <class T>
void copy_reversed(T* to, const T* from, Index count) {
  constexpr int N = kLanes<T>;
  const auto move = [&](Index at) TP_LAMBDA {
    const Vec<T> v = read<Vec<T>>(from - at - (N - 1));
    if constexpr (kVectorBytes >= 32) fetch_ahead(to + at);
    write(to + at, shuffle<Reversed<N>>(v, v));
  };
  for (Index at = 0; at < count - N; at += N) move(at);
  move(count - N);
}

// data: source, target, and optionally an int64 that moves the target by `shift` for each unit.
template <class T>
struct Copy : Kernel {
  const Loop rows;
  const Index width, source_step, target_step, shift;

  explicit Copy(const Request& r)
      : rows(r.loop("rows")),
        width(r.integer("width")),
        source_step(r.integer("source_step")),
        target_step(r.integer("target_step")),
        shift(r.integer("shift")) {}

  void run(char* const* data) const override {
    T* const target = as<T>(data[1]) + (data[2] ? *as<Index>(data[2]) * shift : 0);
    const auto piece = [source = as<T>(data[0]), target, source_step = source_step,
                        target_step = target_step](const auto& at, Index, Index column, Index count)
                           TP_LAMBDA {
                             const T* from = source + at[0] + column * source_step;
                             T* to = target + at[1] + column * target_step;
                             if (target_step != 1) {
                               for (Index i = 0; i < count; ++i)
                                 to[i * target_step] = from[i * source_step];
                             } else if (source_step == -1 && count >= kLanes<T>) {
                               copy_reversed(to, from, count);
                             } else {
                               copy_run(to, from, source_step, count);
                             }
                           };
    parallel_pieces<2>(rows, width, 1, piece);
  }
};

// data: source, dense target. Row i of each matrix keeps the columns from `i + first` up to
// `i + end`, and the rest is zero.
template <class T>
struct Band : Kernel {
  const Loop rows;
  const Index height, width, step, first, end;

  explicit Band(const Request& r)
      : rows(r.loop("rows")),
        height(r.integer("height")),
        width(r.integer("width")),
        step(r.integer("step")),
        first(r.integer("first")),
        end(r.integer("end")) {}

  void run(char* const* data) const override {
    parallel_pieces<1>(rows, width, 1, [&](const auto& at, Index row, Index column, Index count) {
      const Index stop = column + count, i = row % height;
      const Index low = larger(column, smaller(i + first, stop));
      const Index high = larger(low, smaller(i + end, stop));
      T* const to = as<T>(data[1]) + row * width;
      const T zero = 0;
      if (column < low) copy_run(to + column, &zero, 0, low - column);
      if (low < high) copy_run(to + low, as<T>(data[0]) + at[0] + low * step, step, high - low);
      if (high < stop) copy_run(to + high, &zero, 0, stop - high);
    });
  }
};

// data: source, target. The source is dense down the target's columns. Squares are transposed in
// registers, and visited in tiles that use whole cache lines on both sides.
template <class T>
struct Transpose : Kernel {
  static constexpr int kSide = kLanes<T> < 32 ? kLanes<T> : 32;
  static constexpr Index kTile = 256;
  using Row = Vec<T, kSide>;

  const Loop batches;
  const Index height, width, source_step, target_step;

  explicit Transpose(const Request& r)
      : batches(r.loop("batches")),
        height(r.integer("height")),
        width(r.integer("width")),
        source_step(r.integer("source_step")),
        target_step(r.integer("target_step")) {}

  TP_INLINE void square(T* to, const T* from) const {
    Row rows[kSide];
    TP_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = read<Row>(from + i * source_step);
    transpose(rows);
    // The rows of the target are more streams than the hardware follows.
    TP_UNROLL for (int i = 0; i < kSide; ++i) prefetch(to + i * target_step, 128);
    TP_UNROLL for (int i = 0; i < kSide; ++i) write(to + i * target_step, rows[i]);
  }

  void edge(T* to, const T* from, int down, int across) const {
    Row rows[kSide] = {};
    for (int i = 0; i < across; ++i) rows[i] = read<Row>(from + i * source_step, down);
    transpose(rows);
    for (int i = 0; i < down; ++i) write(to + i * target_step, rows[i], across);
  }

  void tile(T* to, const T* from, Index down, Index across) const {
    for (Index y = 0; y < down; y += kSide) {
      for (Index x = 0; x < across; x += kSide) {
        T* target = to + y * target_step + x;
        const T* source = from + x * source_step + y;
        if (y + kSide <= down && x + kSide <= across) {
          square(target, source);
        } else {
          edge(target, source, int(smaller<Index>(kSide, down - y)),
               int(smaller<Index>(kSide, across - x)));
        }
      }
    }
  }

  void run(char* const* data) const override {
    const Index across = blocks_of(kTile, width), tiles = blocks_of(kTile, height) * across;
    const double cost = 2.0 * smaller(kTile, height) * smaller(kTile, width);
    parallel_ranges(batches.count * tiles, cost, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Cursor<2> batch(batches, i / tiles);
        const Index y = i % tiles / across * kTile, x = i % across * kTile;
        tile(as<T>(data[1]) + batch[1] + y * target_step + x,
             as<T>(data[0]) + batch[0] + x * source_step + y, smaller(kTile, height - y),
             smaller(kTile, width - x));
      }
    });
  }
};

}  // namespace

extern const KernelEntry copy_kernels[] = {
    {"copy", for_sizes<Copy>}, {"band", for_sizes<Band>}, {"transpose", for_sizes<Transpose>}, {}};

}  // namespace tp::TP_ISA
