"""Judge cells in the calling process, where a kernel's output is live and a debugger works."""

import time
from bdb import BdbQuit
from collections.abc import Callable, Sequence
from math import inf

from tensorproof.conformance.matrix.blame import Blame
from tensorproof.conformance.matrix.diagnosis import DiagnosingSubject
from tensorproof.conformance.matrix.findings import Sighting
from tensorproof.conformance.matrix.jobs import judge_job
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import Job
from tensorproof.conformance.workers.pool import OnResult
from tensorproof.kernels.errors import MissingKernelError
from tensorproof.text import printable


class InProcess:
    """Stands in for a Pool. Nothing here survives a crash, or ends a hang."""

    def __init__(self, device: str, debugs: Callable[[Sighting], bool]) -> None:
        """`debugs` says whether to enter pdb for a fault, which is done once for each cause."""
        self._subject = DiagnosingSubject(device, on_fault=self._on_fault)
        self._debugs = debugs
        self._debugged: set[str] = set()
        self.ending: str | None = None
        """Why no more cells will run."""

    def judge(
        self,
        jobs: Sequence[Job],
        on_result: OnResult = None,
        deadline: float = inf,
        has_had_enough: Callable[[], bool] = bool,
    ) -> list[CellResult]:
        results = [CellResult(job.cell, "not-run") for job in jobs]
        for number, job in enumerate(jobs):
            if self.ending or time.monotonic() >= deadline or has_had_enough():
                break
            try:
                results[number], is_last, _ = judge_job(job, self._subject)
            except BdbQuit:
                self.ending = "the debugger was quit"
                break
            if is_last:
                self.ending = "the device was lost"
            if on_result is not None:
                on_result(results[number])
        return results

    def _on_fault(self, sighting: Sighting, found: Blame) -> None:
        if isinstance(found.error, BdbQuit):
            raise BdbQuit
        if sighting.cause in self._debugged or not self._debugs(sighting):
            return
        from tensorproof.conformance.workers.debugger import post_mortem, step_into

        self._debugged.add(sighting.cause)
        heading = f"\n{sighting.example.case}: {sighting.op} {sighting.symptom}"
        if found.error is not None and not isinstance(found.error, MissingKernelError):
            print(printable(heading))
            post_mortem(found.error)
        elif found.replay is not None:
            print(printable(f"{heading}\n{sighting.reason}\nIts kernel now runs again."))
            step_into(found.replay)
