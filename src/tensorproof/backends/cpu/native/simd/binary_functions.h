// Floored division and powers. Ordinary lanes are computed in vectors with bits to spare: float64
// for float32, and a fused multiply-add for float64. Any others go to the C library.
#pragma once

#include "functions.h"

namespace tp::TP_ISA {

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kFuses = true;
#else
constexpr bool kFuses = false;
#endif

template <class V>
constexpr unsigned kEveryLane = (1u << kLanesOf<V>)-1;

template <class V>
struct Division {
  V quotient, remainder;  // with Python's signs
};

// From the exact remainder, because a / b may round up to a whole number that it falls short of.
inline Division<double> floored_division(double a, double b) {
  const double rest = __builtin_fmod(a, b);
  if (b == 0) return {a / b, rest};
  const bool overshot = rest != 0 && (rest < 0) != (b < 0);
  const double whole = (a - rest) / b - overshot, below = __builtin_floor(whole);
  return {whole == 0 ? __builtin_copysign(0.0, a / b) : below + (whole - below > 0.5),
          rest == 0  ? __builtin_copysign(0.0, b)
          : overshot ? rest + b
                     : rest};
}

template <class V>
TP_INLINE Division<V> divide_lanes(V a, V b, Division<V> result, unsigned lanes) {
  for (; lanes != 0; lanes &= lanes - 1) {
    const int i = __builtin_ctz(lanes);
    const Division<double> exact = floored_division(double(a[i]), double(b[i]));
    result.quotient[i] = Element<V>(exact.quotient);
    result.remainder[i] = Element<V>(exact.remainder);
  }
  return result;
}

// `a - n * b`, for the whole n that is nearest to their ratio. It is smaller than b, and exact.
TP_INLINE F32 exact_rest(F32 a, F32 n, F32 b) {
  if constexpr (kFuses) return multiply_add(-n, b, a);
  return convert<float>(convert<double>(a) - convert<double>(n) * convert<double>(b));
}
TP_INLINE F64 exact_rest(F64 a, F64 n, F64 b) { return multiply_add(-n, b, a); }

template <class V>
TP_INLINE Division<V> floored_division(V a, V b) {
  using A = Element<V>;
  if constexpr (sizeof(A) == 8 && !kFuses)
    return divide_lanes<V>(a, b, Division<V>{}, kEveryLane<V>);
  constexpr A kLargestRatio = sizeof(A) == 4 ? 0x1p21 : 0x1p48;
  const V ratio = a / b, nearest = nearest_whole(ratio), rest = exact_rest(a, nearest, b);
  const auto overshot = (b < 0 ? -rest : rest) < 0;
  const V quotient = overshot ? nearest - 1 : nearest, remainder = overshot ? rest + b : rest;
  const unsigned ordinary =
      lane_bits(magnitude(ratio) < kLargestRatio) & lane_bits(magnitude(b) < kInfinity<A>);
  return divide_lanes<V>(
      a, b, {signed_like(magnitude(quotient), ratio), signed_like(magnitude(remainder), b)},
      ~ordinary & kEveryLane<V>);
}

TP_INLINE Extended exact_product(F64 a, F64 b) { return {a * b, multiply_add(a, b, -(a * b))}; }

// To about 64 bits, for a positive x that is normal: `2s + 2s^3 / 3 + ...` with s = f / (2 + f).
TP_INLINE Extended extended_log(F64 x) {
  const auto [e, f] = binade_of(x);
  const F64 inverse = 1 / (f + 2), s = f * inverse;
  const F64 s_low = multiply_add(-s, f, f - (s + s)) * inverse;
  const Extended square = exact_product(s, s), cube = exact_product(square.high, s);
  const F64 curve = polynomial(square.high, 0.3999999999999998, 0.28571428571445096,
                               0.22222222217539706, 0.18181818870000224, 0.1538455688750206,
                               0.1333631695112379, 0.11674825005376771, 0.11988981307437804);
  const F64 two_thirds = splat(0x1.5555555555555p-1), two_thirds_low = splat(0x1.5555555555555p-55);
  const Extended second = exact_product(cube.high, two_thirds);
  const Extended first = exact_sum(e * kLn2High, s + s), both = exact_sum(first.high, second.high);
  F64 low = multiply_add(e, splat(kLn2Low), first.low + both.low + second.low);
  low = multiply_add(multiply_add(square.low, s, cube.low), two_thirds, low);
  // The series has the slope 2 / (1 - s^2).
  low = multiply_add(s_low, polynomial(square.high, 2.0, 2.0, 2.0), low);
  low = multiply_add(cube.high, multiply_add(square.high, curve, two_thirds_low), low);
  return exact_sum(both.high, low);
}

// Before its last rounding the result is within half of one, so an exact power comes out exact.
TP_INLINE F64 power(F64 a, F64 b) {
  F64 result{};
  unsigned others = kEveryLane<F64>;
  if constexpr (kFuses) {
    const F64 base = magnitude(a);
    const Extended logarithm = extended_log(base), y = exact_product(b, logarithm.high);
    const F64 shifted = multiply_add(y.high, splat(kLog2OfE), splat(kWideRounder));
    const F64 n = shifted - kWideRounder;
    const auto [r, r_low] =
        exact_sum(multiply_add(n, splat(-kLn2High), y.high),
                  multiply_add(n, splat(-kLn2Low), multiply_add(b, logarithm.low, y.low)));
    const Extended line = exact_sum(splat(1.0), r);
    const F64 rest = multiply_add(r * r, exp_curve(r), multiply_add(r_low, line.high, line.low));
    result = times_power_of_two(line.high + rest, shifted);
    result = nearest_whole(b * 0.5) == b * 0.5 ? result : signed_like(result, a);
    others &= ~(lane_bits(base >= 0x1p-1022) & lane_bits(base < kInfinity<double>) &
                lane_bits(magnitude(y.high) < 700) &
                (lane_bits(a > 0) | lane_bits(b == nearest_whole(b))));
  }
  for (; others != 0; others &= others - 1) {
    const int i = __builtin_ctz(others);
    // The library gives NaN for 1 to a signalling NaN, and for one to the power 0.
    result[i] = a[i] == 1 || b[i] == 0 ? 1 : __builtin_pow(a[i], b[i]);
  }
  return result;
}

// Only the lanes whose bits are set in `wanted` count.
TP_INLINE F32 power_by_series(F32 a, F32 b, unsigned wanted) {
  // a = 2^e * m, and log2(m) by the series of atanh((m - 1) / (m + 1)).
  const I32 e = (I32)((U32)a - 0x3f3504f3) >> 23;
  const auto m = convert<double>((F32)((U32)a - ((U32)e << 23)));
  const auto s = (m - 1) / (m + 1), z = s * s;
  const auto series =
      1 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7 + z * (1.0 / 9 + z * (1.0 / 11)))));
  const auto exponent = convert<double>(b) * (convert<double>(e) + 2.8853900817779268 * s * series);
  const F32 rough = convert<float>(exponent), shifted = rough + kRounder;
  const F32 fraction = convert<float>(exponent - convert<double>(shifted - kRounder));
  F32 result =
      times_power_of_two(polynomial(fraction, 1.0f, 0.693147182f, 0.240226477f, 0.0555035956f,
                                    0.00961849932f, 0.00133909716f, 0.000153293295f),
                         shifted);
  const unsigned ordinary = lane_bits(a >= 0x1p-126f) & lane_bits(a < kInfinity<float>) &
                            lane_bits(magnitude(rough) < 200);
  // A whole power must come out exact where it can, which the series does not promise.
  unsigned others = (~ordinary | lane_bits(b == nearest_whole(b))) & wanted;
  for (; others != 0; others &= others - 1) {
    const int i = __builtin_ctz(others);
    result[i] = a[i] == 1 || b[i] == 0 ? 1 : __builtin_powf(a[i], b[i]);
  }
  return result;
}

