"""A GGUF file that llama-gguf-split has cut into parts, each with a header of its own."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorproof.models.config import Config
from tensorproof.models.formats.gguf.header import MOST_ENTRIES, GgufTensor, read_header
from tensorproof.models.formats.source import Name, find_gguf, gguf_finder, split_revision
from tensorproof.serialization.pinned import PinnedFile

MOST_PARTS = 512  # Each stays open.
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class GgufFiles(NamedTuple):
    metadata: Config  # which is all in the first
    tensors: dict[str, GgufTensor]
    files: list[PinnedFile]
    spans: dict[str, tuple[int, int]]  # of the keys' values


def _position(values: Mapping[str, Any]) -> tuple[object, ...]:
    return tuple(values.get(f"split.{key}") for key in ("no", "count", "tensors.count"))


def _part_names(first: Config, count: int) -> list[str]:
    path, number = first.path, first.values.get("split.no", 0)
    named = _NUMBERED.fullmatch(path.name)
    stem, suffix = (named[1], named[4]) if named else ("NAME", ".gguf")
    names = [f"{stem}-{part:05}-of-{count:05}{suffix}" for part in range(1, count + 1)]
    if number != 0:
        which = f"part {number + 1} of {count}" if type(number) is int else "a later part"
        raise ValueError(f"{path} is {which} of a split GGUF file; name the first, {names[0]}")
    if path.name != names[0]:
        raise ValueError(
            f"{path} is the first of {count} parts, which are found by their names: "
            f"{names[0]} to {names[-1]}"
        )
    return names


def _refuse_later_part(name: Name) -> None:
    """By its name, before a download of gigabytes. A file at hand is judged by its header."""
    path = Path(split_revision(os.fspath(name))[0]).expanduser()
    if not path.exists() and (named := _NUMBERED.fullmatch(path.name)) and int(named[2]) > 1:
        first = f"{named[1]}-00001-of-{named[3]}{named[4]}"
        raise ValueError(f"{name} is a later part of a split GGUF file; name the first, {first}")


def open_files(name: Name) -> GgufFiles:
    """The file of this name, and the other parts beside it if it is the first of several."""
    _refuse_later_part(name)
    path = find_gguf(name)
    files = [PinnedFile(path)]
    values, tensors, spans = read_header(files[0])
    metadata = Config(path, values)
    if metadata.number("split.count", 0) <= 1:  # A file that was joined has 0.
        return GgufFiles(metadata, tensors, files, spans)
    count = metadata.size("split.count", at_most=MOST_PARTS)
    names, find = _part_names(metadata, count), gguf_finder(name)
    total = metadata.size("split.tensors.count", at_most=MOST_ENTRIES)
    for number, part in enumerate(names[1:], 1):
        if (found := find(part)) is None:
            raise FileNotFoundError(f"{name} is in {count} parts, and {part} is missing")
        files.append(PinnedFile(found))
        own_values, own, _ = read_header(files[-1])
        if _position(own_values) != (number, count, total):
            raise ValueError(f"{found} is not part {number + 1} of {path.name}, by its own header")
        if twice := next((tensor for tensor in own if tensor in tensors), None):
            raise ValueError(
                f"{found} is a part of another file than {path.name}: it holds {twice}, "
                f"and so does {tensors[twice].file.path.name}"
            )
        tensors |= own
    if len(tensors) != total:
        raise ValueError(
            f"the parts of {path} hold {len(tensors)} tensors and not {total}, "
            "so one of them is a part of another file"
        )
    return GgufFiles(metadata, tensors, files, spans)
