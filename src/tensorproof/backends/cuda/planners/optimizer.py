"""The optimizer's step."""

import math

from tensorproof.backends.cuda.arguments import ceil_div
from tensorproof.backends.cuda.dtype_codes import float_code, number_code
from tensorproof.backends.cuda.launch_shapes import pack_of
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel


@planner("adamw", dtypes.FLOATS)
def adamw(program: Program) -> Kernel:
    call, settings = program.call, program.call.attributes
    outputs = [program.buffer(spec) for spec in call.outputs]
    rate, step = program.named["rate"], program.named["step"]
    scale = program.named.get("gradient_scale")
    decays = ((float(beta), math.log(beta) if beta else -math.inf) for beta in settings["betas"])
    scale_code = float_code(scale.spec.dtype) if scale else 0
    codes = float_code(rate.spec.dtype), number_code(step.spec.dtype), scale_code
    program.launch_threads(
        ("adamw", call.dtype, call.outputs[1].dtype),
        ceil_div(call.output.size, pack_of(call.dtype)),
        [*outputs, *map(program.dense, program.inputs[:4]), rate, step, scale],
        (call.output.size, *decays, float(settings["eps"]), float(settings["decay"]), *codes),
    )
    return program.finish(*outputs)
