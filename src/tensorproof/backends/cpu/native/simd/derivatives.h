// The derivatives of the activation functions.
#pragma once

#include "functions.h"

namespace tp::TP_ISA {

// Past 800 each derivative is its limit even in float64, and up to there no power of x overflows.
template <class V>
TP_INLINE V clamped_magnitude(V x) {
  return smaller(splat(Element<V>(800)), magnitude(x));
}

// Each function is x times a gate with gate(x) + gate(-x) = 1, and so are the derivatives related.
template <class V>
TP_INLINE V mirrored(V derivative_below_zero, V x) {
  return x < 0 ? derivative_below_zero : 1 - derivative_below_zero;
}

// The derivative of `x * sigmoid(u(x))` at -a, for an odd u, given u(a) and a * u'(a).
template <class V>
TP_INLINE V gated_derivative(V u, V stretch) {
  const V decay = exp_of_small(-u), open = 1 / (decay + 1);
  return decay * open * multiply_add(-stretch, open, splat(Element<V>(1)));
}

template <class V>
TP_INLINE V silu_derivative(V x) {
  const V a = clamped_magnitude(x);
  return mirrored(gated_derivative(a, a), x);
}

template <class V>
TP_INLINE V gelu_by_tanh_derivative(V x) {
  using A = Element<V>;
  const V a = clamped_magnitude(x), linear = splat(A(kGeluLinear));
  const V u = a * multiply_add(a * a, splat(A(kGeluCubic)), linear);
  return mirrored(gated_derivative(u, a * multiply_add(a * a, splat(A(3 * kGeluCubic)), linear)),
                  x);
}

template <class V>
TP_INLINE V gelu_derivative(V x) {
  const V a = clamped_magnitude(x), gaussian = exp_of_small(a * a * Element<V>(-0.5));
  const V density = splat(Element<V>(0.3989422804014327));
  return mirrored(gaussian * multiply_add(-a, density, tail_ratio(a)), x);
}

}  // namespace tp::TP_ISA
