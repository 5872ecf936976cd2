"""Where a model's numbers grow too large, or part from those of a reference run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorproof import kernels as tp
from tensorproof.kernels.dtypes import largest_finite
from tensorproof.models.gpt import GPT
from tensorproof.models.tracing.watcher import Place, is_finite, watch

FLOAT16_LIMIT = largest_finite(tp.float16)


@dataclass(frozen=True)
class Row:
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
    rows: list[Row]
    kl: float | None
    """Of the next token's distribution from the reference's, as a mean over the positions."""
    agreement: float | None
    """The share of the positions at which both runs find the same token likeliest."""

    @property
    def first_overflow(self) -> Row | None:
        return next((row for row in self.rows if row.fault_op), None)

    @property
    def first_past_float16(self) -> Row | None:
        return next((row for row in self.rows if row.largest > FLOAT16_LIMIT), None)

    def first_divergence(self, tolerance: float) -> Row | None:
        return next((row for row in self.rows if row.error is None or row.error > tolerance), None)


def in_float64(gpt: GPT) -> GPT:
    """The same matrices under float64 activations. Widening them would add memory and no digit."""
    parameters = {
        name: tp.cast(x, tp.float64) if isinstance(x, tp.Tensor) and x.ndim == 1 else x
        for name, x in gpt.parameters.items()
    }
    return GPT(gpt.config, parameters, dtype=tp.float64, compute=tp.float64)


def trace(gpt: GPT, reference: GPT, ids: Sequence[int], imitate: tp.DType | None = None) -> Trace:
    """With `imitate`, every result of `gpt` is rounded to that dtype, attention's scores too."""
    places, wanted = watch(gpt, ids, imitate), watch(reference, ids, None)

    def pair(path: tuple[str, ...]) -> tuple[tp.Tensor, tp.Tensor] | None:
        if places[path].fault_op or not is_finite(wanted[path].result):
            return None
        ours, theirs = places[path].result.to(reference.device), wanted[path].result
        return tp.cast(ours, tp.float64), tp.cast(theirs, tp.float64)

    rows = [_row(path, place, pair(path)) for path, place in places.items()]
    if (logits := pair(("head",))) is None:
        return Trace(rows, None, None)
    ours, theirs = map(tp.log_softmax, logits)
    kl = tp.mean(tp.sum(tp.exp(theirs) * (theirs - ours), axis=-1))
    same = tp.argmax(ours, axis=-1) == tp.argmax(theirs, axis=-1)
    return Trace(rows, max(float(kl.item()), 0.0), tp.sum(same).item() / same.size)


def _row(path: tuple[str, ...], place: Place, pair: tuple[tp.Tensor, tp.Tensor] | None) -> Row:
    error = None
    if pair is not None:
        ours, theirs = pair
        size = _norm(theirs) or _norm(ours)
        error = _norm(ours - theirs) / size if size else 0.0
    name = " ".join(path) + " output" * (len(path) == 1 and path[0].startswith("block"))
    return Row(
        name, place.largest, place.largest_op, error, place.fault_op, place.fault_in_operands
    )


def _norm(x: tp.Tensor) -> float:
    return math.sqrt(tp.sum(x * x).item())
