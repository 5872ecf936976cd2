"""Products with, and rows of, quantized matrices."""

from collections.abc import Callable
from functools import partial

from tensorproof.backends.cuda import cublas
from tensorproof.backends.cuda.arguments import Struct, ceil_div, divisor, strided_indexer
from tensorproof.backends.cuda.catalog import FEW_QUANTIZED_ROWS
from tensorproof.backends.cuda.dtype_codes import float_code, integer_code
from tensorproof.backends.cuda.planners.indexing import checked_indices
from tensorproof.backends.cuda.planners.matmul import Tiling, multiply_by_tiles
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.backends.planning import View, loops_over
from tensorproof.backends.products import describe_product
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel

# Expanding a weight and reading it back moves 8 bytes, which is worth several passes over its code.
MOST_FEW_ROWS = 32
# The weights that are held as floats at a time. Fewer would leave cuBLAS too few tiles.
_WEIGHTS_AT_ONCE = 1 << 23


def _operands(program: Program) -> list[View | None]:
    return [program.named.get(name) for name in ("codes", "scales", "biases")]


def _quantized_matrix(program: Program) -> Struct:
    """The `QuantizedMatrix` of quantized_rows.cu."""
    bits, group = program.call.attributes["bits"], program.call.attributes["group"]
    encoders = integer_code, float_code, float_code
    layouts: list[Struct] = [
        (code(v.spec.dtype), *v.spec.strides) if v else (0, 0, 0)
        for code, v in zip(encoders, _operands(program), strict=True)
    ]
    return bits, group.bit_length() - 1, program.named["codes"].spec.shape[0], *layouts


@planner("quantized_select", dtypes.FLOATS)
def quantized_select(program: Program) -> Kernel:
    call, (index, codes, *_) = program.call, program.inputs
    out, chosen, depth = program.buffer(call.output), index.spec, call.output.shape[-1]
    if out.spec.size == 0:
        checked_indices(program, index, codes.spec.shape[0])
        return program.finish(out)
    program.launch_threads(
        ("quantized_select", call.attributes["accumulator"]),
        out.spec.size // 4,
        [out, index, *_operands(program)],
        *(_quantized_matrix(program), float_code(out.spec.dtype), integer_code(chosen.dtype)),
        *(chosen.size, divisor(depth // 4)),
        strided_indexer(loops_over(chosen.shape, chosen)),
        checks_indices=True,
    )
    return program.finish(out)


@planner("quantized_matmul", dtypes.FLOATS)
def quantized_matmul(program: Program) -> Kernel | Decline:
    call, x, wide = program.call, program.inputs[0], program.call.attributes["accumulator"]
    if x.spec.size == 0:
        return Decline("there are no terms")
    rows, out = x.spec.size // x.spec.shape[-1], program.buffer(call.output)
    if max(rows, x.spec.shape[-1], out.spec.shape[-1]) > cublas.MAX_SIZE:
        return Decline("cuBLAS's sizes are 32-bit")
    if call.attributes["activation_bits"]:
        x = fake_quantized(program, program.dense(program.converted(x, wide)))
    if rows <= MOST_FEW_ROWS and wide is dtypes.float32:
        _stream_codes(program, x, rows, out)
    else:
        with program.writing_as(wide, out) as (target,):
            x = program.dense(program.converted(x, wide))
            multiply_expanded(program, x, target, partial(_expand, program))
    return program.finish(out)


def fake_quantized(program: Program, x: View) -> View:
    rounded, size = program.buffer(x.spec), x.spec.size
    instance = "fake_quantize", x.spec.dtype
    threads_per_group = program.call.attributes["group"] // 4
    program.launch_threads(instance, size // 4, [rounded, x], size, threads_per_group)
    return rounded


def few_rows_tiling(program: Program, rows: int) -> Tiling:
    scales, biases = (view and program.dense(view) for view in _operands(program)[1:])
    height = next(n for n in FEW_QUANTIZED_ROWS if n >= min(rows, FEW_QUANTIZED_ROWS[-1]))
    group_shift = program.call.attributes["group"].bit_length() - 1
    return Tiling(
        ("quantized_dot", program.call.attributes["bits"], height),
        threads=128,
        rows=height,
        columns=16,
        shortest_part=4096,
        more_pointers=(scales, biases),
        more_values=(float_code(program.named["scales"].spec.dtype), group_shift),
    )


def _stream_codes(program: Program, x: View, rows: int, out: View) -> None:
    codes, tiling = program.dense(program.named["codes"]), few_rows_tiling(program, rows)
    as_weights = codes.viewed_as(codes.spec.view((x.spec.shape[-1], out.spec.shape[-1]), (0, 0)))
    multiply_by_tiles(program, describe_product(x, as_weights, out), tiling, out)


def _expand(program: Program, weights: View, first: int, count: int) -> None:
    depth = weights.spec.shape[-1]
    program.launch_threads(
        ("quantized_expand", weights.spec.dtype),
        count * depth // 4,
        [weights, *_operands(program)],
        *(_quantized_matrix(program), first, count, divisor(depth // 4)),
    )


def multiply_expanded(
    program: Program, x: View, out: View, expand: Callable[[View, int, int], None]
) -> None:
    """In cuBLAS. `expand(weights, first, count)` writes some rows of the matrix as floats."""
    wide, depth, columns = x.spec.dtype, x.spec.shape[-1], out.spec.shape[-1]
    at_once = min(columns, 128 * ceil_div(_WEIGHTS_AT_ONCE, 128 * depth))
    weights = program.scratch(wide, at_once, depth)
    program.note(f"expands the weights into {weights.spec}, a part at a time")
    for first in range(0, columns, at_once):
        count = min(at_once, columns - first)
        expand(weights, first, count)
        run = program.gpu.blas.gemm(
            transpose_a=False,
            transpose_b=True,
            m=x.spec.size // depth,
            n=count,
            k=depth,
            lda=depth,
            ldb=depth,
            ldc=columns,
            stride_a=0,
            stride_b=0,
            stride_c=0,
            batches=1,
            dtype=wide.name,
            out_dtype=wide.name,
        )
        part = out.part((*out.spec.shape[:-1], count), first)
        program.library_call("cublas", run, [x, weights, part])
