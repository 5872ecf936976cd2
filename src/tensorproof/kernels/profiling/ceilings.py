"""A device's best bandwidth and rate of products, measured when a share of them is first shown."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from timeit import timeit

import numpy as np

from tensorproof.kernels import dtypes
from tensorproof.kernels.detours import timer_here
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.interchange import asarray
from tensorproof.kernels.ops.elementwise import negative
from tensorproof.kernels.ops.linalg import matmul
from tensorproof.kernels.tensor import Tensor
from tensorproof.kernels.watching import unwatched

PROBE_SECONDS = 0.25
# A matrix grows only until a call on it takes this long, so that a slow back end is soon done.
_LONG_CALL_SECONDS = 0.05
_SIDES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)
_PROBE_BYTES = 1 << 30


def best_rate(probe: Callable[[], float], seconds: float) -> float:
    """The most that a call of `probe` gets done a second. Noise only lowers a rate."""
    probe()  # The first call may allocate its buffer.
    best, deadline = 0.0, time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        amount = probe()
        best = max(best, amount / (time.perf_counter() - start))
    return best


def bandwidth(device: str) -> float | None:
    """Bytes a second to and from main memory. None if it cannot be measured."""
    return _ceiling(device, None)


def product_rate(device: str, in_16_bits: bool) -> float | None:
    """FLOP/s. A GPU and some processors have faster units for operands of 16 bits."""
    rates = [_ceiling(device, dtypes.float32)]
    if in_16_bits:
        probes = backend_for(device).ceiling_probes()
        if "bfloat16_flops" in probes:
            rates.append(_ceiling(device, dtypes.bfloat16))
        elif "float32_flops" not in probes:
            rates.append(_ceiling(device, dtypes.float16))
    return max(filter(None, rates), default=None)


def _ceiling(device: str, dtype: DType | None) -> float | None:
    threads = None
    with suppress(Exception):  # Another number of threads has other ceilings.
        threads = backend_for(device).describe().get("threads")
    measure, timer = partial(unwatched, partial(_measured, device, dtype, threads)), timer_here()
    return timer.unseen(measure) if timer else measure()


@cache
def _measured(device: str, dtype: DType | None, threads: object) -> float | None:
    """By the back end's own probe or, without one, by the best that its ops reach."""
    backend = backend_for(device)
    if backend.is_lost():
        return None
    backend.synchronize()  # An error that earlier work has left must not be dropped below.
    probes = backend.ceiling_probes()
    # Memory may be short, or a back end half written. A table is of use without its last column.
    with suppress(Exception):
        if dtype is not None:
            probe = probes.get(f"{dtype}_flops")
            return best_rate(probe, PROBE_SECONDS) if probe else _by_ops(device, dtype, _product)
        backend.require_memory(_PROBE_BYTES)
        if probe := probes.get("read_bytes", probes.get("copy_bytes")):
            return best_rate(probe, PROBE_SECONDS)
        return max(_by_ops(device, dtypes.float32, probe) for probe in (_read, _read_and_write))
    return None


def _by_ops(device: str, dtype: DType, op: Callable[[Tensor], tuple[Tensor, int]]) -> float:
    """The rate on the largest matrix, since a cache would hold a smaller one."""
    backend = backend_for(device)

    def probe(x: Tensor) -> float:
        _held, amount = op(x)  # A lazy device would skip a result that was dropped.
        backend.synchronize()
        return amount

    for side in _SIDES:
        x = asarray(np.ones((side, side), dtype.numpy), device=device)
        # The first call may compile, and any may be held up by another process.
        if all(timeit(partial(probe, x), number=1) > _LONG_CALL_SECONDS for _ in range(3)):
            break
    return best_rate(partial(probe, x), PROBE_SECONDS)


def _product(x: Tensor) -> tuple[Tensor, int]:
    return matmul(x, x), 2 * x.shape[0] ** 3


def _read(x: Tensor) -> tuple[Tensor, int]:
    return matmul(x, x[0]), x._spec.nbytes


def _read_and_write(x: Tensor) -> tuple[Tensor, int]:
    return negative(x), 2 * x._spec.nbytes
