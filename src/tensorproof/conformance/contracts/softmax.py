"""softmax and log_softmax."""

from collections.abc import Callable
from math import inf, nan

import numpy as np

from tensorproof.conformance.contracts.common import plain, values
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    Growth,
    K,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    TILED,
    Case,
    Cases,
    Cell,
    Input,
    case,
    in_fast_layouts,
    in_layouts,
    other_dtypes,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    ExtraErrors,
    Gradient,
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    LARGE,
    PAST_A_GRID,
    PAST_A_SPLIT,
    RANK_5,
    SIZES,
    Fill,
    among,
    constant,
    extremes,
    noise,
    normal,
    planted,
    ramp,
    specials,
    sprinkled,
)
from tensorproof.conformance.contracts.common.draft import (
    SOME_AXES,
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
from tensorproof.conformance.contracts.common.intervals import Interval
from tensorproof.conformance.contracts.common.statistics import (
    Exponentials,
)

LOGITS = normal(3)


def softmax(x: Array, axis: int = -1) -> Bounded:
    dtype = name_of(x)
    terms = Exponentials(wide(x).swapaxes(axis, -1), dtype)

    def error(c: Growth) -> Array:
        relative = terms.term_error + terms.total_error(c) + K["divide"] * unit(dtype)
        return np.asarray((terms.weights * relative + 2 * c.underflow(dtype)).swapaxes(axis, -1))

    return Bounded(terms.weights.swapaxes(axis, -1), dtype, error)


def log_softmax(x: Array, axis: int = -1) -> Bounded:
    dtype = name_of(x)
    terms = Exponentials(wide(x).swapaxes(axis, -1), dtype)
    value = np.where(terms.masked, -inf, terms.shifted - terms.log_total)

    def error(c: Growth) -> Values:
        return (terms.log_error(c) + 2 * unit(dtype) * np.abs(value)).swapaxes(axis, -1)

    return Bounded(value.swapaxes(axis, -1), dtype, error)


def _plain_softmax(x: Interval, axis: int = -1) -> Interval:
    terms = plain.exp(x - plain.peak(x, axis))
    return terms * (1 / terms.sum(axis))


def _divided_softmax(x: Interval, axis: int = -1) -> Interval:
    terms = plain.exp(x - plain.peak(x, axis))
    return terms / terms.sum(axis)


def _softmax_with_its_own_backward(x: Interval, axis: int = -1) -> Interval:
    y = _divided_softmax(x, axis)
    return y.through((x, lambda g: y * g - y * (y * g).sum(axis)))


def _plain_log_softmax(x: Interval, axis: int = -1) -> Interval:
    shifted = x - plain.peak(x, axis)
    return shifted - plain.log(plain.exp(shifted).sum(axis))


def _log_softmax_with_its_own_backward(x: Interval, axis: int = -1) -> Interval:
    y = _plain_log_softmax(x, axis)
    return y.through((x, lambda g: g - plain.exp(y) * g.sum(axis)))


LOG_SOFTMAX_FORMULAS: tuple[Callable[..., Interval], ...] = (
    _plain_log_softmax,
    _log_softmax_with_its_own_backward,
    lambda x, axis=-1: x - plain.fused_logsumexp(x, axis),
)


def _rows(cell: Cell, name: object, shape: Shape, fill: Fill = LOGITS, axis: int = -1) -> Case:
    return case(name, Input(cell.dtype, shape, fill), axis=axis)


def _values(cell: Cell) -> Cases:
    for size in SIZES:
        yield _rows(cell, size, (3, size))
    yield _rows(cell, "short-rows", (259, 3))
    yield _rows(cell, "columns", (67, 131), axis=0)
    yield _rows(cell, "middle", (3, 259, 19), axis=1)
    yield _rows(cell, "zeros", (2, 4096), constant(0)).exact()
    yield _rows(cell, "long-zeros", (70_001,), constant(0)).exact()
    yield _rows(cell, "spikes", (3, 4097), planted(noise, (range(3), (0, 4080, 4096)), 12))
    yield _rows(cell, "vocabulary", (3, 50_257))
    yield _rows(cell, "large-rows", LARGE)
    yield _rows(cell, "large-columns", LARGE, axis=0)
    yield _rows(cell, "round", (2, 2, 8, 1024))
    yield _rows(cell, "round-columns", (2, 128, 64), axis=-2)
    yield _rows(cell, "many-rows", (PAST_A_GRID, 2))
    for size in PAST_A_SPLIT:
        yield _rows(cell, f"last-is-greatest-{size}", (size,), planted(noise, -1, 9))
    yield _rows(cell, "rising", (2, 8209), ramp(-20, 20)).unrandom()
    yield _rows(cell, "falling", (2, 8209), ramp(20, -20)).unrandom()
    yield _rows(cell, "rising-down", (4099, 3), ramp(-20, 20, 0), axis=0).unrandom()


def _contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_rows(cell, "rows", (19, 37)))
    yield from in_layouts(_rows(cell, "columns", (19, 37), axis=0))
    yield case("rank-5", Input(cell.dtype, RANK_5, LOGITS, "scrambled"), axis=3)
    yield from in_fast_layouts(_rows(cell, "round", (2, 3, 1024)))
    yield from in_fast_layouts(_rows(cell, "square", (32, 32)))
    yield from in_fast_layouts(_rows(cell, "vector", (4096,)))


