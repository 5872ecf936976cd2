"""Random calls of the ops that compute."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.cases import Case, case
from tensorproof.conformance.contracts.common.data import uniform
from tensorproof.conformance.contracts.common.draft import MOST_AXES, Draft
from tensorproof.conformance.contracts.common.dtypes import FLOATS, Shape

_SOME_AXES = range(1, MOST_AXES + 1)
_NEED_AN_ELEMENT = ("max", "min", "argmax", "argmin")
_EPSILONS = {"usual": 1e-5, "large": 0.25, "tiny": 1e-12}
_SCALES = {"usual": None, "one": 1.0, "small": 0.01, "negative": -0.3}


@cache
def arity(op: str) -> int:
    """The number of operands of an op that works element by element."""
    contract = CONTRACTS[op]
    return len(next(iter(contract.cases(next(contract.cells())))).inputs.args)


def _pointwise(draft: Draft) -> Case:
    op, (shape, _) = draft.cell.op, draft.shape()
    if op == "cast":
        return case("", draft.tensor("x", shape), draft.cell.to_dtype)
    if arity(op) == 1:
        tanh_form = op == "gelu" and draft.choose.flag("tanh", 0.5)
        return case("", draft.tensor("x", shape), **({"approximate": True} if tanh_form else {}))
    names = ("x", "y", "z")[: 3 if op == "clip" else 2]
    scalar = draft.choose.pick("scalar", ("none", *names[op == "clip" :]), 0.25)
    operands = [
        draft.scalar(name) if name == scalar else draft.tensor(name, draft.narrowed(name, shape))
        for name in names
    ]
    if op == "where":
        operands.insert(0, draft.tensor("if", draft.narrowed("if", shape), dtype="bool"))
    return case("", *operands)


def _axes(draft: Draft, rank: int) -> int | tuple[int, ...] | None:
    form = draft.choose.pick("over", ("one", "all", "some"), 0.7) if rank else "all"
    if form != "some":
        return draft.axis(rank) if form == "one" else None
    chosen = draft.choose.number("axes", 0, 2**rank - 1)
    return tuple(-1 - axis for axis in range(rank) if chosen >> axis & 1)


def _reduction(draft: Draft) -> Case:
    op, dtype = draft.cell.op, draft.cell.dtype
    shape, _ = draft.shape(least=op in _NEED_AN_ELEMENT)
    axis = _axes(draft, len(shape))
    axes = range(len(shape)) if axis is None else (axis,) if isinstance(axis, int) else axis
    terms = prod(shape[a] for a in axes)
    kinds = {
        **dict.fromkeys(("sum", "mean", "var"), values.summable(dtype)),
        "prod": values.factors(dtype, terms),
        "logsumexp": values.LOGITS,
    }
    options: dict[str, Any] = {"keepdims": True} if draft.choose.flag("keepdims", 0.3) else {}
    if op == "var" and (correction := draft.choose.number("correction", 0, 2, 0.4)):
        options["correction"] = correction
    call = case("", draft.tensor("x", shape, kinds.get(op)), axis=axis, **options)
    return draft.bounded(call, terms if op in ("sum", "mean") else None)


def _along_an_axis(draft: Draft) -> Case:
    op, (shape, _) = draft.cell.op, draft.shape(ranks=_SOME_AXES)
    axis = draft.axis(len(shape))
    if op == "cumsum":
        x = draft.tensor("x", shape, values.summable(draft.cell.dtype))
        return draft.bounded(case("", x, axis=axis), shape[axis])
    if op in ("softmax", "log_softmax"):
        return draft.bounded(case("", draft.tensor("x", shape, values.LOGITS), axis=axis))
    x = draft.tensor("x", shape)
    if op == "topk":
        most = shape[axis] if draft.choose.flag("many", 0.4) else min(shape[axis], 70)
        return case("", x, draft.choose.number("k", 0, most), axis=axis)
    return case("", x, axis=axis, descending=draft.choose.flag("descending", 0.5))


def _matmul(draft: Draft) -> Case:
    cell = draft.cell
    batch, (m, k, n) = draft.shape("m", "k", "n", ranks=range(4), scale=24, chance=0.35)
    draft.choose.afford(prod(batch) * m * n)
    vectors = draft.choose.pick("vector", ("none", "a", "b", "both"), 0.15)
    a = (k,) if vectors in ("a", "both") else (*draft.narrowed("a", batch), m, k)
    b = (k,) if vectors in ("b", "both") else (*draft.narrowed("b", batch), k, n)
    # With NaN or inf among the values, the reference holds every product at once.
    finite = cell.dtype in FLOATS and (vectors != "none" or prod(batch) * m * k * n > 10**6)
    kinds = values.FINITE if finite else values.summable(cell.dtype)
    operands = draft.tensor("a", a, kinds), draft.tensor("b", b, kinds, cell.with_dtype)
    options = {"out_dtype": cell.to_dtype} if cell.to_dtype else {}
    return draft.bounded(case("", *operands, **options), k)


def _norm(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=_SOME_AXES)
    x, other = draft.tensor("x", shape, values.SUMMABLE), draft.cell.with_dtype
    roles = ("weight", "bias") if draft.cell.op == "layer_norm" else ("weight",)
    parameters = {
        role: draft.tensor(role, shape[-1:], values.FINITE, other)
        for role in roles
        if (other and role == "weight") or draft.choose.flag(f"with-{role}", 0.7)
    }
    eps = _EPSILONS[draft.choose.pick("eps", list(_EPSILONS), 0.4)]
    return draft.bounded(case("", x, **parameters, eps=eps))


def _rope(draft: Draft) -> Case:
    rows, (half,) = draft.shape("half", ranks=range(MOST_AXES), scale=0.5)
    passing = draft.choose.number("passing", 0, 19, 0.3)
    table, turns = (*draft.narrowed("table", rows), half), {**values.WHOLE, "turns": uniform(-1, 1)}
    x = draft.tensor("x", (*rows, 2 * half + passing), values.SUMMABLE)
    cos, sin = (draft.tensor(name, table, turns, draft.cell.with_dtype) for name in ("cos", "sin"))
    return case("", x, cos, sin, interleaved=draft.choose.flag("interleaved", 0.5))


def _cross_entropy(draft: Draft) -> Case:
    rows, (classes,) = draft.shape("classes", ranks=range(4), least=1)
    # A sum of losses must stay in range, which those of extreme logits would not.
    kinds = {name: fill for name, fill in values.LOGITS.items() if name != "extremes"}
    logits = draft.tensor("x", (*rows, classes), kinds)
    targets = draft.tensor("targets", rows, values.positions(classes), draft.cell.index_dtype)
    options: dict[str, Any] = {"reduction": draft.choose.pick("reduction", ("none", "mean", "sum"))}
    if draft.choose.flag("ignores", 0.4):
        options["ignore_index"] = draft.choose.number("ignored", 0, min(classes - 1, 3))
    return case("", logits, targets, **options)


def _attention(draft: Draft) -> Case:
    cell, choose = draft.cell, draft.choose
    batch, kv_heads, group = (choose.number(key, 1, 4, 0.5) for key in ("batch", "kv", "group"))
    width = choose.number("width", 1, 160 if choose.flag("wide", 0.4) else 24)
    value_width = choose.number("value-width", 1, 160) if choose.flag("unlike", 0.5) else width
    queries, keys = choose.sizes("queries", "keys", scale=1 / (batch * kv_heads * group))
    heads = (batch, kv_heads * group)
    q = draft.tensor("q", (*heads, queries, width), values.MODEST)
    k = draft.tensor("k", (batch, kv_heads, keys, width), values.MODEST)
    v = draft.tensor("v", (batch, kv_heads, keys, value_width), values.FINITE)
    choose.afford(prod(heads) * max(keys, queries) * max(width, value_width))
    options: dict[str, Any] = {"causal": choose.flag("causal", 0.5)}
    if scale := _SCALES[choose.pick("scale", list(_SCALES), 0.4)]:
        options["scale"] = scale
    if cell.with_dtype:
        shape: Shape = draft.narrowed("mask", (*heads, queries, keys))
        kinds = values.MASKS if cell.with_dtype in FLOATS else None
        options["mask"] = draft.tensor("mask", shape, kinds, cell.with_dtype)
    if cell.index_dtype or (cell.with_dtype and choose.flag("with-lengths", 0.3)):
        dtype = cell.index_dtype or "int32"
        lengths = values.positions(keys + 1)
        options["key_length"] = draft.tensor("lengths", (batch,), lengths, dtype)
    return case("", q, k, v, **options)


_REDUCTIONS = "sum prod mean var max min argmax argmin any all logsumexp"
_ALONG_AN_AXIS = "cumsum softmax log_softmax sort argsort topk"

GENERATORS: dict[str, Callable[[Draft], Case]] = {
    **{op: _pointwise for op, contract in CONTRACTS.items() if contract.pointwise},
    **dict.fromkeys(_REDUCTIONS.split(), _reduction),
    **dict.fromkeys(_ALONG_AN_AXIS.split(), _along_an_axis),
    "matmul": _matmul,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "rope": _rope,
    "cross_entropy": _cross_entropy,
    "attention": _attention,
}
