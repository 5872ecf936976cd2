"""The fixed cases of attention and of its backward op.

Each is plain, with a dtype of mask (`with`), or with a dtype of key_length (`by`).
"""

from collections.abc import Iterator
from math import inf, nan
from typing import NamedTuple, TypedDict, Unpack

import numpy as np

from tensorproof.conformance.contracts.common.backward import (
    unfit_gradients,
    with_gradient,
)
from tensorproof.conformance.contracts.common.cases import (
    ALIKE,
    MANY,
    PLAIN,
    Case,
    Cases,
    Cell,
    Input,
    Variant,
    case,
    given,
    in_fast_layouts,
    in_layouts,
    neighbour,
)
from tensorproof.conformance.contracts.common.contract import (
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    PAST_A_GRID,
    PAST_A_SPLIT,
    Fill,
    Index,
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
)


class Sizes(NamedTuple):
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


class _Options(TypedDict, total=False):
    scale: float
    causal: bool
    key_length: Input
    mask_shape: Shape
    mask_fill: Fill
    lengths: Fill


def call(
    cell: Cell,
    name: object,
    sizes: Sizes,
    fills: tuple[Fill, Fill, Fill] = (noise, noise, noise),
    mask_shape: Shape | None = None,
    mask_fill: Fill = _mask_fill,
    lengths: Fill | None = None,
    key_dtype: str | None = None,
    **options: object,
) -> Case:
    """A call with the cell's kind of mask or key_length, if it has one."""
    queries, keys, width, value_width, batch, heads, kv_heads = sizes
    q = Input(cell.dtype, (batch, heads, queries, width), fills[0])
    k = Input(key_dtype or cell.dtype, (batch, kv_heads, keys, width), fills[1])
    v = Input(key_dtype or cell.dtype, (batch, kv_heads, keys, value_width), fills[2])
    if cell.with_dtype:
        shape = (batch, heads, queries, keys) if mask_shape is None else mask_shape
        options["mask"] = Input(cell.with_dtype, shape, mask_fill)
    if cell.index_dtype:
        options["key_length"] = Input(
            cell.index_dtype, (batch,), lengths or integers(keys // 2, keys)
        )
    return case(name, q, k, v, **options)


def listed(*lengths: int) -> Fill:
    return lambda rng, shape, dtype: stored(lengths, dtype)


_EVERYDAY = {
    "decode": Sizes(1, 67, 64, 64, heads=4),
    "few-queries": Sizes(5, 131, 24, 40, heads=6),
    "square": Sizes(35, 35, 13, 7, heads=3, kv_heads=1),
}

_MORE = {
    "one-key": Sizes(3, 1),
    "one-feature": Sizes(9, 19, 1, 1),
    "wide-heads": Sizes(19, 33, 128, 128, batch=1),
    "very-wide-heads": Sizes(3, 19, 264, 136, batch=1),
    "more-queries-than-keys": Sizes(67, 19),
    "long-decode": Sizes(1, 2053, 64, 64, batch=1, heads=8),
    "long-few-queries": Sizes(3, 1025, 40, 24, batch=1, heads=8, kv_heads=4),
    "round": Sizes(128, 256, 64, 64, batch=1, kv_heads=1),
}

_TILED = Sizes(131, 263, 40, 24, batch=1, heads=4)


def _values(cell: Cell) -> Cases:
    shapes = dict(_EVERYDAY)
    if cell.is_plain:
        shapes |= _MORE
    if cell.index_dtype in (None, "int32") and cell.with_dtype in (None, "bool", cell.dtype):
        shapes["tiled"] = _TILED
    for name, sizes in shapes.items():
        yield call(cell, name, sizes)
        yield call(cell, f"{name}-causal", sizes, causal=True)
    small = Sizes(7, 19)
    yield call(cell, "scaled", small, scale=0.7)
    if cell.with_dtype:
        for name, shape in {"matrix": (7, 19), "keys": (2, 1, 1, 19), "heads": (2, 7, 1)}.items():
            yield call(cell, f"mask-of-{name}", small, mask_shape=shape)
        yield call(
            cell, "mask-and-lengths", small, causal=True, key_length=given("int32", [19, 11])
        )
    if cell.is_plain:
        yield call(cell, "negative-scale", small, scale=-0.3)
        yield call(cell, "zero-scale", small, scale=0.0)
        yield from _long(cell)
        yield from _leaning(cell)
        # Equal scores make the answer the mean of the values, in which every key counts.
        level = (constant(0), noise, planted(constant(0), (..., (0, 4080, 4096), slice(None)), 1))
        for queries in (1, 19):
            yield call(cell, f"spikes-{queries}", Sizes(queries, 4097, 4, 4, 1), level).exact()


def _long(cell: Cell) -> Cases:
    """Sizes at which a kernel splits its keys, or runs out of grid."""
    yield call(cell, "long-causal", Sizes(523, 523, 16, 16, 1, 1, 1), causal=True)
    yield call(cell, "many-heads", Sizes(1, 2, 1, 1, PAST_A_GRID // 64, 64, 8))
    for keys in PAST_A_SPLIT[:-2]:
        fills = (constant(1), planted(noise, (..., -1, slice(None)), 4), normal(1, 2))
        yield call(cell, f"last-is-greatest-{keys}", Sizes(1, keys, 4, 4, 1, 1, 1), fills)
    # Every split of the keys has another maximum, and values of another mean.
    for name, queries, keys, rise in (
        ("rising-1", 1, 4099, 3),
        ("falling-1", 1, 4099, -3),
        ("rising-19", 19, 4099, 3),
    ):
        fills = (constant(1), ramp(-rise, rise, -2), ramp(-4, 4, -2))
        yield call(cell, name, Sizes(queries, keys, 4, 4, 1, 1, 1), fills).unrandom()


def _level_keys(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    return stored(np.broadcast_to(np.linspace(1, 1.24, shape[2])[:, None], shape), dtype)


def _leaning(cell: Cell) -> Cases:
    """Each product in turn sums terms that are alike, so that a 16-bit total drifts one way."""
    fills = (constant(1), _level_keys, ramp(-1, 1, -2))
    yield call(
        cell, "alike-features", Sizes(2, 19, 256, 256, 1, 1, 1), fills, scale=1 / 64
    ).unrandom()
    fills = (constant(0), noise, ALIKE)
    yield call(cell, "alike-values", Sizes(2, 16_411, 4, 4, 1, 1, 1), fills).unrandom()


def _contiguity(cell: Cell) -> Cases:
    if cell.is_plain:
        yield from in_layouts(call(cell, "one-query", Sizes(1, 19, 12, 10, heads=4)))
        yield from in_fast_layouts(call(cell, "square", Sizes(32, 32, 32, 32), causal=True))
        yield from in_fast_layouts(call(cell, "round-decode", Sizes(1, 64, 32, 32, heads=4)))
    for laid in in_layouts(call(cell, "prefill", Sizes(19, 21, 12, 10, heads=4), causal=True)):
        if cell.is_plain or laid.name.endswith(("-3", "-all")):
            yield laid


def _scores_past_the_range(
    cell: Cell,
) -> Iterator[tuple[str, tuple[Fill, Fill, Fill], _Options]]:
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
        sizes = Sizes(queries, 131, 4, 4)
        for name, three in fills.items():
            yield call(cell, f"{name}-{queries}", sizes, three, scale=1.0)
        heavy = (normal(0.1), noise, uniform(30000, 60000))
        yield call(cell, f"values-sum-past-65504-{queries}", sizes, heavy)
        for name, three, options in _scores_past_the_range(cell):
            yield call(cell, f"{name}-{queries}", sizes, three, **options).past_the_range()
    if not cell.index_dtype:
        # A hidden key scores -inf, not some large number: the early queries must give zeros.
        later = planted(constant(0), (..., slice(9, None), slice(None)), 1)
        lowest = (constant(2**15), constant(-(2**15)), later)
        yield call(cell, "scores-below-minus-1e9", Sizes(19, 19, 4, 4), lowest, causal=True)
    if cell.index_dtype:
        top = min(limits(cell.index_dtype)[1], 259)
        yield call(cell, "top-bit", Sizes(3, 259), lengths=listed(top, top // 2 + 1), causal=True)


def _special(cell: Cell) -> Cases:
    yield call(cell, "no-queries", Sizes(0, 5))
    yield call(cell, "no-keys", Sizes(3, 0))
    yield call(cell, "no-batches", Sizes(3, 5, batch=0))
    for queries in (1, 35):
        sizes = Sizes(queries, 131)
        if cell.is_plain:
            bad_query = planted(noise, (0, 0, 0, 3), nan)
            yield call(cell, f"nan-query-{queries}", sizes, (bad_query, noise, noise))
            bad_key = planted(noise, (0, 0, 77, 3), nan)
            yield call(cell, f"nan-key-{queries}", sizes, (noise, bad_key, noise))
            yield call(cell, f"nan-value-{queries}", sizes, (noise, noise, bad_key))
        if cell.with_dtype:
            hide = 0 if cell.with_dtype == "bool" else -inf
            masks: dict[str, Index] = {
                "row": (0, 1, 0),
                "start": (..., slice(129)),
                "everything": ...,
            }
            for name, where in masks.items():
                fill = planted(_mask_fill, where, hide)
                yield call(cell, f"masked-{name}-{queries}", sizes, mask_fill=fill)
        if cell.index_dtype:
            dead = planted(planted(noise, (0, ..., slice(21, None), slice(None)), nan), 1, inf)
            for causal in (False, True):
                name = f"dead-keys-{queries}{'-causal' * causal}"
                fills = (noise, dead, dead)
                yield call(cell, name, sizes, fills, lengths=listed(21, 0), causal=causal)
    # Whole splits of the keys that no query sees.
    long = Sizes(1, 4099, 4, 4, heads=1, kv_heads=1)
    if cell.with_dtype in ("bool", cell.dtype):
        for name, where in {"start": slice(-5), "end": slice(5, None)}.items():
            fill = planted(_mask_fill, (..., where), 0 if cell.with_dtype == "bool" else -inf)
            yield call(cell, f"long-masked-{name}", long, mask_fill=fill)
    if cell.index_dtype == "int32":
        yield call(cell, "long-dead-keys", long, lengths=listed(3, 2051))


def _errors(cell: Cell) -> Cases:
    dtype, sizes = cell.dtype, Sizes(3, 5, 4, 4)
    q, k, v = call(cell, "sound", sizes).inputs.args
    if cell.with_dtype:
        yield call(cell, "mask-mismatch", sizes, mask_shape=(3, 4)).raises(ValueError)
        yield call(cell, "mask-too-large", sizes, mask_shape=(2, 2, 2, 3, 5)).raises(ValueError)
    elif index := cell.index_dtype:
        least, greatest = limits(index)
        for value in (6, greatest, *((-1, least) if index in SIGNED else ())):
            bad = call(cell, f"length_{value}", sizes, lengths=listed(2, value))
            yield bad.raises(IndexError, value)
        yield case("lengths-mismatch", q, k, v, key_length=given(index, [1] * 3)).raises(ValueError)
    else:
        yield call(cell, "heads-do-not-divide", sizes._replace(heads=3)).raises(ValueError)
        yield case("rank-3", Input(dtype, (2, 3, 4)), k, v).raises(ValueError)
        yield case("widths-differ", Input(dtype, (2, 2, 3, 5)), k, v).raises(ValueError)
        yield case("batches-differ", Input(dtype, (3, 2, 3, 4)), k, v).raises(ValueError)
        yield case("fewer-values", q, k, Input(dtype, (2, 2, 4, 4))).raises(ValueError)
        yield case("mixed", q, k, Input(neighbour(dtype, FLOATS), v.shape)).raises(TypeError)
        yield case("integers", *(Input("int32", x.shape) for x in (q, k, v))).raises(TypeError)
        yield case("integer-mask", q, k, v, mask=Input("uint8", (3, 5))).raises(TypeError)
        yield case("float-lengths", q, k, v, key_length=given(dtype, [1, 1])).raises(TypeError)


VARIANTS = (
    PLAIN,
    *(Variant(with_dtype=mask) for mask in ("bool", *FLOATS)),
    *(Variant(index_dtype=index) for index in INTEGERS),
)


def _backward_call(
    cell: Cell,
    name: object,
    sizes: Sizes,
    fills: tuple[Fill, Fill, Fill] = (noise, noise, noise),
    *,
    pull: Fill = noise,
    **options: Unpack[_Options],
) -> Case:
    result = Input(cell.dtype, (sizes.batch, sizes.heads, sizes.queries, sizes.value_width), pull)
    return with_gradient(call(cell, name, sizes, fills, **options), result)


_BACKWARD_SMALL = Sizes(7, 19, 5, 3, heads=4)

_BACKWARD_MORE = {
    "one-query": Sizes(1, 67, 24, 40, heads=4),
    "more-queries-than-keys": Sizes(67, 19, 1, 1),
    "round": Sizes(64, 64, 32, 32, batch=1, heads=1, kv_heads=1),
    "many-heads": Sizes(9, 9, 72, 8, batch=3, heads=5, kv_heads=5),
}

# Several blocks of queries and of keys, with so few heads that threads must share one.
_BACKWARD_TILED = Sizes(131, 203, 13, 7, batch=1, kv_heads=1)


# Small scores, and keys that rise with their values: no gradient is then a sum that cancels, so
# even the rounding of a 16-bit kernel leaves its bound narrow.
RISING = (uniform(0.01, 0.02), ramp(-1, 1, -2), ramp(-1, 1, -2))
RISING_SIZES = {"tiled": Sizes(131, 133, 4, 4, 1, 1, 1), "wide": Sizes(3, 5, 136, 136, 1, 1, 1)}


def _backward_values(cell: Cell) -> Cases:
    yield _backward_call(cell, "small-causal", _BACKWARD_SMALL, causal=True)
    if cell.with_dtype == "bool":
        yield _backward_call(cell, "mask-of-keys", _BACKWARD_SMALL, mask_shape=(2, 1, 1, 19))
        yield _backward_call(
            cell, "mask-and-lengths", _BACKWARD_SMALL, key_length=given("int32", [19, 11])
        )
    if cell.is_plain or (cell.dtype == "float32" and cell.with_dtype in ("bool", "float32")):
        yield _backward_call(cell, "tiled-causal", _BACKWARD_TILED, causal=True)
    if cell.index_dtype == "int32":
        yield _backward_call(cell, "tiled", Sizes(67, 131, 4, 4, heads=1, kv_heads=1), causal=True)
    if cell.is_plain:
        yield _backward_call(cell, "negative-scale", _BACKWARD_SMALL, scale=-0.3)
        for name, sizes in _BACKWARD_MORE.items():
            yield _backward_call(cell, name, sizes, causal=name != "many-heads")
        # Every block of the keys has another maximum, and values of another mean.
        for name, rise in {"rising": 3, "falling": -3}.items():
            fills = (constant(1), ramp(-rise, rise, -2), ramp(-4, 4, -2))
            yield _backward_call(cell, name, Sizes(3, 1025, 4, 4, 1, 1, 1), fills).unrandom()
        sizes, fills = Sizes(MANY, 3, 4, 4, 1, 1, 1), (ALIKE, noise, noise)
        yield _backward_call(cell, "alike-queries", sizes, fills, pull=ALIKE).unrandom()
        for name, sizes in RISING_SIZES.items():
            yield _backward_call(cell, f"rising-{name}", sizes, RISING, pull=ALIKE).unrandom()


def _backward_contiguity(cell: Cell) -> Cases:
    for laid in in_layouts(_backward_call(cell, "small", _BACKWARD_SMALL, causal=True)):
        of_the_variant = cell.dtype == "float32" and laid.name.endswith("-4")
        if laid.name.endswith("reversed-all") or of_the_variant or cell.is_plain:
            yield laid


def _backward_overflow(cell: Cell) -> Cases:
    sizes = Sizes(3, 131, 4, 4, heads=1, kv_heads=1)
    if cell.index_dtype:
        top = min(limits(cell.index_dtype)[1], 131)
        yield _backward_call(cell, "top-bit", sizes, lengths=listed(top, top // 2 + 1))
        return
    heavy = (normal(0.1), normal(0.01), uniform(30000, 60000))
    yield _backward_call(cell, "pulls-past-65504", sizes, heavy, pull=uniform(1, 2))
    for name, fills, options in _scores_past_the_range(cell):
        yield _backward_call(cell, name, sizes, fills, **options).past_the_range()
    if cell.is_plain:
        level = (constant(200), constant(200), integers(1, 3))
        yield _backward_call(cell, "scores-past-65504", sizes, level, scale=1.0)
        yield _backward_call(
            cell, "sharp", sizes, (integers(-8, 8), integers(-8, 8), noise), scale=1.0
        )


def _backward_special(cell: Cell) -> Cases:
    sizes = Sizes(3, 131, 4, 4, kv_heads=1)
    if cell.with_dtype:
        hide = 0 if cell.with_dtype == "bool" else -inf
        fill = planted(planted(_mask_fill, (0, 1, 0), hide), (1, ..., slice(129)), hide)
        yield _backward_call(cell, "masked-row-and-start", sizes, mask_fill=fill)
    elif cell.index_dtype:
        dead = planted(planted(noise, (0, ..., slice(21, None), slice(None)), nan), 1, inf)
        yield _backward_call(cell, "dead-keys", sizes, (noise, dead, dead), lengths=listed(21, 0))
    else:
        bad = planted(noise, (0, 0, 1, 3), nan)
        yield _backward_call(cell, "nan-query", sizes, (bad, noise, noise))
        yield _backward_call(cell, "nan-value", sizes, (noise, noise, bad))
        yield _backward_call(cell, "nan-gradient", sizes, pull=bad)
        yield _backward_call(cell, "no-queries", Sizes(0, 5))
        yield _backward_call(cell, "no-keys", Sizes(3, 0))
        yield _backward_call(cell, "no-batches", Sizes(3, 5, batch=0))


def _backward_errors(cell: Cell) -> Cases:
    sizes = Sizes(3, 5, 4, 4)
    if cell.with_dtype:
        yield _backward_call(cell, "mask-mismatch", sizes, mask_shape=(3, 4)).raises(ValueError)
    elif cell.index_dtype:
        yield _backward_call(cell, "length_6", sizes, lengths=listed(2, 6)).raises(IndexError, 6)
    else:
        yield from unfit_gradients(_backward_call(cell, "sound", sizes))
        yield _backward_call(cell, "heads-do-not-divide", sizes._replace(heads=3)).raises(
            ValueError
        )


FORWARD = checks(_values, _contiguity, _overflow, _special, _errors)
BACKWARD = checks(
    _backward_values, _backward_contiguity, _backward_overflow, _backward_special, _backward_errors
)
