"""Another library as a subject of the matrix."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf
from types import CodeType
from typing import Any

import numpy as np

from tensorproof.conformance.audit.adapter import Adapter, Call, UnspelledError
from tensorproof.conformance.audit.classify import Diagnosis, diagnose
from tensorproof.conformance.audit.edits import is_smooth, is_valid
from tensorproof.conformance.audit.findings import Sighting
from tensorproof.conformance.audit.libraries import adapter_of
from tensorproof.conformance.audit.script import ending, script, spelled
from tensorproof.conformance.audit.shrink import Budget, shrink
from tensorproof.conformance.audit.symptoms import (
    LAST_BITS,
    SIXTEEN_BIT_STEPS,
    coarse_total,
    gradient_stall,
    stall,
)
from tensorproof.conformance.audit.titles import ONLY_COMPILED
from tensorproof.conformance.audit.triggers import Trigger, trigger_of
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Arguments, Case, Cell
from tensorproof.conformance.contracts.common.dtypes import Array, comparable
from tensorproof.conformance.contracts.common.layouts import Operand
from tensorproof.conformance.matrix.arrays import ArraysSubject
from tensorproof.conformance.matrix.judge import Trial, Verdict, worst_position
from tensorproof.lazy import cached_property

# A smaller example must still miss its bound by this much, or by half of what the first did.
_PLAIN_MISS = 100.0
# A smaller input is an edge case, whose own faults would be blamed on the cell that asked.
_ORDINARY_SIZE = 16
# Such a case is tiny, and a write into the allocator's own memory often leaves it deadlocked.
_STRAY_WRITE_SECONDS = 5.0
_SHORT_SCRIPT = 1200
_STDERR = 2


class LibrarySubject(ArraysSubject):
    """Runs the adapter's spelling of each op, and gives every failure a cause."""

    def __init__(self, library: str, device: str | None = None) -> None:
        self.adapter = adapter_of(library)
        super().__init__(self.adapter.arrays(device))
        self._names: dict[str, object] = {}
        exec("\n".join(self.adapter.imports.values()), self._names)
        exec(self.adapter.choose_device(self.arrays.device), self._names)
        compiler = self.adapter.compiler
        self._eager = compiler and type(self)(compiler.eager.arrays.name, device)
        self._is_tainted, self._calls = False, 0
        self._unserved = lru_cache(maxsize=1)(self._refusal_of_good_input)
        self._triggers: dict[tuple[Cell, str], Trigger] = {}

    def call(self, op: str, arguments: Arguments) -> object:
        return self._execute(*self._spell(op, arguments))

    def differentiate(
        self, op: str, arguments: Arguments, varied: Sequence[int], cotangent: object
    ) -> Any:
        source, tensors = self._spell(op, arguments, varied)
        return self._execute(source, tensors | {"cotangent": cotangent})

    def kernel(self, op: str, arguments: Arguments) -> str:
        if self._eager:
            return self._eager.kernel(op, arguments)
        return "; ".join(self._spell(op, arguments).source.replace("result = ", "").splitlines())

    def classify(self, trial: Trial, verdict: Verdict) -> Verdict:
        """`interpret`, without running anything more."""
        return _restated(trial, verdict, diagnose(self.adapter, trial, verdict))

    def most_seconds(self, case_id: str) -> float:
        op, *rest = case_id.split("/")
        may_stray = op in self.adapter.unchecked_writes and "errors" in rest
        return _STRAY_WRITE_SECONDS if may_stray else inf

    def is_tainted(self) -> bool:
        return self._is_tainted or self._calls >= self.adapter.calls_per_process

    def interpret(self, trial: Trial, verdict: Verdict) -> Verdict:
        self._is_tainted |= _wrote_out_of_range(self.adapter, trial, verdict)
        if self.is_lost():
            return self.classify(trial, verdict)
        # To refuse bad input is no merit in a library that refuses the cell's good input too.
        if trial.case.refusal and verdict.error and (unserved := self._unserved(trial.cell)):
            return unserved
        trial, verdict, diagnosis = self._examine(trial, verdict)
        if diagnosis is None:
            return _restated(trial, verdict, None)
        shared = self._in_eager_mode(trial, verdict, diagnosis)
        if self._eager and shared and shared.error:
            # A compiler has its own words for the same refusal.
            return self._eager.interpret(trial, shared)
        trigger = Trigger()
        if diagnosis.cause.status == "wrong":
            # A cell keeps only its first failure of each cause.
            key = trial.cell, diagnosis.cause.title
            if key not in self._triggers:
                cheapest = self._eager if self._eager and shared else self
                self._triggers[key] = cheapest._trigger(trial, diagnosis)
            trigger = self._triggers[key]
        return _restated(trial, verdict, self._marked(diagnosis, shared), trigger)

    def _spell(self, op: str, arguments: Arguments, varied: Sequence[int] = ()) -> Call[object]:
        return self.adapter.spell(
            op, arguments, self.arrays.array_type, self.arrays.signature, varied
        )

    def _execute(self, source: str, tensors: dict[str, object]) -> object:
        self._calls += 1
        names = self._names | tensors
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(_compiled(source), names)
            return names["result"]
        finally:
            # A function and its globals form a cycle, which would keep the tensors alive.
            names.pop("f", None)

    def _diagnosis(self, trial: Trial) -> tuple[Verdict, Diagnosis | None]:
        verdict = trial.observe(self)
        return verdict, diagnose(self.adapter, trial, verdict)

    def _examine(self, trial: Trial, verdict: Verdict) -> tuple[Trial, Verdict, Diagnosis | None]:
        """Under a random cotangent a 16-bit total passes for mere rounding, so ones are tried."""
        found = diagnose(self.adapter, trial, verdict)
        if trial.varied and found and found.cause in (LAST_BITS, SIXTEEN_BIT_STEPS):
            plain = _Unweighted(trial.cell, _for_any_values(trial.case), trial.arguments)
            seen, again = self._diagnosis(plain)
            if again and again.evidence and again.cause == gradient_stall(again.evidence):
                return plain, seen, again
        return trial, verdict, found

    def _in_eager_mode(
        self, trial: Trial, verdict: Verdict, diagnosis: Diagnosis
    ) -> Verdict | None:
        """The verdict without the compiler, if the case fails there in the same way."""
        if self._eager is None:
            return None
        seen, found = self._eager._diagnosis(trial)
        if found is None:
            return None
        is_same = found.cause.title == diagnosis.cause.title or (seen.error and verdict.error)
        # A graver fault in other elements may have given eager mode's failure another name.
        return seen if is_same or _has_the_same_values(seen.outputs, diagnosis) else None

    def _marked(self, diagnosis: Diagnosis, in_eager_mode: Verdict | None) -> Diagnosis:
        if self._eager is None or in_eager_mode:
            return diagnosis
        cause = diagnosis.cause
        return diagnosis._replace(cause=cause._replace(title=cause.title + ONLY_COMPILED))

    def _trigger(self, trial: Trial, diagnosis: Diagnosis) -> Trigger:
        cause, evidence, measure = diagnosis
        shape = () if measure is None else measure.ratio.shape
        position = () if measure is None else worst_position(measure.ratio)

        def cures(arguments: Arguments) -> bool:
            if not is_valid(trial.cell.op, arguments):
                return False
            verdict, found = self._diagnosis(type(trial)(trial.cell, trial.case, arguments))
            if verdict.error is not None or found is None:
                return verdict.error is None
            if found.cause in (LAST_BITS, SIXTEEN_BIT_STEPS):
                # An error that only slips under the threshold is the same one, and luckier.
                return found.miss <= diagnosis.miss / 4
            if found.cause.status != "wrong":
                return True
            # Another fault may stand beside this one: in other elements, or a milder one.
            other = found.evidence
            if found.cause.title == cause.title or evidence is None or other is None:
                return False
            if other.number != evidence.number or other.measure.ratio.shape != shape:
                return False
            ratio = other.measure.ratio[position]
            return bool(ratio <= 1 or ratio < diagnosis.miss == inf)

        names = [*spelled(self.adapter, trial).tensors]
        with np.errstate(all="ignore"):
            return trigger_of(trial.cell, trial.arguments, names, diagnosis.worst, cures)

    def _refusal_of_good_input(self, cell: Cell) -> Verdict | None:
        trial = _ordinary_trial(cell._replace(check="values"))
        if trial is None:
            return None
        restated = self.classify(trial, trial.observe(self))
        is_refused = restated.status in ("missing", "not-run") or cell.op not in self.adapter.calls
        return restated if is_refused else None


