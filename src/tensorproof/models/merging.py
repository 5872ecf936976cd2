"""Adds an adapter's update to its base's weights, a tensor at a time."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.models import weights
from tensorproof.models.adapters import Adapter
from tensorproof.models.checkpoint import converted
from tensorproof.models.families.family import Piece
from tensorproof.models.folder import FolderCheckpoint
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.saving import (
    Entry,
    copy_companions,
    new_folder,
    require_vacant,
    write_safetensors,
)
from tensorproof.models.source import CONFIG_FILE, Name
from tensorproof.models.tensor_files import CHUNK_ELEMENTS, FLOAT_DTYPES, WEIGHTS_FILE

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


def merge(model: Name, adapter: Name, out: Path, dtype: tp.DType | None, device: str) -> Survival:
    """Write a Hugging Face folder. Without `dtype`, each tensor has the base's."""
    require_vacant(out)
    base = open_checkpoint(model)
    if not isinstance(base, FolderCheckpoint):
        raise ValueError(
            f"{base.name} is not a Hugging Face folder; make one with `tensorproof convert`"
        )
    merger = _Merger(base, Adapter(adapter, base), dtype, device)
    entries = merger.entries()
    settings = dict(base.settings.values, tie_word_embeddings=merger.config.tied_head)
    settings.pop("quantization_config", None)
    # transformers loads in the dtype that this names, and would round again to a narrower one.
    widest = max((e.dtype for e in entries if len(e.shape) == 2), key=lambda dtype: dtype.itemsize)
    settings |= dict.fromkeys(settings.keys() & {"torch_dtype"} | {"dtype"}, widest.name)
    with new_folder(out) as draft:
        write_safetensors(draft / WEIGHTS_FILE, entries)
        (draft / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        copy_companions(base.source, draft)
    return merger.survival


class _Merger:
    def __init__(
        self, base: FolderCheckpoint, adapter: Adapter, dtype: tp.DType | None, device: str
    ) -> None:
        self._base, self._adapter, self._dtype, self._device = base, adapter, dtype, device
        self.survival = Survival()
        # An update to a tied head must not reach the embedding, so the two come apart.
        changes_head = any(adapter.modules[name].layer == "head" for name in adapter.adapted)
        self.config = replace(base.config, tied_head=base.config.tied_head and not changes_head)
        self._read = lru_cache(maxsize=1)(base.read)  # A parameter's pieces come in a row.

    def entries(self) -> list[Entry]:
        base, entries = self._base, []
        stored = {name: FLOAT_DTYPES.get(t.dtype_code) for name, t in base.tensors.items()}
        for parameter, pieces in base.family.pieces(self.config).items():
            source = parameter if parameter in base.pieces else "tokens.weight"
            kinds = {stored.get(piece.name) for piece in base.pieces[source]}
            # float32 holds a quantized weight, and any mixture of the narrower dtypes.
            held = next(iter(kinds)) if len(kinds) == 1 else None
            held = held or (tp.float64 if tp.float64 in kinds else tp.float32)
            dtype = self._dtype or held
            for piece in pieces:
                rows = partial(self._rows, source, piece, held, dtype)
                name = base.family.full_name(piece.name)
                entries.append(Entry(name, piece.stored_shape, dtype, rows))
        return entries

    def _rows(
        self, parameter: str, piece: Piece, held: tp.DType, dtype: tp.DType
    ) -> Iterator[tp.Tensor]:
        weight = self._read(parameter, self._device, held)
        wide = tp.float64 if tp.float64 in (held, dtype) else tp.float32
        module = self._base.family.full_name(piece.name).removesuffix(".weight")
        factors = None
        if module in self._adapter.adapted:
            factors = self._adapter.factors(module, self._device, wide)
        count = piece.shape[0]
        step = count if piece.transposed else max(1, CHUNK_ELEMENTS // math.prod(piece.shape[1:]))
        for start in range(0, count, step):
            stop = min(start + step, count)
            before = _dense(weight, piece.rows.start + start, piece.rows.start + stop, wide)
            if factors is None:
                after = converted(before, dtype, piece.name)
            else:
                update = factors.up[start:stop] @ factors.down
                after = converted(before + update, dtype, piece.name)
                self.survival.add(update, before, after)
            yield after.T if piece.transposed else after


def _dense(weight: weights.Weight, start: int, stop: int, dtype: tp.DType) -> tp.Tensor:
    """Rows of a weight in any form."""
    runs = []
    for part in weights.parts_of(weight):
        first = weights.tensors_of(part)[0]
        count = first.shape[0]
        if max(start, 0) < min(stop, count):
            ids = tp.arange(max(start, 0), min(stop, count), device=first.device)
            runs.append(weights.rows(part, ids, dtype))
        start, stop = start - count, stop - count
    return runs[0] if len(runs) == 1 else tp.concat(runs)
