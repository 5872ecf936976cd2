"""Seeded values for cases. A fill makes an array of a given shape and dtype."""

from collections.abc import Callable, Sequence
from functools import cache
from math import inf, nan, prod
from types import EllipsisType
from typing import TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    NUMPY,
    Array,
    Shape,
    bit_width,
    limits,
)

_AlongAnAxis: TypeAlias = int | slice | EllipsisType | Array | Sequence[int]
Index: TypeAlias = _AlongAnAxis | tuple[_AlongAnAxis, ...]
Fill: TypeAlias = Callable[[Generator, Shape, str], Array]

# Empty, single, odd, each side of two vector and tile widths, and past 1,024 and 4,096.
SIZES = (0, 1, 67, 127, 128, 129, 255, 256, 257, 1025, 4097)
FEW_SIZES = (0, 1, 67, 129, 256, 1025, 4097)
# Enough elements for a threaded kernel to split the work, with ragged edges.
LARGE = (601, 503)
# More rows or batches than the 65,535 blocks that two of a GPU grid's three axes hold.
PAST_A_GRID = 66_001
# One past each length at which a kernel may split a row: the last element is alone in its part.
PAST_A_SPLIT = tuple(2**power + 1 for power in range(9, 18))
RANK_5 = (2, 3, 2, 5, 3)


def stored(values: ArrayLike, dtype: str) -> Array:
    """`values` in `dtype`; a float too large for it becomes inf."""
    with np.errstate(over="ignore"):
        if dtype in FLOATS:
            return np.asarray(values, np.float64).astype(NUMPY[dtype])
        return np.asarray(values, NUMPY[dtype])


def integers(low: int, high: int) -> Fill:
    """Whole numbers from `low` to `high` inclusive, as far as the dtype holds them."""

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        if dtype in FLOATS:
            return stored(rng.integers(low, high, shape, endpoint=True), dtype)
        least, greatest = limits(dtype)
        first, last = min(max(low, least), greatest), min(high, greatest)
        return np.asarray(rng.integers(first, last, shape, NUMPY[dtype], endpoint=True))

    return fill


def normal(scale: float = 1.0, mean: float = 0.0) -> Fill:
    return lambda rng, shape, dtype: stored(rng.normal(mean, scale, shape), dtype)


def uniform(low: float, high: float) -> Fill:
    return lambda rng, shape, dtype: stored(rng.uniform(low, high, shape), dtype)


def ramp(first: float, last: float, axis: int = -1, scale: float = 0.1) -> Fill:
    """Noise on a linear trend, so that no two parts of a long row share a maximum or a mean."""

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        trend = np.linspace(first, last, shape[axis]).reshape(-1, *[1] * (~axis % len(shape)))
        return stored(rng.normal(trend, scale, shape), dtype)

    return fill


def cancelling(axis: int) -> Fill:
    """Whole numbers, and then the same negated and shuffled: only a rounded partial sum remains."""

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        there = np.split(rng.integers(50, 150, shape), 2, axis)[0]
        return stored(np.concatenate([there, -rng.permuted(there, axis=axis)], axis), dtype)

    return fill


def noise(rng: Generator, shape: Shape, dtype: str) -> Array:
    """Everyday values: standard normal floats, or integers up to 100 in size."""
    return (normal() if dtype in FLOATS else integers(-100, 100))(rng, shape, dtype)


def any_bits(rng: Generator, shape: Shape, dtype: str) -> Array:
    """Every bit pattern alike: all magnitudes, and NaNs with payloads."""
    if dtype == "bool":
        return noise(rng, shape, dtype)
    words = rng.bit_generator.random_raw(-(-prod(shape) * bit_width(dtype) // 64))
    return words.view(NUMPY[dtype])[: prod(shape)].reshape(shape)


def apart(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    """No two alike in any dtype, so that a small step changes no order."""
    return stored(rng.permutation(prod(shape)).reshape(shape) / 8 - 1, dtype)


def full_range(rng: Generator, shape: Shape, dtype: str) -> Array:
    """Integers of every size, or everyday floats."""
    return (noise if dtype in FLOATS else any_bits)(rng, shape, dtype)


def constant(value: float) -> Fill:
    return lambda rng, shape, dtype: np.full(shape, stored(value, dtype))


def among(values: Sequence[float]) -> Fill:
    """Random picks from `values`."""

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        return np.asarray(stored(values, dtype)[rng.integers(len(values), size=shape)])

    return fill


def planted(background: Fill, where: Index, value: ArrayLike) -> Fill:
    """`background`, with `value` at the NumPy index `where`."""

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        values = background(rng, shape, dtype)
        values[where] = stored(value, dtype)
        return values

    return fill


def sprinkled(background: Fill, values: Sequence[float], share: float) -> Fill:
    """`background`, with about `share` of it replaced by picks from `values`."""

    def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
        picks = among(values)(rng, shape, dtype)
        return np.where(rng.random(shape) < share, picks, background(rng, shape, dtype))

    return fill


@cache
def extremes(dtype: str) -> tuple[float, ...]:
    """The ends of the dtype's range, and the places where a narrower type would give out."""
    if dtype in FLOATS:
        largest = FORMATS[dtype].largest
        sizes = (largest, largest / 2, largest**0.5 * 1.5, 65504.0, 300.0, 2.0, 1.0, 0.25)
        return (*sizes, *(-size for size in sizes))
    least, greatest = limits(dtype)
    edges = {least, least + 1, -2, -1, 0, 1, 2, greatest // 2, greatest // 2 + 1, greatest - 1}
    edges |= {greatest, 2**24 + 1, 2**31, 2**32 + 1, 2**53 + 1, -(2**53) - 1}
    return tuple(sorted(edge for edge in edges if least <= edge <= greatest))


@cache
def specials(dtype: str) -> tuple[float, ...]:
    """NaN, infinities, zeros, subnormals and halves; for integers, the values around zero."""
    if dtype in FLOATS:
        form = FORMATS[dtype]
        subnormals = (form.smallest, form.smallest_normal - form.smallest)
        sizes = (0.0, inf, *subnormals, form.smallest_normal, 0.5, 1.0, 1.5, 2.5, 3.0)
        return (nan, *sizes, *(-size for size in sizes))
    least, greatest = limits(dtype)
    return tuple(value for value in (0, 1, -1, 2, -2, 3, 7, -7) if least <= value <= greatest)
