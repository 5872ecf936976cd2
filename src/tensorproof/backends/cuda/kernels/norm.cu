// layer_norm and rms_norm. The variance takes a pass of its own, over registers where the row fits
// one tile, because the mean of squares less the squared mean cancels.
#include "moments.cuh"
#include "rows.cuh"

namespace tp {

// Wider parameters take more registers than two of the largest blocks leave. 0 asks for nothing.
template <class T, class W>
__global__ void __launch_bounds__(kMaxGroupSize, sizeof(W) > sizeof(T) ? 1 : 0)
    norm(T* out, const T* x, const W* weight, const W* bias, int64 centres, double eps, Rows rows) {
  using F = Wide<T>;
  constexpr int V = kPack<T>;
  RowTile<T> tile(x, rows);
  auto moments = Moments<F>::unmeasured();
  bool is_first_try = true;
  // A loop rather than three passes in turn, so that the code to read a tile exists once.
  enum { kMean, kVariance, kOutput };
  const int first_pass = centres ? kMean : kVariance;
#pragma unroll 1
  for (int pass = first_pass; pass <= kOutput; ++pass) {
    F total = 0;
    for (int n = 0; n < tile.tiles; ++n) {
      if (pass == first_pass || tile.tiles > 1) tile.read(n);
      const auto deviation = [&](int p, int j) {
        return moments.deviation(widen(tile.packs[p][j]));
      };
      F part = 0;
      if (pass == kMean) {
        tile.each(
            [&](int p, int j) { part = math::fma(widen(tile.packs[p][j]), moments.factor, part); });
      } else if (pass == kVariance) {
        tile.each([&](int p, int j) {
          if (has(tile.live[p], j)) part = math::fma(deviation(p, j), deviation(p, j), part);
        });
      } else {
#pragma unroll
        for (int p = 0; p < kPacksPerTile; ++p) {
          if (!tile.live[p]) continue;
          Pack<W, V> gains{}, shifts{};
          if (weight) gains = load<V>(weight + tile.column(p), tile.live[p]);
          if (bias) shifts = load<V>(bias + tile.column(p), tile.live[p]);
          tile.write(out, p, [&](int j) {
            const F unit = deviation(p, j) * moments.scale;
            const F gain = weight ? convert<F>(gains[j]) : F(1);
            return convert<T>(bias ? math::fma(unit, gain, convert<F>(shifts[j])) : unit * gain);
          });
        }
      }
      total += part;
    }
    if (pass == kOutput) return;
    const F average = reduce_group(total, tile.group_size, Plus{}) / F(rows.length);
    if (pass == kMean) {
      moments.mean = average;
    } else if (is_first_try && moments.starts_again(average, eps, tile.exists, tile.group_size)) {
      is_first_try = false, pass = first_pass - 1;
    } else {
      moments.set_variance(average, eps);
    }
  }
}

}  // namespace tp