class ExplainingSubject(LibrarySubject):
    """Also shrinks each failure while its cause stays the same, and writes it as a script."""

    def interpret(self, trial: Trial, verdict: Verdict) -> Verdict:
        trial, verdict, first = self._examine(trial, verdict)
        if first is None or isinstance(verdict.error, UnspelledError):
            return _restated(trial, verdict, first)
        shared = self._in_eager_mode(trial, verdict, first)
        if self._eager and shared:
            # The compiler is not to blame, so the script does without it where it can.
            there = diagnose(self._eager.adapter, trial, shared)
            if shared.error or (there and there.cause.title == first.cause.title):
                return self._eager.interpret(trial, shared)
        diagnosis, least_miss = first, min(first.miss / 2, _PLAIN_MISS)
        titles, (op, dtype) = {first.cause.title}, trial.cell[:2]
        if first.cause == coarse_total(op, dtype):
            # Constant terms show the same fault more plainly.
            titles.add(stall(op, dtype).title)

        def still_fails(smaller: Trial) -> bool:
            nonlocal trial, verdict, diagnosis
            seen, found = self._diagnosis(smaller)
            if found is None or found.cause.title not in titles or found.miss < least_miss:
                return False
            if bool(self._in_eager_mode(smaller, seen, found)) != bool(shared):
                return False
            trial, verdict, diagnosis = smaller, seen, found._replace(cause=first.cause)
            return True

        def with_arguments(arguments: Arguments, has_new_values: bool) -> bool:
            case = _for_any_values(trial.case) if has_new_values else trial.case
            smaller = type(trial)(trial.cell, case, arguments)
            if not is_valid(op, arguments):
                return False
            # Constants easily land on a tie or a kink, where there is no one right gradient.
            may_have_a_kink = has_new_values and smaller.varied and not is_smooth(smaller)
            return not may_have_a_kink and still_fails(smaller)

        if trial.varied:
            still_fails(_Unweighted(trial.cell, _for_any_values(trial.case), trial.arguments))
        budget = self._budget(first.cause.status == "wrong")
        # The operands that get no gradient are known by their places.
        drops = not trial.case.held
        # Where only a long script misses its bound plainly, a short one is the better of the two.
        for _ in range(2):
            if trial.case.refusal is None:
                with np.errstate(all="ignore"):
                    shrink(trial.arguments, with_arguments, budget, lambda: diagnosis.worst, drops)
            end = ending(diagnosis)
            text = end and script(self.adapter, self.arrays.device, trial, end)
            if text is not None and len(text) <= _SHORT_SCRIPT:
                break
            least_miss = 0.0
        restated = _restated(trial, verdict, self._marked(diagnosis, shared))
        assert restated.finding is not None
        return restated._replace(finding=replace(restated.finding, script=text))

    def _budget(self, is_wrong: bool) -> Budget:
        """A library that is sampled compiles each new shape, and a `Compiler` takes seconds."""
        if self.adapter.sample is None:
            return Budget()
        return Budget(600 if is_wrong else 120, per_shape=20 if self._eager else 8)


