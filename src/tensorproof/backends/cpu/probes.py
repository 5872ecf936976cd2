"""The ceilings of this processor: its read bandwidth and its multiply-add rates."""

from collections.abc import Callable
from functools import cache, partial
from itertools import cycle, product

import numpy as np

from tensorproof.backends.cpu import _native
from tensorproof.kernels.convert import HostArray

_FLOAT32 = np.dtype(np.float32)
_ROW_BYTES = 1 << 18
_MEMORY_BYTES = 1 << 29
# A short call is more likely to fall where no other program uses the memory.
_MEMORY_PARTS = 4
_CACHE_BYTES = 1 << 24
_CACHE_PASSES = 16
# Streams, and the bytes by which each is fetched ahead.
_WAYS_TO_READ = ((4, 0), (4, 1024), (1, 4096), (2, 2048), (8, 512))
_MULTIPLY_ADD_STEPS = 1 << 14


def _ones(shape: tuple[int, int]) -> HostArray:
    array = _native.empty(shape, _FLOAT32)
    array.fill(1)
    return array


def _total(instruction_set: str, kernel: str, ones: HostArray, rows: int, **more: int) -> float:
    """The sum of what `kernel` counts in each of its rows."""
    program = _native.Program(instruction_set, 1, True)
    results = program.add_buffer((rows,), _FLOAT32)
    program.add_step(kernel, [(0, 0), (results, 0)], {"rows": rows, **more})
    program.set_results([results])
    return float(program.run(ones).sum())


def _read_probe(instruction_set: str, nbytes: int, parts: int, passes: int) -> Callable[[], float]:
    """Each call reads the next part of a buffer, in the next way. The best call is the ceiling."""
    rows, length = nbytes // _ROW_BYTES // parts, _ROW_BYTES // _FLOAT32.itemsize
    ones = cache(partial(_ones, (parts * rows, length)))
    turns = cycle(product(_WAYS_TO_READ, range(0, parts * rows, rows)))

    def probe() -> float:
        (streams, ahead), first = next(turns)
        way = {"first": first, "length": length, "streams": streams, "ahead": ahead}
        # The kernel adds up ones, so the amount reported is the amount that it really read.
        read = sum(
            _total(instruction_set, "probe_read", ones(), rows, **way) for _ in range(passes)
        )
        return read * _FLOAT32.itemsize

    return probe


def _operations(instruction_set: str, kernel: str, steps: int = _MULTIPLY_ADD_STEPS) -> float:
    rows = 32 * _native.get_threads()
    return _total(instruction_set, kernel, _ones((rows, 1)), rows, length=steps)


def ceiling_probes(instruction_set: str) -> dict[str, Callable[[], float]]:
    kernels = {"float32_flops": "probe_multiply_add"}
    if instruction_set == "avx512":
        if _native.has_fast_bfloat16_pairs():
            kernels["bfloat16_flops"] = "probe_bfloat16_pairs"
        if _operations(instruction_set, "probe_byte_quads", steps=1):
            kernels["int8_ops"] = "probe_byte_quads"
    return {
        "read_bytes": _read_probe(instruction_set, _MEMORY_BYTES, _MEMORY_PARTS, 1),
        "cache_read_bytes": _read_probe(instruction_set, _CACHE_BYTES, 1, _CACHE_PASSES),
        **{name: partial(_operations, instruction_set, kernel) for name, kernel in kernels.items()},
    }
