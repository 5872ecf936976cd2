"""Run the matrix on one of our devices, or on any other target."""

import platform
import sys
import time
from bdb import BdbQuit
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from tensorproof.backends.host import available_memory, usable_cores
from tensorproof.conformance.matrix import huge, tracebacks
from tensorproof.conformance.matrix.catalog import outcome_of, review_results
from tensorproof.conformance.matrix.diagnosis import DiagnosingSubject
from tensorproof.conformance.matrix.findings import Sighting, findings_of
from tensorproof.conformance.matrix.lacking import lacking_kernels
from tensorproof.conformance.matrix.merge import merge
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import Job, cases_of, select
from tensorproof.conformance.matrix.subject import Subject
from tensorproof.conformance.matrix.waivers import Outcome, Waive, Waiver, read_waivers, waiver_for
from tensorproof.conformance.reports.report import Report
from tensorproof.conformance.workers.fuzzer import fuzz
from tensorproof.conformance.workers.in_process import InProcess
from tensorproof.conformance.workers.last_failed import failed_jobs, record_failures
from tensorproof.conformance.workers.pool import CASE_SECONDS, OnResult, Pool
from tensorproof.conformance.workers.worker import Setup
from tensorproof.files import CACHE_VARIABLE, cache_root
from tensorproof.kernels.devices import backend_for, device_names, resolve_device
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.errors import BrokenBackendError, DeviceError
from tensorproof.text import printable

_T = TypeVar("_T")

_MOST_WORKERS = 8
# Each worker holds a context of some hundred MiB on a GPU, and their kernels only take turns there.
_MOST_GPU_WORKERS = 4
_GPUS = ("cuda", "metal")
# More than one, so that the threaded paths run even on one core.
_WORKER_THREADS = 2
_HUGE_CASE_SECONDS = 1800.0
# What the interpreter, the library and its threads' stacks may map besides a huge case's tensors.
_WORKER_BYTES = 2**30


@dataclass(frozen=True)
class Target:
    """What a run judges. `make_subject` is pickled, and called in each worker."""

    name: str
    environment: Mapping[str, str | int]
    make_subject: Callable[[], Subject]
    preload: Sequence[str] = ()
    """Slow imports, made once for a worker and its replacements. They must start no device."""
    on_gpu: bool = False
    prepare: Callable[[], None] | None = None
    """Called once before the workers start, outside every time limit."""
    is_back_end: bool = False


@dataclass(frozen=True)
class Depth:
    """What a run may spend."""

    fuzz_seconds: float = 0.0
    seed: int = 0
    memory: int | None = None
    """Bytes for a huge case. None is three quarters of what is free."""
    workers: int | None = None
    max_seconds: float = inf
    has_had_enough: Callable[[], bool] = bool
    """Asked between the fuzzer's rounds, to end it before its time."""

    def facts(self) -> dict[str, str | int]:
        """What a report must add to its environment for the run to be repeated."""
        if not self.fuzz_seconds:
            return {}
        return {"fuzz_seed": self.seed, "fuzz_seconds": round(self.fuzz_seconds)}


@dataclass(frozen=True)
class Mode:
    """How a run on one of our devices treats failures."""

    in_process: bool = False
    pdb: bool = False
    exitfirst: bool = False
    waivers: Sequence[Waiver] = ()

    @property
    def is_here(self) -> bool:
        return self.in_process or self.pdb

    def has_failed(self, result: CellResult) -> bool:
        is_fault = result.status not in ("pass", "not-run")
        return is_fault and waiver_for(self.waivers, outcome_of(result)) is None

    def debugs(self, sighting: Sighting) -> bool:
        case = Outcome(sighting.example.case, sighting.status)
        return self.pdb and waiver_for(self.waivers, case) is None


_PLAIN, _USUAL = Depth(), Mode()


def run(
    device: str = "auto",
    *,
    ops: str | Iterable[str] = (),
    dtypes: DTypeLike | Iterable[DTypeLike] = (),
    checks: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    waivers: Waive = None,
    in_process: bool = False,
    pdb: bool = False,
    exitfirst: bool = False,
    last_failed: bool = False,
) -> Report:
    """Judge `device` against the contract, in worker processes unless `in_process`.

    Each filter is a name or several, and leaving it out means all. `cases` takes the ids of cases
    or of cells. An unknown name raises ValueError. On a device that is known but absent, every
    cell is `not-run`. The other options are those of `tensorproof conform`.
    """
    filters: list[Any] = [
        [*names] if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        for names in (ops, dtypes, checks, cases)
    ]
    jobs, mode = select(*filters), Mode(in_process, pdb, exitfirst, read_waivers(waivers))
    if last_failed:
        with suppress(DeviceError):
            jobs = failed_jobs(resolve_device(device), *filters) or jobs
    return run_jobs(device, jobs, None, _PLAIN, mode)


def host_environment() -> dict[str, str | int]:
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "numpy": np.__version__,
        "ml_dtypes": ml_dtypes.__version__,
    }


