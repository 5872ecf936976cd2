"""The product of floats. The exponents are summed apart, so no partial product leaves the range."""

import mlx.core as mx

from tensorproof.backends.mlx.arrays import MLX, Array, count_along
from tensorproof.backends.mlx.table import Lowering, StreamContext, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call

# This many fractions below 2 have a finite product.
_RUN = 64


def _format(x: Array) -> tuple[mx.Dtype, int, int]:
    """The integer that holds a float, the bits of its fraction, and the bias of its exponent."""
    return (mx.int64, 52, 1023) if x.dtype == mx.float64 else (mx.int32, 23, 127)


def _times_power_of_two(x: Array, exponent: Array) -> tuple[Array, Array]:
    """The product with as much of the power as one normal number holds, and that much."""
    word, fraction_bits, bias = _format(x)
    taken = mx.minimum(mx.maximum(exponent, 1 - bias), bias - 1)
    power = mx.bitwise_left_shift((taken + bias).astype(word), fraction_bits)
    return x * mx.view(power, x.dtype), taken


def _split(rows: Array, exponent: Array) -> tuple[Array, Array]:
    """Move the powers of two of each row's elements into its exponent."""
    word, fraction_bits, bias = _format(rows)
    field = mx.bitwise_right_shift(mx.view(mx.abs(rows), word), fraction_bits)
    fractions, taken = _times_power_of_two(rows, bias - field)
    return fractions, exponent - mx.sum(taken.astype(mx.int64), 1, keepdims=True)


@planner("prod", dtypes.FLOATS)
def float_product(call: Call, context: StreamContext) -> Lowering:
    (spec,), axes, output = call.operands, call.attributes["axes"], call.output
    count, wide = count_along(spec, axes), dtypes.accumulator(spec.dtype)
    order = [*(axis for axis in range(spec.ndim) if axis not in axes), *axes]
    if count == 0:
        return Lowering(lambda x: mx.ones(output.shape, x.dtype))

    def compute(x: Array) -> Array:
        rows = mx.reshape(mx.transpose(x, order), (output.size, count)).astype(MLX[wide])
        # Twice, since one power of two cannot bring a subnormal all the way to 1.
        rows, exponent = _split(*_split(rows, mx.zeros((output.size, 1), mx.int64)))
        while (length := rows.shape[1]) > 1:
            run = min(length, _RUN)
            if length % run:
                rows = mx.concatenate([rows, mx.ones((output.size, -length % run), rows.dtype)], 1)
            rows, exponent = _split(mx.prod(mx.reshape(rows, (output.size, -1, run)), 2), exponent)
        rows, taken = _times_power_of_two(rows, exponent)
        rows, _ = _times_power_of_two(rows, exponent - taken)
        return mx.reshape(rows.astype(x.dtype), output.shape)

    return Lowering(compute, copies=(spec.like(dtype=wide),))