class _Unweighted(Trial):
    """The gradient of the result's plain sum."""

    @cached_property
    def cotangent(self) -> Array:
        return np.ones_like(Trial(self.cell, self.case, self.arguments).cotangent)


def _has_the_same_values(outputs: Sequence[Array], diagnosis: Diagnosis) -> bool:
    """In the elements that the diagnosis is about."""
    _, e, measure = diagnosis
    if e is None or measure is None or not e.has_shape or len(outputs) != len(e.outputs):
        return False
    if (other := comparable(outputs[e.number])).shape != e.got.shape:
        return False
    off = measure.ratio > 1
    is_same = (other == e.got) & (np.signbit(other) == np.signbit(e.got))
    return bool((is_same | (other != other) & (e.got != e.got))[off].all())


def _for_any_values(case: Case) -> Case:
    """A bound for random or for exactly summable values would be unfair to constants."""
    return case if case.data == "past-the-range" else case.unrandom()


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


def _restated(
    trial: Trial, verdict: Verdict, diagnosis: Diagnosis | None, trigger: Trigger | None = None
) -> Verdict:
    if (failure := verdict.failure) is None:
        return verdict
    if diagnosis is None:
        return Verdict("pass", 0.0)
    cause, evidence, measure = diagnosis
    if evidence is not None and measure is not None and evidence.has_shape:
        failure = trial.worst_element(evidence.number, evidence.output, measure)
    # A refusal has no error to measure, and nor has a NaN that a convention accounts for.
    ratio = diagnosis.miss if cause.status == "wrong" or diagnosis.miss < inf else 0.0
    failure = replace(failure, cause=cause.title, status=cause.status, error_ratio=ratio)
    sighting = Sighting(*cause, failure, trigger=trigger or Trigger())
    return Verdict(cause.status, ratio, failure, finding=sighting)
