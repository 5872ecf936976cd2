"""rms_norm, layer_norm and rope: row-wise ops whose parameters may have any float dtype."""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Bounded, Growth, K, unit
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Contract,
    Input,
    Variant,
    case,
    checks,
    in_fast_layouts,
    in_layouts,
    neighbour,
    other_dtypes,
)
from tensorproof.conformance.contracts.common.data import (
    FEW_SIZES,
    LARGE,
    PAST_A_GRID,
    RANK_5,
    SIZES,
    Fill,
    among,
    constant,
    noise,
    normal,
    planted,
    ramp,
    specials,
    sprinkled,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    WIDE_RANGE,
    Array,
    Shape,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.statistics import Moments, into_range, row_sums


def _rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-5) -> Bounded:
    dtype, n, (power, floor) = name_of(x), x.shape[-1], into_range(x, eps)
    values, gain = np.ldexp(wide(x), power), 1.0 if weight is None else wide(weight)
    value = values / np.sqrt(row_sums(values**2) / n + floor) * gain

    def error(c: Growth) -> Any:
        relative = (K["rms_norm"] + c(n) / 2) * unit(dtype)
        return relative * np.abs(value) + c.underflow(dtype) * (1 + np.abs(gain))

    return Bounded(value, dtype, error, power != 0)


def _layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Bounded:
    power, floor = into_range(x, eps)
    dtype, moments = name_of(x), Moments(x, power)
    u, spread = unit(dtype), moments.variance + floor
    gain = (1.0 if weight is None else wide(weight)) / np.sqrt(spread)
    shift = 0.0 if bias is None else wide(bias)
    scaled = moments.deviation * gain

    def error(c: Growth) -> Any:
        # Scaling x and the mean apart, and then subtracting, rounds each at its own size.
        tiny = np.ldexp(c.underflow(dtype), power)
        centring = moments.mean_error(c) + 2 * (u * np.abs(moments.mean) + tiny)
        relative = K["layer_norm"] * u + moments.error(c) / (2 * spread)
        return centring * np.abs(gain) + relative * np.abs(scaled) + 2 * u * np.abs(shift)

    return Bounded(scaled + shift, dtype, error, power != 0)


def _rope(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Bounded:
    dtype, half = name_of(x), cos.shape[-1]
    first = (..., slice(0, 2 * half, 2) if interleaved else slice(0, half))
    second = (..., slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half))
    value, size = wide(x).copy(), np.zeros(x.shape)
    a, b, cos, sin = wide(x[first]), wide(x[second]), wide(cos), wide(sin)
    value[first], size[first] = a * cos - b * sin, np.abs(a * cos) + np.abs(b * sin)
    value[second], size[second] = a * sin + b * cos, np.abs(a * sin) + np.abs(b * cos)
    return Bounded(value, dtype, lambda c: K["rope"] * unit(dtype) * size + c.underflow(dtype))


def _norm(
    cell: Cell, name: object, shape: Shape, fill: Fill = noise, layout: str = "dense", **extra: Any
) -> Case:
    parameter = Input(cell.with_dtype or cell.dtype, shape[-1:])
    bias = {"bias": parameter} if cell.op == "layer_norm" else {}
    return case(name, Input(cell.dtype, shape, fill, layout), weight=parameter, **bias, **extra)


def _norm_values(cell: Cell) -> Cases:
    for size in SIZES if cell.is_plain else FEW_SIZES:
        yield _norm(cell, size, (3, size), normal(2, 0.5))
    yield _norm(cell, "short-rows", (7, 19, 3))
    yield _norm(cell, "large-eps", (5, 67), eps=0.25)
    yield _norm(cell, "eps-matters", (5, 67), normal(0.003))
    far = normal(1, 100 if "16" in cell.dtype else 3000)
    yield _norm(cell, "far-from-zero", (5, 67), far)
    x, parameter = Input(cell.dtype, (5, 67)), Input(cell.with_dtype or cell.dtype, (67,))
    if cell.op == "layer_norm":
        yield case("weight-only", x, weight=parameter)
        yield case("bias-only", x, bias=parameter)
        yield case("bias-in-the-dtype-of-x", x, weight=parameter, bias=Input(cell.dtype, (67,)))
    if cell.is_plain:
        yield case("no-parameters", x)
        spikes = planted(constant(0), (range(3), (0, 4080, 4096)), 1)
        yield _norm(cell, "spikes", (3, 4097), spikes).unrandom()
        yield _norm(cell, "long-signs", (70_001,), among((-1, 1)))
        yield _norm(cell, "large", LARGE)
        yield _norm(cell, "no-eps", (5, 67), normal(0.003), eps=0.0)
        yield _norm(cell, "many-rows", (PAST_A_GRID, 2))
        yield _norm(cell, "rising", (2, 8209), ramp(-20, 20)).unrandom()
        yield _norm(cell, "first-is-an-outlier", (4, 16_411), planted(noise, (..., 0), 128))
        for width in (64, 768, 4096, 16_384):
            yield _norm(cell, f"round-{width}", (2, 2, width), normal(2, 0.5))
            if cell.op == "layer_norm":
                yield _norm(cell, f"far-from-zero-{width}", (4, width), far)


