"""Causes and scripts for cases that end the process, which cannot speak for themselves."""

import re
import signal
import subprocess
import sys
import time
from dataclasses import replace

from tensorproof.conformance.audit.adapter import Adapter
from tensorproof.conformance.audit.script import script
from tensorproof.conformance.audit.shrink import is_valid, shrink
from tensorproof.conformance.contracts.common.cases import Arguments, Case, Cell
from tensorproof.conformance.matrix import describe
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.matrix.results import Failure, Finding

_SIGNAL = re.compile(r"died of signal (\d+)")
_SCRIPT_SECONDS = 20.0
# A crash is the point here, and a core file for each attempt would fill the disk.
_RUN_STDIN = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
exec(sys.stdin.read())
"""


def crash_finding(cell: Cell, case: Case | None, failure: Failure) -> Finding:
    """Crashes share a cause if they end the same way in one op, on the same kind of input."""
    if number := _signal_in(failure):
        # Which of the two a stray address raises depends on the address alone.
        stray = number in (signal.SIGSEGV, signal.SIGBUS)
        end = f"ends the process with {'a memory fault' if stray else signal.Signals(number).name}"
    else:
        end = next((words for part, words in _ENDS.items() if part in failure.reason), "exits")
    refusal = case.refusal if case else None
    if refusal and refusal.error is IndexError and "unusable" not in failure.reason:
        # A stray write may end in a fault, an abort or a deadlock, as the heap happens to lie.
        end = "ends the process"
    occasion = _OCCASIONS[refusal.error] if refusal else ""
    title = f"{cell.op} {end}{occasion}"
    reason = f"{failure.reason[0].upper()}{failure.reason[1:]}. No exception can be caught."
    if "unusable" in failure.reason:
        reason = "Every later call on the device fails, until the process is started again."
    return Finding("crash", title, reason, replace(failure, cause=title))


_ENDS = {"it hung": "hangs", "unusable": "leaves the device unusable"}
_OCCASIONS: dict[type[Exception], str] = {
    IndexError: " on an index out of range",
    ValueError: " on a bad shape or axis",
    TypeError: " on a bad dtype",
}


def with_script(
    finding: Finding, trial: Trial, adapter: Adapter, device: str, heading: str, deadline: float
) -> Finding:
    """Until `deadline`, smaller scripts are run to see whether they die of the same signal."""
    op, number = trial.cell.op, _signal_in(finding.example)

    def source(arguments: Arguments) -> str | None:
        return script(adapter, device, op, arguments, heading, "print(repr(result))")

    def still_dies(arguments: Arguments) -> bool:
        if time.monotonic() > deadline or not is_valid(op, arguments):
            return False
        command = [sys.executable, "-P", "-c", _RUN_STDIN]
        try:
            finished = subprocess.run(
                command,
                input=source(arguments) or "",
                text=True,
                capture_output=True,
                timeout=_SCRIPT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return False
        return -finished.returncode == number

    # A bad index must stay as far from the array as it is, and such cases are small already.
    shrinks = number and not trial.case.refusal
    arguments = shrink(trial.arguments, still_dies) if shrinks else trial.arguments
    example = replace(finding.example, inputs=describe.inputs(arguments))
    return replace(finding, example=example, script=source(arguments))


def _signal_in(failure: Failure) -> int | None:
    match = _SIGNAL.search(failure.reason)
    return int(match[1]) if match else None
