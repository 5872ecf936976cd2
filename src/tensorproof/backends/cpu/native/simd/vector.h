// Vectors of the widest size that this build's instruction set has, on the compiler's own vector
// types. Intrinsics appear only where the compiler would not find the instruction.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "../kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TP_INLINE inline __attribute__((always_inline))
#define TP_LAMBDA __attribute__((always_inline))
#define TP_NOINLINE __attribute__((noinline))
#define TP_ROLLED _Pragma("GCC unroll 1")
#define TP_UNROLL _Pragma("GCC unroll 32")

namespace tp::TP_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(Element<V>);
// What a comparison gives: all ones or all zeros in each lane.
template <class V>
using Mask = decltype(std::declval<V>() < std::declval<V>());

using F32 = Vec<float>;
using F64 = Vec<double>;
using U32 = Vec<std::uint32_t>;
using I32 = Vec<std::int32_t>;

template <class To, class From>
TP_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class To, class V>
TP_INLINE Vec<To, kLanesOf<V>> convert(V v) {
  return __builtin_convertvector(v, Vec<To, kLanesOf<V>>);
}

// Subtracting zero, unlike adding it, keeps the sign of -0.
template <class T, int N = kLanes<T>>
TP_INLINE Vec<T, N> splat(T value) {
  return value - Vec<T, N>{};
}

template <class V, int... Lane>
TP_INLINE V lane_numbers(std::integer_sequence<int, Lane...>) {
  return V{Element<V>(Lane)...};
}
template <class V>
TP_INLINE V lane_numbers() {
  return lane_numbers<V>(std::make_integer_sequence<int, kLanesOf<V>>{});
}

// Lane i of the result is lane `Pick::from(i)` of a, or of b if that is past a's end.
template <class Pick, class V, int... Lane>
TP_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::from(Lane)...);
#else
  return __builtin_shuffle(a, b, Mask<V>{Pick::from(Lane)...});
#endif
}
template <class Pick, class V>
TP_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

// One rounding where the processor has the instruction, and two on the x86 baseline.
template <class V>
TP_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}
// Both give b if either is NaN.
template <class V>
TP_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
TP_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

#if defined(__x86_64__)
#if defined(__AVX512F__)
#define TP_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define TP_X86(name) _mm256_##name
#else
#define TP_X86(name) _mm_##name
#endif
TP_INLINE F32 larger(F32 a, F32 b) { return TP_X86(max_ps)(a, b); }
TP_INLINE F32 smaller(F32 a, F32 b) { return TP_X86(min_ps)(a, b); }
#endif

#if defined(__FMA__)
TP_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return TP_X86(fmadd_ps)(a, b, c); }
TP_INLINE F64 multiply_add(F64 a, F64 b, F64 c) { return TP_X86(fmadd_pd)(a, b, c); }
#elif defined(__aarch64__)
TP_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
TP_INLINE F64 multiply_add(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
#endif

// Bit i is set if lane i of the mask is.
template <class M>
TP_INLINE unsigned lane_bits(M mask) {
#if defined(__AVX512F__)
  return kLanesOf<M> == 16 ? _mm512_movepi32_mask((__m512i)mask)
                           : _mm512_movepi64_mask((__m512i)mask);
#elif defined(__x86_64__)
  return kLanesOf<M> == kLanes<float> ? TP_X86(movemask_ps)((F32)mask)
                                      : TP_X86(movemask_pd)((F64)mask);
#else
  unsigned bits = 0;
  TP_UNROLL for (int i = 0; i < kLanesOf<M>; ++i) bits |= unsigned(mask[i]) & 1u << i;
  return bits;
#endif
}

template <class M>
TP_INLINE bool any(M mask) {
  return lane_bits(mask) != 0;
}

// A count of lanes is an int, or this for all of them, which needs no mask.
struct Full {};

template <class V>
TP_INLINE V read(const void* from, Full = {}) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class V>
TP_INLINE void write(void* to, V v, Full = {}) {
  std::memcpy(to, &v, sizeof v);
}

// The first `count` lanes, at least one. The rest read as zero, and their memory is not touched.
template <class V>
TP_INLINE V read(const void* from, int count) {
  constexpr int kSize = sizeof(Element<V>);
#if defined(__AVX512F__)
  [[maybe_unused]] const std::uint64_t bytes = sizeof(V) <= 64 ? ~0ull >> (64 - count * kSize) : 0;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi8(bytes, from);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi8(__mmask32(bytes), from);
  if constexpr (sizeof(V) == 16) return (V)_mm_maskz_loadu_epi8(__mmask16(bytes), from);
  if constexpr (sizeof(V) == 8) return (V)_mm_maskz_loadu_epi8(__mmask16(bytes), from)[0];
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && kSize >= 4) {
    const I32 words = lane_numbers<I32>() < count * (kSize / 4);
    return (V)_mm256_maskload_epi32(static_cast<const int*>(from), (__m256i)words);
  } else if constexpr (sizeof(V) == 16 && kSize == 2) {
    // Masks come in 32 bits, so the last element is read on its own.
    const auto words = lane_numbers<Vec<int, 4>>() < count / 2;
    const V pairs = (V)_mm_maskload_epi32(static_cast<const int*>(from), (__m128i)words);
    const V last = V{} + static_cast<const Element<V>*>(from)[count - 1];
    return lane_numbers<V>() == Element<V>(count - 1) ? last : pairs;
  }
#endif
  V v{};
  std::memcpy(&v, from, count * kSize);
  return v;
}

