"""One of our devices as a subject that gives each failure its traceback and its causes."""

import os
import re
import sys
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace

from tensorproof.conformance.contracts.common.dtypes import ALL
from tensorproof.conformance.matrix import tracebacks
from tensorproof.conformance.matrix.blame import ROUND_TRIP, Blame, blame
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.findings import Sighting
from tensorproof.conformance.matrix.judge import UNREPEATABLE, Interpreter, Trial, Verdict
from tensorproof.conformance.matrix.results import Failure
from tensorproof.kernels.errors import MissingKernelError

# By the start of a failure's reason, whether it is about a case or about one call inside it.
_SYMPTOMS = {
    ("the dtype or shape", "it gave"): "gives the wrong dtype or shape",
    ("it changed its",): "changes its input",
    ("it accepted bad input", "it raised no"): "accepts bad input",
    ("its result cannot be read",): "returns what to_numpy cannot read",
    ("the result is not dense",): "gives a result that is not dense",
    (UNREPEATABLE,): "gives other bits on a second run",
    (ROUND_TRIP,): "changes the array",
}
_DTYPES = "|".join((*ALL, "Half", "Float", "Double", "Byte", "Char", "Short", "Int", "Long"))
# What differs between two messages of one fault: shapes, numbers and dtypes, PyTorch's names too.
_PARTICULARS = re.compile(
    rf"[(\[][-\d, ]*[)\]]|\b({_DTYPES})\b|0x[0-9a-f]+|-?\d+(\.\d*)?(e[-+]\d+)?", re.IGNORECASE
)
# `diff` matches causes by their titles, so one must read the same in every run.
_ADDRESS = re.compile(r" at 0x[0-9a-f]*", re.IGNORECASE)
_LONGEST_MESSAGE = 100


class DiagnosingSubject(DeviceSubject, Interpreter):
    """A failed case runs again, to find the kernels at fault. A passing one costs nothing more."""

    def __init__(
        self,
        device: str,
        threads: int | None = None,
        *,
        is_quiet: bool = False,
        on_fault: Callable[[Sighting, Blame], None] | None = None,
    ) -> None:
        """`is_quiet` drops what those further runs print, which would hide a debugger too."""
        super().__init__(device, threads)
        self._is_quiet, self._on_fault = is_quiet, on_fault
        self.before_rerun: Callable[[], object] = bool

    def interpret(self, trial: Trial, verdict: Verdict) -> Verdict:
        # A lost device would fail whichever op came first, and a debugger's user has had enough.
        if verdict.failure is None or isinstance(verdict.error, BdbQuit) or self.is_lost():
            return self.classify(trial, verdict)
        with _undisturbed(self._is_quiet):
            blames = blame(trial, self, verdict, self.before_rerun)
        return self._restated(trial, verdict, blames)

    def classify(self, trial: Trial, verdict: Verdict) -> Verdict:
        """The case's own op takes the blame, where it cannot be run again."""
        if verdict.failure is None:
            return verdict
        own = Blame(trial.cell.op, verdict.status, verdict.failure, verdict.error)
        return self._restated(trial, verdict, [own])

    def _restated(self, trial: Trial, verdict: Verdict, blames: list[Blame]) -> Verdict:
        assert verdict.failure is not None
        failure = _with_traceback(verdict.failure, verdict.error)
        sightings = []
        for found in blames:
            found = found._replace(error=found.error and tracebacks.as_raised(found.error))
            cause, symptom = self._cause(found)
            # A case of the op itself shows its layouts and its own bound, which a call does not.
            is_plain = found.op == trial.cell.op and not trial.varied and len(blames) == 1
            if is_plain and symptom == _symptom(failure, verdict.error):
                example = replace(failure, error_ratio=verdict.error_ratio)
            else:
                example = _with_traceback(found.failure, found.error)
            example = replace(example, cause=cause, status=found.status)
            sightings.append(
                Sighting(found.status, cause, example.reason, example, op=found.op, symptom=symptom)
            )
            if self._on_fault is not None:
                self._on_fault(sightings[-1], found)
        first, *others = sightings
        failure = replace(failure, cause=first.cause)
        return verdict._replace(failure=failure, finding=first, more_findings=others)

    def _cause(self, found: Blame) -> tuple[str, str]:
        """What the sightings of one fault share, and its symptom. Ops may share a faulty line."""
        symptom, error = _symptom(found.failure, found.error), found.error
        if error is None or isinstance(error, MissingKernelError):
            return f"{found.op} {symptom}", symptom
        place = tracebacks.origin(error, type(self._backend).__module__) or found.op
        gist = _PARTICULARS.sub("_", str(error).strip().partition("\n")[0])[:_LONGEST_MESSAGE]
        return f"{place} {type(error).__name__}: {gist}", symptom


def _symptom(failure: Failure, error: Exception | None) -> str:
    if isinstance(error, MissingKernelError):
        return "has no kernel"
    if error is not None:
        message = _ADDRESS.sub("", str(error).strip().partition("\n")[0])
        message = message[:_LONGEST_MESSAGE] + "..." * (len(message) > _LONGEST_MESSAGE)
        return f"raises {type(error).__name__}: {message}".removesuffix(": ")
    fitting = (words for starts, words in _SYMPTOMS.items() if failure.reason.startswith(starts))
    return next(fitting, "gives wrong values")


def _with_traceback(failure: Failure, error: Exception | None) -> Failure:
    if error is None or isinstance(error, MissingKernelError):
        return failure
    return replace(failure, traceback=tracebacks.of_error(tracebacks.as_raised(error)))


@contextmanager
def _undisturbed(is_quiet: bool) -> Iterator[None]:
    """Inside, `breakpoint()` does nothing, since the case has stopped there already."""
    with ExitStack() as stack:
        if is_quiet:
            nowhere = stack.enter_context(open(os.devnull, "w", errors="replace"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
            for descriptor in (1, 2):
                stack.callback(os.close, saved := os.dup(descriptor))
                stack.callback(os.dup2, saved, descriptor)
                os.dup2(nowhere.fileno(), descriptor)
        else:
            stack.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
            sys.breakpointhook = lambda *arguments, **options: None
        yield
