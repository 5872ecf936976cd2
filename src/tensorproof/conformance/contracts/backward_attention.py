"""attention_backward, plain, with each dtype of mask, and with each dtype of key_length."""

from functools import cache
from math import inf, nan, sqrt
from typing import Any

import numpy as np

from tensorproof.conformance.contracts import attention
from tensorproof.conformance.contracts.attention import _listed, _Sizes
from tensorproof.conformance.contracts.backward import unfit_gradients, with_gradient
from tensorproof.conformance.contracts.common.bounds import Bounded, Growth, K, unit
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Contract,
    Input,
    checks,
    given,
    in_layouts,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    constant,
    integers,
    noise,
    normal,
    planted,
    ramp,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import FLOATS, Array, limits, name_of, wide
from tensorproof.conformance.contracts.common.statistics import Exponentials, row_sums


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
    def errors(c: Growth) -> tuple[Any, ...]:
        # A score's absolute error is its weight's relative error, as in attention.
        score_size = abs(factor) * np.abs(q) @ np.abs(k).swapaxes(2, 3)
        bias_size = np.nan_to_num(np.abs(bias), posinf=0)
        relative = u * ((c(width) + 4) * score_size + 4 * bias_size) + terms.term_error
        relative = relative + row_sums(weights * relative) + (c(keys) + K["attention"]) * u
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


def _call(
    cell: Cell, name: object, sizes: _Sizes, *fills: Any, pull: Fill = noise, **options: Any
) -> Case:
    result = Input(cell.dtype, (sizes.batch, sizes.heads, sizes.queries, sizes.value_width), pull)
    return with_gradient(attention._call(cell, name, sizes, *fills, **options), result)


_SMALL = _Sizes(7, 19, 5, 3, heads=4)
_MORE = {
    "one-query": _Sizes(1, 67, 24, 40, heads=4),
    "more-queries-than-keys": _Sizes(67, 19, 1, 1),
    "round": _Sizes(64, 64, 32, 32, batch=1, heads=1, kv_heads=1),
    "many-heads": _Sizes(9, 9, 72, 8, batch=3, heads=5, kv_heads=5),
}
# Several blocks of queries and of keys, with so few heads that threads must share one.
_TILED = _Sizes(131, 203, 13, 7, batch=1, kv_heads=1)


def _values(cell: Cell) -> Cases:
    yield _call(cell, "small-causal", _SMALL, causal=True)
    if cell.with_dtype == "bool":
        yield _call(cell, "mask-of-keys", _SMALL, mask_shape=(2, 1, 1, 19))
        yield _call(cell, "mask-and-lengths", _SMALL, key_length=given("int32", [19, 11]))
    if cell.is_plain or (cell.dtype == "float32" and cell.with_dtype in ("bool", "float32")):
        yield _call(cell, "tiled-causal", _TILED, causal=True)
    if cell.index_dtype == "int32":
        yield _call(cell, "tiled", _Sizes(67, 131, 4, 4, heads=1, kv_heads=1), causal=True)
    if cell.is_plain:
        yield _call(cell, "negative-scale", _SMALL, scale=-0.3)
        for name, sizes in _MORE.items():
            yield _call(cell, name, sizes, causal=name != "many-heads")
        # Every block of the keys has another maximum, and values of another mean.
        for name, slope in {"rising": 3, "falling": -3}.items():
            fills = (constant(1), ramp(-slope, slope, -2), ramp(-4, 4, -2))
            yield _call(cell, name, _Sizes(3, 1025, 4, 4, 1, 1, 1), fills).unrandom()


def _contiguity(cell: Cell) -> Cases:
    for laid in in_layouts(_call(cell, "small", _SMALL, causal=True)):
        of_the_variant = cell.dtype == "float32" and laid.name.endswith("-4")
        if laid.name.endswith("reversed-all") or of_the_variant or cell.is_plain:
            yield laid


def _overflow(cell: Cell) -> Cases:
    sizes = _Sizes(3, 131, 4, 4, heads=1, kv_heads=1)
    if cell.index_dtype:
        top = min(limits(cell.index_dtype)[1], 131)
        yield _call(cell, "top-bit", sizes, lengths=_listed(top, top // 2 + 1))
        return
    heavy = (normal(0.1), normal(0.01), uniform(30000, 60000))
    yield _call(cell, "pulls-past-65504", sizes, heavy, pull=uniform(1, 2))
    for name, fills, options in attention.scores_past_the_range(cell):
        yield _call(cell, name, sizes, fills, **options).past_the_range()
    if cell.is_plain:
        level = (constant(200), constant(200), integers(1, 3))
        yield _call(cell, "scores-past-65504", sizes, level, scale=1.0)
        yield _call(cell, "sharp", sizes, (integers(-8, 8), integers(-8, 8), noise), scale=1.0)


def _special(cell: Cell) -> Cases:
    sizes = _Sizes(3, 131, 4, 4, kv_heads=1)
    if cell.with_dtype:
        hide = 0 if cell.with_dtype == "bool" else -inf
        fill = planted(planted(attention._mask_fill, (0, 1, 0), hide), (1, ..., slice(129)), hide)
        yield _call(cell, "masked-row-and-start", sizes, mask_fill=fill)
    elif cell.index_dtype:
        dead = planted(planted(noise, (0, ..., slice(21, None), slice(None)), nan), 1, inf)
        yield _call(cell, "dead-keys", sizes, (noise, dead, dead), lengths=_listed(21, 0))
    else:
        bad = planted(noise, (0, 0, 1, 3), nan)
        yield _call(cell, "nan-query", sizes, (bad, noise, noise))
        yield _call(cell, "nan-value", sizes, (noise, noise, bad))
        yield _call(cell, "nan-gradient", sizes, pull=bad)
        yield _call(cell, "no-queries", _Sizes(0, 5))
        yield _call(cell, "no-keys", _Sizes(3, 0))
        yield _call(cell, "no-batches", _Sizes(3, 5, batch=0))


def _errors(cell: Cell) -> Cases:
    sizes = _Sizes(3, 5, 4, 4)
    if cell.with_dtype:
        yield _call(cell, "mask-mismatch", sizes, mask_shape=(3, 4)).raises(ValueError)
    elif cell.index_dtype:
        yield _call(cell, "length_6", sizes, lengths=_listed(2, 6)).raises(IndexError, 6)
    else:
        yield from unfit_gradients(_call(cell, "sound", sizes))
        yield _call(cell, "heads-do-not-divide", sizes._replace(heads=3)).raises(ValueError)


CONTRACTS = (
    Contract(
        "attention_backward",
        FLOATS,
        _attention_backward,
        checks(_values, _contiguity, _overflow, _special, _errors),
        lambda dtype: attention._VARIANTS,
    ),
)
