"""Attention, by tiles of queries or, for few queries, by parts of the keys."""

import math
from collections.abc import Sequence

from tensorproof.backends.cuda.arguments import Struct, ceil_div, divisor
from tensorproof.backends.cuda.catalog import DECODING_PACKS
from tensorproof.backends.cuda.dtype_codes import BOOL_CODE, float_code, integer_code
from tensorproof.backends.cuda.launch_shapes import FILLING_BLOCKS, WARP, pack_of, power_of_two
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.backends.planning import View
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel

# As in the attention kernels.
_THREADS = 128
_BAND = 64
_PACKS_IN_FLIGHT = 4

# With more, reading the keys once for each query costs more than a mostly empty tile.
_MOST_FEW_QUERIES = 8
# Joining parts takes a launch, which is worth this many of a block's rounds over the keys.
_MOST_ROUNDS_UNSPLIT = 8
_MOST_PARTS = 64


def _optional(program: Program) -> list[View | None]:
    return [program.named.get(name) for name in ("mask", "key_length", "sinks")]


def _described(program: Program, operands: Sequence[View]) -> Struct:
    """The `Attention` of attention.cuh."""
    q, k, v = (view.spec for view in operands)
    mask, lengths, sinks = _optional(program)
    attributes = program.call.attributes
    cap = attributes["softcap"]
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = q.shape, v.shape
    return (
        *(divisor(heads), divisor(heads // key_heads), queries, keys, width, value_width),
        *(attributes["causal"], attributes["window"] or keys, float(attributes["scale"])),
        (cap, 1 / cap) if cap else (0.0, 0.0),
        *(q.strides, k.strides, v.strides),
        mask.spec.broadcast_to((batch, heads, queries, keys)).strides if mask else (0,) * 4,
        BOOL_CODE if not mask or mask.spec.dtype is dtypes.bool_ else float_code(mask.spec.dtype),
        integer_code(lengths.spec.dtype) if lengths else 0,
        float_code(sinks.spec.dtype) if sinks else 0,
        *(view.spec.strides[0] if view else 0 for view in (lengths, sinks)),
    )


def _tiles_for(lines: int, dtype: dtypes.DType) -> int:
    return ceil_div(lines, 32 if dtype is dtypes.float64 else 64)


@planner("attention", dtypes.FLOATS)
def attention(program: Program) -> Kernel | Decline:
    call = program.call
    if call.output.size == 0:
        return Decline("the result is empty")
    out = program.buffer(call.output)
    inputs = [*program.inputs[:3], *_optional(program)]
    widest = max(call.operands[0].shape[3], call.output.shape[3])
    packs = power_of_two(ceil_div(widest, pack_of(call.operands[1].dtype)))
    if call.output.shape[2] <= _MOST_FEW_QUERIES and packs <= WARP * max(DECODING_PACKS):
        _decode(program, out, inputs, packs)
    else:
        _tiles(program, out, inputs)
    return program.finish(out)


def _tiles(program: Program, out: View, inputs: list[View | None]) -> None:
    dtype, (batch, heads, queries, value_width) = out.spec.dtype, out.spec.shape
    bands = 1 if value_width <= _BAND else 2
    query_tiles = _tiles_for(queries, dtype)
    value_tiles = ceil_div(value_width, bands * _BAND)
    program.launch(
        ("attention_tiles", dtype, program.call.operands[1].dtype, bands),
        batch * heads * query_tiles * value_tiles,
        [out, *inputs],
        *(_described(program, program.inputs[:3]), divisor(query_tiles), divisor(value_tiles)),
        threads=_THREADS,
        checks_indices=True,
    )


def _decode(program: Program, out: View, inputs: list[View | None], packs: int) -> None:
    """`packs` is a power of two that holds a key, or a value."""
    dtype, (batch, heads, queries, value_width) = out.spec.dtype, out.spec.shape
    rows, k, group_size = batch * heads * queries, program.call.operands[1], min(packs, WARP)
    keys = program.call.attributes["window"] or k.shape[2]
    rounds = ceil_div(keys, _PACKS_IN_FLIGHT * _THREADS // packs)
    parts, partials, sums = 1, None, None
    if rounds > _MOST_ROUNDS_UNSPLIT and rows < FILLING_BLOCKS:
        parts = min(ceil_div(FILLING_BLOCKS, rows), rounds // 2, _MOST_PARTS)
        wide = dtypes.accumulator(dtype)
        partials, sums = (program.scratch(wide, rows, parts, n) for n in (value_width, 2))
    program.launch(
        ("attention_decode", dtype, k.dtype, packs // group_size),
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
    if not all(spec.size for spec in call.operands):
        return Decline("an operand is empty")
    gradient, q, k, v = (program.converted(view, wide) for view in program.inputs[:4])
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = q.spec.shape, v.spec.shape
    summaries = program.scratch(wide, batch, heads, queries, 3)
    mask, lengths, sinks = _optional(program)
    inputs = [summaries, gradient, q, k, v, mask, lengths]
    described = _described(program, (q, k, v)), gradient.spec.strides

    def launch(kernel: str, pointers: list[View | None], repeats: int, *grid: int) -> None:
        program.launch(
            (kernel, wide),
            repeats * math.prod(grid),
            pointers,
            *(*described, *map(divisor, grid)),
            threads=_THREADS,
            checks_indices=True,
        )

    outputs = [program.buffer(spec) for spec in call.outputs]
    query_tiles, key_tiles = _tiles_for(queries, wide), _tiles_for(keys, wide)
    bands, key_bands = ceil_div(width, _BAND), ceil_div(max(width, value_width), _BAND)
    with program.writing_as(wide, *outputs) as targets:
        launch("attention_summaries", [*inputs, sinks], batch * heads, query_tiles)
        launch("attention_query_gradient", [targets[0], *inputs], batch * heads, query_tiles, bands)
        launch(
            "attention_key_gradients",
            [*targets[1:3], *inputs],
            batch,
            key_tiles,
            key_bands,
            key_heads,
        )
        if sinks:
            sizes = described[0], batch * queries, divisor(queries)
            program.launch(
                ("attention_sink_gradient", wide), heads, [targets[3], summaries, sinks], *sizes
            )
    return program.finish(*outputs)
