"""Views and copies. All are bit-exact."""

import builtins
import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Part,
    Pullbacks,
    gradient_of,
    no_gradient,
    unchanged,
)
from tensorproof.kernels.constants import constant
from tensorproof.kernels.declare import composite, primitive
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.errors import MissingKernelError
from tensorproof.kernels.op import Offset, Result, Way, result
from tensorproof.kernels.repeats import repeatable
from tensorproof.kernels.rules import Axes, ShapeLike
from tensorproof.kernels.spec import Shape, Spec, strided
from tensorproof.kernels.tensor import Tensor, as_tensor
from tensorproof.kernels.views import repeatable_view


@primitive(lambda x: result(x.like()))
def copy(x: Tensor) -> Tensor:
    """The same elements in new, dense memory."""
    raise NotImplementedError


def _contiguous_rule(x: Spec) -> Result:
    return result(x.like(), way=Way.UNCHANGED if x.is_dense else Way.COMPUTE)


@composite(_contiguous_rule)
def contiguous(x: Tensor) -> Tensor:
    """`x` with dense row-major data, copied only if it has none."""
    return copy(x)


@gradient_of("copy", "contiguous", "broadcast_to")
def _identity_gradient(forward: Forward, x: Tensor, *attributes: object) -> Pullbacks:
    return {"x": unchanged}


def _bitcast_rule(x: Spec, dtype: DTypeLike) -> Result:
    target = dtypes.as_dtype(dtype)
    if target.itemsize != x.dtype.itemsize:
        raise TypeError(f"item sizes differ, {x} and {target}; to convert values use tp.cast")
    if target is dtypes.bool_ and x.dtype is not target:
        raise TypeError(f"not every byte of {x} is a bool; use tp.cast")
    return result(strided(x.shape, x.strides, target, x.device), way=Way.VIEW)


@repeatable_view
@primitive(_bitcast_rule)
def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """A view of the same bits as another dtype of the same size."""
    raise NotImplementedError


@gradient_of("bitcast")
def _bitcast_gradient(forward: Forward, x: Tensor, dtype: object) -> Pullbacks:
    if forward.call.output.dtype is not x.dtype:
        raise no_gradient("bitcast", "the bits of a float")
    return {"x": unchanged}


