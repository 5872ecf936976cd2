"""Writes any checkpoint as a folder, quantized or in another dtype, a tensor at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tensorproof import kernels as tp
from tensorproof.files import new_folder
from tensorproof.lazy import cached_property
from tensorproof.models.config import Config
from tensorproof.models.families.family import Family, Piece
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.gguf.checkpoint import GgufCheckpoint
from tensorproof.models.formats.quantized_folder import (
    SECTION,
    packed_names,
    packed_shapes,
    section_for,
)
from tensorproof.models.formats.shards import WEIGHTS_FILE
from tensorproof.models.formats.source import CONFIG_FILE
from tensorproof.models.formats.tokenizer_files import copy_companions
from tensorproof.models.lora.checkpoint import AdaptedCheckpoint
from tensorproof.models.quantization.importance import measure_importance
from tensorproof.models.weights import dequantize
from tensorproof.nn.quantizer import GROUPS, SCALE_DTYPE, group_for, quantized_runs
from tensorproof.nn.state import converted
from tensorproof.serialization.reader import FLOAT_DTYPES
from tensorproof.serialization.writer import Entry, write_safetensors

Change = Callable[[str, tp.Tensor], tp.Tensor]
Progress = Callable[[int, int], None]


def bits_for(parameter: str, piece: Piece, tied_head: bool, bits: int | None) -> int | None:
    """The bits of a parameter's codes, or None if it stays in floats."""
    if bits is None or len(piece.shape) != 2 or group_for(piece.shape[1]) is None:
        return None
    if parameter == "positions.weight":  # of which a token reads one row
        return None
    # At 4 bits, the head alone can multiply the perplexity by twenty.
    return 8 if parameter == ("tokens.weight" if tied_head else "head.weight") else bits


def _writable(checkpoint: Checkpoint) -> FolderCheckpoint | GgufCheckpoint:
    if not isinstance(checkpoint, FolderCheckpoint | GgufCheckpoint):
        raise ValueError(f"{checkpoint.name} is of no family that a Hugging Face folder can hold")
    return checkpoint


def stored_dtypes(checkpoint: Checkpoint) -> dict[str, tp.DType]:
    """Each piece's dtype by its name, which is float32 for one that is quantized."""
    checkpoint = _writable(checkpoint)
    pieces = [piece for pieces in checkpoint.pieces.values() for piece in pieces]
    if isinstance(checkpoint, GgufCheckpoint):
        return {piece.name: checkpoint.float_dtype_of(piece) for piece in pieces}
    stored = ((piece.name, checkpoint.tensors.get(piece.name)) for piece in pieces)
    return {name: FLOAT_DTYPES[t.dtype_code] if t else tp.float32 for name, t in stored}


