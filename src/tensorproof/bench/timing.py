"""Timing of rival calls in one process, in turns, without one disturbing the other."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ROUNDS = 5
WARM_SECONDS = 0.015
ROUND_SECONDS = 0.04
# A sample spans enough calls that reading the clock and synchronising cost nothing.
SAMPLE_SECONDS = 0.002
# Waiting for a GPU costs up to a fraction of a millisecond, and so does filling its queue again.
GPU_SAMPLE_SECONDS = 0.01
# A side leaves the remaining rounds once its samples have taken this long.
SIDE_SECONDS = 1.5
# What a lazy library's pending calls may read and write between them.
HELD_BYTES = 2**31
IDLE_POLL_SECONDS = 0.01
IDLE_POLLS = 50


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.0f} ns"


@dataclass(frozen=True)
class Timing:
    """Seconds a call. `spread` is the interquartile range over the median."""

    median: float
    spread: float | None
    samples: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        median = statistics.median(seconds)
        if len(seconds) < 2:
            return cls(median, None, len(seconds))
        low, _, high = statistics.quantiles(seconds, method="inclusive")
        return cls(median, (high - low) / median, len(seconds))

    def __str__(self) -> str:
        return duration(self.median) + ("" if self.spread is None else f" ~{self.spread / 2:.0%}")


class Side:
    """One library's calls for a row. They differ only in their operands, and are made in turn.

    A lazy library would skip a result that was dropped. So with `most_held` the results are kept,
    and handed to `synchronize` whenever there are that many.
    """

    def __init__(
        self,
        calls: Sequence[Callable[[], object]],
        synchronize: Callable[..., None],
        most_held: int | None = None,
    ) -> None:
        self._calls = itertools.cycle(calls)
        self._synchronize = synchronize
        self._most_held = most_held

    def run(self, count: int = 1) -> float:
        """Make the next `count` calls and return the seconds that they took."""
        start = time.perf_counter()
        calls = itertools.islice(self._calls, count)
        if self._most_held is None:
            for call in calls:
                call()
            self._synchronize()
        else:
            for _ in range(0, count, self._most_held):
                self._synchronize(*[call() for call in itertools.islice(calls, self._most_held)])
        return time.perf_counter() - start


def wait_until_idle() -> None:
    """Sleep until no thread of this process is busy.

    A thread pool spins after its last job, for up to 200 ms, on the cores that the next side needs.
    """
    quiet_polls = 0
    for _ in range(IDLE_POLLS):
        before = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        busy = time.process_time() - before > IDLE_POLL_SECONDS / 4
        quiet_polls = 0 if busy else quiet_polls + 1
        # Twice, because some systems account processor time in ticks as long as one poll.
        if quiet_polls == 2:
            return


def _warm(side: Side) -> float:
    """Wake the side's threads and refill the caches. Returns the seconds of a warm call."""
    spent = 0.0
    while spent < WARM_SECONDS:
        latest = side.run()
        spent += latest
    return latest


def sample_sides(
    sides: Sequence[Side],
    sample_seconds: float,
    round_seconds: float,
    side_seconds: float,
    rounds: int | None = None,
) -> list[list[float]]:
    """Each side's seconds a call, in alternating rounds so that drift touches all alike."""
    samples: list[list[float]] = [[] for _ in sides]
    spent = [0.0] * len(sides)
    for _ in range(rounds or ROUNDS):
        for index, side in enumerate(sides):
            if spent[index] > side_seconds:
                continue
            wait_until_idle()
            # Waking threads is no measurable part of a call that outlasts a whole round.
            is_long = bool(samples[index]) and min(samples[index]) > round_seconds
            count = 1 if is_long else max(1, round(sample_seconds / _warm(side)))
            round_end = spent[index] + round_seconds
            while spent[index] < round_end:
                seconds = side.run(count)
                samples[index].append(seconds / count)
                spent[index] += seconds
    return samples


def time_sides(
    sides: Sequence[Side],
    sample_seconds: float = SAMPLE_SECONDS,
    round_seconds: float | None = None,
    rounds: int | None = None,
) -> list[Timing]:
    """Where `rounds` is given, even a slow side takes them all."""
    side_seconds = math.inf if rounds else SIDE_SECONDS
    round_seconds = round_seconds or ROUND_SECONDS
    samples = sample_sides(sides, sample_seconds, round_seconds, side_seconds, rounds)
    return list(map(Timing.of, samples))
