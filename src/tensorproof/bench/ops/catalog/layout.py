"""Ops that view, copy or select elements, and compute none."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from tensorproof import kernels as tp
from tensorproof.bench.ops.catalog.entry import (
    ALL,
    FIRST_AXIS,
    LAST_AXIS,
    NUMERIC,
    OF_MATRICES,
    OF_X,
    Dimensions,
    Entry,
    Request,
    any_rank,
)
from tensorproof.bench.ops.workloads import Operand, Shape, Workload

_Call = Callable[..., Any]
_COUNT = {"count": "how many indices: the axis's length by default, up to 4096"}
_MOST_PARTS = 2**16


def _viewed(meaning: str, spelling: str = "...xN") -> Dimensions:
    """A view costs the same at any size."""
    shapes = ((64, 768),), ((7, 33, 129),), ((64, 768),)
    return Dimensions((spelling,), f"the shape of x, viewed {meaning}", *shapes)


def _view(ours: _Call, peer: _Call) -> Callable[[Request], Workload]:
    return lambda request: request.workload([request.x], ours, peer, exact=True, is_view=True)


def _copy(ours: _Call, peer: _Call, growth: int = 1) -> Callable[[Request], Workload]:
    return lambda request: request.workload(
        [request.x], ours, peer, exact=True, size=growth * math.prod(request.shape)
    )


def _permute(request: Request) -> Workload:
    order = tuple(reversed(range(len(request.shape))))
    return _view(lambda x: tp.permute(x, order), lambda torch, x: torch.permute(x, order))(request)


def _slice(request: Request) -> Workload:
    axis = request.axis(0)
    stop = (request.shape[axis] + 1) // 2
    return _view(
        lambda x: tp.slice(x, 0, stop, axis=axis), lambda torch, x: torch.narrow(x, axis, 0, stop)
    )(request)


def _broadcast_to(request: Request) -> Workload:
    shape = (2, *request.shape)
    return _view(
        lambda x: tp.broadcast_to(x, shape), lambda torch, x: torch.broadcast_to(x, shape)
    )(request)


def _squeeze(request: Request) -> Workload:
    return request.workload(
        [Operand((1, *request.shape))],
        lambda x: tp.squeeze(x),
        lambda torch, x: torch.squeeze(x),
        exact=True,
        is_view=True,
    )


def _expand_dims(request: Request) -> Workload:
    axis = request.axis(0, rank=len(request.shape) + 1)
    return _view(lambda x: tp.expand_dims(x, axis), lambda torch, x: x.unsqueeze(axis))(request)


def _bitcast(request: Request) -> Workload:
    name = f"{'u' * (request.dtype.numpy.kind == 'i')}int{8 * request.dtype.itemsize}"
    target = tp.DType(name)
    return request.workload(
        [request.x],
        lambda x: tp.bitcast(x, target),
        lambda torch, x: x.view(getattr(torch, name)),
        exact=True,
        is_view=True,
    )


def _split(request: Request) -> Workload:
    axis = request.axis(0)
    cuts = [request.shape[axis] // 2]
    return _view(
        lambda x: tp.split(x, cuts, axis), lambda torch, x: torch.tensor_split(x, cuts, axis)
    )(request)


def _unstack(request: Request) -> Workload:
    axis = request.axis(0)
    if request.shape[axis] > _MOST_PARTS:
        raise ValueError(f"each entry of the axis becomes a tensor, so keep it to {_MOST_PARTS}")
    return _view(lambda x: tp.unstack(x, axis), lambda torch, x: torch.unbind(x, axis))(request)


def _views() -> Iterator[Entry]:
    two_axes = "...xROWSxCOLUMNS"
    flat = _view(lambda x: tp.reshape(x, (-1,)), lambda torch, x: torch.reshape(x, (-1,)))
    moved = _view(lambda x: tp.moveaxis(x, 0, -1), lambda torch, x: torch.movedim(x, 0, -1))
    swapped = _view(lambda x: tp.swapaxes(x, -1, -2), lambda torch, x: torch.transpose(x, -1, -2))
    detached = _view(lambda x: tp.stop_gradient(x), lambda torch, x: x.detach())
    yield Entry("reshape", "torch.reshape", _viewed("as one axis"), ALL, flat)
    yield Entry("permute", "torch.permute", _viewed("with its axes reversed"), ALL, _permute)
    yield Entry("moveaxis", "torch.movedim", _viewed("with its first axis last"), ALL, moved)
    yield Entry("swapaxes", "torch.transpose", _viewed("transposed", two_axes), ALL, swapped)
    yield Entry("stop_gradient", "x.detach", _viewed("whole"), ALL, detached)
    yield Entry("bitcast", "x.view", _viewed("as integers"), NUMERIC, _bitcast)
    yield Entry("broadcast_to", "torch.broadcast_to", _viewed("twice over"), ALL, _broadcast_to)
    yield Entry("squeeze", "torch.squeeze", _viewed("without a leading 1"), ALL, _squeeze)
    for op, peer, meaning, build in (
        ("slice", "torch.narrow", "up to its middle", _slice),
        ("expand_dims", "x.unsqueeze", "with a new axis", _expand_dims),
        ("split", "torch.tensor_split", "in halves", _split),
        ("unstack", "torch.unbind", "entry by entry", _unstack),
    ):
        yield Entry(op, peer, _viewed(meaning), ALL, build, FIRST_AXIS)


def _joined(request: Request) -> Workload:
    is_stack = request.op == "stack"
    axis = request.axis(0, rank=len(request.shape) + is_stack)
    ours, name = (tp.stack, "stack") if is_stack else (tp.concat, "cat")
    return request.workload(
        [request.x] * 2,
        lambda a, b: ours((a, b), axis),
        lambda torch, a, b: getattr(torch, name)((a, b), axis),
        exact=True,
        size=2 * math.prod(request.shape),
    )


def _require_movement(request: Request, axes: Shape) -> None:
    if all(request.shape[axis] == 1 for axis in axes):
        raise ValueError("nothing moves along an axis of length 1, and only PyTorch would copy")


# PyTorch always copies in these four, so where ours give a view, that is made dense.
def _flip(request: Request) -> Workload:
    axes = request.axes()
    _require_movement(request, axes)
    return _copy(lambda x: tp.contiguous(tp.flip(x, axes)), lambda torch, x: x.flip(axes))(request)


def _roll(request: Request) -> Workload:
    axis = request.axis()
    _require_movement(request, (axis,))
    return _copy(
        lambda x: tp.contiguous(tp.roll(x, 1, axis)), lambda torch, x: torch.roll(x, 1, axis)
    )(request)


def _repeat(request: Request) -> Workload:
    axis = request.axis(0)
    return _copy(
        lambda x: tp.contiguous(tp.repeat(x, 2, axis)),
        lambda torch, x: torch.repeat_interleave(x, 2, axis),
        growth=2,
    )(request)


def _tile(request: Request) -> Workload:
    axis = request.axis()
    counts = tuple(1 + (each == axis) for each in range(len(request.shape)))
    return _copy(
        lambda x: tp.contiguous(tp.tile(x, counts)), lambda torch, x: torch.tile(x, counts), 2
    )(request)


def _contiguous(request: Request) -> Workload:
    # The transpose of one row or one column is dense already, so neither side copies it.
    kind = _view if 1 in request.shape[-2:] else _copy
    return kind(lambda x: tp.contiguous(x.mT), lambda torch, x: x.mT.contiguous())(request)


def _pad(request: Request) -> Workload:
    rank, axes = len(request.shape), request.axes()
    widths = tuple((1, 1) if axis in axes else (0, 0) for axis in range(rank))
    backwards = tuple(width for pair in reversed(widths[axes[0] :]) for width in pair)
    return request.workload(
        [request.x],
        lambda x: tp.pad(x, widths),
        lambda torch, x: torch.nn.functional.pad(x, backwards),
        exact=True,
        size=math.prod(size + sum(pair) for size, pair in zip(request.shape, widths, strict=True)),
    )


def _slice_update(request: Request) -> Workload:
    axis = request.axis(0)
    at = request.shape[axis] // 2
    return request.workload(
        [request.x, Operand(request.resized(axis, 1))],
        lambda x, values: tp.slice_update(x, values, at, axis),
        lambda torch, x, values: torch.slice_scatter(x, values, axis, at, at + 1),
        exact=True,
    )


def _copies() -> Iterator[Entry]:
    def of_x(meaning: str) -> Dimensions:
        return any_rank(f"the shape of x, {meaning}")

    copied = _copy(lambda x: tp.asarray(x, copy=True), lambda torch, x: torch.asarray(x, copy=True))
    lower = _copy(lambda x: tp.tril(x), lambda torch, x: torch.tril(x))
    upper = _copy(lambda x: tp.triu(x), lambda torch, x: torch.triu(x))
    transposed = any_rank("the shape of x, whose transpose is made dense", "...xROWSxCOLUMNS")
    both = any_rank("the shape of each of two operands")
    yield Entry("asarray", "torch.asarray(copy=True)", of_x("which is copied"), ALL, copied)
    yield Entry("contiguous", "x.contiguous", transposed, ALL, _contiguous)
    yield Entry("tril", "torch.tril", OF_MATRICES, ALL, lower)
    yield Entry("triu", "torch.triu", OF_MATRICES, ALL, upper)
    for op, peer, dimensions, build, axis in (
        ("concat", "cat", both, _joined, FIRST_AXIS),
        ("stack", "stack", both, _joined, FIRST_AXIS),
        ("flip", "flip", of_x("whose reversal is made dense"), _flip, LAST_AXIS),
        ("roll", "roll", of_x("rolled by one"), _roll, LAST_AXIS),
        ("repeat", "repeat_interleave", of_x("with each entry twice"), _repeat, FIRST_AXIS),
        ("tile", "tile", of_x("laid twice along the axis"), _tile, LAST_AXIS),
        ("pad", "nn.functional.pad", of_x("with a zero at each end"), _pad, LAST_AXIS),
        ("slice_update", "slice_scatter", of_x("with one new entry"), _slice_update, FIRST_AXIS),
    ):
        yield Entry(op, f"torch.{peer}", dimensions, ALL, build, axis)


def _index_count(request: Request, length: int) -> tuple[Request, int]:
    count = request.count("count", min(length, 4096))
    return request.showing(count=count), count


def _index_select(request: Request) -> Workload:
    axis = request.axis(0)
    length = request.shape[axis]
    request, count = _index_count(request, length)
    return request.workload(
        [Operand(request.shape, share_read=count / length), Operand((count,), "int64", length)],
        lambda x, index: tp.index_select(x, index, axis),
        lambda torch, x, index: torch.index_select(x, axis, index),
        exact=True,
        size=math.prod(request.resized(axis, count)),
    )


def _take(request: Request) -> Workload:
    length = math.prod(request.shape)
    request, count = _index_count(request, length)
    return request.workload(
        [Operand(request.shape, share_read=count / length), Operand((count,), "int64", length)],
        lambda x, index: tp.take(x, index),
        lambda torch, x, index: torch.take(x, index),
        exact=True,
        size=count,
    )


def _take_along_axis(request: Request) -> Workload:
    axis = request.axis()
    length = request.shape[axis]
    request, count = _index_count(request, length)
    indices = Operand(request.resized(axis, count), "int64", length)
    return request.workload(
        [Operand(request.shape, share_read=count / length), indices],
        lambda x, index: tp.take_along_axis(x, index, axis),
        lambda torch, x, index: torch.gather(x, axis, index),
        exact=True,
    )


def _index_add(request: Request) -> Workload:
    axis = request.axis(0)
    length = request.shape[axis]
    request, count = _index_count(request, length)
    return request.workload(
        [request.x, Operand((count,), "int64", length), Operand(request.resized(axis, count))],
        lambda x, index, values: tp.index_add(x, index, values, axis),
        lambda torch, x, index, values: torch.index_add(x, axis, index, values),
    )


def _one_hot(request: Request) -> Workload:
    (*rows, classes), dtype = request.shape, request.dtype
    name = dtype.name
    return request.workload(
        [Operand(tuple(rows), "int64", classes)],
        lambda index: tp.one_hot(index, classes, dtype),
        lambda torch, index: torch.nn.functional.one_hot(index, classes).to(getattr(torch, name)),
        exact=True,
        size=math.prod(request.shape),
    )


def _indexing() -> Iterator[Entry]:
    first, last = FIRST_AXIS | _COUNT, LAST_AXIS | _COUNT
    yield Entry("index_select", "torch.index_select", OF_X, ALL, _index_select, first)
    yield Entry("take", "torch.take", any_rank("the shape of x, read as flat"), ALL, _take, _COUNT)
    yield Entry("take_along_axis", "torch.gather", OF_X, ALL, _take_along_axis, last)
    yield Entry("index_add", "torch.index_add", OF_X, NUMERIC, _index_add, first)
    yield Entry(
        "one_hot",
        "torch.nn.functional.one_hot, which gives int64 and is then cast",
        any_rank("the shape of the result", "...xROWSxCLASSES"),
        (tp.int64, *(dtype for dtype in ALL if dtype is not tp.int64)),
        _one_hot,
    )


def entries() -> Iterator[Entry]:
    yield from (*_views(), *_copies(), *_indexing())
