// The rows of x, laid out once for all the rows of codes that they will meet.
#pragma once

#include "quantized.h"

namespace tp::TP_ISA {

// The even lanes of two vectors, or the odd ones.
template <int First>
struct Alternate {
  static constexpr int from(int lane) { return 2 * lane + First; }
};

// Deals the elements of N vectors out in turn: element `i * N + j` goes to lane i of vector j.
template <int N>
TP_INLINE void deal(U32* vectors) {
  TP_UNROLL for (int round = 0; round < __builtin_ctz(N); ++round) {
    U32 dealt[N];
    TP_UNROLL for (int i = 0; i < N / 2; ++i) {
      dealt[i] = shuffle<Alternate<0>>(vectors[2 * i], vectors[2 * i + 1]);
      dealt[i + N / 2] = shuffle<Alternate<1>>(vectors[2 * i], vectors[2 * i + 1]);
    }
    TP_UNROLL for (int i = 0; i < N; ++i) vectors[i] = dealt[i];
  }
}

// A row holds three things, each padded with zeros:
// - its planes, of floats, or of the int8 levels that an integer Dot takes;
// - for each group, the step between those levels;
// - for each group, what its bias, or without biases its scale, is multiplied by. So the products
//   take the codes as they are stored.
template <class Dot>
class Activations {
 public:
  static constexpr bool kHasSteps = Dot::kTerms > 1;
  const Index steps_at, sums_at, stride;

  // Rows of zeros follow, up to a multiple of `unit`.
  Activations(const Quantized& w, const float* x, Index rows, Index unit = 1)
      : steps_at(rounded_up(w.words, kWordLanes) * Dot::kPlanes),
        sums_at(steps_at + rounded_up(w.groups, kWordLanes)),
        stride(sums_at + rounded_up(w.groups, kWordLanes)),
        block_(rounded_up(rows, unit) * stride * sizeof(Word)) {
    Word* const all = as<Word>(block_.data);
    std::memset(all + rows * stride, 0, (rounded_up(rows, unit) - rows) * stride * sizeof(Word));
    parallel_ranges(rows, 4.0 * w.depth, [&](Index begin, Index end) {
      for (Index r = begin; r < end; ++r) lay_out(w, x + r * w.depth, all + r * stride);
    });
  }

  const Word* row(Index r) const { return as<Word>(block_.data) + r * stride; }

 private:
  static constexpr Index kChunk = 512, kInVector = Dot::kCodesInWord * kWordLanes;

  // Writes the levels of a group as int32, and returns their step.
  static TP_INLINE float to_levels(Word* levels, const float* x, Index count, float& sum) {
    // As integers, magnitudes keep their order and NaN is the greatest.
    I32 peaks{};
    for (Index i = 0; i < count; i += kWordLanes)
      peaks = larger(peaks, read<I32>(x + i) & 0x7fffffff);
    const int peak = fold(peaks, [](I32 a, I32 b) TP_LAMBDA { return larger(a, b); });
    const float step = peak < 0x7f800000 ? bits_as<float>(peak) / 127 : __builtin_nanf("");
    const F32 divisor = splat(step == 0 ? 1.0f : step);
    I32 total{};
    for (Index i = 0; i < count; i += kWordLanes) {
      const F32 ratio = smaller(larger(read<F32>(x + i) / divisor, splat(-127.0f)), splat(127.0f));
      // Beside this number floats are whole, so the addition rounds and the low bits are the level.
      constexpr float kRounder = 0x1.8p23f;
      const I32 level = (I32)(ratio + kRounder) - (I32)splat(kRounder);
      write(levels + i, level);
      total += level;
    }
    sum = float(fold(total, Plus{})) * step;
    return step;
  }

  static TP_INLINE void to_planes(Word* planes, const Word* elements) {
    constexpr int kFieldBits = 32 / Dot::kTerms;
    U32 vectors[Dot::kCodesInWord];
    TP_UNROLL for (int i = 0; i < Dot::kCodesInWord; ++i) {
      vectors[i] = read<U32>(elements + i * kWordLanes);
    }
    deal<Dot::kCodesInWord>(vectors);
    TP_UNROLL for (int p = 0; p < Dot::kPlanes; ++p) {
      U32 plane{};
      TP_UNROLL for (int t = 0; t < Dot::kTerms; ++t) {
        plane |= (vectors[p + t * Dot::kPlanes] & (~0u >> (32 - kFieldBits))) << (t * kFieldBits);
      }
      write(planes + p * kWordLanes, plane);
    }
  }

  void lay_out(const Quantized& w, const float* x, Word* to) const {
    float *steps = reinterpret_cast<float*>(to + steps_at), *sums = steps + (sums_at - steps_at);
    write(sums - kWordLanes, F32{});
    write(to + stride - kWordLanes, F32{});
    const float factor = w.has_biases ? 1 : -w.zero_point();
    const Index group = w.group;
    alignas(64) Word elements[kChunk];
    for (Index first = 0; first < w.depth; first += kChunk) {
      const Index count = smaller(kChunk, w.depth - first);
      for (Index at = 0; at < count; at += group) {
        float sum;
        if constexpr (kHasSteps) {
          *steps++ = to_levels(elements + at, x + first + at, group, sum);
        } else {
          F32 total{};
          for (Index i = at; i < at + group; i += kWordLanes) {
            total += read<F32>(x + first + i);
            write(elements + i, read<F32>(x + first + i));
          }
          sum = fold(total, Plus{});
        }
        *sums++ = sum * factor;
      }
      for (Index at = count; at % kInVector != 0; at += kWordLanes) write(elements + at, U32{});
      for (Index at = 0; at < count; at += kInVector) {
        to_planes(to + (first + at) / Dot::kTerms, elements + at);
      }
    }
  }

  const Block block_;
};

}  // namespace tp::TP_ISA
