"""Reads a module's tensors out of a GGUF file's, which may be fused, split or in another order."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorproof.models.families.gguf import Order
from tensorproof.models.formats.filling import Fill
from tensorproof.models.formats.gguf.blocks import GROUP
from tensorproof.models.formats.gguf.header import GgufTensor
from tensorproof.models.formats.gguf.placement import Placement
from tensorproof.models.formats.gguf.types import F32, Bytes, TensorType
from tensorproof.models.formats.mapping import Origin
from tensorproof.nn.state import refuse_faults
from tensorproof.serialization.reader import CHUNK_ELEMENTS

# llama.cpp takes either the first or its parts, and converters write both.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# At a time. Each pass over them stays in a core's cache, and malloc maps no new pages for it.
_REPACKED_BYTES = 2**17
# Shorter rows are put in order more quickly by NumPy than as they are read.
_LEAST_SCATTERED_BYTES = 256


class Piece(NamedTuple):
    """`count` rows from `start`, in each matrix of a tensor that has `of` in each."""

    tensor: GgufTensor
    start: int
    count: int  # type: ignore[assignment]
    of: int
    scales: GgufTensor | None = None  # a factor for each matrix, as NVFP4 has beside its blocks'


class StoredTensor:
    """The rows of one of the module's tensors, in its order, as bytes of one type.

    That is the file's type unless its blocks cannot be kept, and then float32.
    """

    def __init__(self, place: Placement, pieces: list[Piece]) -> None:
        self.place, self.pieces = place, pieces
        kind, *others = {piece.tensor.type.name: piece.tensor.type for piece in pieces}.values()
        is_changed = place.values or any(piece.scales for piece in pieces)
        is_kept = not (others or is_changed or place.width % kind.block_weights)
        self._columns = None if place.columns is None else np.argsort(place.columns)
        self.columns_left: Order | None = None
        """An order that cuts through the blocks, and so waits until they are taken apart."""
        if is_kept and not (
            self._columns is None or moves_whole(self._columns, kind.block_weights)
        ):
            is_kept = kind.repack is not None and moves_whole(self._columns, GROUP)
            if is_kept:
                self.columns_left, self._columns = self._columns, None
        self.type: TensorType = kind if is_kept else F32
        self.row_bytes = self.type.bytes_of(place.width)

    def spans(self, rows: int) -> Iterator[tuple[int, int, int]]:
        """Runs of so many rows, each as its matrix, its start and its stop.

        A matrix whose rows are in another order is one run.
        """
        count = self.place.count
        step = rows if self.place.rows is None else count
        for matrix in range(self.place.stack):
            yield from ((matrix, at, min(at + step, count)) for at in range(0, count, step))

    def runs(self, rows: int) -> Iterator[Bytes]:
        """At most so many at a time, and all of one matrix."""
        for matrix, start, stop in self.spans(rows):
            data = np.empty((stop - start, self.row_bytes), np.uint8)
            self.read_into(matrix, start, stop, data)
            yield from (data[at : at + rows] for at in range(0, len(data), rows))

    def read_into(self, matrix: int, start: int, stop: int, out: NDArray[Any]) -> None:
        """One of the `spans`. It calls no op, so it may run on any thread."""
        place, data = self.place, out.reshape(stop - start, -1).view(np.uint8)
        is_scattered = place.rows is not None and self.row_bytes >= _LEAST_SCATTERED_BYTES
        if is_scattered and (origin := self._origin(matrix, start)):
            assert place.rows is not None
            places = place.rows.tolist()
            return origin.file.scatter(data.reshape(-1).data, places, self.row_bytes, origin.offset)
        stored, top = data if place.rows is None else np.empty_like(data), 0
        for piece in self.pieces:
            low, high = max(start - top, 0), min(stop - top, piece.count)
            if low < high:
                self._read_piece(piece, matrix, low, stored[top + low - start : top + high - start])
            top += piece.count
        if place.rows is not None:
            data[place.rows] = stored
        if self._columns is not None:
            data[...] = with_columns(data, self._columns, self.type)
        if place.values:
            floats = data.view(np.float32)
            with np.errstate(all="ignore"):
                floats[...] = place.values.from_file(floats.astype(np.float64))
            if np.isnan(floats).any():
                tensor = self.pieces[0].tensor
                raise ValueError(f"{tensor.file.path}: {tensor.name} holds a number out of range")

    def fill(self, matrix: int, start: int, stop: int, count: int) -> Fill:
        """One of the `spans`, as `count` entries of a weight's first axis."""
        origin = self._origin(matrix, start) if self.place.rows is None else None
        return Fill(count, partial(self.read_into, matrix, start, stop), origin)

    def _origin(self, matrix: int, row: int) -> Origin | None:
        """Where the rows lie from this one on, if their bytes need no change."""
        piece, *others = self.pieces
        is_changed = self._columns is not None or self.place.values or piece.scales
        if others or is_changed or piece.tensor.type is not self.type:
            return None
        rows_before = matrix * piece.of + piece.start + row
        return Origin(piece.tensor.file, piece.tensor.offset + rows_before * self.row_bytes)

    def repack_into(self, matrix: int, start: int, stop: int, *outs: NDArray[Any]) -> None:
        """As `read_into`, for the arrays that its type's `repacked` gives."""
        step = max(1, _REPACKED_BYTES // self.row_bytes)
        # A matrix whose rows are in another order is read whole.
        read = step if self.place.rows is None else stop - start
        buffer = np.empty((read, self.row_bytes), np.uint8)
        for top in range(0, stop - start, read):
            data = buffer[: stop - start - top]
            self.read_into(matrix, start + top, start + top + len(data), data)
            for at in range(0, len(data), step):
                arrays = self.type.repacked(data[at : at + step]).arrays
                for out, array in zip(outs, arrays, strict=True):
                    out[top + at : top + at + len(array)] = array

    def _read_piece(self, piece: Piece, matrix: int, row: int, out: Bytes) -> None:
        tensor, at = piece.tensor, (matrix * piece.of + piece.start + row) * self.place.width
        if tensor.type is self.type:
            tensor.file.read_into(out.reshape(-1).data, tensor.offset + self.type.bytes_of(at))
        else:
            floats = out.reshape(-1).view(np.float32)
            for first in range(0, len(floats), CHUNK_ELEMENTS):
                run = floats[first : first + CHUNK_ELEMENTS]
                run[...] = tensor.floats_at(at + first, len(run))
        if piece.scales:
            out.view(np.float32)[...] *= piece.scales.floats_at(matrix, 1)


def moves_whole(order: Order, block: int) -> bool:
    """Whether each block of so many columns stays together."""
    blocks = order.reshape(-1, block)
    return bool((blocks == blocks[:, :1] // block * block + np.arange(block)).all())


def with_columns(rows: Bytes, order: Order, kind: TensorType) -> Bytes:
    blocks = np.ascontiguousarray(rows).view(f"V{kind.block_bytes}")
    moved = np.take(blocks, order[:: kind.block_weights] // kind.block_weights, axis=1)
    return moved.view(np.uint8)


def _renamed(name: str, layer: str) -> str:
    *block, _, kind = name.split(".")
    return ".".join([*block, layer, kind])


class _Matching:
    def __init__(self, places: Mapping[str, Placement], tensors: Mapping[str, GgufTensor]) -> None:
        self._tensors = tensors
        self._counts = {name: place.share for place in places.values() for name in place.names}
        self.used: set[str] = set()
        self.missing: list[str] = []
        self.misshapen: list[str] = []

    def _piece(self, place: Placement, name: str, start: int, count: int, of: int) -> Piece:
        tensor, shape = self._tensors[name], place.shape_of(of)
        # llama.cpp's quantizer writes a matrix of one row as a vector.
        if shape not in (tensor.shape, (1, *tensor.shape)) and name not in self.used:
            self.misshapen.append(f"{name} is {list(tensor.shape)} and not {list(shape)}")
        self.used.add(name)
        # These are for activations and caches in few bits, and here those stay in floats.
        layer = name.removesuffix(".weight")
        self.used |= {f"{layer}.{kind}" for kind in ("input_scale", "k_scale", "v_scale")}
        scales = (
            self._tensors.get(f"{layer}.scale") if f"{layer}.scale" not in self._counts else None
        )
        if scales and scales.shape == (place.stack,) and layer != name:
            self.used.add(scales.name)
            return Piece(tensor, start, count, of, scales)
        return Piece(tensor, start, count, of)

    def pieces(self, place: Placement, name: str) -> list[Piece]:
        count, tensors = place.share, self._tensors
        if name in tensors:
            return [self._piece(place, name, 0, count, count)]
        layer = ["", *name.split(".")][-2]
        for fused, layers in FUSED.items():
            parts = [_renamed(name, part) for part in layers] if layer else []
            whole = _renamed(name, fused) if layer else ""
            if layer in layers and whole in tensors and all(p in self._counts for p in parts):
                counts = [self._counts[part] for part in parts]
                start = sum(counts[: layers.index(layer)])
                return [self._piece(place, whole, start, count, sum(counts))]
            if layer == fused and all(part in tensors for part in parts):
                counts = [(*tensors[part].shape, 0, 0)[place.axis] for part in parts[1:]]
                counts.insert(0, count - sum(counts))
                return [self._piece(place, p, 0, n, n) for p, n in zip(parts, counts, strict=True)]
        self.missing.append(name)
        return []


def match(
    subject: str, places: Mapping[str, Placement], tensors: Mapping[str, GgufTensor]
) -> dict[str, StoredTensor]:
    """The stored tensors, by the module's names."""
    matching = _Matching(places, tensors)
    pieces = {
        own: [piece for name in place.names for piece in matching.pieces(place, name)]
        for own, place in places.items()
    }
    faults = {
        "missing": matching.missing,
        "unexpected": [name for name in tensors if name not in matching.used],
        "misshapen": matching.misshapen,
    }
    refuse_faults(f"the tensors of {subject} do not fit its metadata", faults)
    return {own: StoredTensor(place, pieces[own]) for own, place in places.items()}
