"""softmax, log_softmax and cross_entropy."""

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
    other_dtypes,
)
from tensorproof.conformance.contracts.common.data import (
    FEW_SIZES,
    LARGE,
    PAST_A_GRID,
    PAST_A_SPLIT,
    RANK_5,
    SIZES,
    Fill,
    among,
    constant,
    extremes,
    integers,
    noise,
    normal,
    planted,
    ramp,
    specials,
    sprinkled,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    INTEGERS,
    SIGNED,
    WIDE_RANGE,
    Array,
    Shape,
    bit_width,
    limits,
    name_of,
    python_integers,
    wide,
)
from tensorproof.conformance.contracts.common.statistics import Exponentials

_LOGITS = normal(3)


def _softmax(x: Array, axis: int = -1) -> Bounded:
    dtype = name_of(x)
    terms = Exponentials(wide(x).swapaxes(axis, -1), dtype)

    def error(c: Growth) -> Any:
        relative = terms.term_error + terms.total_error(c) + K["divide"] * unit(dtype)
        return (terms.weights * relative + 2 * c.underflow(dtype)).swapaxes(axis, -1)

    return Bounded(terms.weights.swapaxes(axis, -1), dtype, error)


def _log_softmax(x: Array, axis: int = -1) -> Bounded:
    dtype = name_of(x)
    terms = Exponentials(wide(x).swapaxes(axis, -1), dtype)
    value = np.where(terms.masked, -inf, terms.shifted - terms.log_total)

    def error(c: Growth) -> Any:
        return (terms.log_error(c) + 2 * unit(dtype) * np.abs(value)).swapaxes(axis, -1)

    return Bounded(value.swapaxes(axis, -1), dtype, error)


def _cross_entropy(
    logits: Array, targets: Array, ignore_index: int = -100, reduction: str = "mean"
) -> Bounded:
    dtype, log_weights = name_of(logits), _log_softmax(logits)
    counted = np.asarray(python_integers(targets) != ignore_index, bool)
    where = np.where(counted, targets.astype(np.int64), 0)[..., None]

    def at_targets(array: Array) -> Array:
        return np.where(counted, np.take_along_axis(array, where, -1)[..., 0], 0.0)

    losses = np.asarray(-at_targets(log_weights.value))
    if reduction == "none":
        return Bounded(losses, dtype, lambda c: at_targets(log_weights.error(c)))
    count = int(counted.sum())
    share = 1 / max(count, 1) if reduction == "mean" else 1

    def error(c: Growth) -> Any:
        summing = (c(count) + K["mean"]) * unit(dtype) * np.abs(losses).sum()
        return share * (at_targets(log_weights.error(c)).sum() + summing)

    return Bounded(np.asarray(losses.sum() * share), dtype, error)


def _rows(cell: Cell, name: object, shape: Shape, fill: Fill = _LOGITS, axis: int = -1) -> Case:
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
    yield case("rank-5", Input(cell.dtype, RANK_5, _LOGITS, "scrambled"), axis=3)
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
    rows = _LOGITS(rng, shape, dtype)
    rows[0, :-5] = rows[1, 5:] = rows[2] = rows[3] = -inf
    rows[3, -2] = rows[4, -2] = nan
    rows[5, -2] = inf
    return rows


def _special(cell: Cell) -> Cases:
    fills = {
        "some-masked": sprinkled(_LOGITS, (-inf,), 0.5),
        "masked-row": planted(_LOGITS, 1, -inf),
        "masked-column": planted(_LOGITS, (..., 1), -inf),
        "masked-start": planted(_LOGITS, (..., slice(-2)), -inf),
        "nan-and-inf": sprinkled(_LOGITS, (nan, inf), 0.008),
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


def _loss(
    cell: Cell,
    name: object,
    shape: Shape,
    fill: Fill = _LOGITS,
    targets: Fill | None = None,
    **options: Any,
) -> Case:
    assert cell.index_dtype is not None
    labels = Input(cell.index_dtype, shape[:-1], targets or integers(0, shape[-1] - 1))
    return case(name, Input(cell.dtype, shape, fill), labels, **options)


def _each_reduction(
    cell: Cell,
    name: str,
    shape: Shape,
    fill: Fill = _LOGITS,
    targets: Fill | None = None,
    **options: Any,
) -> Cases:
    for how in ("mean", "sum", "none"):
        yield _loss(cell, f"{name}-{how}", shape, fill, targets, reduction=how, **options)


def _loss_values(cell: Cell) -> Cases:
    for size in FEW_SIZES[1:]:
        yield _loss(cell, size, (3, size), reduction="none")
    yield _loss(cell, "one-row", (67,))
    yield from _each_reduction(cell, "batched", (3, 23, 19))
    yield from _each_reduction(cell, "class-ignored", (67, 5), ignore_index=2)
    if cell.index_dtype in SIGNED:
        padded = sprinkled(integers(0, 18), (-100,), 0.3)
        yield from _each_reduction(cell, "padded", (67, 19), targets=padded)
    if cell.index_dtype == "int64":
        yield _loss(cell, "vocabulary", (6, 50_257), reduction="none")
        yield _loss(cell, "many-rows", (20_011, 7))
        yield _loss(cell, "past-a-grid", (PAST_A_GRID, 2), reduction="none")
        yield _loss(cell, "rising", (1, 140_003), ramp(-20, 20), reduction="none").unrandom()


def _loss_contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_loss(cell, "3x5x19", (3, 5, 19), reduction="none"))


