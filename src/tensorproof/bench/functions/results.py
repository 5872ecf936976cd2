"""What a function returned, as a tree of plain values that no later call can change."""

import dataclasses
from collections import deque
from collections.abc import Awaitable, Iterator, Mapping
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np

from tensorproof.bench.arrays import host_array, owner_of
from tensorproof.kernels.tree import require_depth

Branches: TypeAlias = dict[object, object] | list[object]


def branches_of(value: object) -> Branches | None:
    """Mappings and records by name, sequences by place. None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, SimpleNamespace):
        return dict(vars(value).items())
    if isinstance(value, np.ma.MaskedArray):
        return {"data": value.filled(0), "mask": np.ma.getmaskarray(value)}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(value) if value.ndim else [value.item()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not owner_of(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def is_flat(value: object) -> bool:
    """A sequence of numbers or strings, which may be too long to walk one by one."""
    return isinstance(value, list | tuple) and set(map(type, value)) <= {bool, int, float, str}


def leaves_of(value: object, depth: int = 0) -> Iterator[object]:
    """A flat sequence counts as one leaf."""
    require_depth(depth)
    if (branches := branches_of(value)) is None or is_flat(branches):
        yield value
        return
    for part in branches.values() if isinstance(branches, dict) else branches:
        yield from leaves_of(part, depth + 1)


def snapshot(value: object, depth: int = 0) -> object:
    """Dicts and lists, with a NumPy copy of each array."""
    require_depth(depth)
    if (branches := branches_of(value)) is None:
        return np.array(host_array(value)) if owner_of(value) else value
    if is_flat(branches):
        return branches
    if isinstance(branches, dict):
        return {key: snapshot(part, depth + 1) for key, part in branches.items()}
    return [snapshot(part, depth + 1) for part in branches]


def require_finished(result: object, name: str) -> None:
    for leaf in leaves_of(result):
        if isinstance(leaf, Iterator | Awaitable) and not owner_of(leaf):
            getattr(leaf, "close", lambda: None)()
            raise TypeError(
                f"{name} returned a {type(leaf).__name__}, whose work is still to do and would "
                "not be timed; finish it inside the function, as with list(...)"
            )
