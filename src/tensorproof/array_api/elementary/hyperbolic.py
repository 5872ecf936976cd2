"""The hyperbolic functions and their inverses, in forms that neither cancel nor overflow."""

import math

from tensorproof import kernels as tp
from tensorproof.array_api.elementary.declare import either, elementary
from tensorproof.array_api.elementary.exact import with_sign_of
from tensorproof.array_api.elementary.magnitudes import direction
from tensorproof.array_api.elementary.series import SINH
from tensorproof.kernels import Tensor, dtypes

# Just over log(2), on float32's grid at 88, so that subtracting it there is exact. Of such numbers,
# this one's exp(shift) / 2 is within 0.02 ulps of both a float32 and a float64.
_SHIFT, _HALF_EXP_SHIFT = 90854 / 2**17, 1.0000138302778796
# From here on both inverses are log(2 x), and up to here a square fits in float32.
_HUGE = 2.0**60


def _half_exp(a: Tensor) -> Tensor:
    """`exp(a) / 2`, also where only the half is finite."""
    is_near_overflow = a > math.log(dtypes.largest_finite(a.dtype)) - 0.01
    power = tp.exp(tp.where(is_near_overflow, a - _SHIFT, a))
    return power * either(is_near_overflow, _HALF_EXP_SHIFT, 0.5, a)


def _sinh_gradient(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return g * cosh(x)


@elementary(_sinh_gradient)
def sinh(x: Tensor, /) -> Tensor:
    """The hyperbolic sine."""
    a = tp.abs(x)
    half, t = _half_exp(a), tp.minimum(a, SINH.limit)
    return with_sign_of(tp.where(a < SINH.limit, t + SINH.tail(t, t * t), half - 0.25 / half), x)


@elementary(lambda g, y, x: g * sinh(x))
def cosh(x: Tensor, /) -> Tensor:
    """The hyperbolic cosine."""
    half = _half_exp(tp.abs(x))
    return half + 0.25 / half


@elementary(lambda g, y, x: g * direction(x, tp.ones_like(x))[1])
def asinh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic sine."""
    a = tp.abs(x)
    is_huge = a > _HUGE
    z = tp.square(tp.where(is_huge, 0, a))
    y = tp.log1p(a + z / (tp.sqrt(z + 1) + 1))
    return with_sign_of(tp.where(is_huge, y + math.log(2), y), x)


@elementary(lambda g, y, x: g / tp.sqrt(x - 1) / tp.sqrt(x + 1))
def acosh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic cosine, which is NaN below 1."""
    is_huge = x > _HUGE
    # Further down, the root would be real again.
    excess = tp.maximum(x - 1, -1)
    t = tp.where(is_huge, 0, excess)
    y = tp.log1p(excess + tp.sqrt(t * t + (t + t)))
    return tp.where(is_huge, y + math.log(2), y)


@elementary(lambda g, y, x: g / ((1 - x) * (1 + x)))
def atanh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic tangent, which is infinite at -1 and 1 and NaN beyond."""
    # Far outside the domain, the sum below would cancel to 0 and hide that.
    a = tp.minimum(tp.abs(x), 2)
    twice = a + a
    return with_sign_of(tp.log1p(twice + twice * a / (1 - a)) * 0.5, x)
