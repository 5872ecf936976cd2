"""attention and its backward op: references, gradient and fuzzing."""

from functools import cache
from math import inf, prod, sqrt
from typing import Any

import numpy as np

from tensorproof.conformance.contracts.attention_cases import (
    BACKWARD,
    FORWARD,
    RISING,
    RISING_SIZES,
    VARIANTS,
    Sizes,
    call,
    listed,
)
from tensorproof.conformance.contracts.attention_formula import plain_attention
from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.backward import (
    backward_of,
    fuzz_backward,
)
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    Growth,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    ALIKE,
    MANY,
    Case,
    Cases,
    Cell,
    case,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    ExtraErrors,
    Gradient,
)
from tensorproof.conformance.contracts.common.data import (
    noise,
    normal,
    planted,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    Array,
    Shape,
    Values,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.statistics import (
    Exponentials,
    row_sums,
)
from tensorproof.conformance.contracts.softmax import through_weights

_SCALES = {"usual": None, "one": 1.0, "small": 0.01, "negative": -0.3}
_K = 16


def _attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    mask: Array | None = None,
    scale: float | None = None,
    key_length: Array | None = None,
) -> Bounded:
    dtype, (batch, heads, queries, width), keys = name_of(q), q.shape, k.shape[2]
    lengths = np.full(batch, keys) if key_length is None else key_length.astype(np.int64)
    live = lengths.reshape(batch, 1, 1, 1)
    alive = np.arange(keys)[:, None] < live
    k, v = (np.where(alive, wide(x), 0.0).repeat(heads // x.shape[1], 1) for x in (k, v))
    q, k = wide(q) * (1 / sqrt(width) if scale is None else scale), k.swapaxes(2, 3)
    scores, score_size = q @ k, np.abs(q) @ np.abs(k)
    last_seen = live - 1 - (np.arange(queries)[::-1, None] if causal else 0)
    visible = np.arange(keys) <= last_seen
    bias_size: Values = 0.0
    if mask is not None and mask.dtype == np.bool_:
        visible = visible & mask
    elif mask is not None:
        scores, bias_size = scores + wide(mask), np.nan_to_num(np.abs(wide(mask)), posinf=0)
    terms = Exponentials(np.where(visible, scores, -inf), dtype)
    value = terms.weights @ v

    def error(c: Growth) -> Values:
        # A score's absolute error is its weight's relative error. Scaling, adding the mask and a
        # change of base each round the score once more.
        u = unit(dtype)
        score_error = u * ((c(width) + 4) * score_size + 4 * bias_size)
        weight_error = terms.weights * (score_error + terms.term_error)
        summing = terms.weights * (c(keys) + _K) * u + c.underflow(dtype)
        total_error = row_sums(weight_error) + c(keys) * u
        bound = (weight_error + summing) @ np.abs(v) + total_error * np.abs(value)
        # A tiny value's product with its weight underflows as well.
        bound = bound + c.underflow(dtype) * ((v != 0) & (np.abs(v) < 2.0**-60)).sum(
            2, keepdims=True
        )
        is_lost = row_sums(weight_error) > 1
        if not is_lost.any():
            return np.asarray(bound)
        # However wrong the weights, the result is a mean of the values.
        highest, lowest = v.max(2, keepdims=True), v.min(2, keepdims=True)
        rounding = 2 * (c(keys) + _K) * u * np.maximum(highest, -lowest)
        farthest = np.maximum(highest - value, value - lowest) + rounding
        return np.asarray(np.where(is_lost, np.fmin(bound, farthest), bound))

    return Bounded(value, dtype, error)


def _attention_backward(
    gradient: Array,
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    mask: Array | None = None,
    scale: float | None = None,
    key_length: Array | None = None,
) -> tuple[Bounded, ...]:
    """With weights P and pulls G = gradient @ v.T, the scores' gradient is P (G - sum(P G))."""
    dtype, (batch, heads, queries, width), (_, key_heads, keys, _) = name_of(q), q.shape, k.shape
    u, group = unit(dtype), heads // key_heads
    factor = 1 / sqrt(max(width, 1)) if scale is None else scale
    live = keys if key_length is None else key_length.astype(np.int64).reshape(batch, 1, 1, 1)
    alive = np.arange(keys)[:, None] < live
    k, v = (np.where(alive, wide(x), 0.0).repeat(group, 1) for x in (k, v))
    g, q = wide(gradient), wide(q)
    hidden = np.arange(keys) >= live - causal * np.arange(queries)[::-1, None]
    bias = np.zeros(())
    if mask is not None and mask.dtype == np.bool_:
        hidden = hidden | ~mask
    elif mask is not None:
        bias = wide(mask)
    terms = Exponentials(np.where(hidden, -inf, factor * q @ k.swapaxes(2, 3) + bias), dtype)
    weights, pulls = terms.weights, g @ v.swapaxes(2, 3)
    excess = pulls - row_sums(weights * pulls)
    of_scores = weights * excess

    def per_key(left: Array, right: Array) -> Array:
        products = (left.swapaxes(2, 3) @ right).reshape(
            batch, key_heads, group, keys, right.shape[3]
        )
        return np.where(alive, products.sum(2), 0.0)

    @cache
    def errors(c: Growth) -> tuple[Values, ...]:
        # A score's absolute error is its weight's relative error, as in attention.
        score_size = abs(factor) * np.abs(q) @ np.abs(k).swapaxes(2, 3)
        bias_size = np.nan_to_num(np.abs(bias), posinf=0)
        relative = u * ((c(width) + 4) * score_size + 4 * bias_size) + terms.term_error
        relative = relative + row_sums(weights * relative) + (c(keys) + _K) * u
        tiny, pull_size = c.underflow(dtype), np.abs(g) @ np.abs(v).swapaxes(2, 3)
        of_weights = weights * relative + 2 * tiny
        of_pulls = (c(v.shape[3]) + 2) * u * pull_size + v.shape[3] * tiny
        # By the pulls' sizes, since the mean pull may also be taken as gradient . output.
        of_mean = row_sums(
            (of_weights + (c(keys) + 2) * u * weights) * pull_size + weights * of_pulls + tiny
        )
        carried = of_weights * np.abs(excess) + weights * (of_pulls + of_mean)
        of_products = abs(factor) * (carried + tiny) + tiny
        size, down = abs(factor) * np.abs(of_scores), c(group * queries) + 4
        return (
            (of_products + (c(keys) + 4) * u * size) @ np.abs(k) + keys * tiny,
            per_key(of_products + down * u * size, np.abs(q)) + group * queries * tiny,
            per_key(of_weights + down * u * weights, np.abs(g)) + group * queries * tiny,
        )

    return (
        Bounded(factor * of_scores @ k, dtype, lambda c: errors(c)[0]),
        Bounded(per_key(factor * of_scores, q), dtype, lambda c: errors(c)[1]),
        Bounded(per_key(weights, g), dtype, lambda c: errors(c)[2]),
    )


def _gradient_cases(cell: Cell) -> Cases:
    grouped = Sizes(2, 3, 2, 2, batch=1, kv_heads=1)
    if cell.index_dtype:
        two_rows = Sizes(2, 3, 1, 1, heads=1, kv_heads=1)
        yield call(cell, "dead-keys", two_rows, lengths=listed(3, 2), causal=True)
    elif cell.with_dtype:
        hide, show = (0, 1) if cell.with_dtype == "bool" else (-inf, 0.5)
        fill = planted(planted(normal(1, 2), (0, 0), show), (0, 1), hide)
        yield call(cell, "shared-mask", grouped, mask_shape=(2, 3), mask_fill=fill)
    else:
        yield call(cell, "grouped-causal", Sizes(2, 3, 2, 1, 1, 4), causal=True)
        yield call(cell, "scaled", grouped, scale=-0.3)
    yield from _large_gradient_cases(cell)


def _large_gradient_cases(cell: Cell) -> Cases:
    tiled = Sizes(131, 133, 16, 16, batch=1, heads=1, kv_heads=1)
    if cell.index_dtype == "int32":
        sizes = tiled._replace(queries=19, batch=2)
        yield call(cell, "tiled-dead-keys", sizes, lengths=listed(131, 67), causal=True).large()
    elif cell.with_dtype in ("bool", cell.dtype):
        yield call(cell, "tiled-mask", tiled).large()
    elif cell.is_plain:
        # Square, so that it means the same wherever a library starts its causal mask.
        yield call(cell, "tiled-causal", tiled._replace(keys=131), causal=True).large()
        yield call(cell, "tiled-grouped", Sizes(35, 133, 32, 32, 1, 2, 1)).large()
        yield call(cell, "wide-heads", Sizes(5, 19, 136, 136, 1, 1, 1)).large()
        yield call(cell, "many-heads", Sizes(2, 3, 4, 4, 3, 35, 35)).large()
        yield call(
            cell, "alike-queries", Sizes(MANY, 3, 4, 4, 1, 1, 1), (ALIKE, noise, noise)
        ).leaning()
        for name, sizes in {"keys": Sizes(2, 4099, 4, 4, 1, 1, 1), **RISING_SIZES}.items():
            yield call(cell, f"rising-{name}", sizes, RISING).leaning()


def _cancellation(g: Array, q: Array, k: Array, v: Array, **options: Any) -> ExtraErrors:
    expected = _attention_backward(g, q, k, v, **options)

    def of_mask(c: Growth) -> Values:
        # With the identity for values, attention gives its weights.
        identity = np.broadcast_to(np.eye(k.shape[2]), (*k.shape[:3], k.shape[2]))
        values = np.abs(wide(v)).repeat(q.shape[1] // v.shape[1], 1)
        pulls = np.abs(wide(g)) @ values.swapaxes(2, 3)
        weights = _attention(q, k, identity, **options)
        return through_weights(weights, pulls, -1, c, v.shape[3])

    errors = (*(each.error for each in expected), of_mask)
    return zip((q, k, v, options.get("mask")), errors, strict=True)


def _fuzz(draft: Draft) -> Case:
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
    options: dict[str, object] = {"causal": choose.flag("causal", 0.5)}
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


def _fuzz_backward(draft: Draft) -> Case:
    forward = _fuzz(draft)
    q, _, v = forward.inputs.args
    return fuzz_backward(draft, forward, (*q.shape[:3], v.shape[3]))


CONTRACTS = (
    Contract(
        "attention",
        FLOATS,
        _attention,
        FORWARD,
        lambda dtype: VARIANTS,
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, cancellation=_cancellation),
        formulas=[plain_attention],
    ),
    Contract(
        "attention_backward",
        FLOATS,
        _attention_backward,
        BACKWARD,
        lambda dtype: VARIANTS,
        fuzz=_fuzz_backward,
        formulas=backward_of([plain_attention], 3),
        audited=False,
    ),
)
