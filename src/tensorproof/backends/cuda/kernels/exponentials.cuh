// A sum of exponentials, kept relative to its largest exponent so that it cannot overflow.
#pragma once

#include "functions.cuh"
#include "thread_groups.cuh"

namespace tp {

// What to subtract from exponents whose largest is `peak`. -inf less itself would be NaN.
template <class F>
TP_DEVICE F shift_for(F peak) {
  return peak == -infinity<F>() ? F(0) : peak;
}

template <class F>
struct Exponentials {
  F peak, total;

  TP_DEVICE static Exponentials none() { return {-infinity<F>(), 0}; }

  // Returns the factor by which that shrank the terms so far.
  TP_DEVICE F raise_peak(F candidate) {
    const F before = peak;
    peak = Larger{}(peak, candidate);
    // A library's exp(0) is not promised to be exactly 1.
    const F factor = before == peak ? F(1) : math::exp(before - shift_for(peak));
    total *= factor;
    return factor;
  }

  TP_DEVICE F weight(F exponent) const { return math::exp(exponent - shift_for(peak)); }

  TP_DEVICE void absorb(Exponentials other) {
    raise_peak(other.peak);
    other.raise_peak(peak);
    total += other.total;
  }

  TP_DEVICE void pool(int group_size) {
    raise_peak(reduce_group(peak, group_size, Larger{}));
    total = reduce_group(total, group_size, Plus{});
  }

  // Terms that are all -inf weigh nothing, and 0 / 1 is the zero that they must give.
  TP_DEVICE F divisor() const { return total == 0 ? F(1) : total; }
};

}  // namespace tp
