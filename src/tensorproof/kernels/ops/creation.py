"""Tensors made on the device."""

import math
import sys

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.checking.scope import unchecked
from tensorproof.kernels.constants import constant, default_dtype
from tensorproof.kernels.convert import Scalar, scalar_array
from tensorproof.kernels.declare import composite, primitive
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import casting, layout
from tensorproof.kernels.repeats import repeatable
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


def _filled(
    op: str, shape: ShapeLike, value: Scalar, dtype: DTypeLike | None, device: str | None
) -> Tensor:
    with rules.errors_of(op):
        number = rules.as_number(value, "fill_value")
        chosen = rules.choose_dtype(dtype, default_dtype(number))
        element = constant(number, chosen, resolve_device(device))
        sizes = rules.as_shape(shape)
    return _full(element, sizes)


@repeatable
def full(
    shape: ShapeLike, fill_value: Scalar, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """`fill_value` in every element: float32, int64 or bool, unless `dtype` says otherwise."""
    return _filled("full", shape, fill_value, dtype, device)


@repeatable
def zeros(shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """All zeros, float32 by default."""
    return _filled("zeros", shape, 0.0, dtype, device)


@repeatable
def ones(shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """All ones, float32 by default."""
    return _filled("ones", shape, 1.0, dtype, device)


def _filled_like(
    op: str, x: Tensor, value: Scalar, dtype: DTypeLike | None, device: str | None
) -> Tensor:
    with rules.errors_of(op):
        spec = rules.spec_of(x)
    chosen = spec.dtype if dtype is None else dtype
    return _filled(op, spec.shape, value, chosen, spec.device if device is None else device)


@repeatable
def full_like(
    x: Tensor, fill_value: Scalar, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """`fill_value` in the shape of `x`, and by default in its dtype and on its device."""
    return _filled_like("full_like", x, fill_value, dtype, device)


@repeatable
def zeros_like(x: Tensor, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """Zeros in the shape of `x`, and by default in its dtype and on its device."""
    return _filled_like("zeros_like", x, 0, dtype, device)


@repeatable
def ones_like(x: Tensor, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """Ones in the shape of `x`, and by default in its dtype and on its device."""
    return _filled_like("ones_like", x, 1, dtype, device)


def columns_and_diagonal(rows: int, columns: int, k: int, device: str) -> tuple[Tensor, Tensor]:
    """A row of column numbers, and a column that says where diagonal `k` crosses each row."""
    # Further out, no diagonal meets the matrix, and the sum could wrap.
    k = max(-rows - 1, min(k, columns + 1))
    return iota(columns, device), layout.reshape(iota(rows, device) + k, (rows, 1))


@composite(lambda one, shape, k: result(one.like(shape), k=k))
def _eye(one: Tensor, shape: Shape, k: int) -> Tensor:
    columns, diagonal = columns_and_diagonal(shape[0], shape[1], k, one.device)
    return casting.cast(columns == diagonal, one.dtype)


@repeatable
def eye(
    n_rows: int,
    n_cols: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Ones on diagonal `k` and zeros elsewhere, square and float32 by default."""
    with rules.errors_of("eye"):
        rows = rules.as_integer(n_rows, "n_rows")
        shape = rules.as_shape(
            (rows, rows if n_cols is None else rules.as_integer(n_cols, "n_cols"))
        )
        spec = dense(shape, rules.choose_dtype(dtype, dtypes.float32), resolve_device(device))
        k = rules.as_integer(k, "k")
    return _eye(constant(True, spec.dtype, spec.device), shape, k)


@composite(lambda length, dtype, device: result(dense((length,), dtype, device)))
def _arange(length: int, dtype: DType, device: str) -> Tensor:
    return casting.cast(iota(length, device), dtype)


@repeatable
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
        start, stop, step = map(rules.as_number, (start, stop, step), ("start", "stop", "step"))
        chosen = rules.choose_dtype(dtype, default_dtype(0, start, stop, step), dtypes.NUMERIC)
        length = _arange_length(start, stop, step)
        device = dense((length,), chosen, resolve_device(device)).device
        if chosen.is_integer and length:
            for value in (start, start + step * min(1, length - 1), start + step * (length - 1)):
                scalar_array(value, chosen)

    if (start, step) == (0, 1):
        return _arange(length, chosen, device)
    if chosen.is_float:
        return casting.cast(_arange(length, dtypes.float64, device) * step + start, chosen)
    # Every value fits, so arithmetic modulo 2^64 gives it exactly.
    wrap = 1 << 64
    with unchecked():
        values = layout.bitcast(iota(length, device), dtypes.uint64)
        values = values * (int(step) % wrap) + int(start) % wrap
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


def _linspace_rule(
    start: float, stop: float, num: int, dtype: DType, device: str, endpoint: bool
) -> Result:
    output = dense(rules.as_shape(num), dtype, device)
    scalar_array(start, dtype)
    scalar_array(stop, dtype)
    step = (stop - start) / max(num - endpoint, 1)
    return result(output, start=start, step=step, last=stop if endpoint else None)


def is_ordinary_step(step: float) -> bool:
    """Whether `linspace` is just `start + i * step`."""
    return sys.float_info.min <= abs(step) < math.inf


@composite(_linspace_rule)
def _linspace(
    start: float, stop: float, num: int, dtype: DType, device: str, endpoint: bool
) -> Tensor:
    count = num - endpoint
    steps = casting.cast(iota(count, device), dtypes.float64)
    step = (stop - start) / max(count, 1)
    if is_ordinary_step(step):
        values = steps * step + start
    elif math.isinf(step):
        values = (steps * ((stop / 2 - start / 2) / max(count, 2)) + start / 2) * 2
    else:
        # A subnormal step has few digits, and its error would grow with every element.
        values = steps / max(count, 1) * (stop - start) + start
    if endpoint:
        values = layout.concat([values, full(1, stop, dtypes.float64, device)])
    return casting.cast(values, dtype)


@repeatable
def linspace(
    start: float,
    stop: float,
    num: int,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced floats from `start` to `stop`, which `endpoint=False` leaves out.

    They are computed in float64 and rounded to `dtype`, float32 by default.
    """
    with rules.errors_of("linspace"):
        start, stop = rules.as_finite(start, "start"), rules.as_finite(stop, "stop")
        num = rules.as_integer(num, "num")
        chosen = rules.choose_dtype(dtype, dtypes.float32, dtypes.FLOATS)
        device = resolve_device(device)
        ends_at_stop = rules.as_flag(endpoint, "endpoint") and num > 1
    return _linspace(start, stop, num, chosen, device, ends_at_stop)
