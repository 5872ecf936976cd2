// Elementary functions on vectors. The float32 polynomials are weighted minimax fits whose own
// error is far below one rounding. Those of float64 have a file of their own.
#pragma once

#include "float64_functions.h"

namespace tp::TP_ISA {

// Adding this rounds a small float32 to a whole number, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

// `x * 2^n` for n in [-252, 254], given as `n + kRounder`. It rounds once, even to a subnormal.
TP_INLINE F32 times_power_of_two(F32 x, F32 shifted) {
#if defined(__AVX512F__)
  return _mm512_scalef_ps(x, shifted - kRounder);
#else
  const U32 biased = (U32)shifted + 254, half = biased >> 1;
  return x * (F32)(half << 23) * (F32)((biased - half) << 23);
#endif
}

// For x that is at most 89, or NaN.
TP_INLINE F32 exp_of_small(F32 x) {
  // Below this the result rounds to zero. Intel's cores take over a hundred cycles to underflow, so
  // those lanes, which every masked score gives, are zeroed beforehand.
  constexpr float kLowest = -104.0f;
#if !defined(__AVX512F__)
  const auto vanishes = x < kLowest;
  x = larger(splat(kLowest), x);
#endif
  const F32 shifted = multiply_add(x, splat(1.44269502f), splat(kRounder));
  const F32 n = shifted - kRounder;
  // ln 2 in two parts, the first so short that its product with n is exact.
  const F32 r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  const F32 mantissa = polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.166665211f, 0.0416682661f,
                                  0.0083686756f, 0.00138207397f);
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(kLowest), _CMP_NLT_UQ), mantissa, n);
#else
  return times_power_of_two(vanishes ? F32{} : mantissa, shifted);
#endif
}
TP_INLINE F32 exp(F32 x) { return exp_of_small(smaller(splat(89.0f), x)); }

TP_INLINE F32 expm1(F32 x) {
  // Taylor's series, as far as the subtraction would cancel.
  const F32 near = x * polynomial(x, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720,
                                  1.0f / 5040, 1.0f / 40320);
  return magnitude(x) < 0.5f ? near : exp(x) - 1.0f;
}

template <bool kBaseTwo>
TP_INLINE F32 logarithm(F32 x) {
  const auto subnormal = x < 0x1p-126f;
  const U32 bits = (U32)(subnormal ? x * 0x1p24f : x);
  // x = 2^e * (1 + f), with 1 + f between the square roots of 1/2 and 2.
  const I32 exponent = (I32)(bits - 0x3f3504f3) >> 23;
  const F32 f = (F32)(bits - ((U32)exponent << 23)) - 1.0f;
  const F32 e = convert<float>(exponent) - (subnormal ? splat(24.0f) : F32{});
  const F32 curve =
      polynomial(f, -0.499999881f, 0.333333254f, -0.250016034f, 0.200020075f, -0.166086674f,
                 0.141809359f, -0.13245289f, 0.129109606f, -0.076245591f);
  F32 result;
  if constexpr (kBaseTwo) {
    result = multiply_add(multiply_add(f * f, curve, f), splat(1.44269502f), e);
  } else {
    const F32 low = multiply_add(f * f, curve, e * -2.12194440e-4f) + f;
    result = multiply_add(e, splat(0.693359375f), low);
  }
  const F32 outside = x == 0.0f ? splat(-kInfinity<float>) : splat(__builtin_nanf(""));
  return x > 0.0f ? (x < kInfinity<float> ? result : x) : outside;
}

template <class V>
TP_INLINE V log(V x) {
  return logarithm<false>(x);
}
template <class V>
TP_INLINE V log2(V x) {
  return logarithm<true>(x);
}

template <class V>
TP_INLINE V log1p(V x) {
  const V sum = x + 1, logarithm = log(sum);
  // To first order, what rounding took from the sum is missing from its logarithm.
  const V corrected = logarithm + (x - (sum - 1)) / sum;
  return sum == 1 ? x : (magnitude(logarithm) < kInfinity<Element<V>> ? corrected : logarithm);
}

TP_INLINE F32 tanh(F32 x) {
  const F32 a = magnitude(x), square = a * a;
  const F32 curve = polynomial(square, -0.333332837f, 0.133314863f, -0.0537431724f, 0.0206497069f,
                               -0.00571619766f);
  const F32 far = 1.0f - 2.0f / (exp(a + a) + 1.0f);
  return signed_like(a < 0.625f ? multiply_add(a * square, curve, a) : far, x);
}