template <class V>
TP_INLINE void write(void* to, V v, int count) {
  constexpr int kSize = sizeof(Element<V>);
#if defined(__AVX512F__)
  [[maybe_unused]] const std::uint64_t bytes = sizeof(V) <= 64 ? ~0ull >> (64 - count * kSize) : 0;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, bytes, (__m512i)v);
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, __mmask32(bytes), (__m256i)v);
  if constexpr (sizeof(V) == 16) return _mm_mask_storeu_epi8(to, __mmask16(bytes), (__m128i)v);
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && kSize >= 4) {
    const I32 words = lane_numbers<I32>() < count * (kSize / 4);
    return _mm256_maskstore_epi32(static_cast<int*>(to), (__m256i)words, (__m256i)v);
  } else if constexpr (sizeof(V) == 16 && kSize == 2) {
    const auto words = lane_numbers<Vec<int, 4>>() < count / 2;
    static_cast<Element<V>*>(to)[count - 1] = v[count - 1];
    return _mm_maskstore_epi32(static_cast<int*>(to), (__m128i)words, (__m128i)v);
  }
#endif
  std::memcpy(to, &v, count * kSize);
}

// `v` with `filler` in the lanes from `count` on.
template <class V>
TP_INLINE V padded(V v, int count, V filler) {
  return lane_numbers<Mask<V>>() < Element<Mask<V>>(count) ? v : filler;
}
template <class V>
TP_INLINE V padded(V v, Full, V) {
  return v;
}

// Calls `body(offset, lanes)` on each vector of a row of `length` elements of type A.
template <class A, class Body>
TP_INLINE void each_vector(Index length, Body body) {
  Index at = 0;
  for (; at + kLanes<A> <= length; at += kLanes<A>) body(at, Full{});
  if (at < length) body(at, int(length - at));
}

// The same for a body so short that the loop's own instructions would show.
template <class A, class Body>
TP_INLINE void each_vector_unrolled(Index length, Body body) {
  Index at = 0;
  for (; at + 4 * kLanes<A> <= length; at += 4 * kLanes<A>) {
    TP_UNROLL for (int i = 0; i < 4; ++i) body(at + i * kLanes<A>, Full{});
  }
  each_vector<A>(length - at, [&](Index i, auto n) TP_LAMBDA { body(at + i, n); });
}

template <class V>
TP_INLINE auto is_nan(V v) {
  return v != v;
}

template <class V, class Function, class... More>
TP_INLINE V each_lane(Function function, V v, More... more) {
  for (int i = 0; i < kLanesOf<V>; ++i) v[i] = function(v[i], more[i]...);
  return v;
}

// Addresses are formed as integers, because they may lie past the end of the array.
template <bool ToWrite = false, int Locality = 2>
TP_INLINE void prefetch(const void* base, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(base) + bytes_ahead), ToWrite,
                     Locality);
}

// For a run that is read or written in order, `Bytes` at a time. The hardware stops at the end of
// each page, and follows stores poorly.
template <int Bytes = 64>
TP_INLINE void fetch_ahead(const void* place) {
  TP_UNROLL for (int line = 0; line < Bytes; line += 64) prefetch<false, 3>(place, 1024 + line);
}

}  // namespace tp::TP_ISA
