"""The fixed cases of the reductions and of cumsum."""

from collections.abc import Callable, Iterable, Sequence
from math import inf, nan, prod
from typing import TypeAlias

import numpy as np

from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Input,
    case,
    given,
    in_fast_layouts,
    in_layouts,
    label,
    other_dtypes,
)
from tensorproof.conformance.contracts.common.contract import (
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    LARGE,
    PAST_A_GRID,
    RANK_5,
    SIZES,
    Fill,
    among,
    any_bits,
    cancelling,
    constant,
    extremes,
    full_range,
    integers,
    noise,
    normal,
    planted,
    ramp,
    specials,
    sprinkled,
    stored,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    NUMPY,
    WIDE_RANGE,
    Array,
    Shape,
    limits,
)

Axes: TypeAlias = int | tuple[int, ...] | None

NEED_AN_ELEMENT = ("max", "min", "argmax", "argmin")

SPREADS = ("var", "std")
_LONG = 200_003

_PAST_FLOAT32_COUNTING = 2**24 + 2**20

# How many of a narrow dtype's greatest value overflow a 32-bit accumulator.
_PAST_32_BITS = {"int8": 17_000_003, "uint8": 17_000_003, "int16": 70_001, "uint16": 70_001}


def _odd_integers(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    return np.asarray(any_bits(rng, shape, dtype) | np.ones((), NUMPY[dtype]))


def _telling(cell: Cell, terms: int) -> Fill:
    """Random values whose reduction over `terms` of them depends on each, and stays in range."""
    rare = 0.7 / max(terms, 1)
    if cell.op == "any" or (cell.op in ("max", "argmax") and cell.dtype == "bool"):
        return sprinkled(constant(0), (1,) if cell.dtype == "bool" else (1, 2, 64), rare)
    if cell.op == "all" or (cell.op in ("prod", "min", "argmin") and cell.dtype == "bool"):
        return sprinkled(integers(1, 100), (0,), rare)
    if cell.op == "prod":
        # Even factors would soon make every integer product zero.
        return normal(min(0.3, rare**0.5), 1) if cell.dtype in FLOATS else _odd_integers
    return full_range


def _call(
    cell: Cell,
    name: str,
    shape: Shape,
    axis: Axes,
    fill: Fill | None = None,
    layout: str = "dense",
    **options: object,
) -> Case:
    axes = range(len(shape)) if axis is None else (axis,) if isinstance(axis, int) else axis
    fill = fill or _telling(cell, prod(shape[a] for a in axes))
    return case(name, Input(cell.dtype, shape, fill, layout), axis=axis, **options)


def _values(cell: Cell) -> Cases:
    op, dtype = cell.op, cell.dtype
    for size in SIZES[1:] if op in NEED_AN_ELEMENT else SIZES:
        yield _call(cell, f"rows-{size}", (3, size), -1)
    for shape in ((67, 129), (1025, 3), (2, 1031)):
        yield _call(cell, f"columns-{label(shape)}", shape, 0)
    yield _call(cell, "short-rows", (259, 3), 1)
    yield _call(cell, "middle", (3, 67, 19), 1)
    if op != "cumsum":
        yield _call(cell, "everything", (7, 5, 19), None)
        yield _call(cell, "outer-axes", (7, 5, 19), (0, 2), keepdims=True)
        yield _call(cell, "unordered-axes", (3, 4, 5, 6), (-1, 1, 2))
        yield _call(cell, "round-kept", (2, 32, 64), -2, keepdims=True)
        yield _call(cell, "everything-kept", (32, 32), None, keepdims=True)
    if op in SPREADS:
        far = normal(1, 100 if "16" in dtype else 1e4)
        yield _call(cell, "corrected", (5, 67), -1, correction=1)
        yield _call(cell, "far-from-zero", (5, 67), -1, far)
        yield _call(cell, "long-far-from-zero", (4, 16_384), -1, far)
        yield _call(cell, "first-is-an-outlier", (4, 16_411), -1, planted(noise, (..., 0), 128))
    if op in (*SPREADS, "logsumexp"):
        yield _call(cell, "rising", (140_003,), 0, ramp(-20, 20)).unrandom()
    yield from _long_exact(cell)
    if op == "std":  # It has no kernel of its own, and the cases of `var` reach every path.
        return
    if dtype in FLOATS or dtype in ("bool", "int32"):
        yield _call(cell, "large-rows", LARGE, 1)
        yield _call(cell, "large-columns", LARGE, 0)
        yield _call(cell, "wide-columns", (131, 2099), 0)
        yield _call(cell, "long-row", (_LONG,), 0)
        yield _call(cell, "round-rows", (8, 1024), -1)
    if dtype == "float32" or (dtype in FLOATS and op in ("sum", "max")):
        yield _call(cell, "many-short-rows", (PAST_A_GRID, 5), 1)
        yield _call(cell, "many-columns", (2, PAST_A_GRID), 0)
        yield _call(cell, "long-columns", (40_009, 7), 0)
        if op != "cumsum":
            yield _call(cell, "large-outer-axes", (67, 35, 129), (0, 2))


def _long_exact(cell: Cell) -> Cases:
    """Long inputs with one right answer, in which a single lost term shows."""
    op, dtype = cell.op, cell.dtype
    n = 70_001 if dtype in FLOATS else 5003
    if op in ("sum", "mean", "cumsum"):
        yield _call(cell, "ones", (n,), 0, constant(1)).exact()
        yield _call(cell, "ones-down-columns", (5003, 3), 0, constant(1)).exact()
        yield _call(cell, "small-integers", (2, 20_011), 1, integers(-3, 3)).exact()
        if dtype in FLOATS:
            yield _call(cell, "cancelling", (2, 40_000), 1, cancelling(1)).exact()
            yield _call(cell, "cancelling-down", (5000, 4), 0, cancelling(0)).exact()
    rest, spike = {"prod": (1, 0), "all": (1, 0), "min": (1, 0), "argmin": (1, 0)}.get(op, (0, 1))
    if op == "logsumexp":
        spike = 30
    for size in (67, 4097):
        places = (0, size // 2, size - 17, size - 2, size - 1)
        rows = np.arange(len(places))
        along = planted(constant(rest), (rows, places), spike)
        down = planted(constant(rest), (places, rows), spike)
        yield _call(cell, f"spikes-{size}", (len(places), size), 1, along).unrandom()
        yield _call(cell, f"spikes-down-{size}", (size, len(places)), 0, down).unrandom()
    if dtype == "float32":
        last = planted(constant(rest), -1, spike)
        spiked = _call(cell, "long-spike", (_LONG,), 0, last)
        yield spiked.exact() if op in ("sum", "mean", "cumsum") else spiked.unrandom()


def _contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_call(cell, "rows", (19, 37), 1))
    yield from in_layouts(_call(cell, "columns", (19, 37), 0))
    yield _call(cell, "rank-5", RANK_5, 3, layout="scrambled")
    yield from in_fast_layouts(_call(cell, "vector", (4096,), 0))
    if cell.op == "sum" or cell.dtype in FLOATS:
        yield from in_fast_layouts(_call(cell, "round", (2, 3, 512), -1))
        yield _call(cell, "square-transposed", (32, 32), -1, layout="transposed")
    if cell.op != "cumsum":
        yield from in_layouts(_call(cell, "everything", (3, 5, 7), None))
        yield _call(cell, "rank-5-axes", RANK_5, (0, 3), layout="scrambled")


def _overflow(cell: Cell) -> Cases:
    op, dtype = cell.op, cell.dtype
    if dtype not in FLOATS or op in (*NEED_AN_ELEMENT, "any", "all", "logsumexp"):
        edges = extremes(dtype)
        yield _call(cell, "extremes", (33, 3), 1, among(edges))
        yield _call(cell, "extremes-down", (67, 19), 0, among(edges))
        for name, edge in (("greatest", max(edges)), ("least", min(edges))):
            yield _call(cell, f"all-{name}", (2, 259), 1, constant(edge))
        if dtype not in FLOATS:
            top = limits(dtype)[1]
            yield _call(cell, "close-to-the-top", (5, 19), 1, integers(top - 3, top))
    elif op == "prod":
        yield case("past-65504", given(dtype, [[512, 512, 2**-9], [512.0, 512, 512]]), axis=1)
        yield case("below-float16", given(dtype, [2**-14, 2**-14, 2**15, 2**15]), axis=0)
        if dtype != "float64":
            # Every prefix is small, but a vector's lane meets only the one factor or the other.
            yield case("alternating-50", given(dtype, [4, 0.25] * 50), axis=0)
            yield case("alternating-1000", given(dtype, [4, 0.25] * 1000), axis=0).past_the_range()
        yield from map(Case.past_the_range, _partial_products_past_the_range(cell))
    else:
        yield _call(cell, "past-65504", (2, 259), 1, constant(60000))
        yield _call(cell, "past-65504-down", (259, 19), 0, constant(60000))
        yield case("there-and-back", given(dtype, [60000] * 67 + [-60000] * 67), axis=0)
        yield _call(cell, "squares-past-65504", (3, 259), 1, normal(200))
        yield _call(cell, "huge", (3, 67), 1, normal(FORMATS[dtype].largest ** 0.4))
        if dtype in WIDE_RANGE:
            largest = FORMATS[dtype].largest
            fill = normal(largest**0.5 / 2) if op in SPREADS else among((largest, -largest / 2))
            yield _call(cell, "partial-sums-overflow", (5, 19), 1, fill).past_the_range()
            yield _call(cell, "partial-sums-overflow-down", (19, 5), 0, fill).past_the_range()
    if op == "std" and dtype != "float16":
        for name, power in (("overflow", 0.9), ("underflow", -0.9)):
            fill = normal(FORMATS[dtype].largest ** power)
            yield _call(cell, f"squares-{name}", (3, 67), 1, fill).past_the_range()
    if op in ("sum", "mean") and dtype == "float32":
        yield from _past_float32_counting(cell)
    if op in ("sum", "cumsum") and dtype in _PAST_32_BITS:
        terms, greatest = _PAST_32_BITS[dtype], constant(limits(dtype)[1])
        if op == "sum" or terms <= _LONG:
            yield _call(cell, "total-past-32-bits", (terms,), 0, greatest, "constant")


def _partial_products_past_the_range(cell: Cell) -> Cases:
    """Products near 1, of which the first half underflows, or overflows, even in float64."""
    dtype, large = cell.dtype, 2.0 ** (FORMATS[cell.dtype].max_exponent - 2)

    def halves(first: float, axis: int) -> Fill:
        def fill(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
            sizes = np.repeat([first, 1 / first], shape[axis] // 2).reshape(-1, *[1] * (1 - axis))
            return stored(sizes * rng.normal(1, 0.01, shape), dtype)

        return fill

    for name, first in (("underflow", 1 / large), ("overflow", large)):
        for shape, axis in (((5, 200), 1), ((2, 2600), 1), ((200, 19), 0)):
            yield _call(cell, f"parts-{name}-{label(shape)}", shape, axis, halves(first, axis))
    yield case("zero-after-overflow", given(dtype, [large] * 200 + [0]), axis=0)
    if dtype != "float16":
        # A partial product keeps a few digits, and nothing is 0 or inf to show it.
        low = 1.1 * 2.0 ** -(FORMATS[dtype].max_exponent // 2 + 8)
        yield case("subnormal-on-the-way", given(dtype, [low, low, large, 3]), axis=0)


def _past_float32_counting(cell: Cell) -> Cases:
    """A running float32 total of ones stops at 2^24, which c = n would excuse."""
    shapes = {"row": (_PAST_FLOAT32_COUNTING,), "columns": (_PAST_FLOAT32_COUNTING, 2)}
    for name, shape in shapes.items():
        ones = _call(cell, name, shape, 0, constant(1), "constant")
        yield Case(f"past-2-to-the-24-{name}", ones.inputs, data="random")


def _special(cell: Cell) -> Cases:
    op, dtype = cell.op, cell.dtype
    values = specials(dtype)
    if op == "prod" and dtype in FLOATS:
        values = (nan, inf, -inf, 0.0, -0.0, 0.5, -1.5)
    yield _call(cell, "specials", (131, 2), 1, among(values))
    yield _call(cell, "ties", (5, 259), 1, integers(0, 1))
    yield _call(cell, "ties-down", (259, 19), 0, integers(0, 1))
    if dtype in FLOATS:
        for name, odd in {"nan": (nan,), "infinities": (inf, -inf)}.items():
            fill = sprinkled(_telling(cell, 131), odd, 0.012)
            yield _call(cell, name, (33, 131), 1, fill)
            yield _call(cell, f"{name}-down", (131, 33), 0, fill)
        ends = planted(_telling(cell, 67), ((0, 1), (0, -1)), inf)
        yield _call(cell, "inf-at-the-ends", (2, 67), 1, ends)
        yield _call(cell, "all-minus-inf", (2, 67), 1, constant(-inf))
        yield _call(cell, "all-inf", (2, 67), 1, constant(inf))
        yield _call(cell, "signed-zeros", (5, 67), 1, among((0.0, -0.0)))
        tiny = FORMATS[dtype].smallest
        if op != "prod":
            yield _call(cell, "subnormals", (5, 67), 1, among((0.0, tiny, 3 * tiny, -2 * tiny)))
        if op in NEED_AN_ELEMENT:
            late = planted(noise, [_LONG // 2 + 7, _LONG - 2], nan)
            yield _call(cell, "late-nans", (_LONG,), 0, late)
    if op in ("argmax", "argmin"):
        yield _call(cell, "long-ties", (_LONG,), 0, integers(0, 1))
    yield _call(cell, "no-rows", (0, 5), 1)
    if op not in NEED_AN_ELEMENT:
        yield _call(cell, "empty-columns", (0, 5), 0)
    if op != "cumsum":
        yield _call(cell, "0d", (), None)
        yield _call(cell, "no-axes", (3, 5), ())
    if op in SPREADS:
        yield _call(cell, "constant", (2, 67), 1, constant(0.1))
        yield _call(cell, "no-freedom", (3, 2), 1, correction=2)


def reduction_checks(dtypes: Sequence[str]) -> dict[str, Callable[[Cell], Iterable[Case]]]:
    def errors(cell: Cell) -> Cases:
        x = Input(cell.dtype, (3, 4))
        yield case("past-the-last-axis", x, axis=2).raises(ValueError)
        yield case("before-the-first-axis", x, axis=-3).raises(ValueError)
        if cell.op != "cumsum":
            yield case("repeated-axis", x, axis=(1, -1)).raises(ValueError)
        if cell.op in NEED_AN_ELEMENT:
            yield case("empty", Input(cell.dtype, (3, 0)), axis=1).raises(ValueError)
        for refused in other_dtypes(cell, dtypes):
            yield case(refused, Input(refused, (3,))).raises(TypeError)

    return checks(_values, _contiguity, _overflow, _special, errors)
