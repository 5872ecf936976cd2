"""The norms' gradients, and the optimizer. Other backward ops share their forward op's planner."""

from tensorproof.backends.cpu.program import Program, planner
from tensorproof.backends.planning import loops_over
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel


@planner(["layer_norm_backward", "rms_norm_backward"], dtypes.FLOATS)
def norm_backward(program: Program) -> Kernel:
    call = program.call
    gradient, x = map(program.dense_rows, program.inputs[:2])
    weight = program.named.get("weight")
    if weight and weight.spec is not call.outputs[1]:
        program.note(f"copies {weight.spec} to a dense {call.outputs[1]}")
        stored, weight = weight, program.buffer(call.outputs[1])
        program.elementwise("cast", [stored], weight)
    outputs = [program.buffer(spec) for spec in call.outputs]
    program.step(
        "norm_backward",
        [x, gradient, weight, *outputs],
        op=call.op,
        dtype=call.dtype,
        rows=loops_over(x.spec.shape[:-1], x.spec, gradient.spec),
        length=x.spec.shape[-1],
        eps=call.attributes["eps"],
        has_weight=weight is not None,
    )
    return program.finish(*outputs)


@planner("adamw", dtypes.FLOATS)
def adamw(program: Program) -> Kernel:
    call = program.call
    scalars = [program.named.get(name) for name in ("rate", "step", "gradient_scale")]
    tensors = [program.dense(view) for view in program.inputs[:4]]
    outputs = [program.buffer(spec) for spec in call.outputs]
    beta1, beta2 = call.attributes["betas"]
    program.step(
        "adamw",
        [*tensors, *scalars, *outputs],
        dtype=call.dtype,
        length=call.output.size,
        beta1=beta1,
        beta2=beta2,
        eps=call.attributes["eps"],
        decay=call.attributes["decay"],
        **{f"{name}_dtype": view.spec.dtype for name, view in program.named.items()},
    )
    return program.finish(*outputs)
