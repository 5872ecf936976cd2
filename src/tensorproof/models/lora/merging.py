"""Adds an adapter's update to its base's weights, a tensor at a time."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.formats.source import names_gguf
from tensorproof.models.lora.checkpoint import AdaptedCheckpoint
from tensorproof.models.quantization.conversion import write_folder
from tensorproof.models.quantization.gguf_conversion import write_gguf

MOST_ERROR = 0.1  # of the update's size


class _Rounding(NamedTuple):
    """What rounding did to one matrix's update, as sums over its weights."""

    dtype: tp.DType
    update: float  # of the squares of the change that was meant
    along: float  # of its products with the change that was made
    error: float  # of the squares of their difference

    @classmethod
    def of(cls, update: tp.Tensor, before: tp.Tensor, after: tp.Tensor) -> "_Rounding":
        # Scaled, since the squares of a small update would underflow and pass for no update.
        peak = tp.max(tp.abs(update)).item() or 1.0
        made, meant = (tp.cast(after, before.dtype) - before) / peak, update / peak
        error = made - meant
        terms = meant * meant, made * meant, error * error
        return cls(after.dtype, *(tp.sum(term).item() * peak * peak for term in terms))


@dataclass(frozen=True)
class MergeReport:
    """What rounding left of the update."""

    dtypes: frozenset[tp.DType]
    kept: float  # the projection of the change that was made on the one that was meant
    error: float  # the norm of their difference, over that of the one that was meant
    is_widened: bool  # because the base's own dtype did not hold it

    @classmethod
    def of(cls, roundings: Iterable[_Rounding], is_widened: bool = False) -> "MergeReport":
        dtypes, *sums = zip(*roundings, strict=True)
        update, along, error = map(sum, sums)
        figures = (along / update, math.sqrt(error / update)) if update else (1.0, 0.0)
        return cls(frozenset(dtypes), *figures, is_widened)

    @property
    def is_whole(self) -> bool:
        return self.error <= MOST_ERROR


class _RoundedAwayError(ValueError):
    pass


def write_merged(
    adapted: AdaptedCheckpoint, out: Path, dtype: tp.DType | None, device: str
) -> MergeReport:
    """Write a Hugging Face folder or a GGUF file of the base, with the adapter in its weights.

    Without `dtype`, the weights keep their own if it holds the update, and are widened if not.
    """
    if dtype is not None:
        return MergeReport.of(_write(adapted, out, dtype, device, must_hold=False))
    stored = {adapted.base.stored_dtype(name) for name in adapted.base.tensors}
    # A try ends at the first matrix that fails, so it costs less than a pass to measure them all.
    with suppress(_RoundedAwayError):
        return MergeReport.of(_write(adapted, out, None, device))
    if tp.float64 not in stored and stored != {tp.float32}:
        with suppress(_RoundedAwayError):
            return MergeReport.of(_write(adapted, out, tp.float32, device), is_widened=True)
    return MergeReport.of(_write(adapted, out, tp.float64, device), is_widened=True)


def _write(
    adapted: AdaptedCheckpoint,
    out: Path,
    dtype: tp.DType | None,
    device: str,
    must_hold: bool = True,
) -> Iterable[_Rounding]:
    base, adapter = adapted.base, adapted.adapter
    roundings: dict[str, _Rounding] = {}

    def require_held(parts: Iterable[_Rounding]) -> None:
        if must_hold and not MergeReport.of(parts).is_whole:
            raise _RoundedAwayError(
                f"the update of {adapter.name} is too small beside the weights of {base.name} "
                "for any dtype to hold it; to merge it all the same, give `dtype=`"
            )

    def updated(name: str, weight: tp.Tensor) -> tp.Tensor:
        """Still wide: the writer rounds it."""
        if (module := name.removesuffix(".weight")) not in adapter.adapted:
            return weight
        wide = tp.float64 if tp.float64 in (weight.dtype, dtype) else tp.float32
        down, up = adapter.factors(module, device, wide)
        before, update = tp.cast(weight, wide), up @ down
        if not tp.all(tp.isfinite(after := before + update)):
            raise ValueError(f"with the update of {adapter.name}, {module} holds NaN or inf")
        held = dtype or weight.dtype
        roundings[module] = _Rounding.of(update, before, tp.cast(after, held))
        # 16 bits must hold each matrix's update, or a large one would hide the loss of the
        # rest. But one that has hardly learnt is no reason for a model in float64.
        if held.itemsize == 2:
            require_held([roundings[module]])
        return after

    def finish(draft: Path) -> None:
        require_held(roundings.values())
        if not names_gguf(out):
            adapted.overlay_companions(draft)

    untie = adapter.tied_weights()  # An update to a tied head must not reach the embedding.
    write = partial(write_gguf, texts=adapted) if names_gguf(out) else write_folder
    write(base, out, dtype=dtype, device=device, change=updated, untie=untie, finish=finish)
    return roundings.values()
