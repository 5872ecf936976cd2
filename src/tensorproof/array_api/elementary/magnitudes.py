"""`hypot` and `log10`, which take a power of two out of their operands."""

import math

from tensorproof import kernels as tp
from tensorproof.array_api.elementary.declare import either, elementary
from tensorproof.kernels import Tensor, dtypes
from tensorproof.kernels.ops.scaling import last_exponent, power_of_two

# log10(2) in two parts. The first has so few bits that its product with any exponent is exact.
_LOG10_2_HIGH, _LOG10_2_LOW = 2466 / 2**13, 4.605038981195214e-06
_LOG10_E = math.log10(math.e)


def normalized(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For gradients: a point over its greater magnitude, its squared length then, and the divisor.

    An infinity counts as the largest number. The origin gets a length and a divisor of 1.
    """
    largest = dtypes.largest_finite(x1.dtype)
    x1, x2 = tp.clip(x1, -largest, largest), tp.clip(x2, -largest, largest)
    size = tp.stop_gradient(tp.maximum(tp.abs(x1), tp.abs(x2)))
    at_origin = tp.cast(size == 0, size.dtype)
    size = size + at_origin
    u, v = x1 / size, x2 / size
    return u, v, u * u + v * v + at_origin, size


def direction(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """The unit vector toward a point, or zeros at the origin."""
    u, v, squared, _ = normalized(x1, x2)
    length = tp.sqrt(squared)
    return u / length, v / length


@elementary(lambda g, y, x1, x2: tuple(g * part for part in direction(x1, x2)))
def hypot(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`sqrt(x1^2 + x2^2)`, with no overflow or underflow on the way."""
    a, b = tp.abs(x1), tp.abs(x2)
    size = tp.maximum(a, b)
    # Scaled or not, the greater square is then finite, and far above the subnormals.
    edge, factor = (2.0**400, 2.0**700) if a.dtype is tp.float64 else (2.0**50, 2.0**90)
    scale = tp.where(size > edge, 1 / factor, either(size < 1 / edge, factor, 1, a))
    length = tp.sqrt(tp.square(a * scale) + tp.square(b * scale)) / scale
    return tp.where((a == math.inf) | (b == math.inf), math.inf, length)


@elementary(lambda g, y, x: g * _LOG10_E / x)
def log10(x: Tensor, /) -> Tensor:
    """The logarithm to base 10, exact at the powers of ten."""
    last = last_exponent(x.dtype)
    exponent = tp.clip(tp.round(tp.log(x) * math.log2(math.e)), -last, last)
    near_one = x / power_of_two(tp.cast(exponent, tp.int32), x.dtype)
    # The difference is exact, and NumPy's `log1p` is closer here than its `log`.
    return exponent * _LOG10_2_HIGH + (exponent * _LOG10_2_LOW + tp.log1p(near_one - 1) * _LOG10_E)
