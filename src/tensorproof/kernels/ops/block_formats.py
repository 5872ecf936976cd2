"""The formats whose rows are bytes as a checkpoint stores them, and what those bytes stand for.

GGUF's blocks hold their own scales. `e2m1` and `e4m3` have theirs in a second tensor.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tensorproof.kernels import dtypes
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.interchange import asarray
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import arange
from tensorproof.kernels.ops.indexing import index_select
from tensorproof.kernels.ops.layout import bitcast, concat, reshape
from tensorproof.kernels.tensor import Tensor

FLOAT8_GROUP = 128
"""How many float8 weights of a row share a scale, unless all of them do."""


class Groups(NamedTuple):
    """Blocks taken apart: a weight is `scale * (code - zero) + bias`."""

    codes: Tensor  # uint8 [blocks, groups, group]
    scales: Tensor  # float32 [blocks, groups]
    biases: Tensor | None = None
    zero: int = 0


def _small_floats(exponent_bits: int, fraction_bits: int) -> list[float]:
    """The value of each code of a float with a sign and subnormals, but no infinity."""
    bias, one = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    sizes = [
        math.ldexp(fraction + one * (exponent > 0), max(exponent, 1) - bias - fraction_bits)
        for exponent in range(2**exponent_bits)
        for fraction in range(one)
    ]
    return sizes + [-size for size in sizes]


_E2M1 = _small_floats(2, 1)
_E4M3 = [math.nan if abs(value) == 480 else value for value in _small_floats(4, 3)]
# Two factors of each e8m0 scale, since the least is subnormal and a device may flush it.
_E8M0_ROOTS = [
    [*(math.ldexp(1, (code - 127 + odd) // 2) for code in range(255)), math.nan] for odd in (0, 1)
]


def _looked_up(values: list[float], codes: Tensor, dtype: DType = dtypes.float32) -> Tensor:
    return index_select(asarray(values, dtype, codes.device), codes)


def _half(blocks: Tensor, at: int) -> Tensor:
    """The float16 at this byte of each block, as a float32 column."""
    low, high = (cast(blocks[:, byte : byte + 1], dtypes.uint16) for byte in (at, at + 1))
    return cast(bitcast(low | high << 8, dtypes.float16), dtypes.float32)


def _planes(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold several runs of numbers, the first in their lowest `bits`."""
    count, size = packed.shape
    shifts = arange(0, 8, bits, dtypes.uint8, packed.device)[:, None]
    planes = (reshape(packed, (count, size // run, 1, run)) >> shifts) & (2**bits - 1)
    return reshape(planes, (count, size * 8 // bits))


def _in_groups(codes: Tensor, group: int) -> Tensor:
    return reshape(codes, (codes.shape[0], codes.shape[1] // group, group))


def _with_minimums(blocks: Tensor, codes: Tensor) -> Groups:
    # Eight scales and eight minimums of six bits. The first four of each lie in a byte, whose two
    # spare bits top the nibbles of the last four.
    scales, minimums, nibbles = (blocks[:, at : at + 4] for at in (4, 8, 12))
    scales = concat([scales & 63, nibbles & 15 | scales >> 6 << 4], 1)
    minimums = concat([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], 1)
    return Groups(
        _in_groups(codes, 32),
        _half(blocks, 0) * cast(scales, dtypes.float32),
        -(_half(blocks, 2) * cast(minimums, dtypes.float32)),
    )


def _q4_k(blocks: Tensor) -> Groups:
    return _with_minimums(blocks, _planes(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Tensor) -> Groups:
    codes = _planes(blocks[:, 48:], 4, 32) | _planes(blocks[:, 16:48], 1, 32) << 4
    return _with_minimums(blocks, codes)


def _q6_k(blocks: Tensor) -> Groups:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    factors = cast(blocks[:, 192:208] ^ 128, dtypes.float32) - 128
    return Groups(_in_groups(codes, 16), _half(blocks, 208) * factors, zero=32)


def _q5_0(blocks: Tensor) -> Groups:
    codes = _planes(blocks[:, 6:], 4, 16) | _planes(blocks[:, 2:6], 1, 1) << 4
    return Groups(_in_groups(codes, 32), _half(blocks, 0), zero=16)


def _q4_0(blocks: Tensor) -> Groups:
    return Groups(_in_groups(_planes(blocks[:, 2:], 4, 16), 32), _half(blocks, 0), zero=8)


def _q8_0(blocks: Tensor) -> Groups:
    return Groups(_in_groups(blocks[:, 2:] ^ 128, 32), _half(blocks, 0), zero=128)


class BlockFormat(NamedTuple):
    block_weights: int
    block_bytes: int
    bits: int  # of a code
    group: int = 32  # of the activations that `activation_bits` rounds together
    scale_dtype: DType | None = None  # where the scales lie apart
    groups: Callable[[Tensor], Groups] | None = None  # where the codes are evenly spaced

    def width_of(self, row_bytes: int) -> int:
        return row_bytes // self.block_bytes * self.block_weights

    def bytes_of(self, width: int) -> int:
        return width // self.block_weights * self.block_bytes

    def scale_counts(self, width: int) -> tuple[int, ...]:
        """How many scales a row may have beside it."""
        if self.scale_dtype is dtypes.float32:
            return tuple(dict.fromkeys((1, -(-width // FLOAT8_GROUP))))
        return () if self.scale_dtype is None else (width // self.block_weights,)


FORMATS: Mapping[str, BlockFormat] = {
    "q4_k": BlockFormat(256, 144, 4, groups=_q4_k),
    "q5_k": BlockFormat(256, 176, 5, groups=_q5_k),
    "q6_k": BlockFormat(256, 210, 6, group=16, groups=_q6_k),
    "q4_0": BlockFormat(32, 18, 4, groups=_q4_0),
    "q5_0": BlockFormat(32, 22, 5, groups=_q5_0),
    "q8_0": BlockFormat(32, 34, 8, groups=_q8_0),
    "mxfp4": BlockFormat(32, 17, 4),
    "e2m1": BlockFormat(32, 16, 4, scale_dtype=dtypes.uint8),
    "e4m3": BlockFormat(1, 1, 8, scale_dtype=dtypes.float32),
}


def each_block(rows: Tensor, format: str) -> Tensor:
    size = FORMATS[format].block_bytes
    return reshape(rows, (rows.size // size, size))


def mxfp4_parts(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes [blocks, 32] and the scales [blocks, 1] in GGUF's MXFP4."""
    blocks = each_block(rows, "mxfp4")
    return _planes(blocks[:, 1:], 4, 16), blocks[:, :1]


def _float8(rows: Tensor, scales: Tensor, dtype: DType) -> Tensor:
    levels, steps = _looked_up(_E4M3, rows, dtype), cast(scales, dtype)
    if scales.shape[-1] == 1:
        return levels * steps
    if rows.shape[-1] % FLOAT8_GROUP:
        columns = arange(rows.shape[-1], device=rows.device)
        return levels * index_select(steps, columns // FLOAT8_GROUP, -1)
    return reshape(reshape(levels, (*scales.shape, FLOAT8_GROUP)) * steps[..., None], rows.shape)


def expanded(rows: Tensor, scales: Tensor | None, format: str, dtype: DType) -> Tensor:
    """The weights of these rows, which may have any leading axes."""
    layout = FORMATS[format]
    if layout.groups:
        groups = layout.groups(each_block(rows, format))
        levels = cast(groups.codes, dtype)
        if groups.zero:
            levels = levels - groups.zero
        weights = cast(groups.scales, dtype)[..., None] * levels
        if groups.biases is not None:
            weights = weights + cast(groups.biases, dtype)[..., None]
    elif scales is not None and format == "e4m3":
        return _float8(rows, scales, dtype)
    else:
        if scales is None:
            codes, scales = mxfp4_parts(rows)
        else:
            codes, scales = (
                _planes(each_block(rows, format), 4, 1),
                reshape(scales, (scales.size, 1)),
            )
        first, second = (_looked_up(roots, scales, dtype) for roots in _E8M0_ROOTS)
        weights = _looked_up(_E2M1, codes, dtype) * first * second
    return reshape(weights, (*rows.shape[:-1], layout.width_of(rows.shape[-1])))
