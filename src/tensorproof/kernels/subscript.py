"""`x[...]`, in terms of ops."""

from types import EllipsisType
from typing import TypeGuard

import numpy as np

from tensorproof.kernels import interchange, rules
from tensorproof.kernels.convert import TensorLike
from tensorproof.kernels.ops import indexing, layout
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Box, Tensor, as_tensor
from tensorproof.kernels.views import KnownView, is_unwatched, known_view, remember

_BASIC = frozenset({int, slice, EllipsisType, type(None)})
_END_OF_SLICE = frozenset({int, type(None)})

# By spec: its first row, the number of rows, and the bytes from each to the next.
_rows: dict[Spec, tuple[KnownView, int, int] | None] = {}
_views: dict[tuple[object, ...], KnownView | None] = {}


def subscript(x: Tensor, key: object) -> Tensor:
    """NumPy's basic indexing, as a view, or a selection by one array of indices."""
    if not is_unwatched(x):
        return _by_ops(x, key)
    spec = x._spec
    if type(key) is int:
        if rows := _rows.get(spec):
            (row, repeat), length, step = rows
            if -length <= key < length:
                return Tensor(row, repeat(x._array, key % length * step), x._lease)
        made = _by_ops(x, key)
        if spec not in _rows:
            first, step = known_view(x, _by_ops(x, 0)), spec.strides[0] * spec.dtype.itemsize
            remember(_rows, spec, first and (first, spec.shape[0], step))
        return made
    parts: list[object] = [spec]
    for part in key if type(key) is tuple else (key,):
        if type(part) is slice:
            part = start, stop, stride = part.start, part.stop, part.step
            if not _END_OF_SLICE.issuperset((type(start), type(stop), type(stride))):
                return _by_ops(x, key)
        elif type(part) not in _BASIC:
            return _by_ops(x, key)
        parts.append(part)
    if view := _views.get(exact := tuple(parts)):
        return Tensor(view[0], view[1](x._array), x._lease)
    made = _by_ops(x, key)
    remember(_views, exact, known_view(x, made))
    return made


def _by_ops(x: Tensor, key: object) -> Tensor:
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
