"""Finding and replacing the modules, variables and tensors in a module's attributes."""

from collections import deque
from collections.abc import Callable, Iterator, ValuesView
from types import FunctionType, GeneratorType
from typing import Any

from tensorproof import kernels as tp
from tensorproof.kernels.state import Attributes
from tensorproof.kernels.tree import require_depth

_UNSEARCHED = (set, frozenset, deque, ValuesView)


class Node(Attributes):
    """The base of `Module`, by which this file knows one."""


def _member(value: object) -> object | None:
    """`tp.checkpoint(block)` and `tp.capture(block)` stand for their block."""
    while type(value) is FunctionType:
        value = vars(value).get("__wrapped__")
    return value if isinstance(value, Node | tp.Variable | tp.Tensor) else None


def members_in(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    if (member := _member(value)) is not None:
        yield name, member
    elif isinstance(value, list | tuple | dict):
        require_depth(depth)
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if type(part) not in (int, float, str):
                yield from members_in(f"{name}.{key}", part, depth + 1)


def with_members(change: Callable[[str, Any], object], name: str, value: Any) -> object:
    """Lists and dicts change in place."""
    if (member := _member(value)) is not None:
        return value if (new := change(name, member)) is member else new
    if not isinstance(value, list | tuple | dict):
        return value
    items = dict(value.items() if isinstance(value, dict) else enumerate(value))
    made = {key: with_members(change, f"{name}.{key}", part) for key, part in items.items()}
    changed = {key: part for key, part in made.items() if part is not items[key]}
    if isinstance(value, tuple):
        return tuple.__new__(type(value), made.values()) if changed else value
    for key, part in changed.items():
        value[key] = part
    return value


def has_wrapper(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(has_wrapper, value.values() if isinstance(value, dict) else value))
    return type(value) is FunctionType and _member(value) is not None


def refuse_hiding(name: str, value: object) -> None:
    """Parameters in such a place would be neither trained nor saved."""
    holds_any = isinstance(value, _UNSEARCHED) and any(
        isinstance(part, Node | tp.Variable) for part in value
    )
    if holds_any or isinstance(value, GeneratorType | map):
        raise TypeError(
            f"`{name}` is a {type(value).__name__}, in which a module cannot find its parameters; "
            "use a list, a tuple or a dict"
        )
