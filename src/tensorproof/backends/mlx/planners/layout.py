"""Views and copies. MLX's arrays never change, so a copy may share its memory."""

from collections.abc import Callable

import mlx.core as mx

from tensorproof.backends.mlx.arrays import MLX, Array, along
from tensorproof.backends.mlx.table import Lowering, StreamContext, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call


@planner(["bitcast", "reshape", "permute", "broadcast_to"], dtypes.ALL)
def view(call: Call, context: StreamContext) -> Lowering:
    shape, dtype, axes = call.output.shape, MLX[call.output.dtype], call.attributes.get("axes", ())
    views: dict[str, Callable[[Array], Array]] = {
        "bitcast": lambda x: mx.view(x, dtype),
        "reshape": lambda x: mx.reshape(x, shape),
        "permute": lambda x: mx.transpose(x, axes),
        "broadcast_to": lambda x: mx.broadcast_to(x, shape),
    }
    return Lowering(views[call.op], "view")


@planner("slice", dtypes.ALL)
def slice_view(call: Call, context: StreamContext) -> Lowering:
    axis, step = call.attributes["axis"], call.attributes["step"]
    reach = (call.attributes["length"] - 1) * step

    def forwards(x: Array, start: int) -> Array:
        return x[along(axis, slice(start, start + reach + 1, step))]

    def backwards(x: Array, start: int) -> Array:
        # Some of Metal's kernels hold a stride in an unsigned integer, so none gets a negative one.
        stop = start + reach - 1
        return mx.contiguous(x[along(axis, slice(start, stop if stop >= 0 else None, step))])

    if step > 0:
        return Lowering(forwards, "view")
    return Lowering(backwards, "reverse", (call.output.like(),))


@planner("copy", dtypes.ALL)
def copy(call: Call, context: StreamContext) -> Lowering:
    return Lowering(mx.contiguous)


@planner("iota", [dtypes.int64])
def iota(call: Call, context: StreamContext) -> Lowering:
    return Lowering(lambda: mx.arange(call.output.size, dtype=mx.int64))


@planner("concat", dtypes.ALL)
def concat(call: Call, context: StreamContext) -> Lowering:
    axis = call.attributes["axis"]
    return Lowering(lambda *parts: mx.concatenate([part for part in parts if part.size], axis))
