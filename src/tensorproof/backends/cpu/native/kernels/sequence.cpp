// Kernels whose output follows from a position: counting, running sums and random draws.
#include "folds.h"

namespace tp::TP_ISA {
namespace {

// data: output.
template <class T>
struct Iota : Kernel {
  const Index length;

  explicit Iota(const Request& r) : length(r.integer("length")) {}

  void run(char* const* data) const override {
    parallel_ranges(length, 1, [out = as<T>(data[0])](Index begin, Index end) {
      if constexpr (kIsShortFloat<T>) {
        constexpr Index kChunk = 512;
        Index numbers[kChunk];
        for (Index at = begin; at < end; at += kChunk) {
          for (Index i = 0; i < kChunk; ++i) numbers[i] = at + i;
          cast_run(out + at, numbers, smaller(kChunk, end - at));
        }
      } else {
        for (Index i = begin; i < end; ++i) out[i] = T(i);
      }
    });
  }
};

// data: output. Element i is `i * step + start` in float64, but for the last, which is `last`.
template <class T>
struct Linspace : Kernel {
  static constexpr Index kChunk = 512;
  const Index length;
  const double start, step, last;

  explicit Linspace(const Request& r)
      : length(r.integer("length")),
        start(r.real("start")),
        step(r.real("step")),
        last(r.real("last")) {}

  void run(char* const* data) const override {
    T* const out = as<T>(data[0]);
    parallel_ranges(blocks_of(kChunk, length), 2 * kChunk, [&](Index begin, Index end) {
      alignas(64) double values[kChunk];
      for (Index at = begin * kChunk; at < end * kChunk; at += kChunk) {
        const Index count = smaller(kChunk, length - at);
        F64 places = lane_numbers<F64>() + double(at);
        for (Index i = 0; i < count; i += kLanes<double>, places += double(kLanes<double>))
          write(values + i, places * step + start);
        cast_run(out + at, values, count);
      }
    });
    out[length - 1] = cast<T>(last);
  }
};

// data: input and output, both dense [outer, length, width]. Floats run in float64.
template <class T>
struct Cumsum : Kernel {
  using Running = Total<Sum<T>>;
  using Out = std::conditional_t<kIsFloat<T>, T, std::uint64_t>;
  static constexpr Index kChunk = 512;
  const Index outer, length, width;

  explicit Cumsum(const Request& r)
      : outer(r.integer("outer")), length(r.integer("length")), width(r.integer("width")) {}

  // Each sum waits for the one before, so several rows run side by side.
  template <int Rows>
  void along_rows(Out* out, const T* x) const {
    Running totals[Rows] = {};
    const auto add_up = [&](auto* to, const auto* from, Index stride, Index count) TP_LAMBDA {
      for (Index i = 0; i < count; ++i) {
        Running terms[Rows];
        TP_UNROLL for (int row = 0; row < Rows; ++row) terms[row] = Running(from[row * stride + i]);
        TP_UNROLL for (int row = 0; row < Rows; ++row) to[row * stride + i] = totals[row] +=
            terms[row];
      }
    };
    if constexpr (kIsShortFloat<T>) {
      Running sums[Rows * kChunk];
      for (Index at = 0; at < length; at += kChunk) {
        const Index count = smaller(kChunk, length - at);
        for (int i = 0; i < Rows; ++i) cast_run(sums + i * kChunk, x + i * length + at, count);
        add_up(sums, sums, kChunk, count);
        for (int i = 0; i < Rows; ++i) cast_run(out + i * length + at, sums + i * kChunk, count);
      }
    } else {
      add_up(out, x, length, length);
    }
  }

