// A step of AdamW in one pass over the parameter, its gradient and its moments.
#include "../simd/functions.h"
#include "common.h"

namespace tp::TP_ISA {
namespace {

double scalar_at(char* data, DType dtype) {
  return with_number(dtype, [&](auto t) { return cast<double>(*as<decltype(t)>(data)); });
}

template <class T, class V, class Count>
TP_INLINE void put(T* to, V values, Count count, [[maybe_unused]] bool past_caches) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<Count, Full> && !kIsShortFloat<T>) {
    if (past_caches) return TP_X86(stream_ps)(reinterpret_cast<float*>(to), (F32)values);
  }
#endif
  store(to, values, count);
}

// data: parameter, gradient, first and second moment (of type M), all dense; rate, step and the
// gradient's scale, which is never read if absent; then the new parameter and moments.
template <class T, class M>
struct AdamW : Kernel {
  using A = Wide<T>;
  using V = Vec<A>;
  static constexpr Index kGrain = 64;
  const Index length;
  const double beta1, beta2, eps, decay;
  const bool is_scaled;
  const DType rate_dtype, step_dtype, scale_dtype;

  explicit AdamW(const Request& r)
      : length(r.integer("length")),
        beta1(r.real("beta1")),
        beta2(r.real("beta2")),
        eps(r.real("eps")),
        decay(r.real("decay")),
        is_scaled(r.has("gradient_scale_dtype")),
        rate_dtype(r.dtype("rate_dtype")),
        step_dtype(r.dtype("step_dtype")),
        scale_dtype(is_scaled ? r.dtype("gradient_scale_dtype") : rate_dtype) {}

  // 1 - beta^step, which as a difference would cancel in the first steps.
  static double correction(double beta, double step) {
    return -__builtin_expm1(step * __builtin_log(beta));
  }

  void run(char* const* data) const override {
    const double rate = scalar_at(data[4], rate_dtype), step = scalar_at(data[5], step_dtype);
    const A scale = is_scaled ? A(scalar_at(data[6], scale_dtype)) : 1;
    const A stride = A(rate / correction(beta1, step)), kept = A(1 - rate * decay);
    const A unbias = A(1 / __builtin_sqrt(correction(beta2, step)));
    // A store first reads its line, for nothing if the results are new and no cache can hold them.
    const auto addresses =
        std::uintptr_t(data[7]) | std::uintptr_t(data[8]) | std::uintptr_t(data[9]);
    const bool past_caches = length >= 1 << 21 && data[8] != data[2] && addresses % 64 == 0;
    parallel_ranges(blocks_of(kGrain, length), 5 * kGrain, [&](Index begin, Index end) {
      const Index first = begin * kGrain;
      const T *parameter = as<T>(data[0]) + first, *gradient = as<T>(data[1]) + first;
      const M *means = as<M>(data[2]) + first, *squares = as<M>(data[3]) + first;
      T* new_parameter = as<T>(data[7]) + first;
      M *new_means = as<M>(data[8]) + first, *new_squares = as<M>(data[9]) + first;
      const V old1 = splat(A(beta1)), new1 = splat(A(1 - beta1)), old2 = splat(A(beta2)),
              new2 = splat(A(1 - beta2)), floor = splat(A(eps));
      each_vector<A>(smaller(end * kGrain, length) - first, [=](Index at, auto n) TP_LAMBDA {
        fetch_ahead(parameter + at), fetch_ahead(gradient + at);
        fetch_ahead(means + at), fetch_ahead(squares + at);
        const V grad = load(gradient + at, n) * scale;
        const V mean = multiply_add(grad, new1, load(means + at, n) * old1);
        const V square = multiply_add(grad * new2, grad, load(squares + at, n) * old2);
        // A square that overflowed would stop the parameter in silence, so it gives NaN.
        const V marked = multiply_add(square, V{}, floor);
        const V move = mean / multiply_add(sqrt(square), splat(unbias), marked) * stride;
        const V moved = multiply_add(load(parameter + at, n), splat(kept), -move);
        put(new_parameter + at, moved, n, past_caches);
        put(new_means + at, mean, n, past_caches);
        put(new_squares + at, square, n, past_caches);
      });
#if defined(__AVX2__)
      if (past_caches) _mm_sfence();
#endif
    });
  }
};

Kernel* adamw(const Request& request) {
  return with_float(request.dtype("dtype"), [&](auto t) -> Kernel* {
    using T = decltype(t);
    const DType moments = request.dtype("first_dtype");
    if (moments == request.dtype("dtype")) return new AdamW<T, T>(request);
    if (moments == DType::F32 && kIsShortFloat<T>) return new AdamW<T, Wide<T>>(request);
    throw_unhandled(moments);
  });
}

}  // namespace

extern const KernelEntry optimizer_kernels[] = {{"adamw", adamw}, {}};

}  // namespace tp::TP_ISA
