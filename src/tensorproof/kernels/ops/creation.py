"""Tensors made on the device."""

import math

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.checking.scope import unchecked
from tensorproof.kernels.constants import as_scalar, constant, default_dtype
from tensorproof.kernels.convert import Scalar, scalar_array
from tensorproof.kernels.declare import composite, primitive
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import casting, layout
from tensorproof.kernels.rules import ShapeLike
from tensorproof.kernels.spec import Shape, Spec, dense
from tensorproof.kernels.tensor import Tensor


@primitive(lambda length, device: result(dense((length,), dtypes.int64, device)))
def iota(length: int, device: str) -> Tensor:
    """0, 1, ... `length - 1`, as int64."""
    raise NotImplementedError


def _full_rule(value: Spec, shape: Shape) -> Result:
    return result(value.like(shape))


@composite(_full_rule)
def _full(value: Tensor, shape: Shape) -> Tensor:
    return layout.copy(layout.broadcast_to(value, shape))


def _as_number(value: object, name: str) -> Scalar:
    number = as_scalar(value)
    if number is None:
        raise TypeError(f"`{name}` must be a number, got {type(value).__name__}")
    return number


def _filled(
    op: str, shape: ShapeLike, value: Scalar, dtype: DTypeLike | None, device: str | None
) -> Tensor:
    with rules.errors_of(op):
        number = _as_number(value, "fill_value")
        chosen = rules.choose_dtype(dtype, default_dtype(number))
        element = constant(number, chosen, resolve_device(device))
        sizes = rules.as_shape(shape)
    return _full(element, sizes)


def full(
    shape: ShapeLike, fill_value: Scalar, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """`fill_value` in every element: float32, int64 or bool, unless `dtype` says otherwise."""
    return _filled("full", shape, fill_value, dtype, device)


def zeros(shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """All zeros, float32 by default."""
    return _filled("zeros", shape, 0.0, dtype, device)


def ones(shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """All ones, float32 by default."""
    return _filled("ones", shape, 1.0, dtype, device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """`start + i * step` for each `i` that keeps it short of `stop`. One argument is the stop.

    Integers are exact. Floats are computed in float64 and rounded to `dtype`.
    """
    with rules.errors_of("arange"):
        start, stop = (0, start) if stop is None else (start, stop)
        start, stop, step = map(_as_number, (start, stop, step), ("start", "stop", "step"))
        chosen = rules.choose_dtype(dtype, default_dtype(0, start, stop, step), dtypes.NUMERIC)
        length = _arange_length(start, stop, step)
        device = dense((length,), chosen, resolve_device(device)).device
        if chosen.is_integer and length:
            for value in (start, start + step * min(1, length - 1), start + step * (length - 1)):
                scalar_array(value, chosen)

    values = iota(length, device)
    if (start, step) == (0, 1):
        return casting.cast(values, chosen)
    if chosen.is_float:
        return casting.cast(casting.cast(values, dtypes.float64) * step + start, chosen)
    # Every value fits, so arithmetic modulo 2^64 gives it exactly.
    wrap = 1 << 64
    with unchecked():
        values = layout.bitcast(values, dtypes.uint64) * (int(step) % wrap) + int(start) % wrap
        return casting.cast(values, chosen)


def _arange_length(start: float, stop: float, step: float) -> int:
    if step == 0:
        raise ValueError("`step` cannot be 0")
    if all(isinstance(number, int) for number in (start, stop, step)):
        return max(0, int(-((start - stop) // step)))
    steps = rules.as_finite(stop, "stop") - rules.as_finite(start, "start")
    if (rules.as_finite(step, "step") > 0) != (steps > 0) or steps == 0:
        return 0
    # The quotient may underflow to 0, and `start` is in the range all the same.
    return max(1, math.ceil(min(steps / step, 2.0**64)))
