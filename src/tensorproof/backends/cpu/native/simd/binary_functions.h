// Floored division and powers. Ordinary float32 lanes are computed in float64 vectors, and any
// others by the C library.
#pragma once

#include "functions.h"

namespace tp::TP_ISA {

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

TP_INLINE Division<F64> floored_division(F64 a, F64 b) {
  return divide_lanes(a, b, Division<F64>{}, (1u << kLanes<double>)-1);
}

TP_INLINE Division<F32> floored_division(F32 a, F32 b) {
  const F32 ratio = a / b, nearest = ratio + kRounder - kRounder;
  // Exact: the product has at most 46 bits, and the difference is smaller than b.
  const F32 rest =
      convert<float>(convert<double>(a) - convert<double>(nearest) * convert<double>(b));
  const auto overshot = (b < 0 ? -rest : rest) < 0;
  const F32 quotient = overshot ? nearest - 1 : nearest, remainder = overshot ? rest + b : rest;
  const unsigned ordinary =
      lane_bits(magnitude(ratio) < 0x1p21f) & lane_bits(magnitude(b) < kInfinity<float>);
  return divide_lanes<F32>(
      a, b, {signed_like(magnitude(quotient), ratio), signed_like(magnitude(remainder), b)},
      ~ordinary & ((1u << kLanes<float>)-1));
}

// The library gives NaN for 1 to a signalling NaN, and for one to the power 0.
TP_INLINE F64 power(F64 a, F64 b) {
  return each_lane([](double x, double y) { return x == 1 || y == 0 ? 1 : __builtin_pow(x, y); }, a,
                   b);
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

// Squares and cubes, which are most of the uses, take no more than their products.
template <class V>
TP_INLINE V any_power(V a, V b) {
  const V low = b == 2 ? a * a : a * a * a;
  const auto is_low = (b == 2) | (b == 3);
  return any(~is_low) ? (is_low ? low : power(a, b)) : low;
}

}  // namespace tp::TP_ISA