def _reshape_rule(x: Spec, shape: ShapeLike) -> Result:
    asked = sizes = rules.as_integers(shape, "shape")
    known = math.prod(n for n in sizes if n != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes = tuple(x.size // known if n == -1 else n for n in sizes)
    if any(n < 0 for n in sizes) or math.prod(sizes) != x.size:
        raise ValueError(f"cannot lay the {x.size} elements of {x} out as {list(asked)}")
    view = x.reshaped(sizes)
    return result(x.like(sizes), way=Way.BODY) if view is None else result(view, way=Way.VIEW)


@repeatable_view
@composite(_reshape_rule)
def reshape(x: Tensor, shape: ShapeLike) -> Tensor:
    """The same elements in another shape, as a view where strides allow. One size may be -1."""
    if x.is_contiguous:
        raise MissingKernelError(f"reshape: {x.device} has no kernel for {x.dtype}")
    return reshape(copy(x), shape)


@gradient_of("reshape", "squeeze", "expand_dims")
def _reshape_gradient(forward: Forward, x: Tensor, how: object) -> Pullbacks:
    return {"x": partial(reshape, shape=x.shape)}


def _permute_rule(x: Spec, axes: Sequence[int]) -> Result:
    order = rules.as_axes(rules.as_integers(axes, "axes"), x)
    if len(order) != x.ndim:
        raise ValueError(f"needs each of the {x.ndim} axes of {x} once, got {axes!r}")
    return result(x.permuted(order), way=Way.VIEW, axes=order)


@repeatable_view
@primitive(_permute_rule)
def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A view whose axis `i` is axis `axes[i]` of `x`."""
    raise NotImplementedError


@gradient_of("permute")
def _permute_gradient(forward: Forward, x: Tensor, axes: Sequence[int]) -> Pullbacks:
    back = rules.inverse_permutation(forward.call.attributes["axes"])
    return {"x": lambda g: permute(g, back)}


def _slice_rule(x: Spec, start: None, length: int, step: int, axis: int) -> Result:
    shape = rules.replace_axis(x.shape, axis, length)
    strides = rules.replace_axis(x.strides, axis, x.strides[axis] * step)
    return result(x.view(shape, strides), way=Way.VIEW, axis=axis, length=length, step=step)


@primitive(_slice_rule)
def _slice(x: Tensor, start: Offset, length: int, step: int, axis: int) -> Tensor:
    """A view of `length` entries of an axis, `step` apart. The caller keeps them in range."""
    raise NotImplementedError


@gradient_of("slice")
def _slice_gradient(
    forward: Forward, x: Tensor, start: int, length: int, stride: int, axis: int
) -> Pullbacks:
    def of_x(g: Tensor) -> Part | None:
        if length == 0:
            return None
        if stride == -1:
            return Part(axis, start - length + 1, slice(g, step=-1, axis=axis))
        return Part(axis, start, g, stride)

    return {"x": of_x}


@repeatable_view
def slice(
    x: Tensor,
    start: int | None = None,
    stop: int | None = None,
    step: int | None = None,
    axis: int = 0,
) -> Tensor:
    """A view of `start:stop:step` along one axis, by Python's rules for slices."""
    with rules.errors_of("slice"):
        axis = rules.as_axis(axis, rules.spec_of(x))
        taken = range(x.shape[axis])[builtins.slice(start, stop, step)]
    length = len(taken)
    return _slice(x, taken.start if length else 0, length, taken.step if length > 1 else 1, axis)


def _broadcast_rule(x: Spec, shape: ShapeLike) -> Result:
    sizes = rules.as_shape(shape)
    rules.require_broadcasts_to(x, sizes, "x")
    return result(x.broadcast_to(sizes), way=Way.VIEW)


@repeatable_view
@primitive(_broadcast_rule)
def broadcast_to(x: Tensor, shape: ShapeLike) -> Tensor:
    """A view that repeats `x` along new leading axes, and along axes of size 1."""
    raise NotImplementedError


def _squeezed_shape(x: Spec, axis: Axes) -> tuple[int, ...]:
    if axis is None:
        return tuple(n for n in x.shape if n != 1)
    axes = rules.as_axes(axis, x)
    if any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"only axes of size 1 can go, and axis {axis!r} of {x} is not one")
    return tuple(n for a, n in enumerate(x.shape) if a not in axes)


@repeatable_view
@composite(lambda x, axis: result(x.reshaped(_squeezed_shape(x, axis)), way=Way.BODY))
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """A view without the given axes of size 1, or without all such."""
    return reshape(x, _squeezed_shape(x._spec, axis))


def _expanded_shape(x: Spec, axis: int) -> tuple[int, ...]:
    axis = rules.as_axis(axis, x, rank=x.ndim + 1)
    return (*x.shape[:axis], 1, *x.shape[axis:])


@repeatable_view
@composite(lambda x, axis: result(x.reshaped(_expanded_shape(x, axis)), way=Way.BODY))
def expand_dims(x: Tensor, axis: int = 0) -> Tensor:
    """A view with a new axis of size 1 at `axis`."""
    return reshape(x, _expanded_shape(x._spec, axis))


def _require_same_but_for_axis(first: Spec, other: Spec, axis: int) -> None:
    rules.require_same_dtype(first, other)
    rest = rules.replace_axis(first.shape, axis)
    if other.ndim != first.ndim or rules.replace_axis(other.shape, axis) != rest:
        raise ValueError(f"shapes may differ only along axis {axis}, got {first} and {other}")


def _concat_rule(axis: int, first: Spec, *others: Spec) -> Result:
    axis = rules.as_axis(axis, first)
    for other in others:
        _require_same_but_for_axis(first, other, axis)
    length = sum(part.shape[axis] for part in (first, *others))
    return result(first.like(rules.replace_axis(first.shape, axis, length)), axis=axis)


@primitive(_concat_rule)
def _concat(axis: int, *tensors: Tensor) -> Tensor:
    raise NotImplementedError


@gradient_of("concat")
def _concat_gradient(forward: Forward, _: int, *tensors: Tensor) -> Pullbacks:
    axis = forward.call.attributes["axis"]
    edges = [0, *accumulate(tensor.shape[axis] for tensor in tensors)]
    return {
        position: partial(slice, start=edges[position - 1], stop=edges[position], axis=axis)
        for position in range(1, len(edges))
    }


@repeatable
def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they already have."""
    if not isinstance(tensors, Sequence):
        raise TypeError(f"concat: needs a list of tensors, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError("concat: needs at least one tensor")
    return _concat(axis, *tensors)


def update_rule(x: Spec, values: Spec, at: Spec, axis: int, way: Way = Way.COMPUTE) -> Result:
    axis = rules.as_axis(axis, x)
    _require_same_but_for_axis(x, values, axis)
    if values.shape[axis] > x.shape[axis]:
        raise ValueError(f"{values} is longer than {x} along axis {axis}")
    rules.require_dtype(at, dtypes.INTEGERS, "at")
    rules.require_shape(at, (), "at")
    return result(x.like(), way=way, axis=axis)


@primitive(partial(update_rule, way=Way.VIEW), index="at")
def write(x: Tensor, values: Tensor, at: Tensor, axis: int) -> Tensor:
    """`slice_update` into the memory of `x`, which is dense and has no other reader.

    A bad position writes nothing.
    """
    raise NotImplementedError


@gradient_of("write")
def _write_gradient(forward: Forward, *arguments: object) -> Pullbacks:
    raise no_gradient("write", "a Variable")


def position_on(device: str, at: int | Tensor) -> Tensor:
    """A position as a tensor, so that one plan serves every position."""
    if isinstance(at := as_tensor(at), Tensor):
        return at
    position = rules.as_integer(at, "at")
    if position not in dtypes.integer_range(dtypes.int64):
        raise IndexError(f"{position} in `at` is outside any tensor")
    return constant(position, dtypes.int64, device)


def zeros_view(like: Spec, shape: Shape) -> Tensor:
    return broadcast_to(constant(0.0, like.dtype, like.device), shape)
