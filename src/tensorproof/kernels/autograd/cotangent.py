"""Adding up what the users of a tensor send back to it."""

import math

from tensorproof.kernels import rules
from tensorproof.kernels.autograd.rule import Part
from tensorproof.kernels.ops import layout, reductions
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import arange
from tensorproof.kernels.ops.elementwise import add
from tensorproof.kernels.ops.indexing import index_add
from tensorproof.kernels.ops.layout import zeros_view
from tensorproof.kernels.spec import Shape, Spec
from tensorproof.kernels.tensor import Tensor


class Cotangent:
    """The sum of the contributions so far. Parts wait, so that those that fit are joined."""

    __slots__ = ("_parts", "_total", "spec")

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._total: Tensor | None = None
        self._parts: list[Part] = []

    def add(self, share: Tensor | Part) -> None:
        if isinstance(share, Part):
            if share.stride == 1:
                self._parts.append(share)
                return
            share = _scattered(share, self.spec)
        if share.shape != self.spec.shape:
            share = _summed_to(share, self.spec.shape)
        if share.dtype is not self.spec.dtype:
            share = cast(share, self.spec.dtype)
        self._total = share if self._total is None else add(self._total, share)

    def take(self) -> Tensor | None:
        """The sum, which is then forgotten here. None if nothing came."""
        if self._parts:
            for group in _disjoint_groups(self._parts):
                self.add(_joined(group, self.spec))
            self._parts = []
        total, self._total = self._total, None
        return total


def _summed_to(share: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting."""
    padded = (1,) * (share.ndim - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if n != share.shape[axis])
    total = reductions.sum(share, axes) if axes else share
    return total if total.shape == shape else layout.reshape(total, shape)


def _scattered(part: Part, spec: Spec) -> Tensor:
    axis, start, values, stride = part
    taken = arange(start, start + values.shape[axis] * stride, stride, device=spec.device)
    return index_add(zeros_view(spec, spec.shape), taken, values, axis)


def _disjoint_groups(parts: list[Part]) -> list[list[Part]]:
    groups: list[list[Part]] = []
    for part in sorted(parts, key=lambda part: (part.axis, part.start)):
        for group in groups:
            if group[-1].axis == part.axis and group[-1].stop <= part.start:
                group.append(part)
                break
        else:
            groups.append([part])
    return groups


def _joined(group: list[Part], spec: Spec) -> Tensor:
    axis = group[0].axis
    pieces = []
    reached = 0
    for part in (*group, None):
        gap = (spec.shape[axis] if part is None else part.start) - reached
        if gap:
            pieces.append(zeros_view(spec, rules.replace_axis(spec.shape, axis, gap)))
        if part is not None:
            pieces.append(part.values)
            reached = part.stop
    if len(pieces) == 1:
        return pieces[0]
    if spec.is_dense:
        return layout.concat(pieces, axis)
    # In the tensor's own order in memory, so that the views that made it are undone for free.
    order = tuple(sorted(range(spec.ndim), key=lambda a: -abs(spec.strides[a] or math.inf)))
    joined = layout.concat([layout.permute(piece, order) for piece in pieces], order.index(axis))
    return layout.permute(joined, rules.inverse_permutation(order))
