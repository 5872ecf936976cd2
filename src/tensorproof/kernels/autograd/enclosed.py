"""The Python containers that a checkpointed function reaches, as they were when it first ran.

A loop over layers goes on appending to its list of features, and binding its names anew, long
before the backward pass runs the function again.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from operator import is_
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, TypeAlias, TypeVar

from tensorproof.kernels.state import Stateful

T = TypeVar("T")
_Holder: TypeAlias = list[Any] | deque[Any] | dict[Any, Any] | CellType

# A function may close over a whole data set, which no call can afford to go through.
MOST_ENTRIES = 4096


def _contents(holder: _Holder) -> list[Any]:
    if not isinstance(holder, CellType):
        return [*holder, *holder.values()] if isinstance(holder, dict) else [*holder]
    with suppress(ValueError):  # It has no value yet.
        return [holder.cell_contents]
    return []


def _has(holder: _Holder, contents: list[Any]) -> bool:
    now = _contents(holder)
    return len(now) == len(contents) and all(map(is_, now, contents))


def _was_appended_to(holder: _Holder, old: list[Any]) -> bool:
    return isinstance(holder, list) and len(holder) > len(old) and all(map(is_, holder, old))


def _put(holder: _Holder, contents: list[Any]) -> None:
    if isinstance(holder, CellType):
        if contents:
            holder.cell_contents = contents[0]
        else:
            del holder.cell_contents
        return
    holder.clear()
    if isinstance(holder, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            holder[key] = value
    else:
        holder.extend(contents)


def _parts(value: object) -> Iterable[object]:
    """Of an object that is no holder itself. A module's changes are refused, and not undone."""
    if isinstance(value, FunctionType):
        return (*(value.__closure__ or ()), value.__defaults__)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, SimpleNamespace) or is_dataclass(type(value)):
        return () if isinstance(value, Stateful) else (getattr(value, "__dict__", None),)
    return value if isinstance(value, tuple) else ()


class Enclosed:
    """Made just before the first run of `work`."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._notes: list[tuple[_Holder, list[Any]]] = []
        waiting, seen, room = deque[object]([work]), set[int](), MOST_ENTRIES
        while waiting:  # Nearest first, so that the limit leaves out what lies deepest.
            value = waiting.popleft()
            size = len(value) if isinstance(value, list | deque | dict | tuple) else 0
            if id(value) in seen or size > room:
                continue
            seen.add(id(value))
            room -= size
            if isinstance(value, list | deque | dict | CellType):
                self._notes.append((value, contents := _contents(value)))
                waiting += contents
            else:
                waiting += _parts(value)

    def finish(self) -> None:
        """A list that the function appends to, such as a log, is to hear of the second run too."""
        self._notes = [note for note in self._notes if not _was_appended_to(*note)]

    def again(self, work: Callable[[], T]) -> T:
        """Run `work` on the old contents, and then put the present ones back."""
        changed = [
            (holder, old, _contents(holder)) for holder, old in self._notes if not _has(holder, old)
        ]
        try:
            for holder, old, _ in changed:
                _put(holder, old)
            return work()
        finally:
            for holder, _, present in changed:
                _put(holder, present)
