"""Stored blocks in the layouts of MLX's own kernels, for a device that has none for the blocks.

No weight changes: bits only move, and the products of a block's scales are exact in float32.
"""

from tensorproof.kernels import dtypes
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.ops.block_formats import FORMATS, each_block, mxfp4_parts
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.layout import concat, reshape
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.kernels.tensor import Tensor

_WEIGHTS_AT_ONCE = 1 << 24


def _packed(codes: Tensor, bits: int, dtype: dtypes.DType) -> Tensor:
    """Neighbours in one element of `dtype`, from its low bits up."""
    fields = reshape(codes, (-1, 8 * dtype.itemsize // bits))
    words = cast(fields[:, 0], dtype)
    for place in range(1, fields.shape[1]):
        words = words | cast(fields[:, place], dtype) << place * bits
    return words


def regrouped(weight: Quantized) -> Quantized:
    """GGUF's MXFP4 becomes `e2m1`, and its other blocks 4- or 8-bit codes with float scales."""
    if weight.format is None or weight.scales is not None or not weight.codes.size:
        return weight
    count, width = weight.shape
    step = max(_WEIGHTS_AT_ONCE // width, 1)
    runs = [_regrouped_run(weight[at : at + step], weight.format) for at in range(0, count, step)]
    columns = zip(*(run.tensors.values() for run in runs), strict=True)
    return runs[0].with_tensors([concat(parts) for parts in columns])


def for_its_device(weight: Quantized) -> Quantized:
    """In a layout for which its device has kernels."""
    return weight if backend_for(weight.device).keeps_gguf_blocks else regrouped(weight)


def _regrouped_run(weight: Quantized, format: str) -> Quantized:
    by_row, layout = (weight.shape[0], -1), FORMATS[format]
    if layout.groups is None:
        codes, scales = mxfp4_parts(weight.codes)
        pairs = reshape(_packed(codes, 4, dtypes.uint8), by_row)
        return Quantized.of_blocks("e2m1", pairs, reshape(scales, by_row))
    codes, scales, biases, zero = layout.groups(each_block(weight.codes, format))
    bits = 4 if layout.bits == 4 else 8
    if biases is None:
        codes = codes + (2 ** (bits - 1) - zero)
    if scales.shape[1] == 1:  # The block's own float16, with no factor.
        scales = cast(scales, dtypes.float16)
    return Quantized(
        reshape(_packed(codes, bits, dtypes.uint32), by_row),
        reshape(scales, by_row),
        None if biases is None else reshape(biases, by_row),
        bits,
    )