  // Of a strip that is narrower than the input, a chunk holds one row; otherwise as many as fit.
  void strip(Out* out, const T* x, Index columns) const {
    Running totals[kChunk], terms[kChunk];
    for (Index i = 0; i < columns; ++i) totals[i] = 0;
    const Index rows_per_chunk = columns == width ? kChunk / width : 1;
    for (Index row = 0; row < length; row += rows_per_chunk) {
      const Index count = smaller(rows_per_chunk, length - row) * columns;
      cast_run(terms, x + row * width, count);
      for (Index first = 0; first < count; first += columns) {
        for (Index i = 0; i < columns; ++i) terms[first + i] = totals[i] += terms[first + i];
      }
      cast_run(out + row * width, terms, count);
    }
  }

  void run(char* const* data) const override {
    if (width == 1) {
      return parallel_ranges(outer, 4.0 * length, [&](Index row, Index end) {
        Out* const out = as<Out>(data[1]);
        const T* const x = as<T>(data[0]);
        for (; row + 2 <= end; row += 2) along_rows<2>(out + row * length, x + row * length);
        if (row < end) along_rows<1>(out + row * length, x + row * length);
      });
    }
    const Index strips = blocks_of(kChunk, width);
    parallel_ranges(
        outer * strips, 4.0 * length * smaller(kChunk, width), [&](Index begin, Index end) {
          for (Index i = begin; i < end; ++i) {
            const Index column = i % strips * kChunk, start = i / strips * length * width + column;
            strip(as<Out>(data[1]) + start, as<T>(data[0]) + start,
                  smaller(kChunk, width - column));
          }
        });
  }
};

// data: the key's two words, `key_step` apart, and the dense output. Threefry-2x32 with 20 rounds,
// on the counter of each element.
template <class T>
struct RandomBits : Kernel {
  static constexpr int N = kLanes<std::uint32_t>;
  const Index length, key_step;

  explicit RandomBits(const Request& r)
      : length(r.integer("length")), key_step(r.integer("key_step")) {}

  static TP_INLINE auto block(const std::uint32_t* schedule, Index first) {
    constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    U32 a = splat(std::uint32_t(first >> 32) + schedule[0]);
    U32 b = lane_numbers<U32>() + (std::uint32_t(first) + schedule[1]);
    TP_UNROLL for (unsigned injection = 1; injection <= 5; ++injection) {
      TP_UNROLL for (int round = 0; round < 4; ++round) {
        const int rotation = kRotations[(injection - 1) % 2][round];
        a += b;
        b = (b << rotation | b >> (32 - rotation)) ^ a;
      }
      a += schedule[injection % 3];
      b += schedule[(injection + 1) % 3] + injection;
    }
    if constexpr (sizeof(T) == 8) {
      return convert<T>(a) << 32 | convert<T>(b);
    } else {
      return a ^ b;
    }
  }

  // `first` is a multiple of N.
  static void draw(T* to, const std::uint32_t* key, Index key_step, Index first, Index count) {
    constexpr int kTogether = 4;
    const std::uint32_t schedule[3] = {key[0], key[key_step], key[0] ^ key[key_step] ^ 0x1BD11BDA};
    Index at = 0;
    for (; at + kTogether * N <= count; at += kTogether * N) {
      decltype(block(schedule, 0)) several[kTogether];
      TP_UNROLL for (int i = 0; i < kTogether; ++i) several[i] =
          block(schedule, first + at + i * N);
      TP_UNROLL for (int i = 0; i < kTogether; ++i) store(to + at + i * N, several[i]);
    }
    each_vector<std::uint32_t>(count - at, [&](Index i, auto n) TP_LAMBDA {
      store(to + at + i, block(schedule, first + at + i), n);
    });
  }

  void run(char* const* data) const override {
    parallel_ranges(blocks_of(N, length), 4 * N, [&](Index begin, Index end) {
      draw(as<T>(data[1]) + begin * N, as<std::uint32_t>(data[0]), key_step, begin * N,
           smaller(end * N, length) - begin * N);
    });
  }
};

// data: as for `RandomBits`. The operations are those of the ops' bodies, and so are the bits.
template <class T>
struct RandomFloats : Kernel {
  using A = Wide<T>;
  using Word = std::conditional_t<sizeof(A) == 8, std::uint64_t, std::uint32_t>;
  static constexpr int N = kLanes<A>;
  static constexpr Index kChunk = 512;
  const Index length, key_step;
  const bool is_normal;

