// The rows of x, laid out once for all the rows of codes that they will meet.
#pragma once

#include "quantized.h"

namespace tp::TP_ISA {

// The even lanes of two vectors, or the odd ones.
template <int First>
struct Alternate {
  static constexpr int from(int lane) { return 2 * lane + First; }
};

// Deinterleaves N vectors: element `i * N + j` goes to lane i of vector j.
template <int N>
TP_INLINE void deinterleave(U32* vectors) {
  TP_UNROLL for (int round = 0; round < __builtin_ctz(N); ++round) {
    U32 separated[N];
    TP_UNROLL for (int i = 0; i < N / 2; ++i) {
      separated[i] = shuffle<Alternate<0>>(vectors[2 * i], vectors[2 * i + 1]);
      separated[i + N / 2] = shuffle<Alternate<1>>(vectors[2 * i], vectors[2 * i + 1]);
    }
    TP_UNROLL for (int i = 0; i < N; ++i) vectors[i] = separated[i];
  }
}

// Lane i is `values[choice[i]]`. A group has two words or more, so lanes choose in pairs. Up to a
// vector of values is read.
TP_INLINE F32 chosen(const float* values, I32 choice) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((Integers)choice, read<F32>(values));
#elif defined(__AVX2__)
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(values)),
                              (Integers)choice);
#else
  return F32{values[0], values[0], values[choice[2]], values[choice[2]]};
#endif
}

// A row holds a record for each vector of words. It begins with the planes, of floats, or of the
// int8 levels that an integer Dot takes. The products take the codes as they are stored, so the
// zero point comes off apart, in one of two layouts. Both are padded with zeros.
// - `PerWord`, a record goes on with what each word's partial sum starts from, and then the step
//   between its levels. If there are biases, the sum of each group follows the records.
// - Otherwise the records are followed by each group's step, and then by what its bias, or without
//   biases its scale, is multiplied by.
template <class Dot, bool PerWord>
class Activations {
 public:
  static constexpr bool kHasSteps = Dot::kTerms > 1;
  static constexpr Index kStarts = Dot::kPlanes * kWordLanes, kSteps = kStarts + kWordLanes;
  static constexpr Index kRecord = PerWord ? kSteps + kHasSteps * kWordLanes : kStarts;
  const Index steps_at, sums_at, stride;

  // Rows of zeros follow, up to a multiple of `unit`.
  Activations(const Quantized& w, const float* x, Index rows, Index unit = 1)
      : steps_at(blocks_of(kWordLanes, w.words) * kRecord),
        sums_at(steps_at + (PerWord ? 0 : rounded_up(w.groups, kWordLanes))),
        stride(sums_at + rounded_up(w.groups, kWordLanes)),
        block_(rounded_up(rows, unit) * stride * sizeof(Word)) {
    Word* const all = as<Word>(block_.data);
    std::memset(all + rows * stride, 0, (rounded_up(rows, unit) - rows) * stride * sizeof(Word));
    parallel_ranges(rows, 4.0 * w.depth, [&](Index begin, Index end) {
      for (Index r = begin; r < end; ++r) lay_out(w, x + r * w.depth, all + r * stride);
    });
  }

  const Word* row(Index r) const { return as<Word>(block_.data) + r * stride; }

  // Where a row keeps the first plane of a word. The rest of its record follows a vector apart.
  static constexpr Index place_of(Index word) {
    return Index(std::size_t(word) / kWordLanes) * kRecord + (word & (kWordLanes - 1));
  }

 private:
  static constexpr Index kInVector = Dot::kCodesInWord * kWordLanes;

  // Lane i folds group i of `count` elements, from what `take` makes of each vector.
  template <class Take, class Combine>
  static TP_INLINE auto fold_groups(Index group, Index count, Take take, Combine combine) {
    decltype(take(0)) folds[kWordLanes] = {};
    for (Index first = 0, g = 0; first < count; first += group, ++g) {
      auto folded = take(first);
      TP_ROLLED for (Index at = first + kWordLanes; at < first + group; at += kWordLanes) {
        folded = combine(folded, take(at));
      }
      folds[g] = folded;
    }
    return fold_each(folds, combine);
  }

