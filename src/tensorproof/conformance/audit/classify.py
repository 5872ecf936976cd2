"""From the contract's verdict on a case to a fair account of it."""

import re
from math import inf
from typing import NamedTuple

import numpy as np

from tensorproof.conformance.audit.adapter import Adapter, UnspelledError
from tensorproof.conformance.audit.causes import Cause
from tensorproof.conformance.audit.evidence import Evidence
from tensorproof.conformance.audit.symptoms import symptoms
from tensorproof.conformance.contracts.common.bounds import Measure
from tensorproof.conformance.contracts.common.dtypes import FLOATS, Mask, name_of
from tensorproof.conformance.matrix.judge import (
    GRAVEST_FIRST,
    UNREPEATABLE,
    Trial,
    Verdict,
    worst_position,
)

_LONGEST_MESSAGE = 160

_ACCEPTED = {
    IndexError: Cause(
        "differs",
        "an index out of range is not refused",
        "A negative index counts from the end, and others are clamped, wrapped or left undefined. "
        "The contract raises IndexError.",
    ),
    TypeError: Cause(
        "differs",
        "dtypes that the contract refuses are promoted or converted",
        "The library has its own rules for mixed dtypes, and for numbers that do not fit one.",
    ),
    ValueError: Cause(
        "differs",
        "shapes or axes that the contract refuses are accepted",
        "The library broadcasts them or gives them a meaning of its own.",
    ),
}
_UNREPEATABLE = Cause(
    "differs",
    "results change from run to run",
    "Two runs on the same inputs gave other bits. The library does not promise otherwise.",
)
_FEWER_RESULTS = Cause(
    "differs", "topk gives no indices", "It returns the values alone, and those are right."
)
_OTHER_FLOAT = Cause(
    "differs",
    "a result has another float dtype",
    "The library has its own rules of promotion. The values are right at the coarser dtype.",
)
_OTHER_INTEGER = Cause(
    "differs",
    "a result has another integer dtype",
    "The contract widens integer totals and positions to 64 bits, and the library has its own "
    "rule. The values are right modulo the width of its dtype.",
)


class Diagnosis(NamedTuple):
    """A cause, and for a number that is off, the evidence with the elements that show it."""

    cause: Cause
    evidence: Evidence | None = None
    measure: Measure | None = None

    @property
    def miss(self) -> float:
        """The worst error over its bound."""
        return inf if self.measure is None else float(self.measure.ratio.max())

    @property
    def worst(self) -> dict[int, int]:
        """The worst element's place along each axis, by the axis's length."""
        if self.measure is None:
            return {}
        return dict(zip(self.measure.ratio.shape, worst_position(self.measure.ratio), strict=True))


def diagnose(adapter: Adapter, trial: Trial, verdict: Verdict) -> Diagnosis | None:
    """None if the library did all that can be asked of it."""
    refusal = trial.case.refusal
    if verdict.failure is None:
        return None
    if verdict.error is not None:
        # Any error will do for bad input: its type and its wording are the library's affair.
        return None if refusal else Diagnosis(refused(adapter, trial, verdict.error))
    if refusal:
        return Diagnosis(_ACCEPTED[refusal.error])
    if verdict.failure.reason == UNREPEATABLE:
        return Diagnosis(_UNREPEATABLE)
    with np.errstate(all="ignore"):
        outputs = verdict.outputs
        found = [_examine(adapter, Evidence(trial, outputs, n)) for n in range(len(outputs))]
    if trial.varied and (forward := found[0]) and _is_far_off(forward):
        # The library computes another function, so its gradients are not those of the contract's.
        return forward
    # Other cells judge a gradient case's first result, so among equals a gradient speaks.
    if diagnoses := [*filter(None, reversed(found) if trial.varied else found)]:
        return min(diagnoses, key=lambda diagnosis: GRAVEST_FIRST.index(diagnosis.cause.status))
    if len(verdict.outputs) < len(trial.expected):
        return Diagnosis(_FEWER_RESULTS)
    reason = verdict.failure.reason
    return Diagnosis(Cause("wrong", f"{trial.cell.op}: {reason}", "The values are right."))


def _is_far_off(diagnosis: Diagnosis) -> bool:
    """By more than any rounding, flushing or sign of a zero accounts for."""
    if (e := diagnosis.evidence) is None:
        return False
    largest = np.abs(e.wanted[np.isfinite(e.wanted)]).max(initial=0.2)
    return not (e.has_shape and np.allclose(e.got, e.wanted, 0, largest / 20, equal_nan=True))


def refused(adapter: Adapter, trial: Trial, error: Exception) -> Cause:
    op = trial.cell.op
    if isinstance(error, UnspelledError):
        return error.cause
    for pattern, cause in adapter.refusals.items():
        if re.search(pattern, str(error)):
            return cause._replace(title=cause.title.format(op=op))
    line = str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE]
    # Sizes and dtypes vary from case to case while the cause stays the same.
    gist = re.sub(r"\w*\d+", "_", line)
    title = f"{'the gradient of ' * bool(trial.varied)}{op} is refused: {gist}"
    return Cause("missing", title, f"It raises {type(error).__name__}: {line}")


def _examine(adapter: Adapter, e: Evidence) -> Diagnosis | None:
    ratio, bound = e.measure
    off = ~(ratio <= 1)

    def showing(cause: Cause, elements: Mask) -> Diagnosis:
        return Diagnosis(cause, e, Measure(np.where(elements, ratio, 0.0), bound))

    if not off.any():
        if (dtype := name_of(e.output)) == e.expected.dtype:
            return None
        return Diagnosis(_OTHER_FLOAT if dtype in FLOATS else _OTHER_INTEGER)
    excused = None
    for convention in adapter.gradient_conventions if e.is_gradient else adapter.conventions:
        if e.op in convention.ops and (e.has_shape or convention.any_shape):
            if (covered := off & convention.covers(e)).any():
                excused, off = excused or showing(convention.cause, covered), off & ~covered
            if not off.any():
                return excused
    cause, elements = next((c, off & where) for c, where in symptoms(e) if (off & where).any())
    return showing(cause, elements)
