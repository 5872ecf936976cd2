"""attention, plain, with each dtype of mask (`with`), and with each dtype of key_length (`by`)."""

from collections.abc import Iterator
from math import inf, nan, sqrt
from typing import Any, NamedTuple

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Bounded, Growth, K, unit
from tensorproof.conformance.contracts.common.cases import (
    PLAIN,
    Case,
    Cases,
    Cell,
    Contract,
    Input,
    Variant,
    case,
    checks,
    given,
    in_fast_layouts,
    in_layouts,
    neighbour,
)
from tensorproof.conformance.contracts.common.data import (
    PAST_A_GRID,
    PAST_A_SPLIT,
    Fill,
    among,
    constant,
    integers,
    noise,
    normal,
    planted,
    ramp,
    sprinkled,
    stored,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    INTEGERS,
    SIGNED,
    WIDE_RANGE,
    Array,
    Shape,
    limits,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.statistics import Exponentials, row_sums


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
    bias_size: Any = 0.0
    if mask is not None and mask.dtype == np.bool_:
        visible = visible & mask
    elif mask is not None:
        scores, bias_size = scores + wide(mask), np.nan_to_num(np.abs(wide(mask)), posinf=0)
    terms = Exponentials(np.where(visible, scores, -inf), dtype)
    value = terms.weights @ v

    def error(c: Growth) -> Any:
        # A score's absolute error is its weight's relative error. Scaling, adding the mask and a
        # change of base each round the score once more.
        u = unit(dtype)
        score_error = u * ((c(width) + 4) * score_size + 4 * bias_size)
        weight_error = terms.weights * (score_error + terms.term_error)
        summing = terms.weights * (c(keys) + K["attention"]) * u + c.underflow(dtype)
        total_error = row_sums(weight_error) + c(keys) * u
        bound = (weight_error + summing) @ np.abs(v) + total_error * np.abs(value)
        # A tiny value's product with its weight underflows as well.
        bound = bound + c.underflow(dtype) * ((v != 0) & (np.abs(v) < 2.0**-60)).sum(
            2, keepdims=True
        )
        is_lost = row_sums(weight_error) > 1
        if not is_lost.any():
            return bound
        # However wrong the weights, the result is a mean of the values.
        highest, lowest = v.max(2, keepdims=True), v.min(2, keepdims=True)
        rounding = 2 * (c(keys) + K["attention"]) * u * np.maximum(highest, -lowest)
        farthest = np.maximum(highest - value, value - lowest) + rounding
        return np.where(is_lost, np.fmin(bound, farthest), bound)

    return Bounded(value, dtype, error)


class _Sizes(NamedTuple):
    queries: int
    keys: int
    width: int = 16
    value_width: int = 16
    batch: int = 2
    heads: int = 2
    kv_heads: int = 2


def _mask_fill(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    hidden = (
        sprinkled(constant(1), (0,), 0.3) if dtype == "bool" else sprinkled(noise, (-inf,), 0.3)
    )
    return hidden(rng, shape, dtype)


def _call(
    cell: Cell,
    name: object,
    sizes: _Sizes,
    fills: tuple[Fill, Fill, Fill] = (noise, noise, noise),
    mask_shape: Shape | None = None,
    mask_fill: Fill = _mask_fill,
    lengths: Fill | None = None,
    **options: Any,
) -> Case:
    """A call with the cell's kind of mask or key_length, if it has one."""
    queries, keys, width, value_width, batch, heads, kv_heads = sizes
    q = Input(cell.dtype, (batch, heads, queries, width), fills[0])
    k = Input(cell.dtype, (batch, kv_heads, keys, width), fills[1])
    v = Input(cell.dtype, (batch, kv_heads, keys, value_width), fills[2])
    if cell.with_dtype:
        shape = (batch, heads, queries, keys) if mask_shape is None else mask_shape
        options["mask"] = Input(cell.with_dtype, shape, mask_fill)
    if cell.index_dtype:
        options["key_length"] = Input(
            cell.index_dtype, (batch,), lengths or integers(keys // 2, keys)
        )
    return case(name, q, k, v, **options)


def _listed(*lengths: int) -> Fill:
    return lambda rng, shape, dtype: stored(lengths, dtype)


_EVERYDAY = {
    "decode": _Sizes(1, 67, 64, 64, heads=4),
    "few-queries": _Sizes(5, 131, 24, 40, heads=6),
    "square": _Sizes(35, 35, 13, 7, heads=3, kv_heads=1),
}
_MORE = {
    "one-key": _Sizes(3, 1),
    "one-feature": _Sizes(9, 19, 1, 1),
    "wide-heads": _Sizes(19, 33, 128, 128, batch=1),
    "very-wide-heads": _Sizes(3, 19, 264, 136, batch=1),
    "more-queries-than-keys": _Sizes(67, 19),
    "long-decode": _Sizes(1, 2053, 64, 64, batch=1, heads=8),
    "long-few-queries": _Sizes(3, 1025, 40, 24, batch=1, heads=8, kv_heads=4),
    "round": _Sizes(128, 256, 64, 64, batch=1, kv_heads=1),
}
_TILED = _Sizes(131, 263, 40, 24, batch=1, heads=4)


def _values(cell: Cell) -> Cases:
    shapes = dict(_EVERYDAY)
    if cell.is_plain:
        shapes |= _MORE
    if cell.index_dtype in (None, "int32") and cell.with_dtype in (None, "bool", cell.dtype):
        shapes["tiled"] = _TILED
    for name, sizes in shapes.items():
        yield _call(cell, name, sizes)
        yield _call(cell, f"{name}-causal", sizes, causal=True)
    small = _Sizes(7, 19)
    yield _call(cell, "scaled", small, scale=0.7)
    if cell.with_dtype:
        for name, shape in {"matrix": (7, 19), "keys": (2, 1, 1, 19), "heads": (2, 7, 1)}.items():
            yield _call(cell, f"mask-of-{name}", small, mask_shape=shape)
        yield _call(
            cell, "mask-and-lengths", small, causal=True, key_length=given("int32", [19, 11])
        )
    if cell.is_plain:
        yield _call(cell, "negative-scale", small, scale=-0.3)
        yield _call(cell, "zero-scale", small, scale=0.0)
        yield from _long(cell)
        # Equal scores make the answer the mean of the values, in which every key counts.
        level = (constant(0), noise, planted(constant(0), (..., (0, 4080, 4096), slice(None)), 1))
        for queries in (1, 19):
            yield _call(cell, f"spikes-{queries}", _Sizes(queries, 4097, 4, 4, 1), level).exact()


def _long(cell: Cell) -> Cases:
    """Sizes at which a kernel splits its keys, or runs out of grid."""
    yield _call(cell, "long-causal", _Sizes(523, 523, 16, 16, 1, 1, 1), causal=True)
    yield _call(cell, "many-heads", _Sizes(1, 2, 1, 1, PAST_A_GRID // 64, 64, 8))
    for keys in PAST_A_SPLIT[:-2]:
        fills = (constant(1), planted(noise, (..., -1, slice(None)), 4), normal(1, 2))
        yield _call(cell, f"last-is-greatest-{keys}", _Sizes(1, keys, 4, 4, 1, 1, 1), fills)
    # Every split of the keys has another maximum, and values of another mean.
    for name, queries, keys, slope in (
        ("rising-1", 1, 4099, 3),
        ("falling-1", 1, 4099, -3),
        ("rising-19", 19, 4099, 3),
    ):
        fills = (constant(1), ramp(-slope, slope, -2), ramp(-4, 4, -2))
        yield _call(cell, name, _Sizes(queries, keys, 4, 4, 1, 1, 1), fills).unrandom()


def _contiguity(cell: Cell) -> Cases:
    if cell.is_plain:
        yield from in_layouts(_call(cell, "one-query", _Sizes(1, 19, 12, 10, heads=4)))
        yield from in_fast_layouts(_call(cell, "square", _Sizes(32, 32, 32, 32), causal=True))
        yield from in_fast_layouts(_call(cell, "round-decode", _Sizes(1, 64, 32, 32, heads=4)))
    for laid in in_layouts(_call(cell, "prefill", _Sizes(19, 21, 12, 10, heads=4), causal=True)):
        if cell.is_plain or laid.name.endswith(("-3", "-all")):
            yield laid


def scores_past_the_range(cell: Cell) -> Iterator[tuple[str, tuple[Fill, Fill, Fill], Any]]:
    """Names, fills and options."""
    if cell.dtype not in WIDE_RANGE or cell.index_dtype:
        return
    large, values = uniform(1e20, 2e20), uniform(4, 5)
    if cell.with_dtype in (None, "bool"):
        yield "scores-overflow", (large, large, values), {}
        yield "scores-overflow-below", (large, uniform(-2e20, -1e20), values), {}
    if cell.is_plain:
        yield "products-overflow", (large, among((-2e18, -1e17, -1e18)), noise), {"scale": 2e-38}
        yield "values-sum-overflows", (normal(0.1), noise, uniform(1e37, 3e38)), {}
    if cell.with_dtype == "float32":
        low = (uniform(1e18, 2e18), uniform(-4e18, -3e18), values)
        yield "masked-scores-overflow", low, {"mask_fill": constant(-3.4e38)}


def _overflow(cell: Cell) -> Cases:
    fills = {
        "scores-past-65504": (constant(200), constant(200), integers(1, 3)),
        "scores-below-minus-65504": (constant(200), constant(-200), integers(1, 3)),
        "sharp": (integers(-8, 8), integers(-8, 8), noise),
    }
    for queries in (1, 19):
        sizes = _Sizes(queries, 131, 4, 4)
        for name, three in fills.items():
            yield _call(cell, f"{name}-{queries}", sizes, three, scale=1.0)
        heavy = (normal(0.1), noise, uniform(30000, 60000))
        yield _call(cell, f"values-sum-past-65504-{queries}", sizes, heavy)
        for name, three, options in scores_past_the_range(cell):
            yield _call(cell, f"{name}-{queries}", sizes, three, **options).past_the_range()
    if not cell.index_dtype:
        # A hidden key scores -inf, not some large number: the early queries must give zeros.
        later = planted(constant(0), (..., slice(9, None), slice(None)), 1)
        lowest = (constant(2**15), constant(-(2**15)), later)
        yield _call(cell, "scores-below-minus-1e9", _Sizes(19, 19, 4, 4), lowest, causal=True)
    if cell.index_dtype:
        top = min(limits(cell.index_dtype)[1], 259)
        yield _call(
            cell, "top-bit", _Sizes(3, 259), lengths=_listed(top, top // 2 + 1), causal=True
        )


def _special(cell: Cell) -> Cases:
    yield _call(cell, "no-queries", _Sizes(0, 5))
    yield _call(cell, "no-keys", _Sizes(3, 0))
    yield _call(cell, "no-batches", _Sizes(3, 5, batch=0))
    for queries in (1, 35):
        sizes = _Sizes(queries, 131)
        if cell.is_plain:
            bad_query = planted(noise, (0, 0, 0, 3), nan)
            yield _call(cell, f"nan-query-{queries}", sizes, (bad_query, noise, noise))
            bad_key = planted(noise, (0, 0, 77, 3), nan)
            yield _call(cell, f"nan-key-{queries}", sizes, (noise, bad_key, noise))
            yield _call(cell, f"nan-value-{queries}", sizes, (noise, noise, bad_key))
        if cell.with_dtype:
            hide = 0 if cell.with_dtype == "bool" else -inf
            masks = {"row": (0, 1, 0), "start": (..., slice(129)), "everything": ...}
            for name, where in masks.items():
                fill = planted(_mask_fill, where, hide)
                yield _call(cell, f"masked-{name}-{queries}", sizes, mask_fill=fill)
        if cell.index_dtype:
            dead = planted(planted(noise, (0, ..., slice(21, None), slice(None)), nan), 1, inf)
            for causal in (False, True):
                name = f"dead-keys-{queries}{'-causal' * causal}"
                fills = (noise, dead, dead)
                yield _call(cell, name, sizes, fills, lengths=_listed(21, 0), causal=causal)
    # Whole splits of the keys that no query sees.
    long = _Sizes(1, 4099, 4, 4, heads=1, kv_heads=1)
    if cell.with_dtype in ("bool", cell.dtype):
        for name, where in {"start": slice(-5), "end": slice(5, None)}.items():
            fill = planted(_mask_fill, (..., where), 0 if cell.with_dtype == "bool" else -inf)
            yield _call(cell, f"long-masked-{name}", long, mask_fill=fill)
    if cell.index_dtype == "int32":
        yield _call(cell, "long-dead-keys", long, lengths=_listed(3, 2051))


def _errors(cell: Cell) -> Cases:
    dtype, sizes = cell.dtype, _Sizes(3, 5, 4, 4)
    q, k, v = _call(cell, "sound", sizes).inputs.args
    if cell.with_dtype:
        yield _call(cell, "mask-mismatch", sizes, mask_shape=(3, 4)).raises(ValueError)
        yield _call(cell, "mask-too-large", sizes, mask_shape=(2, 2, 2, 3, 5)).raises(ValueError)
    elif index := cell.index_dtype:
        least, greatest = limits(index)
        for value in (6, greatest, *((-1, least) if index in SIGNED else ())):
            bad = _call(cell, f"length_{value}", sizes, lengths=_listed(2, value))
            yield bad.raises(IndexError, value)
        yield case("lengths-mismatch", q, k, v, key_length=given(index, [1] * 3)).raises(ValueError)
    else:
        yield _call(cell, "heads-do-not-divide", sizes._replace(heads=3)).raises(ValueError)
        yield case("rank-3", Input(dtype, (2, 3, 4)), k, v).raises(ValueError)
        yield case("widths-differ", Input(dtype, (2, 2, 3, 5)), k, v).raises(ValueError)
        yield case("batches-differ", Input(dtype, (3, 2, 3, 4)), k, v).raises(ValueError)
        yield case("fewer-values", q, k, Input(dtype, (2, 2, 4, 4))).raises(ValueError)
        yield case("mixed", q, k, Input(neighbour(dtype, FLOATS), v.shape)).raises(TypeError)
        yield case("integers", *(Input("int32", x.shape) for x in (q, k, v))).raises(TypeError)
        yield case("integer-mask", q, k, v, mask=Input("uint8", (3, 5))).raises(TypeError)
        yield case("float-lengths", q, k, v, key_length=given(dtype, [1, 1])).raises(TypeError)


_VARIANTS = (
    PLAIN,
    *(Variant(with_dtype=mask) for mask in ("bool", *FLOATS)),
    *(Variant(index_dtype=index) for index in INTEGERS),
)

CONTRACTS = (
    Contract(
        "attention",
        FLOATS,
        _attention,
        checks(_values, _contiguity, _overflow, _special, _errors),
        lambda dtype: _VARIANTS,
    ),
)
