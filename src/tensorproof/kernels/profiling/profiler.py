"""Where the time of a block of code goes."""

import io
import os
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from pathlib import Path
from threading import get_ident
from time import perf_counter_ns
from typing import Any, Self

from tensorproof.files import replacing
from tensorproof.kernels import rules
from tensorproof.kernels.detours import detours, timer_here
from tensorproof.kernels.profiling.rows import ProfileRow, fields_of, op_rows, other_rows
from tensorproof.kernels.profiling.table import table_of
from tensorproof.kernels.profiling.tally import Tally
from tensorproof.kernels.profiling.timer import ThreadTimer
from tensorproof.kernels.profiling.trace import TRACE_START, trace_of


class Profile(io.IOBase):
    """What `tp.profile` measures. Print it for a table by op.

    Like a `Scope`, it is a file only for an `__exit__` that Ctrl-C cannot interrupt.
    """

    closed = True

    def __init__(self, max_events: int) -> None:
        self._tally = Tally(_count(max_events, "max_events"))
        self._first: tuple[int, int] | None = None
        """The `_clocks` at the start."""
        self._last: list[Any] = []
        """What each step of the exit returned, which begins with the `_clocks`."""

    def __enter__(self) -> Self:
        if self._first is not None:
            raise RuntimeError("profile: this one has been used; call tp.profile() for each block")
        thread, outer = get_ident(), timer_here()
        timer = outer if isinstance(outer, ThreadTimer) else ThreadTimer()
        self._clocks = perf_counter_ns, partial(getattr, timer, "own_time")
        steps: list[Callable[[], object]] = [
            *self._clocks,
            partial(timer.tallies.pop, self._tally, None),
        ]
        if outer is None:
            steps += [partial(detours.pop, thread, None), *(kept.clear for kept in timer.caches)]
        self.close = partial(self._last.extend, map(call, steps))  # type: ignore[method-assign]
        try:
            timer.tallies[self._tally], detours[thread] = None, timer
            self._first = perf_counter_ns(), timer.own_time
        except BaseException:
            self.close()
            raise
        return self

    def _elapsed(self) -> tuple[int, int]:
        """The block's nanoseconds so far, and the profiler's own part of them."""
        start, own_before = self._began()
        end, own = self._last[:2] or [read() for read in self._clocks]
        return end - start, own - own_before

    @property
    def wall_seconds(self) -> float:
        """Of the block, so far."""
        return self._elapsed()[0] / 1e9

    def rows(
        self, by: str | Sequence[str] = "op", *, depth: int | None = None, ceilings: bool = True
    ) -> list[ProfileRow]:
        """The ops by "op", "shape", "layer", "kernel" or a list of those, and then all else.

        Layers are told apart down to `depth` levels. The first call in a process measures the
        device's ceilings, unless `ceilings` is False.
        """
        depth = None if depth is None else _count(depth, "depth", least=1)
        others = other_rows(self._tally, *self._elapsed())  # before any ceiling adds to the time
        return op_rows(self._tally, by, depth, ceilings) + others

    def table(
        self,
        by: str | Sequence[str] = "op",
        limit: int | None = 25,
        *,
        depth: int | None = None,
        ceilings: bool = True,
    ) -> str:
        """The `rows` as text. Past the `limit` longest, the ops share a line."""
        if limit is not None:
            limit = _count(limit, "limit")
        title = ", ".join(fields_of(by)).capitalize()
        return table_of(self.rows(by, depth=depth, ceilings=ceilings), title, limit)

    def chrome_trace(self) -> str:
        """The text that `export_chrome_trace` writes."""
        (start, _), events = self._began(), self._tally.events()
        return trace_of(events, start, self.dropped_events)

    @property
    def dropped_events(self) -> int:
        """Those that came after the trace was full. The rows count them all the same."""
        return self._tally.dropped

    def export_chrome_trace(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a trace for Perfetto or chrome://tracing. Unasked, it replaces only another."""
        path = Path(path).expanduser()
        if not path.parent.is_dir():
            raise FileNotFoundError(f"profile: the folder {path.parent} does not exist")
        if path.exists() and not (path.is_file() and (overwrite or is_replaceable(path))):
            remedy = "pass overwrite=True to replace it" if path.is_file() else "name a file"
            raise FileExistsError(f"profile: {path} exists, and is no earlier trace; {remedy}")
        with replacing(path) as draft:
            draft.write_text(self.chrome_trace())

    def _began(self) -> tuple[int, int]:
        if self._first is None:
            raise RuntimeError("profile: it has not begun; write `with tp.profile() as p:`")
        return self._first

    def __str__(self) -> str:
        return repr(self) if self._first is None else self.table()

    def __repr__(self) -> str:
        """No table, or a debugger that shows it would measure the ceilings."""
        if self._first is None:
            return "<profile that has not begun>"
        return f"<profile of {self.wall_seconds:.3g} s; print it for a table>"


def is_replaceable(path: Path) -> bool:
    """Whether the file is empty, or a trace of ours."""
    with path.open("rb") as file:
        return file.read(len(TRACE_START)) in (b"", TRACE_START.encode())


def _count(number: int, name: str, least: int = 0) -> int:
    with rules.errors_of("profile"):
        if (count := rules.as_integer(number, name)) < least:
            raise ValueError(f"`{name}` must be {least} or more, got {number}")
    return count
