"""Another library as a subject of the matrix."""

import os
import sys
import warnings
from dataclasses import replace
from functools import lru_cache
from math import inf
from types import CodeType
from typing import Any

from tensorproof.conformance.audit.adapter import Adapter, Call, UnspelledError
from tensorproof.conformance.audit.classify import Diagnosis, diagnose
from tensorproof.conformance.audit.libraries import ADAPTERS
from tensorproof.conformance.audit.script import ending, script
from tensorproof.conformance.audit.shrink import is_valid, shrink
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Arguments, Cell
from tensorproof.conformance.contracts.common.dtypes import Shape
from tensorproof.conformance.contracts.common.layouts import Operand
from tensorproof.conformance.matrix.arrays import ArraysSubject
from tensorproof.conformance.matrix.judge import Trial, Verdict
from tensorproof.conformance.matrix.results import Finding

# A smaller example must still miss its bound by this much, or by half of what the first did.
_PLAIN_MISS = 100.0
# A smaller input is an edge case, whose own faults would be blamed on the cell that asked.
_ORDINARY_SIZE = 16
# Such a case is tiny, and a write into the allocator's own memory often leaves it deadlocked.
_STRAY_WRITE_SECONDS = 5.0
_STDERR = 2


class LibrarySubject(ArraysSubject):
    """Runs the adapter's spelling of each op, and gives every failure a cause."""

    def __init__(self, library: str, device: str | None = None) -> None:
        self.adapter = ADAPTERS[library]
        super().__init__(self.adapter.arrays(device))
        self._names: dict[str, object] = {}
        exec("\n".join(self.adapter.imports.values()), self._names)
        exec(self.adapter.choose_device(self.arrays.device), self._names)
        self._is_tainted = False
        self._unserved = lru_cache(maxsize=1)(self._refusal_of_good_input)

    def call(self, op: str, arguments: Arguments) -> object:
        source, names = self._spell(op, arguments)
        with warnings.catch_warnings(action="ignore"):
            exec(_compiled(source), self._names, names)
        return names["result"]

    def kernel(self, op: str, arguments: Arguments) -> str:
        return "; ".join(self._spell(op, arguments).source.replace("result = ", "").splitlines())

    def classify(self, trial: Trial, verdict: Verdict) -> Verdict:
        """`interpret`, without running anything more."""
        return _restated(trial, verdict, diagnose(self.adapter, trial, verdict))

    def most_seconds(self, case_id: str) -> float:
        op, *rest = case_id.split("/")
        may_stray = op in self.adapter.unchecked_writes and "errors" in rest
        return _STRAY_WRITE_SECONDS if may_stray else inf

    def is_tainted(self) -> bool:
        return self._is_tainted

    def interpret(self, trial: Trial, verdict: Verdict) -> Verdict:
        self._is_tainted |= _wrote_out_of_range(self.adapter, trial, verdict)
        # To refuse bad input is no merit in a library that refuses the cell's good input too.
        refused = trial.case.refusal and verdict.error and not self.is_lost()
        return (refused and self._unserved(trial.cell)) or self.classify(trial, verdict)

    def _spell(self, op: str, arguments: Arguments) -> Call[object]:
        return self.adapter.spell(op, arguments, self.arrays.array_type, _dtype_and_shape)

    def _refusal_of_good_input(self, cell: Cell) -> Verdict | None:
        trial = _ordinary_trial(cell._replace(check="values"))
        if trial is None:
            return None
        restated = self.classify(trial, trial.observe(self))
        is_refused = restated.status == "missing" or cell.op not in self.adapter.calls
        return restated if is_refused else None


class ExplainingSubject(LibrarySubject):
    """Also shrinks each failure while its cause stays the same, and writes it as a script."""

    def interpret(self, trial: Trial, verdict: Verdict) -> Verdict:
        first = diagnose(self.adapter, trial, verdict)
        if first is None or isinstance(verdict.error, UnspelledError):
            return _restated(trial, verdict, first)
        op, diagnosis, least_miss = trial.cell.op, first, min(_miss(first) / 2, _PLAIN_MISS)

        def still_fails(arguments: Arguments) -> bool:
            nonlocal trial, verdict, diagnosis
            if not is_valid(op, arguments):
                return False
            smaller = Trial(trial.cell, trial.case, arguments)
            seen = smaller.observe(self)
            found = diagnose(self.adapter, smaller, seen)
            if found is None or found.cause.title != first.cause.title or _miss(found) < least_miss:
                return False
            trial, verdict, diagnosis = smaller, seen, found
            return True

        if trial.case.refusal is None:
            shrink(trial.arguments, still_fails)
        restated = _restated(trial, verdict, diagnosis)
        assert restated.finding is not None
        heading, device = f"{self.arrays.title}: {first.cause.title}", self.arrays.device
        text = script(self.adapter, device, op, trial.arguments, heading, ending(diagnosis))
        return restated._replace(finding=replace(restated.finding, script=text))


def _ordinary_trial(cell: Cell) -> Trial | None:
    """The first that is large enough, or the last where all are small, as a key is."""
    trial = None
    for case in CONTRACTS[cell.op].cases(cell):
        trial = Trial(cell, case)
        if trial.size >= _ORDINARY_SIZE or not trial.arguments.find(Operand):
            break
    return trial


def _wrote_out_of_range(adapter: Adapter, trial: Trial, verdict: Verdict) -> bool:
    refusal, is_accepted = trial.case.refusal, verdict.error is None
    is_bad_place = refusal is not None and refusal.error is not TypeError
    return is_bad_place and is_accepted and trial.cell.op in adapter.unchecked_writes


def in_a_worker(kind: type[LibrarySubject], library: str, device: str) -> LibrarySubject:
    """A crashing library's last words would fill the terminal. Python's own errors still show."""
    sys.stderr = open(os.dup(_STDERR), "w", buffering=1)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR)
    return kind(library, device)


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<call>", "exec")


def _dtype_and_shape(tensor: Any) -> tuple[str, Shape]:
    return str(tensor.dtype).rpartition(".")[2], tuple(tensor.shape)


def _miss(diagnosis: Diagnosis) -> float:
    return inf if diagnosis.measure is None else float(diagnosis.measure.ratio.max())


def _restated(trial: Trial, verdict: Verdict, diagnosis: Diagnosis | None) -> Verdict:
    if (failure := verdict.failure) is None:
        return verdict
    if diagnosis is None:
        return Verdict("pass", 0.0)
    cause, evidence, measure = diagnosis
    if evidence is not None and measure is not None and evidence.has_shape:
        failure = trial.worst_element(evidence.number, evidence.output, measure)
    failure = replace(failure, cause=cause.title)
    # Only a wrong number has an error to measure, and no other cause may hide the cell's worst.
    ratio = _miss(diagnosis) if cause.status == "wrong" else 0.0
    return Verdict(cause.status, ratio, failure, finding=Finding(*cause, failure))