def _norm_contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_norm(cell, "5x37", (5, 37)))
    yield _norm(cell, "rank-5", RANK_5, layout="scrambled")
    if cell.is_plain:
        yield from in_fast_layouts(_norm(cell, "round", (2, 3, 1024)))
        yield from in_fast_layouts(_norm(cell, "square", (32, 32)))


def rows_past_the_range(cell: Cell) -> Iterator[tuple[str, Shape, Fill, float]]:
    """Rows whose squares overflow or underflow, each with an eps. The last row is ordinary."""
    if cell.dtype == "float16" or not cell.is_plain:
        return
    form = FORMATS[cell.dtype]
    root, low = form.largest**0.5, form.smallest**0.5
    yield "two-squares-overflow", (1, 2), planted(noise, 0, (1.6 * root, -1.6 * root)), 1e-5
    for width in (67, 259, 8209):
        for name, (fill, eps) in {
            "squares-overflow": (normal(4 * root), 1e-5),
            "sum-of-squares-overflows": (normal(root / 6), 1e-5),
            "one-square-overflows": (planted(noise, (..., -2), 2 * root), 1e-5),
            "squares-underflow": (normal(2 * low), 0.0),
        }.items():
            yield f"{name}-{width}", (2, width), planted(fill, -1, np.arange(width) % 7), eps
    ends = among((form.largest, -form.largest, form.largest / 3))
    yield "deviations-overflow", (19, 3), ends, 1e-5
    yield "eps-underflows", (3, 67), normal(2 * low), 1.5 * form.smallest


def _norm_overflow(cell: Cell) -> Cases:
    yield _norm(cell, "squares-past-65504", (3, 259), normal(1000))
    yield _norm(cell, "sums-past-65504", (3, 259), uniform(20000, 60000))
    yield _norm(cell, "huge", (3, 67), normal(FORMATS[cell.dtype].largest ** 0.4))
    yield _norm(cell, "squares-below-float16", (3, 67), normal(1e-4), eps=1e-12)
    if cell.is_plain:
        for width in (8, 8192):
            yield _norm(cell, f"squares-past-65504-{width}", (2, width), normal(1000))
    for name, shape, fill, eps in rows_past_the_range(cell):
        yield _norm(cell, name, shape, fill, eps=eps).past_the_range()


def _norm_special(cell: Cell) -> Cases:
    tiny = FORMATS[cell.dtype].smallest
    yield _norm(cell, "zeros", (2, 67), among((0.0, -0.0)))
    yield _norm(cell, "constant", (2, 67), constant(0.7))
    yield _norm(cell, "subnormals", (2, 67), among((tiny, -5 * tiny, 9 * tiny)))
    yield _norm(cell, "not-finite", (19, 67), sprinkled(noise, (nan, inf, -inf), 0.01))
    yield _norm(cell, "vector", (67,))
    yield _norm(cell, "no-rows", (0, 5))


def _norm_errors(cell: Cell) -> Cases:
    x, other = Input(cell.dtype, (3, 4)), cell.with_dtype or cell.dtype
    for role in ("weight", "bias") if cell.op == "layer_norm" else ("weight",):
        yield case(f"short-{role}", x, **{role: Input(other, (3,))}).raises(ValueError)
        yield case(f"matrix-{role}", x, **{role: Input(other, (3, 4))}).raises(ValueError)
        yield case(f"integer-{role}", x, **{role: Input("int32", (4,))}).raises(TypeError)
    yield case("0d", Input(cell.dtype, ())).raises(ValueError)
    for refused in other_dtypes(cell, FLOATS):
        yield case(refused, Input(refused, (3,))).raises(TypeError)


