"""What one profile has measured: totals that are always whole, and the first events of its trace.

Times are nanoseconds on `time.perf_counter_ns`.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorproof.kernels.plan import Plan
from tensorproof.kernels.profiling.work import Work

Layers: TypeAlias = tuple[str, ...]

_OPERANDS_SHOWN = 4
# Replays are added up as arrays, and sorted into the totals after this many.
_MOST_UNSORTED = 256


class Site(NamedTuple):
    """What is shown of a plan. It holds no memory of the device."""

    op: str
    shape: str
    kernel: str
    device: str
    has_16_bit_operands: bool

    @classmethod
    def of(cls, plan: Plan) -> "Site":
        call = plan.call
        shown = [str(spec) for spec in call.operands or call.outputs]
        if len(shown) > _OPERANDS_SHOWN:
            shown[_OPERANDS_SHOWN:] = [f"and {len(shown) - _OPERANDS_SHOWN} more"]
        kernel = plan.kernel.name if plan.kernel else "decomposed"
        is_narrow = call.dtype.is_float and call.dtype.itemsize == 2
        return cls(call.op, " ".join(shown), kernel, call.output.device, is_narrow)


Run: TypeAlias = tuple[Site, int, int, Work]
"""A kernel, with its start and its end."""
Key: TypeAlias = tuple[Site, Site | None, Layers]
"""The op that was called, and a kernel that ran for it, or None for the time between several."""


class Total:
    __slots__ = ("bytes", "calls", "flops", "kernel_calls", "kernel_time", "time")

    def __init__(self) -> None:
        self.calls = self.kernel_calls = self.time = self.kernel_time = self.bytes = self.flops = 0

    def add_kernel(self, runs: int, time: int, nbytes: int, flops: int) -> None:
        self.kernel_calls += runs
        self.time += time
        self.kernel_time += time
        self.bytes += nbytes
        self.flops += flops


class Totals(dict[Key, Total]):
    def __missing__(self, key: Key) -> Total:
        return self.setdefault(key, Total())


class ReplayStep(NamedTuple):
    called: Site
    site: Site
    layers: Layers
    call_number: int
    """The same for the steps of one composite's body."""


class Replayed:
    """The steps of one recording that take time."""

    def __init__(self, steps: Sequence[ReplayStep]) -> None:
        self.steps = steps

    def calls(self) -> Iterator[list[int]]:
        """The places of the steps of each op that the function called."""
        places = range(len(self.steps))
        return (list(run) for _, run in groupby(places, lambda i: self.steps[i].call_number))

    def add_to(self, totals: Totals, outer: Layers, runs: int, amounts: NDArray[np.int64]) -> None:
        columns = amounts.T.tolist()
        for places in self.calls():
            for place in places:
                called, site, layers, _ = self.steps[place]
                totals[called, site, _inside(outer, layers)].add_kernel(runs, *columns[place])
            totals[called, site if site == called else None, _inside(outer, layers)].calls += runs


def _inside(outer: Layers, layers: Layers) -> Layers:
    """A submodule's name may hold that of its parent already."""
    if len(outer) == 1 and layers and layers[0].startswith(f"{outer[0]}."):
        return layers
    return outer + layers


class Event(NamedTuple):
    subject: Site | str
    """An op, or the name of something else that took time."""
    layers: Layers
    start: int
    end: int
    kernel_time: int
    bytes: int


class _ReplayEvents(NamedTuple):
    replayed: Replayed
    outer: Layers
    starts: NDArray[np.int64]
    amounts: NDArray[np.int64]

    def events(self) -> Iterator[Event]:
        starts, (times, nbytes, _) = self.starts.tolist(), self.amounts.tolist()
        for places in self.replayed.calls():
            parts = []
            for i in places:
                called, site, layers, _ = self.replayed.steps[i]
                layers = _inside(self.outer, layers)
                parts.append(
                    Event(site, layers, starts[i], starts[i] + times[i], times[i], nbytes[i])
                )
            yield from parts
            if site != called:
                yield _around(called, parts[0].start, parts[-1].end, parts)


