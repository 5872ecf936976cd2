"""Functions that never round. Those on bits are right even on a device that flushes subnormals."""

import math

from tensorproof import kernels as tp
from tensorproof.array_api.elementary.declare import checked_shape, elementary
from tensorproof.kernels import Tensor, dtypes, rules

_WORDS = {2: tp.int16, 4: tp.int32, 8: tp.int64}


def _bits(x: Tensor) -> Tensor:
    return tp.bitcast(x, _WORDS[x.dtype.itemsize])


def _sign_mask(x: Tensor) -> int:
    return -1 << 8 * x.dtype.itemsize - 1


def _sign_bits(x: Tensor) -> Tensor:
    return _bits(x) & _sign_mask(x)


def _magnitude_bits(x: Tensor) -> Tensor:
    return _bits(x) & ~_sign_mask(x)


def with_sign_of(magnitude: Tensor, x: Tensor) -> Tensor:
    """`copysign` inside a formula, for a magnitude whose own sign bit is clear."""
    return tp.bitcast(_bits(magnitude) | _sign_bits(x), x.dtype)


def signbit(x: Tensor, /) -> Tensor:
    """True where the sign bit is set, as it is in -0 and may be in NaN."""
    checked_shape("signbit", x)
    return _bits(tp.stop_gradient(x)) < 0


def _copysign_gradient(g: Tensor, y: Tensor, x1: Tensor, x2: Tensor) -> tuple[Tensor, None]:
    return tp.where(x1 == 0, 0, tp.where(signbit(x1) == signbit(x2), g, -g)), None


@elementary(_copysign_gradient, widens=False)
def copysign(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`x1` with the sign bit of `x2`."""
    return tp.bitcast(_magnitude_bits(x1) | _sign_bits(x2), x1.dtype)


def _rank(x: Tensor) -> Tensor:
    """The signed number of floats from zero to `x`."""
    return tp.where(_bits(x) < 0, -_magnitude_bits(x), _bits(x))


@elementary(lambda g, y, x1, x2: (g, None), widens=False)
def nextafter(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The float next to `x1` on the way to `x2`, or `x2` if they are equal."""
    start, goal = _rank(x1), _rank(x2)
    steps = tp.abs(start + tp.cast(start < goal, start.dtype) - tp.cast(start > goal, start.dtype))
    y = with_sign_of(tp.bitcast(steps, x1.dtype), tp.where(start == 0, x2, x1))
    return tp.where(tp.isnan(x1) | tp.isnan(x2), math.nan, y)


def trunc(x: Tensor, /) -> Tensor:
    """The nearest whole number toward zero. Integers are returned as they are."""
    with rules.errors_of("trunc"):
        rules.require_dtype(rules.spec_of(x), dtypes.NUMERIC)
    return tp.where(x < 0, tp.ceil(x), tp.floor(x)) if x.dtype.is_float else tp.floor(x)
