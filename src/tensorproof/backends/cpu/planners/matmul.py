"""Choosing a matmul kernel by the shapes and the strides."""

from dataclasses import replace
from typing import NamedTuple

from tensorproof.backends.cpu import _native
from tensorproof.backends.cpu.program import Program, instruction_set_of, planner
from tensorproof.backends.planning import Loops, View
from tensorproof.backends.products import Matrix, Product, describe_product
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel
from tensorproof.kernels.dtypes import DType

# Each of so many rows has the bits that it has alone, on which speculative decoding relies.
_MOST_ROWS_AS_ONE = 8
# A shorter row does not earn back its fold, and a longer one outgrows the caches.
_DECODING_DEPTHS = range(128, 2**17)
_FEWEST_DECODING_COLUMNS = 16
# Up to here, packing b would cost more than the tiles that read it in place lose.
_MOST_FEW_ROWS = 16
# A dot product pays for a fold across its lanes, which a short one does not earn back.
_SHORTEST_DOT_PER_ROW = 16
_MOST_TINY_TERMS = 40
# An output with no longer side has too few pieces for the threads, so the depth is cut instead.
_LONGEST_SIDE_OF_A_CUT = 128
_MOST_CUTS = 32
_ROWS_IN_A_VECTOR = 16


class _Streaming(NamedTuple):
    """A kernel that lays rows across the lanes, and the sizes at which it beats the others."""

    kernel: str
    rows: range
    least_side: int
    most_terms: int  # of a, which must stay in the second-level cache


_STREAMING = _Streaming("matmul_streamed", range(13, 65), 512, 1 << 17)
_STREAMING_PAIRS = _Streaming("matmul_streamed_pairs", range(9, 65), 192, 1 << 18)


def _streams_one_run(product: Product) -> bool:
    return (
        product.rows <= _MOST_ROWS_AS_ONE
        and not product.batches
        and (product.b.down, product.b.across) == (1, product.depth)
        and product.depth in _DECODING_DEPTHS
        and product.columns >= _FEWEST_DECODING_COLUMNS
    )


def _takes_pairs(product: Product, accumulator: DType) -> bool:
    a, b = product.a, product.b
    return (
        a.view.spec.dtype is b.view.spec.dtype is dtypes.bfloat16
        and accumulator is dtypes.float32
        and 1 in (a.down, a.across)
        and 1 in (b.down, b.across)
        and instruction_set_of(product.c.view.spec.device) == "avx512"
        and _native.has_fast_bfloat16_pairs()
    )


def _streaming_kernel(product: Product, accumulator: DType) -> str | None:
    in_pairs = product.a.across == 1 and _takes_pairs(product, accumulator)
    way = _STREAMING_PAIRS if in_pairs else _STREAMING
    suits = (
        product.rows in way.rows
        and accumulator is dtypes.float32
        and product.b.down == 1
        and min(product.depth, product.columns) >= way.least_side
        and max(product.rows, _ROWS_IN_A_VECTOR) * product.depth <= way.most_terms
        and instruction_set_of(product.c.view.spec.device) == "avx512"
    )
    return way.kernel if suits else None


def _few_rows_kernel(product: Product, accumulator: DType) -> str | None:
    stored = product.b.view.spec.dtype
    if not stored.is_float or dtypes.accumulator(stored) is not accumulator:
        return None
    if _streams_one_run(product) and accumulator is dtypes.float32:
        return "matmul_decoding"
    if streaming := _streaming_kernel(product, accumulator):
        return streaming
    if product.rows > _MOST_FEW_ROWS:
        return None
    if product.b.down == 1 and product.depth >= _SHORTEST_DOT_PER_ROW * min(
        product.rows, product.columns
    ):
        return "matmul_few_rows_dot"
    return "matmul_few_rows_outer" if product.b.across == 1 else None


def _packed_kernel(product: Product, accumulator: DType) -> str:
    return "matmul_bfloat16_pairs" if _takes_pairs(product, accumulator) else "matmul_packed"


def kernel_for(product: Product, accumulator: DType) -> str:
    """For a product that may not be turned round."""
    return _few_rows_kernel(product, accumulator) or _packed_kernel(product, accumulator)


