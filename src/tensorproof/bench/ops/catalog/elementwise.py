"""Ops that compute each element apart."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.ops.catalog.entry import (
    ALL,
    FLOATS,
    INTEGERS,
    NUMERIC,
    OF_X,
    Entry,
    Request,
    any_rank,
    dtype_named,
    positive,
)
from tensorproof.bench.ops.workloads import Array, Operand, Workload, label
from tensorproof.kernels.dtypes import DType

_BITS = (*INTEGERS, tp.bool)
_OF_BOTH = any_rank("the shape of both operands, or as in 64x768+768, of each")

_UNARY = {
    NUMERIC: "negative abs sign square round relu",
    FLOATS: "reciprocal exp expm1 log log2 log1p sqrt rsqrt sin cos tanh erf sigmoid softplus silu",
    ALL: "isnan isinf isfinite",
    (tp.bool,): "logical_not",
    _BITS: "bitwise_invert",
}
_BINARY = {
    NUMERIC: "add subtract multiply floor_divide remainder pow",
    FLOATS: "divide logaddexp",
    ALL: "maximum minimum equal not_equal less less_equal greater greater_equal",
    (tp.bool,): "logical_and logical_or logical_xor",
    _BITS: "bitwise_and bitwise_or bitwise_xor",
    INTEGERS: "bitwise_left_shift bitwise_right_shift",
}
# Where PyTorch's name is not ours. Its `equal` gives one bool for two whole tensors.
_IN_TORCH = {
    "bitwise_invert": "bitwise_not",
    "equal": "eq",
    "silu": "nn.functional.silu",
    "softplus": "nn.functional.softplus",
}
_OF_POSITIVES = ("reciprocal", "log", "log2", "log1p", "sqrt", "rsqrt")


def _with_specials(values: Array) -> Array:
    return np.select([values > 2, values > 1.5], [np.float32("nan"), np.float32("inf")], values)


def _unary(request: Request) -> Workload:
    ours, peer = getattr(tp, request.op), attrgetter(_IN_TORCH.get(request.op, request.op))
    values: Callable[[Array], Array] | None = positive if request.op in _OF_POSITIVES else None
    if request.op in ("isnan", "isinf", "isfinite") and request.dtype.is_float:
        values = _with_specials
    x = Operand(request.shape, values=values)
    return request.workload([x], lambda x: ours(x), lambda torch, x: peer(torch)(x))


def _binary(request: Request) -> Workload:
    op, second = request.op, request.second or request.shape
    try:
        size = math.prod(np.broadcast_shapes(request.shape, second))
    except ValueError:
        raise ValueError(f"{label(*request.shape)} and {label(*second)} do not broadcast") from None
    left, right = request.x, Operand(second)
    if op in ("divide", "floor_divide", "remainder"):
        right = Operand(second, values=positive)
    elif op == "pow" and request.dtype.is_float:
        left = Operand(request.shape, values=positive)
    elif op == "pow" or op.endswith("shift"):
        right = Operand(second, below=8)
    ours, peer = getattr(tp, op), attrgetter(_IN_TORCH.get(op, op))
    return request.workload(
        [left, right], lambda a, b: ours(a, b), lambda torch, a, b: peer(torch)(a, b), size=size
    )


def _gelu(request: Request) -> Workload:
    approximate = request.flag("approximate", False)
    form = "tanh" if approximate else "none"
    return request.workload(
        [request.x],
        lambda x: tp.gelu(x, approximate),
        lambda torch, x: torch.nn.functional.gelu(x, approximate=form),
    )


def _clip(request: Request) -> Workload:
    low, high = (-1, 1) if request.dtype.is_float else (5, 40)
    return request.workload(
        [request.x], lambda x: tp.clip(x, low, high), lambda torch, x: torch.clamp(x, low, high)
    )


def _where(request: Request) -> Workload:
    return request.workload(
        [Operand(request.shape, "bool"), request.x, request.x],
        lambda condition, a, b: tp.where(condition, a, b),
        lambda torch, condition, a, b: torch.where(condition, a, b),
        exact=True,
    )


def _one_cast(request: Request, source: DType, target: DType, name: str) -> Workload:
    # PyTorch leaves the cast of a negative float to an unsigned dtype undefined.
    x = Operand(request.shape, source.name, values=np.abs if target.numpy.kind == "u" else None)
    spelt = attrgetter(target.name)
    return Workload(
        "cast",
        f"{label(*request.shape)} {name}",
        (x,),
        lambda x: tp.cast(x, target),
        lambda torch, x: x.to(spelt(torch)),
    )


def _cast(request: Request) -> list[Workload]:
    own, cast = request.dtype, partial(_one_cast, request)
    if "to" not in request.settings and own is not tp.float32:
        return [cast(tp.float32, own, "from float32"), cast(own, tp.float32, "to float32")]
    target = dtype_named(request.settings.get("to", "bfloat16"))
    if target is own:
        raise ValueError(f"a cast of {own.name} to itself does nothing")
    return [cast(own, target, f"to {target.name}")]


def entries() -> Iterator[Entry]:
    for dtypes, names in _UNARY.items():
        for op in names.split():
            yield Entry(op, f"torch.{_IN_TORCH.get(op, op)}", OF_X, dtypes, _unary)
    for dtypes, names in _BINARY.items():
        for op in names.split():
            peer = f"torch.{_IN_TORCH.get(op, op)}"
            yield Entry(op, peer, _OF_BOTH, dtypes, _binary, broadcasts=True)
    for op in ("floor", "ceil"):
        why = "ours returns integers as they are, where PyTorch copies them"
        yield Entry(op, f"torch.{op}", OF_X, FLOATS, _unary, why_no_other_dtype=why)
    tanh_form = {"approximate": "true for the tanh form"}
    yield Entry("gelu", "torch.nn.functional.gelu", OF_X, FLOATS, _gelu, tanh_form)
    yield Entry("clip", "torch.clamp", OF_X, NUMERIC, _clip)
    yield Entry("where", "torch.where", any_rank("the shape of all three operands"), ALL, _where)
    target = {"to": "a dtype; by default from and to float32, or from float32 to bfloat16"}
    yield Entry("cast", "x.to", OF_X, ALL, _cast, target)
