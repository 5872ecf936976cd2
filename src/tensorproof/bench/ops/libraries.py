"""The libraries under test, behind one interface."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from tensorproof import kernels as tp
from tensorproof.backends.host import usable_cores
from tensorproof.bench.arrays import host_array
from tensorproof.bench.ops.workloads import Array, Workload
from tensorproof.kernels.devices import backend_for


class Library(Protocol):
    is_lazy: bool
    """Whether it computes only the results that are still held when it synchronises."""

    def tensor(self, array: Array) -> Any:
        """A copy of `array` in memory that the library allocated."""

    def array(self, tensor: Any) -> Array: ...

    def function(self, workload: Workload) -> Callable[..., object]: ...

    def synchronize(self, *held: object) -> None: ...

    def describe(self) -> dict[str, str | int]: ...


class Ours:
    def __init__(self, device: str) -> None:
        self.device = device
        self.backend = backend_for(device)
        family = device.partition(":")[0]
        self.is_gpu = family in ("cuda", "metal")
        self.is_lazy = family in ("metal", "mlx-cpu")
        self.torch_device = {"cuda": device, "metal": "mps"}.get(family, "cpu")

    def tensor(self, array: Array) -> tp.Tensor:
        return tp.asarray(array, device=self.device)

    def array(self, tensor: tp.Tensor) -> Array:
        return tensor.numpy()

    def function(self, workload: Workload) -> Callable[..., object]:
        return tp.capture(workload.ours) if workload.is_chain else workload.ours

    def synchronize(self, *held: object) -> None:
        self.backend.synchronize()

    def describe(self) -> dict[str, str | int]:
        return self.backend.describe()


class Torch:
    """Eager PyTorch. By default it has every core, as our pool and NumPy's BLAS do."""

    is_lazy = False

    def __init__(self, threads: int | None = None, device: str = "cpu") -> None:
        self.torch = importlib.import_module("torch")
        self.torch.set_num_threads(threads or usable_cores())
        # TF32 keeps 10 bits of a float32 operand, and our contract forbids it.
        self.torch.set_float32_matmul_precision("highest")
        self.device = self.torch.device(device)
        self._runtime = getattr(self.torch, self.device.type)
        self._which = (self.device,) if self.device.type == "cuda" else ()

    def is_available(self) -> bool:
        return bool(self._runtime.is_available())

    def tensor(self, array: Array) -> Any:
        # As bytes, because torch does not know NumPy's bfloat16.
        raw = self.torch.from_numpy(array.view(np.uint8))
        return raw.view(getattr(self.torch, array.dtype.name)).to(self.device, copy=True)

    def array(self, tensor: Any) -> Array:
        return host_array(tensor)

    def function(self, workload: Workload) -> Callable[..., object]:
        call = workload.peer
        if workload.is_chain:  # As one graph, or it could fall back to eager calls unseen.
            call = self.torch.compile(call, fullgraph=True, dynamic=False)
        return partial(call, self.torch)

    def synchronize(self, *held: object) -> None:
        self._runtime.synchronize(*self._which)

    def describe(self) -> dict[str, str | int]:
        facts: dict[str, str | int] = {"name": "torch", "version": str(self.torch.__version__)}
        if self.device.type == "cpu":
            return facts | {
                "instruction_set": self.torch.backends.cpu.get_cpu_capability(),
                "threads": self.torch.get_num_threads(),
            }
        return facts | {
            "device": str(self.device),
            "float32_matmul_precision": self.torch.get_float32_matmul_precision(),
        }


class BareMlx:
    """MLX's own calls, which shows what our dispatch and our contract cost on top of it."""

    is_lazy = True

    def __init__(self, *, on_gpu: bool) -> None:
        importlib.import_module("mlx.nn")
        self.mlx = importlib.import_module("mlx")
        self._mx = self.mlx.core
        self._device = "gpu" if on_gpu else "cpu"
        self._mx.set_default_device(getattr(self._mx, self._device))

    def tensor(self, array: Array) -> Any:
        # As bytes, because MLX does not know NumPy's bfloat16.
        tensor = self._mx.array(array.view(np.uint8)).view(getattr(self._mx, array.dtype.name))
        self._mx.eval(tensor)
        return tensor

    def array(self, tensor: Any) -> Array:
        return host_array(tensor)

    def function(self, workload: Workload) -> Callable[..., object]:
        assert workload.bare
        return partial(workload.bare, self.mlx)

    def synchronize(self, *held: object) -> None:
        # As for PyTorch, and as our own back end does.
        allowed = int(os.environ.get("MLX_ENABLE_TF32") == "1")
        with self._mx.config.scoped_update(MLX_ENABLE_TF32=allowed):
            self._mx.eval(*held)

    def describe(self) -> dict[str, str | int]:
        return {"name": "mlx", "version": self._mx.__version__, "device": self._device}


def is_installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(name) is not None for name in modules)