def _choice(straight: Product, accumulator: DType) -> tuple[Product, str]:
    """The kernel, and the way round in which it takes the product."""
    stored = {matrix.view.spec.dtype for matrix in (straight.a, straight.b, straight.c)}
    terms = straight.rows * straight.columns * straight.depth
    if terms <= _MOST_TINY_TERMS and accumulator.is_float and stored == {accumulator}:
        return straight, "matmul_tiny"
    # The larger operand is the one to stream.
    ways = [straight.transposed(), straight] if straight.columns < straight.rows else [straight]
    choices = ((way, _few_rows_kernel(way, accumulator)) for way in ways)
    packed = _packed_kernel(straight, accumulator)
    return next(((w, k) for w, k in choices if k), (straight, packed))


def parameters_of(product: Product, accumulator: DType) -> dict[str, object]:
    matrices = {"a": product.a, "b": product.b, "c": product.c}
    return {
        "dtype": accumulator,
        "batches": product.batches,
        "rows": product.rows,
        "columns": product.columns,
        "depth": product.depth,
        **{f"{name}_dtype": matrix.view.spec.dtype for name, matrix in matrices.items()},
        **{f"{name}_down": matrix.down for name, matrix in matrices.items()},
        **{f"{name}_across": matrix.across for name, matrix in matrices.items()},
    }


def _multiply(program: Program, straight: Product, accumulator: DType) -> None:
    product, kernel = _choice(straight, accumulator)
    operands = [product.a.view, product.b.view, product.c.view]
    program.step(kernel, operands, **parameters_of(product, accumulator))


def _cuts_of_depth(product: Product) -> int:
    """A power of two. It follows from the shape alone, so no result depends on the threads."""
    side = max(product.rows, product.columns)
    if product.batches or side > _LONGEST_SIDE_OF_A_CUT:
        return 1
    # Each cut is worth a task, and reads several times what it writes.
    shortest = max(3 * _LONGEST_SIDE_OF_A_CUT, 2**14 // side)
    return min(_MOST_CUTS, 1 << max(0, (product.depth // shortest).bit_length() - 1))


def _moved(matrix: Matrix, elements: int) -> Matrix:
    return replace(matrix, view=matrix.view.part(matrix.view.spec.shape, elements))


def _multiply_in_cuts(program: Program, whole: Product, cuts: int, accumulator: DType) -> None:
    """As a batch of shallower products, and one for what is left, whose results are then added."""
    a, b, out = whole.a, whole.b, whole.c.view
    depth, size = whole.depth // cuts // 16 * 16, out.spec.size
    done = cuts * depth
    count = cuts + (done < whole.depth)
    partials = program.buffer(out.spec.like((count, size), accumulator))
    c = replace(whole.c, view=partials)
    batches: Loops = [(cuts, (depth * a.across, depth * b.down, size))]
    _multiply(program, replace(whole, batches=batches, c=c, depth=depth), accumulator)
    if count > cuts:
        a, b, c = _moved(a, done * a.across), _moved(b, done * b.down), _moved(c, cuts * size)
        _multiply(program, replace(whole, a=a, b=b, c=c, depth=whole.depth - done), accumulator)
    _add_rows(program, partials, out)


def _add_rows(program: Program, rows: View, out: View) -> None:
    (count, size), dtype = rows.spec.shape, rows.spec.dtype
    total = out if out.spec.dtype is dtype else program.buffer(out.spec.like(dtype=dtype))
    layout = {"groups": [], "length": count, "step": size, "width": size}
    program.step("reduce_columns", [rows, total], op="sum", dtype=dtype, **layout)
    if total is not out:
        program.elementwise("cast", [total], out)


@planner("matmul", dtypes.NUMERIC)
def matmul(program: Program) -> Kernel:
    a, b = program.inputs
    accumulator = program.call.attributes["accumulator"]
    out = program.buffer(program.call.output)
    product = describe_product(a, b, out)
    if (cuts := _cuts_of_depth(product)) > 1:
        _multiply_in_cuts(program, product, cuts, accumulator)
    else:
        _multiply(program, product, accumulator)
    return program.finish(out)
