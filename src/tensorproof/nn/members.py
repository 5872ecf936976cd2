"""Finding and replacing the modules, variables and tensors in a module's attributes."""

from collections import deque
from collections.abc import Callable, Iterable, ValuesView
from types import FunctionType, GeneratorType
from typing import Any, TypeAlias, TypeVar

from tensorproof import kernels as tp
from tensorproof.kernels.state import Attributes
from tensorproof.kernels.tree import require_depth

_UNSEARCHED = (set, frozenset, deque, ValuesView)


class Node(Attributes):
    """The base of `Module`, by which this file knows one."""


N = TypeVar("N", bound=Node)
Members: TypeAlias = list[tuple[str, object]]

_MEMBERS = (Node, tp.Variable, tp.Tensor)
_PLAIN = frozenset([int, float, bool, str, type(None)])


def _member(value: object) -> object | None:
    """`tp.checkpoint(block)` and `tp.capture(block)` stand for their block."""
    while type(value) is FunctionType:
        value = vars(value).get("__wrapped__")
    return value if isinstance(value, _MEMBERS) else None


def members_of(node: Node) -> Members:
    found: Members = []
    _collect(found, "", vars(node).items(), 0)
    return found


def _collect(
    found: Members, prefix: str, items: Iterable[tuple[object, object]], depth: int
) -> None:
    """Each generation and each new length of prompt walks a whole model, so this is kept lean."""
    for key, value in items:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, _MEMBERS):
            found.append((f"{prefix}{key}", value))
        elif isinstance(value, list | tuple | dict):
            require_depth(depth)
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            _collect(found, f"{prefix}{key}.", parts, depth + 1)
        elif (member := _member(value)) is not None:
            found.append((f"{prefix}{key}", member))


def walk(root: N, remove_duplicate: bool) -> list[tuple[str, N, Members]]:
    """`root` and all below it, parents first, each with its path and its members."""
    found: list[tuple[str, N, Members]] = []
    _enter(found, "", root, set(), remove_duplicate)
    return found


def _enter(found: list[Any], path: str, node: Node, barred: set[int], stay_barred: bool) -> None:
    barred.add(id(node))
    found.append((path, node, members := members_of(node)))
    for name, part in members:
        if isinstance(part, Node) and id(part) not in barred:
            _enter(found, f"{path}.{name}" if path else name, part, barred, stay_barred)
    if not stay_barred:  # It was barred only so that a module that holds its parent ends the walk.
        barred.remove(id(node))


def first_of(kind: type[N], node: Node, seen: set[int]) -> N | None:
    """The first of a kind that `walk` would give, without walking the rest."""
    if isinstance(node, kind):
        return node
    seen.add(id(node))
    for _, part in members_of(node):
        if not isinstance(part, Node) or id(part) in seen:
            continue
        if (found := first_of(kind, part, seen)) is not None:
            return found
    return None


def with_members(change: Callable[[str, Any], object], name: str, value: object) -> object:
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
