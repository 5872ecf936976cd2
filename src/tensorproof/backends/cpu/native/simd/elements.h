// The 13 element types, and their way between memory and the vectors that they compute in.
#pragma once

#include "vector.h"

namespace tp::TP_ISA {

enum class Half : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};
enum class Bool : std::uint8_t {};

template <class T>
constexpr bool kIsShortFloat = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;
template <class T>
constexpr bool kIsFloat = kIsShortFloat<T> || std::is_floating_point_v<T>;

// The plain number that holds the bits of a T.
template <class T>
using Stored = std::conditional_t<kIsShortFloat<T>, std::uint16_t,
                                  std::conditional_t<std::is_same_v<T, Bool>, std::uint8_t, T>>;

// The type that a T computes and compares in.
template <class T>
using Wide = std::conditional_t<
    kIsFloat<T>, std::conditional_t<sizeof(T) == 8, double, float>,
    std::conditional_t<std::is_same_v<T, std::uint64_t>, std::uint64_t, std::int64_t>>;

// The type that sums of T are kept in. Unsigned arithmetic wraps, and has the same bits as signed.
template <class T>
using Accumulator = std::conditional_t<kIsFloat<T>, Wide<T>, std::uint64_t>;

using Shorts = Vec<std::uint16_t, kLanes<float>>;

TP_INLINE U32 zero_extended(Shorts bits) {
#if defined(__AVX512F__)
  return (U32)_mm512_cvtepu16_epi32((__m256i)bits);
#elif defined(__AVX2__)
  return (U32)_mm256_cvtepu16_epi32((__m128i)bits);
#elif defined(__x86_64__)
  return (U32)_mm_unpacklo_epi16(_mm_cvtsi64_si128(bits_as<long long>(bits)), __m128i{});
#elif defined(__aarch64__)
  return vmovl_u16(bits);
#else
  return convert<std::uint32_t>(bits);
#endif
}

TP_INLINE F32 widened(Shorts bits, BFloat16) { return (F32)(zero_extended(bits) << 16); }

TP_INLINE Shorts narrowed(F32 value, BFloat16) {
  const U32 bits = (U32)value, half_down = bits + 0x7fff;
  const U32 rounded = is_nan(value)           ? bits | 0x400000
                      : (bits & 0x10000) != 0 ? half_down + 1
                                              : half_down;
#if defined(__AVX512F__)
  const auto upper_halves = lane_numbers<Vec<std::uint16_t>>() * 2 + 1;
  return (Shorts)_mm512_castsi512_si256(
      _mm512_permutexvar_epi16((__m512i)upper_halves, (__m512i)rounded));
#elif defined(__AVX2__)
  const __m256i low = (__m256i)(rounded >> 16);
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#else
  return convert<std::uint16_t>(rounded >> 16);
#endif
}

#if defined(__AVX512F__)
TP_INLINE F32 widened(Shorts bits, Half) { return _mm512_cvtph_ps((__m256i)bits); }
TP_INLINE Shorts narrowed(F32 value, Half) { return (Shorts)_mm512_cvtps_ph(value, 0); }
#elif defined(__F16C__)
TP_INLINE F32 widened(Shorts bits, Half) { return _mm256_cvtph_ps((__m128i)bits); }
TP_INLINE Shorts narrowed(F32 value, Half) { return (Shorts)_mm256_cvtps_ph(value, 0); }
#elif defined(__aarch64__)
TP_INLINE F32 widened(Shorts bits, Half) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
TP_INLINE Shorts narrowed(F32 value, Half) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }
#else
TP_INLINE F32 widened(Shorts bits, Half) {
  const U32 word = zero_extended(bits), moved = (word & 0x7fff) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals on the way.
  const U32 magnitude =
      (I32)moved >= 0x0f800000 ? moved | 0x7f800000 : (U32)((F32)moved * 0x1p112f);
  return (F32)(magnitude | (word & 0x8000) << 16);
}
TP_INLINE Shorts narrowed(F32 value, Half) {
  const U32 bits = (U32)value & 0x7fffffff;
  const F32 magnitude = (F32)bits;
  // Beside 0.5 a float32 is spaced like a subnormal float16, so the addition does the rounding.
  const U32 subnormal = (U32)(magnitude + 0.5f) - 0x3f000000;
  const U32 normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  U32 result = magnitude < 0x1p-14f ? subnormal : normal;
  result = magnitude >= 65520.0f ? splat(0x7c00u) : result;
  result = value != value ? splat(0x7e00u) : result;
  return convert<std::uint16_t>(result | ((U32)value >> 16 & 0x8000));
}
#endif