class _Writer:
    def __init__(
        self, checkpoint: FolderCheckpoint | GgufCheckpoint, device: str, change: Change | None
    ) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._stored = stored_dtypes(checkpoint)
        self._change = change
        self._parameter = lru_cache(maxsize=1)(self._read)
        # The file holds every tensor's codes before any scales, which are a ninth of it at most.
        self._scales: dict[str, tp.Tensor] = {}

    @cached_property
    def _importance(self) -> dict[str, tp.Tensor]:
        return measure_importance(self._checkpoint, self._device)

    def _source(self, parameter: str) -> str:
        """A head that is being untied begins as the embedding."""
        return parameter if parameter in self._checkpoint.pieces else "tokens.weight"

    def _read(self, parameter: str) -> tp.Tensor:
        source = self._source(parameter)
        dtypes = {self._stored[piece.name] for piece in self._checkpoint.pieces[source]}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        weight = dequantize(self._checkpoint.read(source, self._device, dtype))
        return self._change(parameter, weight) if self._change else weight

    def floats(self, parameter: str, piece: Piece, dtype: tp.DType) -> Iterator[tp.Tensor]:
        rows = self._parameter(parameter)[piece.rows]
        rows = rows.T if piece.transposed else rows
        step = max(1, 2**20 * rows.shape[0] // rows.size)
        for start in range(0, rows.shape[0], step):
            yield converted(rows[start : start + step], dtype, piece.name)

    def codes(self, parameter: str, piece: Piece, bits: int) -> Iterator[tp.Tensor]:
        # At 8 bits the error is too small to repay a pass through the model.
        importance = self._importance.get(parameter) if bits == 4 else None
        scales = []
        matrix = self._parameter(parameter)[piece.rows]
        for run in quantized_runs(matrix, bits, importance, piece.name):
            scales.append(run.scales)
            yield run.codes
        self._scales[piece.name] = tp.concat(scales)

    def scales(self, piece: Piece) -> Iterator[tp.Tensor]:
        yield self._scales.pop(piece.name)

    def entries(self, config: Config, bits: int | None, dtype: tp.DType | None) -> Iterator[Entry]:
        family: Family = self._checkpoint.family
        for parameter, pieces in family.pieces(config).items():
            own_bits = bits_for(parameter, pieces[0], config.tied_head, bits)
            sources = self._checkpoint.pieces[self._source(parameter)]
            for piece, source in zip(pieces, sources, strict=True):
                name = family.full_name(piece.name)
                if own_bits is None:
                    held = dtype or self._stored[source.name]
                    rows = partial(self.floats, parameter, piece, held)
                    yield Entry(name, piece.stored_shape, held, rows)
                    continue
                codes, scales = packed_names(name)
                shapes = packed_shapes(piece.shape, own_bits, group_for(piece.shape[1]) or 0)
                rows = partial(self.codes, parameter, piece, own_bits)
                yield Entry(codes, shapes[0], tp.uint32, rows)
                yield Entry(scales, shapes[1], SCALE_DTYPE, partial(self.scales, piece))


def _reporting(entries: list[Entry], progress: Progress) -> list[Entry]:
    done = 0

    def rows(entry: Entry) -> Iterator[tp.Tensor]:
        nonlocal done
        yield from entry.rows()
        done += 1
        progress(done, len(entries))

    return [entry._replace(rows=partial(rows, entry)) for entry in entries]


def _settings(
    checkpoint: FolderCheckpoint | GgufCheckpoint,
    entries: list[Entry],
    bits: int | None,
    is_copy: bool,
) -> dict[str, Any]:
    """transformers rounds every weight to the config's dtype, so that one must hold them all."""
    values = {key: value for key, value in checkpoint.settings.values.items() if key != SECTION}
    keys = [key for key in ("dtype", "torch_dtype") if key in values]
    if not (is_copy and any(values[key] for key in keys)):
        floats = {e.dtype for e in entries if not e.name.endswith((".codes", ".scales"))}
        wide = tp.float64 if tp.float64 in floats else tp.float32
        values |= dict.fromkeys(
            keys or ["dtype"], (floats.pop() if len(floats) == 1 else wide).name
        )
    return values if bits is None else values | {SECTION: section_for(bits)}


def write_folder(
    checkpoint: Checkpoint,
    path: Path,
    *,
    bits: int | None = None,
    dtype: tp.DType | None = None,
    device: str,
    change: Change | None = None,
    untie: bool = False,
    finish: Callable[[Path], None] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write the model to a new folder, with its tokenizer and chat template.

    With `bits` the matrices are quantized. Whatever is not has `dtype`, or else its own, or float32
    if it was quantized before. `change(name, floats)` may replace each parameter on its way.
    With `untie`, a tied head becomes a parameter of its own. `finish(draft)` comes last.
    An adapter comes along unmerged, so that rounding cannot erase it.
    """
    adapter = None
    if isinstance(checkpoint, AdaptedCheckpoint):
        adapter, checkpoint = checkpoint.adapter, checkpoint.base
    checkpoint = _writable(checkpoint)
    config = replace(checkpoint.config, tied_head=False) if untie else checkpoint.config
    entries = list(_Writer(checkpoint, device, change).entries(config, bits, dtype))
    if bits and not any(entry.dtype is tp.uint32 for entry in entries):
        raise ValueError(
            f"{checkpoint.name} cannot be quantized: no matrix of it has rows of a multiple of "
            f"{GROUPS[-1]} weights"
        )
    is_copy = not (bits or dtype or change or SECTION in checkpoint.settings.values)
    settings = _settings(checkpoint, entries, bits, is_copy)
    settings["tie_word_embeddings"] = config.tied_head
    with _named_in_errors(path), new_folder(path, last=CONFIG_FILE) as draft:
        if isinstance(checkpoint, GgufCheckpoint):
            checkpoint.write_companions(draft)
        else:
            copy_companions(checkpoint.source, draft)
        (draft / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")
        write_safetensors(
            draft / WEIGHTS_FILE, _reporting(entries, progress) if progress else entries
        )
        if adapter:
            adapter.copy_to(draft)
        if finish:
            finish(draft)


@contextmanager
def _named_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, FileNotFoundError | PermissionError):
            raise  # It names its file, which may be one of the source's.
        raise OSError(f"cannot write {path}: {error.strerror}") from error
