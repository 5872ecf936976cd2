"""Products by experts: the matmul kernels, on batches that the device itself finds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tensorproof.backends.cuda import cublas
from tensorproof.backends.cuda.arguments import Struct, ceil_div, strided_indexer
from tensorproof.backends.cuda.planners import blocks, matmul, quantized
from tensorproof.backends.cuda.planners.indexing import checked_indices, gather_rows
from tensorproof.backends.cuda.planners.matmul import Tiling, multiply_by_tiles
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.backends.planning import View, loops_over
from tensorproof.backends.products import Matrix, Product
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel

# Past this many, a square tile is full.
_MOST_FEW_ROWS = 64
# Past this many for each expert on average, cuBLAS repays the padding and the copies of the body.
_MOST_ROWS_WITHOUT_CUBLAS = 128
_EMPTY = Decline("there are no terms")
_GROUP_FIELDS = 4


def _is_empty(program: Program) -> bool:
    return any(spec.size == 0 for spec in program.call.operands)


def _load(program: Program, num_experts: int) -> int:
    return ceil_div(program.named["experts"].spec.size, num_experts)


def _as_rows(program: Program, x: View) -> View:
    x, depth = program.dense(x), x.spec.shape[-1]
    return x.viewed_as(x.spec.like((x.spec.size // depth, depth)))


def _by_experts(
    program: Program,
    x: View,
    b: Matrix,
    num_experts: int,
    expert_step: int,
    tiling_for: Callable[[int], Tiling],
) -> Kernel:
    """`tiling_for` takes the rows that a busy expert may be expected to get."""
    experts, result = program.named["experts"], program.buffer(program.call.output)
    x, out, load = _as_rows(program, x), _as_rows(program, result), _load(program, num_experts)
    (count, columns), (x_rows, depth) = out.spec.shape, x.spec.shape
    # Until choices outnumber the experts, few share one, and sorting would only add launches.
    tiling = tiling_for(1 if load == 1 else 2 * load)
    height = tiling.rows
    batches = count if load == 1 else (count + num_experts * (height - 1)) // height
    groups = program.scratch(dtypes.int64, batches, _GROUP_FIELDS)
    sizes = count, count // x_rows, num_experts, height, batches
    routing: Struct = *sizes, depth, expert_step, columns

    def multiply(a: View, c: View) -> None:
        matrices = Matrix(a, depth, 1), b, Matrix(c, columns, 1)
        product = Product([(batches, (0, 0, 0))], *matrices, height, columns, depth)
        multiply_by_tiles(program, product, tiling, c, groups)

    if load == 1:
        indexer = strided_indexer(loops_over(experts.spec.shape, experts.spec))
        instance = "group_singly", experts.spec.dtype
        program.launch_threads(
            instance, count, [groups, experts], routing, indexer, checks_indices=True
        )
        multiply(x, out)
        return program.finish(result)
    checked = checked_indices(program, experts, num_experts)
    loads, places, sources = (program.scratch(dtypes.int64, n) for n in (num_experts, count, count))
    program.launch(("count_choices", dtypes.uint64), num_experts, [loads, checked], routing)
    tables = [groups, places, sources, loads, checked]
    program.launch(("group_choices", dtypes.uint64), num_experts, tables, routing)
    sorted_x, sorted_out = program.scratch(x.spec.dtype, count, depth), program.buffer(out.spec)
    gather_rows(program, sorted_x, x, sources)
    multiply(sorted_x, sorted_out)
    gather_rows(program, out, sorted_out, places)
    return program.finish(result)


@planner("expert_matmul", dtypes.FLOATS)
def expert_matmul(program: Program) -> Kernel | Decline:
    if _is_empty(program):
        return _EMPTY
    (x, weights, _), accumulator = program.inputs, program.call.attributes["accumulator"]
    (num_experts, columns, depth), (step, across, down) = weights.spec.shape, weights.spec.strides
    is_uniform = x.spec.dtype is weights.spec.dtype
    if is_uniform and _load(program, num_experts) > _MOST_ROWS_WITHOUT_CUBLAS:
        return Decline("with so many rows for each expert, the body's batches in cuBLAS do better")
    # An axis of one element is as good as dense.
    b = Matrix(weights, down if depth > 1 else 1, across if columns > 1 else 1)
    product = Product([], b, b, b, 1, columns, depth)

    def tiling_for(rows: int) -> Tiling:
        few = matmul.few_rows_tiling(replace(product, rows=rows), accumulator)
        return few if few and rows <= _MOST_FEW_ROWS else matmul.square_tiling(accumulator)

    return _by_experts(program, x, b, num_experts, step, tiling_for)


@planner(["quantized_expert_matmul", "block_expert_matmul"], dtypes.FLOATS)
def quantized_expert_matmul(program: Program) -> Kernel | Decline:
    call, x = program.call, program.inputs[0]
    depth, columns = x.spec.shape[-1], call.output.shape[-1]
    if _is_empty(program):
        return _EMPTY
    if call.attributes["accumulator"] is dtypes.float64:
        return Decline("the kernels that read codes compute in float32")
    if depth > cublas.MAX_SIZE:
        return Decline("a place in a row is 32-bit")
    if call.attributes["activation_bits"]:
        if depth % call.attributes["group"]:
            return Decline("the last group of activations is short")
        x = quantized.fake_quantized(program, program.dense(program.converted(x, dtypes.float32)))
    if call.op == "block_expert_matmul":
        codes, scales = blocks.operands_of(program)
        tiling_for = partial(blocks.few_rows_tiling, program, blocks=codes, scales=scales)
    else:
        codes = program.dense(program.named["codes"])
        tiling_for = partial(quantized.few_rows_tiling, program)
    # These kernels count a place in the matrix in weights.
    b, num_experts = Matrix(codes, 0, 0), call.attributes["num_experts"]
    return _by_experts(program, x, b, num_experts, columns * depth, tiling_for)
