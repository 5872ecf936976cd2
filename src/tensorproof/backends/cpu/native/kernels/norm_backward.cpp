// The gradients of layer_norm and rms_norm. Each row's moments are measured again.
#include "rescaled_row.h"

namespace tp::TP_ISA {
namespace {

// data: input and gradient with dense rows, the weight as A (never read if absent), the input's
// dense gradient, and as A those of the weight and, for layer_norm, of the bias.
template <class T>
struct NormBackward : Kernel {
  using A = Wide<T>;
  using V = Vec<A>;
  static constexpr int N = kLanes<A>;
  // The parameters' gradients are sums over the rows. These are grouped by the shape alone: into
  // parts for the threads, and each part into blocks that meet in float64.
  static constexpr Index kMostParts = 32, kBlockRows = 64;
  const Loop rows;
  const Index length;
  const double eps;
  const bool centres, has_weight;
  const Index stride = rounded_up(length, N), sums = centres ? 2 : 1;
  const Index part_rows = rounded_up(blocks_of(kMostParts, rows.count), 16);
  const int together = length <= kShortRow ? N : 1;

  explicit NormBackward(const Request& r)
      : rows(r.loop("rows")),
        length(r.integer("length")),
        eps(r.real("eps")),
        centres(r.is("op", "layer_norm_backward")),
        has_weight(r.integer("has_weight")) {}

  // Lane i is the mean of `term` over row i.
  template <class Term>
  TP_INLINE V row_means(int count, Term term) const {
    if (together > 1) return fold_together<Sum<T>>(count, length, term) / A(length);
    const auto only_row = [&](Index at, auto n) TP_LAMBDA { return term(0, at, n); };
    return splat(A(fold_terms<Sum<T>>(length, only_row) / length));
  }

  TP_NOINLINE void rescaled(T* out, const T* x, const T* gradient, const A* weight,
                            A* block) const {
    const RescaledRow row(x, length, centres, eps);
    const auto d_unit = [&](Index i) {
      return cast<double>(gradient[i]) * (weight ? weight[i] : 1);
    };
    double mean_term = 0, variance_term = 0;
    for (Index i = 0; i < length; ++i)
      mean_term += d_unit(i), variance_term += d_unit(i) * row.unit(x[i]);
    mean_term = centres ? mean_term / length : 0, variance_term /= length;
    for (Index i = 0; i < length; ++i) {
      const double unit = row.unit(x[i]), dy = cast<double>(gradient[i]);
      out[i] = cast<T>((d_unit(i) - mean_term - unit * variance_term) * (row.scale * row.factor));
      block[i] += A(dy * unit);
      if (centres) block[stride + i] += A(dy);
    }
  }

  void group(T* out, const T* const* x, const T* const* gradient, int count, const A* weight,
             A* block) const {
    const Index width = length, ahead = together * width * sizeof(T);
    const auto value = [&](int i, Index at, auto n) TP_LAMBDA { return load(x[i] + at, n); };
    const auto d_unit = [&](int i, Index at, auto n) TP_LAMBDA {
      return weight ? load(gradient[i] + at, n) * load(weight + at, n) : load(gradient[i] + at, n);
    };
    const V means = centres ? row_means(count, value) : V{};
    const V variances = row_means(count, [&](int i, Index at, auto n) TP_LAMBDA {
      const V deviation = value(i, at, n) - means[i];
      return deviation * deviation;
    });
    const unsigned in_range = lanes_in_range(variances + A(eps));
    const V scales = 1 / sqrt(variances + A(eps)),
            mean_terms = centres ? row_means(count, d_unit) : V{};
    const V variance_terms = row_means(count, [&](int i, Index at, auto n) TP_LAMBDA {
      return (value(i, at, n) - means[i]) * scales[i] * d_unit(i, at, n);
    });
    A *const of_weight = block, *const of_bias = centres ? block + stride : nullptr;
    for (int i = 0; i < count; ++i, out += width) {
      const T *const own_x = x[i], *const own_gradient = gradient[i];
      if (__builtin_expect(!(in_range >> i & 1), false)) {
        rescaled(out, own_x, own_gradient, weight, block);
        continue;
      }
      const A mean = means[i], scale = scales[i], mean_term = mean_terms[i],
              variance_term = variance_terms[i];
      each_vector<A>(width, [&](Index at, auto n) TP_LAMBDA {
        prefetch(own_x + at, ahead), prefetch(own_gradient + at, ahead);
        const V unit = (load(own_x + at, n) - mean) * scale, dy = load(own_gradient + at, n);
        const V d_units = weight ? dy * load(weight + at, n) : dy;
        store(out + at, multiply_add(unit, splat(-variance_term), d_units - mean_term) * scale, n);
        write(of_weight + at, multiply_add(dy, unit, read<V>(of_weight + at)));
        if (of_bias) write(of_bias + at, dy + read<V>(of_bias + at));
      });
    }
  }

  void part(char* const* data, Index first, double* __restrict totals, A* block) const {
    const Index last = smaller(first + part_rows, rows.count), size = sums * stride;
    std::memset(totals, 0, size * sizeof(double));
    Cursor<2> at(rows, first);
    for (Index start = first; start < last; start += kBlockRows) {
      std::memset(block, 0, size * sizeof(A));
      for (Index row = start; row < smaller(start + kBlockRows, last); row += together) {
        const int count = int(smaller<Index>(together, last - row));
        const T *x[N], *gradient[N];
        for (int i = 0; i < count; ++i, at.advance()) {
          x[i] = as<T>(data[0]) + at[0], gradient[i] = as<T>(data[1]) + at[1];
        }
        group(as<T>(data[3]) + row * length, x, gradient, count,
              has_weight ? as<A>(data[2]) : nullptr, block);
      }
      for (Index i = 0; i < size; ++i) totals[i] += block[i];
    }
  }

  void run(char* const* data) const override {
    const Index parts = blocks_of(part_rows, rows.count), size = sums * stride;
    const Block memory(parts * size * sizeof(double));
    double* const totals = as<double>(memory.data);
    parallel_ranges(parts, part_rows * (4.0 * length + 32), [&](Index begin, Index end) {
      const Block block(size * sizeof(A));
      for (Index i = begin; i < end; ++i)
        part(data, i * part_rows, totals + i * size, as<A>(block.data));
    });
    for (Index other = size; other < parts * size; other += size) {
      for (Index i = 0; i < size; ++i) totals[i] += totals[other + i];
    }
    for (Index i = 0; i < sums; ++i) cast_run(as<A>(data[4 + i]), totals + i * stride, length);
  }
};

}  // namespace

extern const KernelEntry norm_backward_kernels[] = {{"norm_backward", for_floats<NormBackward>},
                                                    {}};

}  // namespace tp::TP_ISA
