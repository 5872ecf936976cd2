"""Ops along axes: reductions, scans, the softmaxes and sorting."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.ops.catalog.entry import ALL, FLOATS, LAST_AXIS, OF_X, Entry, Request
from tensorproof.bench.ops.workloads import Array, Operand, Workload

_TRUTHS = (tp.bool, *ALL[:-1])
_REDUCTIONS = {
    ALL: "sum prod max min argmax argmin",
    FLOATS: "mean logsumexp var std",
    _TRUTHS: "any all",
}
# torch.max and torch.min would also find the indices, which is several times slower.
_IN_TORCH = {"max": "amax", "min": "amin"}
_ONE_AXIS_IN_TORCH = ("prod", "argmax", "argmin")


def _factors(terms: int, draws: Array) -> Array:
    """1 and -1, and a few 2 and -0.5: PyTorch rounds a 16-bit product after every factor."""
    is_unit = np.random.default_rng(0).random(draws.shape) > 4 / terms
    result: Array = np.copysign(np.exp2(np.where(is_unit, 0, np.sign(draws))), draws)
    return result


def _values(request: Request, terms: int) -> Callable[[Array], Array] | None:
    """Those that neither decide the result at once nor send it out of range."""
    if request.op == "prod" and request.dtype.is_float:
        return partial(_factors, terms)
    if request.op == "prod":  # Even factors would soon wrap the product to 0.
        return lambda x: x // 2 * 2 + 1
    if request.op == "any":
        return lambda x: x == x.max()
    return (lambda x: x != x.max()) if request.op == "all" else None


def _reduction(request: Request) -> Workload:
    op, axes = request.op, request.axes()
    axis = axes[0] if len(axes) == 1 else axes
    ours, peer = getattr(tp, op), attrgetter(_IN_TORCH.get(op, op))
    arguments: tuple[object, ...] = (axis,)
    if op in _ONE_AXIS_IN_TORCH and len(axes) > 1:
        if len(axes) < len(request.shape):
            raise ValueError(f"torch.{op} takes one axis, or all of them")
        arguments = ()
    options = {"correction": 0} if op in ("var", "std") else {}
    terms = math.prod(request.shape[axis] for axis in axes)
    return request.workload(
        [Operand(request.shape, values=_values(request, terms))],
        lambda x: ours(x, axis),
        lambda torch, x: peer(torch)(x, *arguments, **options),
        exact=op in _IN_TORCH,
        size=math.prod(request.shape) // terms,
    )


def _along_an_axis(request: Request) -> Workload:
    axis, ours, peer = request.axis(), getattr(tp, request.op), attrgetter(request.op)
    return request.workload(
        [request.x], lambda x: ours(x, axis), lambda torch, x: peer(torch)(x, axis)
    )


def _sort(request: Request) -> Workload:
    axis = request.axis()
    return request.workload(
        [request.x],
        lambda x: tp.sort(x, axis),
        lambda torch, x: torch.sort(x, axis).values,
        exact=True,
    )


def _argsort(request: Request) -> Workload:
    axis = request.axis()
    return request.workload(
        [request.x],
        lambda x: tp.argsort(x, axis),
        lambda torch, x: torch.argsort(x, dim=axis, stable=True),
    )


def _topk(request: Request) -> Workload:
    axis = request.axis()
    k = request.count("k", min(50, request.shape[axis]), request.shape[axis])
    return request.showing(k=k).workload(
        [request.x],
        lambda x: tp.topk(x, k, axis),
        lambda torch, x: torch.topk(x, k, axis),
        exact=True,
        has_ties=True,
    )


def entries() -> Iterator[Entry]:
    for dtypes, names in _REDUCTIONS.items():
        for op in names.split():
            several = "" if op in _ONE_AXIS_IN_TORCH else ", several as in 0,2"
            axes = {"axis": f"the last by default{several}, or all"}
            yield Entry(op, f"torch.{_IN_TORCH.get(op, op)}", OF_X, dtypes, _reduction, axes)
    for op, dtypes in (("cumsum", ALL), ("softmax", FLOATS), ("log_softmax", FLOATS)):
        yield Entry(op, f"torch.{op}", OF_X, dtypes, _along_an_axis, LAST_AXIS)
    yield Entry("sort", "torch.sort, which always finds indices too", OF_X, ALL, _sort, LAST_AXIS)
    yield Entry("argsort", "torch.argsort(stable=True)", OF_X, ALL, _argsort, LAST_AXIS)
    yield Entry("topk", "torch.topk", OF_X, ALL, _topk, LAST_AXIS | {"k": "up to 50 by default"})
