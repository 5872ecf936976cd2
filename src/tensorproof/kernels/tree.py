"""Trees: nested dicts, lists, tuples and named tuples, as parameters and gradients come."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from tensorproof.kernels.tensor import Tensor

__all__ = ["flatten", "leaves", "map", "unflatten"]

K = TypeVar("K")
T = TypeVar("T")

MAX_DEPTH = 64


def require_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"containers nest more than {MAX_DEPTH} deep, or one holds itself")


def _children(tree: object) -> dict[object, object] | None:
    """By their keys, fields or places. None for a leaf."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    return None


def _step(tree: object, key: object) -> str:
    return f".{key}" if isinstance(tree, tuple) and isinstance(key, str) else f"[{key!r}]"


def map_leaves(
    change: Callable[..., object],
    tree: object,
    *others: object,
    path: str = "",
    depth: int = 0,
    is_strict: bool = False,
) -> Any:
    """`tree` with `change(leaf, path, *the others' leaves)` for each leaf.

    What the others have where `tree` has None is dropped, or with `is_strict` refused.
    """
    require_depth(depth)
    if tree is None:
        if is_strict and any(other is not None for other in others):
            raise ValueError(f"the trees differ at {path or 'the top'}: only the first has None")
        return None
    if (children := _children(tree)) is None:
        return change(tree, path, *others)
    theirs = [_matching(children, other, path) for other in others]
    made = {
        key: map_leaves(
            change,
            part,
            *(t[key] for t in theirs),
            path=path + _step(tree, key),
            depth=depth + 1,
            is_strict=is_strict,
        )
        for key, part in children.items()
    }
    if isinstance(tree, Mapping):
        return made
    if hasattr(tree, "_fields"):
        return type(tree)(*made.values())
    return list(made.values()) if isinstance(tree, list) else tuple(made.values())


def _matching(children: dict[object, object], other: object, path: str) -> dict[object, object]:
    theirs = dict.fromkeys(children) if other is None else _children(other)
    if theirs is not None and theirs.keys() == children.keys():
        return theirs
    difference = f"one has a container and another a {type(other).__name__}"
    if theirs is not None:
        lone = next(k for k in (*children, *theirs) if (k in children) != (k in theirs))
        difference = f"only one has {lone!r}"
    raise ValueError(f"the trees differ at {path or 'the top'}: {difference}")


@overload
def map(fn: Callable[..., T], tree: Mapping[K, Tensor], *others: object) -> dict[K, T]: ...


@overload
def map(fn: Callable[..., object], tree: object, *others: object) -> Any: ...


def map(fn: Callable[..., object], tree: object, *others: object) -> Any:
    """`tree` with `fn` of each leaf, and of the leaves at the same place in `others`.

    None is no leaf, and stays. Any mapping gives a dict.
    """
    return map_leaves(lambda leaf, _, *rest: fn(leaf, *rest), tree, *others, is_strict=True)


def leaves(tree: object) -> list[Any]:
    """All that is neither a container nor None, in order."""
    found: list[object] = []
    map(found.append, tree)
    return found


def flatten(tree: object) -> dict[str, Any]:
    """The leaves by their paths, such as "layers.0.weight"."""
    flat: dict[str, object] = {}

    def enter(part: object, path: tuple[str, ...]) -> None:
        require_depth(len(path))
        if (children := _children(part)) is not None:
            for key, child in children.items():
                enter(child, (*path, str(key)))
        elif part is not None:
            if (name := ".".join(path)) in flat:
                raise ValueError(f"two leaves have the path {name!r}; rename a key")
            flat[name] = part

    enter(tree, ())
    return flat


def unflatten(flat: Mapping[str, object]) -> Any:
    """Nested dicts for such paths, with a list where the keys are 0, 1, 2 and so on."""
    return _nested([(name.split(".") if name else [], leaf) for name, leaf in flat.items()], ())


def _nested(entries: list[tuple[list[str], object]], path: tuple[str, ...]) -> object:
    require_depth(depth := len(path))
    groups: dict[str, list[tuple[list[str], object]]] = {}
    for keys, leaf in entries:
        if len(keys) == depth:
            if len(entries) > 1:
                raise ValueError(f"{'.'.join(path)!r} is both a leaf and a container")
            return leaf
        groups.setdefault(keys[depth], []).append((keys, leaf))
    made = {key: _nested(group, (*path, key)) for key, group in groups.items()}
    places = [str(place) for place in range(len(made))]
    return [made[place] for place in places] if made and made.keys() == set(places) else made