def _overflow(cell: Cell) -> Cases:
    fills = {
        "far-above-zero": normal(3, 1000),
        "far-below-zero": normal(3, -1000),
        "spread-out": normal(60),
        "extremes": among(extremes(cell.dtype)),
        "all-least": constant(min(extremes(cell.dtype))),
        "late-maximum": planted(noise, (-1, -1), 1000),
    }
    for name, fill in fills.items():
        yield _rows(cell, name, (5, 131), fill)
        yield _rows(cell, f"{name}-down", (67, 19), fill, axis=0)
        yield _rows(cell, f"{name}-short", (5, 8), fill)
        yield _rows(cell, f"{name}-long", (1, 8192), fill)


def _long_special_rows(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    """Rows so long that a kernel splits them, in which whole parts are masked."""
    rows = LOGITS(rng, shape, dtype)
    rows[0, :-5] = rows[1, 5:] = rows[2] = rows[3] = -inf
    rows[3, -2] = rows[4, -2] = nan
    rows[5, -2] = inf
    return rows


def _special(cell: Cell) -> Cases:
    fills = {
        "some-masked": sprinkled(LOGITS, (-inf,), 0.5),
        "masked-row": planted(LOGITS, 1, -inf),
        "masked-column": planted(LOGITS, (..., 1), -inf),
        "masked-start": planted(LOGITS, (..., slice(-2)), -inf),
        "nan-and-inf": sprinkled(LOGITS, (nan, inf), 0.008),
        "nan-among-masked": planted(constant(-inf), (1, 3), nan),
    }
    for name, fill in fills.items():
        yield _rows(cell, name, (19, 131), fill)
        yield _rows(cell, f"{name}-down", (19, 37), fill, axis=0)
    yield _rows(cell, "long-masked-and-nan", (6, 8209), _long_special_rows)
    yield _rows(cell, "specials", (131, 2), among(specials(cell.dtype)))
    yield _rows(cell, "no-rows", (0, 5))


def _errors(cell: Cell) -> Cases:
    yield _rows(cell, "bad-axis", (3, 4), axis=2).raises(ValueError)
    for refused in other_dtypes(cell, FLOATS):
        yield case(refused, Input(refused, (3,))).raises(TypeError)


def _gradient_cases(cell: Cell) -> Cases:
    yield case("rows", Input(cell.dtype, (2, 7), normal(2)))
    yield case("columns", Input(cell.dtype, (3, 3), normal(2), "transposed"), axis=0)
    yield case("tiled", Input(cell.dtype, TILED, normal(2))).large()
    yield case("tiled-columns", Input(cell.dtype, (131, 35), normal(2)), axis=0).large()
    yield case("long-rows", Input(cell.dtype, (2, 4099))).leaning()
    if cell.op == "softmax":
        masked = planted(planted(normal(2), 1, -inf), (0, 2), -inf)
        yield case("masked", Input(cell.dtype, (2, 4), masked))


def through_weights(weights: Bounded, pulls: Array, axis: int, c: Growth, terms: int = 0) -> Array:
    """The error of `y * (p - sum(y * p))`, where each p is of the size `pulls` and has `terms`."""
    y, of_y = weights.value, weights.error(c)
    size = pulls + np.sum(y * pulls, axis, keepdims=True)
    roundings = (c(y.shape[axis]) + c(terms) + 3) * unit(weights.dtype)
    return np.asarray((of_y + roundings * y) * size + y * np.sum(of_y * pulls, axis, keepdims=True))


def _of_softmax(g: Array, x: Array, axis: int = -1) -> ExtraErrors:
    weights = softmax(x, axis)
    return [(x, lambda c: through_weights(weights, np.abs(wide(g)), axis, c))]


def _of_log_softmax(g: Array, x: Array, axis: int = -1) -> ExtraErrors:
    """`g - y * sum(g)`, where y may be taken as the exponential of the result."""
    logs, pulls, u = log_softmax(x, axis), np.abs(wide(g)), unit(name_of(x))
    shared = np.exp(logs.value) * pulls.sum(axis, keepdims=True)
    roundings = K["exp"] + 2
    return [(x, lambda c: shared * (logs.error(c) + (c(x.shape[axis]) + roundings) * u))]


def _fuzz(draft: Draft) -> Case:
    shape, _ = draft.shape(ranks=SOME_AXES)
    axis = draft.axis(len(shape))
    return draft.bounded(case("", draft.tensor("x", shape, values.LOGITS), axis=axis))


_CHECKS = checks(_values, _contiguity, _overflow, _special, _errors)


CONTRACTS = (
    Contract(
        "softmax",
        FLOATS,
        softmax,
        _CHECKS,
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, cancellation=_of_softmax),
        formulas=[_divided_softmax, _plain_softmax, _softmax_with_its_own_backward],
    ),
    Contract(
        "log_softmax",
        FLOATS,
        log_softmax,
        _CHECKS,
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, 2, cancellation=_of_log_softmax),
        formulas=LOG_SOFTMAX_FORMULAS,
    ),
)
