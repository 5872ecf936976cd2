"""Casts that round once and saturate, as MLX's own do not on every stream."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from tensorproof.backends.mlx.arrays import MLX, NARROW_FLOATS, UNSIGNED_OF_SIZE, Array, scalar
from tensorproof.backends.mlx.table import Lowering, StreamContext, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.dtypes import DType

# An integer of more than this many bits loses this many. Either way 11 to 24 bits remain.
_BITS_TO_DROP = {24: 14, 38: 28, 52: 42}


def _saturated(x: Array, source: DType, target: DType) -> Array:
    limits, wide = dtypes.integer_range(target), x.astype(MLX[dtypes.accumulator(source)])
    too_high = wide >= float(limits.stop)
    inside = mx.where(too_high | mx.isnan(wide), 0, mx.maximum(wide, float(limits.start)))
    return mx.where(too_high, scalar(limits.stop - 1, target), inside.astype(MLX[target]))


def _float64_rounded_to_odd(x: Array) -> Array:
    """Truncate to float32, and set the last bit if anything was lost.

    That bit keeps an inexact value off the ties of a narrower format.
    """
    nearest = x.astype(mx.float32)
    back = nearest.astype(mx.float64)
    truncated = mx.view(nearest, mx.uint32) - (mx.abs(back) > mx.abs(x))
    return mx.view(truncated | (back != x), mx.float32)


def _integer_rounded_to_odd(x: Array, source: DType) -> Array:
    """The same for an integer: its low bits give way to one that says whether any was set."""
    unsigned = UNSIGNED_OF_SIZE[source.itemsize]
    magnitude = mx.abs(x).astype(MLX[unsigned])
    low = scalar(0, source)
    for width, dropped in _BITS_TO_DROP.items():
        if width < 8 * source.itemsize:
            is_wider = magnitude >= scalar(1 << width, unsigned)
            low = mx.where(is_wider, scalar((1 << dropped) - 1, source), low)
    return ((x | ((x & low) + low)) & ~low).astype(mx.float32)


def rounding(source: DType, target: DType) -> Callable[[Array], Array]:
    """The conversion of a float to another float."""
    dtype = MLX[target]
    if source is dtypes.float64 and target in NARROW_FLOATS:
        return lambda x: _float64_rounded_to_odd(x).astype(dtype)
    return lambda x: x.astype(dtype)


@planner("cast", dtypes.ALL)
def cast(call: Call, context: StreamContext) -> Lowering:
    source, target = call.dtype, call.output.dtype
    if source.is_float and target.is_integer:
        return Lowering(context.fuse(partial(_saturated, source=source, target=target)), "saturate")
    if source.is_integer and source.itemsize >= 4 and target is dtypes.bfloat16:
        return Lowering(
            context.fuse(lambda x: _integer_rounded_to_odd(x, source).astype(mx.bfloat16))
        )
    if target in NARROW_FLOATS and source is not dtypes.float64:
        # float32 holds every value that does not overflow the target anyway.
        return Lowering(lambda x: x.astype(mx.float32).astype(MLX[target]))
    return Lowering(rounding(source, target))
