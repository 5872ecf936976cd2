"""Copies, and outputs that follow from their positions."""

from tensorproof.backends.cpu.program import Program, planner
from tensorproof.backends.planning import loops_over
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel
from tensorproof.kernels.ops.creation import is_ordinary_step
from tensorproof.kernels.rules import replace_axis


@planner(["copy", "contiguous", "full"], dtypes.ALL)
def copy(program: Program) -> Kernel:
    return program.finish(program.copied())


@planner("concat", dtypes.ALL)
def concat(program: Program) -> Kernel:
    return program.finish(program.concatenated())


@planner(["write", "slice_update"], dtypes.ALL)
def write(program: Program) -> Kernel:
    x, values, at = program.inputs
    if program.call.op == "slice_update":
        x = program.buffer(program.call.output)
        program.copy(program.inputs[0], x)
    axis = program.call.attributes["axis"]
    start = program.indices(at, x.spec.shape[axis] - values.spec.shape[axis] + 1)
    part = x.part(values.spec.shape)
    program.copy(program.untransposed(values), part, start, x.spec.strides[axis])
    return program.finish(x)


@planner("pad", dtypes.ALL)
def pad(program: Program) -> Kernel | Decline:
    if program.call.attributes["mode"] != "constant":
        return Decline("only a constant is filled in where it lies")
    (x, value), before = program.inputs, program.call.attributes["before"]
    out = inside = program.buffer(program.call.output)
    for axis, (start, length) in enumerate(zip(before, x.spec.shape, strict=True)):
        shape, stride = inside.spec.shape, inside.spec.strides[axis]
        for first, count in ((0, start), (start + length, shape[axis] - start - length)):
            border = inside.part(replace_axis(shape, axis, count), first * stride)
            program.copy(value.viewed_as(value.spec.broadcast_to(border.spec.shape)), border)
        inside = inside.part(replace_axis(shape, axis, length), start * stride)
    program.copy(x, inside)
    return program.finish(out)


@planner(["tril", "triu", "eye"], dtypes.ALL)
def band(program: Program) -> Kernel:
    call, out = program.call, program.buffer(program.call.output)
    x = program.untransposed(program.inputs[0])
    spread, (height, width) = x.spec.broadcast_to(out.spec.shape), out.spec.shape[-2:]
    k = max(-height, min(call.attributes["k"], width))
    program.step(
        "band",
        [x, out],
        dtype=call.dtype,
        rows=loops_over(spread.shape[:-1], spread),
        height=height,
        width=width,
        step=spread.strides[-1],
        first=-height if call.op == "tril" else k,
        end=width if call.op == "triu" else k + 1,
    )
    return program.finish(out)


@planner("linspace", dtypes.FLOATS)
def linspace(program: Program) -> Kernel | Decline:
    call = program.call
    start, step, last = (call.attributes[name] for name in ("start", "step", "last"))
    if not is_ordinary_step(step):
        return Decline("the step is outside float64's normal range")
    out, length = program.buffer(call.output), call.output.size
    last = (length - 1) * step + start if last is None else last
    program.step(
        "linspace", [out], dtype=call.dtype, length=length, start=start, step=step, last=last
    )
    return program.finish(out)


@planner("iota", [dtypes.int64])
@planner("arange", dtypes.NUMERIC)
def iota(program: Program) -> Kernel:
    out = program.buffer(program.call.output)
    program.step("iota", [out], dtype=out.spec.dtype, length=out.spec.size)
    return program.finish(out)


def _drawn(program: Program, kernel: str, **parameters: object) -> Kernel:
    (key,), out = program.inputs, program.buffer(program.call.output)
    sizes = {"length": out.spec.size, "key_step": key.spec.strides[0]}
    program.step(kernel, [key, out], dtype=out.spec.dtype, **sizes, **parameters)
    return program.finish(out)


@planner("bits", dtypes.UNSIGNED)
def random_bits(program: Program) -> Kernel:
    return _drawn(program, "random_bits")


@planner(["uniform", "normal"], dtypes.FLOATS)
def random_floats(program: Program) -> Kernel:
    return _drawn(program, "random_floats", op=program.call.op)


@planner("randint", dtypes.INTEGERS)
def random_integers(program: Program) -> Kernel | Decline:
    call = program.call
    low, span = call.attributes["low"], call.attributes["high"] - call.attributes["low"]
    if span == 1 << 64:
        return Decline("for the whole range of 64 bits, the body scales nothing")
    return _drawn(program, "random_integers", low=_as_int64(low), span=_as_int64(span))


def _as_int64(number: int) -> int:
    """The one with the same 64 bits."""
    return (number + 2**63) % 2**64 - 2**63
