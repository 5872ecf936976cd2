"""Writes a GGUF file, a run of rows at a time."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorproof.kernels.spec import Shape
from tensorproof.models.formats.gguf.header import ARRAY, FLOAT32, NUMBERS, STRING, U32, U64
from tensorproof.models.formats.gguf.types import TYPES, Bytes, TensorType
from tensorproof.models.formats.source import GGUF_MAGIC

VERSION, ALIGNMENT = 3, 32
MOST_NAME_BYTES = 63  # of a tensor, in llama.cpp
_I32, _BOOL = 5, 7
_CODES = {kind.name: code for code, kind in TYPES.items()}

Runs = Iterator[tuple[TensorType, Bytes]]


class Entry(NamedTuple):
    """A tensor, whose type may be known only once it is read."""

    name: str
    shape: Shape
    runs: Callable[[], Runs]


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def encoded(value: object) -> bytes:
    """A value after its type, which is the one that llama.cpp asks for. Bytes have theirs."""
    if isinstance(value, bytes):
        return value
    is_array = isinstance(value, list | tuple)
    items = list(value) if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str) for item in items):
        kind, data = STRING, b"".join(_string(str(item)) for item in items)
    else:
        kinds = {*map(type, items)}
        whole = _I32 if is_array else U32
        kind = _BOOL if kinds == {bool} else whole if kinds == {int} else FLOAT32
        data = struct.pack(f"<{len(items)}{NUMBERS[kind]}", *items)
    head = struct.pack("<IIQ", ARRAY, kind, len(items)) if is_array else struct.pack("<I", kind)
    return head + data


def _listing(entry: Entry, kind: TensorType, offset: int) -> bytes:
    axes = len(entry.shape)
    layout = f"<I{axes}{NUMBERS[U64]}IQ"
    fields = struct.pack(layout, axes, *entry.shape[::-1], _CODES[kind.name], offset)
    return _string(entry.name) + fields


def _file_type(weights: Mapping[str, int]) -> int:
    """The label by which programs list the file: that of the type with the most weights."""
    from gguf import LlamaFileType

    name = max(weights, key=weights.__getitem__, default="F32")
    labels = (f"MOSTLY_{name}{ending}" for ending in ("", "_M", "_MOE"))
    return next((int(LlamaFileType[x]) for x in labels if x in LlamaFileType.__members__), 0)


def write_file(
    path: Path,
    metadata: Mapping[str, object],
    entries: Sequence[Entry],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """The header comes last, into the room that was left for it."""
    if long := next((e.name for e in entries if len(e.name.encode()) > MOST_NAME_BYTES), None):
        raise ValueError(f"the name {long} is over llama.cpp's limit of {MOST_NAME_BYTES} bytes")
    values = {key: encoded(value) for key, value in metadata.items()}

    def header(listings: list[bytes], weights: Mapping[str, int]) -> bytes:
        every = values | {
            "general.file_type": values.get("general.file_type") or encoded(_file_type(weights))
        }
        counts = struct.pack("<IQQ", VERSION, len(entries), len(every))
        pairs = (_string(key) + value for key, value in every.items())
        return b"".join([GGUF_MAGIC, counts, *pairs, *listings])

    start = len(header([_listing(entry, TYPES[0], 0) for entry in entries], {}))
    start += -start % ALIGNMENT
    listings: list[bytes] = []
    weights: dict[str, int] = {}
    with path.open("wb") as file:
        file.write(bytes(start))
        for entry in entries:
            offset, kind, count = file.tell() - start, TYPES[0], math.prod(entry.shape)
            for kind, run in entry.runs():  # noqa: B007
                file.write(np.ascontiguousarray(run).data)
            assert file.tell() - start - offset == kind.bytes_of(count), entry.name
            file.write(bytes(-file.tell() % ALIGNMENT))
            listings.append(_listing(entry, kind, offset))
            if entry.name.startswith("blk."):  # The head keeps more bits than the rest.
                weights[kind.name] = weights.get(kind.name, 0) + count
            if progress:
                progress(len(listings), len(entries))
        file.seek(0)
        file.write(header(listings, weights))
