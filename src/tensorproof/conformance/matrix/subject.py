"""What the matrix needs from whatever it judges: one of our devices, or another library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import inf
from typing import Any

from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import Array
from tensorproof.conformance.contracts.common.layouts import ViewStep


class Subject(ABC):
    """Runs ops on tensors of its own kind.

    `call` raises NotImplementedError where it has no kernel, which makes the cell `missing`.
    """

    flushes_subnormals = False

    @abstractmethod
    def load(self, array: Array) -> object:
        """A dense tensor that holds a copy of `array`."""

    @abstractmethod
    def view(self, tensor: Any, step: ViewStep) -> object:
        """One step of a layout, without copying."""

    @abstractmethod
    def call(self, op: str, arguments: Arguments) -> object:
        """The op's tensor, or its tuple of them."""

    @abstractmethod
    def read(self, tensor: Any) -> Array:
        """The tensor's values, on the host."""

    @abstractmethod
    def is_dense(self, tensor: Any) -> bool:
        """Whether the tensor is stored row-major without gaps."""

    @abstractmethod
    def kernel(self, op: str, arguments: Arguments) -> str:
        """A short name for the code that `call` would run."""

    def differentiate(
        self, op: str, arguments: Arguments, varied: Sequence[int], cotangent: Any
    ) -> tuple[object, ...]:
        """The op's first result, then the gradients of `sum(cotangent * result)`.

        `varied` counts the tensors among the arguments, in order.
        """
        raise NotImplementedError("it has no gradients")

    def backward_kernel(
        self, op: str, arguments: Arguments, varied: Sequence[int], cotangent: Any
    ) -> str:
        """A short name for the code that `differentiate` would run."""
        return self.kernel(op, arguments)

    def message_prefix(self, op: str) -> str:
        """The text with which each of the op's error messages must start."""
        return ""

    def guarded(self) -> AbstractContextManager[object]:
        """Surrounds each case, and raises on exit if an op wrote outside its output."""
        return nullcontext()

    def is_lost(self) -> bool:
        """Whether an error has left the device unusable for the rest of this process."""
        return False

    def most_seconds(self, case_id: str) -> float:
        """How long a case may take, where that is less than the run allows."""
        return inf

    def is_tainted(self) -> bool:
        """Whether a call may have written to stray memory, for which a later case would pay."""
        return False
