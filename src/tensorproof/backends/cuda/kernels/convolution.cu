// The causal depthwise convolution and its gradients. Neighbouring threads take neighbouring
// channels, and the weight is dense and in the accumulator.
#include "functions.cuh"
#include "thread_groups.cuh"

namespace tp {

struct Steps {
  int64 batch, time, channel;

  TP_DEVICE int64 at(int64 b, int64 t, int64 c) const { return b * batch + t * time + c * channel; }
};

// Its tokens are the state's, and then those of x.
struct Convolution {
  int64 batch, time, taps;
  Divisor tokens, channels;
  Steps x, state, gradient;

  template <class T>
  TP_DEVICE T token(const T* of_x, const T* of_state, int64 b, int64 n, int64 c) const {
    if (n >= taps - 1) return of_x[x.at(b, n - taps + 1, c)];
    return of_state ? of_state[state.at(b, n, c)] : T{};
  }

  TP_DEVICE int64 place(int64 b, int64 length, int64 t, int64 c) const {
    return (b * length + t) * channels.value + c;
  }
};

// A thread for each channel of each token gives a result, or else an element of the next state.
template <class T>
__global__ void __launch_bounds__(kThreads)
    convolution(T* out, T* kept, const T* x, const T* state, const Wide<T>* weight, Convolution p) {
  int64 b = thread_number();
  const int64 c = p.channels.divmod(b), n = p.tokens.divmod(b);
  if (b >= p.batch) return;
  if (n >= p.time) {
    kept[p.place(b, p.taps - 1, n - p.time, c)] = p.token(x, state, b, n, c);
    return;
  }
  Wide<T> total = 0;
  for (int64 tap = 0; tap < p.taps; ++tap)
    total = math::fma(widen(p.token(x, state, b, n + tap, c)), weight[c * p.taps + tap], total);
  out[p.place(b, p.time, n, c)] = convert<T>(total);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    convolution_backward(T* of_x, T* of_state, const T* gradient, const Wide<T>* weight,
                         Convolution p) {
  int64 b = thread_number();
  const int64 c = p.channels.divmod(b), n = p.tokens.divmod(b);
  if (b >= p.batch) return;
  Wide<T> total = 0;
  for (int64 tap = 0; tap < p.taps; ++tap) {
    if (n < tap || n - tap >= p.time) continue;
    const Wide<T> pull = widen(gradient[p.gradient.at(b, n - tap, c)]);
    total = math::fma(pull, weight[c * p.taps + tap], total);
  }
  if (n < p.taps - 1) {
    of_state[p.place(b, p.taps - 1, n, c)] = convert<T>(total);
  } else {
    of_x[p.place(b, p.time, n - p.taps + 1, c)] = convert<T>(total);
  }
}

// A block has one tap of a warp's width of channels, and its warps share the tokens.
template <class T>
__global__ void __launch_bounds__(kThreads)
    convolution_weight_gradient(Wide<T>* of_weight, const T* gradient, const T* x, const T* state,
                                Convolution p, Divisor taps, Divisor time) {
  constexpr int kWarps = kThreads / kWarp, kRun = 64 * kWarps;
  int64 band = blockIdx.x;
  const int64 tap = taps.divmod(band), c = band * kWarp + threadIdx.x % kWarp;
  const int64 lines = c < p.channels.value ? p.batch * p.time : 0;
  double total = 0;
  for (int64 start = threadIdx.x / kWarp; start < lines; start += kRun) {
    Wide<T> part = 0;
    for (int64 line = start; line < lesser(start + kRun, lines); line += kWarps) {
      int64 b = line;
      const int64 t = time.divmod(b);
      const Wide<T> pull = widen(gradient[p.gradient.at(b, t, c)]);
      part = math::fma(pull, widen(p.token(x, state, b, t + tap, c)), part);
    }
    total += part;
  }
  total = reduce_across_groups(total, kWarp, Plus{});
  if (threadIdx.x < kWarp && lines) of_weight[c * p.taps + tap] = Wide<T>(total);
}

}  // namespace tp
