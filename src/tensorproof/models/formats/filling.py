"""Rows that the host reads, straight into a weight's memory where the device allows it."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.quantized_matrix import Weight
from tensorproof.kernels.spec import Shape, dense
from tensorproof.models.formats.mapping import MappedWeight, Origin, is_worth_mapping

# Several huge pages, so that two threads seldom wait for the same one to be cleared.
FILL_BYTES = 2**23
# Copying from the page cache is bound by the memory's bandwidth long before the cores run out.
MOST_THREADS = 16

Job = Callable[[], object]


class Fill(NamedTuple):
    """Reads `count` rows into arrays that it is given. It calls no op, and runs on any thread."""

    count: int  # type: ignore[assignment]
    into: Callable[..., None]
    origin: Origin | None = None  # if it fills one array, with a file's bytes as they lie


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
    def row_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.row)

    @property
    def nbytes(self) -> int:
        return self.count * self.row_bytes

    def __iter__(self) -> Iterator[Weight]:
        for count, into, _ in self.fills:
            arrays = [np.empty((count, *shape), dtype.numpy) for shape, dtype in self.row]
            into(*arrays)
            yield self.weight(*(tp.asarray(array, device=self.device) for array in arrays))


def spans(count: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """The start and the stop of each fill."""
    step = max(1, FILL_BYTES // max(1, row_bytes))
    return ((start, min(start + step, count)) for start in range(0, count, step))


def can_fill(runs: Iterable[Weight]) -> bool:
    return isinstance(runs, HostRuns) and backend_for(runs.device).filling_threads() > 0


class _Filling:
    """The memory of one weight, and the work that fills it."""

    def __init__(self, pieces: Sequence[HostRuns], may_map: bool) -> None:
        self._first = first = pieces[0]
        self._backend = backend = backend_for(first.device)
        self._fills = [fill for piece in pieces for fill in piece.fills]
        count = sum(piece.count for piece in pieces)
        assert count == sum(fill.count for fill in self._fills), "some rows would stay unread"
        parts = [(fill.count * first.row_bytes, fill.origin) for fill in self._fills]
        self._mapped = MappedWeight.of(backend, parts) if may_map else None
        self._arrays: list[HostArray] = [
            self._mapped.data.view(dtype.numpy).reshape(count, *shape)
            if self._mapped
            else backend.unfilled((count, *shape), dtype)
            for shape, dtype in first.row
        ]

    def prefetch(self) -> None:
        if self._mapped:
            self._mapped.prefetch()

    def reads(self) -> Iterator[Job]:
        top = 0
        for count, into, origin in self._fills:
            if not (origin and self._mapped):
                yield partial(into, *(array[top : top + count] for array in self._arrays))
            top += count
        if self._mapped:
            yield from self._mapped.reads(FILL_BYTES)

    def weight(self) -> Weight:
        first, share = self._first, self._backend.share_numpy
        return first.weight(
            *(
                tp.Tensor(dense(array.shape, dtype, first.device), share(array))
                for array, (_, dtype) in zip(self._arrays, first.row, strict=True)
            )
        )


def filled(weights: Sequence[Sequence[HostRuns]], meanwhile: Job | None = None) -> list[Weight]:
    """Each weight from its pieces. All are read together, so that small ones share the threads.

    With `meanwhile` they are a model's, and may be mapped. It runs as their pages are fetched.
    """
    backend = backend_for(weights[0][0].device)
    nbytes = sum(piece.nbytes for pieces in weights for piece in pieces)
    if nbytes > FILL_BYTES:
        backend.require_memory(nbytes)
    may_map = meanwhile is not None and is_worth_mapping(nbytes)
    fillings = [_Filling(pieces, may_map) for pieces in weights]
    if meanwhile:
        for each in fillings:  # Not before all are mapped, which would wait on the fetching.
            each.prefetch()
        meanwhile()
    # From the end, to meet the thread that has been fetching from the start.
    jobs = (job for each in (fillings[::-1] if may_map else fillings) for job in each.reads())
    _run_all(jobs, min(backend.filling_threads(), MOST_THREADS, 1 + nbytes // FILL_BYTES))
    return [each.weight() for each in fillings]


def _run_all(jobs: Iterator[Job], threads: int) -> None:
    """The caller works too. An error or Ctrl-C ends each thread after its present job."""
    lock, is_over = threading.Lock(), threading.Event()
    errors: list[BaseException] = []

    def work() -> None:
        while not is_over.is_set():
            with lock:
                job = next(jobs, None)
            if job is None:
                break
            job()

    def assist() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)
            is_over.set()

    helpers = [threading.Thread(target=assist) for _ in range(threads - 1)]
    try:
        for helper in helpers:
            helper.start()
        work()
    finally:
        is_over.set()
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    if errors:
        raise errors[0]
