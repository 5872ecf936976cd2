// The causal depthwise convolution and its gradients, with the channels across the lanes.
#include "../simd/lanes.h"
#include "common.h"

namespace tp::TP_ISA {
namespace {

constexpr Index kChannels = 256, kTokens = 64;

template <int First>
struct EverySecond {
  static constexpr int from(int lane) { return 2 * lane + First; }
};

// The first operands are x and the state, with dense rows, and the dense weight in the accumulator.
template <class T>
struct Convolution : Kernel {
  using A = Wide<T>;
  using V = Vec<A>;
  static constexpr int N = kLanes<A>;
  const Loop axes;  // the batch and time, over x, the state and a gradient
  const Index batch, time, channels, taps, bands;
  const bool has_state;

  explicit Convolution(const Request& r)
      : axes(r.loop("axes")),
        batch(axes.length[0]),
        time(axes.length[1]),
        channels(r.integer("channels")),
        taps(r.integer("taps")),
        bands(blocks_of(kChannels, channels)),
        has_state(r.integer("has_state")) {}

  TP_INLINE const T* row(char* base, int operand, Index b, Index t, Index channel) const {
    return as<T>(base) + b * axes.stride[0][operand] + t * axes.stride[1][operand] + channel;
  }

  TP_INLINE static const T* zeros() {
    static constexpr T kZeros[kChannels] = {};
    return kZeros;
  }

  // The tokens are counted from the first of the state.
  TP_INLINE const T* token(char* const* data, Index b, Index n, Index channel) const {
    if (n >= taps - 1) return row(data[0], 0, b, n - taps + 1, channel);
    return has_state ? row(data[1], 1, b, n, channel) : zeros();
  }

  // From [count, taps] to [taps, kChannels].
  void turn(A* turned, const A* weight, Index count) const {
    Index c = 0;
    for (; taps == 4 && c + N <= count; c += N) {
      V v[4];
      TP_UNROLL for (int i = 0; i < 4; ++i) v[i] = read<V>(weight + 4 * c + i * N);
      const V even[] = {shuffle<EverySecond<0>>(v[0], v[1]), shuffle<EverySecond<0>>(v[2], v[3])};
      const V odd[] = {shuffle<EverySecond<1>>(v[0], v[1]), shuffle<EverySecond<1>>(v[2], v[3])};
      write(turned + c, shuffle<EverySecond<0>>(even[0], even[1]));
      write(turned + kChannels + c, shuffle<EverySecond<0>>(odd[0], odd[1]));
      write(turned + 2 * kChannels + c, shuffle<EverySecond<1>>(even[0], even[1]));
      write(turned + 3 * kChannels + c, shuffle<EverySecond<1>>(odd[0], odd[1]));
    }
    for (; c < count; ++c) {
      for (Index tap = 0; tap < taps; ++tap) turned[tap * kChannels + c] = weight[c * taps + tap];
    }
  }

  // For each of `length` tokens, writes to `target(b, n)` the sum of `source(b, n, tap, channel)`
  // times each tap.
  template <class Source, class Target>
  void mix(const A* weight, Index length, Source source, Target target) const {
    const Index runs = blocks_of(kTokens, length);
    const double cost = double(smaller(length, kTokens) + 2) * smaller(channels, kChannels) * taps;
    parallel_ranges(batch * runs * bands, cost, [&](Index begin, Index end) {
      A* turned = as<A>(scratch(taps * (kChannels * sizeof(A) + sizeof(T*))));
      const T** rows = reinterpret_cast<const T**>(turned + taps * kChannels);
      for (Index task = begin; task < end; ++task) {
        const Index b = task / bands / runs, start = task / bands % runs * kTokens;
        const Index channel = task % bands * kChannels;
        const Index count = smaller(kChannels, channels - channel), terms = taps;
        turn(turned, weight + channel * taps, count);
        for (Index n = start; n < smaller(start + kTokens, length); ++n) {
          for (Index tap = 0; tap < terms; ++tap) rows[tap] = source(b, n, tap, channel);
          T* out = target(b, n) + channel;
          each_vector<A>(count, [&](Index at, auto lanes) TP_LAMBDA {
            V total = load(rows[0] + at, lanes) * load(turned + at, lanes);
            for (Index tap = 1; tap < terms; ++tap) {
              total = multiply_add(load(rows[tap] + at, lanes),
                                   load(turned + tap * kChannels + at, lanes), total);
            }
            store(out + at, total, lanes);
          });
        }
      }
    });
  }
};

// data: the three operands, then the dense result and the next state.
template <class T>
struct Convolve : Convolution<T> {
  using Base = Convolution<T>;
  using Base::Base, Base::time, Base::taps, Base::channels;

