"""What the back ends with kernels of their own share in planning a call: views, loops, copies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypedDict

from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.spec import Shape, Spec, merge_axes

Loops: TypeAlias = list[tuple[int, Shape]]

# Past this, reading a transposed operand by element misses the cache more than a copy costs.
_TRANSPOSED_FROM_ELEMENTS = 4096


@dataclass(frozen=True)
class View:
    """Elements in one of a program's slots."""

    slot: int
    spec: Spec
    offset: int = 0
    """In elements."""

    def viewed_as(self, spec: Spec) -> "View":
        return replace(self, spec=spec)

    def with_last(self, *axes: int) -> "View":
        """The view with these axes moved to the end."""
        others = [axis for axis in range(self.spec.ndim) if axis not in axes]
        return self.viewed_as(self.spec.permuted([*others, *axes]))

    def part(self, shape: Shape, offset: int = 0) -> "View":
        """A block of this shape that starts `offset` elements further on."""
        return View(self.slot, self.spec.view(shape, self.spec.strides), self.offset + offset)


def loops_over(shape: Shape, *specs: Spec) -> Loops:
    """Loops over the leading axes, `shape`, of operands that all have them."""
    return merge_axes(shape, [spec.strides for spec in specs])


def split_innermost(loops: Loops, operands: int) -> tuple[Loops, int, Shape]:
    """The outer loops, and the length and strides of the innermost."""
    return (loops[:-1], *loops[-1]) if loops else ([], 1, (1,) * operands)


def memory_order(spec: Spec) -> list[int]:
    """The axes, from the longest stride to the shortest."""
    return sorted(range(spec.ndim), key=lambda axis: -abs(spec.strides[axis]))


def is_transposed(spec: Spec) -> bool:
    """Whether it is large, and dense along an axis other than its last."""
    steps = [step for _, (step,) in loops_over(spec.shape, spec)]
    is_large = spec.size >= _TRANSPOSED_FROM_ELEMENTS
    return is_large and 1 in steps and 0 not in steps and abs(steps[-1]) > 1


def around_axis(spec: Spec, axis: int) -> dict[str, int]:
    """A dense tensor as [outer, length, width]."""
    before, after = spec.shape[:axis], spec.shape[axis + 1 :]
    return {"outer": math.prod(before), "length": spec.shape[axis], "width": math.prod(after)}


class ReductionLayout(TypedDict):
    """Groups of `[length, width]` elements, with `step` between two along the length."""

    groups: Loops
    length: int
    step: int
    width: int


def as_rows_or_columns(x: Spec, reduced: int) -> ReductionLayout | None:
    """How a kernel can reduce the last `reduced` axes of `x` where it lies, if one can."""
    kept = x.ndim - reduced
    beyond, length, (step,) = split_innermost(merge_axes(x.shape[kept:], [x.strides[kept:]]), 1)
    if beyond:
        return None
    groups = loops_over(x.shape[:kept], x)
    if groups and groups[-1][1] == (1,) and (step != 1 or length == 1):
        return {"groups": groups[:-1], "length": length, "step": step, "width": groups[-1][0]}
    return {"groups": groups, "length": length, "step": 1, "width": 1} if step == 1 else None


class Transposition(NamedTuple):
    """A copy whose source is dense along `height` and whose target is dense along `width`."""

    batches: Loops
    """Over the source and the target."""
    height: int
    width: int
    source_step: int
    target_step: int


def as_transposition(source: Spec, target: Spec, shortest_side: int) -> Transposition | None:
    order = memory_order(target)
    source, target = source.permuted(order), target.permuted(order)
    rows, width, (across, step) = split_innermost(loops_over(source.shape, source, target), 2)
    dense = [i for i, (n, steps) in enumerate(rows) if steps[0] == 1 and n >= shortest_side]
    if not (dense and abs(across) > 1 and step == 1 and width >= shortest_side):
        return None
    height, (_, down) = rows.pop(dense[-1])
    return Transposition(rows, height, width, across, down)


class Planning(ABC):
    """One call's program while it is put together. Its first slots hold the operands."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.inputs = [View(slot, spec) for slot, spec in enumerate(call.operands)]
        self.named = dict(zip(call.names, self.inputs, strict=True))
        self._notes: list[str] = []

    @abstractmethod
    def buffer(self, spec: Spec) -> View:
        """New dense memory for the shape and dtype of `spec`."""

    @abstractmethod
    def copy(self, source: View, target: View) -> None:
        """Copy between views of one shape."""

    def note(self, text: str) -> None:
        self._notes.append(text)

    def dense(self, view: View) -> View:
        """`view`, or a dense copy if it is not dense."""
        if view.spec.is_dense:
            return view
        self.note(f"copies {view.spec} to make it dense")
        packed = self.buffer(view.spec)
        self.copy(view, packed)
        return packed

    def dense_rows(self, view: View) -> View:
        """`view`, or a copy if its last axis is not dense."""
        spec = view.spec
        return view if spec.shape[-1] <= 1 or spec.strides[-1] == 1 else self.dense(view)

    def untransposed(self, view: View) -> View:
        """`view`, or a dense copy if it is transposed."""
        return self.dense(view) if is_transposed(view.spec) else view

    @contextmanager
    def writing_with_last(self, axis: int, *outputs: View) -> Iterator[list[View]]:
        """Dense targets with `axis` last. What the steps inside write there reaches `outputs`."""
        turned = [output.with_last(axis) for output in outputs]
        targets = [view if view.spec.is_dense else self.buffer(view.spec) for view in turned]
        yield targets
        for target, view, output in zip(targets, turned, outputs, strict=True):
            if target is not view:
                self.note(f"copies {output.spec} into place")
                self.copy(target, view)

    def copied(self) -> View:
        """The only operand, broadcast into a new output."""
        (x,), out = self.inputs, self.buffer(self.call.output)
        self.copy(x.viewed_as(x.spec.broadcast_to(out.spec.shape)), out)
        return out

    def concatenated(self) -> View:
        """The operands, one after another along the call's axis, in a new output."""
        axis, out = self.call.attributes["axis"], self.buffer(self.call.output)
        offset = 0
        for part in self.inputs:
            self.copy(part, out.part(part.spec.shape, offset))
            offset += part.spec.shape[axis] * out.spec.strides[axis]
        return out
