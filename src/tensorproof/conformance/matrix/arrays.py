"""A case's operands as another library's arrays, in the same layout, and its results back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import Array, Shape
from tensorproof.conformance.contracts.common.layouts import (
    Broadcast,
    Permute,
    Slice,
    Squeeze,
    ViewStep,
    apply_step,
)
from tensorproof.conformance.matrix.judge import Interpreter
from tensorproof.kernels.errors import DeviceError


class Arrays(ABC):
    """One library on one device. Values cross as their bits, so none is changed on the way."""

    name: ClassVar[str]
    module_name: ClassVar[str] = ""
    requirement: ClassVar[str] = ""
    """What to import, and what to install, where those are not `name`."""
    type_name: ClassVar[str] = "ndarray"
    has_gradients: ClassVar[bool] = False
    has_strides: ClassVar[bool] = True

    def __init__(self, device: str | None = None) -> None:
        module_name = self.module_name or self.name
        try:
            self.module = import_module(module_name)
        except ImportError as error:
            if error.name not in (self.name, module_name, module_name.partition(".")[0]):
                cause = str(error).strip().partition("\n")[0]
                raise DeviceError(f"{self.name} is installed but does not load: {cause}") from None
            raise DeviceError(
                f"{self.name} is not installed; run `pip install {self.requirement or self.name}`"
            ) from None
        self.array_type: type[object] = attrgetter(self.type_name)(self.module)
        name = "auto" if device is None else str(device).lower()
        self.device = self.choose(None if name == "auto" else name)

    @property
    def title(self) -> str:
        return f"{self.name} {self._version} on {self.device}"

    @property
    def _version(self) -> str:
        return str(getattr(self.module, "__version__", "of unknown version"))

    def choose(self, device: str | None) -> str:
        """The device's usual name. None asks for the default."""
        if device not in (None, "cpu"):
            raise self._unknown(device, "cpu")
        return "cpu"

    @abstractmethod
    def load(self, array: Array) -> Any:
        """A dense array on the device that holds a copy of `array`."""

    @abstractmethod
    def read(self, tensor: Any) -> Array:
        """The values, on the host. Anything but the library's own array is a TypeError."""

    def signature(self, tensor: Any) -> tuple[str, Shape]:
        """Its dtype, by NumPy's name, and its shape."""
        return str(tensor.dtype).rpartition(".")[2], tuple(tensor.shape)

    def view(self, tensor: Any, step: ViewStep) -> object:
        if not self.has_strides:
            return self.load(np.array(apply_step(self.read(tensor), step), order="C"))
        match step:
            case Slice(axis, start, stop, stride):
                return tensor[(slice(None),) * axis + (slice(start, stop, stride),)]
            case Permute(axes):
                return tensor.transpose(axes)
            case Broadcast(shape):
                return self.module.broadcast_to(tensor, shape)
            case Squeeze(axis):
                return tensor.squeeze(axis)

    def is_dense(self, tensor: Any) -> bool:
        return not self.has_strides or bool(tensor.flags.c_contiguous)

    def differentiate(
        self, fn: Callable[..., object], tensors: Sequence[object], cotangent: object
    ) -> tuple[object, ...]:
        """`fn(*tensors)`, then the gradients of its sum with `cotangent` for weights."""
        raise NotImplementedError(f"{self.name} has no gradients")

    def active(self) -> AbstractContextManager[object]:
        """Makes the device the one on which the library's calls run."""
        return nullcontext()

    def describe(self) -> dict[str, str | int]:
        return {self.name: self._version}

    def is_lost(self) -> bool:
        """After a stray access or a failed assertion, CUDA answers every call with that error."""
        if not self.device.startswith("cuda"):
            return False
        try:
            with self.active():
                self.read(self.load(np.zeros(1, np.int32)))
        except Exception:
            return True
        return False

    def _require(self, tensor: object) -> None:
        if not isinstance(tensor, self.array_type):
            raise TypeError(f"the result is a {type(tensor).__name__}, not an array of {self.name}")

    def _unknown(self, device: str, known: str) -> ValueError:
        return ValueError(f"{self.name} has no device {device!r}; choose from {known}")


class ArraysSubject(Interpreter):
    """A subject whose tensors are a library's own. It lacks `call`, `kernel` and `interpret`."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def load(self, array: Array) -> Any:
        return self.arrays.load(array)

    def view(self, tensor: object, step: ViewStep) -> object:
        return self.arrays.view(tensor, step)

    def differentiate(
        self, op: str, arguments: Arguments, varied: Sequence[int], cotangent: object
    ) -> tuple[object, ...]:
        kind = self.arrays.array_type

        def first_result(*tensors: object) -> object:
            others = dict(zip(varied, tensors, strict=True))
            results = self.call(op, arguments.substitute(kind, others))
            return results[0] if isinstance(results, tuple) else results

        operands = arguments.find(kind)
        return self.arrays.differentiate(first_result, [operands[n] for n in varied], cotangent)

    def read(self, tensor: object) -> Array:
        return self.arrays.read(tensor)

    def is_dense(self, tensor: object) -> bool:
        return self.arrays.is_dense(tensor)

    def guarded(self) -> AbstractContextManager[object]:
        return self.arrays.active()

    def is_lost(self) -> bool:
        return self.arrays.is_lost()
