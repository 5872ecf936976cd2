"""Reductions and the running sum. MLX keeps a total in its terms' dtype, so they widen first."""

import mlx.core as mx

from tensorproof.backends.mlx.arrays import MLX, Array, count_along
from tensorproof.backends.mlx.table import Lowering, StreamContext, copies_as, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.dtypes import DType

# Up to this many float32 terms may be added one at a time.
LONGEST_PLAIN_SUM = 4096


def total_in(dtype: DType, count: int, context: StreamContext) -> DType:
    is_long = dtype.is_float and count > LONGEST_PLAIN_SUM
    return context.accurate(dtype) if is_long else dtypes.accumulator(dtype)


def _fits_32_bits(dtype: DType, count: int) -> bool:
    """MLX sums narrower integers in 32 bits, without a copy."""
    return not dtype.is_float and count * (1 << 8 * dtype.itemsize) < 1 << 31


@planner("sum", dtypes.ALL)
@planner("prod", dtypes.BOOL + dtypes.INTEGERS)
@planner("mean", dtypes.FLOATS)
def total(call: Call, context: StreamContext) -> Lowering:
    (x,), axes, output = call.operands, call.attributes["axes"], call.output
    count = count_along(x, axes)
    is_exact = call.op == "sum" and _fits_32_bits(x.dtype, count)
    wide = x.dtype if is_exact else total_in(x.dtype, count, context)
    reduce = mx.prod if call.op == "prod" else mx.sum

    def compute(x: Array) -> Array:
        result = reduce(x.astype(MLX[wide]), axes)
        if call.op == "mean":
            result = result / float(count)
        return mx.reshape(result.astype(MLX[output.dtype]), output.shape)

    return Lowering(compute, copies=copies_as(wide, x))


@planner("cumsum", dtypes.ALL)
def cumsum(call: Call, context: StreamContext) -> Lowering:
    (x,), axis, dtype = call.operands, call.attributes["axis"], MLX[call.output.dtype]
    wide = total_in(x.dtype, x.shape[axis], context)
    return Lowering(
        lambda x: mx.cumsum(x.astype(MLX[wide]), axis).astype(dtype), copies=copies_as(wide, x)
    )


@planner(["max", "min", "any", "all"], dtypes.ALL)
def selection(call: Call, context: StreamContext) -> Lowering:
    reduce, axes, shape = getattr(mx, call.op), call.attributes["axes"], call.output.shape
    return Lowering(lambda x: mx.reshape(reduce(x, axes), shape))
