"""A layout is a dense base array and the view steps that lead to the operand.

Any library with slicing, permuting, broadcasting and squeezing can rebuild a layout on its own
device. Elements of the base that the view skips hold poison, so reading one shows in the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorproof.conformance.contracts.common.dtypes import FLOATS, NUMPY, Array, Shape, limits


class Slice(NamedTuple):
    axis: int
    start: int | None
    stop: int | None
    step: int


class Permute(NamedTuple):
    axes: Shape


class Broadcast(NamedTuple):
    shape: Shape


class Squeeze(NamedTuple):
    axis: int


ViewStep: TypeAlias = Slice | Permute | Broadcast | Squeeze
Layout: TypeAlias = tuple[Shape, tuple[ViewStep, ...]]
"""The shape of the base, and the steps."""


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor argument: `values` is the NumPy view that `steps` make of `base`."""

    base: Array
    steps: tuple[ViewStep, ...]
    values: Array
    layout: str


def apply_step(array: Array, step: ViewStep) -> Array:
    match step:
        case Slice(axis, start, stop, stride):
            return array[(slice(None),) * axis + (slice(start, stop, stride),)]
        case Permute(axes):
            return array.transpose(axes)
        case Broadcast(shape):
            return np.broadcast_to(array, shape)
        case Squeeze(axis):
            return array.squeeze(axis)


def _stored_as(shape: Shape, order: Shape) -> Layout:
    """Axes stored in `order`, outermost first."""
    back = tuple(order.index(axis) for axis in range(len(shape)))
    return tuple(shape[axis] for axis in order), (Permute(back),)


def _transposed(shape: Shape) -> Layout:
    *batch, rows, columns = range(len(shape))
    return _stored_as(shape, (*batch, columns, rows))


def _scrambled(shape: Shape) -> Layout:
    """Every axis out of place, and a step along the first."""
    stored, steps = _stored_as((2 * shape[0], *shape[1:]), tuple(reversed(range(len(shape)))))
    return stored, (*steps, Slice(0, 1, None, 2))


def _interleaved(shape: Shape) -> Layout:
    """Heads that were split off a projection: [batch, time, heads, width] with two axes swapped."""
    *outer, last = range(len(shape))
    return _stored_as(shape, (*outer[:-2], *reversed(outer[-2:]), last))


def _cropped(shape: Shape) -> Layout:
    """The first rows of each matrix, as of a cache that is partly full."""
    axis = max(len(shape) - 2, 0)
    return (*shape[:axis], shape[axis] + 8, *shape[axis + 1 :]), (Slice(axis, 0, shape[axis], 1),)


def _squeezed(shape: Shape) -> Layout:
    axis = min(1, len(shape))
    return (*shape[:axis], 3, *shape[axis:]), (Slice(axis, 1, 2, 1), Squeeze(axis))


def _reversed(shape: Shape) -> Layout:
    return shape, tuple(Slice(axis, None, None, -1) for axis in sorted({0, len(shape) - 1}))


LAYOUTS: dict[str, Callable[[Shape], Layout]] = {
    "transposed": _transposed,
    "stepped": lambda s: ((*s[:-1], 2 * s[-1] + 1), (Slice(len(s) - 1, 1, None, 2),)),
    "offset": lambda s: ((s[0] + 3, *s[1:]), (Slice(0, 1, -2, 1),)),
    "padded": lambda s: ((*s[:-1], s[-1] + 3), (Slice(len(s) - 1, 1, -2, 1),)),
    "reversed": _reversed,
    "broadcast": lambda s: ((1, *s[1:]), (Broadcast(s),)),
    "repeated": lambda s: ((*s[:-1], 1), (Broadcast(s),)),
    "squeezed": _squeezed,
    "scrambled": _scrambled,
    "interleaved": _interleaved,
    "cropped": _cropped,
    "constant": lambda s: ((1,) * len(s), (Broadcast(s),)),
}

_FOR_VECTORS = ("stepped", "offset", "reversed", "broadcast", "squeezed")
_FOR_MATRICES = ("transposed", *_FOR_VECTORS, "padded", "repeated")


def layouts_for(shape: Shape) -> tuple[str, ...]:
    """The layouts that are distinct from dense, and from each other, at this rank."""
    return (("squeezed",), _FOR_VECTORS, _FOR_MATRICES)[min(len(shape), 2)]


def nearly_dense(shape: Shape) -> tuple[str, ...]:
    """The layouts that a fast path may take for dense: unaligned, or with one stride changed."""
    if len(shape) < 2:
        return ("offset",)
    batched = ("interleaved", "cropped") * (len(shape) > 2)
    return ("transposed", "padded", "squeezed", *batched)


def lay_out(shape: Shape, dtype: str, layout: str, fill: Callable[[Shape], Array]) -> Operand:
    """Build an operand, asking `fill` for as many values as the layout really stores."""
    if layout == "dense":
        values = np.asarray(fill(shape), NUMPY[dtype], order="C")
        return Operand(values, (), values, layout)
    return build_operand(LAYOUTS[layout](shape), shape, dtype, layout, fill)


def build_operand(
    layout: Layout, shape: Shape, dtype: str, name: str, fill: Callable[[Shape], Array]
) -> Operand:
    """The operand of `shape` that `layout` leads to. A failure calls the layout `name`."""
    base_shape, steps = layout
    base = stored = _poison(base_shape, dtype)
    for step in steps:
        if not isinstance(step, Broadcast):
            stored = apply_step(stored, step)
    stored[...] = fill(stored.shape)
    values = stored if stored.shape == shape else np.broadcast_to(stored, shape)
    return Operand(base, steps, values, name)


def _poison(shape: Shape, dtype: str) -> Array:
    if dtype in FLOATS:
        return np.full(shape, np.nan, NUMPY[dtype])
    least, greatest = limits(dtype)
    base = np.full(shape, greatest, NUMPY[dtype])
    base.reshape(-1)[::3] = least
    return base
