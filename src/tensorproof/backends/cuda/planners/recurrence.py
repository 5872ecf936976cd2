"""The gated delta rule and its causal convolution."""

from typing import NamedTuple

from tensorproof.backends.cuda.arguments import Struct, ceil_div, divisor
from tensorproof.backends.cuda.catalog import DELTA_GROUPS
from tensorproof.backends.cuda.launch_shapes import THREADS, WARP, power_of_two
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.backends.planning import View
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel

# As in delta_rule.cu.
_ROWS_PER_THREAD = 16
_COLUMNS_PER_THREAD = 4
_CHUNK = 16
_SEGMENT = 16 * _CHUNK


@planner(["causal_conv1d", "causal_conv1d_backward"], dtypes.FLOATS)
def convolution(program: Program) -> Kernel | Decline:
    call, x = program.call, program.named["x"]
    if not x.spec.size:
        return Decline("there are no tokens")
    state, gradient = map(program.named.get, ("state", "gradient"))
    weight = program.converted(program.named["weight"], dtypes.accumulator(call.dtype))
    weight = program.dense(weight)
    (batch, time, channels), taps = x.spec.shape, weight.spec.shape[1]
    # The `Convolution` of convolution.cu. The strides of an absent operand are never used.
    described: Struct = (
        *(batch, time, taps, divisor(time + taps - 1), divisor(channels)),
        *((view or x).spec.strides for view in (x, state, gradient)),
    )
    threads = batch * (time + taps - 1) * channels
    outputs = [program.buffer(spec) for spec in call.outputs]
    if gradient is None:
        pointers = [*outputs, x, state, weight]
        program.launch_threads(("convolution", call.dtype), threads, pointers, described)
        return program.finish(*outputs)
    of_x, of_weight, of_state = outputs
    pointers = [of_x, of_state, gradient, weight]
    program.launch_threads(("convolution_backward", call.dtype), threads, pointers, described)
    program.launch(
        ("convolution_weight_gradient", call.dtype),
        ceil_div(channels, WARP) * taps,
        [of_weight, gradient, x, state],
        *(described, divisor(taps), divisor(time)),
    )
    return program.finish(*outputs)


class _Operands(NamedTuple):
    q: View
    k: View
    v: View
    log_decay: View
    beta: View
    state: View | None


def _described(program: Program, x: _Operands) -> Struct:
    """The `DeltaRule` of delta_rule.cu."""
    batch, heads, time, value_width = x.v.spec.shape
    _, key_heads, _, width = x.k.spec.shape
    return (
        *(batch * heads, divisor(heads), divisor(heads // key_heads), time, width, value_width),
        float(program.call.attributes["scale"]),
        *(view.spec.strides[:3] for view in x[:5]),
    )


def _by_columns(program: Program, kernel: str, x: _Operands, *pointers: View | None) -> None:
    batch, heads, _, value_width = x.v.spec.shape
    group_size = next(n for n in DELTA_GROUPS if n * _ROWS_PER_THREAD >= x.k.spec.shape[3])
    program.launch_threads(
        (kernel, x.v.spec.dtype, group_size),
        batch * heads * value_width * group_size,
        pointers,
        *(_described(program, x), divisor(value_width)),
    )


@planner(["gated_delta_rule", "gated_delta_rule_backward"], dtypes.FLOATS)
def delta_rule(program: Program) -> Kernel | Decline:
    """16-bit operands are widened first, which costs little beside the work on the state."""
    call, wide = program.call, dtypes.accumulator(program.call.dtype)
    if not all(spec.size for spec in call.operands):
        return Decline("an operand is empty")
    if program.named["k"].spec.shape[3] > WARP * _ROWS_PER_THREAD:
        return Decline(f"a warp holds keys of up to {WARP * _ROWS_PER_THREAD} features")
    named = {name: program.converted(view, wide) for name, view in program.named.items()}
    q, k, v = (program.dense_rows(named[name]) for name in "qkv")
    state, gradient, of_last = (
        view and program.dense(view)
        for view in map(named.get, ("state", "gradient", "state_gradient"))
    )
    x = _Operands(q, k, v, named["log_decay"], named["beta"], state)
    outputs = [program.buffer(spec) for spec in call.outputs]
    with program.writing_as(wide, *outputs) as targets:
        if gradient is None:
            _by_columns(program, "delta_rule", x, targets[0], None, targets[1], *x)
        else:
            _backward(program, x, gradient, of_last, targets)
    return program.finish(*outputs)


def _backward(
    program: Program, x: _Operands, gradient: View, of_last: View | None, targets: list[View]
) -> None:
    of_q, of_k, of_v, of_log_decay, of_beta, of_first = targets
    wide, (batch, heads, time, value_width) = x.v.spec.dtype, x.v.spec.shape
    _, key_heads, _, width = x.k.spec.shape
    missed, inputs = program.buffer(x.v.spec), (x.q, x.k, x.log_decay, x.beta)
    _by_columns(program, "delta_rule", x, None, missed, None, *x)
    _by_columns(program, "delta_columns_backward", x, of_v, of_first, gradient, *inputs, of_last)

    group_size = min(power_of_two(ceil_div(value_width, _COLUMNS_PER_THREAD)), WARP)
    bands = ceil_div(value_width, group_size * _COLUMNS_PER_THREAD)
    blocks = ceil_div(batch * heads * bands * width * group_size, THREADS)
    slots = ceil_div(time, _SEGMENT) + ceil_div(min(time, _SEGMENT), _CHUNK)
    checkpoints = program.scratch(wide, slots, blocks, THREADS, _COLUMNS_PER_THREAD)
    shares, described = (
        program.scratch(wide, 3, batch, heads, bands, time, width),
        _described(program, x),
    )
    program.launch(
        ("delta_rows_backward", wide),
        blocks,
        [shares, checkpoints, gradient, missed, of_v, *inputs, x.state, of_last],
        *(described, group_size, divisor(width), divisor(bands)),
    )
    program.launch_threads(
        ("delta_key_gradients", wide),
        of_q.spec.size,
        [of_q, of_k, shares],
        *(of_q.spec.size, heads // key_heads * bands, divisor(time * width)),
    )
    program.launch_threads(
        ("delta_gate_gradients", wide),
        batch * heads * time * WARP,
        [of_v, of_log_decay, of_beta, shares, missed, x.beta],
        *(described, bands, divisor(time)),
    )
