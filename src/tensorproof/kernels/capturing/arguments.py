"""All that a recording may depend on in a captured function's arguments.

A container is open: `capture` can build one like it around other tensors, so those that it holds
are inputs. Any other object is closed, and counts with its whole state, tensors included.
"""

import copy
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, TypeAlias, cast

import numpy as np

from tensorproof.kernels.capturing.surroundings import (
    MOST_ARRAY_BYTES,
    UnknownStateError,
    cells_of,
    is_library_code,
)
from tensorproof.kernels.state import Stateful
from tensorproof.kernels.tensor import Box, Tensor
from tensorproof.kernels.tree import MAX_DEPTH, require_depth
from tensorproof.kernels.variable import Variable

Parts: TypeAlias = tuple[Sequence[object], Sequence[object]]
"""A container's keys, if it has any, and its values."""

_DICTS = (dict, OrderedDict, defaultdict)
_PLAIN = frozenset([type(None), bool, int, str, bytes])
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_MOST_VALUES = 100_000


def _attributes(value: object) -> dict[str, object]:
    """Whatever its class would leave out of a pickle."""
    state: Any = object.__getstate__(value)
    own, in_slots = state if type(state) is tuple else (state, None)
    return {**(own or {}), **(in_slots or {})}


def parts_of(value: Any) -> Parts | None:
    """None unless `value` is a container."""
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return (), tuple(value)
    if kind in _DICTS:
        return tuple(value), tuple(value.values())
    if issubclass(kind, Box):
        return (), (value._held,)
    if issubclass(kind, tuple) and hasattr(kind, "_fields") and not _attributes(value):
        return (), value
    # One that compares by identity cannot be stood in for by a copy.
    if is_dataclass(kind) and kind.__eq__ is not object.__eq__ and kind.__new__ is object.__new__:
        attributes = _attributes(value)
        return tuple(attributes), tuple(attributes.values())
    return None


def refill(container: Any, keys: Sequence[Any], values: Sequence[object]) -> None:
    if type(container) is list:
        container[:] = values
    elif type(container) in _DICTS:
        container.clear()
        container.update(zip(keys, values, strict=True))
    elif isinstance(container, Box):
        (container._held,) = cast(Sequence[Tensor], values)
    else:
        for name in _attributes(container).keys() - set(keys):
            object.__delattr__(container, name)
        for name, value in zip(keys, values, strict=True):
            object.__setattr__(container, name, value)


def rebuilt(container: object, keys: Sequence[object], values: Sequence[object]) -> object:
    if isinstance(container, tuple):
        return tuple.__new__(type(container), values)
    is_built_bare = is_dataclass(container) or isinstance(container, Box)
    made = object.__new__(type(container)) if is_built_bare else copy.copy(container)
    refill(made, keys, values)
    return made


def with_leaves(change: Callable[[object], object], tree: object, depth: int = 0) -> Any:
    """New containers of the same types, with `change` of all else."""
    parts = parts_of(tree)
    if parts is None:
        return change(tree)
    require_depth(depth)
    return rebuilt(tree, parts[0], [with_leaves(change, part, depth + 1) for part in parts[1]])


