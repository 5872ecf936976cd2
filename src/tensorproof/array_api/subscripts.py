"""`x[key]` with masks and several arrays of indices, and `x` with `x[key]` replaced.

Where the standard leaves a combination open, the result is NumPy's.
"""

import math
from types import EllipsisType

import numpy as np

from tensorproof import kernels as tp
from tensorproof.array_api.algorithms.positions import true_positions
from tensorproof.array_api.promotion import converted, kind_rank, number_as, plain
from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.constants import as_scalar
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.subscript import index_tensor, spelled_out, subscript
from tensorproof.kernels.tensor import Tensor


def from_either_end(indices: Tensor, length: int) -> Tensor:
    """Negative indices count from the end. One out of range stays, for the op to name it."""
    if indices.dtype not in dtypes.SIGNED:
        return indices
    wide = converted(indices, dtypes.int64)
    return tp.where((wide < 0) & (wide >= -length), wide + length, wide)


def _entries(x: Tensor, key: object) -> list[object]:
    """The key's parts, with a plain tensor for each that selects."""

    def entry(part: object) -> object:
        if isinstance(part, Operators):
            return part._read()
        if isinstance(part, list | np.ndarray | bool | np.bool_):
            return index_tensor(part, x.device)
        return part

    return [entry(part) for part in (key if isinstance(key, tuple) else (key,))]


def _is_mask(entry: object) -> bool:
    return isinstance(entry, Tensor) and entry.dtype is dtypes.bool_


def _require_fit(mask: Tensor, x: Tensor, axis: int) -> None:
    covered = x.shape[axis : axis + mask.ndim]
    pairs = zip(mask.shape, covered, strict=False)
    if len(covered) < mask.ndim or any(own not in (n, 0) for own, n in pairs):
        raise IndexError(f"indexing: the mask {mask._spec} does not fit {x._spec} at axis {axis}")


def _without_masks(x: Tensor, entries: list[object]) -> tuple[Tensor, list[object]]:
    """The axes under each mask become one, and the mask its positions along that."""
    widths = [
        entry.ndim if isinstance(entry, Tensor) and _is_mask(entry) else int(entry is not None)
        for entry in entries
    ]
    left_out = x.ndim - sum(w for w, e in zip(widths, entries, strict=True) if e is not Ellipsis)
    axis, positional = 0, []
    for entry, width in zip(entries, widths, strict=True):
        if isinstance(entry, Tensor) and _is_mask(entry):
            _require_fit(entry, x, axis)
            before, after = x.shape[:axis], x.shape[axis + width :]
            x = tp.reshape(x, (*before, math.prod(x.shape[axis : axis + width]), *after))
            entry, width = true_positions("indexing by a mask", entry.flatten()), 1
        axis += max(left_out, 0) if entry is Ellipsis else width
        positional.append(entry)
    return x, positional


def selected(x: Tensor, key: object) -> Tensor:
    entries = _entries(x, key)
    if not any(isinstance(entry, Tensor) for entry in entries):
        return subscript(x, tuple(entries))
    x, entries = _without_masks(x, entries)
    # Beside an array, an integer is an array too. An empty `...` still parts two of them.
    picks = [i for i, e in enumerate(entries) if not isinstance(e, slice | EllipsisType | None)]
    are_adjacent = picks[-1] - picks[0] < len(picks)
    entries = spelled_out(x, tuple(entries))
    axes = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice | None)]
    view = subscript(x, tuple(slice(None) if a in axes else e for a, e in enumerate(entries)))
    return _gathered(view, {axis: entries[axis] for axis in axes}, axes[0] if are_adjacent else 0)


def _gathered(x: Tensor, picks: dict[int, object], place: int) -> Tensor:
    """Index several axes together. The axes of the indices come to stand at `place`."""
    indices = {}
    for axis, pick in picks.items():
        with rules.errors_of("indexing"):
            if not isinstance(pick, Tensor):
                pick = number_as(rules.as_integer(pick, "index"), dtypes.int64, x.device)
            rules.require_dtype(pick._spec, dtypes.INTEGERS, "index")
        indices[axis] = from_either_end(pick, x.shape[axis])
    if len(indices) == 1:
        return tp.index_select(x, indices[place], place)
    if rules.broadcast_shapes(*(index.shape for index in indices.values())) is None:
        shapes = " and ".join(str(list(index.shape)) for index in indices.values())
        raise IndexError(f"indexing: indices of the shapes {shapes} do not broadcast")
    positions, count = tp.zeros((), dtypes.int64, x.device), 1
    for axis, index in indices.items():
        # Looking an index up is what refuses one that would land in the next row.
        checked = tp.index_select(tp.arange(x.shape[axis], device=x.device), index)
        positions, count = positions * x.shape[axis] + checked, count * x.shape[axis]
    moved = tp.moveaxis(x, list(indices), range(place, place + len(indices)))
    rows = tp.reshape(moved, (*moved.shape[:place], count, *moved.shape[place + len(indices) :]))
    return tp.index_select(rows, positions, place)


def _assignable(x: Tensor, value: object) -> Tensor:
    if (number := as_scalar(value)) is not None:
        with rules.errors_of("assignment"):
            return number_as(number, x.dtype, x.device)
    tensor = plain("assignment", value, "value")
    if kind_rank(tensor.dtype) > kind_rank(x.dtype):
        raise TypeError(f"assignment: {x._spec} cannot hold {tensor.dtype}; convert it with astype")
    return converted(tensor, x.dtype)


def replaced(x: Tensor, key: object, value: object) -> Tensor:
    """A copy of `x` with `value` at `key`. Of several values for one place, the last stays."""
    values, entries = _assignable(x, value), _entries(x, key)
    mask = entries[0] if len(entries) == 1 and _is_mask(entries[0]) else None
    # Where every selected place gets the same, no shape depends on the mask's values.
    if isinstance(mask, Tensor) and mask.size and values.ndim <= x.ndim - mask.ndim:
        _require_fit(mask, x, 0)
        with rules.errors_of("assignment"):
            rules.require_broadcasts_to(values._spec, x.shape[mask.ndim :], "value")
        return tp.where(tp.reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), values, x)

    everywhere = tp.arange(x.size, device=x.device)
    places = selected(tp.reshape(everywhere, x.shape), tuple(entries))
    while values.ndim > places.ndim and values.shape[0] == 1:
        values = values[0]
    with rules.errors_of("assignment"):
        rules.require_broadcasts_to(values._spec, places.shape, "value")
    if not places.size:
        return x
    values, places = tp.broadcast_to(values, places.shape).flatten(), places.flatten()
    if any(isinstance(entry, Tensor) and not _is_mask(entry) for entry in entries):
        order = tp.argsort(places)
        places = tp.index_select(places, order)
        is_last = places != tp.pad(places[1:], (0, 1), constant_values=-1)
        moves = tp.where(is_last, order + x.size - places, 0)
    else:
        moves = tp.arange(x.size, x.size + places.size, device=x.device) - places
    # Each place reads itself, or else its value, which follows all of `x`.
    sources = tp.index_add(everywhere, places, moves)
    return tp.reshape(tp.index_select(tp.concat([x.flatten(), values]), sources), x.shape)
