"""Adds an adapter's update to its base's weights, a tensor at a time."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.models.adapters import Adapter
from tensorproof.models.conversion import write_folder
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.source import Name

# Rounding has erased much of an update if less of it is left, or if its error is larger.
LEAST_KEPT, MOST_ERROR = 0.9, 0.5


@dataclass
class Survival:
    """What rounding left of the update, as sums over every adapted weight."""

    dtypes: set[tp.DType] = field(default_factory=set)
    _update: float = 0.0
    _along: float = 0.0
    _error: float = 0.0

    def add(self, update: tp.Tensor, before: tp.Tensor, after: tp.Tensor) -> None:
        self.dtypes.add(after.dtype)
        made = tp.cast(after, before.dtype) - before
        error = made - update
        self._update += tp.sum(update * update).item()
        self._along += tp.sum(made * update).item()
        self._error += tp.sum(error * error).item()

    @property
    def kept(self) -> float:
        """The projection of the change that was made on the one that was meant."""
        return self._along / self._update if self._update else 1.0

    @property
    def error(self) -> float:
        """The norm of their difference, over that of the one that was meant."""
        return math.sqrt(self._error / self._update) if self._update else 0.0

    @property
    def is_poor(self) -> bool:
        return self.kept < LEAST_KEPT or self.error > MOST_ERROR


def merge(model: Name, name: Name, out: Path, dtype: tp.DType | None, device: str) -> Survival:
    """Write a Hugging Face folder of `model` with the adapter `name` in its weights."""
    base = open_checkpoint(model)
    adapter, survival = Adapter(name, base), Survival()
    by_parameter: dict[str, list[str]] = {}
    for module in adapter.adapted:
        by_parameter.setdefault(f"{adapter.modules[module].layer}.weight", []).append(module)

    def updated(parameter: str, weight: tp.Tensor) -> tp.Tensor:
        """Still wide: the writer rounds it."""
        if parameter not in by_parameter:
            return weight
        wide = tp.float64 if tp.float64 in (weight.dtype, dtype) else tp.float32
        merged = tp.Variable(tp.cast(weight, wide))
        for module in by_parameter[parameter]:
            rows = adapter.modules[module].piece.rows
            down, up = adapter.factors(module, device, wide)
            before, update = tp.cast(weight[rows], wide), up @ down
            after = before + update
            survival.add(update, before, tp.cast(after, dtype or weight.dtype))
            merged.write(after, rows.start)
        return merged.value

    # An update to a tied head must not reach the embedding.
    untie = "head.weight" in by_parameter
    write_folder(base, out, dtype=dtype, device=device, change=updated, untie=untie)
    return survival
