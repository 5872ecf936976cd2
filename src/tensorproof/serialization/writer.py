"""Writes a safetensors file, a tensor at a time."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.kernels.spec import Shape
from tensorproof.serialization.reader import DTYPES

_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Entry(NamedTuple):
    """A tensor to write, which is computed only when its turn comes."""

    name: str
    shape: Shape
    dtype: tp.DType
    rows: Callable[[], Iterable[tp.Tensor]]  # its contents, in runs of rows

    @classmethod
    def of(cls, name: str, tensor: tp.Tensor) -> "Entry":
        return cls(name, tensor.shape, tensor.dtype, partial(list, [tensor]))


def write_safetensors(
    path: Path, entries: Sequence[Entry], metadata: Mapping[str, str] | None = None
) -> None:
    """The library's own writer needs every tensor in memory at once, and this one does not."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    header |= dict.fromkeys(entry.name for entry in entries)  # The header keeps the given order.
    # The format allows no gaps, so only the widest going first keeps every tensor aligned.
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)
    ends = [0]
    for name, shape, dtype, _ in entries:
        ends.append(ends[-1] + math.prod(shape) * dtype.itemsize)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": ends[-2:]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for entry, end in zip(entries, ends[1:], strict=True):
            for rows in entry.rows():
                file.write(rows.numpy().reshape(-1).view("u1").data)
            assert file.tell() == start + end, f"{entry.name} is not of the size declared"
