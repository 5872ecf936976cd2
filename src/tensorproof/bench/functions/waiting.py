"""Waiting for the work that a function has queued, whichever libraries it uses."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorproof.bench.arrays import owner_of
from tensorproof.bench.functions.results import leaves_of
from tensorproof.bench.timing import HELD_BYTES, Side
from tensorproof.kernels.devices import loaded_backends

# Their kernels have finished when they return.
_EAGER = ("cpu", "numpy")
_GPUS = ("cuda", "metal")


def _family(device: str) -> str:
    return device.partition(":")[0]


def _torch_waits() -> list[Callable[[], object]]:
    """For the accelerators that PyTorch has in use."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    if torch.cuda.is_initialized():
        used = (n for n in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(n))
        return [partial(torch.cuda.synchronize, n) for n in used]
    return [torch.mps.synchronize] if torch.backends.mps.is_available() else []


class Waiter:
    """Made from a function's result, once the function has loaded its devices."""

    def __init__(self, result: object) -> None:
        arrays: list[Any] = [leaf for leaf in leaves_of(result) if owner_of(leaf)]
        owners = {owner_of(array) for array in arrays}
        devices = {_family(x.device) for x in arrays if owner_of(x) == "tensorproof"}
        # Every device, since a step may write its variables and return nothing.
        backends = [
            b for b in loaded_backends() if _family(b.device) not in _EAGER and not b.is_lost()
        ]
        foreign = _torch_waits()
        if "cupy" in owners:
            foreign.append(sys.modules["cupy"].cuda.runtime.deviceSynchronize)
        self._waits = [*(backend.synchronize for backend in backends), *foreign]
        self._mlx = sys.modules["mlx.core"] if "mlx" in owners else None
        self._jax = sys.modules["jax"] if "jax" in owners else None
        self.has_gpu = bool(foreign) or any(_family(b.device) in _GPUS for b in backends)

        # Holding a result changes how its memory is reused, so only a lazy library's are held.
        is_lazy = self._mlx or self._jax or devices - {*_EAGER, "cuda"}
        nbytes = sum(_bytes_of(array) for array in arrays)
        self._most_held = max(1, HELD_BYTES // max(1, nbytes)) if is_lazy else None

    def wait(self, *held: object) -> None:
        if self._mlx or self._jax:
            arrays = [x for x in held if owner_of(x)]
            if len(arrays) < len(held):
                arrays = list(leaves_of(held))
            if self._mlx:
                self._mlx.eval(arrays)
            if self._jax:
                self._jax.block_until_ready(arrays)
        for wait in self._waits:
            wait()

    def side(self, call: Callable[[], object]) -> Side:
        return Side([call], self.wait, self._most_held)


def _bytes_of(array: Any) -> int:
    if owner_of(array) == "tensorproof":
        return int(array.size * array.dtype.itemsize)
    return int(getattr(array, "nbytes", 0))
