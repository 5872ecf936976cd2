"""The header of a GGUF file: its metadata, and where its tensors lie.

The `gguf` package's reader makes several arrays for each token, which takes seconds, and it
believes the counts that it reads. Here each count is held against the file's size first.
"""

import math
import struct
from collections.abc import Container
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorproof.kernels.spec import Shape
from tensorproof.models.formats.gguf.types import TYPES, TensorType, type_name
from tensorproof.models.formats.source import GGUF_MAGIC
from tensorproof.serialization.pinned import PinnedFile

VERSIONS = (2, 3)
MOST_HEADER_BYTES = 128 * 2**20
MOST_ENTRIES = 2**17  # of metadata, and of tensors
MOST_ITEMS = 2**22  # in all arrays together
MOST_AXES = 4

U32, U64, FLOAT32, STRING, ARRAY = 4, 10, 6, 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q"}
NUMBERS[12] = "d"
_LENGTH = struct.Struct("<Q")
_READ_AHEAD = 2**16
_SINGLY = 1024


@dataclass(frozen=True)
class GgufTensor:
    file: PinnedFile
    name: str
    shape: Shape  # slowest axis first, as everywhere but in the file
    type: TensorType
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.type.bytes_of(math.prod(self.shape))

    def bytes_at(self, start: int, count: int) -> NDArray[np.uint8]:
        """Those of `count` weights from `start`, which must be whole blocks."""
        data = np.empty(self.type.bytes_of(count), np.uint8)
        self.file.read_into(data.data, self.offset + self.type.bytes_of(start))
        return data

    def floats_at(self, start: int, count: int) -> NDArray[np.float32]:
        block = self.type.block_weights
        before, after = start % block, -(start + count) % block
        data = self.bytes_at(start - before, before + count + after)
        return self.type.floats(data.reshape(1, -1))[0, before : before + count]


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    spans: dict[str, tuple[int, int]]  # the offset and the size of each key's type and value


