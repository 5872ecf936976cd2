"""Gathering and scattering. An index outside `[0, n)` is an IndexError, a negative one too."""

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    check_forward,
    gradient_of,
    unchanged,
)
from tensorproof.kernels.declare import composite, primitive
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import arange, iota, zeros
from tensorproof.kernels.ops.layout import (
    copy,
    position_on,
    reshape,
    update_rule,
    write,
    zeros_view,
)
from tensorproof.kernels.repeats import repeatable
from tensorproof.kernels.spec import Spec, dense_strides
from tensorproof.kernels.tensor import Tensor


def _index_select_rule(x: Spec, index: Spec, axis: int) -> Result:
    rules.require_dtype(index, dtypes.INTEGERS, "index")
    axis = rules.as_axis(axis, x)
    return result(x.like(rules.replace_axis(x.shape, axis, *index.shape)), axis=axis)


@primitive(_index_select_rule, index="index")
def index_select(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    """The entries of `axis` that `index` names. The axes of `index` take that axis's place."""
    raise NotImplementedError


@gradient_of("index_select")
def _index_select_gradient(forward: Forward, x: Tensor, index: Tensor, axis: int) -> Pullbacks:
    length = x.shape[axis]
    return {"x": lambda g: index_select_backward(g, index, length, axis)}


def _table_shape(
    gradient: tuple[int, ...], index_rank: int, length: int, axis: int
) -> tuple[int, ...]:
    return (*gradient[:axis], length, *gradient[axis + index_rank :])


def _index_select_backward_rule(gradient: Spec, index: Spec, length: int, axis: int) -> Result:
    rules.require_dtype(gradient, dtypes.FLOATS, "gradient")
    axis = rules.as_axis(axis, gradient, rank=max(gradient.ndim - index.ndim + 1, 0))
    table = gradient.like(rules.as_shape(_table_shape(gradient.shape, index.ndim, length, axis)))
    return result(table, **check_forward("index_select", gradient, table, index, axis).attributes)


@composite(_index_select_backward_rule, index="index")
def index_select_backward(gradient: Tensor, index: Tensor, length: int, axis: int = 0) -> Tensor:
    """The gradient of `index_select` from `length` entries. Repeats add in the order of `index`."""
    axis %= gradient.ndim - index.ndim + 1
    shape = _table_shape(gradient.shape, index.ndim, length, axis)
    return index_add(zeros(shape, gradient.dtype, gradient.device), index, gradient, axis)


def _take_rule(x: Spec, indices: Spec, axis: int | None) -> Result:
    rules.require_dtype(indices, dtypes.INTEGERS, "indices")
    return result(x.like(indices.shape)) if axis is None else _index_select_rule(x, indices, axis)


@repeatable
@composite(_take_rule, index="indices")
def take(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    """`index_select` under NumPy's name. With no axis, `indices` count all of `x`, row-major."""
    return (
        index_select(reshape(x, (x.size,)), indices)
        if axis is None
        else index_select(x, indices, axis)
    )


def _one_hot_rule(indices: Spec, num_classes: int, dtype: DTypeLike | None) -> Result:
    rules.require_dtype(indices, dtypes.INTEGERS, "indices")
    classes = rules.as_shape(rules.as_integer(num_classes, "num_classes"))
    return result(indices.like(indices.shape + classes, rules.choose_dtype(dtype, dtypes.float32)))


@repeatable
@composite(_one_hot_rule, index="indices", keyed_by="result")
def one_hot(indices: Tensor, num_classes: int, dtype: DTypeLike | None = None) -> Tensor:
    """For each index, a row that is 1 in that place and 0 elsewhere, float32 by default."""
    classes = iota(int(num_classes), indices.device)
    # Looking the indices up is what refuses those out of range, on the device.
    chosen = reshape(index_select(classes, indices), (*indices.shape, 1))
    return cast(chosen == classes, rules.choose_dtype(dtype, dtypes.float32))


def _take_along_axis_rule(x: Spec, indices: Spec, axis: int) -> Result:
    rules.require_dtype(indices, dtypes.INTEGERS, "indices")
    axis = rules.as_axis(axis, x)
    shape = rules.broadcast_shapes(rules.replace_axis(x.shape, axis, 1), indices.shape)
    if indices.ndim != x.ndim or shape is None:
        raise ValueError(
            f"`indices` needs the rank of `x`, and must broadcast with it off axis {axis}; "
            f"got {x} and {indices}"
        )
    return result(x.like(shape), axis=axis)


@primitive(_take_along_axis_rule, index="indices")
def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """For each element of `indices`, the element of `x` at that place along `axis`."""
    raise NotImplementedError


def put_along_axis(g: Tensor, indices: Tensor, axis: int, spec: Spec) -> Tensor | None:
    """Zeros of `spec`, with each element of `g` added where `take_along_axis` found it."""
    if g.size == 0:
        return None
    strides = dense_strides(spec.shape)
    places = cast(indices, dtypes.int64) * strides[axis]
    for other, (n, stride) in enumerate(zip(spec.shape, strides, strict=True)):
        if other != axis and n > 1:
            along = arange(0, n * stride, stride, device=spec.device)
            places = places + reshape(along, (n,) + (1,) * (spec.ndim - 1 - other))
    return reshape(index_add(zeros_view(spec, (spec.size,)), places, g), spec.shape)


@gradient_of("take_along_axis")
def _take_along_axis_gradient(forward: Forward, x: Tensor, indices: Tensor, _: int) -> Pullbacks:
    axis, spec = forward.call.attributes["axis"], x._spec
    return {"x": lambda g: put_along_axis(g, indices, axis, spec)}


def _index_add_rule(x: Spec, index: Spec, values: Spec, axis: int) -> Result:
    rules.require_same_dtype(x, values)
    rules.require_dtype(x, dtypes.NUMERIC)
    selection = _index_select_rule(x, index, axis)
    rules.require_shape(values, selection.outputs[0].shape, "values")
    return result(x.like(), **selection.attributes)


@primitive(_index_add_rule, index="index")
def index_add(x: Tensor, index: Tensor, values: Tensor, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` added at the entries that `index_select` would read.

    Repeated indices all add, in the order of `index`.
    """
    raise NotImplementedError


@gradient_of("index_add")
def _index_add_gradient(
    forward: Forward, x: Tensor, index: Tensor, values: Tensor, axis: int
) -> Pullbacks:
    return {"x": unchanged, "values": lambda g: index_select(g, index, axis)}


@composite(update_rule, index="at")
def _slice_update(x: Tensor, values: Tensor, at: Tensor, axis: int) -> Tensor:
    return write(copy(x), values, at, axis)


@repeatable
def slice_update(x: Tensor, values: Tensor, at: int | Tensor, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` in the place of the entries from `at` on, along `axis`."""
    with rules.errors_of("slice_update"):
        position = position_on(rules.spec_of(x).device, at)
    return _slice_update(x, values, position, axis)


@gradient_of("slice_update")
def _slice_update_gradient(
    forward: Forward, x: Tensor, values: Tensor, at: Tensor, _: int
) -> Pullbacks:
    axis, spec = forward.call.attributes["axis"], values._spec

    def of_values(g: Tensor) -> Tensor:
        written = arange(spec.shape[axis], device=spec.device) + cast(at, dtypes.int64)
        return index_select(g, written, axis)

    return {
        "x": lambda g: slice_update(g, zeros_view(spec, spec.shape), at, axis),
        "values": of_values,
    }
