// Copies between any two layouts.
#include "../simd/lanes.h"
#include "common.h"

namespace tp::TP_ISA {
namespace {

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
    parallel_pieces<2>(rows, width, 1,
                       [source = as<T>(data[0]), target, source_step = source_step,
                        target_step = target_step](const auto& at, Index, Index column, Index count)
                           TP_LAMBDA {
                             const T* from = source + at[0] + column * source_step;
                             T* to = target + at[1] + column * target_step;
                             if (target_step == 1) return copy_run(to, from, source_step, count);
                             for (Index i = 0; i < count; ++i)
                               to[i * target_step] = from[i * source_step];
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
    {"copy", for_sizes<Copy>}, {"transpose", for_sizes<Transpose>}, {}};

}  // namespace tp::TP_ISA
