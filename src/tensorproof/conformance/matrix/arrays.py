"""A case's operands as another library's arrays, in the same layout, and its results back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import NUMPY, Array, name_of
from tensorproof.conformance.contracts.common.layouts import (
    Broadcast,
    Permute,
    Slice,
    Squeeze,
    Step,
)
from tensorproof.conformance.matrix.subject import Subject
from tensorproof.kernels.errors import DeviceError


class Arrays(ABC):
    """One library on one device. Values cross as their bits, so none is changed on the way."""

    name: ClassVar[str]
    module_name: ClassVar[str]
    requirement: ClassVar[str]
    type_name: ClassVar[str] = "ndarray"
    has_gradients: ClassVar[bool] = False

    def __init__(self, device: str | None = None) -> None:
        try:
            self.module: Any = import_module(self.module_name)
        except ImportError as error:
            if error.name not in (self.name, self.module_name):
                cause = str(error).strip().partition("\n")[0]
                raise DeviceError(f"{self.name} is installed but does not load: {cause}") from None
            raise DeviceError(
                f"{self.name} is not installed; run `pip install {self.requirement}`"
            ) from None
        self.array_type: type = getattr(self.module, self.type_name)
        name = "auto" if device is None else str(device).lower()
        self.device = self._choose(None if name == "auto" else name)

    @property
    def title(self) -> str:
        return f"{self.name} {self.module.__version__} on {self.device}"

    @abstractmethod
    def _choose(self, device: str | None) -> str:
        """The device's usual name. None asks for the default."""

    @abstractmethod
    def load(self, array: Array) -> Any:
        """A dense array on the device that holds a copy of `array`."""

    @abstractmethod
    def read(self, tensor: Any) -> Array:
        """The values, on the host. Anything but the library's own array is a TypeError."""

    def view(self, tensor: Any, step: Step) -> Any:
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
        return bool(tensor.flags.c_contiguous)

    def differentiate(
        self, fn: Callable[..., Any], tensors: Sequence[Any], cotangent: Any
    ) -> tuple[Any, ...]:
        """`fn(*tensors)`, then the gradients of its sum with `cotangent` for weights."""
        raise NotImplementedError(f"{self.name} has no gradients")

    def active(self) -> AbstractContextManager[Any]:
        """Makes the device the one on which the library's calls run."""
        return nullcontext()

    def describe(self) -> dict[str, str | int]:
        return {self.name: str(self.module.__version__)}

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

    def _require(self, tensor: Any) -> None:
        if not isinstance(tensor, self.array_type):
            raise TypeError(f"the result is a {type(tensor).__name__}, not an array of {self.name}")

    def _unknown(self, device: str, known: str) -> ValueError:
        return ValueError(f"{self.name} has no device {device!r}; choose from {known}")


