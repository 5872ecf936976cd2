"""What a captured function reaches by name, so that a replay can tell when any of it has changed.

From the function's code the walk goes to its globals and enclosed names, on to the attributes that
the code mentions, into lists and dicts, and to the code of each function that it meets. Of a
module or an optimizer every attribute counts, but is compared only after one of them has changed.
"""

import io
import pickle
import random
import sys
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from operator import call, getitem, is_
from queue import SimpleQueue
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from tensorproof.kernels.capturing.mentions import names_in
from tensorproof.kernels.state import Stateful, latest_change
from tensorproof.kernels.tensor import Box, Tensor
from tensorproof.kernels.tree import MAX_DEPTH
from tensorproof.kernels.variable import Variable

_LIBRARIES = sys.stdlib_module_names | {"tensorproof", "numpy"}
_MOST_VALUES = 1 << 15
MOST_ARRAY_BYTES = 1 << 20
_BUFFERS = (np.ndarray, array, bytearray, memoryview)
_LEAVES = (Tensor, str, type(None), bool, int, float)
# Their state is hidden, and is there to be changed.
_OPAQUE = (ContextVar, SimpleQueue, threading.local)
# A file is mostly there to be written, and a proxy has every special method.
_NOT_ITERATORS = (io.IOBase, weakref.ProxyType, weakref.CallableProxyType)
# What their methods keep has no bearing on a result.
_BYSTANDERS = ("tensorproof", "logging", "argparse", "builtins", "types", "typing")
# The methods that Python calls without the code naming them.
_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")
_IMPLIED = frozenset(
    f"__{name}__"
    for name in (
        *("call", "getitem", "getattr", "iter", "next", "reversed", "len", "contains", "enter"),
        *("bool", "int", "index", "float", "neg", *_OPERATORS, *(f"r{op}" for op in _OPERATORS)),
    )
)
_OF_A_CLASS = ("__new__", "__init__", "__post_init__", "__eq__")
# With these, code can read an attribute that it does not name.
_REFLECTIONS = frozenset(
    ["getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "deepcopy"]
)
# Called without a seed, these give a generator that never repeats.
_GENERATOR_MAKERS = frozenset(["default_rng", "RandomState", "Random", "SystemRandom"])
_REFLECTED = ""  # among the names done, a mark that no attribute has
_NO_ATTRIBUTES: dict[str, object] = {}
_GONE = (LookupError, AttributeError, ValueError)


class UnknownStateError(Exception):
    """A call depends on state that cannot be read, or on too much to read each time."""


def is_library_code(function: FunctionType) -> bool:
    """Its state is its own affair. Only a function that it wraps can be the user's."""
    return str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """Those of its enclosed names that have a value."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            cell.cell_contents  # noqa: B018
            cells[name] = cell
    return cells


def _own_attributes(owner: object) -> dict[str, object]:
    """Those of a class do not count."""
    with suppress(AttributeError):
        if not issubclass(type(owner), type):
            own: dict[str, object] = object.__getattribute__(owner, "__dict__")
            return own
    return _NO_ATTRIBUTES


def _state_reader(value: Any) -> Callable[[], object] | None:
    """For a random generator, or a module that draws from one of its own."""
    kind = type(value)
    if issubclass(kind, random.SystemRandom):
        return object  # It has no state, and never gives the same.
    if value is random or issubclass(kind, random.Random):
        return partial(value.getstate)
    if kind is ModuleType and value.__name__ == "numpy.random":
        return lambda: pickle.dumps(value.get_state())
    if str(kind.__module__).startswith("numpy.random"):
        return partial(pickle.dumps, value)
    return None


def _hides_its_state(kind: type) -> bool:
    """As an iterator does, or another library's tensor, which may change in place."""
    is_iterator = issubclass(kind, Iterator) and not issubclass(kind, _NOT_ITERATORS)
    return is_iterator or issubclass(kind, _OPAQUE) or hasattr(kind, "__dlpack__")


def _may_be_used_by_us(part: object, depth: int = 0) -> bool:
    """As a submodule or a function is, though the user's code does not name it."""
    if isinstance(part, list | tuple | dict) and depth < MAX_DEPTH:
        parts = part.values() if isinstance(part, dict) else part
        return any(_may_be_used_by_us(inner, depth + 1) for inner in parts if inner is not part)
    return callable(part) or isinstance(part, Stateful | Variable)


class Surroundings:
    """Each binding is a way to read it, and the value that it had."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.variables: set[Variable] = set()
        self._reads: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._texts: set[str] = set()
        self._globals: set[str] = set()
        self._generators: list[tuple[Callable[[], object], object]] = []
        self._array_bytes = 0
        self._waiting = list(roots)
        self._attributes = set(_IMPLIED)
        self._states: list[tuple[Stateful, Sequence[object]]] = []
        self._compared_after: object = None
        self._seen: dict[int, object] = {}
        self._owners: list[tuple[object, set[str]]] = []
        self._methods: set[tuple[type, str]] = set()
        self.is_only_ours = True
        """Whether no code of the user's was met, which might read what is not there yet."""
        self._walk()

    def add(self, root: object) -> None:
        if id(root) not in self._seen:
            self._waiting.append(root)
            self._walk()

    def _walk(self) -> None:
        seen, owners = self._seen, self._owners
        while self._waiting:
            while self._waiting:
                if max(len(seen) - len(self._states), len(self._reads)) > _MOST_VALUES:
                    raise UnknownStateError
                value = self._waiting.pop()
                if id(value) not in seen:
                    seen[id(value)] = value
                    if self._enter(value):
                        owners.append((value, set()))
            # Code that was met later may mention more of an object's attributes.
            reflects = not _REFLECTIONS.isdisjoint(self._globals | self._attributes)
            for owner, done in owners:
                names = self._attributes | self._unnamed(owner, reflects, done)
                for name in names - done:
                    self._attribute(owner, name)
                done |= names

    def _unnamed(self, owner: Any, reflects: bool, done: set[str]) -> set[str]:
        """The attributes that code may read without naming them."""
        is_class = issubclass(type(owner), type)
        names: set[str] = set(_OF_A_CLASS) if is_class else set()
        if not reflects:
            return names
        bases = (owner if is_class else type(owner)).__mro__
        spaces = [vars(base) for base in bases if _package_of(base) not in _LIBRARIES]
        spaces.append(_own_attributes(owner))
        if _REFLECTED not in done:
            for space in spaces:
                self._bind_equal(partial(len, space))
        if type(owner) is not ModuleType:
            names |= {name for space in spaces for name in space if not name.startswith("__")}
        return names | self._texts | {_REFLECTED}

    def _bind(self, read: Callable[[], object]) -> None:
        with suppress(*_GONE):
            value = read()
            self._waiting.append(value)
            self._reads.append(read)
            self._values.append(value)

    def _bind_equal(self, read: Callable[[], object]) -> None:
        """For a value that is made anew each time that it is read."""
        value = read()
        self._bind(lambda: read() == value)

    def _enter(self, value: Any) -> bool:
        """Follow what needs no name. True if `value` may have attributes too."""
        kind = type(value)
        if kind in _LEAVES:
            return False
        if issubclass(kind, Variable):
            self.variables.add(value)
            if isinstance(value, Stateful):
                self._states.append((value, value._state()))
        elif issubclass(kind, Box):
            self._bind(value._read)
        elif issubclass(kind, Stateful):
            return self._stateful(value)
        elif read := _state_reader(value):
            self._generators.append((read, read()))
            self.is_only_ours = False
        elif issubclass(kind, _BUFFERS):
            self._array(value)
        elif _hides_its_state(kind):
            raise UnknownStateError
        elif kind in (BuiltinMethodType, MethodWrapperType):
            self._waiting.append(value.__self__)
        elif issubclass(kind, set | deque):
            self._collection(value)
            return kind not in (set, deque)
        elif kind is FunctionType:
            self._function(value)
        elif kind is MethodType:
            self._waiting += value.__func__, value.__self__
        elif kind is partial:
            self._waiting += value.func, value.args, tuple(value.keywords.values())
        elif kind is property:
            self._waiting.append(value.fget)
        elif kind in (staticmethod, classmethod):
            self._waiting.append(value.__func__)
        elif issubclass(kind, tuple | list | dict):
            self._container(value)
            return kind not in (tuple, list, dict)
        elif kind is ModuleType:
            return value.__name__.partition(".")[0] not in _LIBRARIES
        else:
            return True
        return False

    def _stateful(self, owner: Stateful) -> bool:
        """True if its class is the user's, whose code says what else of it matters."""
        state, is_ours = owner._state(), _package_of(type(owner)) == "tensorproof"
        self._states.append((owner, state))
        self._attributes.update(owner._entry_points)
        parts = (part for part in state if type(part) not in _LEAVES)
        self._waiting += parts if is_ours else filter(_may_be_used_by_us, parts)
        return not is_ours

    def _function(self, function: FunctionType) -> None:
        self._waiting.append(vars(function).get("__wrapped__"))
        if is_library_code(function):
            return
        self.is_only_ours = False
        names = names_in(function.__code__)
        if names.bare_calls & _GENERATOR_MAKERS:
            raise UnknownStateError
        self._attributes |= names.attributes
        self._globals |= names.globals
        self._texts |= names.texts
        for name in names.imports:  # `import a.b` gives the name `a`.
            for imported in (name, name.partition(".")[0]):
                self._bind(partial(sys.modules.get, imported))
        has_numpy = any(function.__globals__.get(name) is np for name in names.globals)
        if "random" in names.attributes and (has_numpy or "numpy" in names.imports):
            self._waiting.append(np.random)
        self._waiting += function.__defaults__, tuple((function.__kwdefaults__ or {}).values())
        for name in names.globals:
            self._bind(partial(getitem, function.__globals__, name))
        for name, cell in cells_of(function).items():
            if name in names.enclosed:
                self._bind(partial(getattr, cell, "cell_contents"))

    def _array(self, buffer: object) -> None:
        self._array_bytes += np.asarray(buffer).nbytes
        if self._array_bytes > MOST_ARRAY_BYTES:
            raise UnknownStateError
        self._bind_equal(lambda: np.asarray(buffer).tobytes())

    def _container(self, container: Collection[object]) -> None:
        if len(container) > _MOST_VALUES:
            raise UnknownStateError
        if isinstance(container, tuple):
            self._waiting += container
        elif isinstance(container, dict):
            self._collection(container)
            self._collection(dict.values(container))
        else:
            self._collection(container)

    def _collection(self, items: Collection[object]) -> None:
        held = tuple(items)
        self._waiting.append(held)
        self._bind(lambda: len(items) == len(held) and all(map(is_, items, held)))

    def _attribute(self, owner: Any, name: str) -> None:
        """Without running any code of its class."""
        kind = type(owner)
        is_class = issubclass(kind, type)
        own = _own_attributes(owner)
        if issubclass(kind, Stateful):  # so that a model of many modules needs no binding for each
            if name in own:
                return self._waiting.append(own[name])
            if type(getattr(kind, name, None)) is not MemberDescriptorType:
                if (kind, name) not in self._methods:
                    self._methods.add((kind, name))
                    self._attribute(kind, name)
                return
        bases = (owner if is_class else kind).__mro__
        classes = [vars(base) for base in bases]
        shared: Any = next((names for names in classes if name in names), {})
        if name in own:
            self._bind(partial(own.get, name))
        elif name not in shared:
            return
        elif type(shared[name]) is MemberDescriptorType and not is_class:
            self._bind(partial(shared[name].__get__, owner))
        else:
            self._bind(partial(own.get, name))
            self._bind(partial(shared.get, name))
            if hasattr(type(shared[name]), "__get__"):
                self._waiting += (names[name] for names in classes if name in names)  # for `super`
                # Such a method's code is not followed, so all that it could read counts.
                package = _package_of(next(base for base in bases if name in vars(base)))
                if package in _LIBRARIES and package not in _BYSTANDERS:
                    self._waiting.append(own)

    def settle(self) -> bool:
        """After the recording: False if the function has changed what it reads."""
        if not self.is_only_ours:  # and so no other recording can share them
            self._seen, self._owners = {}, []
        return all(read() == state for read, state in self._generators) and self.are_unchanged()

    def are_unchanged(self) -> bool:
        try:
            if (change := latest_change[0]) is not self._compared_after:
                if not all(owner._has_state(state) for owner, state in self._states):
                    return False
                self._compared_after = change
            return not self._reads or all(map(is_, map(call, self._reads), self._values))
        except (*_GONE, RuntimeError):  # as when another thread resizes a dict meanwhile
            return False
