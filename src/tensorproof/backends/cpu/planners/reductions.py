"""Reductions and the running sum."""

import math
from collections.abc import Callable

from tensorproof.backends.cpu.program import Program, planner
from tensorproof.backends.planning import ReductionLayout, View, around_axis, as_rows_or_columns
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel

_LONGEST_LOCATED_COLUMN = 2**31 - 1
# A search down so few long columns has neither lanes nor threads to use.
_NARROWEST_LOCATED_COLUMNS = 16


def _arranged(
    program: Program, ordered: bool, takes_columns: Callable[[int, int], bool]
) -> tuple[View, ReductionLayout]:
    """The input with its reduced axes last, copied if no kernel could index it, and its layout.

    `takes_columns(length, width)` says whether the op has a kernel for such columns.
    """
    (x,) = program.inputs
    axes = program.call.attributes["axes"]
    if not ordered:
        axes = sorted(axes, key=lambda axis: -x.spec.strides[axis])
    x = x.with_last(*axes)
    layout = as_rows_or_columns(x.spec, len(axes))
    if layout is None or (
        layout["width"] > 1 and not takes_columns(layout["length"], layout["width"])
    ):
        x = program.dense(x)
        groups = program.call.output.size
        length = x.spec.size // groups
        layout = {"groups": [(groups, (length,))], "length": length, "step": 1, "width": 1}
    return x, layout


def _locates_in_columns(length: int, width: int) -> bool:
    is_narrow = width < _NARROWEST_LOCATED_COLUMNS and length > 64 * width
    return length <= _LONGEST_LOCATED_COLUMN and not is_narrow


@planner(["sum", "mean", "prod", "max", "min", "argmax", "argmin"], dtypes.ALL)
def reduction(program: Program) -> Kernel:
    call = program.call
    locates = call.op.startswith("arg")
    x, layout = _arranged(program, locates, _locates_in_columns if locates else lambda *_: True)
    out = program.buffer(call.output)
    kernel = ("locate" if locates else "reduce") + ("_rows" if layout["width"] == 1 else "_columns")
    divisor = layout["length"] if call.op == "mean" else None
    program.step(kernel, [x, out], op=call.op, dtype=call.dtype, divisor=divisor, **layout)
    return program.finish(out)


@planner("var", dtypes.FLOATS)
def variance(program: Program) -> Kernel:
    call = program.call
    x, layout = _arranged(program, ordered=False, takes_columns=lambda *_: True)
    means = program.buffer(call.output.like(dtype=dtypes.accumulator(call.dtype)))
    out = program.buffer(call.output)
    kernel = "reduce_rows" if layout["width"] == 1 else "reduce_columns"
    freedom = layout["length"] - call.attributes["correction"]
    divisor = freedom if freedom > 0 else math.nan
    shared = {**layout, "dtype": call.dtype}
    program.step(kernel, [x, means], op="unrounded_mean", divisor=layout["length"], **shared)
    program.step(kernel, [x, out, means], op="var", divisor=divisor, **shared)
    return program.finish(out)


@planner("logsumexp", dtypes.FLOATS)
def logsumexp(program: Program) -> Kernel:
    x, layout = _arranged(program, ordered=False, takes_columns=lambda *_: False)
    out = program.buffer(program.call.output)
    program.step(
        "logsumexp", [x, out], dtype=x.spec.dtype, rows=layout["groups"], length=layout["length"]
    )
    return program.finish(out)


@planner("cumsum", dtypes.ALL)
def cumsum(program: Program) -> Kernel:
    x = program.dense(program.inputs[0])
    out = program.buffer(program.call.output)
    sizes = around_axis(x.spec, program.call.attributes["axis"])
    program.step("cumsum", [x, out], dtype=x.spec.dtype, **sizes)
    return program.finish(out)
