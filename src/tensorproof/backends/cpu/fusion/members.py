"""What a member of a group runs, read from the program that was planned for it alone."""

from collections.abc import Sequence
from typing import Any

from tensorproof.backends.cpu.program import Step
from tensorproof.kernels import dtypes
from tensorproof.kernels.plan import Plan

LONGEST_ROW = 16384
"""Up to here a row is folded in one piece, however many rows there are."""
ROW_KERNELS = {
    "reduce_rows": "groups",
    "locate_rows": "groups",
    "logsumexp": "rows",
    "softmax_rows": "rows",
    "norm": "rows",
}
"""Each with its parameter that leads from row to row."""
_COPIES = ("copy", "contiguous", "full", "write")
_ROW_COSTS = {"logsumexp": 3, "softmax_rows": 3, "norm": 2}


def steps_of(plan: Plan) -> Sequence[Step]:
    return plan.kernel.program.steps if plan.kernel and plan.kernel.program else ()


def span_of(plan: Plan) -> dict[str, Any]:
    """The parameters by which the native code finds an elementwise member's span."""
    if plan.call.op in _COPIES:
        # As integers, since widening a float would quieten a signalling NaN.
        bits = next(d for d in dtypes.UNSIGNED if d.itemsize == plan.output.dtype.itemsize)
        return {"op": "cast", "dtype": bits, "out_dtype": bits}
    parameters = steps_of(plan)[0].parameters
    return {name: value for name, value in parameters.items() if name not in ("rows", "row")}


def is_copy(plan: Plan) -> bool:
    return plan.call.op in _COPIES


def is_total(plan: Plan) -> bool:
    """Of a member that takes rows: whether its one row is too long for a block."""
    return int(steps_of(plan)[0].parameters["length"]) > LONGEST_ROW


def cost_of(plan: Plan) -> float:
    """For an element, in plain copies."""
    return sum(
        float(step.parameters.get("cost", _ROW_COSTS.get(step.kernel, 0.5)))
        for step in steps_of(plan)[-1 if is_copy(plan) else 0 :]
    )


def can_be_fused(plan: Plan) -> bool:
    """Not if its own program first transposes an operand, which tiles do better than a gather."""
    call, kernels = plan.call, [step.kernel for step in steps_of(plan)]
    if is_copy(plan):
        return kernels[-1:] == ["copy"] and "transpose" not in kernels
    if kernels == ["elementwise"]:
        return len(steps_of(plan)[0].operands) == len(call.operands) + 1
    if not kernels or not ROW_KERNELS.keys() >= set(kernels):
        return False
    is_extreme = call.op in ("max", "min") and call.dtype.is_float
    return not is_total(plan) or is_extreme or call.op in ("sum", "mean")
