"""The gradients of softmax, the loss, the norms, rope and attention.

These cases are small. Sizes, layouts and special values are for the backward ops' own cells.
"""

from math import inf
from typing import Any

import numpy as np

from tensorproof.conformance.contracts import (
    attention,
    backward_attention,
    backward_norms,
    norms,
    softmax,
)
from tensorproof.conformance.contracts.attention import _listed, _Sizes
from tensorproof.conformance.contracts.common.bounds import Bounded, Growth, K, unit
from tensorproof.conformance.contracts.common.cases import (
    Cancellation,
    Cases,
    Cell,
    Gradient,
    Input,
    case,
    given,
)
from tensorproof.conformance.contracts.common.data import normal, planted
from tensorproof.conformance.contracts.common.dtypes import Array, name_of, wide
from tensorproof.conformance.contracts.gradients.pointwise import as_in_backward

_BACKWARD: dict[str, Any] = {
    contract.op.removesuffix("_backward"): contract.reference
    for contract in (*backward_norms.CONTRACTS, *backward_attention.CONTRACTS)
}


def _softmaxes(cell: Cell) -> Cases:
    yield case("rows", Input(cell.dtype, (2, 7), normal(2)))
    yield case("columns", Input(cell.dtype, (3, 3), normal(2), "transposed"), axis=0)
    if cell.op == "softmax":
        masked = planted(planted(normal(2), 1, -inf), (0, 2), -inf)
        yield case("masked", Input(cell.dtype, (2, 4), masked))


def _through_weights(weights: Bounded, pulls: Array, axis: int, c: Growth, terms: int = 0) -> Any:
    """The error of `y * (p - sum(y * p))`, where each p is of the size `pulls` and has `terms`."""
    y, of_y = weights.value, weights.error(c)
    size = pulls + np.sum(y * pulls, axis, keepdims=True)
    roundings = (c(y.shape[axis]) + c(terms) + 3) * unit(weights.dtype)
    return (of_y + roundings * y) * size + y * np.sum(of_y * pulls, axis, keepdims=True)


def _of_softmax(g: Array, x: Array, axis: int = -1) -> Any:
    weights = softmax._softmax(x, axis)
    return [(x, lambda c: _through_weights(weights, np.abs(wide(g)), axis, c))]


def _of_log_softmax(g: Array, x: Array, axis: int = -1) -> Any:
    """`g - y * sum(g)`, where y may be taken as the exponential of the result."""
    logs, pulls, u = softmax._log_softmax(x, axis), np.abs(wide(g)), unit(name_of(x))
    shared = np.exp(logs.value) * pulls.sum(axis, keepdims=True)
    roundings = K["exp"] + 2
    return [(x, lambda c: shared * (logs.error(c) + (c(x.shape[axis]) + roundings) * u))]


def _losses(cell: Cell) -> Cases:
    logits, targets = Input(cell.dtype, (3, 4), normal(2)), given(str(cell.index_dtype), [3, 1, 0])
    for how in ("mean", "sum", "none") if cell.index_dtype == "int64" else ("mean",):
        yield case(f"one-ignored-{how}", logits, targets, ignore_index=1, reduction=how)


def _norms(cell: Cell) -> Cases:
    yield norms._norm(cell, "2x5", (2, 5), normal(2, 0.5), eps=0.25)
    if cell.is_plain:
        x, parameter = Input(cell.dtype, (7,), normal(2, 0.5)), Input(cell.dtype, (7,))
        yield case("no-parameters", x)
        yield norms._norm(cell, "many-rows", (5, 103, 3)).holding(0)
        if cell.op == "layer_norm":
            yield case("bias-only", x, bias=parameter)


def _of_norm(op: str) -> Cancellation:
    def cancellation(
        g: Array, x: Array, weight: Array | None = None, bias: Array | None = None, **eps: float
    ) -> Any:
        expected = _BACKWARD[op](g, x, weight, **eps)
        return zip((x, weight, bias), (each.error for each in expected), strict=False)

    return cancellation


def _rotations(cell: Cell) -> Cases:
    """With the tables held, as in a model, and then with their gradients too."""
    halves, interleaved = norms._rotations(cell, "partial", (2, 2, 5), (2, 2))
    yield halves.holding(1, 2)
    yield interleaved
    if cell.is_plain:
        halves, interleaved = norms._rotations(cell, "whole", (3, 4), (2,))
        yield halves
        yield interleaved.holding(1, 2)


def _attentions(cell: Cell) -> Cases:
    grouped = _Sizes(2, 3, 2, 2, batch=1, kv_heads=1)
    if cell.index_dtype:
        two_rows = _Sizes(2, 3, 1, 1, heads=1, kv_heads=1)
        yield attention._call(cell, "dead-keys", two_rows, lengths=_listed(3, 2), causal=True)
    elif cell.with_dtype:
        hide, show = (0, 1) if cell.with_dtype == "bool" else (-inf, 0.5)
        fill = planted(planted(normal(1, 2), (0, 0), show), (0, 1), hide)
        yield attention._call(cell, "shared-mask", grouped, mask_shape=(2, 3), mask_fill=fill)
    else:
        yield attention._call(cell, "grouped-causal", _Sizes(2, 3, 2, 1, 1, 4), causal=True)
        yield attention._call(cell, "scaled", grouped, scale=-0.3)


def _of_attention(g: Array, q: Array, k: Array, v: Array, **options: Any) -> Any:
    expected = _BACKWARD["attention"](g, q, k, v, **options)

    def of_mask(c: Growth) -> Any:
        # With the identity for values, attention gives its weights.
        identity = np.broadcast_to(np.eye(k.shape[2]), (*k.shape[:3], k.shape[2]))
        values = np.abs(wide(v)).repeat(q.shape[1] // v.shape[1], 1)
        pulls = np.abs(wide(g)) @ values.swapaxes(2, 3)
        weights = attention._attention(q, k, identity, **options)
        return _through_weights(weights, pulls, -1, c, v.shape[3])

    errors = (*(each.error for each in expected), of_mask)
    return zip((q, k, v, options.get("mask")), errors, strict=True)


GRADIENTS = {
    "softmax": Gradient(_softmaxes, cancellation=_of_softmax),
    "log_softmax": Gradient(_softmaxes, 2, cancellation=_of_log_softmax),
    "cross_entropy": Gradient(_losses, cancellation=as_in_backward("cross_entropy")),
    **{op: Gradient(_norms, cancellation=_of_norm(op)) for op in ("rms_norm", "layer_norm")},
    "rope": Gradient(_rotations, K["rope"], is_linear=True),
    "attention": Gradient(_attentions, cancellation=_of_attention),
}
