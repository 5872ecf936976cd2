"""Reductions and the running sum."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations

from tensorproof.backends.cpu.program import Program, planner
from tensorproof.backends.planning import ReductionLayout, View, around_axis, as_rows_or_columns
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call, Kernel

_LONGEST_LOCATED_COLUMN = 2**31 - 1
# A search down so few long columns has neither lanes nor threads to use.
_NARROWEST_LOCATED_COLUMNS = 16


def _arranged(
    program: Program,
    x: View,
    axes: Sequence[int],
    ordered: bool,
    takes_columns: Callable[[int, int], bool],
) -> tuple[View, ReductionLayout]:
    """`x` with its reduced axes last, copied if no kernel could index it, and its layout.

    `takes_columns(length, width)` says whether the op has a kernel for such columns.
    """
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


def _kernel_for(layout: ReductionLayout, verb: str = "reduce") -> str:
    return f"{verb}_rows" if layout["width"] == 1 else f"{verb}_columns"


def _first_stage(x: View, axes: Sequence[int]) -> tuple[list[int], ReductionLayout] | None:
    """Where no kernel can take all the axes at once, those that it is best to begin with."""
    strides = x.spec.strides
    axes = sorted(axes, key=lambda axis: -strides[axis])
    if as_rows_or_columns(x.with_last(*axes).spec, len(axes)):
        return None
    runs = (axes[start:stop] for start, stop in combinations(range(len(axes) + 1), 2))
    layouts = ((run, as_rows_or_columns(x.with_last(*run).spec, len(run))) for run in runs)
    stages = [(run, layout) for run, layout in layouts if layout and layout["length"] > 1]
    return max(stages, key=lambda stage: stage[1]["length"], default=None)


def _reduce(
    program: Program,
    op: str,
    x: View,
    axes: Sequence[int],
    out: View,
    divisor: float | None,
    centres: View | None = None,
) -> None:
    """Axes that lie apart are reduced in stages, with unrounded results between them."""
    dtype = x.spec.dtype
    # A partial product could leave the range, which only a single kernel can make good.
    stage = None if op == "prod" and dtype.is_float else _first_stage(x, axes)
    if stage is None:
        x, layout = _arranged(program, x, axes, ordered=False, takes_columns=lambda *_: True)
        operands = [x, out, centres] if centres else [x, out]
        program.step(_kernel_for(layout), operands, op=op, dtype=dtype, divisor=divisor, **layout)
        return
    first, layout = stage
    adds = dtype.is_float and op not in ("max", "min")
    kept = dtypes.accumulator(dtype) if adds else out.spec.dtype
    shape = x.spec.shape
    partials = program.buffer(
        x.spec.like([1 if a in first else n for a, n in enumerate(shape)], kept)
    )
    operands = [x, partials]
    if centres:
        one_each = centres.spec.like([1 if a in axes else n for a, n in enumerate(shape)])
        operands.append(program.buffer(partials.spec))
        program.copy(centres.viewed_as(one_each.broadcast_to(partials.spec.shape)), operands[-1])
    begun = "unrounded_var" if centres else "unrounded_mean" if adds else op
    program.step(_kernel_for(layout), operands, op=begun, dtype=dtype, divisor=None, **layout)
    totals = out if out.spec.dtype is kept else program.buffer(out.spec.like(dtype=kept))
    _reduce(program, "sum" if adds else op, partials, axes, totals, divisor)
    if totals is not out:
        program.elementwise("cast", [totals], out)


def _terms(call: Call) -> int:
    return call.operands[0].size // call.output.size


@planner(["sum", "mean", "prod", "max", "min"], dtypes.ALL)
def reduction(program: Program) -> Kernel:
    call, (x,) = program.call, program.inputs
    out = program.buffer(call.output)
    divisor = _terms(call) if call.op == "mean" else None
    _reduce(program, call.op, x, call.attributes["axes"], out, divisor)
    return program.finish(out)


@planner(["argmax", "argmin"], dtypes.ALL)
def location(program: Program) -> Kernel:
    call, (x,) = program.call, program.inputs
    axes = call.attributes["axes"]
    x, layout = _arranged(program, x, axes, ordered=True, takes_columns=_locates_in_columns)
    out = program.buffer(call.output)
    program.step(_kernel_for(layout, "locate"), [x, out], op=call.op, dtype=call.dtype, **layout)
    return program.finish(out)


@planner("var", dtypes.FLOATS)
def variance(program: Program) -> Kernel:
    call, (x,) = program.call, program.inputs
    axes = call.attributes["axes"]
    if _first_stage(x, axes) is None:  # If both passes need a copy, they share it.
        x, _ = _arranged(program, x, axes, ordered=False, takes_columns=lambda *_: True)
        axes = range(x.spec.ndim - len(axes), x.spec.ndim)
    means = program.buffer(call.output.like(dtype=dtypes.accumulator(call.dtype)))
    out = program.buffer(call.output)
    freedom = _terms(call) - call.attributes["correction"]
    _reduce(program, "unrounded_mean", x, axes, means, _terms(call))
    _reduce(program, "var", x, axes, out, freedom if freedom > 0 else math.nan, means)
    return program.finish(out)


@planner("logsumexp", dtypes.FLOATS)
def logsumexp(program: Program) -> Kernel:
    (x,), axes = program.inputs, program.call.attributes["axes"]
    x, layout = _arranged(program, x, axes, ordered=False, takes_columns=lambda *_: False)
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
