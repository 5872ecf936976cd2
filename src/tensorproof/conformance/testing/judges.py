"""Judging one cell after another on a device, for as long as a session of pytest lasts."""

from bdb import BdbQuit
from collections.abc import Sequence
from functools import partial

import pytest

from tensorproof.conformance.matrix.blame import Blame
from tensorproof.conformance.matrix.diagnosis import DiagnosingSubject
from tensorproof.conformance.matrix.jobs import judge_job
from tensorproof.conformance.matrix.judge import Trial, Verdict
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import Job
from tensorproof.conformance.matrix.waivers import Waiver
from tensorproof.conformance.testing.loaders import Place, once_registered
from tensorproof.conformance.workers.pool import CASE_SECONDS, Pool
from tensorproof.conformance.workers.runner import device_target
from tensorproof.conformance.workers.worker import Setup
from tensorproof.kernels.devices import registered_loader, resolve_device
from tensorproof.kernels.errors import DeviceError


class _Debuggable(DiagnosingSubject):
    def interpret(self, trial: Trial, verdict: Verdict) -> Verdict:
        """To quit the debugger at a kernel's breakpoint is no failure of that kernel."""
        if isinstance(verdict.error, BdbQuit | pytest.exit.Exception):
            raise verdict.error
        return super().interpret(trial, verdict)


class DeviceJudge:
    """Raises DeviceError if the device cannot work."""

    def __init__(self, device: str, in_process: bool) -> None:
        self.device = resolve_device(device)
        family = self.device.partition(":")[0]
        loader = registered_loader(family)
        portable = Place.of(loader) if callable(loader) else loader
        is_here = in_process or (loader is not None and portable is None)
        target = device_target(self.device, is_here)
        if target.prepare is not None:
            target.prepare()
        make = target.make_subject
        if portable is not None:
            make = partial(once_registered, family, portable, make)
        self._pool = Pool(Setup(make, CASE_SECONDS, is_back_end=True), 1)
        self._subject = self._new_subject() if is_here else None
        self._why_unusable: str | None = None
        self.faults: list[Blame] = []
        """Those of the last cell, if it ran in this process."""

    def _new_subject(self) -> DiagnosingSubject:
        return _Debuggable(self.device, on_fault=lambda _, found: self.faults.append(found))

    def judge(self, job: Job, waivers: Sequence[Waiver]) -> CellResult:
        if self._why_unusable is not None:
            raise DeviceError(self._why_unusable)
        self.faults = []
        if self._subject is not None:
            result, is_lost, _ = judge_job(job, self._subject)
            if is_lost:
                self._why_unusable = f"{job.cell.id} left {self.device} unusable in this process"
            return result
        self._pool.waivers = waivers
        try:
            return self._pool.judge([job])[0]
        except BaseException as error:
            # After a timeout of pytest's, this cell's answer would be taken for the next one's.
            self._pool.close()
            if isinstance(error, DeviceError):
                self._why_unusable = str(error)
            raise

    def close(self) -> None:
        self._pool.close()
