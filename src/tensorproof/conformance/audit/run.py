"""An audit from start to finish: the matrix, the findings, and a script for each."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorproof.conformance.audit.crashes import with_script
from tensorproof.conformance.audit.findings import Group, group, name_causes
from tensorproof.conformance.audit.libraries import adapter_of
from tensorproof.conformance.audit.script import with_heading
from tensorproof.conformance.audit.subject import ExplainingSubject, LibrarySubject, in_a_worker
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import GRADIENT, Cell
from tensorproof.conformance.matrix import huge
from tensorproof.conformance.matrix.arrays import Arrays
from tensorproof.conformance.matrix.catalog import review_results
from tensorproof.conformance.matrix.findings import retitled
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.matrix.results import CellResult, Finding
from tensorproof.conformance.matrix.selection import Job, find_case
from tensorproof.conformance.matrix.waivers import Waiver
from tensorproof.conformance.reports.report import Report
from tensorproof.conformance.workers.pool import CASE_SECONDS, OnResult, Pool
from tensorproof.conformance.workers.runner import Depth, Target, host_environment, judge_target
from tensorproof.conformance.workers.worker import Setup

# An example is run hundreds of times while it shrinks, all within its one case's limit.
_EXPLAINING_SECONDS = 5 * CASE_SECONDS
_EXPLAINERS = 2


def auditable(library: str, jobs: Sequence[Job]) -> list[Job]:
    """The jobs that the library can be held to. If there is none, that is a ValueError."""
    kept = [job for job in jobs if CONTRACTS[job.cell.op].audited]
    if not kept:
        ours = (op for op, c in CONTRACTS.items() if not (c.audited or op.endswith("_backward")))
        raise ValueError(f"an audit leaves out the backward ops, {', '.join(ours)}")
    if adapter_of(library).gradient is None:
        kept = [job for job in kept if job.cell.check != GRADIENT]
    if not kept:
        raise ValueError(f"{library} has no gradients, so its audit leaves out the gradient check")
    return kept


def audit(
    arrays: Arrays,
    jobs: Sequence[Job],
    depth: Depth,
    on_result: OnResult = None,
    sample: str | None = None,
    waivers: Sequence[Waiver] = (),
) -> Report:
    """`sample` says how many of the chosen cases the jobs hold, if not all."""
    started, library, device = time.perf_counter(), arrays.name, arrays.device
    facts = host_environment() | arrays.describe() | depth.facts()
    target = Target(
        f"{library} on {device}",
        facts | ({"sample": sample} if sample else {}),
        partial(in_a_worker, LibrarySubject, library, device),
        adapter_of(library).preload,
        on_gpu=device != "cpu",
    )
    results = judge_target(target, auditable(library, jobs), depth, on_result, waivers=waivers)
    groups = _with_scripts(group(results), arrays, min(depth.workers or _EXPLAINERS, _EXPLAINERS))
    name_causes(results, groups)
    findings = [_with_heading(group.finding, arrays) for group in groups]
    seconds = time.perf_counter() - started
    has_gradients = adapter_of(library).gradient is not None

    def is_audited(cell: Cell) -> bool:
        return CONTRACTS[cell.op].audited and (has_gradients or cell.check != GRADIENT)

    review = review_results(waivers, results, jobs, is_audited)
    return Report(
        device,
        target.environment,
        results,
        seconds,
        library=library,
        findings=findings,
        review=review,
    )


def not_run(library: str, device: str, jobs: Sequence[Job], why: Exception) -> Report:
    absent = [CellResult(job.cell, "not-run") for job in jobs]
    environment = host_environment() | {"unavailable": str(why)}
    return Report(device, environment, absent, 0.0, library=library)


def _with_scripts(groups: Sequence[Group], arrays: Arrays, workers: int) -> list[Group]:
    """Each example is run again in a new process, where a crash while shrinking costs nothing."""
    adapter, done = adapter_of(arrays.name), [*groups]
    jobs: dict[int, Job] = {}
    for n, (finding, _, members) in enumerate(groups):
        # A worker that died between two cases names only its cell.
        if finding.example.case in finding.cells:
            continue
        cell, case = find_case(finding.example.case)
        if cell.check in huge.CHECKS or cell.op not in adapter.calls:
            continue
        if finding.status == "crash":
            cells = [member for member, _ in members]
            crash = with_script(finding, cells, Trial(cell, case), adapter, arrays.device)
            done[n] = done[n]._replace(finding=crash)
        else:
            jobs[n] = Job(cell, (case.name,))
    make_subject = partial(in_a_worker, ExplainingSubject, arrays.name, arrays.device)
    with Pool(Setup(make_subject, _EXPLAINING_SECONDS), workers, adapter.preload) as pool:
        for n, result in zip(jobs, pool.judge([*jobs.values()]), strict=True):
            finding, symptom, _ = groups[n]
            for again in result.findings:
                if again.cause == symptom:
                    done[n] = done[n]._replace(
                        finding=retitled(again, finding.cause, finding.cells)
                    )
    return done


def _with_heading(finding: Finding, arrays: Arrays) -> Finding:
    heading = f"{arrays.title}: {finding.cause}"
    return replace(finding, script=finding.script and with_heading(finding.script, heading))
