"""All 169 casts, judged exactly."""

from math import nextafter

from tensorproof.conformance.contracts.common.bounds import (
    Exact,
)
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Input,
    Variant,
    case,
    given,
    in_layouts,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    Gradient,
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    FEW_SIZES,
    LARGE,
    RANK_5,
    among,
    any_bits,
    extremes,
    noise,
    normal,
    specials,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    FLOATS,
    FORMATS,
    convert,
    limits,
)

_LARGE_PAIRS = {
    ("float32", "float16"),
    ("float32", "bfloat16"),
    ("float16", "float32"),
    ("bfloat16", "float32"),
    ("int32", "float64"),
}


def _target(cell: Cell) -> str:
    assert cell.to_dtype is not None
    return cell.to_dtype


def _everyday(cell: Cell, shape: tuple[int, ...], layout: str = "dense") -> Input:
    return Input(cell.dtype, shape, normal(40) if cell.dtype in FLOATS else noise, layout)


def _near_ties(source: str, target: str) -> list[float]:
    """Midpoints between neighbours in `target`, and the closest `source` values on each side.

    A cast that rounds twice turns a value just off a midpoint into the midpoint itself, and then
    rounds half of them the wrong way.
    """
    form = FORMATS[target]
    halves = [2**form.precision + odd for odd in (1, 3, 5, 7, 2**form.precision - 1)]
    if source not in FLOATS:
        least, greatest = limits(source)
        ties = [half << shift for half in halves for shift in range(64 - form.precision)]
        near = [sign * (tie + off) for tie in ties for off in (-1, 0, 1) for sign in (1, -1)]
        return [value for value in near if least <= value <= greatest]
    exponents = (1 - form.max_exponent, -3, 0, 9, form.max_exponent)
    middles = [half * form.unit * 2.0**exponent for half in halves for exponent in exponents]
    middles += [odd * form.smallest / 2 for odd in (1, 3, 5, 7)]
    step = 2 * FORMATS[source].unit
    return [sign * m * (1 + off) for m in middles for off in (-step, 0, step) for sign in (1, -1)]


def _near_limits(source: str, target: str) -> list[float]:
    """`source` values on each side of the ends of `target`'s range."""
    if target in FLOATS:
        form = FORMATS[target]
        ends = [form.largest, form.largest + form.unit * 2.0**form.max_exponent]
    else:
        least, greatest = limits(target)
        ends = [least - 1, least, greatest, greatest + 1]
    if source not in FLOATS:
        least, greatest = limits(source)
        near = [int(end) + off for end in ends if abs(end) <= 2**64 for off in (-1, 0, 1)]
        return [value for value in near if least <= value <= greatest]
    step = 2 * FORMATS[source].unit
    sides = [
        (end * (1 - step), nextafter(end, 0), end, end + 0.5, end * (1 + step)) for end in ends
    ]
    return [sign * float(value) for side in sides for value in side for sign in (1, -1)]


def _values(cell: Cell) -> Cases:
    target = _target(cell)
    for size in FEW_SIZES:
        yield case(size, _everyday(cell, (size,)), target)
    yield case("any-bits", Input(cell.dtype, (1025,), any_bits), target)
    if target in FLOATS and (ties := _near_ties(cell.dtype, target)):
        yield case("near-ties", given(cell.dtype, ties), target)
    if (cell.dtype, target) in _LARGE_PAIRS:
        yield case("large", _everyday(cell, LARGE), target)


def _contiguity(cell: Cell) -> Cases:
    yield from in_layouts(case("5x37", _everyday(cell, (5, 37)), _target(cell)))
    yield case("rank-5", _everyday(cell, RANK_5, "scrambled"), _target(cell))


def _overflow(cell: Cell) -> Cases:
    edges = [*extremes(cell.dtype), *_near_limits(cell.dtype, _target(cell))]
    yield case("limits", given(cell.dtype, edges), _target(cell))
    # A vector body and its scalar tail may saturate differently.
    yield case("limits-anywhere", Input(cell.dtype, (9, 67), among(edges)), _target(cell))


def _special(cell: Cell) -> Cases:
    values = specials(cell.dtype)
    yield case("specials", given(cell.dtype, values), _target(cell))
    yield case("specials-anywhere", Input(cell.dtype, (9, 67), among(values)), _target(cell))
    yield case("scalar", _everyday(cell, ()), _target(cell))
    yield case("empty", _everyday(cell, (3, 0)), _target(cell))


def _errors(cell: Cell) -> Cases:
    yield case("not-a-tensor", "text", _target(cell)).raises(TypeError)
    yield case("unknown-dtype", _everyday(cell, (3,)), f"{_target(cell)}x").raises(TypeError)


def _gradient_cases(cell: Cell) -> Cases:
    yield case("67", Input(cell.dtype, (67,)), cell.to_dtype)
    yield case("3x1031", Input(cell.dtype, (3, 1031)), cell.to_dtype)


def _fuzz(draft: Draft) -> Case:
    return case("", draft.tensor("x", draft.shape()[0]), _target(draft.cell))


CONTRACTS = (
    Contract(
        "cast",
        ALL,
        lambda x, dtype: Exact(convert(x, dtype)),
        checks(_values, _contiguity, _overflow, _special, _errors),
        lambda dtype: [Variant(to_dtype=target) for target in ALL],
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, is_linear=True),
        pointwise=True,
    ),
)
