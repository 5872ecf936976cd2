"""The optimizer's step."""

import math

from tensorproof.backends.cuda.arguments import ceil_div
from tensorproof.backends.cuda.launch_shapes import pack_of
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel


@planner("adamw", dtypes.FLOATS)
def adamw(program: Program) -> Kernel:
    call, settings = program.call, program.call.attributes
    outputs = [program.buffer(spec) for spec in call.outputs]
    scalars = [program.named.get(name) for name in ("rate", "step", "gradient_scale")]
    decays = ((float(beta), math.log(beta) if beta else -math.inf) for beta in settings["betas"])
    kinds = (view.spec.dtype if view else 0 for view in scalars)
    program.launch_threads(
        ("adamw", call.dtype, call.outputs[1].dtype),
        ceil_div(call.output.size, pack_of(call.dtype)),
        [*outputs, *map(program.dense, program.inputs[:4]), *scalars],
        (call.output.size, *decays, float(settings["eps"]), float(settings["decay"]), *kinds),
    )
    return program.finish(*outputs)
