// Signs, rounding and polynomials, which the elementary functions of both widths build on.
#pragma once

#include "vector.h"

namespace tp::TP_ISA {

template <class A>
constexpr A kInfinity = A(__builtin_inf());

template <class V>
TP_INLINE V magnitude(V x) {
  return (V)((Mask<V>)x & ~(Mask<V>)(-V{}));
}

// `positive` with the sign of `source`.
template <class V>
TP_INLINE V signed_like(V positive, V source) {
  return (V)((Mask<V>)positive | ((Mask<V>)source & (Mask<V>)(-V{})));
}

// c0 + x * (c1 + x * (...))
template <class V, class... Rest>
TP_INLINE V polynomial(V x, Element<V> c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return multiply_add(polynomial(x, rest...), x, splat(c0));
  }
}

#if defined(__x86_64__)
TP_INLINE F32 sqrt(F32 x) { return TP_X86(sqrt_ps)(x); }
TP_INLINE F64 sqrt(F64 x) { return TP_X86(sqrt_pd)(x); }
#else
TP_INLINE F32 sqrt(F32 x) {
  return each_lane([](float v) { return __builtin_sqrtf(v); }, x);
}
TP_INLINE F64 sqrt(F64 x) {
  return each_lane([](double v) { return __builtin_sqrt(v); }, x);
}
#endif

// Half to even.
template <class V>
TP_INLINE V nearest_whole(V x) {
  constexpr Element<V> kAllWhole = sizeof(Element<V>) == 4 ? 0x1p23 : 0x1p52;
  const V a = magnitude(x);
  return a < kAllWhole ? signed_like(a + kAllWhole - kAllWhole, x) : x;
}

template <class V>
TP_INLINE V whole_below(V x) {
  const V nearest = nearest_whole(x);
  return nearest > x ? nearest - 1 : nearest;
}

#if defined(__AVX2__)
template <int kMode>
TP_INLINE F32 rounded(F32 x) {
#if defined(__AVX512F__)
  return _mm512_roundscale_ps(x, kMode | _MM_FROUND_NO_EXC);
#else
  return _mm256_round_ps(x, kMode | _MM_FROUND_NO_EXC);
#endif
}
template <int kMode>
TP_INLINE F64 rounded(F64 x) {
#if defined(__AVX512F__)
  return _mm512_roundscale_pd(x, kMode | _MM_FROUND_NO_EXC);
#else
  return _mm256_round_pd(x, kMode | _MM_FROUND_NO_EXC);
#endif
}
TP_INLINE F32 nearest_whole(F32 x) { return rounded<_MM_FROUND_TO_NEAREST_INT>(x); }
TP_INLINE F64 nearest_whole(F64 x) { return rounded<_MM_FROUND_TO_NEAREST_INT>(x); }
TP_INLINE F32 whole_below(F32 x) { return rounded<_MM_FROUND_TO_NEG_INF>(x); }
TP_INLINE F64 whole_below(F64 x) { return rounded<_MM_FROUND_TO_NEG_INF>(x); }
#endif

}  // namespace tp::TP_ISA
