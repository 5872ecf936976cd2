"""Run the matrix on one of our devices, or on any other target."""

import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import ml_dtypes
import numpy as np

from tensorproof.backends.host import available_memory, usable_cores
from tensorproof.conformance.matrix import huge
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.lacking import lacking_kernels
from tensorproof.conformance.matrix.merge import merge
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import Job, cases_of, select
from tensorproof.conformance.matrix.subject import Subject
from tensorproof.conformance.reports.report import Report
from tensorproof.conformance.workers.fuzzer import fuzz
from tensorproof.conformance.workers.pool import CASE_SECONDS, OnResult, Pool
from tensorproof.conformance.workers.worker import Setup
from tensorproof.kernels.devices import backend_for, resolve_device
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.errors import DeviceError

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


_PLAIN = Depth()


def run(
    device: str = "auto",
    *,
    ops: str | Iterable[str] = (),
    dtypes: DTypeLike | Iterable[DTypeLike] = (),
    checks: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
) -> Report:
    """Judge `device` against the contract, in worker processes.

    Each filter is a name or several, and leaving it out means all. `cases` takes the ids of cases
    or of cells. An unknown name raises ValueError. On a device that is known but absent, every
    cell is `not-run`.
    """
    filters: Iterable[Any] = (
        names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        for names in (ops, dtypes, checks, cases)
    )
    return run_jobs(device, select(*filters))


def host_environment() -> dict[str, str | int]:
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "numpy": np.__version__,
        "ml_dtypes": ml_dtypes.__version__,
    }


def run_jobs(
    device: str, jobs: Sequence[Job], on_result: OnResult = None, depth: Depth = _PLAIN
) -> Report:
    try:
        target = _device_target(resolve_device(device))
    except DeviceError as error:
        absent = [CellResult(job.cell, "not-run") for job in jobs]
        return Report(device, host_environment() | {"unavailable": str(error)}, absent, 0.0)
    started = time.perf_counter()
    results = judge_target(target, jobs, depth, on_result)
    environment = {**target.environment, **depth.facts()}
    seconds, lacks = time.perf_counter() - started, lacking_kernels(backend_for(target.name))
    return Report(target.name, environment, results, seconds, lacks=lacks)


def _device_target(device: str) -> Target:
    backend = backend_for(device)
    environment = host_environment() | backend.describe()
    if "threads" in environment:
        environment["threads"] = _WORKER_THREADS
    make_subject = partial(DeviceSubject, device, _WORKER_THREADS)
    on_gpu = device.partition(":")[0] in _GPUS
    return Target(device, environment, make_subject, on_gpu=on_gpu, prepare=backend.prepare)


def judge_target(
    target: Target, jobs: Sequence[Job], depth: Depth = _PLAIN, on_result: OnResult = None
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
    with Pool(Setup(target.make_subject, CASE_SECONDS), size, target.preload) as pool:
        results = pool.judge(listed, on_result, deadline)
        limits = (depth.fuzz_seconds, on_result, deadline)
        results += fuzz(pool, open_ended, depth.seed, *limits, has_had_enough=depth.has_had_enough)
    for job in large:
        results.append(_judge_huge(target, job, depth.memory, deadline))
        if on_result is not None:
            on_result(results[-1])
    by_cell = {result.cell: result for result in results}
    return [by_cell[job.cell] for job in jobs if job.cell in by_cell]


def _judge_huge(target: Target, job: Job, memory: int | None, deadline: float) -> CellResult:
    """One case at a time, each in a new process, so that none inherits another's cached blocks."""
    results = []
    for case in cases_of(job):
        allowed = min(memory or inf, available_memory() * (1 if memory else 0.75))
        if (needed := huge.bytes_needed(job.cell, case)) > allowed:
            sizes = f"it needs {needed / 2**30:.1f} GiB, and may have {allowed / 2**30:.1f} GiB"
            results.append(huge.not_run(job.cell, case, sizes))
            continue
        limit = None if target.on_gpu else int(allowed) + _WORKER_BYTES
        with Pool(Setup(target.make_subject, _HUGE_CASE_SECONDS, limit), 1) as pool:
            results += pool.judge([Job(job.cell, (case.name,))], deadline=deadline)
    return merge(*results)
