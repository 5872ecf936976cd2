// The rows of x as int8, for integer products with a band's codes.
//
// Rounded to `activation_bits`, a group is one limb of levels. Otherwise it is split without any
// error: its elements are whole multiples of the lowest bit among them, and their digits in base
// 256 are its limbs. Five are usual for float32, and their products cost half of what floats do.
#pragma once

#include "../simd/functions.h"
#include "block_formats.h"
#include "quantized.h"

namespace tp::TP_ISA {

// Each of these gives `start` plus the products of a group's codes with `levels(plane)`. Where
// there are many at once, `add` takes one plane, and `total` must end each run of `kRun`.
#if defined(__AVX512F__)
template <class F>
struct QuadSums {
  static constexpr int kRun = F::kPlanes;
  static constexpr bool kIsWide = true, kNeedsStart = F::kZero != 0, kTakesLimbs = true;
  static TP_INLINE U32 add(U32 partial, U32 codes, const Word* levels) {
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(partial) : "v"(codes), "m"(*levels));
    return partial;
  }
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 levels) {
    return ByteDot<8>::add(partial, codes, levels);
  }
};
#endif

// What every processor has. `add` gives sums of 32 bits if `kIsWide`, and else of 16, which hold
// the products of `kRun` planes.
template <class F>
struct PlainSums {
  static constexpr bool kNeedsStart = F::kZero != 0, kTakesLimbs = true;
#if defined(__AVX2__)
  static constexpr int kMostRun = 32767 / (2 * 128 * F::kMostCode);
  static constexpr int kRun = kMostRun >= F::kPlanes ? F::kPlanes : kMostRun >= 4 ? 4 : 2;
  static constexpr bool kIsWide = false;
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 levels) {
    return NibbleDot::add(partial, codes, levels);
  }
#else
  static constexpr int kRun = F::kPlanes;
  static constexpr bool kIsWide = true;
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 levels) {
#if defined(__ARM_FEATURE_DOTPROD)
    return (U32)vdotq_s32((int32x4_t)partial, (int8x16_t)codes, (int8x16_t)levels);
#elif defined(__aarch64__)
    const int8x16_t left = (int8x16_t)codes, right = (int8x16_t)levels;
    const int16x8_t pairs =
        vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
    return (U32)vpadalq_s16((int32x4_t)partial, pairs);
#else
    using Halves = Vec<std::int16_t>;
    const Halves even = (Halves)((Vec<std::uint16_t>)levels << 8) >> 8, odd = (Halves)levels >> 8;
    return partial + pair_products(codes & 0x00ff00ff, (U32)even) +
           pair_products((U32)((Vec<std::uint16_t>)codes >> 8), (U32)odd);
#endif
  }
#endif
  static TP_INLINE U32 add(U32 partial, U32 codes, const Word* levels) {
    return add(partial, codes, splat(*levels));
  }
};

#if defined(__AVX2__) || defined(__aarch64__)
// Codes that fill their bytes would saturate x86's sums of pairs, and be negative to Arm. So their
// zero comes off first.
template <>
struct PlainSums<EightBits> {
  static constexpr int kRun = EightBits::kPlanes;
  // x86 moves a code's sign to its level, which therefore may not be -128, as a limb's can.
  static constexpr bool kIsWide = true, kNeedsStart = false, kTakesLimbs = false;
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 levels) {
    const U32 centred = codes ^ 128 * kEachByte;
#if defined(__aarch64__)
    return PlainSums<FourBits>::add(partial, centred, levels);
#else
    using Signed = Vec<std::int8_t>;
#if defined(__AVX512F__)
    const Signed turned = (Signed)centred < 0 ? -(Signed)levels : (Signed)levels;
#else
    const Signed turned = (Signed)_mm256_sign_epi8((Integers)levels, (Integers)centred);
#endif
    const auto pairs = TP_X86(maddubs_epi16)(TP_X86(abs_epi8)((Integers)centred), (Integers)turned);
    return partial + pair_products((U32)pairs, splat(0x10001u));
#endif
  }
  static TP_INLINE U32 add(U32 partial, U32 codes, const Word* levels) {
    return add(partial, codes, splat(*levels));
  }
};
#endif