  explicit RandomFloats(const Request& r)
      : length(r.integer("length")),
        key_step(r.integer("key_step")),
        is_normal(r.is("op", "normal")) {}

  // In [0, 1), with as many bits as a U has.
  template <class U>
  static TP_INLINE Vec<A> uniform(const Word* words) {
    constexpr int kBits = sizeof(U) == 8            ? 53
                          : sizeof(U) == 4          ? 24
                          : std::is_same_v<U, Half> ? 11
                                                    : 8;
    const auto whole = (Mask<Vec<A>>)(read<Vec<Word>>(words) >> (8 * sizeof(Word) - kBits));
    return convert<A>(whole) * (1 / A(1ull << kBits));
  }

  template <int First>
  struct EveryOther {
    static constexpr int from(int lane) { return 2 * lane + First; }
  };

  static TP_INLINE Vec<A> normal(const Word* pairs) {
    const Vec<A> low = uniform<A>(pairs), high = uniform<A>(pairs + N);
    const Vec<A> radius = sqrt(log(1 - shuffle<EveryOther<0>>(low, high)) * -2);
    return radius * cos(shuffle<EveryOther<1>>(low, high) * A(6.283185307179586));
  }

  void run(char* const* data) const override {
    const Index each = is_normal ? 2 : 1;
    parallel_ranges(
        blocks_of(kChunk, length), 4 * each * each * kChunk, [&](Index begin, Index end) {
          alignas(64) Word words[2 * kChunk];
          for (Index at = begin * kChunk; at < end * kChunk; at += kChunk) {
            const Index count = smaller(kChunk, length - at);
            RandomBits<Word>::draw(words, as<std::uint32_t>(data[0]), key_step, each * at,
                                   each * rounded_up(count, N));
            T* const to = as<T>(data[1]) + at;
            each_vector<A>(count, [&](Index i, auto n) TP_LAMBDA {
              store(to + i, is_normal ? normal(words + 2 * i) : uniform<T>(words + i), n);
            });
          }
        });
  }
};

// data: as for `RandomBits`. Each element is `low` plus the whole part of `span` times a fraction
// of 128 bits.
template <class T>
struct RandomIntegers : Kernel {
  static constexpr Index kChunk = 256;
  const Index length, key_step;
  const std::uint64_t low, span;

  explicit RandomIntegers(const Request& r)
      : length(r.integer("length")),
        key_step(r.integer("key_step")),
        low(r.integer("low")),
        span(r.integer("span")) {}

  void run(char* const* data) const override {
    parallel_ranges(blocks_of(kChunk, length), 16 * kChunk, [&](Index begin, Index end) {
      const unsigned __int128 scale = span;
      alignas(64) std::uint64_t words[2 * kChunk];
      for (Index at = begin * kChunk; at < end * kChunk; at += kChunk) {
        const Index count = smaller(kChunk, length - at);
        RandomBits<std::uint64_t>::draw(words, as<std::uint32_t>(data[0]), key_step, 2 * at,
                                        2 * count);
        T* __restrict to = as<T>(data[1]) + at;
        for (Index i = 0; i < count; ++i)
          to[i] = T(low + ((words[2 * i] * scale + (words[2 * i + 1] * scale >> 64)) >> 64));
      }
    });
  }
};

}  // namespace

extern const KernelEntry sequence_kernels[] = {{"iota", for_numbers<Iota>},
                                               {"linspace", for_floats<Linspace>},
                                               {"cumsum", for_numbers<Cumsum>},
                                               {"random_bits", for_sizes<RandomBits>},
                                               {"random_floats", for_floats<RandomFloats>},
                                               {"random_integers", for_sizes<RandomIntegers>},
                                               {}};

}  // namespace tp::TP_ISA
