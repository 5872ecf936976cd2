"""Products with, and rows of, matrices of stored blocks."""

from tensorproof.backends.cuda import cublas
from tensorproof.backends.cuda.arguments import Struct, ceil_div, divisor, strided_indexer
from tensorproof.backends.cuda.catalog import FEW_QUANTIZED_ROWS
from tensorproof.backends.cuda.dtype_codes import float_code, integer_code
from tensorproof.backends.cuda.planners.indexing import checked_indices
from tensorproof.backends.cuda.planners.matmul import Tiling, multiply_by_tiles
from tensorproof.backends.cuda.planners.quantized import (
    MOST_FEW_ROWS,
    fake_quantized,
    multiply_expanded,
)
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.backends.planning import View, loops_over
from tensorproof.backends.products import describe_product
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel
from tensorproof.kernels.ops.block_formats import FORMATS

_RUN = 16


def _format_code(program: Program) -> int:
    return list(FORMATS).index(program.call.attributes["format"])


def _block_matrix(depth: int, blocks: View, scales: View | None) -> Struct:
    """The `BlockMatrix` of blocks.cuh."""
    if scales is None:
        return depth, blocks.spec.strides[0], 0, 0
    scales_down = scales.spec.strides[0] * scales.spec.dtype.itemsize
    return depth, blocks.spec.strides[0], scales_down, scales.spec.shape[1]


def _has_dense_rows(view: View) -> bool:
    return view.spec.shape[1] <= 1 or view.spec.strides[1] == 1


def operands_of(program: Program) -> tuple[View, View | None]:
    blocks, *scales = (
        view if _has_dense_rows(view) else program.dense(view)
        for name in ("blocks", "scales")
        if (view := program.named.get(name))
    )
    return blocks, next(iter(scales), None)


@planner("block_select", dtypes.FLOATS)
def block_select(program: Program) -> Kernel | Decline:
    call, (index, *matrix) = program.call, program.inputs
    out, chosen, depth = program.buffer(call.output), index.spec, call.output.shape[-1]
    if out.spec.size == 0:
        checked_indices(program, index, matrix[0].spec.shape[0])
        return program.finish(out)
    if not all(map(_has_dense_rows, matrix)):
        return Decline("the rows are not dense, and the body copies only those that it selects")
    if depth > cublas.MAX_SIZE:
        return Decline("a place in a row is 32-bit")
    (blocks, scales), runs = operands_of(program), ceil_div(depth, _RUN)
    program.launch_threads(
        ("block_select", call.attributes["accumulator"]),
        chosen.size * runs,
        [out, index, blocks, scales],
        *(_block_matrix(depth, blocks, scales), _format_code(program), blocks.spec.shape[0]),
        *(float_code(out.spec.dtype), integer_code(chosen.dtype), chosen.size, divisor(runs)),
        strided_indexer(loops_over(chosen.shape, chosen)),
        checks_indices=True,
    )
    return program.finish(out)


@planner("block_matmul", dtypes.FLOATS)
def block_matmul(program: Program) -> Kernel | Decline:
    call, x, wide = program.call, program.inputs[0], program.call.attributes["accumulator"]
    if x.spec.size == 0:
        return Decline("there are no terms")
    depth, out = x.spec.shape[-1], program.buffer(call.output)
    rows = x.spec.size // depth
    if max(rows, depth, out.spec.shape[-1]) > cublas.MAX_SIZE:
        return Decline("cuBLAS's sizes are 32-bit")
    if call.attributes["activation_bits"]:
        if depth % call.attributes["group"]:
            return Decline("the last group of activations is short")
        x = fake_quantized(program, program.dense(program.converted(x, wide)))
    blocks, scales = operands_of(program)
    if rows <= MOST_FEW_ROWS and wide is dtypes.float32:
        as_weights = blocks.viewed_as(blocks.spec.view((depth, out.spec.shape[-1]), (0, 0)))
        tiling = few_rows_tiling(program, rows, blocks, scales)
        multiply_by_tiles(program, describe_product(x, as_weights, out), tiling, out)
        return program.finish(out)

    def expand(weights: View, first: int, count: int) -> None:
        runs = ceil_div(depth, _RUN)
        program.launch_threads(
            ("block_expand", wide),
            count * runs,
            [weights, blocks, scales],
            *(_block_matrix(depth, blocks, scales), _format_code(program)),
            *(first, count, divisor(runs)),
        )

    with program.writing_as(wide, out) as (target,):
        multiply_expanded(program, program.dense(program.converted(x, wide)), target, expand)
    return program.finish(out)


def few_rows_tiling(program: Program, rows: int, blocks: View, scales: View | None) -> Tiling:
    height = next(n for n in FEW_QUANTIZED_ROWS if n >= min(rows, FEW_QUANTIZED_ROWS[-1]))
    return Tiling(
        ("block_dot", _format_code(program), height),
        threads=128,
        rows=height,
        columns=16,
        shortest_part=4096,
        more_pointers=(scales,),
        more_values=(_block_matrix(program.named["x"].spec.shape[-1], blocks, scales),),
    )
