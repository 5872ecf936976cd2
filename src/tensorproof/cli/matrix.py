"""What `conform` and `audit` share: the filters, the deeper runs, the progress bar, the reports."""

import inspect
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from math import inf
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorproof.cli.common import (
    HtmlOption,
    JsonOption,
    JunitOption,
    UsageError,
    err,
    out,
    report_files,
    split_names,
    time_option,
    write_files,
)
from tensorproof.lazy import cached_property

if TYPE_CHECKING:
    from tensorproof.conformance.matrix.results import CellResult
    from tensorproof.conformance.matrix.selection import Job
    from tensorproof.conformance.reports.display import Json
    from tensorproof.conformance.reports.report import Report
    from tensorproof.conformance.workers.pool import OnResult
    from tensorproof.conformance.workers.runner import Depth

_Names = list[str] | None


@dataclass
class Matrix:
    """The options that choose cells and say where the report goes."""

    op: Annotated[_Names, typer.Option(metavar="NAME", help="Only these ops.")] = None
    dtype: Annotated[_Names, typer.Option(metavar="NAME", help="Only these dtypes.")] = None
    check: Annotated[
        _Names,
        typer.Option(
            metavar="NAME", help="Only values, contiguity, overflow, special, errors or gradient."
        ),
    ] = None
    case: Annotated[_Names, typer.Option(metavar="ID", help="Only these cases or cells.")] = None
    json: JsonOption = None
    html: HtmlOption = None
    junit: JunitOption = None
    fuzz: Annotated[
        float | None, time_option("Try random cases for this long: 90s, 30m or 2h.")
    ] = None
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="The seed of --fuzz; 0 if left out.")
    ] = None
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Try every input of each 16-bit function and cast.")
    ] = False
    huge: Annotated[
        bool, typer.Option("--huge", help="Try tensors past 2^31 and 2^32 elements.")
    ] = False
    memory: Annotated[
        int | None,
        typer.Option(metavar="GIB", min=1, max=2**20, help="The most that a huge case may take."),
    ] = None
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=256, help="Judge in this many processes.")
    ] = None
    max_seconds: Annotated[
        float | None, time_option("Stop after this long, and report the rest as not run.")
    ] = None

    @property
    def filters(self) -> list[list[str]]:
        return [split_names(names) for names in (self.op, self.dtype, self.check, self.case)]

    @cached_property
    def jobs(self) -> "list[Job]":
        from tensorproof.conformance.matrix import exhaustive, fuzzing, huge
        from tensorproof.conformance.matrix.selection import select

        if self.seed is not None and not self.fuzz:
            raise UsageError("--seed needs --fuzz; the other cases are always the same")
        asked = {fuzzing.CHECK: self.fuzz, exhaustive.CHECK: self.exhaustive}
        deep = [
            check for check, on in (asked | dict.fromkeys(huge.CHECKS, self.huge)).items() if on
        ]
        ops, dtypes, checks, ids = self.filters
        try:
            jobs = select(ops, dtypes, checks, ids, deep)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if not self.fuzz and (cells := [job.cell.id for job in jobs if job.is_open_ended]):
            raise UsageError(f"{cells[0]} has no cases of its own; name one, or add --fuzz TIME")
        return jobs

    @property
    def depth(self) -> "Depth":
        from tensorproof.conformance.workers.runner import Depth

        memory = self.memory and self.memory * 2**30
        limits = (memory, self.workers, self.max_seconds or inf)
        return Depth(self.fuzz or 0, self.seed or 0, *limits, self._interrupted.is_set)

    @cached_property
    def _interrupted(self) -> Event:
        return Event()

    def _end_the_fuzzing(self, *_: object) -> None:
        self._interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def progress(self, name: str, is_hidden: bool = False) -> Iterator["OnResult"]:
        """A bar on a terminal, and the function that moves it."""
        from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

        text, bar, *_ = Progress.get_default_columns()
        columns = (text, bar, MofNCompleteColumn(), TimeElapsedColumn())
        listed = sum(not job.is_open_ended for job in self.jobs)
        is_hidden = is_hidden or not err.is_terminal
        with Progress(*columns, console=err, transient=True, disable=is_hidden) as shown:
            cells = shown.add_task(f"Checking {name}", total=listed, visible=listed > 0)
            cases = shown.add_task(f"Fuzzing {name}", total=None, visible=bool(self.fuzz))

            def advance(result: "CellResult") -> None:
                fuzzed = bool(self.fuzz) and result.cell.check == "fuzz"
                shown.advance(cases if fuzzed else cells, result.cases if fuzzed else 1)
                if fuzzed and not self._interrupted.is_set():
                    # From here on there are results to keep.
                    signal.signal(signal.SIGINT, self._end_the_fuzzing)

            handler = signal.getsignal(signal.SIGINT)
            try:
                yield advance
            finally:
                if self.fuzz:
                    signal.signal(signal.SIGINT, handler)

    def write(self, data: "Json", scripts: dict[Path, str] | None = None) -> None:
        """Write a report, given as its JSON, to each file that was asked for."""
        write_files(report_files(data, self.json, self.html, self.junit) | (scripts or {}))

    def finish(self, report: "Report", scripts: dict[Path, str] | None = None) -> None:
        """Write and print the report, and exit with status 1 unless all is well."""
        from tensorproof.conformance.matrix.huge import lacked_memory
        from tensorproof.conformance.reports import terminal

        data = report.to_json()
        try:
            self.write(data, scripts)
        finally:
            for line in terminal.render(data):
                out.print(line, soft_wrap=True)
            cases, seconds = data["summary"]["cases"], data["summary"]["seconds"]
            totals = f"({cases:,} case{'s' * (cases != 1)}, {seconds:.1f} s)"
            out.print(f"\n{report!r} {totals}", soft_wrap=True)
        if self._interrupted.is_set():
            raise typer.Exit(128 + signal.SIGINT)
        # A huge cell that did not fit is no fault of the subject, but something must have run.
        cells = [cell for cell in data["cells"] if not lacked_memory(cell)]
        if not cells or not all(c["status"] in ("pass", "differs") or c["waived"] for c in cells):
            raise typer.Exit(1)


def matrix_command(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `Matrix`, which it receives as its parameter `matrix`."""
    shared = inspect.signature(Matrix).parameters
    own = inspect.signature(command).parameters
    parameters = [p for p in (*own.values(), *shared.values()) if p.name != "matrix"]

    @wraps(command)
    def with_options(**options: Any) -> None:
        matrix = Matrix(**{name: options.pop(name) for name in shared})
        # A wrong name is reported before the command looks for its device or library.
        matrix.jobs  # noqa: B018
        command(**options, matrix=matrix)

    by_keyword = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    with_options.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    with_options.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_options