  // Writes the levels of up to a vector of groups as int32, and returns their steps.
  static TP_INLINE F32 to_levels(Word* levels, const float* x, Index group, Index count) {
    // As integers, magnitudes keep their order and NaN is the greatest.
    const I32 peaks = fold_groups(
        group, count, [&](Index at) TP_LAMBDA { return read<I32>(x + at) & 0x7fffffff; },
        [](I32 a, I32 b) TP_LAMBDA { return larger(a, b); });
    const F32 steps = peaks < 0x7f800000 ? (F32)peaks / 127 : splat(__builtin_nanf(""));
    const F32 divisors = steps == 0 ? splat(1.0f) : steps;
    const int shift = __builtin_ctzll(group);
    for (Index at = 0; at < count; at += kWordLanes) {
      const F32 ratio = read<F32>(x + at) / divisors[at >> shift];
      const F32 inside = smaller(larger(ratio, splat(-127.0f)), splat(127.0f));
      // Beside this number floats are whole, so the addition rounds and the low bits are the level.
      constexpr float kRounder = 0x1.8p23f;
      write(levels + at, (I32)(inside + kRounder) - (I32)splat(kRounder));
    }
    return steps;
  }

  static TP_INLINE void to_record(Word* record, const Word* elements, U32 zero_points) {
    constexpr int kFieldBits = 32 / Dot::kTerms;
    U32 vectors[Dot::kCodesInWord], at_zero{};
    TP_UNROLL for (int i = 0; i < Dot::kCodesInWord; ++i) {
      vectors[i] = read<U32>(elements + i * kWordLanes);
    }
    deinterleave<Dot::kCodesInWord>(vectors);
    TP_UNROLL for (int p = 0; p < Dot::kPlanes; ++p) {
      U32 plane{};
      TP_UNROLL for (int t = 0; t < Dot::kTerms; ++t) {
        plane |= (vectors[p + t * Dot::kPlanes] & (~0u >> (32 - kFieldBits))) << (t * kFieldBits);
      }
      write(record + p * kWordLanes, plane);
      if constexpr (PerWord) at_zero = Dot::add(at_zero, zero_points, plane);
    }
    if constexpr (PerWord) write(record + kStarts, -(typename Dot::Partial)at_zero);
  }

  // A vector of groups at a time, which fills whole records.
  void lay_out(const Quantized& w, const float* x, Word* record) const {
    const Index group = w.group, chunk = group * kWordLanes;
    const U32 zero_points = Dot::plane(splat(w.word_of_zeros()), 0);
    const I32 group_of_lane = lane_numbers<I32>() >> w.group_shift;
    Word* sums = record + sums_at;
    alignas(64) Word elements[kLargestGroup * kWordLanes];
    alignas(64) float steps[2 * kWordLanes] = {};
    for (Index first = 0; first < w.depth; first += chunk, sums += kWordLanes) {
      const Index count = smaller(chunk, w.depth - first);
      if constexpr (kHasSteps) {
        write(steps, to_levels(elements, x + first, group, count));
        if constexpr (!PerWord) write(sums - (sums_at - steps_at), read<F32>(steps));
      } else {
        std::memcpy(elements, x + first, count * sizeof(float));
      }
      if (w.has_biases || !PerWord) {
        using V = std::conditional_t<kHasSteps, I32, F32>;
        const auto take = [&](Index at) TP_LAMBDA { return read<V>(elements + at); };
        const F32 totals = convert<float>(fold_groups(group, count, take, Plus{}));
        write(sums, (kHasSteps ? totals * read<F32>(steps) : totals) * w.offset_factor());
      }
      for (Index at = count; at % kInVector != 0; at += kWordLanes) write(elements + at, U32{});
      for (Index at = 0; at < count; at += kInVector, record += kRecord) {
        to_record(record, elements + at, zero_points);
        if constexpr (kHasSteps && PerWord) {
          write(record + kSteps,
                chosen(steps + (at / Dot::kCodesInWord >> w.group_shift), group_of_lane));
        }
      }
    }
  }

  const Block block_;
};

}  // namespace tp::TP_ISA