class _NumPy(Arrays):
    name = module_name = requirement = "numpy"

    def _choose(self, device: str | None) -> str:
        if device not in (None, "cpu"):
            raise self._unknown(device, "cpu")
        return "cpu"

    def load(self, array: Array) -> Any:
        return array.copy()

    def read(self, tensor: Any) -> Array:
        if not isinstance(tensor, np.generic):
            self._require(tensor)
        return np.asarray(tensor)

    def active(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")


class _Torch(Arrays):
    name = module_name = requirement = "torch"
    type_name = "Tensor"
    has_gradients = True

    def _choose(self, device: str | None) -> str:
        torch = self.module
        try:
            place = torch.device(device or "cpu")
        except RuntimeError:
            raise self._unknown(str(device), "cpu, cuda, cuda:N, mps") from None
        if place.type != "cpu":
            driver: Any = getattr(torch, place.type, None)
            count = driver.device_count() if hasattr(driver, "device_count") else 0
            if (place.index or 0) >= count:
                raise DeviceError(
                    f"torch {torch.__version__} finds {count or 'no'} {place.type} "
                    f"device{'s' * (count != 1)} here, so it cannot use {place}"
                )
        return str(place)

    def load(self, array: Array) -> Any:
        bits = self.module.from_numpy(array.view(f"i{array.itemsize}").copy())
        return bits.view(getattr(self.module, name_of(array))).to(self.device)

    def read(self, tensor: Any) -> Array:
        self._require(tensor)
        host = tensor.detach().cpu()
        if host.dtype == self.module.bfloat16:
            return np.asarray(self._bits(host).numpy().view(NUMPY["bfloat16"]))
        return np.asarray(host.numpy())

    def view(self, tensor: Any, step: Step) -> Any:
        match step:
            case Slice(axis, start, stop, stride) if stride < 0:
                # torch has no negative strides, so a reversed operand arrives as a copy.
                size = tensor.shape[axis]
                picks = range(size)[start:stop:stride]
                flipped = self._bits(tensor).flip(axis).view(tensor.dtype)
                forwards = Slice(axis, size - 1 - picks.start, size - 1 - picks.stop, -stride)
                return super().view(flipped, forwards)
            case Permute(axes):
                return tensor.permute(axes)
        return super().view(tensor, step)

    def is_dense(self, tensor: Any) -> bool:
        return bool(tensor.is_contiguous())

    def differentiate(
        self, fn: Callable[..., Any], tensors: Sequence[Any], cotangent: Any
    ) -> tuple[Any, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with self.module.enable_grad():
            result = fn(*leaves)
        self._require(result)
        return result, *self.module.autograd.grad(result, leaves, cotangent, materialize_grads=True)

    def active(self) -> AbstractContextManager[Any]:
        on_cuda = self.device.startswith("cuda")
        return self.module.cuda.device(self.device) if on_cuda else nullcontext()

    def describe(self) -> dict[str, str | int]:
        torch, facts = self.module, super().describe()
        if self.device.startswith("cuda"):
            return facts | {"gpu": torch.cuda.get_device_name(self.device)}
        return facts | {"instruction_set": torch.backends.cpu.get_cpu_capability()}

    def _bits(self, tensor: Any) -> Any:
        return tensor.view(getattr(self.module, f"int{8 * tensor.element_size()}"))


class _Mlx(Arrays):
    name, module_name, requirement = "mlx", "mlx.core", "tensorproof[mlx]"
    type_name = "array"
    has_gradients = True

    def _choose(self, device: str | None) -> str:
        mx = self.module
        if device not in (None, "cpu", "mlx-cpu", "gpu", "metal", "cuda"):
            raise self._unknown(device, "cpu, metal, cuda")
        gpu = next((kind for kind in ("metal", "cuda") if getattr(mx, kind).is_available()), None)
        if device in ("cpu", "mlx-cpu") or (device is None and gpu is None):
            return "cpu"
        if gpu is None or device not in (None, "gpu", gpu):
            raise DeviceError(f"mlx {mx.__version__} finds no {device} device here")
        return gpu

    def load(self, array: Array) -> Any:
        mx, dtype = self.module, name_of(array)
        if dtype == "bfloat16":
            return mx.array(array.view(np.uint16)).view(mx.bfloat16, stream=mx.cpu)
        # Without the dtype, float64 would silently become float32.
        return mx.array(array, dtype=mx.bool_ if dtype == "bool" else getattr(mx, dtype))

    def read(self, tensor: Any) -> Array:
        mx = self.module
        self._require(tensor)
        # An error that is raised inside the buffer protocol would end the process.
        mx.eval(tensor)
        if tensor.dtype == mx.bfloat16:
            bits = np.asarray(tensor.view(mx.uint16, stream=mx.cpu))
            return np.asarray(bits.view(NUMPY["bfloat16"]))
        return np.asarray(tensor)

    def is_dense(self, tensor: Any) -> bool:
        return self.read(tensor).flags.c_contiguous

    def differentiate(
        self, fn: Callable[..., Any], tensors: Sequence[Any], cotangent: Any
    ) -> tuple[Any, ...]:
        (result,), gradients = self.module.vjp(fn, list(tensors), [cotangent])
        return result, *gradients

    def active(self) -> AbstractContextManager[Any]:
        mx = self.module
        stream: AbstractContextManager[Any] = mx.stream(mx.cpu if self.device == "cpu" else mx.gpu)
        return stream


class _CuPy(Arrays):
    name = module_name = "cupy"
    requirement = "tensorproof[cuda12]"

    def _choose(self, device: str | None) -> str:
        kind, colon, number = (device or "cuda").partition(":")
        if kind != "cuda" or (colon and not number.isdecimal()):
            raise self._unknown(str(device), "cuda, cuda:N")
        self._number, runtime = int(number or 0), self.module.cuda.runtime
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise DeviceError(f"cupy finds no usable GPU here: {error}") from None
        if self._number >= count:
            raise DeviceError(f"cupy finds {count} GPU{'s' * (count != 1)}, so no {device}")
        return device or "cuda"

    def load(self, array: Array) -> Any:
        with self.active():
            return self.module.array(array)

    def read(self, tensor: Any) -> Array:
        self._require(tensor)
        # Making a strided array dense runs a kernel, which would flush subnormal floats.
        bits = tensor.view(f"u{tensor.dtype.itemsize}")
        values: Array = np.asarray(bits.get()).view(tensor.dtype)
        return values

    def active(self) -> AbstractContextManager[Any]:
        device: AbstractContextManager[Any] = self.module.cuda.Device(self._number)
        return device

    def describe(self) -> dict[str, str | int]:
        gpu = self.module.cuda.runtime.getDeviceProperties(self._number)["name"].decode()
        return super().describe() | {"gpu": gpu}


LIBRARIES: dict[str, type[Arrays]] = {kind.name: kind for kind in (_Torch, _Mlx, _NumPy, _CuPy)}


def arrays_of(library: str, device: str | None = None) -> Arrays:
    """An unknown name is a ValueError, and an absent library or device a DeviceError."""
    if library not in LIBRARIES:
        raise ValueError(f"unknown library {library!r}; choose from {', '.join(LIBRARIES)}")
    return LIBRARIES[library](device)


class ArraysSubject(Subject):
    """A subject whose tensors are a library's own. It lacks only `call` and `kernel`."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def load(self, array: Array) -> Any:
        return self.arrays.load(array)

    def view(self, tensor: Any, step: Step) -> Any:
        return self.arrays.view(tensor, step)

    def differentiate(
        self, op: str, arguments: Arguments, varied: Sequence[int], cotangent: Any
    ) -> tuple[Any, ...]:
        kind = self.arrays.array_type

        def first_result(*tensors: Any) -> Any:
            others = dict(zip(varied, tensors, strict=True))
            results = self.call(op, arguments.substitute(kind, others))
            return results[0] if isinstance(results, tuple) else results

        operands = arguments.find(kind)
        return self.arrays.differentiate(first_result, [operands[n] for n in varied], cotangent)

    def read(self, tensor: Any) -> Array:
        return self.arrays.read(tensor)

    def is_dense(self, tensor: Any) -> bool:
        return self.arrays.is_dense(tensor)

    def guarded(self) -> AbstractContextManager[Any]:
        return self.arrays.active()

    def is_lost(self) -> bool:
        return self.arrays.is_lost()