def _around(called: Site, start: int, end: int, parts: Sequence[Event]) -> Event:
    time, nbytes = sum(part.kernel_time for part in parts), sum(part.bytes for part in parts)
    return Event(called._replace(kernel="decomposed"), parts[0].layers, start, end, time, nbytes)


_Unsorted: TypeAlias = dict[tuple[Replayed, Layers], tuple[int, NDArray[np.int64]]]
"""How often a recording has been replayed inside these layers, and the sums of its steps."""


def _sort_into(totals: Totals, unsorted: _Unsorted) -> None:
    for (replayed, outer), (runs, amounts) in list(unsorted.items()):
        replayed.add_to(totals, outer, runs, amounts)


class Tally:
    def __init__(self, max_events: int) -> None:
        self.others: dict[str, Total] = {}
        self._max_events = max_events
        self._room = max_events
        """For more events. It goes on falling once the trace is full."""
        self._totals = Totals()
        self._unsorted: _Unsorted = {}
        self._unsorted_runs = 0
        self._events: list[tuple[Site | str, Layers, int, int, int, int]] = []
        self._replays: list[_ReplayEvents] = []

    def add_call(self, run: Run, layers: Layers, start: int, end: int, time: int) -> None:
        """An op that ran its own kernel. `time` leaves out what other rows have been given."""
        site, began, ended, (nbytes, flops) = run
        total = self._totals[site, site, layers]
        total.calls += 1
        total.kernel_calls += 1
        total.time += time
        total.kernel_time += ended - began
        total.bytes += nbytes
        total.flops += flops
        self._room -= 1
        if self._room >= 0:
            self._events.append((site, layers, start, end, ended - began, nbytes))

    def add_decomposed(
        self, called: Site, runs: Sequence[Run], layers: Layers, start: int, end: int, time: int
    ) -> None:
        parts = []
        for site, began, ended, work in runs:
            self._totals[called, site, layers].add_kernel(1, ended - began, *work)
            parts.append(Event(site, layers, began, ended, ended - began, work.bytes))
        whole, total = _around(called, start, end, parts), self._totals[called, None, layers]
        total.calls += 1
        total.time += time - whole.kernel_time
        self._room -= len(parts) + 1
        if self._room >= 0:
            self._events += [*parts, whole]

    def add_replay(
        self,
        replayed: Replayed,
        outer: Layers,
        starts: NDArray[np.int64],
        amounts: NDArray[np.int64],
    ) -> None:
        """The rows of `amounts` hold each step's time, bytes and operations."""
        runs, sums = self._unsorted.get((replayed, outer), (0, 0))
        self._unsorted[replayed, outer] = runs + 1, sums + amounts
        self._unsorted_runs += 1
        if self._unsorted_runs >= _MOST_UNSORTED:
            unsorted, self._unsorted, self._unsorted_runs = self._unsorted, {}, 0
            _sort_into(self._totals, unsorted)
        self._room -= len(starts)
        if self._room >= 0:
            self._replays.append(_ReplayEvents(replayed, outer, starts, amounts))

    def add_other(
        self, name: str, layers: Layers, start: int, end: int, time: int, nbytes: int
    ) -> None:
        total = self.others.get(name) or self.others.setdefault(name, Total())
        total.calls += 1
        total.time += time
        total.bytes += nbytes
        self._room -= 1
        if self._room >= 0:
            self._events.append((name, layers, start, end, 0, nbytes))

    def totals(self) -> Totals:
        """A copy, so that they can be read while the profile is on."""
        totals = Totals({key: copy(total) for key, total in list(self._totals.items())})
        _sort_into(totals, self._unsorted)
        return totals

    @property
    def dropped(self) -> int:
        kept = len(self._events) + sum(len(replay.starts) for replay in self._replays)
        return self._max_events - self._room - kept

    def events(self) -> list[Event]:
        replayed = [event for replay in self._replays for event in replay.events()]
        return [*map(Event._make, self._events), *replayed]
