"""The gated delta rule and its causal convolution."""

from tensorproof.backends.cpu.program import Program, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel

_OPTIONAL = ("state", "gradient")


@planner(["causal_conv1d", "causal_conv1d_backward"], dtypes.FLOATS)
def convolution(program: Program) -> Kernel:
    call, named = program.call, program.named
    weight = program.dense(program.converted(named["weight"], dtypes.accumulator(call.dtype)))
    x = program.dense_rows(named["x"])
    state, gradient = (view and program.dense_rows(view) for view in map(named.get, _OPTIONAL))
    # The strides of an absent operand are never used.
    specs = [(view or x).spec for view in (x, state, gradient)]
    outputs = [program.buffer(spec) for spec in call.outputs]
    program.step(
        "convolution_backward" if gradient else "convolution",
        [x, state, weight, *([gradient] if gradient else []), *outputs],
        dtype=call.dtype,
        axes=[(x.spec.shape[axis], [spec.strides[axis] for spec in specs]) for axis in range(2)],
        channels=x.spec.shape[2],
        taps=weight.spec.shape[1],
        has_state=state is not None,
    )
    return program.finish(*outputs)


@planner(["gated_delta_rule", "gated_delta_rule_backward"], dtypes.FLOATS)
def delta_rule(program: Program) -> Kernel:
    """16-bit operands are widened first, which costs little beside the work on the state."""
    call, wide = program.call, dtypes.accumulator(program.call.dtype)
    named = {name: program.converted(view, wide) for name, view in program.named.items()}
    q, k, v = (program.dense_rows(named[name]) for name in "qkv")
    tokens = [q, k, v, named["log_decay"], named["beta"]]
    state, gradient, of_last = (
        view and program.dense(view) for view in map(named.get, (*_OPTIONAL, "state_gradient"))
    )
    outputs = [program.buffer(spec) for spec in call.outputs]
    targets = [
        view if view.spec.dtype is wide else program.buffer(view.spec.like(dtype=wide))
        for view in outputs
    ]
    backward = [gradient, of_last, program.buffer(v.spec)] if gradient else []
    program.step(
        "delta_rule_backward" if gradient else "delta_rule",
        [*tokens, state, *backward, *targets],
        dtype=wide,
        axes=[(v.spec.shape[axis], [x.spec.strides[axis] for x in tokens]) for axis in range(3)],
        group=v.spec.shape[1] // k.spec.shape[1],
        width=k.spec.shape[3],
        value_width=v.spec.shape[3],
        scale=call.attributes["scale"],
        has_state=state is not None,
        has_state_gradient=of_last is not None,
    )
    for target, output in zip(targets, outputs, strict=True):
        if target is not output:
            program.elementwise("cast", [target], output)
    return program.finish(*outputs)