  void run(char* const* data) const override {
    this->mix(
        as<Wide<T>>(data[2]), time,
        [&](Index b, Index t, Index tap, Index c) { return this->token(data, b, t + tap, c); },
        [&](Index b, Index t) { return as<T>(data[3]) + (b * time + t) * channels; });
    parallel_ranges(this->batch * (taps - 1), channels, [&](Index begin, Index end) {
      for (Index n = begin; n < end; ++n) {
        for (Index c = 0; c < channels; c += kChannels) {
          const T* kept = this->token(data, n / (taps - 1), time + n % (taps - 1), c);
          std::memcpy(as<T>(data[4]) + n * channels + c, kept,
                      smaller(kChannels, channels - c) * sizeof(T));
        }
      }
    });
  }
};

// data: the three operands, the gradient with dense rows, and those of x, the weight and the state.
template <class T>
struct ConvolveBackward : Convolution<T> {
  using Base = Convolution<T>;
  using Base::Base, Base::batch, Base::time, Base::taps, Base::channels;
  using A = Wide<T>;

  void of_tokens(char* const* data) const {
    const auto source = [&](Index b, Index n, Index tap, Index c) {
      return n >= tap && n - tap < time ? this->row(data[3], 2, b, n - tap, c) : Base::zeros();
    };
    this->mix(as<A>(data[2]), time + taps - 1, source, [&](Index b, Index n) {
      return n < taps - 1 ? as<T>(data[6]) + (b * (taps - 1) + n) * channels
                          : as<T>(data[4]) + (b * time + n - taps + 1) * channels;
    });
  }

  void of_weight(char* const* data, Index channel, Index count) const {
    double* totals = as<double>(scratch(taps * kChannels * (sizeof(double) + sizeof(A))));
    A* parts = reinterpret_cast<A*>(totals + taps * kChannels);
    std::memset(totals, 0, taps * kChannels * sizeof(double));
    for (Index start = 0; start < batch * time; start += kTokens) {
      std::memset(parts, 0, taps * kChannels * sizeof(A));
      for (Index n = start; n < smaller(start + kTokens, batch * time); ++n) {
        const Index b = n / time, t = n % time;
        const T* gradient = this->row(data[3], 2, b, t, channel);
        for (Index tap = 0; tap < taps; ++tap) {
          const T* x = this->token(data, b, t + tap, channel);
          A* part = parts + tap * kChannels;
          each_vector<A>(count, [&](Index at, auto lanes) TP_LAMBDA {
            const auto sum = load(part + at);
            store(part + at, multiply_add(load(gradient + at, lanes), load(x + at, lanes), sum));
          });
        }
      }
      for (Index i = 0; i < taps * kChannels; ++i) totals[i] += parts[i];
      stop_if_asked();
    }
    for (Index c = 0; c < count; ++c) {
      for (Index tap = 0; tap < taps; ++tap)
        as<A>(data[5])[(channel + c) * taps + tap] = A(totals[tap * kChannels + c]);
    }
  }

  void run(char* const* data) const override {
    of_tokens(data);
    parallel_ranges(this->bands, 2.0 * batch * time * kChannels * taps,
                    [&](Index begin, Index end) {
                      for (Index c = begin * kChannels; c < end * kChannels; c += kChannels)
                        of_weight(data, c, smaller(kChannels, channels - c));
                    });
  }
};

}  // namespace

extern const KernelEntry convolution_kernels[] = {
    {"convolution", for_floats<Convolve>},
    {"convolution_backward", for_floats<ConvolveBackward>},
    {}};

}  // namespace tp::TP_ISA
