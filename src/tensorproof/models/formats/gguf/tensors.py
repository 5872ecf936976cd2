"""Reads a module's tensors out of a GGUF file's, which may be fused, split or in another order."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorproof.models.families.gguf import Order
from tensorproof.models.formats.gguf.header import GgufTensor
from tensorproof.models.formats.gguf.placement import Placement
from tensorproof.models.formats.gguf.types import F32, Bytes, TensorType
from tensorproof.nn.state import refuse_faults

# llama.cpp takes either the first or its parts, and converters write both.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class Piece(NamedTuple):
    """`count` rows from `start`, in each matrix of a tensor that has `of` in each."""

    tensor: GgufTensor
    start: int
    count: int  # type: ignore[assignment]
    of: int


class StoredTensor:
    """The rows of one of the module's tensors, in its order, as bytes of one type.

    That is the file's type unless its blocks cannot be kept, and then float32.
    """

    def __init__(self, place: Placement, pieces: list[Piece]) -> None:
        self.place, self.pieces = place, pieces
        kind, *others = {piece.tensor.type.name: piece.tensor.type for piece in pieces}.values()
        is_kept = not others and not place.values and place.width % kind.block_weights == 0
        if is_kept and place.columns is not None:
            is_kept = moves_whole(place.columns, kind.block_weights)
        self.type: TensorType = kind if is_kept else F32

    def runs(self, rows: int) -> Iterator[Bytes]:
        """At most so many at a time, and all of one matrix."""
        place = self.place
        for matrix in range(place.stack):
            whole = None
            if place.rows is not None:
                whole = self._rows(matrix, 0, place.count)[np.argsort(place.rows)]
            for start in range(0, place.count, rows):
                stop = min(start + rows, place.count)
                yield self._mended(
                    self._rows(matrix, start, stop) if whole is None else whole[start:stop]
                )

    def _rows(self, matrix: int, start: int, stop: int) -> Bytes:
        found, top, width = [], 0, self.place.width
        for tensor, first, count, of in self.pieces:
            low, high = max(start - top, 0), min(stop - top, count)
            if low < high:
                at = (matrix * of + first + low) * width
                size = (high - low) * width
                is_kept = tensor.type is self.type
                data = tensor.bytes_at(at, size) if is_kept else tensor.floats_at(at, size)
                found.append(data.view(np.uint8).reshape(high - low, -1))
            top += count
        return found[0] if len(found) == 1 else np.concatenate(found)

    def _mended(self, rows: Bytes) -> Bytes:
        place = self.place
        if place.columns is not None:
            rows = with_columns(rows, np.argsort(place.columns), self.type)
        if place.values:
            with np.errstate(all="ignore"):
                floats = place.values.from_file(rows.view(np.float32).astype(np.float64))
            if np.isnan(floats).any():
                tensor = self.pieces[0].tensor
                raise ValueError(f"{tensor.file.path}: {tensor.name} holds a number out of range")
            rows = floats.astype(np.float32).view(np.uint8)
        return rows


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
        if tensor.shape != shape and name not in self.used:
            self.misshapen.append(f"{name} is {list(tensor.shape)} and not {list(shape)}")
        self.used.add(name)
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