// `start` plus the products of a group's planes with `levels(plane)`.
template <class F, class Sums, class Take>
TP_INLINE U32 group_sum(U32 start, const U32* planes, Take levels) {
  TP_UNROLL for (int first = 0; first < F::kPlanes; first += Sums::kRun) {
    U32 partial = Sums::kIsWide ? start : U32{};
    TP_UNROLL for (int p = first; p < first + Sums::kRun; ++p) {
      partial = Sums::add(partial, planes[p], levels(p));
    }
    start = Sums::kIsWide ? partial : start + pair_products(partial, splat(0x10001u));
  }
  return start;
}

// Calls `visit(format, sums)` with this processor's best way to multiply codes by int8.
template <class Visit>
auto with_sums(Format format, Visit visit) {
  return with_codes(format, [&](auto f) {
#if defined(__AVX512F__)
    if (__builtin_cpu_supports("avx512vnni")) return visit(f, QuadSums<decltype(f)>{});
#endif
    return visit(f, PlainSums<decltype(f)>{});
  });
}

// A record has the fields of a vector of groups, a group in each lane: the count of its limbs, the
// value of its lowest limb's one, and the sum of its elements. Then come the limbs from the lowest,
// each as its planes and what its product starts from, which takes off the codes' zero.
template <class F>
class Levels {
 public:
  // A sum of products in units of the lowest limb must fit float32.
  static constexpr int kMostLimbs = 12, N = kBand;
  static constexpr Index kCount = 0, kStep = N, kSum = 2 * N, kLimbs = 3 * N;
  static constexpr Index kStart = F::kPlanes * N, kLimb = kStart + N;
  static constexpr Index record_of(bool rounds) {
    return kLimbs + (rounds ? 1 : kMostLimbs) * kLimb;
  }
  const Index strip_rows, record, records;