def _loss_overflow(cell: Cell) -> Cases:
    assert cell.index_dtype is not None
    greatest = limits(cell.index_dtype)[1]
    yield _loss(cell, "far-above-zero", (5, 67), normal(3, 1000), reduction="none")
    yield _loss(cell, "improbable-targets", (19, 67), normal(300), reduction="none")
    yield from _each_reduction(cell, "total-past-65504", (259, 5), normal(2000))
    if cell.dtype in WIDE_RANGE and cell.index_dtype == "int64":
        for each in _each_reduction(cell, "losses-overflow", (19, 5), among(extremes(cell.dtype))):
            yield each.past_the_range()
    top = min(greatest, 2**16 - 1 if bit_width(cell.index_dtype) == 16 else 300)
    # As a byte, 156 is -100: the default ignore_index, which no unsigned target may match.
    high = among((top, top // 2 + 1, top - 99))
    yield _loss(cell, "top-bit", (2 if top > 300 else 19, top + 1), noise, high, reduction="none")
    ignored = sprinkled(integers(0, 4), (greatest,), 0.5)
    yield _loss(cell, "greatest-ignored", (19, 5), _LOGITS, ignored, ignore_index=greatest)


def _loss_special(cell: Cell) -> Cases:
    yield from _each_reduction(cell, "all-ignored", (5, 7), targets=constant(2), ignore_index=2)
    yield from _each_reduction(cell, "no-rows", (0, 7))
    poisoned, first_ignored = planted(_LOGITS, 0, nan), planted(integers(0, 5), 0, 6)
    yield from _each_reduction(cell, "nan-ignored", (5, 7), poisoned, first_ignored, ignore_index=6)
    yield _loss(cell, "some-masked", (19, 37), sprinkled(_LOGITS, (-inf,), 0.3), reduction="none")
    yield _loss(cell, "masked-row", (3, 37), planted(_LOGITS, 1, -inf), reduction="none")
    yield _loss(cell, "nan-and-inf", (19, 37), sprinkled(noise, (nan, inf), 0.02), reduction="none")


def _loss_errors(cell: Cell) -> Cases:
    index = cell.index_dtype
    assert index is not None
    least, greatest = limits(index)
    bad = {5, greatest, *((-1, least) if index in SIGNED else (greatest - 99,))}
    for value in sorted(bad | {2**bits + 1 for bits in (8, 16, 32) if 2**bits < greatest}):
        targets = planted(integers(0, 4), -1, value)
        yield _loss(cell, f"target_{value}", (7, 5), targets=targets).raises(IndexError, value)
    logits, labels = _loss(cell, "sound", (7, 5)).inputs.args
    yield case("mismatch", logits, Input(index, (6,), constant(0))).raises(ValueError)
    yield case("unknown-reduction", logits, labels, reduction="median").raises(ValueError)
    yield case("integer-logits", Input("int32", (7, 5)), labels).raises(TypeError)
    for wrong in ("bool", "float32"):
        yield case(f"{wrong}-targets", logits, Input(wrong, (7,), constant(1))).raises(TypeError)


_SOFTMAX_CHECKS = checks(_values, _contiguity, _overflow, _special, _errors)

CONTRACTS = (
    Contract("softmax", FLOATS, _softmax, _SOFTMAX_CHECKS),
    Contract("log_softmax", FLOATS, _log_softmax, _SOFTMAX_CHECKS),
    Contract(
        "cross_entropy",
        FLOATS,
        _cross_entropy,
        checks(_loss_values, _loss_contiguity, _loss_overflow, _loss_special, _loss_errors),
        lambda dtype: [Variant(index_dtype=index) for index in INTEGERS],
    ),
)
