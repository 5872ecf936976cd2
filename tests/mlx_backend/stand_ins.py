"""Metal's kernels, imitated on the CPU stream where that stream's own would mislead.

Some are more accurate than the CPU's, and the back end relies on it. Others flush subnormals, or
treat hidden keys differently. These follow a reading of the source, and only a Mac can confirm it.
"""

import math

import mlx.core as mx

SMALLEST_NORMAL = 2.0**-126


def flushed(x):
    """Apple's GPUs read and write a float32 or bfloat16 subnormal as zero in all arithmetic."""
    if not isinstance(x, mx.array) or x.dtype not in (mx.float32, mx.bfloat16):
        return x
    return mx.where(mx.abs(x) < SMALLEST_NORMAL, x * 0, x)


def rounded_once(name):
    def stand_in(x, *args, **options):
        if x.dtype != mx.float32:
            return getattr(mx, name)(x, *args, **options)
        return getattr(mx, name)(x.astype(mx.float64), *args, **options).astype(mx.float32)

    return stand_in


def softmax(x, axis, precise=False):
    """backend/metal/kernels/softmax.h: `fast::exp` is a power of two of a rounded product."""
    wide = x.astype(mx.float32)
    exponent = (wide - mx.max(wide, axis, keepdims=True)) * math.log2(math.e)
    weights = flushed(mx.power(2.0, exponent))
    return (weights * (1 / rounded_once("sum")(weights, axis, keepdims=True))).astype(x.dtype)


def rms_norm(x, weight, eps):
    """backend/metal/kernels/rms_norm.metal: float32, with the sum spread over many threads."""
    squares = rounded_once("sum")(flushed(x * x), -1, keepdims=True)
    unit = flushed(x * mx.rsqrt(flushed(squares / x.shape[-1] + eps)))
    return unit if weight is None else unit * weight


def layer_norm(x, weight, bias, eps):
    """backend/metal/kernels/layer_norm.metal: the same in two passes."""
    mean = rounded_once("sum")(x, -1, keepdims=True) / x.shape[-1]
    scaled = rms_norm(flushed(x - mean), weight, eps)
    return scaled if bias is None else scaled + bias


def attention(q, k, v, *, scale, mask=None, sinks=None, force_fused=False):
    """backend/metal/kernels/sdpa_vector.h skips hidden keys, and gives zeros if it meets none.

    The other kernels share the faults of the CPU stream: they multiply a hidden value by zero, and
    average the values of a row that is all hidden.
    """
    attend = mx.fast.scaled_dot_product_attention
    if not (force_fused and isinstance(mask, mx.array)):
        return attend(q, k, v, scale=scale, mask=mask, sinks=sinks)
    visible = mx.broadcast_to(mask, (*q.shape[:3], k.shape[2]))
    k, v = (mx.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    rows = []
    for i in range(q.shape[2]):
        seen = visible[:, :, i : i + 1]
        read = mx.where(mx.swapaxes(seen, -1, -2), v, 0)
        rows.append(attend(q[:, :, i : i + 1], k, read, scale=scale, mask=seen, sinks=sinks))
    return mx.concatenate(rows, 2)


def _levels(codes, group_size, bits):
    """[rows, groups, group size]"""
    shifts = mx.arange(0, 32, bits, dtype=mx.uint32)
    return mx.reshape((codes[..., None] >> shifts) & (2**bits - 1), (len(codes), -1, group_size))


def dequantize(codes, scales, biases, *, group_size, bits):
    """backend/metal/kernels/quantized.h: one expression, which may become a fused multiply-add."""
    products = _levels(codes, group_size, bits) * scales.astype(mx.float64)[..., None]
    return mx.reshape((products + biases[..., None]).astype(mx.float32), (len(codes), -1))


def _mxfp4_matmul(x, codes, scales):
    """backend/metal/kernels/fp_quantized.h and fp8.h: the scale multiplies a run's sum.

    It is a float32 with the code for its exponent, so 255 is infinite and 0 is flushed.
    """
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    levels = mx.array(sizes + [-size for size in sizes])[_levels(codes, 32, 4)]
    dots = flushed(mx.sum(flushed(mx.reshape(x, (len(x), 1, -1, 32)) * levels), -1))
    return mx.sum(flushed(mx.view(scales.astype(mx.uint32) << 23, mx.float32) * dots), -1)


def quantized_matmul(x, codes, scales, biases=None, *, group_size, bits, mode="affine"):
    """backend/metal/kernels/quantized.h: few rows take a run's scale and bias out of its sum.

    At 4 bits the codes stay where they lie in 16 bits, and x is divided to make up for it.
    """
    if mode == "mxfp4":
        return _mxfp4_matmul(x, codes, scales)
    if len(x) > 8:
        return mx.quantized_matmul(x, codes, scales, biases, group_size=group_size, bits=bits)
    runs = mx.reshape(x, (len(x), 1, -1, group_size))
    place = 16.0 ** (mx.arange(group_size) % 4) if bits == 4 else 1
    dots = mx.sum(flushed(runs / place) * (_levels(codes, group_size, bits) * place), -1)
    return mx.sum(flushed(scales * dots) + flushed(mx.sum(runs, -1) * biases), -1)


def gather_mm(a, b, **indices):
    """backend/metal/kernels/gemv.h and steel/gemm: 16-bit floats accumulate in float32."""
    return mx.gather_mm(a.astype(mx.float32), b.astype(mx.float32), **indices).astype(a.dtype)


def gather_qmm(x, *stacks, rhs_indices, sorted_indices=False, **options):
    """backend/metal/kernels/quantized.h: each unsorted row runs the few-row kernel."""
    stacks = [stack for stack in stacks if stack is not None]
    if sorted_indices:
        return mx.gather_qmm(x, *stacks, rhs_indices=rhs_indices, **options)
    rows = mx.reshape(mx.broadcast_to(x, (*rhs_indices.shape, *x.shape[-2:])), (-1, *x.shape[-2:]))
    chosen = mx.reshape(rhs_indices, (-1, 1))
    products = [
        quantized_matmul(row, *(mx.take(stack, expert, 0)[0] for stack in stacks), **options)
        for row, expert in zip(rows, chosen, strict=True)
    ]
    return mx.reshape(mx.stack(products), (*rhs_indices.shape, 1, -1))


STAND_INS = {
    # backend/metal/kernels/unary_ops.h and erf.h: the precise functions.
    **{name: rounded_once(name) for name in ("exp", "sin", "cos", "erf", "sigmoid")},
    # backend/metal/kernels/reduction/ and scan.h: trees of partial sums, which do not stall.
    **{name: rounded_once(name) for name in ("sum", "cumsum")},
    "softmax": softmax,
    "dequantize": dequantize,
    "quantized_matmul": quantized_matmul,
    "gather_mm": gather_mm,
    "gather_qmm": gather_qmm,
    "fast.rms_norm": rms_norm,
    "fast.layer_norm": layer_norm,
    "fast.scaled_dot_product_attention": attention,
}
