"""Writes any checkpoint as a GGUF file for llama.cpp, a tensor at a time."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.files import new_file
from tensorproof.kernels.quantized_matrix import Quantized, Weight, dequantized
from tensorproof.lazy import cached_property
from tensorproof.models.families.gguf import Gguf, Order
from tensorproof.models.formats.checkpoint import HOST, Checkpoint, named_once
from tensorproof.models.formats.gguf.blocks import GROUP, blocks_of, type_for
from tensorproof.models.formats.gguf.checkpoint import GgufCheckpoint
from tensorproof.models.formats.gguf.header import GgufTensor
from tensorproof.models.formats.gguf.metadata import describe
from tensorproof.models.formats.gguf.placement import Placement, placements
from tensorproof.models.formats.gguf.sampling import sampling_keys
from tensorproof.models.formats.gguf.tensors import moves_whole, with_columns
from tensorproof.models.formats.gguf.tokenizer_keys import tokenizer_keys
from tensorproof.models.formats.gguf.types import BY_NAME, F32, TensorType
from tensorproof.models.formats.gguf.writer import Entry, Runs, write_file
from tensorproof.models.quantization.conversion import Change, Progress, named_in_errors
from tensorproof.models.quantization.importance import measure_importance
from tensorproof.nn.quantizer import bits_by_matrix, quantized_runs
from tensorproof.nn.roles import Roles
from tensorproof.nn.state import converted
from tensorproof.serialization.reader import CHUNK_ELEMENTS

QUANTIZATION_VERSION = 2
_FLOATS = {tp.float32: F32, tp.float16: BY_NAME["F16"], tp.bfloat16: BY_NAME["BF16"]}
# They describe the layout of one file, and are wrong for another.
_OF_A_FILE = ("split.", "general.alignment")
# llama.cpp's quantizer and converter leave these in float32, and some of its back ends need that.
_ALWAYS_WIDE = ("position_embd.weight", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")
# Its quantizer passes over this one, and so could not widen it again.
_NEVER_QUANTIZED = "per_layer_model_proj.weight"


def _file_rows(place: Placement, part: int) -> Iterator[Order]:
    """For runs of the rows of one of the file's tensors, which they are among all the module's."""
    order = np.arange(place.count) if place.rows is None else place.rows
    own = order[part * place.share : (part + 1) * place.share]
    step = max(1, CHUNK_ELEMENTS // place.width)
    for matrix in range(place.stack):
        for start in range(0, len(own), step):
            yield matrix * place.count + own[start : start + step]


def _taken(x: tp.Tensor, index: Order, axis: int = 0) -> tp.Tensor:
    return tp.index_select(x, tp.asarray(index, device=x.device), axis)


def _as_bytes(rows: tp.Tensor) -> np.typing.NDArray[np.uint8]:
    return np.ascontiguousarray(rows.numpy()).view(np.uint8)


class _Writer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        module: nn.Module,
        bits: int | None,
        dtype: tp.DType | None,
        device: str,
        change: Change | None,
    ) -> None:
        self._checkpoint, self._device, self._change = checkpoint, device, change
        self._slots, self._dtype = module._slots(), dtype
        roles = Roles.of(module, checkpoint.vocab_size)
        self._matrices = roles.matrices
        chosen = bits_by_matrix(roles, bits) if bits else {}
        self.bits = {p: own for p, own in chosen.items() if p.shape[-1] % GROUP == 0}
        self._keeps_codes = not (bits or dtype)
        self.widened: set[str] = set()

    @cached_property
    def _importance(self) -> dict[str, tp.Tensor]:
        return measure_importance(self._checkpoint, self._device)

    def entries(self, name: str, place: Placement) -> Iterator[Entry]:
        if name not in self._slots and not name.endswith(".bias"):
            raise ValueError(f"llama.cpp needs {place.names[0]}, which it lacks")
        for part, stored in enumerate(place.names):
            yield Entry(stored, place.shape_of(place.share), partial(self._runs, name, place, part))

    def _read(self, name: str, place: Placement) -> Weight:
        """With an axis of rows and one of columns."""
        checkpoint = self._checkpoint
        source = checkpoint.ties.get(name, name)
        weight = checkpoint.read(source, self._device, checkpoint.stored_dtype(source))
        if self._change and self._slots[name].parameter.ndim < 3:
            changed = self._change(name, floats := dequantized(weight))
            weight = weight if changed is floats else changed
        return weight if isinstance(weight, Quantized) else tp.reshape(weight, (-1, place.width))

    def _runs(self, name: str, place: Placement, part: int) -> Runs:
        if name not in self._slots:  # a bias that llama.cpp cannot do without
            yield F32, np.zeros(4 * place.stack * place.share, np.uint8)
            return
        weight, parameter = self._read(name, place), self._slots[name].parameter
        is_wide = place.values or place.names[part].endswith(_ALWAYS_WIDE)
        is_matrix = parameter in self._matrices and not is_wide
        if is_matrix and isinstance(weight, Quantized) and self._keeps_codes:
            kind, columns = type_for(weight), place.columns
            if kind and (columns is None or moves_whole(columns, kind.block_weights)):
                yield from self._kept(weight, kind, place, part)
                return
            self.widened.add(weight.kind)
        floats = (self._floats(weight, rows, place) for rows in _file_rows(place, part))
        if is_matrix and (bits := self.bits.get(parameter)) and place.names[0] != _NEVER_QUANTIZED:
            yield from self._quantized(name, floats, bits, place)
            return
        checkpoint = self._checkpoint
        dtype = self._dtype or checkpoint.stored_dtype(checkpoint.ties.get(name, name))
        if not is_matrix:
            dtype = tp.float32
        if dtype not in _FLOATS:
            raise ValueError(f"{name} is {dtype}, which llama.cpp does not run; give a dtype")
        for rows in floats:
            yield _FLOATS[dtype], _as_bytes(converted(rows, dtype, name))

    def _kept(self, weight: Quantized, kind: TensorType, place: Placement, part: int) -> Runs:
        for rows in _file_rows(place, part):
            data = blocks_of(weight.map(partial(_taken, index=rows)), kind)
            yield kind, data if place.columns is None else with_columns(data, place.columns, kind)

    def _floats(self, weight: Weight, rows: Order, place: Placement) -> tp.Tensor:
        if isinstance(weight, Quantized):
            run = weight.select(tp.asarray(rows, device=weight.device))
        else:
            run = _taken(weight, rows)
        if place.columns is not None:
            run = _taken(run, place.columns, 1)
        if place.values:
            with np.errstate(over="ignore"):
                changed = place.values.to_file(np.asarray(run.numpy(), np.float64))
            run = tp.asarray(changed, device=HOST)
        return run

    def _quantized(
        self, name: str, floats: Iterator[tp.Tensor], bits: int, place: Placement
    ) -> Runs:
        """The codes are those of a quantized folder."""
        importance = self._importance.get(name) if bits == 4 else None
        if importance is not None and place.columns is not None:
            importance = _taken(importance, place.columns)
        kind = BY_NAME[f"Q{bits}_0"]
        for rows in floats:
            for run in quantized_runs(rows, bits, importance, name):
                yield kind, blocks_of(run, kind)


def _vector(name: str, numbers: Sequence[float]) -> Entry:
    data = np.array(numbers, np.float32).view(np.uint8)
    return Entry(name, (len(numbers),), lambda: iter([(F32, data)]))


def _copied(tensor: GgufTensor) -> Runs:
    count = math.prod(tensor.shape)
    step = max(1, CHUNK_ELEMENTS // tensor.type.block_weights) * tensor.type.block_weights
    for start in range(0, count, step):
        yield tensor.type, tensor.bytes_at(start, min(step, count - start))


def _without(values: dict[str, bytes], *prefixes: str) -> dict[str, object]:
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}


def _other_keys(checkpoint: Checkpoint, texts: Checkpoint, architecture: str) -> dict[str, object]:
    keys: dict[str, object] = {}
    if isinstance(checkpoint, GgufCheckpoint):
        keys = _without(checkpoint.stored_values("general."), *_OF_A_FILE, "general.file_type")
    if isinstance(texts, GgufCheckpoint):
        return {**keys, **texts.stored_values("tokenizer.")}
    return keys | sampling_keys(texts.generation_config) | tokenizer_keys(texts, architecture)


def _contents(
    checkpoint: Checkpoint, layout: Gguf, module: nn.Module, writer: _Writer, texts: Checkpoint
) -> tuple[dict[str, object], list[Entry]]:
    own = placements(layout, module, named_once(module)[0]).values()
    shapes = {name: place.shape_of(place.share) for place in own for name in place.names}
    keys, vectors, theirs = describe(checkpoint, layout, shapes)
    # The tensors are those that a reader expects, which may include a copy of a tied one.
    places = placements(layout, theirs, named_once(theirs)[0])
    if lost := [name for name in named_once(module)[0] if name not in places]:
        raise ValueError(f"llama.cpp's {layout.architecture} has no place for {lost[0]}")
    entries = [_vector(name, numbers) for name, numbers in vectors.items()]
    entries += [entry for name, place in places.items() for entry in writer.entries(name, place)]
    general = {
        "general.architecture": layout.architecture,
        "general.type": "model",
        "general.quantization_version": QUANTIZATION_VERSION,
    }
    return general | keys | _other_keys(checkpoint, texts, layout.architecture), entries


def write_gguf(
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
    texts: Checkpoint | None = None,
) -> None:
    """As `write_folder`, but that all but the matrices is float32, and codes stay as they are.

    `texts` gives the tokenizer and the chat template, if they are not the checkpoint's own.
    """
    checkpoint.require_bare()
    checkpoint.require_writable()
    untie = [*untie, *checkpoint.untied]
    module = checkpoint.new_module(HOST, untie) if untie else checkpoint.skeleton
    writer = _Writer(checkpoint, module, bits, dtype, device, change)
    if bits and not writer.bits:
        raise ValueError(
            f"{checkpoint.name} cannot be quantized for llama.cpp: no matrix of it has rows of a "
            f"multiple of {GROUP} weights"
        )
    try:
        if isinstance(checkpoint, GgufCheckpoint) and not (bits or dtype or change):
            metadata = _without(checkpoint.stored_values(""), *_OF_A_FILE)
            tensors = checkpoint.file_tensors.values()
            entries = [Entry(t.name, t.shape, partial(_copied, t)) for t in tensors]
        elif (layout := checkpoint.family.gguf) is None:
            raise ValueError(f"llama.cpp has no architecture for {checkpoint.family.model_type}")
        else:
            metadata, entries = _contents(checkpoint, layout, module, writer, texts or checkpoint)
    except ValueError as error:
        reason = str(error).removeprefix(f"{checkpoint.config.path}: ")
        raise ValueError(f"{checkpoint.name} cannot be written as GGUF: {reason}") from error
    with named_in_errors(path), new_file(path) as draft:
        write_file(draft, metadata, entries, progress)
        if finish:
            finish(draft)
    if writer.widened:
        logging.getLogger(__name__).warning(
            f"Note: GGUF has no type for some {', '.join(sorted(writer.widened))} weights of "
            f"{checkpoint.name} as they are, so {path} has those in float32"
        )
