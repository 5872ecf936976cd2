"""Running the worker, so that a crash or a hang is a result. It needs no torch."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tensorproof.conformance.verification.command import reports, worker
from tensorproof.conformance.verification.command.request import BadRequest, Request
from tensorproof.conformance.verification.command.sessions import kill_session
from tensorproof.conformance.verification.command.stage import STARTING, Stage
from tensorproof.conformance.verification.verify.waiving import settle
from tensorproof.conformance.workers import forkserver

# However short the kernel's timeout, a step that is not its own may take this long.
LEAST_OTHER_SECONDS = 120.0
_POLL_SECONDS, _GRACE_SECONDS = 0.05, 1.0
_CHUNK_BYTES, _MOST_TRACE_BYTES = 1 << 16, 1 << 14
OnStage = Callable[[Stage, int], None]


def supervise(
    request: Request, on_stage: OnStage, on_output: Callable[[str], None]
) -> dict[str, Any]:
    """`on_stage` also gets the number of cases judged, and `on_output` what the files print."""
    started, asked = time.monotonic(), request
    waived: list[dict[str, Any]] = []
    warnings: list[str] = []
    while True:
        run = _Run(asked, on_stage, on_output)
        report = run.to_its_end()
        is_batch = (run.stage.case, run.stage.whose) == ("batch", "kernel")
        if run.event and is_batch and "batch" not in asked.skip:
            # Nobody promised that it takes a smaller batch, so the other cases decide.
            warnings.append(f"on a smaller batch than the example's, it {run.event}")
            left_out = "batch"
        elif case := reports.fatal_but_waived(report, asked):
            waived.append(case)
            left_out = case["name"]
        else:
            break
        asked = replace(asked, skip=[*asked.skip, left_out])
    report["cases"] += waived
    report["warnings"] += warnings
    settle(report, request.options().waivers)
    report["seconds"] = round(time.monotonic() - started, 3)
    return reports.finished(report, request)


class _Lines:
    """The reading end of a pipe."""

    def __init__(self, descriptor: int, longest: int = sys.maxsize) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor, self.rest, self._longest = descriptor, b"", longest

    def read(self) -> list[bytes]:
        """Those that have come, without waiting."""
        with suppress(BlockingIOError):
            self.rest += os.read(self.descriptor, _CHUNK_BYTES)
        *lines, self.rest = self.rest.split(b"\n")
        if len(self.rest) > self._longest:
            lines, self.rest = [*lines, self.rest], b""
        return lines

    def drain(self) -> Iterator[bytes]:
        for _ in range(16):  # A pipe holds no more, and what has left the session may write on.
            yield from self.read()


class _Run:
    def __init__(
        self, request: Request, on_stage: OnStage, on_output: Callable[[str], None]
    ) -> None:
        self._request, self._on_stage, self._on_output = request, on_stage, on_output
        self.stage, self._since = STARTING, time.monotonic()
        # How the worker ended, if that was before its time.
        self.event: str | None = None
        self._report, self._is_done = reports.blank(request), False

    def to_its_end(self) -> dict[str, Any]:
        self._on_stage(self.stage, 0)
        with ExitStack() as stack:
            trace = stack.enter_context(tempfile.TemporaryFile())
            channel, output, lifeline = pipes = [os.pipe() for _ in range(3)]
            for descriptor in (end for pipe in pipes for end in pipe):
                stack.callback(os.close, descriptor)
            passed = (channel[1], trace.fileno(), lifeline[0])
            self._messages, self._output = _Lines(channel[0]), _Lines(output[0], _CHUNK_BYTES)
            process = subprocess.Popen(
                forkserver.command(worker.__name__, asdict(self._request), *passed),
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output[1],
                stderr=output[1],
                pass_fds=passed,
                start_new_session=True,  # Ctrl-C then reaches only the command.
            )
            try:
                check = self._follow(process, trace.fileno())
            finally:
                _end(process)
                self._show([*self._output.drain(), *filter(None, [self._output.rest])])
            if check is None:
                return self._report
            stack_text = os.pread(trace.fileno(), _MOST_TRACE_BYTES, 0).decode(errors="replace")
        event, shown = str(self.event), _tidy(stack_text, self.stage)
        return reports.ended(self._report, self.stage, check, event, shown)

    def _follow(self, process: subprocess.Popen[bytes], trace: int) -> str | None:
        """ "crash" or "hang", or None once the report is whole."""
        descriptors = [self._messages.descriptor, self._output.descriptor]
        while not self._is_done:
            select.select(descriptors, [], [], _POLL_SECONDS)
            status = process.poll()
            self._show(self._output.read())
            for line in self._messages.read() if status is None else self._messages.drain():
                self._take(json.loads(line))
            if self._is_done:
                break
            if status is not None:
                self.event = _ending(status)
                return "crash"
            limit = self._request.timeout
            if self.stage.whose != "kernel":
                limit = max(limit, LEAST_OTHER_SECONDS)
            if time.monotonic() - self._since > limit:
                self.event = f"does not return within {limit:g} s (see --timeout)"
                _ask_for_stack(process, trace)
                return "hang"
        return None

    def _take(self, message: dict[str, Any]) -> None:
        if "usage" in message:
            raise BadRequest(message["usage"])
        if "stage" in message:
            self.stage, self._since = Stage(*message["stage"]), time.monotonic()
            self._on_stage(self.stage, len(self._report["cases"]))
        else:
            self._is_done = "result" in message
            self._report = message["result" if self._is_done else "report"]

    def _show(self, lines: list[bytes]) -> None:
        if lines:
            texts = (line.removesuffix(b"\r").decode(errors="backslashreplace") for line in lines)
            self._on_output("\n".join(texts))


def _ending(status: int) -> str:
    if status >= 0:
        return f"ends the process with status {status}"
    names = {int(each): each.name for each in signal.Signals}
    name = names.get(-status, f"signal {-status}")
    meaning = "as when memory runs out" if name == "SIGKILL" else signal.strsignal(-status)
    return f"crashes with {name} ({meaning})"


def _ask_for_stack(process: subprocess.Popen[bytes], trace: int) -> None:
    process.send_signal(worker.SHOW_STACK)
    size, deadline = 0, time.monotonic() + 5 * _GRACE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(2 * _POLL_SECONDS)
        size, before = os.fstat(trace).st_size, size
        if size and size == before:
            return


def _end(process: subprocess.Popen[bytes]) -> None:
    """It may first unwind, since a killed build of torch's leaves a lock that hangs the next."""
    try:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        kill_session(process.pid)
        process.wait()


def _tidy(trace: str, stage: Stage) -> str:
    """faulthandler's text, without the list of extensions and, for the kernel, our own frames."""
    ours = (f'  File "{Path(__file__).parents[1]}', '  File "<string>"')
    dropped = ("Extension modules:", *(ours if stage.whose == "kernel" else ()))
    return "\n".join(line for line in trace.splitlines() if not line.startswith(dropped)).strip()