// `convert`, spelled out where GCC would widen narrow integers a lane at a time.
template <class A, class V>
TP_INLINE Vec<A> extended(V v) {
#if defined(__AVX2__)
  using T = Element<V>;
  if constexpr (std::is_integral_v<T> && sizeof(V) <= 16 && sizeof(T) <= 2 && sizeof(A) == 8) {
    __m128i low{};
    std::memcpy(&low, &v, sizeof v);
    if constexpr (sizeof(T) == 1) {
      return convert<A>((Vec<std::int64_t>)(std::is_signed_v<T> ? TP_X86(cvtepi8_epi64)(low)
                                                                : TP_X86(cvtepu8_epi64)(low)));
    } else {
      return convert<A>((Vec<std::int64_t>)(std::is_signed_v<T> ? TP_X86(cvtepi16_epi64)(low)
                                                                : TP_X86(cvtepu16_epi64)(low)));
    }
  } else if constexpr (std::is_same_v<T, std::uint8_t> && std::is_same_v<A, float>) {
    __m128i low{};
    std::memcpy(&low, &v, sizeof v);
    return convert<A>((I32)TP_X86(cvtepu8_epi32)(low));
  }
#endif
  return convert<A>(v);
}

// Elements of type T as a vector of A.
template <class A, class T, class Count = Full>
TP_INLINE Vec<A> load_as(const T* from, Count count = {}) {
  const auto stored = read<Vec<Stored<T>, kLanes<A>>>(from, count);
  if constexpr (!kIsShortFloat<T>) {
    return extended<A>(stored);
  } else if constexpr (std::is_same_v<A, float>) {
    return widened(stored, T{});
  } else {
    Shorts half_full{};
    std::memcpy(&half_full, &stored, sizeof stored);
    const F32 wide = widened(half_full, T{});
    return convert<A>(read<Vec<float, kLanes<A>>>(&wide));
  }
}
template <class T, class Count = Full>
TP_INLINE Vec<Wide<T>> load(const T* from, Count count = {}) {
  return load_as<Wide<T>>(from, count);
}

template <class T, class V, class Count = Full>
TP_INLINE void store(T* to, V v, Count count = {}) {
  if constexpr (kIsShortFloat<T>) {
    write(to, narrowed(v, T{}), count);
  } else {
    write(to, convert<Stored<T>>(v), count);
  }
}

// Truncates, and sets the last bit if anything was lost. That keeps an inexact value off the ties
// of a narrower format, so rounding the result to 16 bits equals rounding the original once.
template <class From>
TP_INLINE float rounded_to_odd(From value) {
  if constexpr (std::is_same_v<From, double>) {
    const float nearest = float(value);
    const bool overshot = __builtin_fabs(double(nearest)) > __builtin_fabs(value);
    return bits_as<float>((bits_as<std::uint32_t>(nearest) - overshot) | (nearest != value));
  } else if constexpr (std::is_integral_v<From> && sizeof(From) == 8) {
    const bool negative = std::is_signed_v<From> && std::int64_t(value) < 0;
    std::uint64_t magnitude = negative ? 0 - std::uint64_t(value) : std::uint64_t(value);
    if (magnitude >> 53) magnitude = (magnitude & ~0x7ffull) | (magnitude & 0x7ff ? 0x800 : 0);
    return rounded_to_odd(negative ? -double(magnitude) : double(magnitude));
  } else if constexpr (std::is_integral_v<From> && sizeof(From) == 4) {
    return rounded_to_odd(double(value));
  } else {
    return float(value);
  }
}

template <class T>
constexpr T kHighest = T(std::make_unsigned_t<T>(~0ull) >> std::is_signed_v<T>);
template <class T>
constexpr T kLowest = T(~kHighest<T>);

