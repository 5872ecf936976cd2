"""Rearranging, repeating, padding and masking, written in the layout ops. All are bit-exact."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tensorproof.kernels import interchange, rules
from tensorproof.kernels.autograd.rule import Forward, Pullbacks, gradient_of
from tensorproof.kernels.constants import constant
from tensorproof.kernels.convert import Scalar
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import layout
from tensorproof.kernels.ops.casting import widen
from tensorproof.kernels.ops.creation import columns_and_diagonal, iota
from tensorproof.kernels.ops.elementwise import clip, minimum, where
from tensorproof.kernels.ops.indexing import index_select, index_select_backward
from tensorproof.kernels.ops.layout import broadcast_to, concat, permute, reshape
from tensorproof.kernels.repeats import repeatable
from tensorproof.kernels.rules import Axes, ShapeLike
from tensorproof.kernels.spec import Shape, Spec
from tensorproof.kernels.tensor import Tensor
from tensorproof.kernels.views import is_unwatched, known_view, repeatable_view

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@repeatable_view
def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the `source` axes at `destination`, and the others in their old order."""
    with rules.errors_of("moveaxis"):
        spec = rules.spec_of(x)
        moved = rules.as_axes(rules.as_integers(source, "source"), spec)
        places = rules.as_axes(rules.as_integers(destination, "destination"), spec)
        if len(moved) != len(places):
            raise ValueError(f"needs a destination for each source, got {source} and {destination}")
    placed = dict(zip(places, moved, strict=True))
    others = (axis for axis in range(spec.ndim) if axis not in moved)
    return permute(x, tuple(placed[a] if a in placed else next(others) for a in range(spec.ndim)))


@repeatable_view
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged."""
    with rules.errors_of("swapaxes"):
        spec = rules.spec_of(x)
        first, second = rules.as_axis(axis1, spec), rules.as_axis(axis2, spec)
    return permute(x, tuple({first: second, second: first}.get(a, a) for a in range(spec.ndim)))


@repeatable_view
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """A view that runs backwards along the given axes, or along all."""
    with rules.errors_of("flip"):
        spec = rules.spec_of(x)
        axes = rules.as_axes(axis, spec)
    for each in axes:
        x = layout.slice(x, step=-1, axis=each)
    return x if axes else reshape(x, spec.shape)


@repeatable
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    with rules.errors_of("stack"):
        if not isinstance(tensors, Sequence):
            raise TypeError(f"needs a list of tensors, got {type(tensors).__name__}")
        if not tensors:
            raise ValueError("needs at least one tensor")
        first, *others = (rules.spec_of(x, "tensors") for x in tensors)
        rules.require_same_device(first, *others)
        rules.require_same_dtype(first, *others)
        for other in others:
            if other.shape != first.shape:
                raise ValueError(f"shapes differ, {first} and {other}")
        axis = rules.as_axis(axis, first, rank=first.ndim + 1)
    shape = (*first.shape[:axis], 1, *first.shape[axis:])
    return concat([reshape(x, shape) for x in tensors], axis)


@repeatable_view
def unstack(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    """A view of each entry of an axis, without that axis."""
    with rules.errors_of("unstack"):
        spec = rules.spec_of(x)
        axis = rules.as_axis(axis, spec)
    shape = rules.replace_axis(spec.shape, axis)

    def entry(n: int) -> Tensor:
        return reshape(layout.slice(x, n, n + 1, axis=axis), shape)

    places = range(spec.shape[axis])
    if places and is_unwatched(x) and (first := known_view(x, entry(0))):
        (each, repeat), step = first, spec.strides[axis] * spec.dtype.itemsize
        array, lease = x._array, x._lease
        return tuple([Tensor(each, repeat(array, n * step), lease) for n in places])
    return tuple(map(entry, places))


@repeatable_view
def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
    """Views of so many equal parts of an axis, or of the parts between the given positions."""
    with rules.errors_of("split"):
        spec = rules.spec_of(x)
        axis = rules.as_axis(axis, spec)
        length, cuts = (
            spec.shape[axis],
            rules.as_integers(indices_or_sections, "indices_or_sections"),
        )
        if not rules.is_several(indices_or_sections):
            (count,) = cuts
            if count < 1 or length % count:
                raise ValueError(
                    f"axis {axis} of {spec} does not divide into {count} equal parts; "
                    "for unequal ones, list the positions at which to cut"
                )
            cuts = tuple(length // count * n for n in range(1, count))
    return tuple(layout.slice(x, *ends, axis=axis) for ends in pairwise((0, *cuts, length)))


@repeatable
def roll(x: Tensor, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Move entries toward the end of an axis, and round to its start. None flattens `x` for it."""
    with rules.errors_of("roll"):
        spec = rules.spec_of(x)
        shifts = rules.as_integers(shift, "shift")
        named = () if axis is None else rules.as_integers(axis, "axis")
        axes = (0,) if axis is None else tuple(rules.as_axis(each, spec) for each in named)
        if len(shifts) not in (1, len(axes)):
            raise ValueError(f"needs one shift, or one for each axis; got {shift} for axis={axis}")
    x = reshape(x, (spec.size,) if axis is None else spec.shape)
    for each, distance in zip(axes, shifts * len(axes), strict=False):
        if cut := -distance % max(x.shape[each], 1):
            x = concat([layout.slice(x, cut, axis=each), layout.slice(x, 0, cut, axis=each)], each)
    return reshape(x, spec.shape)


