"""Finding the op at which a value stops fitting."""

from collections.abc import Callable, Sequence
from contextvars import copy_context

import numpy as np

from tensorproof.kernels.capturing.recorder import current_recorder
from tensorproof.kernels.checking.faults import Fault, Run, find_fault, spelled
from tensorproof.kernels.checking.scope import is_unchecked, unchecked
from tensorproof.kernels.errors import NumericError
from tensorproof.kernels.layers import current_layers
from tensorproof.kernels.op import OPS
from tensorproof.kernels.plan import Outputs, Plan, intercept, interceptor
from tensorproof.kernels.scopes import Scope

OPERANDS_SHOWN = 4


def checked() -> Scope:
    """Raise NumericError at the first op that makes NaN or inf, wraps an integer or saturates.

    The error names the op, its operands, the enclosing `tp.layer`s and the value that did not fit.
    What follows from a NaN or inf among the inputs is no error. Every result is read on the host,
    so this is for finding a fault and not for speed.
    """
    return intercept(_check)


def _check(plan: Plan, arguments: Sequence[object], proceed: Callable[[], Outputs]) -> Outputs:
    if plan.is_view or is_unchecked.get():
        return proceed()
    if recorder := current_recorder():
        recorder.is_faithful = False  # A replay would check nothing.
    # A fused kernel shows only its result, so a body is judged by nothing else either.
    with unchecked():
        result = proceed()
    outputs = result if isinstance(result, tuple) else (result,)
    if outputs[0]._array is None:  # `explain` computes nothing
        return result
    if error := copy_context().run(_judge, Run(plan.call, arguments, outputs)):
        raise error
    return result


def _judge(run: Run) -> NumericError | None:
    """Runs in a context of its own, where no tape or capture sees the ops that it tries."""
    interceptor.set(None)
    with np.errstate(all="ignore"):
        fault = find_fault(run)
        if fault is None:
            return None
        if fault.is_intermediate:
            fault = _fault_in_body(run) or fault
        operands = _operands(run, fault)
    return NumericError(run.call.op, current_layers(), fault.problem, operands, fault.value)


def _fault_in_body(run: Run) -> Fault | None:
    """What overflowed on the way to a result that would itself have fitted."""
    body = OPS[run.call.op].body
    try:
        if body is not None:
            with checked():
                body(*run.arguments)
    except NumericError as error:
        return Fault(f"in its {error.op}, {error._problem}", error.value, None)
    return None


def _operands(run: Run, fault: Fault) -> str:
    """Each with the element at fault if the op works by element, and else with its largest."""
    described = []
    for name, spec, values in zip(run.call.names, run.call.operands, run.inputs, strict=True):
        detail = ""
        if run.is_elementwise and fault.at is not None:
            element = np.broadcast_to(values, run.call.output.shape)[fault.at]
            detail = f" holding {spelled(element.item())}"
        elif spec.dtype.is_float and (finite := np.isfinite(values)).any():
            detail = f" up to {spelled(np.abs(values[finite]).max().item())}"
        described.append(f"`{name}` {spec}{detail}")
    return ", ".join(described[:OPERANDS_SHOWN]) + ", ..." * (len(described) > OPERANDS_SHOWN)
