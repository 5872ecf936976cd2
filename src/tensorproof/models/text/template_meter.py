"""Counts what one rendering of a chat template spends, and stops it at its limits.

Sizes are in characters, and work is in steps of about a microsecond.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any, TypeVar

from jinja2 import TemplateError, Undefined
from jinja2.utils import Namespace

from tensorproof.models.text.encoding import MOST_CHARACTERS

T = TypeVar("T")

MOST_HELD = 4 * MOST_CHARACTERS
MOST_INTEGER_BITS = 1024
MOST_DEPTH = 100
ITEM_SIZE = 16  # of each item of a list, besides what it holds
COPIED_IN_A_STEP, READ_IN_A_STEP = 4096, 256
# Smaller values cannot add up to much within the steps.
_SMALLEST_TRACKED = 128
_SWEEP_AFTER = MOST_CHARACTERS // 4


def check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        raise TemplateError(f"it makes more than {MOST_CHARACTERS:,} characters")


def check_bits(bits: int) -> None:
    if bits > MOST_INTEGER_BITS:
        raise TemplateError(f"it makes an integer of more than {MOST_INTEGER_BITS:,} bits")


def shallow_size(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, int):
        check_bits(value.bit_length())
        return 0
    return ITEM_SIZE * len(value) if isinstance(value, Collection) else 0


class Meter:
    def __init__(self, steps: int) -> None:
        self._most = self._left = steps
        self._held: dict[int, tuple[object, int]] = {}
        self._made_since_sweep = 0

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TemplateError(f"it takes more than {self._most:,} steps")

    def made(self, value: T, rate: int = COPIED_IN_A_STEP) -> T:
        """Pay for a new value, and count it for as long as the template holds it."""
        size = shallow_size(value)
        self.spend(1 + size // rate)
        if size >= _SMALLEST_TRACKED:
            check_size(size)
            self._held[id(value)] = value, size
            self._made_since_sweep += size
            if self._made_since_sweep > _SWEEP_AFTER:
                self._sweep()
        return value

    def _sweep(self) -> None:
        """Strings and lists take no weak references, so their counts tell which are in use."""
        held, self._made_since_sweep = self._held, 0
        self.spend(len(held) // 4)
        for key in reversed(list(held)):  # a list before what it holds
            if sys.getrefcount(held[key][0]) <= 2:  # ours, and the argument
                del held[key]
        if sum(size for _, size in held.values()) > MOST_HELD:
            raise TemplateError(f"it holds more than {MOST_HELD:,} characters at once")

    def read(self, value: object) -> int:
        """Pay for printing, comparing or hashing all of a value. Returns its size."""
        size = len(value) if isinstance(value, str) else self._deep_size(value, {}, 0)
        check_size(size)
        self.spend(size // READ_IN_A_STEP)
        return size

    def _deep_size(self, value: object, known: dict[int, tuple[object, int]], depth: int) -> int:
        """A list that holds another twice, sixty deep, is small until it is printed."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if value is None or isinstance(value, float | Undefined):
            return 0
        if id(value) in known:
            return known[id(value)][1]
        if depth == MOST_DEPTH:
            raise TemplateError(f"it reads a value that is nested more than {MOST_DEPTH} deep")
        if isinstance(value, Namespace):
            size = self._deep_size(value._Namespace__attrs, known, depth + 1)
        elif isinstance(value, Collection):
            self.spend(4 + len(value) // 2)
            parts = chain(value, value.values()) if isinstance(value, Mapping) else value
            size = sum(ITEM_SIZE + self._deep_size(part, known, depth + 1) for part in parts)
        elif type(value).__module__.startswith("jinja2") or (depth and isinstance(value, Iterator)):
            # More can be reached through these than can be measured.
            raise TemplateError(f"it uses a {type(value).__name__} as data")
        else:
            size = len(repr(value))
            self.spend(4 + size // READ_IN_A_STEP)
        known[id(value)] = value, size
        return size

    def each(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield self.made(item)

    def drained(self, value: object) -> Any:
        """An iterator as a list, so that it can be measured. Anything else as it is."""
        return self.made(list(self.each(value))) if isinstance(value, Iterator) else value

    def listed(self, items: object) -> int:
        """Pay for a list of what can be iterated over. Returns its length."""
        count = len(items) if isinstance(items, Sized) else 0
        check_size(ITEM_SIZE * count)
        self.spend(count // 8)
        return count

    def joined(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            check_size(size := size + len(piece))
            kept.append(piece)
        self.spend(len(kept) // 8)
        text: str = self.made("".join(kept))
        return text
