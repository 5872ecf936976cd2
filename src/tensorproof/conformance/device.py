"""One of our own devices as a subject."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

from tensorproof import kernels as tp
from tensorproof.backends import set_threads
from tensorproof.conformance.contracts.dtypes import Array
from tensorproof.conformance.contracts.layouts import Broadcast, Permute, Slice, Squeeze, Step
from tensorproof.conformance.contracts.model import Arguments
from tensorproof.conformance.subject import Subject
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.ops.backward_table import BACKWARD_OPS

_WITHOUT_OPERANDS = frozenset({"zeros", "ones", "full", "arange", "random.key"})


def function_of(op: str) -> Callable[..., Any]:
    """The function that a contract is about. The backward ops are not public."""
    return BACKWARD_OPS.get(op) or attrgetter(op)(tp)


class DeviceSubject(Subject):
    def __init__(self, device: str, threads: int | None = None) -> None:
        """`threads` resizes the process's native pool, so only a worker should give it."""
        self.device = device
        self._backend = backend_for(device)
        self.flushes_subnormals = self._backend.flushes_subnormals
        if threads is not None:
            set_threads(threads)

    def load(self, array: Array) -> tp.Tensor:
        return tp.asarray(array, device=self.device)

    def view(self, tensor: tp.Tensor, step: Step) -> tp.Tensor:
        match step:
            case Slice(axis, start, stop, stride):
                return tp.slice(tensor, start, stop, stride, axis=axis)
            case Permute(axes):
                return tp.permute(tensor, axes)
            case Broadcast(shape):
                return tp.broadcast_to(tensor, shape)
            case Squeeze(axis):
                return tp.squeeze(tensor, axis=axis)

    def call(self, op: str, arguments: Arguments) -> Any:
        return function_of(op)(*arguments.args, **self._keywords(op, arguments))

    def read(self, tensor: tp.Tensor) -> Array:
        if tensor.device != self.device:
            raise RuntimeError(f"the result is on {tensor.device}, not on {self.device}")
        return tensor.numpy()

    def is_dense(self, tensor: tp.Tensor) -> bool:
        return tensor.is_contiguous

    def kernel(self, op: str, arguments: Arguments) -> str:
        return tp.explain(function_of(op), *arguments.args, **self._keywords(op, arguments)).kernel

    def message_prefix(self, op: str) -> str:
        return f"{op.rpartition('.')[2]}: "

    def guarded(self) -> AbstractContextManager[None]:
        return self._backend.guarded()

    def is_lost(self) -> bool:
        return self._backend.is_lost()

    def _keywords(self, op: str, arguments: Arguments) -> dict[str, Any]:
        placement = {"device": self.device} if op in _WITHOUT_OPERANDS else {}
        return {**arguments.kwargs, **placement}
