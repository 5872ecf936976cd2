"""Elementwise ops and casts."""

from tensorproof.backends.cpu.program import Program, planner
from tensorproof.backends.planning import is_transposed, memory_order
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel

# Each op's time for an element, in plain copies. It decides how soon threads are worth waking.
_COSTS = {
    1: """cast where add subtract multiply maximum minimum negative abs round relu isnan isfinite
        equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor
        logical_not bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift
        bitwise_right_shift floor ceil sign isinf""",
    2: "divide sqrt rsqrt exp expm1",
    4: """log log2 log1p sin cos tanh erf sigmoid silu gelu silu_backward gelu_backward softplus
        logaddexp""",
    16: "floor_divide remainder pow",
}
_COST_OF = {op: cost for cost, ops in _COSTS.items() for op in ops.split()}
# For integers, the body is already a pass or two.
_ONLY_ON_FLOATS = {"sign", "isinf"}

# A bool is the byte 0 or 1.
_ON_BOOLS = {
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
    "bitwise_invert": "logical_not",
}


def _computed(program: Program, op: str, cost: int) -> Kernel:
    out = program.buffer(program.call.output)
    spread = [view.viewed_as(view.spec.broadcast_to(out.spec.shape)) for view in program.inputs]
    transposed = [view for view in spread if is_transposed(view.spec)]
    order = memory_order(transposed[0].spec) if transposed else []
    if len(transposed) > 1 and not any(is_transposed(v.spec.permuted(order)) for v in spread):
        # In the operands' own order, the result is all that has to be transposed.
        target = out.with_last(*order)
        turned = program.buffer(target.spec)
        program.elementwise(op, [view.with_last(*order) for view in spread], turned, cost)
        program.note(f"copies {out.spec} into place")
        program.copy(turned, target)
    else:
        program.elementwise(op, [program.untransposed(view) for view in program.inputs], out, cost)
    return program.finish(out)


@planner(_COST_OF.keys() - _ONLY_ON_FLOATS, dtypes.ALL)
@planner(_ONLY_ON_FLOATS, dtypes.FLOATS)
def elementwise(program: Program) -> Kernel:
    call = program.call
    op = f"{call.op}_by_tanh" if call.attributes.get("approximate") else call.op
    if call.dtype is dtypes.bool_:
        op = _ON_BOOLS.get(op, op)
    return _computed(program, op, _COST_OF[call.op])


@planner("clip", dtypes.FLOATS)
def clip(program: Program) -> Kernel | Decline:
    if len(program.inputs) < 3:
        return Decline("with one limit, the body is already a single pass")
    return _computed(program, "clip", 1)
