"""`x[...]`, in terms of ops."""

from types import EllipsisType
from typing import TypeGuard

import numpy as np

from tensorproof.kernels import interchange, rules
from tensorproof.kernels.convert import TensorLike
from tensorproof.kernels.ops import indexing, layout
from tensorproof.kernels.tensor import Box, Tensor, as_tensor

_BASIC = frozenset({int, slice, EllipsisType, type(None)})


def subscript(x: Tensor, key: object) -> Tensor:
    """NumPy's basic indexing, as a view, or a selection by one array of indices."""
    key = key if isinstance(key, tuple) else (key,)
    if not _BASIC.issuperset(map(type, key)):
        for part in key:
            if isinstance(part, Box):  # Its rules hold, as they do on either side of an operator.
                return type(part)(x)[key]
        key = tuple(map(as_tensor, key))
        _refuse_advanced_combinations(key)
    entries = spelled_out(x, key)
    view = x
    shape: list[int] = []
    axis = 0
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        if isinstance(entry, slice):
            if entry != slice(None):
                view = layout.slice(view, entry.start, entry.stop, entry.step, axis)
            shape.append(view.shape[axis])
        elif _is_array(entry):
            index = index_tensor(entry, x.device)
            view = indexing.index_select(view, index, axis)
            shape.extend(index.shape)
            axis += index.ndim - 1
        else:
            position = _position(entry, view.shape[axis])
            view = layout.slice(view, position, position + 1, axis=axis)
        axis += 1
    return layout.reshape(view, tuple(shape))


def _refuse_advanced_combinations(key: tuple[object, ...]) -> None:
    """NumPy pairs several arrays up, and moves an array's axes if an integer stands apart."""
    arrays = sum(isinstance(entry, list) or getattr(entry, "ndim", 0) > 0 for entry in key)
    picks = [i for i, e in enumerate(key) if not isinstance(e, slice | EllipsisType | None)]
    if arrays > 1 or (arrays and picks[-1] - picks[0] >= len(picks)):
        raise TypeError(
            "indexing: use one array of indices, with any integers next to it; index in two "
            "steps, or use tp.take_along_axis"
        )


def _is_array(entry: object) -> TypeGuard[TensorLike]:
    return isinstance(entry, Tensor | list | np.ndarray)


def index_tensor(entry: TensorLike, device: str) -> Tensor:
    if isinstance(entry, Tensor):
        return entry
    with rules.errors_of("indexing"):
        is_empty = not interchange.nested_array(entry).size
    return interchange.asarray(entry, "int64" if is_empty else None, device)


def _position(entry: object, length: int) -> int:
    with rules.errors_of("indexing"):
        position = rules.as_integer(entry, "index")
    if not -length <= position < length:
        raise IndexError(f"indexing: {position} is outside an axis of length {length}")
    return position % length


def spelled_out(x: Tensor, key: tuple[object, ...]) -> list[object]:
    """The key with a full slice for each axis that it leaves to `...`, or leaves out."""
    gaps = [place for place, entry in enumerate(key) if entry is Ellipsis]
    named = sum(entry is not None and entry is not Ellipsis for entry in key)
    if len(gaps) > 1:
        raise IndexError("indexing: only one ... is allowed")
    if named > x.ndim:
        raise IndexError(f"indexing: {named} indices are too many for {x._spec}")
    gap = gaps[0] if gaps else len(key)
    return [*key[:gap], *[slice(None)] * (x.ndim - named), *key[gap + 1 :]]
