"""Where a model's numbers grow too large, or part from those of a reference run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorproof import kernels as tp
from tensorproof.kernels.dtypes import largest_finite
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.tracing.watcher import Place, is_finite, watch

FLOAT16_LIMIT = largest_finite(tp.float16)


@dataclass(frozen=True)
class TraceRow:
    place: str
    largest: float
    largest_op: str | None
    error: float | None
    """Relative to the reference, in the 2-norm. None if either run is not finite here."""
    fault_op: str | None
    """The first op here to give NaN or inf."""
    fault_in_operands: bool

    @property
    def headroom(self) -> float | None:
        return FLOAT16_LIMIT / self.largest if self.largest else None


@dataclass(frozen=True)
class Trace:
    rows: list[TraceRow]
    kl: float | None
    """Of the next token's distribution from the reference's, as a mean over the positions."""
    agreement: float | None
    """The share of the positions at which both runs find the same token likeliest."""

    @property
    def first_overflow(self) -> TraceRow | None:
        return next((row for row in self.rows if row.fault_op), None)

    @property
    def first_past_float16(self) -> TraceRow | None:
        return next((row for row in self.rows if row.largest > FLOAT16_LIMIT), None)

    def first_divergence(self, tolerance: float) -> TraceRow | None:
        return next((row for row in self.rows if row.error is None or row.error > tolerance), None)


def trace(
    model: LanguageModel,
    reference: LanguageModel,
    ids: Sequence[int],
    imitate: tp.DType | None = None,
) -> Trace:
    """With `imitate`, every result of `model` is rounded to that dtype, attention's scores too."""
    (places, logits), (wanted, true_logits) = (
        watch(model, ids, imitate),
        watch(reference, ids, None),
    )

    def widened(ours: tp.Tensor, theirs: tp.Tensor) -> tuple[tp.Tensor, tp.Tensor]:
        return tp.cast(ours.to(theirs.device), tp.float64), tp.cast(theirs, tp.float64)

    def pair(path: tuple[str, ...]) -> tuple[tp.Tensor, tp.Tensor] | None:
        if places[path].fault_op or not is_finite(wanted[path].result):
            return None
        return widened(places[path].result, wanted[path].result)

    rows = [_row(path, place, pair(path)) for path, place in places.items() if path in wanted]
    if not (is_finite(logits) and is_finite(true_logits)):
        return Trace(rows, None, None)
    ours, theirs = map(tp.log_softmax, widened(logits, true_logits))
    kl = tp.mean(tp.sum(tp.exp(theirs) * (theirs - ours), axis=-1))
    same = tp.argmax(ours, axis=-1) == tp.argmax(theirs, axis=-1)
    return Trace(rows, max(float(kl.item()), 0.0), tp.sum(same).item() / same.size)


def _row(path: tuple[str, ...], place: Place, pair: tuple[tp.Tensor, tp.Tensor] | None) -> TraceRow:
    error = None
    if pair is not None:
        ours, theirs = pair
        size = _norm(theirs) or _norm(ours)
        error = _norm(ours - theirs) / size if size else 0.0
    faults = place.fault_op, place.fault_in_operands
    return TraceRow(place_name(path), place.largest, place.largest_op, error, *faults)


def place_name(path: Sequence[str]) -> str:
    is_residual = len(path) == 1 and path[0].startswith("block ")
    return " ".join(path or ["model"]) + " output" * is_residual


def _norm(x: tp.Tensor) -> float:
    return math.sqrt(tp.sum(x * x).item())