def _as_counts(values: object, name: str) -> Shape:
    counts = rules.as_integers(values, name)
    if any(count < 0 for count in counts):
        raise ValueError(f"`{name}` cannot be negative, got {min(counts)}")
    return counts


@repeatable
def repeat(x: Tensor, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """Each entry of an axis `repeats` times in a row, or its own number. None flattens `x`."""
    with rules.errors_of("repeat"):
        spec = rules.spec_of(x)
        counts = _as_counts(repeats, "repeats")
        shape, axis = ((spec.size,), 0) if axis is None else (spec.shape, rules.as_axis(axis, spec))
        length = shape[axis]
        if len(counts) not in (1, length):
            raise ValueError(f"needs one count, or one for each of {length}; got {len(counts)}")
        total = counts[0] * length if len(counts) == 1 else sum(counts)
        repeated = spec.like(rules.replace_axis(shape, axis, total))
    if len(counts) != 1:
        index = np.arange(length, dtype=np.int64).repeat(np.array(counts, np.int64))
        return index_select(reshape(x, shape), interchange.asarray(index, device=spec.device), axis)
    single, many = (rules.replace_axis(shape, axis, length, n) for n in (1, *counts))
    return reshape(broadcast_to(reshape(x, single), many), repeated.shape)


@repeatable
def tile(x: Tensor, repetitions: ShapeLike) -> Tensor:
    """Copies of the whole of `x`, so many along each axis. Both are counted from the last."""
    with rules.errors_of("tile"):
        spec = rules.spec_of(x)
        counts = _as_counts(repetitions, "repetitions")
        rank = max(spec.ndim, len(counts))
        counts, shape = ((1,) * (rank - len(sizes)) + sizes for sizes in (counts, spec.shape))
        pairs = list(zip(counts, shape, strict=True))
        tiled = spec.like([count * n for count, n in pairs])
    # One broadcast serves every axis, so that the gradient is one sum and rounds once.
    single = [size for count, n in pairs for size in ((n,) if count == 1 else (1, n))]
    many = [size for count, n in pairs for size in ((n,) if count == 1 else (count, n))]
    return reshape(broadcast_to(reshape(x, single), many), tiled.shape)


def _as_widths(pad_width: object, x: Spec) -> tuple[Shape, Shape]:
    """The entries to add before each axis, and those after it."""
    rows = [*pad_width] if rules.is_several(pad_width) else [pad_width]  # type: ignore[misc]
    if rows and not any(map(rules.is_several, rows)):
        rows = [rows]
    pairs = [_as_counts(row, "pad_width") for row in rows]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ValueError(
            f"`pad_width` is a number, a pair (before, after), or a pair for each axis of {x}; "
            f"got {pad_width!r}"
        )
    pairs = pairs * x.ndim if len(pairs) == 1 else pairs
    return tuple(pair[0] for pair in pairs), tuple(pair[-1] for pair in pairs)


def _pad_rule(x: Spec, value: Spec, before: Shape, after: Shape, mode: str) -> Result:
    if not isinstance(mode, str) or mode not in _PAD_MODES:
        raise ValueError(f"`mode` is one of {', '.join(_PAD_MODES)}; got {mode!r}")
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    if mode != "constant" and any(n == 0 < size for n, size in zip(x.shape, shape, strict=True)):
        raise ValueError(f"only a constant can pad an empty axis, and {x} has one")
    return result(x.like(shape), before=before, mode=mode)


def _padded_axes(before: Shape, after: Shape) -> list[tuple[int, int, int]]:
    return [(axis, *ends) for axis, ends in enumerate(zip(before, after, strict=True)) if any(ends)]


def _sources(n: int, before: int, after: int, mode: str, device: str) -> Tensor:
    """For each place on a padded axis, the one of the `n` entries that it copies."""
    places = iota(before + n + after, device) - before
    if mode == "edge" or n == 1:
        return clip(places, 0, n - 1)
    if mode == "wrap":
        return places % n
    period, mirror = (2 * n - 2, 2 * n - 2) if mode == "reflect" else (2 * n, 2 * n - 1)
    places = places % period
    return minimum(places, mirror - places)


@composite(_pad_rule)
def _pad(x: Tensor, value: Tensor, before: Shape, after: Shape, mode: str) -> Tensor:
    axes = _padded_axes(before, after)
    for axis, *ends in axes:
        if mode == "constant":
            first, last = (broadcast_to(value, rules.replace_axis(x.shape, axis, n)) for n in ends)
            x = concat([first, x, last], axis)
        else:
            x = index_select(x, _sources(x.shape[axis], ends[0], ends[1], mode, x.device), axis)
    return x if axes else layout.copy(x)


@gradient_of("pad")
def _pad_gradient(
    forward: Forward, x: Tensor, value: Tensor, before: Shape, after: Shape, mode: str
) -> Pullbacks:
    shape = x.shape

    def of_x(g: Tensor) -> Tensor:
        for axis, start, end in _padded_axes(before, after):
            n = shape[axis]
            if mode == "constant":
                g = layout.slice(g, start, start + n, axis=axis)
            else:
                # A corner gathers along several axes, and must not be rounded between them.
                sources = _sources(n, start, end, mode, g.device)
                g = index_select_backward(widen(g), sources, n, axis)
        return g

    return {"x": of_x}


@repeatable
def pad(
    x: Tensor,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    constant_values: Scalar = 0,
) -> Tensor:
    """Lengthen axes by `(before, after)` entries: one pair for all, or one for each, first to last.

    The new entries hold `constant_values`, or follow NumPy's "edge", "reflect", "symmetric" or
    "wrap".
    """
    with rules.errors_of("pad"):
        spec = rules.spec_of(x)
        before, after = _as_widths(pad_width, spec)
        number = rules.as_number(constant_values, "constant_values")
        if number != 0 and mode in _PAD_MODES[1:]:
            raise ValueError(f"`constant_values` has no use with the mode {mode!r}")
        value = constant(number, spec.dtype, spec.device)
    return _pad(x, value, before, after, mode)


def _triangle_rule(x: Spec, k: int) -> Result:
    k = rules.as_integer(k, "k")
    if x.ndim < 2:
        raise ValueError(f"needs a matrix or a stack of them, got {x}")
    return result(x.like(), k=k)


@composite(_triangle_rule)
def tril(x: Tensor, k: int = 0) -> Tensor:
    """Each matrix with zeros above its diagonal number `k`. The main one is 0, and 1 lies above."""
    columns, diagonal = columns_and_diagonal(x.shape[-2], x.shape[-1], int(k), x.device)
    return where(columns <= diagonal, x, 0)


@composite(_triangle_rule)
def triu(x: Tensor, k: int = 0) -> Tensor:
    """Each matrix with zeros below its diagonal number `k`. The main one is 0, and 1 lies above."""
    columns, diagonal = columns_and_diagonal(x.shape[-2], x.shape[-1], int(k), x.device)
    return where(columns >= diagonal, x, 0)
