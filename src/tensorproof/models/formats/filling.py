"""Rows that the host reads, straight into a weight's memory where the device allows it."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.quantized_matrix import Weight
from tensorproof.kernels.spec import Shape, dense

# Several huge pages, so that two threads seldom wait for the same one to be cleared.
FILL_BYTES = 2**23
# Copying from the page cache is bound by the memory's bandwidth long before the cores run out.
MOST_THREADS = 16


class Fill(NamedTuple):
    """Reads `count` rows into arrays that it is given. It calls no op, and runs on any thread."""

    count: int  # type: ignore[assignment]
    into: Callable[..., None]


def _itself(tensor: tp.Tensor) -> Weight:
    return tensor


@dataclass(frozen=True)
class HostRuns:
    """The runs of a `LazyRows`, for bytes that need no work on the device."""

    device: str
    row: Sequence[tuple[Shape, tp.DType]]  # of each of the weight's tensors
    count: int
    fills: Iterable[Fill]
    weight: Callable[..., Weight] = _itself  # from those tensors

    @property
    def nbytes(self) -> int:
        return self.count * sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.row)

    def __iter__(self) -> Iterator[Weight]:
        for count, into in self.fills:
            arrays = [np.empty((count, *shape), dtype.numpy) for shape, dtype in self.row]
            into(*arrays)
            yield self.weight(*(tp.asarray(array, device=self.device) for array in arrays))


def spans(count: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """The start and the stop of each fill."""
    step = max(1, FILL_BYTES // max(1, row_bytes))
    return ((start, min(start + step, count)) for start in range(0, count, step))


def can_fill(runs: Iterable[Weight]) -> bool:
    return isinstance(runs, HostRuns) and backend_for(runs.device).filling_threads() > 0


def filled(weights: Sequence[Sequence[HostRuns]]) -> list[Weight]:
    """Each weight from its pieces. All are read together, so that small ones share the threads."""
    if not weights:
        return []
    device = weights[0][0].device
    backend, nbytes = backend_for(device), sum(p.nbytes for pieces in weights for p in pieces)
    if nbytes > FILL_BYTES:
        backend.require_memory(nbytes)
    memory = [
        [backend.unfilled((sum(p.count for p in pieces), *s), d) for s, d in pieces[0].row]
        for pieces in weights
    ]

    def jobs() -> Iterator[Callable[[], None]]:
        for pieces, arrays in zip(weights, memory, strict=True):
            top = 0
            for count, into in (fill for piece in pieces for fill in piece.fills):
                yield partial(into, *(array[top : top + count] for array in arrays))
                top += count
            assert top == len(arrays[0]), "the fills of a weight leave rows of it unread"

    _run_all(jobs(), min(backend.filling_threads(), MOST_THREADS, 1 + nbytes // FILL_BYTES))
    return [
        pieces[0].weight(
            *(
                tp.Tensor(dense(array.shape, dtype, device), backend.share_numpy(array))
                for array, (_, dtype) in zip(arrays, pieces[0].row, strict=True)
            )
        )
        for pieces, arrays in zip(weights, memory, strict=True)
    ]


def _run_all(jobs: Iterator[Callable[[], None]], threads: int) -> None:
    """The caller works too. An error or Ctrl-C ends each thread after its present job."""
    lock, is_over = threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not is_over.is_set():
                with lock:
                    job = next(jobs, None)
                if job is None:
                    break
                job()
        finally:
            is_over.set()

    with ThreadPoolExecutor(max(1, threads - 1)) as pool:
        try:
            helpers = [pool.submit(work) for _ in range(threads - 1)]
            work()
        finally:
            is_over.set()
    for helper in helpers:
        helper.result()