class Form:
    """Two calls whose `key`s are equal differ only in the values of their `tensors`."""

    def __init__(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        self.tensors: list[Tensor] = []
        self.held: list[object] = []
        """The closed objects. The key has their ids, so it means something only while they live."""
        self._places: dict[int, int] = {}
        self._seen: dict[int, int] = {}
        self._key: list[object] = [len(args), *kwargs]
        for value in (*args, *kwargs.values()):
            self._open(value, 1)
        self.key = tuple(self._key)

    def _open(self, value: Any, depth: int) -> None:
        kind: Any = type(value)
        if kind is Tensor:
            place = self._places.setdefault(id(value), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(value)
                self._key.append(value._spec)
            else:
                self._key += Tensor, place
        elif kind in _PLAIN:
            self._key += kind, value
        elif parts := parts_of(value):
            require_depth(depth)
            self._key += kind, len(parts[1])
            for name in parts[0]:
                self._closed(name, depth + 1)
            for part in parts[1]:
                self._open(part, depth + 1)
            if kind is defaultdict:
                self._closed(value.default_factory, depth + 1)
        elif kind is np.ndarray:
            raise TypeError(
                "capture: an argument holds a ndarray; make it a tensor with tp.asarray"
            )
        else:
            self._closed(value, depth)

    def _closed(self, value: Any, depth: int) -> None:
        kind: Any = type(value)
        key = self._key
        # With the type and the bits, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        if kind in _PLAIN:
            key += kind, value
        elif kind is float:
            key += kind, struct.pack("d", value)
        elif id(value) in self._seen:
            key += object, self._seen[id(value)]
        elif depth > MAX_DEPTH or len(self.held) > _MOST_VALUES:
            raise UnknownStateError
        else:
            self._seen[id(value)] = len(self.held)
            self.held.append(value)
            # What a module holds is among the function's surroundings, and compared there.
            is_whole = issubclass(kind, Tensor | Variable | Stateful | type | ModuleType | Enum)
            state = () if is_whole and not issubclass(kind, Box) else _state_of(value)
            if len(state) > _MOST_VALUES:
                raise UnknownStateError
            key += kind, id(value) if is_whole or kind.__eq__ is object.__eq__ else 0, len(state)
            for part in state:
                self._closed(part, depth + 1)


def _state_of(value: Any) -> Sequence[object]:
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return tuple(value)
    if kind is dict:
        return (*value, *value.values())
    if issubclass(kind, Box):
        return (value._held,)
    if kind is FunctionType:
        if is_library_code(value):
            return (getattr(value, "__wrapped__", None),)
        enclosed = [cell.cell_contents for cell in cells_of(value).values()]
        return (*enclosed, value.__defaults__, value.__kwdefaults__, vars(value))
    if kind.__new__ is object.__new__ and not kind.__flags__ & _WRITTEN_IN_C:
        return (_attributes(value),)
    if isinstance(value, np.ndarray) and value.nbytes > MOST_ARRAY_BYTES:
        raise UnknownStateError
    # What is written in C shows its state only to `copy` and `pickle`.
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        raise UnknownStateError from None
    if isinstance(reduced, str):  # a global's name
        return (id(value), _attributes(value))
    items = [tuple(part or ()) for part in reduced[3:5]]
    return (*reduced[1:3], *items, _attributes(value))


class StandIns:
    """The arguments around other tensors. A container that holds none is passed as it is."""

    def __init__(
        self, arguments: object, tensors: Sequence[Tensor], aliases: Sequence[Tensor]
    ) -> None:
        self._made: dict[int, object] = dict(zip(map(id, tensors), aliases, strict=True))
        self._originals: dict[int, object] = dict(zip(map(id, aliases), tensors, strict=True))
        self._copies: list[tuple[Any, list[object]]] = []
        self.arguments = self._stand_in(arguments)

    def _stand_in(self, value: object) -> Any:
        if id(value) not in self._made and (parts := parts_of(value)):
            keys, values = parts[0], [self._stand_in(part) for part in parts[1]]
            if not _are_same(values, parts[1]):
                made = self._made[id(value)] = rebuilt(value, keys, values)
                self._originals[id(made)] = value
                self._copies.append((made, [*keys, *values]))
        return self._made.get(id(value), value)

    def pass_changes_on(self) -> bool:
        """Do to the caller's containers what was done to their copies. True if there was any."""
        has_changed = False
        for made, before in self._copies:
            keys, values = parts_of(made) or ((), made)
            if not _are_same([*keys, *values], before):
                originals = [self._originals.get(id(value), value) for value in values]
                refill(self._originals[id(made)], keys, originals)
                has_changed = True
        return has_changed


def _are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return list(map(id, these)) == list(map(id, those))
