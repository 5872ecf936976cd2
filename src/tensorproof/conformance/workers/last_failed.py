"""The record of the cells that failed when they last ran, for each device and working folder."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from tensorproof.conformance.contracts.common.cases import CHECKS
from tensorproof.conformance.matrix import fuzzing
from tensorproof.conformance.matrix.catalog import outcome_of
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import DEEP_CHECKS, Job, select
from tensorproof.files import cache_root, replacing


def failed_jobs(
    device: str,
    ops: Sequence[str],
    dtypes: Sequence[str],
    checks: Sequence[str],
    ids: Sequence[str],
) -> list[Job]:
    """The recorded failures that match the filters, those of deep runs too."""
    if not (names := set(_read(device))):
        return []
    try:
        chosen = select(ops, dtypes, checks or CHECKS, ids, () if checks else DEEP_CHECKS)
    except ValueError:  # Only a deep check fits these filters.
        return []
    jobs = (_fuzzed(job, names) if job.is_open_ended else job for job in chosen)
    return [
        job
        for job in jobs
        if (job.only if job.cell.check == fuzzing.CHECK else job.cell.id in names)
    ]


def _fuzzed(job: Job, names: Iterable[str]) -> Job:
    cases = []
    for name in sorted(name for name in names if name.startswith(f"{job.cell.id}/")):
        with suppress(ValueError):  # It is from a version with another fuzzer.
            cases.append(fuzzing.case_named(job.cell, name.rpartition("/")[2]).name)
    return Job(job.cell, tuple(cases))


def record_failures(device: str, jobs: Iterable[Job], results: Iterable[CellResult]) -> None:
    """A cell leaves the record once all of it has passed. An OSError leaves it as it was."""
    before = _read(device)
    names = dict.fromkeys(before)
    asked = {job.cell: job for job in jobs}
    for result in results:
        cell, job = result.cell, asked[result.cell]
        if result.status == "not-run":
            continue
        has_failed = result.status != "pass" and not result.waived
        if cell.check == fuzzing.CHECK:  # It has no fixed cases, so the one that failed is kept.
            for name in job.only:
                names.pop(f"{cell.id}/{name}", None)
            if has_failed:
                names[result.failures[0].case] = None
        elif has_failed:
            names[cell.id] = None
        elif cell.id in names and outcome_of(result, job).is_whole:
            del names[cell.id]
    if [*names] != before:
        _write(device, [*names])


def _path(device: str) -> Path:
    key = hashlib.sha256(os.fsencode(f"{os.getcwd()}\0{device}")).hexdigest()[:32]
    return cache_root() / "last-failed" / f"{key}.json"


def _read(device: str) -> list[str]:
    """A record that is absent or damaged reads as empty, and then everything runs."""
    try:
        names = json.loads(_path(device).read_bytes())["failed"]
        return [name for name in names if isinstance(name, str)]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _write(device: str, names: Sequence[str]) -> None:
    path = _path(device)
    if not names:
        return path.unlink(missing_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(json.dumps({"folder": os.getcwd(), "device": device, "failed": names}))
