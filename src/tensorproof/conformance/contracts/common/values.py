"""The kinds of values that the fuzzer draws, each set within the range that a bound assumes."""

from collections.abc import Mapping
from math import inf, nan, prod
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    any_bits,
    constant,
    extremes,
    integers,
    noise,
    normal,
    specials,
    sprinkled,
    stored,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import FLOATS, FORMATS, Array, Shape, bits_of

Kinds: TypeAlias = Mapping[str, Fill]
"""Fills by name, the simplest first."""

_BLOCK = 4096


def stream(fill: Fill, seed: tuple[int, ...], skip: int, shape: Shape, dtype: str) -> Array:
    """A window on an endless sequence, so that a tensor can shrink and keep a telling value."""
    first, start = divmod(skip, _BLOCK)
    end = start + prod(shape)
    rngs = (np.random.default_rng((*seed, first + n)) for n in range(end // _BLOCK + 1))
    return np.concatenate([fill(rng, (_BLOCK,), dtype) for rng in rngs])[start:end].reshape(shape)


def _magnitudes(low: float, high: float) -> Fill:
    """Both signs, with exponents of two spread evenly."""
    return lambda rng, shape, dtype: stored(
        rng.choice((-1, 1), shape) * 2 ** rng.uniform(low, high, shape), dtype
    )


def _extremes(rng: Generator, shape: Shape, dtype: str) -> Array:
    return among(extremes(dtype))(rng, shape, dtype)


def _specials(rng: Generator, shape: Shape, dtype: str) -> Array:
    return among(specials(dtype))(rng, shape, dtype)


def _rare_specials(rng: Generator, shape: Shape, dtype: str) -> Array:
    return sprinkled(noise, specials(dtype), 0.01)(rng, shape, dtype)


def _subnormal(rng: Generator, shape: Shape, dtype: str) -> Array:
    return stored(rng.integers(-9, 10, shape) * FORMATS[dtype].smallest, dtype)


def _halves(rng: Generator, shape: Shape, dtype: str) -> Array:
    """Numbers of few bits, which round on ties and divide each other."""
    return stored(rng.integers(-600, 600, shape) * 2.0 ** rng.integers(-9, 9, shape), dtype)


def _near_powers(rng: Generator, shape: Shape, dtype: str) -> Array:
    """Within a few steps of a power of two, where exponents and carries change."""
    if dtype in FLOATS:
        powers = stored(rng.choice((-1, 1), shape) * 2.0 ** rng.integers(-14, 65, shape), dtype)
    else:
        powers = (np.uint64(1) << rng.integers(0, 64, shape, np.uint64)).astype(dtype)
    bits = bits_of(powers)
    return np.asarray(bits + rng.integers(-2, 3, shape).astype(bits.dtype)).view(powers.dtype)


def _rising(rng: Generator, shape: Shape, dtype: str) -> Array:
    return np.sort(noise(rng, shape, dtype).astype(np.float64)).astype(stored(0, dtype).dtype)


WHOLE: Kinds = {"small": integers(-3, 3), "ones": constant(1), "ties": integers(0, 1)}
"""Sums and products of these are exact in any order."""

_EVERYDAY: Kinds = {**WHOLE, "noise": noise}
_SPARSE: Kinds = {
    "spikes": sprinkled(constant(0), (1,), 0.002),
    "holes": sprinkled(constant(1), (0,), 0.002),
}
_NOT_FINITE: Kinds = {"rare-nan-inf": sprinkled(noise, (nan, inf, -inf), 0.004)}

FINITE: Kinds = {
    **_EVERYDAY,
    **_SPARSE,
    "positive": uniform(0.05, 4),
    "offset": normal(1, 100),
    "large": normal(3000),
    "slight": normal(1e-3),
    "mixed-sizes": _magnitudes(-14, 14),
}
"""Floats whose sums, squares and products all stay in float32's normal range."""

SUMMABLE: Kinds = {**FINITE, "subnormal": _subnormal, **_NOT_FINITE}
LOGITS: Kinds = {
    **SUMMABLE,
    "spread": normal(30),
    "far-below": normal(3, -1000),
    "rising": _rising,
    "masked": sprinkled(normal(3), (-inf,), 0.5),
    "mostly-masked": sprinkled(normal(3), (-inf,), 0.99),
    "extremes": _extremes,
}
MODEST: Kinds = {**_EVERYDAY, **_SPARSE, "sharp": normal(4), "slight": normal(1e-3)}
MASKS: Kinds = {
    "small": integers(-3, 3),
    "noise": noise,
    "masked": sprinkled(noise, (-inf,), 0.4),
    "mostly-masked": sprinkled(noise, (-inf,), 0.98),
    "far-below": among((0, -10000)),
}

_ANY_BOOL: Kinds = {**WHOLE, **_SPARSE}
_ANY_INTEGER: Kinds = {
    **_EVERYDAY,
    **_SPARSE,
    "rising": _rising,
    "extremes": _extremes,
    "near-powers": _near_powers,
    "any-bits": any_bits,
}
_ANY_FLOAT: Kinds = {
    **LOGITS,
    **_ANY_INTEGER,
    "halves": _halves,
    "specials": _specials,
    "rare-specials": _rare_specials,
    "all-sizes": _magnitudes(-70, 70),
}


def anything(dtype: str) -> Kinds:
    return _ANY_FLOAT if dtype in FLOATS else _ANY_BOOL if dtype == "bool" else _ANY_INTEGER


def summable(dtype: str) -> Kinds:
    return SUMMABLE if dtype in FLOATS else anything(dtype)


def factors(dtype: str, count: int) -> Kinds:
    """Values of which any `count` have a product within range, and seldom a product of zero."""
    if dtype not in FLOATS:
        return {**anything(dtype), "odd": among((1, 3, 5, 127))}
    reach = min(2, 20 / max(count, 1))
    return {
        "signs": among((-1, 1)),
        "near-one": _magnitudes(-reach, reach),
        "rare-zero-nan-inf": sprinkled(among((-1, 1)), (0.0, -0.0, nan, inf, -inf), 0.004),
    }


def positions(count: int) -> Kinds:
    """Indices below `count`, as far as the dtype reaches."""
    last = max(count - 1, 0)
    return {
        "anywhere": integers(0, last),
        "first": integers(0, 0),
        "last": integers(last, last),
        "crowded": integers(max(last - 2, 0), last),
    }
