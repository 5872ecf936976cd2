"""Products with, and rows of, matrices that stay in the bytes in which a checkpoint has them.

For a matrix `W` of shape `[N, K]`, `blocks` is uint8 with `N` rows, in one of `FORMATS`.
"""

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import Forward, Pullbacks, gradient_of
from tensorproof.kernels.declare import composite
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops.block_formats import FORMATS, expanded
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.indexing import index_select
from tensorproof.kernels.ops.quantized import (
    check_activation_bits,
    on_int8_levels,
    product_by_parts,
    pullback_by_parts,
    widest,
)
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def check_blocks(blocks: Spec, scales: Spec | None, format: str) -> int:
    """The width of a valid matrix."""
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"`format` is one of {', '.join(FORMATS)}, got {format!r}")
    layout = FORMATS[format]
    if blocks.dtype is not dtypes.uint8:
        raise TypeError(f"`blocks` needs the stored bytes as uint8, got {blocks}")
    if blocks.ndim != 2 or blocks.shape[1] % layout.block_bytes:
        raise ValueError(
            f"`blocks` must be a matrix whose rows are whole {format} blocks of "
            f"{layout.block_bytes} bytes, got {blocks}"
        )
    width = layout.width_of(blocks.shape[1])
    if layout.scale_dtype is None:
        if scales is not None:
            raise ValueError(f"{format} blocks hold their own scales; leave out `scales`")
        return width
    shapes = [(blocks.shape[0], count) for count in layout.scale_counts(width)]
    if scales is not None and scales.dtype is not layout.scale_dtype:
        raise TypeError(f"{format} needs {layout.scale_dtype} `scales`, got {scales}")
    if scales is None or scales.shape not in shapes:
        raise ValueError(
            f"{format} codes {blocks} need `scales` of the shape "
            f"{' or '.join(str(list(shape)) for shape in shapes)}, got {scales}"
        )
    return width


def _matmul_rule(
    x: Spec,
    blocks: Spec,
    scales: Spec | None,
    format: str,
    out_dtype: DTypeLike | None,
    activation_bits: int | None,
) -> Result:
    rules.require_dtype(x, dtypes.FLOATS, "x")
    width = check_blocks(blocks, scales, format)
    if x.shape[-1:] != (width,):
        raise ValueError(
            f"the last axis of {x} must match the {width} weights that a row of {blocks} holds "
            f"as {format}"
        )
    dtype = rules.choose_dtype(out_dtype, x.dtype, dtypes.FLOATS)
    return result(
        x.like((*x.shape[:-1], blocks.shape[0]), dtype),
        format=format,
        group=FORMATS[format].group,
        activation_bits=check_activation_bits(activation_bits),
        accumulator=widest(x.dtype, dtype),
    )


@composite(_matmul_rule)
def block_matmul(
    x: Tensor,
    blocks: Tensor,
    scales: Tensor | None = None,
    *,
    format: str,
    out_dtype: DTypeLike | None = None,
    activation_bits: int | None = None,
) -> Tensor:
    """`x @ W.T`, for the matrix that `block_select` describes, in `x`'s dtype or `out_dtype`.

    With `activation_bits=8`, each 32 elements of `x` (16 for `q6_k`) are first rounded to multiples
    of 1/127 of their largest magnitude, so that the products can be summed as integers.
    """
    dtype = rules.choose_dtype(out_dtype, x.dtype)
    wide = widest(x.dtype, dtype)
    x = cast(x, wide)
    if activation_bits is not None:
        x = on_int8_levels(x, FORMATS[format].group)

    def weights(rows: slice) -> Tensor:
        return expanded(blocks[rows], None if scales is None else scales[rows], format, wide)

    return product_by_parts(x, blocks.shape[0], weights, dtype)


@gradient_of("block_matmul")
def _block_matmul_gradient(
    forward: Forward, x: Tensor, blocks: Tensor, scales: Tensor | None, *options: object
) -> Pullbacks:
    format, dtype = forward.call.attributes["format"], forward.call.attributes["accumulator"]

    def weights(rows: Tensor) -> Tensor:
        return block_select(rows, blocks, scales, format=format, out_dtype=dtype)

    return {"x": pullback_by_parts(blocks.shape[0], x.shape[-1], weights)}


def _select_rule(
    index: Spec, blocks: Spec, scales: Spec | None, format: str, out_dtype: DTypeLike | None
) -> Result:
    rules.require_dtype(index, dtypes.INTEGERS, "index")
    width = check_blocks(blocks, scales, format)
    dtype = rules.choose_dtype(out_dtype, dtypes.float32, dtypes.FLOATS)
    return result(
        index.like((*index.shape, width), dtype), format=format, accumulator=widest(dtype)
    )


@composite(_select_rule, index="index", keyed_by="result")
def block_select(
    index: Tensor,
    blocks: Tensor,
    scales: Tensor | None = None,
    *,
    format: str,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """The rows that `index` names of a matrix of stored bytes, in float32 or `out_dtype`.

    `q4_k`, `q5_k`, `q6_k`, `q4_0`, `q5_0`, `q8_0` and `mxfp4` are GGUF's blocks. `e2m1` is MXFP4 as
    safetensors have it: two codes in a byte, the low one first, and a uint8 e8m0 scale for each 32.
    `e4m3` is float8, with a float32 scale for each row or for each 128 weights of one.
    """
    dtype = rules.choose_dtype(out_dtype, dtypes.float32)
    own = None if scales is None else index_select(scales, index)
    return cast(expanded(index_select(blocks, index), own, format, widest(dtype)), dtype)


@gradient_of("block_select")
def _block_select_gradient(forward: Forward, *arguments: object) -> Pullbacks:
    return {}
