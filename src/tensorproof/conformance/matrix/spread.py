"""Run a small case on tensors too large for any reference.

The case's long axis is cut into windows, which are set into zeros at the start, at the end, and
where offsets pass 2^31 and 2^32. The same windows are cut from the result. An offset that wraps
then reads or writes another window, or none, and the contract's own reference shows it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorproof.conformance.contracts.common.cases import Arguments, Case
from tensorproof.conformance.contracts.common.dtypes import Array, Shape
from tensorproof.conformance.contracts.common.layouts import Permute, Slice, ViewStep, apply_step
from tensorproof.conformance.matrix.judge import Interpreter, Trial, Verdict
from tensorproof.conformance.matrix.subject import Subject


@dataclass(frozen=True)
class Windows:
    """Equal stretches of an axis of `length`."""

    length: int
    starts: tuple[int, ...]
    width: int

    @classmethod
    def past(cls, power: int, stride: int, width: int) -> "Windows":
        """For an axis whose elements lie `stride` apart, in a tensor of over 2^power elements."""
        length = 2**power // stride + 5 * width + 3
        marks = [2**29 // stride, 2**30 // stride, *(2**n // stride for n in range(31, power + 1))]
        return cls(length, (0, *(mark - width // 2 for mark in marks), length - width), width)

    @property
    def kept(self) -> int:
        return len(self.starts) * self.width

    @property
    def positions(self) -> Array:
        return np.add.outer(self.starts, np.arange(self.width)).ravel()

    def stretched(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], self.length, *shape[axis + 1 :])


@dataclass(frozen=True)
class Spreading:
    """A small case, and how it grows. Arguments are given by their positions."""

    case: Case
    windows: Windows
    long_axes: Mapping[int, int] = field(default_factory=lambda: {0: 0})
    """The long axis of each argument that has one. An argument may be a shape."""
    result_axis: int | None = 0
    index: int | None = None
    """The argument that holds positions on the long axis."""
    locates: bool = False
    """Whether the result holds such positions."""
    transposed: bool = False
    """Whether the large matrices are stored by columns."""


class Spread(Interpreter):
    """Takes and gives the small case's NumPy arrays, and has `subject` compute on large ones."""

    def __init__(self, subject: Subject, spreading: Spreading) -> None:
        self._subject, self._spreading, self._windows = subject, spreading, spreading.windows
        self.flushes_subnormals = subject.flushes_subnormals
        self._kernel = ""

    def load(self, array: Array) -> Array:
        return array

    def view(self, tensor: Array, step: ViewStep) -> Array:
        return apply_step(tensor, step)

    def read(self, tensor: Array) -> Array:
        return tensor

    def is_dense(self, tensor: Array) -> bool:
        return True

    def kernel(self, op: str, arguments: Arguments) -> str:
        return self._kernel

    def call(self, op: str, arguments: Arguments) -> Array:
        grown = tuple(self._grown(n, value) for n, value in enumerate(arguments.args))
        large = Arguments(grown, arguments.kwargs)
        result = self._subject.call(op, large)
        self._kernel = self._subject.kernel(op, large)
        return self._cut(result)

    def interpret(self, trial: Trial, verdict: Verdict) -> Verdict:
        if verdict.failure is not None:
            note = f"in {len(self._windows.starts)} windows on an axis of {self._windows.length:,}"
            failure = replace(verdict.failure, inputs=(*verdict.failure.inputs, note))
            verdict = verdict._replace(failure=failure)
        # An audited library may have its own conventions, but a small rerun would prove nothing.
        classify = getattr(self._subject, "classify", None)
        return verdict if classify is None else classify(trial, verdict)

    def _grown(self, n: int, value: Any) -> object:
        spreading, subject = self._spreading, self._subject
        axis = spreading.long_axes.get(n)
        if n == spreading.index:
            return subject.load(np.asarray(self._windows.positions[value], value.dtype))
        if not isinstance(value, np.ndarray):
            return value if axis is None else self._windows.stretched(value, axis)
        if axis is None:
            return subject.load(value)
        if spreading.transposed:
            return subject.view(subject.load(self._in_zeros(value.T, 1 - axis)), Permute((1, 0)))
        return subject.load(self._in_zeros(value, axis))

    def _in_zeros(self, values: Array, axis: int) -> Array:
        # The system maps fresh zeros lazily, so only the windows take memory until they are copied.
        large = np.zeros(self._windows.stretched(values.shape, axis), values.dtype)
        large[(slice(None),) * axis + (self._windows.positions,)] = values
        return large

    def _cut(self, result: Any) -> Array:
        subject, windows, axis = self._subject, self._windows, self._spreading.result_axis
        if axis is not None:
            if result.shape[axis] != windows.length:
                raise ValueError(f"the result's long axis has {result.shape[axis]:,} elements")
            steps = (Slice(axis, start, start + windows.width, 1) for start in windows.starts)
            return np.concatenate([subject.read(subject.view(result, s)) for s in steps], axis)
        small = subject.read(result)
        if not self._spreading.locates:
            return small
        matches = small[..., None] == windows.positions
        # A position outside every window is wrong, and is shown as it came.
        return np.where(matches.any(-1), matches.argmax(-1), small).astype(small.dtype)
