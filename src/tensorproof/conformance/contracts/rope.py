"""rope, with tables of any float dtype."""

import numpy as np

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Input,
    any_float_parameters,
    case,
    in_layouts,
    neighbour,
    other_dtypes,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    Gradient,
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    noise,
    specials,
    uniform,
)
from tensorproof.conformance.contracts.common.draft import (
    MOST_AXES,
    Draft,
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
from tensorproof.conformance.contracts.common.intervals import Interval

_K = 4


def _rope(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Bounded:
    dtype, half = name_of(x), cos.shape[-1]
    first = (..., slice(0, 2 * half, 2) if interleaved else slice(0, half))
    second = (..., slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half))
    value, size = wide(x).copy(), np.zeros(x.shape)
    a, b, cos, sin = wide(x[first]), wide(x[second]), wide(cos), wide(sin)
    value[first], size[first] = a * cos - b * sin, np.abs(a * cos) + np.abs(b * sin)
    value[second], size[second] = a * sin + b * cos, np.abs(a * sin) + np.abs(b * cos)
    return Bounded(value, dtype, lambda c: _K * unit(dtype) * size + c.underflow(dtype))


def _plain(x: Interval, cos: Interval, sin: Interval, interleaved: bool = False) -> Interval:
    half, places = cos.shape[-1], np.arange(x.shape[-1])
    pairs = (
        places[: 2 * half].reshape(half, 2).T
        if interleaved
        else places[: 2 * half].reshape(2, half)
    )

    def taken(whole: Interval, at: Array) -> Interval:
        return whole.view(lambda x: x[..., at], lambda g: placed(g, at))

    def placed(part: Interval, at: Array) -> Interval:
        def among_zeros(values: Array) -> Array:
            whole = np.zeros(x.shape)
            whole[..., at] = values
            return whole

        return part.view(among_zeros, lambda g: taken(g, at))

    a, b = taken(x, pairs[0]), taken(x, pairs[1])
    with_cos = placed(a * cos, pairs[0]).joined(placed(b * cos, pairs[1]))
    with_sin = placed(-(b * sin), pairs[0]).joined(placed(a * sin, pairs[1]))
    return (with_cos + with_sin).joined(x.where(places >= 2 * half))


def _rotations(
    cell: Cell, name: object, shape: Shape, table: Shape, fill: Fill = noise, layout: str = "dense"
) -> list[Case]:
    x = Input(cell.dtype, shape, fill, layout)
    angle = Input(cell.with_dtype or cell.dtype, table, uniform(-1, 1))
    return [
        case(f"{name}-halves", x, angle, angle),
        case(f"{name}-interleaved", x, angle, angle, interleaved=True),
    ]


def _values(cell: Cell) -> Cases:
    for half in (1, 8, 33, 64, 129):
        yield from _rotations(cell, 2 * half, (2, 3, 5, 2 * half), (5, half))
    yield from _rotations(cell, "partial", (2, 5, 67), (5, 9))
    yield from _rotations(cell, "per-batch", (2, 3, 5, 16), (2, 1, 5, 8))
    yield from _rotations(cell, "one-position", (7, 16), (8,))
    if cell.is_plain:
        yield from _rotations(cell, "large", (2, 7, 263, 80), (263, 40))


def _contiguity(cell: Cell) -> Cases:
    halves, interleaved = _rotations(cell, "3x5x22", (3, 5, 22), (5, 9))
    yield from in_layouts(halves)
    if cell.is_plain:
        yield from in_layouts(interleaved)
    yield from _rotations(cell, "rank-5", (2, 3, 2, 5, 6), (5, 3), layout="scrambled")


def _overflow(cell: Cell) -> Cases:
    yield from _rotations(cell, "past-65504", (19, 34), (19, 17), among((65000, -65000)))
    huge = FORMATS[cell.dtype].largest / 4
    yield from _rotations(cell, "huge", (19, 34), (19, 17), among((huge, -huge, 1)))
    if cell.is_plain and cell.dtype in WIDE_RANGE:
        x = Input(cell.dtype, (19, 34), among((4 * huge, -3 * huge, 1)))
        table = Input(cell.dtype, (19, 17), uniform(-2, 2))
        yield case("products-overflow", x, table, table).past_the_range()


def _special(cell: Cell) -> Cases:
    yield from _rotations(cell, "specials", (19, 37), (19, 17), among(specials(cell.dtype)))
    yield from _rotations(cell, "no-rows", (0, 8), (0, 4))
    yield from _rotations(cell, "nothing-rotates", (3, 8), (3, 0))


def _errors(cell: Cell) -> Cases:
    other = cell.with_dtype or cell.dtype
    x, table = Input(cell.dtype, (5, 8)), Input(other, (5, 4))
    yield _rotations(cell, "too-wide", (5, 8), (5, 5))[0].raises(ValueError)
    yield _rotations(cell, "other-length", (5, 8), (4, 4))[0].raises(ValueError)
    yield _rotations(cell, "table-outgrows-x", (5, 8), (2, 5, 4))[0].raises(ValueError)
    yield case("tables-differ", x, table, Input(other, (5, 3))).raises(ValueError)
    yield case("mixed-tables", x, table, Input(neighbour(other, FLOATS), (5, 4))).raises(TypeError)
    for refused in other_dtypes(cell, FLOATS):
        yield case(refused, Input(refused, (5, 8)), table, table).raises(TypeError)


def _gradient_cases(cell: Cell) -> Cases:
    """With the tables held, as in a model, and then with their gradients too."""
    halves, interleaved = _rotations(cell, "partial", (2, 2, 5), (2, 2))
    yield halves.holding(1, 2)
    yield interleaved
    if cell.is_plain:
        halves, interleaved = _rotations(cell, "whole", (3, 4), (2,))
        yield halves
        yield interleaved.holding(1, 2)
        yield _rotations(cell, "long", (2, 131, 38), (131, 17))[0].large()
        yield _rotations(cell, "wide", (3, 262), (131,))[0].large()
        yield _rotations(cell, "wide", (3, 262), (131,))[1].large()
        yield _rotations(cell, "many-heads", (131, 2, 4), (2, 2))[1].large()


def _fuzz(draft: Draft) -> Case:
    rows, (half,) = draft.shape("half", ranks=range(MOST_AXES), scale=0.5)
    passing = draft.choose.number("passing", 0, 19, 0.3)
    table, turns = (*draft.narrowed("table", rows), half), {**values.WHOLE, "turns": uniform(-1, 1)}
    x = draft.tensor("x", (*rows, 2 * half + passing), values.SUMMABLE)
    cos, sin = (draft.tensor(name, table, turns, draft.cell.with_dtype) for name in ("cos", "sin"))
    return case("", x, cos, sin, interleaved=draft.choose.flag("interleaved", 0.5))


CONTRACTS = (
    Contract(
        "rope",
        FLOATS,
        _rope,
        checks(_values, _contiguity, _overflow, _special, _errors),
        any_float_parameters,
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, _K, is_linear=True),
        formulas=[_plain],
    ),
)
