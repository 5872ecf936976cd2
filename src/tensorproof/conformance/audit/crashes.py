"""Causes and scripts for cases that end the process, which cannot speak for themselves."""

import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorproof.conformance.audit.adapter import Adapter
from tensorproof.conformance.audit.edits import is_valid
from tensorproof.conformance.audit.script import script, spelled
from tensorproof.conformance.audit.shrink import Budget, shrink
from tensorproof.conformance.audit.titles import ONLY_COMPILED, title
from tensorproof.conformance.audit.triggers import trigger_of
from tensorproof.conformance.contracts.common.cases import Arguments, Case, Cell
from tensorproof.conformance.matrix import describe
from tensorproof.conformance.matrix.findings import ending, signal_in
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.matrix.results import Failure, Finding

_SCRIPT_SECONDS = 60.0
_SECONDS_TO_SHRINK = 3.0
# A crash is the point here, and a core file for each attempt would fill the disk.
_RUN_STDIN = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
exec(sys.stdin.read(), {"__name__": "__main__"})
"""


def crash_finding(cell: Cell, case: Case | None, failure: Failure) -> Finding:
    """Crashes share a cause if they end the same way in one op, on the same kind of input."""
    end = ending(failure)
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


_OCCASIONS: dict[type[Exception], str] = {
    IndexError: " on an index out of range",
    ValueError: " on a bad shape or axis",
    TypeError: " on a bad dtype",
}


def with_script(
    finding: Finding, cells: Sequence[Cell], trial: Trial, adapter: Adapter, device: str
) -> Finding:
    """Other scripts are run for a while, to find what the crash needs and a smaller one."""
    number, deadline = signal_in(finding.example), time.monotonic() + _SECONDS_TO_SHRINK

    def source(arguments: Arguments, spelling: Adapter = adapter) -> str | None:
        other = Trial(trial.cell, trial.case, arguments)
        return script(spelling, device, other, "print(repr(result))")

    def ends_with(status: int, arguments: Arguments) -> bool:
        return is_valid(trial.cell.op, arguments) and _exit_status(source(arguments)) == status

    arguments, cause = trial.arguments, finding.cause
    # A bad index must stay as far from the array as it is, and such cases are small already.
    if number and not trial.case.refusal:
        arguments = shrink(
            arguments,
            lambda smaller, _: time.monotonic() < deadline and ends_with(-number, smaller),
            Budget(),
            drops=not trial.case.held,
        )
        # Only a script that dies on its own can show what cures it.
        if arguments is not trial.arguments or ends_with(-number, arguments):
            names = [*spelled(adapter, trial).tensors]
            trigger = trigger_of(trial.cell, trial.arguments, names, {}, partial(ends_with, 0))
            cause = title(cause, cells, [trigger])
    if adapter.compiler and _exit_status(source(arguments, adapter.compiler.eager)) in (0, 1):
        cause += ONLY_COMPILED
    example = replace(finding.example, inputs=describe.inputs(arguments), cause=cause)
    return replace(finding, cause=cause, example=example, script=source(arguments))


def _exit_status(source: str | None) -> int | None:
    if source is None:
        return None
    try:
        return subprocess.run(
            [sys.executable, "-P", "-c", _RUN_STDIN],
            input=source,
            text=True,
            capture_output=True,
            timeout=_SCRIPT_SECONDS,
        ).returncode
    except subprocess.TimeoutExpired:
        return None
