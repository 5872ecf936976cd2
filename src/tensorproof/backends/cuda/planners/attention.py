"""Attention, by tiles of queries or, for few queries, by parts of the keys."""

import math
from collections.abc import Sequence

from tensorproof.backends.cuda.arguments import Struct, ceil_div, divisor
from tensorproof.backends.cuda.dtype_codes import BOOL_CODE, float_code, integer_code
from tensorproof.backends.cuda.launch_shapes import FILLING_BLOCKS, WARP, pack_of, power_of_two
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.backends.planning import View
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel

# As in the attention kernels.
_THREADS = 128
_BAND = 64
_KEYS_IN_FLIGHT = 4

# With more, reading the keys once for each query costs more than a mostly empty tile.
_MOST_FEW_QUERIES = 8
# Joining parts takes a launch, which is worth this many of a block's rounds over the keys.
_MOST_ROUNDS_UNSPLIT = 8
_MOST_PARTS = 64


def _described(program: Program, operands: Sequence[View]) -> Struct:
    """The `Attention` of attention.cuh."""
    q, k, v = (view.spec for view in operands)
    mask, lengths = program.named.get("mask"), program.named.get("key_length")
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = q.shape, v.shape
    return (
        *(divisor(heads), divisor(heads // key_heads), queries, keys, width, value_width),
        *(program.call.attributes["causal"], float(program.call.attributes["scale"])),
        *(q.strides, k.strides, v.strides),
        mask.spec.broadcast_to((batch, heads, queries, keys)).strides if mask else (0,) * 4,
        BOOL_CODE if not mask or mask.spec.dtype is dtypes.bool_ else float_code(mask.spec.dtype),
        (integer_code(lengths.spec.dtype), lengths.spec.strides[0]) if lengths else (0, 0),
    )


def _tiles_for(lines: int, dtype: dtypes.DType) -> int:
    return ceil_div(lines, 32 if dtype is dtypes.float64 else 64)


@planner("attention", dtypes.FLOATS)
def attention(program: Program) -> Kernel | Decline:
    call = program.call
    if call.attributes["window"] or call.attributes["softcap"] or "sinks" in call.names:
        return Decline("the kernels take no window, cap or sinks")
    if call.operands[2].dtype is not call.dtype:
        return Decline("the kernels take keys of the queries' dtype")
    if call.output.size == 0:
        return Decline("the result is empty")
    out = program.buffer(call.output)
    inputs = [*program.inputs[:3], program.named.get("mask"), program.named.get("key_length")]
    widest = max(call.operands[0].shape[3], call.output.shape[3])
    group_size = power_of_two(ceil_div(widest, pack_of(call.dtype)))
    if call.output.shape[2] <= _MOST_FEW_QUERIES and group_size <= WARP:
        _decode(program, out, inputs, group_size)
    else:
        _tiles(program, out, inputs)
    return program.finish(out)


def _tiles(program: Program, out: View, inputs: list[View | None]) -> None:
    dtype, (batch, heads, queries, value_width) = out.spec.dtype, out.spec.shape
    bands = 1 if value_width <= _BAND else 2
    query_tiles = _tiles_for(queries, dtype)
    value_tiles = ceil_div(value_width, bands * _BAND)
    program.launch(
        ("attention_tiles", dtype, bands),
        batch * heads * query_tiles * value_tiles,
        [out, *inputs],
        *(_described(program, program.inputs[:3]), divisor(query_tiles), divisor(value_tiles)),
        threads=_THREADS,
        checks_indices=True,
    )


def _decode(program: Program, out: View, inputs: list[View | None], group_size: int) -> None:
    dtype, (batch, heads, queries, value_width) = out.spec.dtype, out.spec.shape
    rows, keys = batch * heads * queries, program.call.operands[1].shape[2]
    rounds = ceil_div(keys, _KEYS_IN_FLIGHT * _THREADS // group_size)
    parts, partials, sums = 1, None, None
    if rounds > _MOST_ROUNDS_UNSPLIT and rows < FILLING_BLOCKS:
        parts = min(ceil_div(FILLING_BLOCKS, rows), rounds // 2, _MOST_PARTS)
        wide = dtypes.accumulator(dtype)
        partials, sums = (program.scratch(wide, rows, parts, n) for n in (value_width, 2))
    program.launch(
        ("attention_decode", dtype),
        rows * parts,
        [out, partials, sums, *inputs],
        *(_described(program, program.inputs[:3]), group_size, divisor(queries), divisor(parts)),
        threads=_THREADS,
        checks_indices=True,
    )
    if parts > 1:
        joining, sizes = ("attention_join", dtype), (rows, parts, divisor(value_width))
        program.launch_threads(joining, out.spec.size, [out, partials, sums], *sizes)


@planner("attention_backward", dtypes.FLOATS)
def attention_backward(program: Program) -> Kernel | Decline:
    """16-bit operands are widened first, which costs little beside the products."""
    call, wide = program.call, dtypes.accumulator(program.call.dtype)
    if call.attributes["window"] or call.attributes["softcap"] or "sinks" in call.names:
        return Decline("the kernels take no window, cap or sinks")
    if call.operands[2].dtype is not call.dtype:
        return Decline("the kernels take keys of the queries' dtype")
    if not all(spec.size for spec in call.operands):
        return Decline("an operand is empty")
    gradient, q, k, v = (program.converted(view, wide) for view in program.inputs[:4])
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = q.spec.shape, v.spec.shape
    summaries = program.scratch(wide, batch, heads, queries, 3)
    inputs = [summaries, gradient, q, k, v, *map(program.named.get, ("mask", "key_length"))]
    described = _described(program, (q, k, v)), gradient.spec.strides

    def launch(kernel: str, targets: list[View], repeats: int, *grid: int) -> None:
        program.launch(
            (kernel, wide),
            repeats * math.prod(grid),
            [*targets, *inputs],
            *(*described, *map(divisor, grid)),
            threads=_THREADS,
            checks_indices=True,
        )

    outputs = [program.buffer(spec) for spec in call.outputs]
    query_tiles, key_tiles = _tiles_for(queries, wide), _tiles_for(keys, wide)
    bands, key_bands = ceil_div(width, _BAND), ceil_div(max(width, value_width), _BAND)
    with program.writing_as(wide, *outputs) as targets:
        launch("attention_summaries", [], batch * heads, query_tiles)
        launch("attention_query_gradient", targets[:1], batch * heads, query_tiles, bands)
        launch("attention_key_gradients", targets[1:], batch, key_tiles, key_bands, key_heads)
    return program.finish(*outputs)
