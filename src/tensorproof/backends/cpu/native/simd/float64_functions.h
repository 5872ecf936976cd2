// Elementary functions on vectors of float64. `checks/minimax.py` derives the polynomials, whose
// own error is under a quarter of one rounding. None of them relies on a fused multiply-add.
#pragma once

#include "arithmetic.h"

namespace tp::TP_ISA {

using U64 = Vec<std::uint64_t>;

// Adding this rounds a small float64 to a whole number, and leaves that in the low bits.
constexpr double kWideRounder = 0x1.8p52;
// ln 2 in two parts, the first so short that its product with any exponent is exact.
constexpr double kLn2High = 0x1.62e42fefa2p-1, kLn2Low = 0x1.9ef35793c7673p-41;
constexpr double kLog2OfE = 1.4426950408889634;

// `x * 2^n` for n in [-2044, 2046], given as `n + kWideRounder`. It rounds once, even to a
// subnormal.
TP_INLINE F64 times_power_of_two(F64 x, F64 shifted) {
#if defined(__AVX512F__)
  return _mm512_scalef_pd(x, shifted - kWideRounder);
#else
  const U64 biased = (U64)shifted + 2046, half = biased >> 1;
  return x * (F64)(half << 52) * (F64)((biased - half) << 52);
#endif
}

// `(exp(r) - 1 - r) / r^2`, for r within ln(2) / 2 of zero.
TP_INLINE F64 exp_curve(F64 r) {
  return polynomial(r, 0.5, 0.16666666666666677, 0.041666666666666505, 0.008333333333321586,
                    0.0013888888888963, 0.000198412698862713, 2.4801587171744828e-05,
                    2.755724403366299e-06, 2.755740294702042e-07, 2.5109108112618666e-08,
                    2.0875349534125945e-09);
}

// x = n * ln(2) + rest
struct Doublings {
  F64 shifted, rest;  // the first is `n + kWideRounder`
};

TP_INLINE Doublings doublings_in(F64 x) {
  const F64 shifted = multiply_add(x, splat(kLog2OfE), splat(kWideRounder));
  const F64 n = shifted - kWideRounder;
  return {shifted, multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x))};
}

// For x that is at most 710, or NaN. Lanes that vanish are zeroed beforehand, as in float32.
TP_INLINE F64 exp_of_small(F64 x) {
  constexpr double kLowest = -745.5;
#if !defined(__AVX512F__)
  const auto vanishes = x < kLowest;
  x = larger(splat(kLowest), x);
#endif
  const auto [shifted, r] = doublings_in(x);
  const F64 mantissa = multiply_add(multiply_add(exp_curve(r), r, splat(1.0)), r, splat(1.0));
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_pd(_mm512_cmp_pd_mask(x, splat(kLowest), _CMP_NLT_UQ), mantissa,
                                shifted - kWideRounder);
#else
  return times_power_of_two(vanishes ? F64{} : mantissa, shifted);
#endif
}
TP_INLINE F64 exp(F64 x) { return exp_of_small(smaller(splat(710.0), x)); }

// Half of `exp(x) - 1` for x in [-40, 710], because 2^n itself overflows before the result does.
TP_INLINE F64 half_of_expm1(F64 x) {
  const auto [shifted, r] = doublings_in(x);
  const F64 scale = (F64)(((U64)shifted + 1022) << 52);
  return multiply_add(multiply_add(r * r, exp_curve(r), r), scale, scale - 0.5);
}

TP_INLINE F64 expm1(F64 x) {
  const F64 half = half_of_expm1(larger(splat(-40.0), smaller(splat(710.0), x)));
  return magnitude(x) < 0x1p-60 ? x : half + half;
}

TP_INLINE F64 tanh(F64 x) {
  const F64 a = smaller(splat(20.0), magnitude(x)), half = half_of_expm1(a + a);
  return signed_like(half / (half + 1), x);
}

// x = 2^exponent * (1 + fraction), with 1 + fraction between the square roots of 1/2 and 2.
struct Binade {
  F64 exponent, fraction;
};

// For a positive x that is normal.
TP_INLINE Binade binade_of(F64 x) {
  constexpr std::uint64_t kOne = 0x3ff0000000000000, kRootOfHalf = 0x3fe6a09e667f3bcd;
  const U64 biased = ((U64)x + (kOne - kRootOfHalf)) >> 52;
  return {(F64)(biased | (U64)splat(0x1p52)) - (0x1p52 + 1023),
          (F64)((U64)x - (biased << 52) + kOne) - 1};
}