  // The rows come in strips, in which the records of one depth lie side by side. So a kernel finds
  // each row at a constant distance. Rows of zeros fill the last strip.
  Levels(const float* x, Index rows, Index depth, bool rounds, Index strip_rows)
      : strip_rows(strip_rows),
        record(record_of(rounds)),
        records(blocks_of(N * F::kGroup, depth)),
        block_(rounded_up(rows, strip_rows) * records * record * sizeof(Word)) {
    const Index count = rounded_up(rows, strip_rows) * records;
    parallel_ranges(count, 8.0 * N * F::kGroup, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index row = i / records, first = i % records * N * F::kGroup;
        Word* const to = const_cast<Word*>(at(row, first / F::kGroup));
        if (row >= rows) {
          std::memset(to, 0, record * sizeof(Word));
          continue;
        }
        F32 elements[F::kGroup];
        across(elements, x + row * depth + first, (depth - first) / F::kGroup);
        rounds ? round(to, elements) : split(to, elements);
      }
    });
  }

  // The group's lane of its record's first field.
  TP_INLINE const Word* at(Index row, Index group) const {
    const Index within = row % strip_rows;
    return as<Word>(block_.data) + ((row - within) * records + within) * record +
           offset_of(group, strip_rows * record);
  }
  static TP_INLINE Index offset_of(Index group, Index strip_record) {
    return Index(std::size_t(group) / N) * strip_record + (group & (N - 1));
  }

 private:
  static TP_INLINE void across(F32* elements, const float* x, Index groups) {
    for (int first = 0; first < F::kGroup; first += N) {
      F32 square[N];
      TP_UNROLL for (int g = 0; g < N; ++g) {
        square[g] = g < groups ? read<F32>(x + g * F::kGroup + first) : F32{};
      }
      transpose(square);
      TP_UNROLL for (int i = 0; i < N; ++i) elements[first + i] = square[i];
    }
  }

  // As integers, magnitudes keep their order and NaN is the greatest.
  static TP_INLINE I32 size_of(F32 element) { return (I32)element & 0x7fffffff; }

  // The same byte of four vectors, as one.
  static TP_INLINE U32 gathered(const U32* four, int byte) {
    U32 plane{};
    TP_UNROLL for (int b = 0; b < 4; ++b) plane |= moved(four[b], 8 * (b - byte)) & 255u << 8 * b;
    return plane;
  }

  static TP_INLINE I32 finish(Word* limb) {
    U32 ones[F::kPlanes];
    TP_UNROLL for (int p = 0; p < F::kPlanes; ++p) ones[p] = splat(kEachByte);
    const U32 sum = group_sum<F, PlainSums<Codes<F::kGroup, 1, 0>>>(
        U32{}, ones, [&](int p) TP_LAMBDA { return read<U32>(limb + p * N); });
    write(limb + kStart, (I32)sum * -F::kZero);
    return (I32)sum;
  }

  static void round(Word* to, const F32* elements) {
    I32 peaks{};
    TP_UNROLL for (int i = 0; i < F::kGroup; ++i) peaks = larger(peaks, size_of(elements[i]));
    const F32 steps = peaks < 0x7f800000 ? (F32)peaks / 127 : splat(__builtin_nanf(""));
    const F32 divisors = steps == 0 ? splat(1.0f) : steps;
    for (int p = 0; p < F::kPlanes; ++p) {
      U32 levels[4];
      TP_UNROLL for (int b = 0; b < 4; ++b) {
        const F32 ratio = elements[4 * p + b] / divisors;
        levels[b] = (U32)(smaller(larger(ratio, splat(-127.0f)), splat(127.0f)) + kRounder);
      }
      write(to + kLimbs + p * N, gathered(levels, 0));
    }
    write(to + kStep, steps);
    write(to + kSum, convert<float>(finish(to + kLimbs)) * steps);
  }

  // A group that cannot be split gets a count past `kMostLimbs`.
  static void split(Word* to, F32* rest) {
    I32 peaks{}, carries[F::kGroup];
    U32 below_lowest = splat(0x7e800000u - 1);
    F32 sums[4] = {};
    TP_UNROLL for (int i = 0; i < F::kGroup; ++i) {
      const I32 size = size_of(rest[i]);
      const F32 lowest = (size & 0x7fffff) == 0 ? (F32)size : (F32)size - (F32)(size & (size - 1));
      // Zero wraps to the greatest.
      below_lowest = smaller(below_lowest, (U32)lowest - 1);
      peaks = larger(peaks, size), sums[i % 4] += rest[i], carries[i] = I32{};
    }
    const I32 units = (I32)below_lowest + 1;
    // Digits end at 127, so a peak just below a power of two counts as that power.
    const I32 bits = (I32)(((U32)peaks + 0x20000) >> 23) - (units >> 23) + 2;
    const I32 is_refused = (peaks >= 0x7f800000) | (units < 0x00800000);
    const I32 counts = is_refused ? splat(kMostLimbs + 1) : larger((bits + 7) >> 3, splat(1));
    write(to + kCount, counts), write(to + kStep, units);
    write(to + kSum, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    const int most = fold(counts, [](I32 a, I32 b) TP_LAMBDA { return larger(a, b); });
    if (most > kMostLimbs) return;
    F32 factor = (F32)(0x7f000000 - units);
    for (int limb = 0; limb < most; limb += 3, factor = splat(1.0f)) {
      Word* const three = to + kLimbs + limb * kLimb;
      for (int p = 0; p < F::kPlanes; ++p) {
        U32 digits[4];
        TP_UNROLL for (int b = 0, i = 4 * p; b < 4; ++b, ++i) {
          const F32 whole = rest[i] * factor, upper = whole * 0x1p-24f;
          const F32 rounder = (F32)(((U32)upper & 0x80000000) | (U32)splat(0x1p23f));
          rest[i] = size_of(upper) < (I32)splat(0x1p23f) ? (upper + rounder) - rounder : upper;
          // With 128 added to each, digits from -128 to 127 are the bytes of a plain number.
          const I32 raised =
              convert<int>(multiply_add(rest[i], splat(-0x1p24f), whole)) + carries[i] + 0x808080;
          carries[i] = raised >> 24, digits[b] = (U32)raised;
        }
        TP_UNROLL for (int l = 0; l < 3; ++l) {
          write(three + l * kLimb + p * N, gathered(digits, l) ^ 128 * kEachByte);
        }
      }
      if constexpr (F::kZero != 0) {
        TP_UNROLL for (int l = 0; l < 3; ++l) finish(three + l * kLimb);
      }
    }
  }

  const Block block_;
};

TP_INLINE F32 splat_float(const Word* field) { return splat(bits_as<float>(*field)); }

}  // namespace tp::TP_ISA
