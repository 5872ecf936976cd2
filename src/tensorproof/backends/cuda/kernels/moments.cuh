// What a norm knows of one row. A row whose squares leave the range is measured a second time,
// times a power of two.
#pragma once

#include "functions.cuh"
#include "thread_groups.cuh"

namespace tp {

template <class F>
struct Moments {
  static constexpr F kSmallestNormal = F(sizeof(F) == 4 ? 0x1p-126 : 0x1p-1022);
  static constexpr F kGrow = F(sizeof(F) == 4 ? 0x1p100 : 0x1p600), kShrink = 1 / kGrow;

  F factor, mean, scale;  // the last two are those of the row times the first

  TP_DEVICE static Moments unmeasured() { return {1, 0, 1}; }

  TP_DEVICE F deviation(F x) const { return math::fma(x, factor, -mean); }
  TP_DEVICE F unit(F x) const { return deviation(x) * scale; }
  TP_DEVICE F inverse_sigma() const { return scale * factor; }

  // Threads that share a barrier or a shuffle must go the same way, so they all try again if one
  // of their rows needs it.
  TP_DEVICE bool starts_again(F variance, double eps, bool exists, int group_size) {
    const F spread = variance + F(eps);
    if (exists) factor = spread < kSmallestNormal ? kGrow : math::is_finite(spread) ? 1 : kShrink;
    const bool needed = factor != 1;
    if (!(group_size > kWarp ? __syncthreads_or(needed) : __any_sync(kWholeWarp, needed)))
      return false;
    mean = 0;
    return true;
  }

  TP_DEVICE void set_variance(F variance, double eps) {
    // A constant row has only eps for a variance, which must not vanish under the factor.
    const F applied = factor < 1 && variance == 0 ? F(1) : factor;
    F floor = F(eps);
    if (applied != 1) floor = F(eps * applied * applied);
    scale = 1 / math::sqrt(variance + floor);
    // Nor must small elements. A quarter is enough to keep the deviations finite.
    if (factor < 1) scale *= 4 * applied, mean *= kGrow / 4, factor = F(0.25);
  }
};

}  // namespace tp
