"""cross_entropy and its backward op, for every dtype of the targets."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import inf, nan

import numpy as np

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.backward import (
    as_in_backward,
    backward_of,
    every_index,
    fuzz_backward,
    stray_indices,
    unfit_gradients,
    with_gradient,
)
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
    PAST_A_GRID,
    Fill,
    among,
    constant,
    extremes,
    integers,
    noise,
    normal,
    planted,
    ramp,
    sprinkled,
    uniform,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    SIGNED,
    WIDE_RANGE,
    Array,
    Shape,
    Values,
    bit_width,
    limits,
    name_of,
    python_integers,
    wide,
)
from tensorproof.conformance.contracts.common.intervals import Interval
from tensorproof.conformance.contracts.softmax import (
    LOG_SOFTMAX_FORMULAS,
    LOGITS,
    log_softmax,
    softmax,
)

_LOGITS_AT_ONCE = 1 << 20


def _cross_entropy(
    logits: Array, targets: Array, ignore_index: int = -100, reduction: str = "mean"
) -> Bounded:
    dtype, classes = name_of(logits), logits.shape[-1]
    counted = np.asarray(python_integers(targets) != ignore_index, bool)
    where = np.where(counted, targets.astype(np.int64), 0).reshape(-1, 1)
    rows, step = logits.reshape(targets.size, classes), _LOGITS_AT_ONCE // max(classes, 1) or 1

    # A long batch is worked out again for each bound, since its float64 terms are too many to keep.
    @lru_cache(maxsize=1)
    def log_weights(start: int) -> Bounded:
        return log_softmax(rows[start : start + step])

    def at_targets(part: Callable[[Bounded], Values]) -> Array:
        found = np.zeros(where.shape)
        for start in range(0, len(rows), step):
            block = slice(start, start + step)
            found[block] = np.take_along_axis(np.asarray(part(log_weights(start))), where[block], 1)
        return np.where(counted, found.reshape(targets.shape), 0.0)

    def row_errors(c: Growth) -> Array:
        return at_targets(lambda block: block.error(c))

    losses = np.asarray(-at_targets(lambda block: block.value))
    if reduction == "none":
        return Bounded(losses, dtype, row_errors)
    count = int(counted.sum())
    share = 1 / max(count, 1) if reduction == "mean" else 1

    def error(c: Growth) -> Array:
        summing = (c(count) + K["mean"]) * unit(dtype) * np.abs(losses).sum()
        return np.asarray(share * (row_errors(c).sum() + summing))

    return Bounded(np.asarray(losses.sum() * share), dtype, error)


def _plain(
    log_softmax: Callable[[Interval], Interval],
    logits: Interval,
    targets: Array,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Interval:
    counted = np.asarray(python_integers(targets) != ignore_index, bool)[..., None]
    is_target = counted & (targets.astype(np.int64)[..., None] == np.arange(logits.shape[-1]))
    losses = -log_softmax(logits.where(counted)).view(
        lambda x: np.where(is_target, x, 0.0).sum(-1, keepdims=True), lambda g: g.where(is_target)
    )
    if reduction == "none":
        return losses
    return (
        losses.sum(None) / max(int(counted.sum()), 1) if reduction == "mean" else losses.sum(None)
    )


_FORMULAS = [partial(_plain, formula) for formula in LOG_SOFTMAX_FORMULAS]


def _call(
    cell: Cell,
    name: object,
    shape: Shape,
    fill: Fill = LOGITS,
    targets: Fill | None = None,
    **options: object,
) -> Case:
    assert cell.index_dtype is not None
    labels = Input(cell.index_dtype, shape[:-1], targets or integers(0, shape[-1] - 1))
    return case(name, Input(cell.dtype, shape, fill), labels, **options)


def _each_reduction(
    cell: Cell,
    name: str,
    shape: Shape,
    fill: Fill = LOGITS,
    targets: Fill | None = None,
    **options: object,
) -> Cases:
    for how in ("mean", "sum", "none"):
        yield _call(cell, f"{name}-{how}", shape, fill, targets, reduction=how, **options)


def _values(cell: Cell) -> Cases:
    for size in FEW_SIZES[1:]:
        yield _call(cell, size, (3, size), reduction="none")
    yield _call(cell, "one-row", (67,))
    yield from _each_reduction(cell, "batched", (3, 23, 19))
    yield from _each_reduction(cell, "class-ignored", (67, 5), ignore_index=2)
    if cell.index_dtype in SIGNED:
        padded = sprinkled(integers(0, 18), (-100,), 0.3)
        yield from _each_reduction(cell, "padded", (67, 19), targets=padded)
    if cell.index_dtype == "int64":
        yield _call(cell, "vocabulary", (6, 50_257), reduction="none")
        yield _call(cell, "many-rows", (20_011, 7))
        yield _call(cell, "past-a-grid", (PAST_A_GRID, 2), reduction="none")
        yield _call(cell, "rising", (1, 140_003), ramp(-20, 20), reduction="none").unrandom()


def _contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_call(cell, "3x5x19", (3, 5, 19), reduction="none"))


def _overflow(cell: Cell) -> Cases:
    assert cell.index_dtype is not None
    greatest = limits(cell.index_dtype)[1]
    yield _call(cell, "far-above-zero", (5, 67), normal(3, 1000), reduction="none")
    yield _call(cell, "improbable-targets", (19, 67), normal(300), reduction="none")
    yield from _each_reduction(cell, "total-past-65504", (259, 5), normal(2000))
    if cell.dtype in WIDE_RANGE and cell.index_dtype == "int64":
        for each in _each_reduction(cell, "losses-overflow", (19, 5), among(extremes(cell.dtype))):
            yield each.past_the_range()
    top = min(greatest, 2**16 - 1 if bit_width(cell.index_dtype) == 16 else 300)
    # As a byte, 156 is -100: the default ignore_index, which no unsigned target may match.
    high = among((top, top // 2 + 1, top - 99))
    yield _call(cell, "top-bit", (2 if top > 300 else 19, top + 1), noise, high, reduction="none")
    ignored = sprinkled(integers(0, 4), (greatest,), 0.5)
    yield _call(cell, "greatest-ignored", (19, 5), LOGITS, ignored, ignore_index=greatest)


def _special(cell: Cell) -> Cases:
    yield from _each_reduction(cell, "all-ignored", (5, 7), targets=constant(2), ignore_index=2)
    yield from _each_reduction(cell, "no-rows", (0, 7))
    poisoned, first_ignored = planted(LOGITS, 0, nan), planted(integers(0, 5), 0, 6)
    yield from _each_reduction(cell, "nan-ignored", (5, 7), poisoned, first_ignored, ignore_index=6)
    yield _call(cell, "some-masked", (19, 37), sprinkled(LOGITS, (-inf,), 0.3), reduction="none")
    yield _call(cell, "masked-row", (3, 37), planted(LOGITS, 1, -inf), reduction="none")
    yield _call(cell, "nan-and-inf", (19, 37), sprinkled(noise, (nan, inf), 0.02), reduction="none")


def _errors(cell: Cell) -> Cases:
    index = cell.index_dtype
    assert index is not None
    least, greatest = limits(index)
    bad = {5, greatest, *((-1, least) if index in SIGNED else (greatest - 99,))}
    for value in sorted(bad | {2**bits + 1 for bits in (8, 16, 32) if 2**bits < greatest}):
        targets = planted(integers(0, 4), -1, value)
        yield _call(cell, f"target_{value}", (7, 5), targets=targets).raises(IndexError, value)
    logits, labels = _call(cell, "sound", (7, 5)).inputs.args
    yield case("mismatch", logits, Input(index, (6,), constant(0))).raises(ValueError)
    yield case("unknown-reduction", logits, labels, reduction="median").raises(ValueError)
    yield case("integer-logits", Input("int32", (7, 5)), labels).raises(TypeError)
    for wrong in ("bool", "float32"):
        yield case(f"{wrong}-targets", logits, Input(wrong, (7,), constant(1))).raises(TypeError)


def _cross_entropy_backward(
    gradient: Array,
    logits: Array,
    targets: Array,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Bounded:
    dtype, weights = name_of(logits), softmax(logits)
    counted = np.asarray(python_integers(targets) != ignore_index, bool)[..., None]
    share = wide(gradient)[..., None] / (max(counted.sum(), 1) if reduction == "mean" else 1)
    excess = weights.value - (targets.astype(np.int64)[..., None] == np.arange(logits.shape[-1]))

    def error(c: Growth) -> Values:
        of_excess = weights.error(c) + 2 * K["divide"] * unit(dtype) * np.abs(excess)
        return np.where(counted, np.abs(share) * of_excess + 2 * c.underflow(dtype), 0.0)

    return Bounded(np.where(counted, share * excess, 0.0), dtype, error)


def _backward_call(
    cell: Cell,
    name: object,
    shape: Shape,
    fill: Fill = LOGITS,
    targets: Fill | None = None,
    **options: object,
) -> Case:
    result = shape[:-1] if options.get("reduction") == "none" else ()
    forward = _call(cell, name, shape, fill, targets, **options)
    return with_gradient(forward, Input(cell.dtype, result, uniform(0.5, 2)))


def _backward_values(cell: Cell) -> Cases:
    yield _backward_call(cell, "class-ignored", (3, 23, 5), ignore_index=2)
    if cell.index_dtype == "int64":
        padded = sprinkled(integers(0, 66), (-100,), 0.3)
        for how in ("mean", "sum", "none"):
            yield _backward_call(cell, f"padded-{how}", (19, 67), normal(3), padded, reduction=how)
        yield _backward_call(cell, "one-row", (129,))
        yield _backward_call(cell, "one-class", (3, 1))
        yield _backward_call(cell, "long-rows", (5, 4099), reduction="none")


def _backward_contiguity(cell: Cell) -> Cases:
    laid = [*in_layouts(_backward_call(cell, "3x5x19", (3, 5, 19), reduction="none"))]
    yield from laid if cell.index_dtype == "int64" else laid[-1:]


def _backward_overflow(cell: Cell) -> Cases:
    top = min(limits(str(cell.index_dtype))[1], 300)
    # As a byte, 156 is -100: the default ignore_index, which no unsigned target may match.
    yield _backward_call(cell, "top-bit", (7, top + 1), normal(3, 1000), among((top, top - 99)))
    if cell.index_dtype == "int64":
        yield _backward_call(cell, "spread-out", (5, 67), normal(300), reduction="none")
        yield _backward_call(cell, "count-past-65504", (66_001, 2))


def _backward_special(cell: Cell) -> Cases:
    poisoned, first_ignored = planted(noise, 0, nan), planted(integers(0, 5), 0, 6)
    yield _backward_call(cell, "nan-ignored", (5, 7), poisoned, first_ignored, ignore_index=6)
    if cell.index_dtype == "int64":
        yield _backward_call(cell, "all-ignored", (5, 7), noise, constant(2), ignore_index=2)
        yield _backward_call(cell, "no-rows", (0, 7))
        yield _backward_call(
            cell, "masked", (9, 37), planted(sprinkled(noise, (-inf,), 0.3), 1, -inf)
        )
        yield _backward_call(cell, "nan-and-inf", (19, 37), sprinkled(noise, (nan, inf), 0.02))


def _backward_errors(cell: Cell) -> Cases:
    yield from stray_indices(
        cell, lambda name, fill: _backward_call(cell, name, (7, 5), noise, fill)
    )
    yield from unfit_gradients(_backward_call(cell, "sound", (7, 5)))


def _gradient_cases(cell: Cell) -> Cases:
    logits, targets = Input(cell.dtype, (3, 4), normal(2)), given(str(cell.index_dtype), [3, 1, 0])
    for how in ("mean", "sum", "none") if cell.index_dtype == "int64" else ("mean",):
        yield case(f"one-ignored-{how}", logits, targets, ignore_index=1, reduction=how)
    if cell.index_dtype == "int64":
        yield _call(cell, "tiled", TILED, normal(2)).large()
        yield _call(
            cell, "tiled-ignored", (131, 35), normal(2), ignore_index=1, reduction="sum"
        ).large()
        yield _call(cell, "vocabulary", (2, 4099), normal(2), reduction="none").large()


def _fuzz(draft: Draft) -> Case:
    rows, (classes,) = draft.shape("classes", ranks=range(4), least=1)
    # A sum of losses must stay in range, which those of extreme logits would not.
    kinds = {name: fill for name, fill in values.LOGITS.items() if name != "extremes"}
    logits = draft.tensor("x", (*rows, classes), kinds)
    targets = draft.tensor("targets", rows, values.positions(classes), draft.cell.index_dtype)
    options: dict[str, object] = {
        "reduction": draft.choose.pick("reduction", ("none", "mean", "sum"))
    }
    if draft.choose.flag("ignores", 0.4):
        options["ignore_index"] = draft.choose.number("ignored", 0, min(classes - 1, 3))
    return case("", logits, targets, **options)


def _fuzz_backward(draft: Draft) -> Case:
    forward = _fuzz(draft)
    is_reduced = forward.inputs.kwargs["reduction"] != "none"
    return fuzz_backward(draft, forward, () if is_reduced else forward.inputs.args[1].shape)


CONTRACTS = (
    Contract(
        "cross_entropy",
        FLOATS,
        _cross_entropy,
        checks(_values, _contiguity, _overflow, _special, _errors),
        every_index,
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, cancellation=as_in_backward(_cross_entropy_backward)),
        formulas=_FORMULAS,
    ),
    Contract(
        "cross_entropy_backward",
        FLOATS,
        _cross_entropy_backward,
        checks(
            _backward_values,
            _backward_contiguity,
            _backward_overflow,
            _backward_special,
            _backward_errors,
        ),
        every_index,
        fuzz=_fuzz_backward,
        formulas=backward_of(_FORMULAS),
        audited=False,
    ),
)
