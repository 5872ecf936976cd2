"""Quantized matrices on MLX's own kernels, in float32: its 16-bit forms round each weight."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import finalize

import mlx.core as mx

from tensorproof.backends.mlx.arrays import GPU_FLOATS, MLX, Array
from tensorproof.backends.mlx.planners.indexing import checker
from tensorproof.backends.mlx.table import Lowering, StreamContext, copies_as, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call, Decline

_SMALLEST_GROUP = 32
_IN_FLOAT64 = Decline("MLX's quantized kernels have no float64")
_RAGGED = Decline(f"MLX's quantized kernels take whole groups of {_SMALLEST_GROUP}")

# Metal divides x by up to 4,096 and sums before it scales, and flushes what is then subnormal. So a
# row is multiplied by the first, unless its peak times the largest scale reaches the second.
_LIFT, _MOST_LIFTED = 2.0**40, 2.0**48


class _Factors(NamedTuple):
    passes: list[tuple[Array, Array]]
    """Dense float32 scales and biases, for each of the products that make up a result."""
    ceiling: Array
    """The peak below which a row can be lifted without overflow."""


_kept: dict[tuple[int, ...], _Factors] = {}


def _factors(bits: int, passes: int, scales: Array, *biases: Array) -> _Factors:
    """They are kept while their sources live, or MLX would widen them in every product."""
    sources = scales, *biases
    key = bits, passes, *map(id, sources)
    if key not in _kept:
        steps = scales.astype(mx.float32)
        offsets = biases[0].astype(mx.float32) if biases else steps * -(1 << bits - 1)
        dense = [
            (mx.contiguous(steps[:, n::passes]), mx.contiguous(offsets[:, n::passes]))
            for n in range(passes)
        ]
        sizes = mx.maximum(mx.maximum(mx.abs(steps), mx.abs(offsets)), 1)
        _kept[key] = _Factors(dense, _MOST_LIFTED / mx.max(mx.where(sizes < math.inf, sizes, 1)))
        for source in sources:
            finalize(source, _kept.pop, key, None)
    return _kept[key]


def _fake_quantized(x: Array, group: int) -> Array:
    grouped = mx.reshape(x, (-1, group))
    step = mx.max(mx.abs(grouped), -1, keepdims=True) / 127
    levels = mx.round(grouped / mx.where(step == 0, 1, step))
    return mx.reshape(mx.minimum(mx.maximum(levels, -127), 127) * step, x.shape)


def why_declined(call: Call) -> Decline | None:
    """For a product with codes."""
    x = call.operands[0]
    if call.attributes.get("format", "e2m1") != "e2m1":
        return Decline("of the stored formats, MLX's kernels read only e2m1")
    if call.attributes["accumulator"] is dtypes.float64:
        return _IN_FLOAT64
    return _RAGGED if x.size == 0 or x.shape[-1] % _SMALLEST_GROUP else None


def activations(call: Call, context: StreamContext) -> Callable[[Array], Array]:
    """From x to its float32 rows, rounded if the call asks for that."""
    depth = call.operands[0].shape[-1]
    rounded = context.fuse(partial(_fake_quantized, group=call.attributes["group"]))

    def rows_of(x: Array) -> Array:
        rows = mx.reshape(x.astype(mx.float32), (-1, depth))
        return rounded(rows) if call.attributes["activation_bits"] else rows

    return rows_of


def times_codes(
    call: Call,
    context: StreamContext,
    multiply: Callable[..., Array],
    rows: Array,
    codes: Array,
    *per_group: Array,
) -> Array:
    """`multiply` takes the arguments of `mx.quantized_matmul`.

    Groups of 16 take two products, each with zeros in place of half of every 32 elements.
    """
    group = call.attributes["group"]
    if "format" in call.attributes:
        words, scales = mx.view(mx.contiguous(codes), mx.uint32), mx.contiguous(per_group[0])
        return multiply(rows, words, scales, group_size=group, bits=4, mode="mxfp4")
    bits, passes = call.attributes["bits"], max(_SMALLEST_GROUP // group, 1)
    factors, ceiling = _factors(bits, passes, *per_group)
    multiply = partial(multiply, group_size=group * passes, bits=bits)

    def product(rows: Array) -> Array:
        if passes == 1:
            return multiply(rows, codes, *factors[0])
        is_even = (mx.arange(rows.shape[-1]) & group) == 0
        even, odd = mx.where(is_even, rows, 0), mx.where(is_even, 0, rows)
        return multiply(even, codes, *factors[0]) + multiply(odd, codes, *factors[1])

    if not context.is_gpu or call.operands[0].dtype is dtypes.float16:
        return product(rows)
    lift = mx.where(mx.max(mx.abs(rows), -1, keepdims=True) < ceiling, _LIFT, 1.0)
    return product(rows * lift) / lift


@planner(["quantized_matmul", "block_matmul"], GPU_FLOATS)
def quantized_matmul(call: Call, context: StreamContext) -> Lowering | Decline:
    """MLX reads e2m1's scale for NaN as infinity, so its results are not finite either."""
    if declined := why_declined(call):
        return declined
    rows_of = activations(call, context)

    def compute(x: Array, *matrix: Array) -> Array:
        total = times_codes(call, context, mx.quantized_matmul, rows_of(x), *matrix)
        return mx.reshape(total.astype(MLX[call.output.dtype]), call.output.shape)

    floats = (spec for spec in call.operands if spec.dtype.is_float)
    return Lowering(compute, "quantized_matmul", copies_as(dtypes.float32, *floats))


def _products_are_exact(scales: dtypes.DType) -> bool:
    """Whether float32 holds every scale times every code. bfloat16's would overflow."""
    return scales is dtypes.float16


@planner("quantized_select", GPU_FLOATS)
def quantized_select(call: Call, context: StreamContext) -> Lowering | Decline:
    codes, bits, group = call.operands[1], call.attributes["bits"], call.attributes["group"]
    if call.attributes["accumulator"] is dtypes.float64:
        return _IN_FLOAT64
    if 0 in (call.output.size, codes.size) or call.output.shape[-1] % _SMALLEST_GROUP:
        return _RAGGED
    if "biases" in call.names and group < _SMALLEST_GROUP:
        return _RAGGED
    if "biases" in call.names and not _products_are_exact(call.dtype):
        return Decline("Metal may not round a product of these scales before it adds the bias")
    checked = checker(call, context, codes.shape[0])
    expand = partial(mx.dequantize, group_size=max(group, _SMALLEST_GROUP), bits=bits)

    def compute(index: Array, codes: Array, *per_group: Array) -> Array:
        rows = mx.reshape(checked(index), (-1,))
        words = mx.take(codes, rows, 0)
        scales, *biases = (mx.take(x, rows, 0).astype(mx.float32) for x in per_group)
        if biases:
            weights = expand(words, scales, *biases)
        else:
            # A bias made from the scale would turn an infinite weight into NaN.
            ones = mx.ones((rows.size, scales.shape[1] * group // max(group, _SMALLEST_GROUP)))
            levels = expand(words, ones, ones * -(1 << bits - 1))
            weights = mx.reshape(levels, (*scales.shape, group)) * scales[..., None]
        return mx.reshape(weights.astype(MLX[call.output.dtype]), call.output.shape)

    return Lowering(compute, "dequantize")