template <bool kBaseTwo>
TP_INLINE F64 logarithm(F64 x) {
  const auto subnormal = x < 0x1p-1022;
  const auto [exponent, f] = binade_of(subnormal ? x * 0x1p54 : x);
  const F64 e = subnormal ? exponent - 54 : exponent;
  // log(1 + f) is 2 atanh(s). Its first term, 2s, is taken as f - s * f, since f is exact.
  const F64 s = f / (f + 2), z = s * s;
  const F64 curve = polynomial(z, 0.6666666666666734, 0.39999999999415253, 0.2857142874228971,
                               0.22222198580231664, 0.18183564110303993, 0.15314052368416237,
                               0.14795967208497726);
  const F64 bend = multiply_add(z, curve, -f);
  F64 result;
  if constexpr (kBaseTwo) {
    result = multiply_add(multiply_add(s, bend, f), splat(kLog2OfE), e);
  } else {
    result = multiply_add(e, splat(kLn2High), f) + multiply_add(s, bend, e * kLn2Low);
  }
  const F64 outside = x == 0 ? splat(-kInfinity<double>) : splat(__builtin_nan(""));
  return x > 0 ? (x < kInfinity<double> ? result : x) : outside;
}

// `normal_tail(a) / exp(-a^2 / 2)`, for a up to 40, where both have vanished. Past that it is only
// finite.
TP_INLINE F64 tail_ratio(F64 a) {
  const F64 t = 1 / (a + 5), u = (a - 5) * t;
  return t * polynomial(u, 0.769193049750063, -0.6653825028900565, 0.49530561596997735,
                        -0.3135331566713194, 0.16502036617034324, -0.0691186387058434,
                        0.02079506680061047, -0.0029933767771201545, -0.0007978694053533119,
                        0.0005448991157190155, -5.9375687250321295e-05, -4.976304880502175e-05,
                        1.6681052212400736e-05, 3.981576449774368e-06, -2.768831121118638e-06,
                        -3.3783638072970095e-07, 4.3235587590837746e-07, 4.362703266657255e-08,
                        -6.504851455542765e-08, -1.0148247052097855e-08, 7.087109799601266e-09,
                        1.9725236484286005e-09);
}

// The chance that a standard normal exceeds a >= 0.
TP_INLINE F64 normal_tail(F64 a) {
  return exp_of_small(a * a * -0.5) * tail_ratio(smaller(splat(40.0), a));
}

TP_INLINE F64 erf(F64 x) {
  const F64 a = smaller(splat(6.0), magnitude(x));
  const F64 curve =
      polynomial(a * a, 0.12837916709551256, -0.3761263890318352, 0.11283791670944181,
                 -0.02686617064311105, 0.0052239776061157065, -0.0008548325929202593,
                 0.00012055293573988015, -1.4924712252237881e-05, 1.644713101605576e-06,
                 -1.6206309865410467e-07, 1.3710964825089797e-08, -7.779441386212572e-10);
  const F64 far =
      multiply_add(exp_of_small(a * -a) * -2, tail_ratio(a * 1.4142135623730951), splat(1.0));
  return signed_like(a < 1 ? multiply_add(a, curve, a) : far, x);
}

// A number as the sum of a rounded part and what that lacks.
struct Extended {
  F64 high, low;
};

// For an `a` that is no smaller than `b`, or a sum that needs no rounding.
TP_INLINE Extended exact_sum(F64 a, F64 b) { return {a + b, b - (a + b - a)}; }

// The sine of x, plus `quarter_turns` right angles.
TP_INLINE F64 shifted_sine(F64 x, unsigned quarter_turns) {
  const F64 shifted = multiply_add(x, splat(0.6366197723675814), splat(kWideRounder));
  const F64 n = shifted - kWideRounder;
  // pi / 2 in four parts. The first three have 33 bits, so their products with n are exact.
  const Extended rough =
      exact_sum(multiply_add(n, splat(-0x1.921fb544p+0), x), n * -0x1.0b4611a6p-34);
  const auto [r, lost] = exact_sum(rough.high, n * -0x1.3198a2ep-69);
  const F64 low = multiply_add(n, splat(-0x1.b839a252049c1p-104), rough.low + lost), square = r * r;
  const F64 sine_curve =
      polynomial(square, -0.1666666666666663, 0.008333333333322031, -0.00019841269829517691,
                 2.7557313595568035e-06, -2.5050743589385256e-08, 1.589598105874591e-10);
  const F64 cosine_curve =
      polynomial(square, -0.5, 0.041666666666666595, -0.0013888888888872932, 2.4801587288772418e-05,
                 -2.755731415580122e-07, 2.0875697571201784e-09, -1.1358363330891692e-11);
  const F64 sine = r + multiply_add(r * square, sine_curve, low);
  const F64 cosine = 1 + multiply_add(square, cosine_curve, -r * low);
  const U64 quadrant = (U64)shifted + quarter_turns, is_odd = -(quadrant & 1);
  F64 result = (F64)((((U64)cosine & is_odd) | ((U64)sine & ~is_odd)) ^ (quadrant & 2) << 62);
  for (unsigned far = lane_bits(magnitude(x) > 0x1p20); far != 0; far &= far - 1) {
    const int i = __builtin_ctz(far);
    result[i] = quarter_turns ? __builtin_cos(x[i]) : __builtin_sin(x[i]);
  }
  return result;
}

}  // namespace tp::TP_ISA
