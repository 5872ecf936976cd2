"""Reads single and sharded safetensors files, a few rows at a time.

The library's reader opens a file by its path and maps it. To keep mapped pages from doubling the
process's memory, each run of rows would have to open it again, and parse the whole header again.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorproof import kernels as tp
from tensorproof.kernels import dtypes
from tensorproof.models.config import Shape
from tensorproof.models.formats.source import NO_PICKLES, Source, read_json_object
from tensorproof.serialization.pinned import PinnedFile, changed

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_DTYPES = {"F16": tp.float16, "BF16": tp.bfloat16, "F32": tp.float32, "F64": tp.float64}
DTYPES = FLOAT_DTYPES | {
    f"{dtype.name[0].upper()}{8 * dtype.itemsize}": dtype for dtype in dtypes.INTEGERS
}
CHUNK_ELEMENTS = 2**20
MOST_HEADER_BYTES = 10**8  # the format's own limit
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class StoredTensor:
    file: PinnedFile
    name: str
    shape: Shape
    dtype_code: str
    offset: int

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        rows = np.empty((stop - start, *self.shape[1:]), DTYPES[self.dtype_code].numpy)
        offset = self.offset + start * math.prod(self.shape[1:]) * rows.itemsize
        self.file.read_into(rows.reshape(-1).view(np.uint8).data, offset)
        return rows

    def chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Runs of rows, each with the index of its first."""
        rows = self.shape[0]
        step = max(1, CHUNK_ELEMENTS // max(1, math.prod(self.shape[1:])))
        for start in range(0, rows, step):
            yield start, self.rows(start, min(start + step, rows))

    def has_same_data(self, other: "StoredTensor") -> bool:
        return (self.shape, self.dtype_code) == (other.shape, other.dtype_code) and all(
            ours.tobytes() == theirs.tobytes()
            for (_, ours), (_, theirs) in zip(self.chunks(), other.chunks(), strict=True)
        )


class TensorFile:
    """One version of a file, and what its header says that it holds."""

    def __init__(self, path: Path) -> None:
        self.file = PinnedFile(path)
        try:
            self.metadata, self.tensors = _parse(self.file)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path} is truncated or is not a safetensors file ({error})"
            ) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) != len(pairs):
        raise ValueError("its header has a name twice")
    return values


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(n) is int and 0 <= n < 2**63 for n in values)


def _parse(file: PinnedFile) -> tuple[dict[str, str], list[StoredTensor]]:
    length = int.from_bytes(file.read(0, min(_LENGTH_BYTES, file.size)), "little")
    start = _LENGTH_BYTES + length
    if start > file.size or length > MOST_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes, and it has {file.size:,}")
    text = file.read(_LENGTH_BYTES, length).decode()
    header = json.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(type(v) is str for v in metadata.values()):
        raise ValueError("its metadata is not all text")

    tensors, spans = [], []
    for name, entry in sorted(header.items()):
        fields = entry if isinstance(entry, dict) else {}
        code, shape, span = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
        if not (isinstance(code, str) and _are_counts(shape) and _are_counts(span)):
            raise ValueError(f"{name} lacks a dtype, a shape or a place")
        tensor = StoredTensor(file, name, tuple(entry["shape"]), code, start + _place(name, entry))
        tensors.append(tensor)
        spans.append((*entry["data_offsets"], name))
    end = 0
    for first, last, name in sorted(spans):
        if first != end:
            raise ValueError(f"{name} does not begin where the tensor before it ends")
        end = last
    if start + end != file.size:
        raise ValueError(f"its tensors end at byte {start + end:,}, and it has {file.size:,}")
    return metadata, tensors


def _place(name: str, entry: dict[str, Any]) -> int:
    """Where a tensor begins. One of another dtype than ours is never read, so it has any size."""
    span: list[int] = entry["data_offsets"]
    size = span[1] - span[0] if len(span) == 2 else -1
    dtype, shape = DTYPES.get(entry["dtype"]), entry["shape"]
    if size < 0 or len(shape) > 64 or (dtype and size != math.prod(shape) * dtype.itemsize):
        raise ValueError(f"the place of {name} does not fit its shape")
    return span[0]


def _weight_files(source: Source) -> list[Path]:
    if single := source.find(WEIGHTS_FILE):
        return [single]
    index = source.find(INDEX_FILE)
    if index is None:
        raise FileNotFoundError(f"{source.name} has no {WEIGHTS_FILE}. {NO_PICKLES}")
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(shard, str) and Path(shard).name == shard for shard in weight_map.values()
    ):
        raise ValueError(f"{index}: weight_map must map each tensor to a file in the same folder")
    paths = []
    for shard in sorted(set(weight_map.values())):
        path = source.find(shard)
        if path is None:
            raise FileNotFoundError(f"{source.name} lacks {shard}, which {INDEX_FILE} lists")
        paths.append(path)
    return paths


def tensors_in(path: Path) -> list[StoredTensor]:
    return TensorFile(path).tensors


def metadata_of(path: Path) -> dict[str, str]:
    return TensorFile(path).metadata


def list_tensors(source: Source) -> list[StoredTensor]:
    shards = [TensorFile(path) for path in _weight_files(source)]
    # Then all of them stood in the folder at one instant, that at which the last was opened.
    for shard in shards[:-1]:
        if not shard.file.is_current():
            raise changed(shard.file.path)
    return [tensor for shard in shards for tensor in shard.tensors]
