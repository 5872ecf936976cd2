// layer_norm and rms_norm.
#include "rescaled_row.h"
#include "side_input.h"

namespace tp::TP_ISA {
namespace {

// data: input with dense rows, weight, bias, dense output. Absent parameters are never read.
template <class T>
struct Norm : Kernel {
  using A = Wide<T>;
  static constexpr Index kRun = SideInput<A>::kLongestRun;
  const Loop rows;
  const Index length;
  const double eps;
  const bool centres;
  const SideInput<A> weights, biases;

  explicit Norm(const Request& r)
      : rows(r.loop("rows")),
        length(r.integer("length")),
        eps(r.real("eps")),
        centres(r.is("op", "layer_norm")),
        weights(r, "weight_dtype"),
        biases(r, "bias_dtype") {}

  struct Moments {
    A mean, scale;
    bool is_in_range = true;
  };

  // The variance is taken about the mean in a second pass: the mean square less the squared mean
  // cancels to nothing when a row lies far from zero.
  TP_INLINE Moments measure(const T* x) const {
    const A mean = centres ? A(fold_row<Sum<T>>(x, length) / length) : 0;
    const double squares = fold_terms<Sum<T>>(length, [&](Index at, auto n) TP_LAMBDA {
      const Vec<A> deviation = load(x + at, n) - mean;
      return deviation * deviation;
    });
    const double variance = squares / length + A(eps);
    return {mean, A(1 / __builtin_sqrt(variance)),
            variance >= kSmallestNormal<A> && variance < kInfinity<double>};
  }

  TP_INLINE void apply(T* out, const T* x, Index count, Moments m, const A* weight,
                       const A* bias) const {
    const Index next_row = length * sizeof(T);
    each_vector<A>(count, [&](Index at, auto n) TP_LAMBDA {
      prefetch(x + at, next_row);
      fetch_ahead(out + at);
      Vec<A> y = (load(x + at, n) - m.mean) * m.scale;
      if (weight) y *= load(weight + at, n);
      if (bias) y += load(bias + at, n);
      store(out + at, y, n);
    });
  }

  TP_NOINLINE void rescaled(T* out, const T* x, char* const* data) const {
    const RescaledRow row(x, length, centres, eps);
    for (Index i = 0; i < length; ++i) {
      A weight_buffer, bias_buffer;
      double y = row.unit(x[i]);
      if (const A* weight = weights.run(&weight_buffer, data[1], i, 1)) y *= *weight;
      if (const A* bias = biases.run(&bias_buffer, data[2], i, 1)) y += *bias;
      out[i] = cast<T>(y);
    }
  }

  TP_INLINE void short_rows(T* out, const T* const* x, int count, const A* weight, const A* bias,
                            char* const* data) const {
    const Index width = length;
    const auto element = [&](int row, Index at, auto n) TP_LAMBDA { return load(x[row] + at, n); };
    const Vec<A> means =
        centres ? fold_together<Sum<T>>(count, width, element) / A(width) : Vec<A>{};
    const Vec<A> squares =
        fold_together<Sum<T>>(count, width, [&](int row, Index at, auto n) TP_LAMBDA {
          prefetch(x[row] + at, count * width * sizeof(T));
          const Vec<A> deviation = element(row, at, n) - means[row];
          return deviation * deviation;
        });
    const Vec<A> variances = squares / A(width) + A(eps), scales = 1 / sqrt(variances);
    for (int row = 0; row < count; ++row)
      apply(out + row * width, x[row], width, {means[row], scales[row]}, weight, bias);
    for (unsigned rest = ~lanes_in_range(variances) & ((1u << count) - 1); rest; rest &= rest - 1) {
      const int row = __builtin_ctz(rest);
      rescaled(out + row * width, x[row], data);
    }
  }

  void run(char* const* data) const override {
    if (length <= kShortRow) {
      A weight_buffer[kShortRow], bias_buffer[kShortRow];
      const A* weight = weights.run(weight_buffer, data[1], 0, length);
      const A* bias = biases.run(bias_buffer, data[2], 0, length);
      return parallel_row_groups<kLanes<A>>(
          as<T>(data[0]), rows, 2.0 * length + 32, [&](const T* const* x, Index first, int count) {
            short_rows(as<T>(data[3]) + first * length, x, count, weight, bias, data);
          });
    }
    parallel_ranges(rows.count, 2.0 * length + 64, [&](Index begin, Index end) {
      alignas(64) typename SideInput<A>::Buffer weight_buffer, bias_buffer;
      const A *weight = nullptr, *bias = nullptr;
      Cursor<1> at(rows, begin);
      for (Index row = begin; row < end; ++row, at.advance()) {
        const T* x = as<T>(data[0]) + at[0];
        const Moments moments = measure(x);
        for (Index start = 0; start < length; start += kRun) {
          const Index count = smaller(kRun, length - start);
          if (row == begin || length > kRun) {
            weight = weights.run(weight_buffer, data[1], start, count);
            bias = biases.run(bias_buffer, data[2], start, count);
          }
          apply(as<T>(data[3]) + row * length + start, x + start, count, moments, weight, bias);
        }
        if (!moments.is_in_range) rescaled(as<T>(data[3]) + row * length, x, data);
      }
    });
  }
};

}  // namespace

extern const KernelEntry norm_kernels[] = {{"norm", for_floats<Norm>}, {}};

}  // namespace tp::TP_ISA
