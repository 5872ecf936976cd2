// A norm's second try at a row whose squares left the accumulator's range.
#pragma once

#include "folds.h"

namespace tp::TP_ISA {

template <class A>
constexpr A kSmallestNormal = A(sizeof(A) == 4 ? 0x1p-126 : 0x1p-1022);

// A bit for each lane whose variance plus eps can be trusted. A subnormal one has lost digits.
template <class V>
TP_INLINE unsigned lanes_in_range(V variances) {
  return lane_bits(variances >= kSmallestNormal<Element<V>>) &
         lane_bits(variances < kInfinity<Element<V>>);
}

// The moments of a row times `factor`, a power of two that brings its largest element near 2^40.
// Such rows are rare, so this goes an element at a time, in float64.
struct RescaledRow {
  double factor = 1, mean = 0, scale;

  template <class T>
  TP_NOINLINE RescaledRow(const T* x, Index length, bool centres, double eps) {
    double peak = __builtin_sqrt(eps), squares = 0;
    for (Index i = 0; i < length; ++i) peak = larger(__builtin_fabs(cast<double>(x[i])), peak);
    if (peak > 0 && peak < kInfinity<double>)
      factor = __builtin_ldexp(1.0, smaller(40 - __builtin_ilogb(peak), 1000));
    for (Index i = 0; centres && i < length; ++i) mean += cast<double>(x[i]) * factor;
    mean /= length;
    for (Index i = 0; i < length; ++i) squares += deviation(x[i]) * deviation(x[i]);
    double variance = squares / length + eps * factor * factor;
    // Only a constant row has no variance now, and the factor may have taken eps from it.
    if (variance < kSmallestNormal<double>) mean /= factor, factor = 1, variance = eps;
    scale = 1 / __builtin_sqrt(variance);
  }

  template <class T>
  TP_INLINE double deviation(T x) const {
    return cast<double>(x) * factor - mean;
  }

  template <class T>
  TP_INLINE double unit(T x) const {
    return deviation(x) * scale;
  }
};

}  // namespace tp::TP_ISA
