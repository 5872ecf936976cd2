"""Writes a module's tensors and its config, as a Hugging Face folder has them."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.quantized_matrix import Weight, dequantized
from tensorproof.models.families.family import Family
from tensorproof.models.families.layout import Placement, placements
from tensorproof.models.formats.checkpoint import named_once
from tensorproof.models.formats.shards import WEIGHTS_FILE
from tensorproof.models.formats.source import CONFIG_FILE
from tensorproof.nn.state import converted
from tensorproof.serialization.reader import CHUNK_ELEMENTS
from tensorproof.serialization.writer import Entry, write_safetensors


def write_config(folder: Path, values: Mapping[str, object]) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(values, indent=2) + "\n")


def _slab(weight: Weight, place: Placement, index: int) -> tp.Tensor:
    if not place.layout.stacked:
        whole = dequantized(weight)
        return whole if whole.ndim else whole[None]
    if isinstance(weight, tp.Tensor):
        return weight[index]
    count = weight.codes.shape[0] // place.slabs
    return dequantized(weight.map(lambda rows: rows[index * count : (index + 1) * count]))


class FloatEntries:
    """The stored tensors that hold a module's, under a family's layouts.

    `read` gives a tensor of the module. Only those of one placement are kept at a time.
    """

    def __init__(self, read: Callable[[str], Weight]) -> None:
        self._read = read
        self._kept: dict[str, Weight] = {}

    def of(self, place: Placement, dtype: tp.DType) -> Iterator[Entry]:
        every = range(place.slabs)
        for index, name in enumerate(place.names):
            slabs = every[index : index + 1] if place.is_apart else every
            yield Entry(name, place.stored_shape, dtype, partial(self._runs, place, slabs, dtype))

    def _runs(self, place: Placement, slabs: range, dtype: tp.DType) -> Iterator[tp.Tensor]:
        weights = self._kept
        if weights.keys() != place.rows.keys():
            weights = self._kept = {name: self._read(name) for name in place.rows}
        if slabs.stop == place.slabs:
            self._kept = {}
        for index in slabs:
            parts = [_slab(weight, place, index) for weight in weights.values()]
            rows = parts[0]
            if len(parts) > 1:
                parts = [converted(part, dtype, place.stored) for part in parts]
                rows = tp.stack(parts, 1) if place.layout.interleaved else tp.concat(parts)
                rows = tp.reshape(rows, place.slab)
            rows = rows.T if place.layout.transposed else rows
            step = max(1, CHUNK_ELEMENTS * len(rows) // max(rows.size, 1))
            for start in range(0, len(rows), step):
                yield converted(rows[start : start + step], dtype, place.stored)


def is_first(name: str, place: Placement) -> bool:
    """Whether this is the tensor at whose turn a placement is written."""
    return name == next(iter(place.rows))


def write_weights(
    folder: Path, family: Family, module: nn.Module, skeleton: nn.Module, dtype: tp.DType
) -> None:
    """Under the names of `skeleton`, which its config builds. A bias that it lacks is zeros."""
    own, slots = module._slots(), named_once(skeleton)[0]

    def read(name: str) -> tp.Tensor:
        if name in own:
            return own[name].parameter.value
        return tp.zeros(slots[name].parameter.shape, dtype)

    floats, entries = FloatEntries(read), list[Entry]()
    for name, place in placements(family.layouts, slots).items():
        if is_first(name, place):
            entries += floats.of(place, own[name].parameter.dtype if name in own else dtype)
    write_safetensors(folder / WEIGHTS_FILE, entries)
