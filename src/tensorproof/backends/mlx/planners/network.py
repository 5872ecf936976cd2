"""Softmax and the norms, on MLX's fused kernels."""

import math

import mlx.core as mx

from tensorproof.backends.mlx.arrays import GPU_FLOATS, MLX, Array, scalar
from tensorproof.backends.mlx.table import Lowering, StreamContext, copies_as, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call, Decline

# Beside such an eps the squares that underflow do not count, and it cannot overflow itself.
_ORDINARY_EPS = (2.0**-80, 2.0**80)


@planner("softmax", dtypes.FLOATS)
def softmax(call: Call, context: StreamContext) -> Lowering:
    (x,), axis = call.operands, call.attributes["axis"]
    # Metal's kernel widens 16-bit floats in its registers, but serves only the last axis.
    wide = call.dtype if context.is_gpu and axis == x.ndim - 1 else context.accurate(call.dtype)

    def compute(x: Array) -> Array:
        weights = mx.softmax(x.astype(MLX[wide]), axis, precise=wide is not dtypes.float64)
        is_hidden = mx.max(x, axis, keepdims=True) == -math.inf
        return mx.where(is_hidden, 0, weights.astype(x.dtype))

    return Lowering(compute, copies=copies_as(wide, x))


@planner(["layer_norm", "rms_norm"], GPU_FLOATS)
def norm(call: Call, context: StreamContext) -> Lowering | Decline:
    """In float32 or wider: on 16-bit floats, MLX rounds before it applies the weight."""
    eps, length = call.attributes["eps"], call.output.shape[-1]
    if not _ORDINARY_EPS[0] <= eps <= _ORDINARY_EPS[1]:
        return Decline(f"with an eps of {eps:g}, each row must be scaled into range first")
    centres = call.op == "layer_norm"
    names = ("weight", "bias") if centres else ("weight",)
    positions = [call.names.index(name) if name in call.names else None for name in names]
    limit = math.sqrt(dtypes.largest_finite(dtypes.float32) / (2 * length))

    @context.fuse
    def marked(x: Array) -> Array:
        """The fused kernel turns a row whose squares overflow into zeros. NaN spreads over it."""
        wide = x.astype(mx.float32)
        size = mx.abs(wide)
        return mx.where((size > limit) & (size < math.inf), math.nan, wide)

    def fused(x: Array, *parameters: Array | None) -> Array:
        wide = x.astype(mx.float32) if call.dtype is dtypes.float16 else marked(x)
        normalised: Array = getattr(mx.fast, call.op)(wide, *parameters, eps)
        return normalised

    def in_float64(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
        """The CPU stream has no fused kernel, and here no square overflows and no sum stalls."""
        rows = x.astype(mx.float64)[..., None, :]
        if centres:
            rows = rows - rows @ mx.broadcast_to(scalar(1 / length, dtypes.float64), (length, 1))
        floor = scalar(eps, dtypes.float64)
        spread = mx.addmm(floor, rows, mx.swapaxes(rows, -1, -2), alpha=1 / length)
        unit = mx.reshape(rows * mx.rsqrt(spread), x.shape).astype(mx.float32)
        unit = unit if weight is None else unit * weight
        return unit if bias is None else unit + bias

    def compute(*operands: Array) -> Array:
        given = (None if at is None else operands[at].astype(mx.float32) for at in positions)
        normalise = fused if context.is_gpu else in_float64
        return normalise(operands[0], *given).astype(operands[0].dtype)

    x, *parameters = call.operands
    copies = (x.like(dtype=context.accurate(x.dtype)), *copies_as(dtypes.float32, *parameters))
    return Lowering(compute, f"fast.{call.op}" if context.is_gpu else "", copies)
