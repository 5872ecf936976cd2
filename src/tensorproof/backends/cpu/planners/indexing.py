"""Gathering and scattering."""

import math

from tensorproof.backends.cpu.program import Program, planner
from tensorproof.backends.planning import (
    View,
    loops_over,
    split_innermost,
)
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel
from tensorproof.kernels.rules import replace_axis
from tensorproof.kernels.spec import merge_axes

# Rows much longer than this are better shared out in pieces, and are streams anyway.
_LONGEST_ROW_BYTES = 1 << 16
# A table that a core can cache gains nothing from prefetching.
_CACHED_TABLE_BYTES = 1 << 21


def _gather(program: Program, x: View, index: View, out: View, axis: int) -> None:
    """`x` and `index` have the shape of `out`, and `x` stands still along the indexed axis."""
    source, given = program.call.operands
    loops = loops_over(out.spec.shape, x.spec, index.spec)
    rows, width, (source_step, index_step) = split_innermost(loops, 2)
    program.step(
        "gather",
        [x, index, out],
        dtype=x.spec.dtype,
        rows=rows,
        width=width,
        source_step=source_step,
        index_step=index_step,
        shift=source.strides[axis],
        size=source.shape[axis],
        is_signed=given.dtype in dtypes.SIGNED,
    )


def _in_64_bits(program: Program, index: View) -> View:
    if index.spec.dtype.itemsize == 8:
        return index
    wide = program.buffer(index.spec.like(dtype=dtypes.int64))
    program.elementwise("cast", [index], wide)
    return wide


@planner("index_select", dtypes.ALL)
def index_select(program: Program) -> Kernel:
    x, index = program.inputs
    axis = program.call.attributes["axis"]
    shape, strides, itemsize = x.spec.shape, x.spec.strides, x.spec.dtype.itemsize
    out = program.buffer(program.call.output)

    rest, outer, (outer_step,) = split_innermost(merge_axes(shape[:axis], [strides]), 1)
    row = x.spec.view(shape[axis + 1 :], strides[axis + 1 :])
    if not rest and row.is_dense and row.size > 1 and row.nbytes <= _LONGEST_ROW_BYTES:
        program.step(
            "gather_rows",
            [x, program.indices(index, shape[axis]), out],
            outer=outer,
            count=index.spec.size,
            bytes=row.nbytes,
            outer_step=outer_step * itemsize,
            shift=strides[axis] * itemsize,
            is_large=x.spec.nbytes > _CACHED_TABLE_BYTES,
        )
    else:
        index = _in_64_bits(program, index)
        spread_x = x.spec.view(out.spec.shape, replace_axis(strides, axis, *[0] * index.spec.ndim))
        index_strides = replace_axis((0,) * x.spec.ndim, axis, *index.spec.strides)
        spread_index = index.spec.view(out.spec.shape, index_strides)
        _gather(program, x.viewed_as(spread_x), index.viewed_as(spread_index), out, axis)
    return program.finish(out)


@planner("take_along_axis", dtypes.ALL)
def take_along_axis(program: Program) -> Kernel:
    x, index = program.inputs
    axis = program.call.attributes["axis"]
    index = _in_64_bits(program, index)
    out = program.buffer(program.call.output)
    spread_x = x.viewed_as(x.spec.view(out.spec.shape, replace_axis(x.spec.strides, axis, 0)))
    spread_index = index.viewed_as(index.spec.broadcast_to(out.spec.shape))
    _gather(program, spread_x, spread_index, out, axis)
    return program.finish(out)


@planner("one_hot", dtypes.ALL)
def one_hot(program: Program) -> Kernel:
    out = program.buffer(program.call.output)
    classes = out.spec.shape[-1]
    index = program.indices(program.inputs[0], classes)
    program.step(
        "one_hot", [index, out], dtype=out.spec.dtype, rows=index.spec.size, classes=classes
    )
    return program.finish(out)


@planner("index_add", dtypes.NUMERIC)
@planner("index_select_backward", dtypes.FLOATS)
def index_add(program: Program) -> Kernel:
    call, named = program.call, program.named
    axis, shape, dtype = call.attributes["axis"], call.output.shape, call.dtype
    x, values = named.get("x"), named.get("values") or named["gradient"]
    index = program.indices(named["index"], shape[axis])
    totals = out = program.buffer(call.output)
    if dtype.is_float and dtype.itemsize == 2:
        program.note(f"accumulates in a float32 copy of {call.output}")
        totals = program.buffer(call.output.like(dtype=dtypes.float32))
        if x:
            program.elementwise("cast", [x], totals)
    elif x:
        program.copy(x, totals)
    program.step(
        "scatter_add",
        [program.dense(values), index, totals],
        dtype=dtype,
        outer=math.prod(shape[:axis]),
        size=shape[axis],
        count=index.spec.size,
        width=math.prod(shape[axis + 1 :]),
        clears=x is None,
    )
    if totals is not out:
        program.elementwise("cast", [totals], out)
    return program.finish(out)
