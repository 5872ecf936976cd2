"""The elementwise functions. Those of real numbers also take integers and bools, as float32."""

from collections.abc import Callable
from typing import TypeVar

from tensorproof import kernels as tp
from tensorproof.array_api import arithmetic, elementary
from tensorproof.array_api.array import Array
from tensorproof.array_api.promotion import converted, floating, number_as, plain, promoted
from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.constants import as_scalar
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.tensor import Operand, Tensor

F = TypeVar("F", bound=Callable[..., Array])


def _unary(op: Callable[[Tensor], Tensor], *, to_float: bool = False) -> Callable[[Tensor], Array]:
    name, operand = op.__name__, floating if to_float else plain

    def function(x: Tensor, /) -> Array:
        return Array(op(operand(name, x)))

    return _described_as(op, function)


def _binary(
    op: Callable[[Tensor, Tensor], Tensor], *, to_float: bool = False
) -> Callable[[Operand, Operand], Array]:
    name = op.__name__

    def function(x1: Operand, x2: Operand, /) -> Array:
        return Array(op(*promoted(name, (x1, x2), to_float=to_float)))

    return _described_as(op, function)


def _described_as(op: Callable[..., Tensor], function: F) -> F:
    """`functools.wraps` would give it the op's signature too."""
    function.__name__ = function.__qualname__ = op.__name__
    function.__doc__ = op.__doc__
    return function


abs = _unary(tp.abs)
negative = _unary(tp.negative)
sign = _unary(tp.sign)
square = _unary(tp.square)
round = _unary(tp.round)
floor = _unary(tp.floor)
ceil = _unary(tp.ceil)
isfinite = _unary(tp.isfinite)
isinf = _unary(tp.isinf)
isnan = _unary(tp.isnan)
logical_not = _unary(tp.logical_not)
bitwise_invert = _unary(tp.bitwise_invert)
trunc = _unary(elementary.trunc)

exp = _unary(tp.exp, to_float=True)
expm1 = _unary(tp.expm1, to_float=True)
log = _unary(tp.log, to_float=True)
log1p = _unary(tp.log1p, to_float=True)
log2 = _unary(tp.log2, to_float=True)
sqrt = _unary(tp.sqrt, to_float=True)
sin = _unary(tp.sin, to_float=True)
cos = _unary(tp.cos, to_float=True)
tanh = _unary(tp.tanh, to_float=True)
reciprocal = _unary(tp.reciprocal, to_float=True)
acos = _unary(elementary.acos, to_float=True)
acosh = _unary(elementary.acosh, to_float=True)
asin = _unary(elementary.asin, to_float=True)
asinh = _unary(elementary.asinh, to_float=True)
atan = _unary(elementary.atan, to_float=True)
atanh = _unary(elementary.atanh, to_float=True)
cosh = _unary(elementary.cosh, to_float=True)
sinh = _unary(elementary.sinh, to_float=True)
tan = _unary(elementary.tan, to_float=True)
log10 = _unary(elementary.log10, to_float=True)
signbit = _unary(elementary.signbit, to_float=True)

add = _binary(tp.add)
subtract = _binary(tp.subtract)
multiply = _binary(tp.multiply)
remainder = _binary(tp.remainder)
pow = _binary(tp.pow)
maximum = _binary(tp.maximum)
minimum = _binary(tp.minimum)
equal = _binary(tp.equal)
not_equal = _binary(tp.not_equal)
less = _binary(tp.less)
less_equal = _binary(tp.less_equal)
greater = _binary(tp.greater)
greater_equal = _binary(tp.greater_equal)
logical_and = _binary(tp.logical_and)
logical_or = _binary(tp.logical_or)
logical_xor = _binary(tp.logical_xor)
bitwise_and = _binary(tp.bitwise_and)
bitwise_or = _binary(tp.bitwise_or)
bitwise_xor = _binary(tp.bitwise_xor)
bitwise_left_shift = _binary(tp.bitwise_left_shift)
bitwise_right_shift = _binary(tp.bitwise_right_shift)
floor_divide = _binary(arithmetic.floor_divide)

divide = _binary(tp.divide, to_float=True)
logaddexp = _binary(tp.logaddexp, to_float=True)
atan2 = _binary(elementary.atan2, to_float=True)
copysign = _binary(elementary.copysign, to_float=True)
hypot = _binary(elementary.hypot, to_float=True)
nextafter = _binary(elementary.nextafter, to_float=True)


def positive(x: Tensor, /) -> Array:
    """`+x`."""
    return Array(plain("positive", x))


def real(x: Tensor, /) -> Array:
    """`x`, since every dtype here is real."""
    return Array(plain("real", x))


def conj(x: Tensor, /) -> Array:
    """`x`, since every dtype here is real."""
    return Array(plain("conj", x))


def imag(x: Tensor, /) -> Array:
    """Zeros, since every dtype here is real."""
    return Array(tp.zeros_like(plain("imag", x)))


def _bound(x: Tensor, bound: Operand | None) -> Operand | None:
    """Integers must not be promoted to floats, which would round those within the bounds."""
    if not x.dtype.is_integer:
        return bound
    if isinstance(bound, Operators) and bound.dtype.is_float:
        raise TypeError(f"{x._spec} cannot hold a bound of {bound.dtype}; convert one with astype")
    if (number := as_scalar(bound)) is None:
        return bound
    return number_as(number, x.dtype, x.device)


def clip(x: Tensor, /, min: Operand | None = None, max: Operand | None = None) -> Array:
    """`x` raised to `min` and then lowered to `max`, in its own dtype. NaN propagates."""
    x = plain("clip", x)
    if x.dtype.is_integer:  # A bound that no element can pass need not fit the dtype.
        values = dtypes.integer_range(x.dtype)
        min = None if isinstance(min, int | float) and min <= values[0] else min
        max = None if isinstance(max, int | float) and max >= values[-1] else max
    with rules.errors_of("clip"):
        min, max = _bound(x, min), _bound(x, max)
    wide, *bounds = promoted("clip", [part for part in (x, min, max) if part is not None])
    clipped = tp.clip(wide, None if min is None else bounds[0], None if max is None else bounds[-1])
    return Array(converted(clipped, x.dtype))
