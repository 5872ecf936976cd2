"""Reads a safetensors file, a few rows at a time.

The library's reader opens a file by its path and maps it. To keep mapped pages from doubling the
process's memory, each run of rows would have to open it again, and parse the whole header again.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels import dtypes
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.spec import Shape
from tensorproof.kernels.variable import final_value
from tensorproof.serialization.pinned import PinnedFile

FLOAT_DTYPES = {"F16": tp.float16, "BF16": tp.bfloat16, "F32": tp.float32, "F64": tp.float64}
DTYPES = FLOAT_DTYPES | {
    f"{dtype.name[0].upper()}{8 * dtype.itemsize}": dtype for dtype in dtypes.INTEGERS
}
DTYPES["BOOL"] = tp.bool
# We have no such dtypes, and read their bytes as the codes and scales of a quantized matrix.
FLOAT8, EXPONENT8 = "F8_E4M3", "F8_E8M0"
_READ_AS = DTYPES | dict.fromkeys((FLOAT8, EXPONENT8), tp.uint8)
CHUNK_ELEMENTS = 2**20
_SKIPPING_BYTES = 2**19  # of a buffer that stays in a core's cache
MOST_HEADER_BYTES = 10**8  # the format's own limit
_LENGTH_BYTES = 8


def blank(shape: Shape, dtype: tp.DType, device: str) -> tp.Variable:
    """A weight to fill a few rows at a time, so that it is never in memory twice."""
    return tp.Variable(tp.broadcast_to(tp.zeros((), dtype, device), shape))


@dataclass(frozen=True)
class StoredTensor:
    file: PinnedFile
    name: str
    shape: Shape
    dtype_code: str
    offset: int

    @property
    def dtype(self) -> tp.DType:
        return _READ_AS[self.dtype_code]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def entry(self, index: int) -> "StoredTensor":
        """`self[index]`."""
        offset = self.offset + index * self.row_bytes
        return StoredTensor(self.file, self.name, self.shape[1:], self.dtype_code, offset)

    def read_into(self, rows: range, out: HostArray) -> None:
        """The bytes of these rows, into a dense array of as many bytes."""
        data, width = out.reshape(-1).view(np.uint8), self.row_bytes
        if rows.step == 1:
            return self.file.read_into(data.data, self.offset + rows.start * width)
        count = max(1, _SKIPPING_BYTES // (width * rows.step))
        by_row, buffer = data.reshape(-1, width), np.empty((count * rows.step, width), np.uint8)
        for top in range(0, len(rows), count):
            some = rows[top : top + count]
            span = buffer[: some[-1] + 1 - some[0]]
            self.read_into(range(some[0], some[-1] + 1), span)
            by_row[top : top + count] = span[:: rows.step]

    def rows(self, start: int, stop: int) -> HostArray:
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype.numpy)
        self.read_into(range(start, stop), rows)
        return rows

    def chunks(self) -> Iterator[tuple[int, HostArray]]:
        """Runs of rows, each with the index of its first."""
        rows = self.shape[0]
        step = max(1, CHUNK_ELEMENTS // max(1, math.prod(self.shape[1:])))
        for start in range(0, rows, step):
            yield start, self.rows(start, min(start + step, rows))

    def read(self, device: str) -> tp.Tensor:
        """The whole tensor, which is never in memory twice."""
        dtype = DTYPES[self.dtype_code]
        if not self.shape:
            return tp.asarray(replace(self, shape=(1,)).rows(0, 1)[0], device=device)
        whole = blank(self.shape, dtype, device)
        for start, rows in self.chunks() if whole.size else ():
            whole.write(tp.asarray(rows, device=device), start)
        return final_value(whole)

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


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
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
    for name, entry in header.items():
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
    dtype, shape = _READ_AS.get(entry["dtype"]), entry["shape"]
    if size < 0 or len(shape) > 64 or (dtype and size != math.prod(shape) * dtype.itemsize):
        raise ValueError(f"the place of {name} does not fit its shape")
    return span[0]


def tensors_in(path: Path) -> list[StoredTensor]:
    return TensorFile(path).tensors


def metadata_of(path: Path) -> dict[str, str]:
    return TensorFile(path).metadata