TP_INLINE F32 erf(F32 x) {
  const F32 a = smaller(splat(4.0f), magnitude(x));
  const F32 curve = polynomial(a * a, 0.128379166f, -0.376126289f, 0.112836182f, -0.026855126f,
                               0.00519073382f, -0.000803076138f, 7.92036808e-05f);
  const F32 log2_of_rest =
      polynomial(a - 1.0f, -2.66841674f, -3.80722141f, -1.2164017f, -0.059698768f, 0.0139460135f,
                 -0.00237668632f, 0.000195466302f);
  const F32 far = 1.0f - exp_of_small(log2_of_rest * 0.693147182f);
  return signed_like(a < 1.0f ? multiply_add(a, curve, a) : far, x);
}

// `normal_tail(a) / exp(-a^2 / 2)`
TP_INLINE F32 tail_ratio(F32 a) {
  const F32 t = 1.0f / multiply_add(a, splat(0.3f), splat(1.0f));
  const F32 curve = polynomial(t, 0.119641386f, 0.120615445f, 0.100506179f, 0.127402544f,
                               -0.0527989566f, 0.206609815f, -0.157956317f, 0.0359799154f);
  return t * curve;
}

// The chance that a standard normal exceeds a >= 0. Unlike 1 - erf it keeps its relative accuracy.
TP_INLINE F32 normal_tail(F32 a) { return exp_of_small(a * a * -0.5f) * tail_ratio(a); }

// The sine of x, plus `quarter_turns` right angles.
TP_INLINE F32 shifted_sine(F32 x, unsigned quarter_turns) {
  const F32 shifted = multiply_add(x, splat(0.636619747f), splat(kRounder));
  // Near a multiple of pi / 2 the remainder cancels, so it is taken in float64, in two parts.
  const auto n = convert<double>(shifted - kRounder);
  const F32 r =
      convert<float>(convert<double>(x) - n * 1.5707963267341256 - n * 6.077100506506192e-11);
  const F32 square = r * r;
  const F32 sine = multiply_add(
      r * square, polynomial(square, -0.166666552f, 0.00833218824f, -0.00019517995f), r);
  const F32 cosine =
      polynomial(square, 1.0f, -0.5f, 0.0416666456f, -0.00138873013f, 2.44306611e-05f);
  const U32 quadrant = (U32)shifted + quarter_turns;
  const F32 result = (F32)((U32)((quadrant & 1) != 0 ? cosine : sine) ^ (quadrant & 2) << 30);
  const auto far = magnitude(x) > 16384.0f;
  if (!any(far)) return result;
  const auto exact = [&](double v) {
    return float(quarter_turns ? __builtin_cos(v) : __builtin_sin(v));
  };
  return far ? each_lane(exact, x) : result;
}

template <class V>
TP_INLINE V sin(V x) {
  return x == 0 ? x : shifted_sine(x, 0);
}
template <class V>
TP_INLINE V cos(V x) {
  return shifted_sine(x, 1);
}

// What `log(exp(a) + exp(b))` has beyond the larger of the two, given `a - b`.
template <class V>
TP_INLINE V log_sum_excess(V difference) {
  return log1p(exp_of_small(-magnitude(difference)));
}

// `scale * sigmoid(x)`, through an exponential that is never above 1.
template <class V>
TP_INLINE V scaled_sigmoid(V scale, V x) {
  const V decay = exp_of_small(-magnitude(x));
  return (x < 0 ? scale * decay : scale) / (decay + 1);
}

// Finite, so that the gated functions reach their limit 0 at -inf and not NaN.
template <class V>
TP_INLINE V above_minus_infinity(V x) {
  return larger(splat(Element<V>(-1e30)), x);
}

template <class V>
TP_INLINE V gelu(V x) {
  const V tail = normal_tail(magnitude(x));
  return above_minus_infinity(x) * (x < 0 ? tail : 1 - tail);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u. These are 2u's terms.
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = kGeluLinear * 0.044715;

template <class V>
TP_INLINE V gelu_by_tanh(V x) {
  const V factor =
      multiply_add(x * x, splat(Element<V>(kGeluCubic)), splat(Element<V>(kGeluLinear)));
  return scaled_sigmoid(above_minus_infinity(x), x * factor);
}

}  // namespace tp::TP_ISA