def run_jobs(
    device: str,
    jobs: Sequence[Job],
    on_result: OnResult = None,
    depth: Depth = _PLAIN,
    mode: Mode = _USUAL,
) -> Report:
    try:
        target = device_target(resolve_device(device), mode.is_here)
    except DeviceError as error:
        if mode.pdb and isinstance(error, BrokenBackendError) and error.__cause__:
            from tensorproof.conformance.workers.debugger import post_mortem

            with suppress(BdbQuit):
                post_mortem(error.__cause__)
        return _absent(device, jobs, error)
    here = InProcess(target.name, mode.debugs) if mode.is_here else None
    failed: list[CellResult] = []

    def hear(result: CellResult) -> None:
        if mode.exitfirst and mode.has_failed(result):
            failed.append(result)
        if on_result is not None:
            on_result(result)

    def why_stopped() -> str | None:
        return (here.ending if here else None) or ("a cell failed" if failed else None)

    started = time.perf_counter()
    try:
        results = judge_target(
            target, jobs, depth, hear, here, lambda: bool(why_stopped()), mode.waivers
        )
    except BrokenBackendError as error:
        return _absent(device, jobs, error)
    environment = {**target.environment, **depth.facts()}
    if (reason := why_stopped()) and any(result.status == "not-run" for result in results):
        environment["stopped"] = reason
    report = Report(
        target.name,
        environment,
        results,
        time.perf_counter() - started,
        findings=findings_of(results),
        lacks=lacking_kernels(backend_for(target.name)),
        review=review_results(mode.waivers, results, jobs),
    )
    try:
        record_failures(target.name, jobs, results)
    except OSError as error:
        problem = (
            f"the record for --last-failed is out of date, as {cache_root()} cannot be written "
            f"({error.strerror}); set {CACHE_VARIABLE} to another folder"
        )
        print(f"tensorproof: {printable(problem)}", file=sys.stderr)
    return report


def _absent(device: str, jobs: Sequence[Job], error: DeviceError) -> Report:
    environment = host_environment() | {"unavailable": str(error)}
    if traceback := tracebacks.of_loading(error):
        environment["traceback"] = traceback
    return Report(device, environment, [CellResult(job.cell, "not-run") for job in jobs], 0.0)


def device_target(device: str, is_here: bool) -> Target:
    backend = backend_for(device)
    environment = host_environment() | _on_starting(device, backend.describe)
    if "threads" in environment and not is_here:
        environment["threads"] = _WORKER_THREADS
    return Target(
        device,
        environment,
        partial(_in_a_worker, device),
        on_gpu=device.partition(":")[0] in _GPUS,
        prepare=partial(_on_starting, device, backend.prepare),
        is_back_end=True,
    )


def _on_starting(device: str, step: Callable[[], _T]) -> _T:
    try:
        return step()
    except DeviceError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise BrokenBackendError(f"the back end of {device} failed to start: {cause}") from error


def _in_a_worker(device: str) -> Subject:
    if device.partition(":")[0] not in device_names():
        raise ValueError(
            f"only the calling process has the device {device!r}; pass in_process=True or "
            "--in-process, or give the back end an entry point"
        )
    return DiagnosingSubject(device, _WORKER_THREADS, is_quiet=True)


def judge_target(
    target: Target,
    jobs: Sequence[Job],
    depth: Depth = _PLAIN,
    on_result: OnResult = None,
    here: InProcess | None = None,
    has_stopped: Callable[[], bool] = bool,
    waivers: Sequence[Waiver] = (),
) -> list[CellResult]:
    """A result for each job in their order, less the cells that the fuzzer had no time for."""
    open_ended = [job.cell for job in jobs if job.is_open_ended]
    if open_ended and not depth.fuzz_seconds:
        raise ValueError(f"{open_ended[0].id} has no cases of its own; name one, or add --fuzz")
    deadline = time.monotonic() + depth.max_seconds
    if target.prepare is not None:
        target.prepare()
    large = [job for job in jobs if job.cell.check in huge.CHECKS]
    listed = [job for job in jobs if not job.is_open_ended and job.cell.check not in huge.CHECKS]
    size = depth.workers or min(
        usable_cores(), _MOST_GPU_WORKERS if target.on_gpu else _MOST_WORKERS
    )

    def has_had_enough() -> bool:
        return has_stopped() or depth.has_had_enough()

    setup = Setup(target.make_subject, CASE_SECONDS, is_back_end=target.is_back_end)
    with Pool(setup, size, target.preload, waivers) as pool:
        results = (here or pool).judge(listed, on_result, deadline, has_stopped)
        if not has_stopped():
            limits = (depth.fuzz_seconds, on_result, deadline)
            results += fuzz(
                here or pool, open_ended, depth.seed, *limits, has_had_enough=has_had_enough
            )
    for job in large:
        if has_stopped():
            results.append(CellResult(job.cell, "not-run"))
            continue
        results.append(_judge_huge(target, job, depth.memory, deadline, here))
        if on_result is not None:
            on_result(results[-1])
    by_cell = {result.cell: result for result in results}
    return [by_cell[job.cell] for job in jobs if job.cell in by_cell]


def _judge_huge(
    target: Target, job: Job, memory: int | None, deadline: float, here: InProcess | None
) -> CellResult:
    """One case at a time, each in a new process, so that none inherits another's cached blocks."""
    results = []
    for case in cases_of(job):
        allowed = min(memory or inf, available_memory() * (1 if memory else 0.75))
        if (needed := huge.bytes_needed(job.cell, case)) > allowed:
            sizes = f"it needs {needed / 2**30:.1f} GiB, and may have {allowed / 2**30:.1f} GiB"
            results.append(huge.not_run(job.cell, case, sizes))
            continue
        limit = None if target.on_gpu else int(allowed) + _WORKER_BYTES
        setup = Setup(target.make_subject, _HUGE_CASE_SECONDS, limit, target.is_back_end)
        with Pool(setup, 1) as pool:
            results += (here or pool).judge([Job(job.cell, (case.name,))], deadline=deadline)
    return merge(*results)
