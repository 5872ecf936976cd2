"""Elementwise ops and casts."""

from tensorproof.backends.cuda.instances import ELEMENTWISE, MIRRORED, elementwise_instance
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel
from tensorproof.kernels.op import OPS

_CLIP_WITH_ONE_LIMIT: dict[tuple[str, ...], str] = {
    ("x", "min"): "maximum",
    ("x", "max"): "minimum",
}


@planner("cast", dtypes.ALL)
def cast(program: Program) -> Kernel:
    out = program.buffer(program.call.output)
    program.copy(program.untransposed(program.inputs[0]), out)
    return program.finish(out)


def elementwise(program: Program) -> Kernel:
    call, op = program.call, program.call.op
    if op == "clip" and len(call.names) == 1:
        return program.finish(program.copied())
    if op == "clip":
        op = _CLIP_WITH_ONE_LIMIT.get(call.names, op)
    elif call.attributes.get("approximate"):
        op = op.replace("gelu", "gelu_tanh")
    inputs = [program.untransposed(view) for view in program.inputs]
    out = program.buffer(call.output)
    ordered = reversed(inputs) if op in MIRRORED else inputs
    program.elementwise(elementwise_instance(op, call.dtype), out, *ordered)
    return program.finish(out)


for _op in ELEMENTWISE.keys() & OPS:
    planner(_op, ELEMENTWISE[_op])(elementwise)
