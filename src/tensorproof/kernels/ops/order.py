"""Sorting. It is stable in both directions, NaN is greatest, and -0 ties with 0."""

from typing import NamedTuple

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    gradient_of,
)
from tensorproof.kernels.declare import composite, primitive
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import indexing, layout
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _sort_rule(x: Spec, axis: int, descending: bool) -> Result:
    descending = rules.as_flag(descending, "descending")
    return result(x.like(), axis=rules.as_axis(axis, x), descending=descending)


def _argsort_rule(x: Spec, axis: int, descending: bool) -> Result:
    return result(x.like(dtype=dtypes.int64), **_sort_rule(x, axis, descending).attributes)


@primitive(_argsort_rule)
def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The int64 positions that put `x` in order along `axis`."""
    raise NotImplementedError


@composite(_sort_rule)
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """`x` in order along `axis`."""
    return indexing.take_along_axis(x, argsort(x, axis, descending), axis)


@gradient_of("sort")
def _sort_gradient(forward: Forward, x: Tensor, _: int, descending: bool) -> Pullbacks:
    axis = forward.call.attributes["axis"]
    return {"x": lambda g: indexing.put_along_axis(g, argsort(x, axis, descending), axis, x._spec)}


def _topk_rule(x: Spec, k: int, axis: int) -> Result:
    axis = rules.as_axis(axis, x)
    k = rules.as_integer(k, "k")
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"`k` must be from 0 to {x.shape[axis]} for axis {axis} of {x}, got {k}")
    shape = rules.replace_axis(x.shape, axis, k)
    return result(x.like(shape), x.like(shape, dtypes.int64), axis=axis, k=k)


@composite(_topk_rule)
def _topk(x: Tensor, k: int, axis: int) -> tuple[Tensor, Tensor]:
    order = argsort(x, axis, descending=True)
    positions = layout.contiguous(layout.slice(order, stop=k, axis=axis))
    return indexing.take_along_axis(x, positions, axis), positions


@gradient_of("topk")
def _topk_gradient(forward: Forward, x: Tensor, k: int, _: int) -> Pullbacks:
    axis, spec, positions = forward.call.attributes["axis"], x._spec, forward.output[1]
    return {"x": lambda g: indexing.put_along_axis(g, positions, axis, spec)}


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def topk(x: Tensor, k: int, axis: int = -1) -> TopK:
    """The `k` greatest elements along `axis`, in descending order, and their int64 positions."""
    return TopK(*_topk(x, k, axis))
