// A step of AdamW, in one pass over the parameter, its gradient and its moments.
#include "bad_index.cuh"
#include "functions.cuh"
#include "strided_indexing.cuh"

namespace tp {

struct Decay {
  double beta, log_beta;

  // 1 - beta^step, which as a difference would cancel in the first steps.
  template <class F>
  TP_DEVICE F correction(double step) const {
    return -math::expm1(F(step * log_beta));
  }
};

struct AdamW {
  int64 size;
  Decay first, second;
  double eps, decay;
  DTypeCode rate_dtype, step_dtype, scale_dtype;
};

TP_DEVICE double read_number(const void* at, DTypeCode dtype) {
  if (dtype >= kFloat16) return read_float<double>(at, dtype, 0);
  const uint64 whole = read_integer(at, dtype, 0);
  return is_signed(dtype) ? double(int64(whole)) : double(whole);
}

// All arrays are dense, and M is the moments' type.
template <class T, class M>
__global__ void __launch_bounds__(kThreads)
    adamw(T* new_parameter, M* new_first, M* new_second, const T* parameter, const T* gradient,
          const M* first, const M* second, const void* rates, const void* steps, const void* scales,
          AdamW call) {
  using F = Wide<T>;
  constexpr int V = kPack<T>;
  const int64 at = thread_number() * V;
  const PackMask live = live_places<V>(at, call.size);
  if (!live) return;
  const auto values = load<V>(parameter + at, live), grads = load<V>(gradient + at, live);
  const auto means = load<V>(first + at, live), squares = load<V>(second + at, live);

  const double rate = read_float<double>(rates, call.rate_dtype, 0);
  const double step = read_number(steps, call.step_dtype);
  const F scale = scales ? read_float<F>(scales, call.scale_dtype, 0) : F(1);
  const F stride = F(rate) / call.first.correction<F>(step), kept = F(1 - rate * call.decay);
  const F unbias = 1 / math::sqrt(call.second.correction<F>(step));
  const F old1 = F(call.first.beta), new1 = F(1 - call.first.beta);
  const F old2 = F(call.second.beta), new2 = F(1 - call.second.beta);

  Pack<T> moved{};
  Pack<M, V> new_means{}, new_squares{};
#pragma unroll
  for (int j = 0; j < V; ++j) {
    const F grad = widen(grads[j]) * scale;
    const F mean = math::fma(grad, new1, widen(means[j]) * old1);
    const F square = math::fma(grad * new2, grad, widen(squares[j]) * old2);
    // A square that overflowed would stop the parameter in silence, so it gives NaN.
    const F floor = math::fma(square, F(0), F(call.eps));
    const F move = mean / math::fma(math::sqrt(square), unbias, floor) * stride;
    moved.fill(j, convert<T>(math::fma(widen(values[j]), kept, -move)));
    new_means.fill(j, convert<M>(mean));
    new_squares.fill(j, convert<M>(square));
  }
  store(new_parameter + at, moved, live);
  store(new_first + at, new_means, live);
  store(new_second + at, new_squares, live);
}

}  // namespace tp