def _short_strings(window: bytearray, most: int) -> tuple[list[str], int]:
    """The first strings and their size, short of any that is long, empty or holds a zero.

    Each of the others begins with one byte of length and seven zeros, so all are found at once.
    """
    data, head = np.frombuffer(window, np.uint8), _LENGTH.size
    zeros = np.flatnonzero(data == 0)
    sevens = zeros[: 7 * min(most, len(zeros) // 7)].reshape(-1, 7)
    starts, texts = sevens[:, 0] - 1, sevens[:, -1] + 1
    ends = texts + data[starts]
    # A string is known to hold no zero only once the next zero has been seen.
    is_sound = (texts - starts == head)[:-1] & (ends[:-1] == starts[1:])
    count = int(np.argmin(np.append(is_sound, False)))
    if not count or starts[0] != 0:
        return [], 0
    is_kept = data[: starts[count]] != 0
    is_kept[starts[:count]], is_kept[texts[1:count] - 1] = False, True
    text = data[: starts[count]][is_kept].tobytes().decode(errors="replace")
    return text.split("\0"), int(starts[count])


class _Cursor:
    def __init__(self, file: PinnedFile) -> None:
        self.file, self.path = file, file.path
        self.at = len(GGUF_MAGIC)
        self.within = "the header"
        self._data = bytearray()  # as much of the file as has been needed
        self._items = 0

    def require(self, size: int) -> None:
        if self.at + size > self.file.size:
            raise ValueError(
                f"{self.path} is truncated or damaged: {self.within} claims more than the file's "
                f"{self.file.size:,} bytes"
            )
        if self.at + size > MOST_HEADER_BYTES:
            raise ValueError(f"{self.path}: the header is over the limit of 128 MiB")

    def _fetch(self, end: int) -> int:
        """Have the file's first `end` bytes at hand. Returns how many are."""
        if end > (have := len(self._data)):
            self.require(end - self.at)
            end = min(end + _READ_AHEAD, self.file.size, MOST_HEADER_BYTES)
            self._data += self.file.read(have, end - have)
        return len(self._data)

    def numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in NUMBERS:
            what = "an array of arrays" if kind == ARRAY else f"of the unknown type {kind}"
            raise ValueError(f"{self.path}: {self.within} is {what}, which is not supported")
        size = count * struct.calcsize(f"<{NUMBERS[kind]}")
        self._fetch(self.at + size)
        self.at += size
        return list(struct.unpack_from(f"<{count}{NUMBERS[kind]}", self._data, self.at - size))

    def number(self, kind: int) -> Any:
        return self.numbers(kind, 1)[0]

    def strings(self, count: int) -> list[str]:
        data, at, end, length_at = self._data, self.at, len(self._data), _LENGTH.unpack_from
        found = []
        for _ in range(count):
            start = at + _LENGTH.size
            if start > end:
                end = self._fetch(start)
            at = start + length_at(data, at)[0]
            if at > end:
                end = self._fetch(at)
            found.append(data[start:at].decode(errors="replace"))
        self.at = at
        return found

    def many_strings(self, count: int) -> list[str]:
        """As `strings`, which would take tenths of a second over a large vocabulary."""
        found: list[str] = []
        while len(found) < count:
            self._fetch(end := min(self.at + _READ_AHEAD, self.file.size, MOST_HEADER_BYTES))
            run, size = _short_strings(self._data[self.at : end], count - len(found))
            self.at += size
            found += run
            # If runs keep ending early, they are not worth their cost for each string.
            found += self.strings(min(count - len(found), 1 if 2 * size > _READ_AHEAD else _SINGLY))
        return found

    def value(self) -> Any:
        kind = self.number(U32)
        if kind == STRING:
            return self.strings(1)[0]
        if kind == FLOAT32:  # as the decimal that it was rounded from, such as 1e-5
            return float(str(np.float32(self.number(kind))))
        if kind != ARRAY:
            return self.number(kind)
        kind, count = self.number(U32), self.number(U64)
        self.require(count)
        self._items += count
        if self._items > MOST_ITEMS:
            raise ValueError(
                f"{self.path}: {self.within} passes the limit of {MOST_ITEMS:,} items in arrays"
            )
        if kind != STRING:
            return self.numbers(kind, count)
        return self.many_strings(count) if count > _SINGLY else self.strings(count)

    def name(self, taken: Container[str]) -> str:
        self.within = "the header"
        name = self.strings(1)[0]
        self.within = name[:100]
        if name in taken:
            raise ValueError(f"{self.path} holds {self.within} twice")
        return name

    def tensor(self) -> tuple[Shape, TensorType, int]:
        axes = self.number(U32)
        if not 1 <= axes <= MOST_AXES:
            raise ValueError(f"{self.path} is damaged: {self.within} has {axes} axes")
        shape = tuple(reversed(self.numbers(U64, axes)))
        code = self.number(U32)
        if code not in TYPES:
            raise ValueError(
                f"{self.path}: {self.within} has the type {type_name(code)}, which is not "
                f"supported; these are: {', '.join(kind.name for kind in TYPES.values())}"
            )
        if shape[-1] % TYPES[code].block_weights:
            raise ValueError(
                f"{self.path} is damaged: the rows of {self.within} hold {shape[-1]} weights, "
                f"which are no whole blocks of {TYPES[code].name}"
            )
        return shape, TYPES[code], self.number(U64)


def _parse(cursor: _Cursor) -> Header:
    path, version = cursor.path, cursor.number(U32)
    if version and version % 2**24 == 0:
        raise ValueError(f"{path} is a big-endian GGUF file, which is not supported")
    if version not in VERSIONS:
        raise ValueError(f"{path} is in GGUF version {version}; versions 2 and 3 are supported")
    tensor_count, key_count = cursor.numbers(U64, 2)
    cursor.require(_LENGTH.size * (tensor_count + key_count))
    if max(tensor_count, key_count) > MOST_ENTRIES:
        raise ValueError(f"{path} is over the limit of {MOST_ENTRIES:,} tensors or metadata keys")

    metadata: dict[str, Any] = {}
    spans = {}
    for _ in range(key_count):
        key, at = cursor.name(metadata), cursor.at
        metadata[key], spans[key] = cursor.value(), (at, cursor.at - at)
    listed: dict[str, tuple[Shape, TensorType, int]] = {}
    for _ in range(tensor_count):
        name = cursor.name(listed)
        listed[name] = cursor.tensor()

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise ValueError(f"{path}: general.alignment must be a power of two")
    start = cursor.at + -cursor.at % alignment
    tensors = {
        name: GgufTensor(cursor.file, name, shape, kind, start + offset)
        for name, (shape, kind, offset) in listed.items()
    }
    return Header(metadata, tensors, spans)


def read_header(file: PinnedFile) -> Header:
    """The metadata, and the tensors, each of which has bytes of its own within the file."""
    path, size = file.path, file.size
    if file.read(0, min(len(GGUF_MAGIC), size)) != GGUF_MAGIC:
        raise ValueError(f"{path} is not a GGUF file: it does not begin with GGUF")
    header = _parse(_Cursor(file))
    in_order = sorted(header.tensors.values(), key=lambda tensor: tensor.offset)
    for tensor in in_order:
        if tensor.end > size:
            raise ValueError(
                f"{path} is truncated or damaged: {tensor.name} claims to end at byte "
                f"{tensor.end:,}, and the file has {size:,}"
            )
    for first, second in pairwise(in_order):
        if first.end > second.offset:
            raise ValueError(f"{path} is damaged: {first.name} and {second.name} overlap")
    return header
