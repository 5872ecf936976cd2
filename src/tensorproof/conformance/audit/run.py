"""An audit from start to finish: the matrix, the findings, and a script for each."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorproof.conformance.audit.crashes import with_script
from tensorproof.conformance.audit.findings import group
from tensorproof.conformance.audit.libraries import ADAPTERS
from tensorproof.conformance.audit.subject import ExplainingSubject, LibrarySubject, in_a_worker
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import GRADIENT
from tensorproof.conformance.matrix import huge
from tensorproof.conformance.matrix.arrays import Arrays
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.matrix.results import CellResult, Finding
from tensorproof.conformance.matrix.selection import Job, find_case
from tensorproof.conformance.reports.report import Report
from tensorproof.conformance.workers.pool import CASE_SECONDS, OnResult, Pool
from tensorproof.conformance.workers.runner import Depth, Target, host_environment, judge_target
from tensorproof.conformance.workers.worker import Setup

_SECONDS_TO_SHRINK_CRASHES = 10.0


def auditable(jobs: Sequence[Job]) -> list[Job]:
    """The jobs that another library can be held to. If there is none, that is a ValueError."""
    kept = [job for job in jobs if CONTRACTS[job.cell.op].audited and job.cell.check != GRADIENT]
    if not kept:
        ours = (op for op, c in CONTRACTS.items() if not (c.audited or op.endswith("_backward")))
        raise ValueError(
            f"an audit leaves out the gradient check, the backward ops, {', '.join(ours)}"
        )
    return kept


def audit(arrays: Arrays, jobs: Sequence[Job], depth: Depth, on_result: OnResult = None) -> Report:
    started, library, device = time.perf_counter(), arrays.name, arrays.device
    target = Target(
        f"{library} on {device}",
        host_environment() | arrays.describe() | depth.facts(),
        partial(in_a_worker, LibrarySubject, library, device),
        ADAPTERS[library].preload,
        on_gpu=device != "cpu",
    )
    results = judge_target(target, auditable(jobs), depth, on_result)
    findings = _with_scripts(group(results), arrays)
    seconds = time.perf_counter() - started
    return Report(device, target.environment, results, seconds, library=library, findings=findings)


def not_run(library: str, device: str, jobs: Sequence[Job], why: Exception) -> Report:
    absent = [CellResult(job.cell, "not-run") for job in jobs]
    environment = host_environment() | {"unavailable": str(why)}
    return Report(device, environment, absent, 0.0, library=library)


def _with_scripts(findings: Sequence[Finding], arrays: Arrays) -> list[Finding]:
    """Each example is run again in a new process, where a crash while shrinking costs nothing."""
    adapter, done = ADAPTERS[arrays.name], {finding.cause: finding for finding in findings}
    deadline = time.monotonic() + _SECONDS_TO_SHRINK_CRASHES
    jobs: dict[str, Job] = {}
    for finding in findings:
        # A worker that died between two cases names only its cell.
        if finding.example.case in finding.cells:
            continue
        cell, case = find_case(finding.example.case)
        if cell.check in huge.CHECKS or cell.op not in adapter.calls:
            continue
        if finding.status == "crash":
            heading, trial = f"{arrays.title}: {finding.cause}", Trial(cell, case)
            done[finding.cause] = with_script(
                finding, trial, adapter, arrays.device, heading, deadline
            )
        else:
            jobs[finding.cause] = Job(cell, (case.name,))
    setup = Setup(partial(in_a_worker, ExplainingSubject, arrays.name, arrays.device), CASE_SECONDS)
    with Pool(setup, 1, adapter.preload) as pool:
        for cause, result in zip(jobs, pool.judge([*jobs.values()]), strict=True):
            for again in result.findings:
                if again.cause == cause:
                    done[cause] = replace(again, cells=done[cause].cells)
    return [*done.values()]
