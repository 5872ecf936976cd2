"""Writes any checkpoint as a folder, quantized or in another dtype, a tensor at a time."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.files import new_folder
from tensorproof.kernels.quantized_matrix import Weight, dequantized
from tensorproof.lazy import cached_property
from tensorproof.models.families.layout import placements
from tensorproof.models.formats.checkpoint import HOST, Checkpoint, named_once
from tensorproof.models.formats.quantized_folder import (
    SECTION,
    packed_names,
    packed_shapes,
    section_for,
)
from tensorproof.models.formats.shards import WEIGHTS_FILE
from tensorproof.models.formats.source import CONFIG_FILE
from tensorproof.models.formats.writing import FloatEntries, is_first, write_config
from tensorproof.models.quantization.importance import measure_importance
from tensorproof.nn.quantizer import GROUPS, SCALE_DTYPE, bits_by_matrix, group_for, quantized_runs
from tensorproof.nn.roles import Roles
from tensorproof.serialization.writer import Entry, write_safetensors

Change = Callable[[str, tp.Tensor], tp.Tensor]
Progress = Callable[[int, int], None]


class _Writer:
    def __init__(self, checkpoint: Checkpoint, device: str, change: Change | None) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._change = change
        # The file holds every tensor's codes before any scales, which are a ninth of it at most.
        self._scales: dict[str, tp.Tensor] = {}

    @cached_property
    def _importance(self) -> dict[str, tp.Tensor]:
        return measure_importance(self._checkpoint, self._device)

    def _source(self, name: str) -> str:
        """A head that is being untied begins as the embedding."""
        return self._checkpoint.ties.get(name, name)

    def _stored(self, name: str) -> Weight:
        checkpoint, source = self._checkpoint, self._source(name)
        weight = checkpoint.read(source, self._device, checkpoint.stored_dtype(source))
        # A stack stays in codes, which are expanded an expert at a time.
        if self._change and checkpoint.tensors[source].parameter.ndim < 3:
            return self._change(name, dequantized(weight))
        return weight

    def codes(self, name: str, bits: int) -> Iterator[tp.Tensor]:
        # At 8 bits the error is too small to repay a pass through the model.
        importance = self._importance.get(name) if bits == 4 else None
        scales = []
        for run in quantized_runs(self._stored(name), bits, importance, name):
            scales.append(run.tensors["scales"])
            yield run.codes
        self._scales[name] = tp.concat(scales)

    def scales(self, name: str) -> Iterator[tp.Tensor]:
        yield self._scales.pop(name)

    def entries(
        self, untie: Collection[str], bits: int | None, dtype: tp.DType | None
    ) -> Iterator[Entry]:
        checkpoint = self._checkpoint
        module = checkpoint.new_module(HOST, untie) if untie else checkpoint.skeleton
        quantized = bits_by_matrix(Roles.of(module, checkpoint.vocab_size), bits) if bits else {}
        slots, floats = named_once(module)[0], FloatEntries(self._stored)
        in_floats = {name: slot for name, slot in slots.items() if slot.parameter not in quantized}
        places = placements(checkpoint.family.layouts, in_floats)
        for name, slot in slots.items():
            if (own_bits := quantized.get(slot.parameter)) is None:
                if is_first(name, place := places[name]):
                    stored = _widest({checkpoint.stored_dtype(self._source(n)) for n in place.rows})
                    yield from floats.of(place, dtype if dtype and stored.is_float else stored)
                continue
            (codes, scales), shape = packed_names(name), slot.parameter.shape
            shapes = packed_shapes(shape, own_bits, group_for(shape[-1]) or 0)
            yield Entry(codes, shapes[0], tp.uint32, partial(self.codes, name, own_bits))
            yield Entry(scales, shapes[1], SCALE_DTYPE, partial(self.scales, name))


def _widest(dtypes: set[tp.DType]) -> tp.DType:
    """One that holds them all."""
    wide = tp.float64 if tp.float64 in dtypes else tp.float32
    return next(iter(dtypes)) if len(dtypes) == 1 else wide


def _config(
    checkpoint: Checkpoint, entries: list[Entry], bits: int | None, is_copy: bool
) -> dict[str, object]:
    """transformers rounds every weight to the config's dtype, so that one must hold them all."""
    values = {key: value for key, value in checkpoint.config.values.items() if key != SECTION}
    values["model_type"] = checkpoint.family.model_type
    keys = [key for key in ("dtype", "torch_dtype") if key in values]
    if not (is_copy and any(values[key] for key in keys)):
        floats = {e.dtype for e in entries if e.dtype.is_float and not e.name.endswith(".scales")}
        values |= dict.fromkeys(keys or ["dtype"], _widest(floats).name)
    return values if bits is None else values | {SECTION: section_for(bits)}


def write_folder(
    checkpoint: Checkpoint,
    path: Path,
    *,
    bits: int | None = None,
    dtype: tp.DType | None = None,
    device: str,
    change: Change | None = None,
    untie: Collection[str] = (),
    finish: Callable[[Path], None] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write the model to a new folder, with its tokenizer and chat template.

    With `bits` the matrices are quantized. Whatever is not has `dtype`, or else its own, or float32
    if it was quantized before. `change(name, floats)` may replace each vector or matrix on its way.
    The tied tensors that `untie` names become parameters of their own. `finish(draft)` comes last.
    An adapter comes along unmerged, so that rounding cannot erase it.
    """
    base = checkpoint.bare()
    base.require_writable()
    entries = list(_Writer(base, device, change).entries(untie, bits, dtype))
    if bits and not any(entry.name.endswith(".codes") for entry in entries):
        raise ValueError(
            f"{base.name} cannot be quantized: no matrix of it has rows of a multiple of "
            f"{GROUPS[-1]} weights"
        )
    is_copy = bool(base.sources) and not (bits or dtype or change or SECTION in base.config.values)
    config = _config(base, entries, bits, is_copy)
    if untie or base.untied:
        config["tie_word_embeddings"] = False
    with named_in_errors(path), new_folder(path, last=CONFIG_FILE) as draft:
        base.write_companions(draft)
        write_config(draft, config)
        write_safetensors(
            draft / WEIGHTS_FILE, _reporting(entries, progress) if progress else entries
        )
        checkpoint.write_adapter(draft)
        if finish:
            finish(draft)


def _reporting(entries: list[Entry], progress: Progress) -> list[Entry]:
    done = 0

    def rows(entry: Entry) -> Iterator[tp.Tensor]:
        nonlocal done
        yield from entry.rows()
        done += 1
        progress(done, len(entries))

    return [entry._replace(rows=partial(rows, entry)) for entry in entries]


@contextmanager
def named_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, FileNotFoundError | PermissionError):
            raise  # It names its file, which may be one of the source's.
        raise OSError(f"cannot write {path}: {error.strerror}") from error
