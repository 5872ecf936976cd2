"""`tan`, and the inverse trigonometric functions: each a multiple of pi/4 plus a short series."""

from tensorproof import kernels as tp
from tensorproof.array_api.elementary.declare import either, elementary
from tensorproof.array_api.elementary.exact import signbit, with_sign_of
from tensorproof.array_api.elementary.magnitudes import normalized
from tensorproof.array_api.elementary.series import ASIN, ATAN, OddSeries
from tensorproof.kernels import Tensor

# pi/4 cut to 21 bits, so that its small multiples are exact, and what that leaves, relatively.
_QUARTER_PI, _SHORTFALL = 1647099 / 2**21, 1.9984547711910888e-07
_HALF_PI, _PI = 2 * _QUARTER_PI, 4 * _QUARTER_PI


def _angle(base: Tensor, series: OddSeries, t: Tensor, z: Tensor) -> Tensor:
    """The series at `t`, plus the multiple of pi/4 that `base` stands for."""
    return (base + t) + (series.tail(t, z) + base * _SHORTFALL)


@elementary(lambda g, y, x: g * (y * y + 1))
def tan(x: Tensor, /) -> Tensor:
    """The tangent, of radians."""
    return tp.sin(x) / tp.cos(x)


def _asin_gradient(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return g / tp.sqrt((1 - x) * (1 + x))


@elementary(_asin_gradient)
def asin(x: Tensor, /) -> Tensor:
    """The inverse sine, from -pi/2 to pi/2."""
    a = tp.abs(x)
    # Toward 1, asin(a) = pi/2 - 2 asin(sqrt(z)) for z = (1 - a) / 2, which is exact.
    is_far = a > ASIN.limit
    z = tp.where(is_far, (1 - a) * 0.5, a * a)
    t = tp.where(is_far, tp.sqrt(z) * -2, a)
    return with_sign_of(_angle(either(is_far, _HALF_PI, 0, x), ASIN, t, z), x)


@elementary(lambda g, y, x: -_asin_gradient(g, y, x))
def acos(x: Tensor, /) -> Tensor:
    """The inverse cosine, from 0 to pi."""
    a = tp.abs(x)
    is_far = a > ASIN.limit
    z = tp.where(is_far, (1 - a) * 0.5, a * a)
    t = tp.where(is_far, with_sign_of(tp.sqrt(z) * 2, x), -x)
    return _angle(tp.where(is_far, either(x < 0, _PI, 0, x), _HALF_PI), ASIN, t, z)


def _reduce_tangent(ratio: Tensor, is_steep: Tensor) -> tuple[Tensor, Tensor]:
    """0, pi/4 or pi/2, and the tangent of the rest of an angle in the first quadrant.

    `ratio` is at most 1. It is the angle's tangent, or its cotangent where `is_steep`.
    """
    is_far = ratio > ATAN.limit
    t = tp.where(is_far, (ratio - 1) / (ratio + 1), ratio)
    base = tp.where(is_far, _QUARTER_PI, either(is_steep, _HALF_PI, 0, ratio))
    return base, tp.where(is_steep, -t, t)


@elementary(lambda g, y, x: g / (x * x + 1))
def atan(x: Tensor, /) -> Tensor:
    """The inverse tangent, from -pi/2 to pi/2."""
    a = tp.abs(x)
    base, t = _reduce_tangent(tp.minimum(a, 1) / tp.maximum(a, 1), a > 1)
    return with_sign_of(_angle(base, ATAN, t, t * t), x)


def _atan2_gradient(g: Tensor, y: Tensor, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    u, v, squared, size = normalized(x1, x2)
    share = g / squared
    return share * v / size, -share * u / size


@elementary(_atan2_gradient)
def atan2(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The angle of the point `(x2, x1)`, from -pi to pi."""
    rise, run = tp.abs(x1), tp.abs(x2)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    is_tie = rise == run
    lesser = tp.where(is_tie, tp.cast(rise != 0, x1.dtype), tp.minimum(rise, run))
    base, t = _reduce_tangent(lesser / tp.where(is_tie, 1, tp.maximum(rise, run)), rise > run)
    is_left = signbit(x2)
    base, t = tp.where(is_left, _PI - base, base), tp.where(is_left, -t, t)
    return with_sign_of(_angle(base, ATAN, t, t * t), x1)
