// The gradients of layer_norm and rms_norm: one kernel along the rows, and one down the columns.
#include "moments.cuh"
#include "rows.cuh"

namespace tp {

// For the normalised row y and the weighted gradient p, it is (p - mean(p) - y mean(p y)) / sigma.
template <class T>
__global__ void __launch_bounds__(kMaxGroupSize, 1)
    norm_backward(T* out, Moments<Wide<T>>* of_rows, const T* gradient, const T* x,
                  const Wide<T>* weight, int64 centres, double eps, Rows rows) {
  using F = Wide<T>;
  constexpr int V = kPack<T>;
  RowTile<T> tile(x, rows);
  gradient += tile.row * tile.length;
  auto moments = Moments<F>::unmeasured();
  bool is_first_try = true;
  F mean_term = 0, variance_term = 0;
  // A loop rather than four passes in turn, so that the code to read a tile exists once.
  enum { kMean, kVariance, kGradientSums, kOutput };
  const int first_pass = centres ? kMean : kVariance;
#pragma unroll 1
  for (int pass = first_pass; pass <= kOutput; ++pass) {
    // The sums of a term, and of that term times the unit.
    F plain = 0, crossed = 0;
    for (int n = 0; n < tile.tiles; ++n) {
      if (pass == first_pass || tile.tiles > 1) tile.read(n);
#pragma unroll
      for (int p = 0; p < kPacksPerTile; ++p) {
        if (!tile.live[p]) continue;
        const auto unit = [&](int j) { return moments.unit(widen(tile.packs[p][j])); };
        auto terms = make_pack<F, V>(unit);
        if (pass >= kGradientSums) {
          const auto given = load<V>(gradient + tile.column(p), tile.live[p]);
          const auto gains = load<V>(weight + tile.column(p), weight ? tile.live[p] : 0, 1, F(1));
          terms = make_pack<F, V>([&](int j) { return widen(given[j]) * gains[j]; });
        }
        if (pass == kOutput) {
          tile.write(out, p, [&](int j) {
            return convert<T>(math::fma(-unit(j), variance_term, terms[j] - mean_term) *
                              moments.inverse_sigma());
          });
          continue;
        }
#pragma unroll
        for (int j = 0; j < V; ++j) {
          if (!has(tile.live[p], j)) continue;
          plain += terms[j];
          crossed = math::fma(terms[j], unit(j), crossed);
        }
      }
    }
    if (pass == kOutput) break;
    if (centres && pass != kVariance) {
      (pass == kMean ? moments.mean : mean_term) =
          reduce_group(plain, tile.group_size, Plus{}) / F(rows.length);
    }
    if (pass == kMean) continue;
    variance_term = reduce_group(crossed, tile.group_size, Plus{}) / F(rows.length);
    if (pass != kVariance) continue;
    if (is_first_try && moments.starts_again(variance_term, eps, tile.exists, tile.group_size)) {
      is_first_try = false, pass = first_pass - 1;
    } else {
      moments.set_variance(variance_term, eps);
    }
  }
  if (tile.leads()) of_rows[tile.row] = moments;
}

// A thread sums a pack of columns over one part of the rows. Each part has a row in the outputs.
template <class T>
__global__ void __launch_bounds__(kThreads)
    norm_parameter_gradients(Wide<T>* of_weight, Wide<T>* of_bias, const Moments<Wide<T>>* of_rows,
                             const T* gradient, const T* x, int64 rows, int64 width,
                             int64 part_rows, Divisor packs) {
  using F = Wide<T>;
  constexpr int V = kPack<T>;
  int64 part = thread_number();
  const int64 column = packs.divmod(part) * V, end = lesser(rows, (part + 1) * part_rows);
  if (part * part_rows >= rows) return;
  const PackMask live = live_places<V>(column, width);
  F crossed[V] = {}, plain[V] = {};
#pragma unroll 2
  for (int64 row = part * part_rows; row < end; ++row) {
    const auto given = load<V>(gradient + row * width + column, live);
    const auto values = load<V>(x + row * width + column, live);
    const Moments<F> moments = of_rows[row];
#pragma unroll
    for (int j = 0; j < V; ++j) {
      plain[j] += widen(given[j]);
      crossed[j] = math::fma(widen(given[j]), moments.unit(widen(values[j])), crossed[j]);
    }
  }
  const int64 at = part * width + column;
  store(of_weight + at, make_pack<F, V>([&](int j) { return crossed[j]; }), live);
  if (of_bias) store(of_bias + at, make_pack<F, V>([&](int j) { return plain[j]; }), live);
}

}  // namespace tp
