"""The records of a JSON Lines file or of a JSON array, each with its place in the file."""

import json
import re
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorproof.models.text.conversations import MOST_DEPTH
from tensorproof.text import read_text

# Files that were joined have a byte order mark at each seam.
_SPACE = re.compile(r"[\s\ufeff]*")


@contextmanager
def blaming(path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise ValueError(f"{path}, {place}: it is nested more than {MOST_DEPTH} deep") from error
    except ValueError as error:
        raise ValueError(f"{path}, {place}: {error}") from error


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'"{key}" is given twice')
    return fields


def _is_message(value: object, example_keys: Collection[str]) -> bool:
    keys = {key.strip().lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from", "content", "value"}) and keys.isdisjoint(example_keys)


class _Reader:
    def __init__(self, path: Path, example_keys: Collection[str], text: str) -> None:
        self._example_keys = example_keys
        self._path, self._text = path, text
        self._decoder = json.JSONDecoder(object_pairs_hook=_object)
        self._line, self._counted = 1, 0

    def _line_at(self, at: int) -> int:
        self._line += self._text.count("\n", self._counted, at)
        self._counted = at
        return self._line

    def _skip(self, at: int) -> int:
        space = _SPACE.match(self._text, at)
        assert space is not None
        return space.end()

    def _value(self, at: int, place: str) -> tuple[object, int]:
        """And where the next begins."""
        with blaming(self._path, place):
            try:
                value, end = self._decoder.raw_decode(self._text, at)
            except json.JSONDecodeError as error:
                where = f"line {error.lineno}, column {error.colno}"
                raise ValueError(f"not valid JSON ({error.msg}: {where})") from error
        return value, self._skip(end)

    def _lists_records(self, at: int) -> bool:
        """An array is one conversation if it begins with a message."""
        first = self._skip(at + 1)
        if self._text[at] != "[" or self._text.startswith("]", first):
            return False
        return not _is_message(self._value(first, f"line {self._line}")[0], self._example_keys)

    def _items(self, at: int) -> Generator[tuple[str, object], None, int]:
        number = 0
        while not self._text.startswith("]", at):
            if number and not self._text.startswith(",", at):
                with blaming(self._path, f"line {self._line_at(at)}"):
                    raise ValueError(f"not valid JSON (expecting ',' or ']' after item {number})")
            at, number = self._skip(at + 1), number + 1
            place = f"item {number} (line {self._line_at(at)})"
            value, at = self._value(at, place)
            yield place, value
        return self._skip(at + 1)

    def __iter__(self) -> Iterator[tuple[str, object]]:
        at = self._skip(0)
        while at < len(self._text):
            place = f"line {self._line_at(at)}"
            if self._lists_records(at):
                at = yield from self._items(at)
            else:
                value, at = self._value(at, place)
                yield place, value


def read_records(
    path: Path, example_keys: Collection[str], text: str | None = None
) -> Iterator[tuple[str, object]]:
    """Each value of the file, or each item where that is an array of anything but messages.

    An object with one of `example_keys` is no message. `text` is the file's, if it has been read.
    """
    return iter(_Reader(path, example_keys, read_text(path) if text is None else text))