def _rotations(
    cell: Cell, name: object, shape: Shape, table: Shape, fill: Fill = noise, layout: str = "dense"
) -> list[Case]:
    x = Input(cell.dtype, shape, fill, layout)
    angle = Input(cell.with_dtype or cell.dtype, table, uniform(-1, 1))
    return [
        case(f"{name}-halves", x, angle, angle),
        case(f"{name}-interleaved", x, angle, angle, interleaved=True),
    ]


def _rope_values(cell: Cell) -> Cases:
    for half in (1, 8, 33, 64, 129):
        yield from _rotations(cell, 2 * half, (2, 3, 5, 2 * half), (5, half))
    yield from _rotations(cell, "partial", (2, 5, 67), (5, 9))
    yield from _rotations(cell, "per-batch", (2, 3, 5, 16), (2, 1, 5, 8))
    yield from _rotations(cell, "one-position", (7, 16), (8,))
    if cell.is_plain:
        yield from _rotations(cell, "large", (2, 7, 263, 80), (263, 40))


def _rope_contiguity(cell: Cell) -> Cases:
    halves, interleaved = _rotations(cell, "3x5x22", (3, 5, 22), (5, 9))
    yield from in_layouts(halves)
    if cell.is_plain:
        yield from in_layouts(interleaved)
    yield from _rotations(cell, "rank-5", (2, 3, 2, 5, 6), (5, 3), layout="scrambled")


def _rope_overflow(cell: Cell) -> Cases:
    yield from _rotations(cell, "past-65504", (19, 34), (19, 17), among((65000, -65000)))
    huge = FORMATS[cell.dtype].largest / 4
    yield from _rotations(cell, "huge", (19, 34), (19, 17), among((huge, -huge, 1)))
    if cell.is_plain and cell.dtype in WIDE_RANGE:
        x = Input(cell.dtype, (19, 34), among((4 * huge, -3 * huge, 1)))
        table = Input(cell.dtype, (19, 17), uniform(-2, 2))
        yield case("products-overflow", x, table, table).past_the_range()


def _rope_special(cell: Cell) -> Cases:
    yield from _rotations(cell, "specials", (19, 37), (19, 17), among(specials(cell.dtype)))
    yield from _rotations(cell, "no-rows", (0, 8), (0, 4))
    yield from _rotations(cell, "nothing-rotates", (3, 8), (3, 0))


def _rope_errors(cell: Cell) -> Cases:
    other = cell.with_dtype or cell.dtype
    x, table = Input(cell.dtype, (5, 8)), Input(other, (5, 4))
    yield _rotations(cell, "too-wide", (5, 8), (5, 5))[0].raises(ValueError)
    yield _rotations(cell, "other-length", (5, 8), (4, 4))[0].raises(ValueError)
    yield _rotations(cell, "table-outgrows-x", (5, 8), (2, 5, 4))[0].raises(ValueError)
    yield case("tables-differ", x, table, Input(other, (5, 3))).raises(ValueError)
    yield case("mixed-tables", x, table, Input(neighbour(other, FLOATS), (5, 4))).raises(TypeError)
    for refused in other_dtypes(cell, FLOATS):
        yield case(refused, Input(refused, (5, 8)), table, table).raises(TypeError)


def _any_float_parameters(dtype: str) -> list[Variant]:
    return [Variant(with_dtype=None if other == dtype else other) for other in FLOATS]


_NORM_CHECKS = checks(_norm_values, _norm_contiguity, _norm_overflow, _norm_special, _norm_errors)
_ROPE_CHECKS = checks(_rope_values, _rope_contiguity, _rope_overflow, _rope_special, _rope_errors)

CONTRACTS = (
    Contract("rms_norm", FLOATS, _rms_norm, _NORM_CHECKS, _any_float_parameters),
    Contract("layer_norm", FLOATS, _layer_norm, _NORM_CHECKS, _any_float_parameters),
    Contract("rope", FLOATS, _rope, _ROPE_CHECKS, _any_float_parameters),
)
