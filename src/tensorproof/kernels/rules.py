"""Checks that many ops' rules share. The dispatcher puts the op's name before each message."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorproof.kernels import dtypes
from tensorproof.kernels.constants import as_scalar
from tensorproof.kernels.convert import Scalar
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.errors import AxisError
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.spec import Shape, Spec

Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]

_KINDS = {
    dtypes.BOOL: "bool",
    dtypes.UNSIGNED: "an unsigned dtype",
    dtypes.INTEGERS: "an integer dtype",
    dtypes.BOOL + dtypes.INTEGERS: "an integer dtype or bool",
    dtypes.BOOL + dtypes.FLOATS: "a float dtype or bool",
    dtypes.FLOATS: "a float dtype",
    dtypes.NUMERIC: "an integer or float dtype",
}


class errors_of:
    """Names the op in errors from checks that run outside its rule.

    A class, because `contextmanager` would cost more than the views that it guards.
    """

    __slots__ = ("op",)

    def __init__(self, op: str) -> None:
        self.op = op

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            return
        # By the built-in kinds, since a library's own subclass may not take a message.
        for base in (AxisError, TypeError, ValueError, MemoryError):
            if isinstance(error, base):
                raise base(f"{self.op}: {str(error) or 'out of memory'}") from None


def not_a_tensor(value: object, name: str) -> TypeError:
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    prefix = "" if library in ("builtins", "tensorproof") else f"{library}."
    remedy = f"make one with {'tp.random.key' if name == 'key' else 'tp.asarray'}"
    return TypeError(f"`{name}` must be a Tensor, got {prefix}{kind.__name__}; {remedy}")


def spec_of(x: object, name: str = "x") -> Spec:
    if not isinstance(x, Operators):
        raise not_a_tensor(x, name)
    return x._spec


def require_dtype(spec: Spec, allowed: tuple[DType, ...], name: str = "") -> None:
    if spec.dtype not in allowed:
        # Cast to integers, a mask would select rows 0 and 1 without complaint.
        is_mask = spec.dtype is dtypes.bool_ and allowed == dtypes.INTEGERS and name
        for_a_mask = "a mask is no index, so use tp.where, or tp.array_api.asarray(x)[mask]"
        remedy = for_a_mask if is_mask else "cast it with tp.cast"
        subject = f"`{name}` " if name else ""
        raise TypeError(f"{subject}needs {_KINDS[allowed]}, got {spec}; {remedy}")


def choose_dtype(
    dtype: DTypeLike | None, default: DType, allowed: tuple[DType, ...] = dtypes.ALL
) -> DType:
    chosen = default if dtype is None else dtypes.as_dtype(dtype)
    if chosen not in allowed:
        raise TypeError(f"needs {_KINDS[allowed]}, got {chosen}")
    return chosen


def require_same_dtype(first: Spec, *others: Spec) -> None:
    for other in others:
        if other.dtype is not first.dtype:
            raise TypeError(f"dtypes differ, {first} and {other}; cast one with tp.cast")


def require_same_device(*specs: Spec) -> None:
    devices = sorted({spec.device for spec in specs})
    if len(devices) > 1:
        raise ValueError(f"devices differ, {' and '.join(devices)}; move one with .to()")


def as_integer(value: object, name: str) -> int:
    if type(value) is int:
        return value
    # In older versions of NumPy, its booleans have an index too.
    is_bool = isinstance(value, (bool, np.bool_))
    if is_bool or getattr(value, "ndim", 0) > 0 or not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an integer, got {type(value).__name__}")
    return operator.index(value)


def is_several(values: object) -> bool:
    if (kind := type(values)) is tuple or kind is int:  # Asking `Sequence` is slow.
        return kind is tuple
    return isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0


def as_integers(values: Any, name: str) -> tuple[int, ...]:
    if not is_several(values):
        return (as_integer(values, name),)
    return tuple([value if type(value) is int else as_integer(value, name) for value in values])


def as_number(value: object, name: str) -> Scalar:
    number = as_scalar(value)
    if number is None:
        raise TypeError(f"`{name}` must be a number, got {type(value).__name__}")
    return number


def as_finite(value: object, name: str, minimum: float = -math.inf) -> float:
    number = as_scalar(value)
    if number is None:
        raise TypeError(f"`{name}` must be a number, got {type(value).__name__}")
    if not abs(number) <= dtypes.largest_finite(dtypes.float64) or number < minimum:
        least = f" and at least {minimum:g}" if math.isfinite(minimum) else ""
        raise ValueError(f"`{name}` must be finite{least}, got {value!r}")
    return float(number) + 0.0  # -0.0 becomes 0.0, with which it shares a plan


def as_flag(value: object, name: str) -> bool:
    flag = as_scalar(value)
    if flag not in (False, True):
        raise TypeError(f"`{name}` must be True or False, got {value!r}")
    return bool(flag)


def as_shape(shape: object) -> Shape:
    sizes = as_integers(shape, "shape")
    if sizes and min(sizes) < 0:
        raise ValueError(f"sizes cannot be negative, got {list(sizes)}")
    return sizes


def as_axis(axis: object, spec: Spec, rank: int | None = None) -> int:
    rank = spec.ndim if rank is None else rank
    position = as_integer(axis, "axis")
    if not -rank <= position < rank:
        valid = f"use {-rank} to {rank - 1}" if rank else "it has no axes"
        raise AxisError(f"axis {position} is out of range for {spec}; {valid}")
    return position % rank


def as_axes(axes: object, spec: Spec) -> tuple[int, ...]:
    """Distinct axes, not negative, in the order given. None means all."""
    if axes is None:
        return tuple(range(spec.ndim))
    positions = tuple(as_axis(axis, spec) for axis in as_integers(axes, "axis"))
    if len(set(positions)) < len(positions):
        raise ValueError(f"an axis is repeated in {axes!r}")
    return positions


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    sizes = [set(column) - {1} or {1} for column in zip(*padded, strict=True)]
    return None if any(len(n) > 1 for n in sizes) else tuple(n.pop() for n in sizes)


def broadcast_shape(*specs: Spec) -> Shape:
    shape = broadcast_shapes(*(spec.shape for spec in specs))
    if shape is None:
        raise ValueError(
            f"shapes do not broadcast, {' and '.join(map(str, specs))}; "
            "counted from the last axis, sizes must be equal or 1"
        )
    return shape


def require_broadcasts_to(spec: Spec, shape: Shape, name: str) -> None:
    if broadcast_shapes(spec.shape, shape) != shape:
        raise ValueError(f"`{name}` must broadcast to {list(shape)}, got {spec}")


def require_shape(spec: Spec, shape: Shape, name: str) -> None:
    if spec.shape != shape:
        raise ValueError(f"`{name}` must have the shape {list(shape)}, got {spec}")


def replace_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def inverse_permutation(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
