"""Find the kernels through which a case fails, by running it again with their results corrected.

A kernel is blamed if it raises or breaks its own bound on the inputs that it really got. If the
case still fails once those results are replaced by the reference's, it has a further fault.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.bounds import Exact
from tensorproof.conformance.contracts.common.dtypes import NUMPY, Array, convert, name_of
from tensorproof.conformance.contracts.common.layouts import Operand
from tensorproof.conformance.matrix import describe, tracebacks
from tensorproof.conformance.matrix.actual import ActualCall, Ruling, planning_frame, read
from tensorproof.conformance.matrix.actual_references import contract_name, reference
from tensorproof.conformance.matrix.findings import GRADIENT_OF, kernel_name
from tensorproof.conformance.matrix.judge import UNREPEATABLE, Trial, Verdict
from tensorproof.conformance.matrix.results import Failure, Status
from tensorproof.conformance.matrix.subject import Subject
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.plan import Outputs, Plan, intercept
from tensorproof.kernels.spec import dense
from tensorproof.kernels.tensor import Tensor

_TRANSFERS = ("from_numpy", "to_numpy")
ROUND_TRIP = "an array comes back changed"


class Blame(NamedTuple):
    """One fault behind a failed case."""

    op: str
    """Or the method of the back end that moves arrays."""
    status: Status
    failure: Failure
    """What that op did, which inside a composite is not what the case shows."""
    error: Exception | None = None
    replay: Callable[[], object] | None = None
    """Runs the kernel again on the same arrays."""


def blame(
    trial: Trial, subject: Subject, verdict: Verdict, before_rerun: Callable[[], object]
) -> list[Blame]:
    """The causes of a failed verdict, of which there is at least one."""
    assert verdict.failure is not None
    if verdict.status == "missing" and verdict.error and (op := _being_planned(verdict.error)):
        return [Blame(op, verdict.status, verdict.failure, verdict.error)]
    if broken := _broken_transfer(trial, subject):
        return [broken]
    repeats = verdict.failure.reason == UNREPEATABLE

    def rerun(spared: Collection[str] = (), forced: str | None = None) -> _Rerun:
        before_rerun()
        return _Rerun(trial, subject, repeats, spared, forced)

    first = rerun()
    faults = first.faults
    if trial.case.refusal:  # No result can take the place of the error that is due.
        return [*faults.values()][:1] or [first.remainder(verdict)]
    if first.verdict.failure is None:
        # An op may miss its bound by too little to fail this case.
        harmful = [op for op in faults if len(faults) > 1 and rerun({op}).verdict.failure]
        return [faults[op] for op in harmful or faults] or [first.remainder(verdict)]
    if first.verdict.error is None and first.inexact.keys() - {trial.cell.op}:
        # A call's own bound must hold for any data. A case knows its data, and so can ask for more:
        # a sum of 70,000 ones that loses the last is within the one, and not the other.
        cures = {op: rerun(forced=op).verdict for op in first.inexact}
        best = min(cures, key=lambda op: cures[op].error_ratio)
        if cures[best].failure is None:
            reason = f"{verdict.failure.reason}; it passes once {best} is correctly rounded"
            found = Blame(best, "wrong", replace(verdict.failure, reason=reason))
            return [*({best: found._replace(replay=first.inexact[best])} | faults).values()]
    return [*faults.values(), first.remainder(first.verdict if faults else verdict)]


class _Rerun:
    """The case once more, under an interceptor that corrects each faulty kernel's result.

    It `repeats` each kernel if asked, leaves in the faults of the `spared` ops, and corrects the
    `forced` one even within its bound.
    """

    def __init__(
        self,
        trial: Trial,
        subject: Subject,
        repeats: bool,
        spared: Collection[str],
        forced: str | None,
    ) -> None:
        self._trial, self._repeats, self._spared, self._forced = trial, repeats, spared, forced
        self.faults: dict[str, Blame] = {}
        self.inexact: dict[str, Callable[[], object]] = {}
        self._raisers: list[tuple[Exception, str]] = []
        self._own_kernel: Callable[[], object] | None = None
        with intercept(self):
            self.verdict = trial.observe(subject)

    def remainder(self, verdict: Verdict) -> Blame:
        """For a failure that no correction ends: the op that raised, or else the case's own."""
        assert verdict.failure is not None
        op = self._trial.cell.op
        if verdict.error is None:
            op = f"{GRADIENT_OF}{op}" if "gradient" in verdict.failure.reason else op
        elif (error := self.verdict.error) is not None:
            raisers = (raiser for raised, raiser in self._raisers if raised is error)
            op = _being_planned(error) or next(raisers, op)
        return Blame(op, verdict.status, verdict.failure, verdict.error, self._own_kernel)

    def __call__(
        self, plan: Plan, arguments: Sequence[object], proceed: Callable[[], Outputs]
    ) -> Outputs:
        op = kernel_name(plan.call.op)
        if plan.kernel is None or plan.kernel.name == "unchanged" or op in self._spared:
            return proceed()
        if op == self._trial.cell.op:
            self._own_kernel = proceed
        actual, error = ActualCall(plan, arguments), None
        try:
            result = proceed()
            # A device that works ahead would raise at some later op.
            backend_for(plan.output.device).synchronize()
        except Exception as raised:
            self._raisers.append((raised, op))
            ruling, error = actual.judge_error(raised), raised
            if not ruling.is_fault or _being_planned(raised):
                raise
        else:
            ruling = actual.judge(result)
            if self._repeats and not ruling.is_fault and _bytes(result) != _bytes(proceed()):
                ruling = Ruling("wrong", inf, UNREPEATABLE)
            if not ruling.is_fault and op != self._forced:
                if ruling.error_ratio:
                    self.inexact.setdefault(op, proceed)
                return result
        if ruling.is_fault and op not in self.faults:
            status: Status = "missing" if ruling.status == "missing" else "wrong"
            failure = _failure(self._trial.id, actual, ruling, None if error else result)
            self.faults[op] = Blame(op, status, failure, error, proceed)
        with suppress(Exception):  # The contract may have no answer for these operands.
            return _correct_result(actual)
        if error is not None:
            raise error
        return result


