"""The process that judges cells, so that a crash costs one cell and not the run."""

import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from tensorproof.conformance.contracts.common.cases import Case
from tensorproof.conformance.matrix import huge
from tensorproof.conformance.matrix.judge import judge_cases
from tensorproof.conformance.matrix.results import CellResult, Failure
from tensorproof.conformance.matrix.selection import Job, cases_of
from tensorproof.conformance.matrix.subject import Subject

MARKER_BYTES = 2048


class Setup(NamedTuple):
    """The parent's first message. The worker answers None, or the text of what went wrong."""

    make_subject: Callable[[], Subject]
    case_seconds: float
    memory: int | None = None
    """Past this many bytes an allocation fails, where the system would kill some process."""


class Answer(NamedTuple):
    result: CellResult
    is_last: bool
    """The device is lost or the process is tainted, so the worker ends."""
    rest: tuple[str, ...] = ()
    """The cell's cases that are left for the next worker."""


def main(channel_fd: int, marker_fd: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # A crash is a finding here, and a core file for each would fill the disk.
    _limit(resource.RLIMIT_CORE, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    try:
        _serve(Connection(channel_fd), marker_fd)
    except (EOFError, ConnectionError):
        return


def _limit(kind: int, amount: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(
        kind, (amount if hard == resource.RLIM_INFINITY else min(amount, hard), hard)
    )


def _exit_with_parent() -> NoReturn:
    """Only the parent holds our standard input, so that ends when it does, however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _serve(channel: Connection, marker_fd: int) -> None:
    try:
        setup: Setup = channel.recv()
        subject = setup.make_subject()
        if setup.memory is not None:
            _limit(resource.RLIMIT_DATA, setup.memory)
    except Exception as error:
        channel.send("".join(traceback.format_exception_only(error)).strip())
        return
    channel.send(None)

    def announce(case_id: str) -> None:
        os.pwrite(marker_fd, case_id.encode().ljust(MARKER_BYTES), 0)
        # The signal's default action ends the process even if a kernel holds the interpreter lock.
        signal.setitimer(signal.ITIMER_REAL, min(setup.case_seconds, subject.most_seconds(case_id)))

    while True:
        for job in channel.recv():
            answer = _judge(job, subject, announce)
            channel.send(answer)
            if answer.is_last:
                return
            signal.setitimer(signal.ITIMER_REAL, 0)


def _judge(job: Job, subject: Subject, announce: Callable[[str], None]) -> Answer:
    fatal: list[str] = []
    cases = iter(cases_of(job))

    def while_the_process_is_sound() -> Iterator[Case]:
        for case in cases:
            yield case
            if subject.is_lost():
                fatal.append(case.id(job.cell))
            if fatal or subject.is_tainted():
                return

    if job.cell.check in huge.CHECKS:
        result = huge.judge(job.cell, while_the_process_is_sound(), subject, announce)
    else:
        (result,) = judge_cases(job.cell, while_the_process_is_sound(), [subject], announce)
    if fatal:
        return Answer(_lost(result, fatal[0]), is_last=True)
    return Answer(result, subject.is_tainted(), tuple(case.name for case in cases))


def _lost(result: CellResult, case_id: str) -> CellResult:
    """The cell as a crash, with the failure that cost the device first."""
    reason = "it left the device unusable"
    seen = next((failure for failure in result.failures if failure.case == case_id), None)
    fatal = replace(seen, reason=f"{reason}: {seen.reason}") if seen else Failure(case_id, reason)
    failures = [
        replace(fatal, status="crash"),
        *(failure for failure in result.failures if failure is not seen),
    ]
    count = max(result.failed_cases, len(failures))
    return replace(
        result, status="crash", failed_cases=count, worst_case=case_id, failures=failures
    )