// One element, by the contract of `cast`.
template <class To, class From>
TP_INLINE To cast(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsShortFloat<From>) {
    return cast<To>(float(widened(Shorts{std::uint16_t(value)}, From{})[0]));
  } else if constexpr (std::is_same_v<From, Bool>) {
    return cast<To>(std::uint8_t(value != Bool{}));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return Bool(value != 0);
  } else if constexpr (kIsShortFloat<To>) {
    return To(narrowed(F32{rounded_to_odd(value)}, To{})[0]);
  } else if constexpr (kIsFloat<From> && !kIsFloat<To>) {
    constexpr From kBelow = From(kLowest<To>), kAbove = From(kHighest<To> / 2 + 1) * 2;
    const From inside = value < kAbove ? (value > kBelow ? value : kBelow) : 0;
    return value >= kAbove ? kHighest<To> : To(inside);
  } else {
    return To(value);
  }
}

// A dense run of elements, by the contract of `cast`.
template <class To, class From>
void cast_run(To* __restrict to, const From* __restrict from, Index count) {
  if constexpr (kIsFloat<To> && kIsFloat<From> && sizeof(To) <= 4 && sizeof(From) <= 4) {
    each_vector_unrolled<float>(count, [&](Index at, auto n) TP_LAMBDA {
      if constexpr (kVectorBytes >= 32) fetch_ahead(to + at);
      store(to + at, load(from + at, n), n);
    });
  } else if constexpr (kIsShortFloat<To> || kIsShortFloat<From>) {
    constexpr Index kChunk = 256;
    float between[kChunk];
    for (Index at = 0; at < count; at += kChunk) {
      const Index n = smaller(kChunk, count - at);
      if constexpr (kIsShortFloat<From>) {
        cast_run(between, from + at, n);
      } else {
        for (Index i = 0; i < n; ++i) between[i] = rounded_to_odd(Stored<From>(from[at + i]));
      }
      cast_run(to + at, between, n);
    }
  } else {
    for (Index i = 0; i < count; ++i) to[i] = cast<To>(from[i]);
  }
}

// These call `visit` with a value of the C++ type that stands for a dtype, or for an item size.
// The switches name every dtype, so that a new one does not compile until each has its case.
template <class Visit>
auto with_float(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::F16: return visit(Half{});
    case DType::BF16: return visit(BFloat16{});
    case DType::F32: return visit(float{});
    case DType::F64: return visit(double{});
    case DType::Bool:
    case DType::U8:
    case DType::U16:
    case DType::U32:
    case DType::U64:
    case DType::I8:
    case DType::I16:
    case DType::I32:
    case DType::I64: break;
  }
  throw_unhandled(dtype);
}

// A bool goes as the uint8 0 or 1.
template <class Visit>
auto with_integer(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return visit(std::uint8_t{});
    case DType::U16: return visit(std::uint16_t{});
    case DType::U32: return visit(std::uint32_t{});
    case DType::U64: return visit(std::uint64_t{});
    case DType::I8: return visit(std::int8_t{});
    case DType::I16: return visit(std::int16_t{});
    case DType::I32: return visit(std::int32_t{});
    case DType::I64: return visit(std::int64_t{});
    case DType::F16:
    case DType::BF16:
    case DType::F32:
    case DType::F64: break;
  }
  throw_unhandled(dtype);
}

template <class Visit>
auto with_number(DType dtype, Visit visit) {
  return dtype >= DType::F16 ? with_float(dtype, visit) : with_integer(dtype, visit);
}

template <class Visit>
auto with_dtype(DType dtype, Visit visit) {
  return dtype == DType::Bool ? visit(Bool{}) : with_number(dtype, visit);
}

template <class Visit>
auto with_size(Index bytes, Visit visit) {
  switch (bytes) {
    case 1: return visit(std::uint8_t{});
    case 2: return visit(std::uint16_t{});
    case 4: return visit(std::uint32_t{});
    case 8: return visit(std::uint64_t{});
  }
  throw_unhandled_size(bytes);
}

inline Index size_of(DType dtype) {
  return with_number(dtype, [](auto element) { return Index(sizeof element); });
}

}  // namespace tp::TP_ISA