def _being_planned(error: Exception) -> str | None:
    """The op whose builder raised or is missing, which leaves no plan to intercept."""
    frame = planning_frame(error)
    return kernel_name(frame.f_locals["call"].op) if frame else None


def _arrays(result: Outputs) -> list[Array]:
    return [read(x) for x in (result if isinstance(result, tuple) else (result,))]


def _bytes(result: Outputs) -> list[bytes]:
    return [array.tobytes() for array in _arrays(result)]


def _correct_result(actual: ActualCall) -> Outputs:
    tensors = []
    with np.errstate(all="ignore"):
        for spec, wanted in zip(
            actual.call.outputs, reference(actual.call, actual.named), strict=True
        ):
            is_exact = isinstance(wanted, Exact)
            values = np.asarray(wanted.value if is_exact else convert(wanted.value, wanted.dtype))
            array = backend_for(spec.device).from_numpy(values)
            tensors.append(Tensor(dense(spec.shape, spec.dtype, spec.device), array))
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


def _failure(case_id: str, actual: ActualCall, ruling: Ruling, result: Outputs | None) -> Failure:
    call, worst = actual.call, ruling.worst
    is_pointwise = worst is not None and CONTRACTS[contract_name(call.op)].pointwise
    there = worst.position if worst and is_pointwise else None
    inputs = (
        *(describe.operand(array, call.output.shape, there) for array in actual.operands),
        *(f"{name}={value!r}" for name, value in call.attributes.items()),
    )
    try:
        outputs = [] if result is None else _arrays(result)
    except Exception as error:  # `to_numpy` may itself be at fault, as for a view.
        return Failure(case_id, ruling.reason, inputs, traceback=tracebacks.of_error(error))
    if worst is None:
        return Failure(case_id, ruling.reason, inputs)
    output = outputs[worst.result]
    got, wanted = describe.element(output, worst.position), str(worst.wanted)
    if got == wanted == "nan":  # Their payloads differ, and Python's numbers do not show them.
        expected = reference(call, actual.named)[worst.result].value
        got, wanted = describe.mismatch(output, expected, worst.position)
    is_inner = case_id.partition("/")[0] != contract_name(call.op)
    inside = f" of {call.op}, which the case calls" if is_inner else ""
    return Failure(
        case_id,
        f"{ruling.reason}; the worst is at {list(worst.position)}{inside}",
        inputs,
        got,
        wanted,
        describe.bound(worst.bound, ruling.error_ratio),
        error_ratio=ruling.error_ratio,
    )


def _broken_transfer(trial: Trial, subject: Subject) -> Blame | None:
    """Every case depends on the way to the device and back, so that is tried first."""
    arrays: list[Array] = [operand.base for operand in trial.arguments.find(Operand)]
    if not trial.case.refusal:
        arrays += (np.ones(wanted.value.shape, NUMPY[wanted.dtype]) for wanted in trial.expected)
    for array in arrays:
        inputs, method = (describe.operand(array),), _TRANSFERS[0]
        try:
            tensor, method = subject.load(array), _TRANSFERS[1]
            back = subject.read(tensor)
            is_same = (name_of(back), back.shape) == (name_of(array), array.shape)
        except Exception as raised:
            error = tracebacks.as_raised(raised)
            status: Status = "missing" if isinstance(error, NotImplementedError) else "wrong"
            reason = f"it raised {type(error).__name__}: {error}"
            return Blame(method, status, Failure(trial.id, reason, inputs), error)
        if not is_same or back.tobytes() != array.tobytes():
            failure = Failure(trial.id, ROUND_TRIP, inputs, describe.operand(back), inputs[0])
            return Blame(" or ".join(_TRANSFERS), "wrong", failure)
    return None