// For whole b. In float64, so that the one rounding that shows is the last.
TP_INLINE F32 power_by_squaring(F32 a, F32 b) {
  auto square = convert<double>(a), product = convert<double>(splat(1.0f));
  for (I32 bits = convert<std::int32_t>(magnitude(b)); any(bits != 0); bits >>= 1) {
    const auto taken = convert<std::int64_t>(-(bits & 1));
    using Bits = std::remove_const_t<decltype(taken)>;
    product = decltype(product)((Bits(product * square) & taken) | (Bits(product) & ~taken));
    square *= square;
  }
  const F32 result = convert<float>(product);
  return any(b < 0) ? (b < 0 ? convert<float>(1 / product) : result) : result;
}

TP_INLINE F32 power(F32 a, F32 b) {
  const F32 whole = magnitude(b) <= 1024 ? nearest_whole(b) : F32{};
  const F32 result = power_by_squaring(a, b == whole ? b : F32{});
  const unsigned others = lane_bits(b != whole);
  return others ? (b == whole ? result : power_by_series(a, b, others)) : result;
}

// Unlike the square root, it is positive at -0 and at -inf.
template <class V>
TP_INLINE V half_power(V a) {
  return a == -kInfinity<Element<V>> ? -a : sqrt(a + 0);
}

// Squares, cubes and roots, which are most of the uses, take no more than their own operations.
template <class V>
TP_INLINE V any_power(V a, V b) {
  const V low = b == 2 ? a * a : a * a * a;
  const auto is_low = (b == 2) | (b == 3), is_root = b == Element<V>(0.5);
  const V result = any(~(is_low | is_root)) ? (is_low ? low : power(a, b)) : low;
  return any(is_root) ? (is_root ? half_power(a) : result) : result;
}

}  // namespace tp::TP_ISA
