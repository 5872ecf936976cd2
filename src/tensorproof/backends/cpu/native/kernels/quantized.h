// Matrices of 4- or 8-bit codes, and the ways to multiply a vector of their 32-bit words.
#pragma once

#include "tiles.h"

namespace tp::TP_ISA {

using Word = std::uint32_t;
constexpr int kWordLanes = kLanes<Word>;
constexpr Index kLargestGroup = 128;
// What x86's integer intrinsics take.
using Integers = Vec<long long>;

// The shape of a matrix whose rows are `depth` weights, and the dtype of its scales and biases.
struct Quantized {
  const int bits;
  const Index depth, group, words, groups;
  // The group of a word is its number shifted by this.
  const int group_shift;
  const bool has_biases;
  const Index scale_size;
  void (*widen)(float* to, const char* from, Index count);
  // Transposes `count` scales of each of `rows` dense rows into a panel with a row for each group.
  void (*pack_scales)(float* to, char* from, Index groups, Index count, Index rows);

  explicit Quantized(const Request& request);

  // Without biases, the code that stands for zero.
  float zero_point() const { return has_biases ? 0.0f : float(1 << (bits - 1)); }
  Word word_of_zeros() const { return has_biases ? 0 : bits == 4 ? 0x88888888 : 0x80808080; }
  // A group's offset is this times its bias, or without biases its scale.
  float offset_factor() const { return has_biases ? 1 : -zero_point(); }
  char* scales_at(char* scales, Index row, Index first = 0) const {
    return scales + (row * groups + first) * scale_size;
  }
};

// Where each operand of a product is, among a kernel's data. All are dense, and x and the output
// are float32. Without biases, the scales stand in their place.
enum { kX, kCodes, kOut, kScales, kBiases };

// A word is multiplied in planes. Each holds `Terms` of its codes in fields of equal width, which
// takes one shift and one mask. That leaves the codes out of order, so x is laid out to match.
template <int Bits, int Terms>
struct Planes {
  static constexpr int kTerms = Terms, kCodesInWord = 32 / Bits, kPlanes = kCodesInWord / Terms;

  // Field t of the result is code `p + t * kPlanes`.
  static TP_INLINE U32 plane(U32 words, int p) {
    using Fields = Vec<std::conditional_t<Terms == 1, Word, std::uint16_t>>;
    constexpr Word kMask = ((1u << Bits) - 1) * (Terms == 1 ? 1 : Terms == 2 ? 0x10001 : 0x1010101);
    const U32 moved = (U32)((Fields)words >> (p * Bits));
    return Terms <= 2 && p == kPlanes - 1 ? moved : moved & kMask;
  }
};

// Each of these adds the products of a plane's fields to a partial sum in its lane, which may take
// the terms of up to 32 codes before it is `finished`.
template <int Bits>
struct FloatDot : Planes<Bits, 1> {
  using Partial = F32;
  // The same planes. A shuffle takes a byte out in one step, where a shift and a mask are two.
  static TP_INLINE U32 plane(U32 words, int p) {
#if defined(__AVX2__)
    using Bytes = Planes<Bits, 4>;
    const int byte = p / Bytes::kPlanes;
    if (byte == 1 || byte == 2) {
      const U32 choice = lane_numbers<U32>() % 4 * 4 + (0x80808000 + byte);
      return (U32)TP_X86(shuffle_epi8)((Integers)Bytes::plane(words, p % Bytes::kPlanes),
                                       (Integers)choice);
    }
    if (byte == 3) return Bytes::plane(words, p % Bytes::kPlanes) >> 24;
    return Bytes::plane(words, p) & 0xff;
#else
    return Planes<Bits, 1>::plane(words, p);
#endif
  }
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 x) {
    return (U32)multiply_add(convert<float>((I32)codes), (F32)x, (F32)partial);
  }
  static TP_INLINE F32 finished(U32 partial) { return (F32)partial; }
};

#if defined(__AVX512F__)
// A permutation looks at four bits of each lane, so it masks a code and converts it in one step.
template <>
struct FloatDot<4> : Planes<4, 1> {
  using Partial = F32;
  static TP_INLINE U32 plane(U32 words, int p) {
    return (U32)_mm512_permutexvar_ps((Integers)(words >> (4 * p)), lane_numbers<F32>());
  }
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 x) {
    return (U32)multiply_add((F32)codes, (F32)x, (F32)partial);
  }
  static TP_INLINE F32 finished(U32 partial) { return (F32)partial; }
};
#endif

