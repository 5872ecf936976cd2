"""Matrix products. MLX has none of integers, and none with an output dtype of its own."""

import mlx.core as mx

from tensorproof.backends.mlx.arrays import MLX, Array, zeros
from tensorproof.backends.mlx.planners.casts import rounding
from tensorproof.backends.mlx.table import Lowering, StreamContext, copies_as, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call

# The integer products that are held in memory at a time, unless the result alone is larger.
_PRODUCTS_AT_ONCE = 1 << 22


def _has_no_terms(call: Call) -> bool:
    return call.operands[0].size == 0


@planner("matmul", dtypes.FLOATS)
def float_matmul(call: Call, context: StreamContext) -> Lowering:
    if _has_no_terms(call):
        return Lowering(lambda a, b: zeros(call.output), "empty")
    (a, b), result, wide = call.operands, call.output.dtype, call.attributes["accumulator"]
    # Metal's kernels accumulate 16-bit floats in float32. On a Mac's CPU stream, BNNS does not say.
    if a.dtype is b.dtype is result and (context.is_gpu or wide is result):
        return Lowering(mx.matmul)
    working, rounded = MLX[wide], rounding(wide, result)
    return Lowering(
        lambda a, b: rounded(mx.matmul(a.astype(working), b.astype(working))),
        copies=copies_as(wide, a, b),
    )


@planner("matmul", dtypes.INTEGERS)
def integer_matmul(call: Call, context: StreamContext) -> Lowering:
    output, inner = call.output, call.operands[0].shape[-1]
    span = max(1, _PRODUCTS_AT_ONCE // output.size)

    def compute(a: Array, b: Array) -> Array:
        # [..., rows, 1, inner] and [..., 1, columns, inner]
        left = (a if a.ndim > 1 else a[None])[..., None, :].astype(MLX[output.dtype])
        right = (mx.swapaxes(b, -1, -2) if b.ndim > 1 else b[None])[..., None, :, :]
        total = zeros(output)
        for start in range(0, inner, span):
            terms = slice(start, start + span)
            # Without the dependency, MLX would make the products of many spans before adding any.
            (part,) = mx.depends([left[..., terms]], [total])
            total = total + mx.reshape(mx.sum(part * right[..., terms], -1), output.shape)
        return total

    products = output.like((min(span, inner), *output.shape))
    return Lowering(compute, "multiply_and_sum", (products,))
