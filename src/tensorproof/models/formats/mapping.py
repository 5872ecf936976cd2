"""Leaves the rows of a weight in the system's cache of their file, where the device can use them.

A first token then waits for no copy, nor for the first touch of as much memory. The back end makes
the copy later, and sees to it that no write to the file comes first.
"""

import mmap
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tensorproof.kernels.backend import Backend
from tensorproof.kernels.mappable import Mappable
from tensorproof.serialization.pinned import PinnedFile

SWITCH = "TENSORPROOF_MAP_WEIGHTS"
# A smaller model is read in a few hundredths of a second.
LEAST_MODEL_BYTES = 2**26
LEAST_RUN_BYTES = 2**18
# Time for a first token, before the copying takes a core.
MAPPED_SECONDS = 1.0
# Of one mapping, so that threads share a large weight and Ctrl-C is heard on a slow disk.
_LONGEST_RUN_BYTES = 2**27
# Every file format that we read promises this much, and no dtype needs more.
_ALIGNMENT = 8


class Origin(NamedTuple):
    file: PinnedFile
    offset: int


def is_worth_mapping(nbytes: int) -> bool:
    if (setting := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not {setting!r}")
    return setting == "1" and nbytes >= LEAST_MODEL_BYTES


@dataclass
class _Run:
    """Some bytes of a weight, each of which lies `shift` further on in the file."""

    file: PinnedFile
    shift: int
    start: int
    stop: int
    mapped: tuple[int, int] | None = None


def _runs(parts: Sequence[tuple[int, Origin | None]]) -> list[_Run]:
    runs: list[_Run] = []
    at = 0
    for nbytes, origin in parts:
        if origin:
            run, last = _Run(origin.file, origin.offset - at, at, at + nbytes), runs and runs[-1]
            follows = last and (last.file, last.shift, last.stop) == (run.file, run.shift, at)
            if follows and run.stop - runs[-1].start <= _LONGEST_RUN_BYTES:
                runs[-1].stop = run.stop
            else:
                runs.append(run)
        at += nbytes
    return runs


class MappedWeight:
    """Its runs are mapped at once, as far as they can be. What is left of them is read later."""

    def __init__(self, memory: Mappable, runs: list[_Run]) -> None:
        self._memory, self._runs, self.data = memory, runs, memory.array()
        for run in runs:
            if run.stop - run.start >= LEAST_RUN_BYTES:
                offset = run.start + run.shift
                run.mapped = memory.map(run.start, run.stop, run.file.fileno(), offset)
                run.file.require_unchanged()

    @classmethod
    def of(
        cls, backend: Backend, parts: Sequence[tuple[int, Origin | None]]
    ) -> "MappedWeight | None":
        """From its parts, each with its size. It lies so that most of them meet whole pages."""
        runs = _runs(parts)
        fit = [r for r in runs if r.stop - r.start >= LEAST_RUN_BYTES and r.shift % _ALIGNMENT == 0]
        shares: Counter[int] = Counter()
        for run in fit:
            shares[run.shift % mmap.PAGESIZE] += run.stop - run.start
        if not fit:
            return None
        best = max(fit, key=lambda run: (shares[run.shift % mmap.PAGESIZE], run.stop - run.start))
        memory = backend.mappable(sum(nbytes for nbytes, _ in parts), best.shift)
        return None if memory is None else cls(memory, runs)

    def prefetch(self) -> None:
        self._memory.prefetch(MAPPED_SECONDS)

    def _fetch(self, run: _Run, start: int, stop: int) -> None:
        if not self._memory.fetch(start, stop):
            raise OSError(f"{run.file.path} cannot be read, at or after byte {start + run.shift:,}")

    def reads(self, most_bytes: int) -> Iterator[Callable[[], None]]:
        for run in self._runs:
            low, high = run.mapped or (run.start, run.start)
            if low < high:
                yield partial(self._fetch, run, low, high)
            for start, stop in ((run.start, low), (high, run.stop)):
                for at in range(start, stop, most_bytes):
                    place = self.data[at : min(at + most_bytes, stop)]
                    yield partial(run.file.read_into, place.data, at + run.shift)