// In each lane, the sum of the products of its two signed halves.
TP_INLINE U32 pair_products(U32 a, U32 b) {
#if defined(__x86_64__)
  return (U32)TP_X86(madd_epi16)((Integers)a, (Integers)b);
#elif defined(__aarch64__)
  const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
  return (U32)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                         vmull_high_s16(left, right));
#else
  return (U32)(((I32)a >> 16) * ((I32)b >> 16) + ((I32)(a << 16) >> 16) * ((I32)(b << 16) >> 16));
#endif
}

template <int Bits>
struct PairDot : Planes<Bits, 2> {
  using Partial = U32;
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 x) {
    return partial + pair_products(codes, x);
  }
  static TP_INLINE F32 finished(U32 partial) { return convert<float>((I32)partial); }
};

#if defined(__AVX2__)
// Sums in 16 bits, which hold 16 terms of 15 * 127. With 8-bit codes even two would saturate.
struct NibbleDot : Planes<4, 4> {
  using Partial = Vec<std::uint16_t>;
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 x) {
    return (U32)((Partial)partial + (Partial)TP_X86(maddubs_epi16)((Integers)codes, (Integers)x));
  }
  static TP_INLINE F32 finished(U32 partial) {
    return convert<float>((I32)pair_products(partial, splat(0x10001u)));
  }
};
#else
using NibbleDot = PairDot<4>;
#endif

#if defined(__AVX512F__)
template <int Bits>
struct ByteDot : Planes<Bits, 4> {
  using Partial = U32;
  // In assembly, so that neither the build nor the compiler needs to know the extension.
  static TP_INLINE U32 add(U32 partial, U32 codes, U32 x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(codes), "v"(x));
    return partial;
  }
  static TP_INLINE F32 finished(U32 partial) { return convert<float>((I32)partial); }
};
#endif

// Keeps the compiler from regrouping a sum of integers, for which it has too few registers.
TP_INLINE void settle([[maybe_unused]] U32& partial) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(partial));
#endif
}

// A tile of codes has an integer sum and a float total for each result, and both must stay in
// registers.
constexpr int kCodeVectors = 2;
constexpr Index kCodePanel = kCodeVectors * kWordLanes;
// Tiles of codes are compiled for even heights only.
constexpr int kRowUnit = 2;

// Builds K with this processor's best way to multiply codes by int8.
template <template <class> class K>
Kernel* with_integer_dot(const Request& request) {
  const bool is_narrow = request.integer("bits") == 4;
#if defined(__AVX512F__)
  if (__builtin_cpu_supports("avx512vnni")) {
    return is_narrow ? plain<K<ByteDot<4>>>(request) : plain<K<ByteDot<8>>>(request);
  }
#endif
  return is_narrow ? plain<K<NibbleDot>>(request) : plain<K<PairDot<8>>>(request);
}

// Calls `visit(word, column, words)` for the first `count` words of up to a panel's rows of codes.
// Lane i of `words` is from row `column + i`, or zero if there is no such row.
template <class Visit>
TP_INLINE void each_word_across(const Word* codes, Index stride, Index rows, Index count,
                                Visit visit) {
  for (Index column = 0; column < kTileColumns<float>; column += kWordLanes) {
    for (Index first = 0; first < count; first += kWordLanes) {
      const int present = int(smaller<Index>(kWordLanes, count - first));
      U32 square[kWordLanes];
      if (present == kWordLanes && column + kWordLanes <= rows) {
        TP_UNROLL for (int i = 0; i < kWordLanes; ++i) {
          const Word* from = codes + (column + i) * stride + first;
          prefetch(from, kTileColumns<float> * stride * sizeof(Word));
          square[i] = read<U32>(from);
        }
      } else {
        TP_UNROLL for (int i = 0; i < kWordLanes; ++i) {
          square[i] =
              column + i < rows ? read<U32>(codes + (column + i) * stride + first, present) : U32{};
        }
      }
      transpose(square);
      for (int i = 0; i < present; ++i) visit(first + i, column, square[i]);
    }
  }
}

Kernel* quantized_few_rows(const Request& request);
Kernel* quantized_packed(const Request& request);
Kernel* quantized_packed_int8(const Request& request);

}  // namespace tp::TP_ISA
