"""GGUF's tensor types, and how the blocks of each become the operands of `tp.quantized_matmul`.

No weight changes. Bits only move, and the products of a block's scales are exact in float32.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorproof import kernels as tp
from tensorproof.kernels.quantized_matrix import Quantized

Bytes: TypeAlias = NDArray[Any]  # of uint8, which NumPy's types lose in arithmetic


class Repacked(NamedTuple):
    """Rows in NumPy, which any thread can make, and what makes a matrix of them on a device."""

    arrays: list[NDArray[Any]]
    weight: Callable[..., Quantized]


def _weight(
    bits: int, codes: tp.Tensor, scales: tp.Tensor, biases: tp.Tensor | None = None
) -> Quantized:
    return Quantized(codes, scales, biases, bits)


class _Blocks:
    """Rows of blocks, whose fields come out dense and with a block in each row."""

    def __init__(self, data: Bytes, block_bytes: int) -> None:
        self._rows = len(data)
        self._data = data.reshape(-1, block_bytes)

    def field(self, start: int, stop: int) -> Bytes:
        # As one item, a field is copied several times faster than byte by byte.
        return self._data[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)

    def rows(self) -> Bytes:
        return self._data.reshape(self._rows, -1)

    def half(self, start: int) -> NDArray[np.float16]:
        return self.field(start, start + 2).view("<f2")

    def scaled(self, start: int, factors: NDArray[Any]) -> NDArray[np.float32]:
        """The float16 at `start` of each block, times that block's whole numbers."""
        with np.errstate(invalid="ignore"):
            return self.half(start).astype(np.float32) * factors.astype(np.float32)

    def matrix(self, bits: int, codes: Bytes, *floats: NDArray[Any]) -> Repacked:
        """`floats` are the scales, and any biases."""
        words, *others = (array.reshape(self._rows, -1) for array in (codes, *floats))
        return Repacked([words.view("<u4"), *others], partial(_weight, bits))


def _side_by_side(first: Bytes, second: Bytes, run: int) -> Bytes:
    """`run` bytes of each in turn."""
    runs = [half.reshape(-1).view(f"V{run}") for half in (first, second)]
    return np.stack(runs, -1).view(np.uint8)


def _nibbles_in_order(packed: Bytes, run: int) -> Bytes:
    """GGUF fills the low nibbles of `run` bytes and then the high ones. We fill byte by byte."""
    pairs = packed.view("<u2")
    crossed = pairs >> 4  # In place from here on, which takes half the time.
    crossed ^= pairs
    crossed &= 0x00F0
    crossed *= 0x11
    swapped = np.bitwise_xor(crossed, pairs, out=crossed)  # the two low nibbles, then the high ones
    return _side_by_side(swapped.astype(np.uint8), (swapped >> 8).astype(np.uint8), run // 2)


def _nibbles_as_bytes(packed: Bytes, run: int) -> Bytes:
    return _side_by_side(packed & 15, packed >> 4, run).reshape(len(packed), -1)


def _q4_1(blocks: _Blocks) -> Repacked:
    codes = _nibbles_in_order(blocks.field(4, 20), 16)
    return blocks.matrix(4, codes, blocks.half(0), blocks.half(2))


def _five_bits(blocks: _Blocks, start: int) -> Bytes:
    fifth = np.unpackbits(blocks.field(start, start + 4).reshape(-1), bitorder="little")
    low = _nibbles_as_bytes(blocks.field(start + 4, start + 20), 16)
    codes: Bytes = low | fifth.reshape(-1, 32) * np.uint8(16)
    return codes


def _q5_1(blocks: _Blocks) -> Repacked:
    return blocks.matrix(8, _five_bits(blocks, 4), blocks.half(0), blocks.half(2))


def _planes(packed: Bytes, bits: int, run: int = 32) -> Bytes:
    """Each `run` bytes hold several runs of numbers, the first in their lowest `bits`."""
    planes = [(packed >> shift & 2**bits - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, -1).view(np.uint8).reshape(len(packed), -1)


def _paired(nibbles: Bytes) -> Bytes:
    pairs: Bytes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return pairs


def _q2_k(blocks: _Blocks) -> Repacked:
    factors, codes = blocks.field(0, 16), _paired(_planes(blocks.field(16, 80), 2))
    scales, biases = blocks.scaled(80, factors & 15), -blocks.scaled(82, factors >> 4)
    return blocks.matrix(4, codes, scales, biases)


def _q3_k(blocks: _Blocks) -> Repacked:
    codes = _planes(blocks.field(32, 96), 2) | _planes(blocks.field(0, 32), 1) << 2
    factors = _planes(blocks.field(96, 104), 4, 8) | _planes(blocks.field(104, 108), 2, 4) << 4
    scales = blocks.scaled(108, factors.view(np.int8) - 32)
    return blocks.matrix(4, _paired(codes + np.uint8(8 - 4)), scales)


def _as_stored(format: str) -> Callable[[_Blocks], Repacked]:
    """For the types that `tp.block_matmul` takes as they are."""
    return lambda blocks: Repacked([blocks.rows()], partial(Quantized.of_blocks, format))


def _levels(packed: Bytes) -> Bytes:
    """IQ4's nibbles choose among sixteen unevenly spaced numbers of eight bits."""
    levels = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
    codes: Bytes = (levels + 128).astype(np.uint8)[_nibbles_as_bytes(packed, 16)]
    return codes


def _iq4_nl(blocks: _Blocks) -> Repacked:
    return blocks.matrix(8, _levels(blocks.field(2, 18)), blocks.half(0))


def _iq4_xs(blocks: _Blocks) -> Repacked:
    factors = _planes(blocks.field(4, 8), 4, 1) | _planes(blocks.field(2, 4), 2, 1) << 4
    scales = blocks.scaled(0, factors.view(np.int8) - 32)
    return blocks.matrix(8, _levels(blocks.field(8, 136)), scales)


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int
    dtype: tp.DType | None = None  # unless it is quantized
    repack: Callable[[_Blocks], Repacked] | None = None
    form: Hashable = None  # equal where the repacked rows of two types fit one matrix

    def bytes_of(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes

    def repacked(self, rows: Bytes) -> Repacked:
        assert self.repack is not None
        return self.repack(_Blocks(rows, self.block_bytes))

    def read(self, rows: Bytes, device: str) -> tp.Tensor | Quantized:
        if self.repack:
            arrays, weight = self.repacked(rows)
            return weight(*(tp.asarray(array, device=device) for array in arrays))
        floats = rows.view(self.dtype.numpy) if self.dtype else self.floats(rows)
        return tp.asarray(floats, device=device)

    def floats(self, rows: Bytes) -> NDArray[np.float32]:
        """Exact, but for F64. This is how a type without `repack` is read."""
        if self.dtype:
            return rows.view(self.dtype.numpy).astype(np.float32)
        from gguf import GGMLQuantizationType, dequantize

        with np.errstate(all="ignore"):
            return dequantize(rows, GGMLQuantizationType[self.name])


# By their numbers in the file.
TYPES = {
    0: TensorType("F32", 1, 4, tp.float32),
    1: TensorType("F16", 1, 2, tp.float16),
    30: TensorType("BF16", 1, 2, tp.bfloat16),
    8: TensorType("Q8_0", 32, 34, None, _as_stored("q8_0"), "Q8_0"),
    2: TensorType("Q4_0", 32, 18, None, _as_stored("q4_0"), "Q4_0"),
    3: TensorType("Q4_1", 32, 20, None, _q4_1, "Q4_1"),
    6: TensorType("Q5_0", 32, 22, None, _as_stored("q5_0"), "Q5_0"),
    7: TensorType("Q5_1", 32, 24, None, _q5_1, "Q5_1"),
    10: TensorType("Q2_K", 256, 84, None, _q2_k, "Q2_K"),
    11: TensorType("Q3_K", 256, 110, None, _q3_k, "Q3_K"),
    12: TensorType("Q4_K", 256, 144, None, _as_stored("q4_k"), "Q4_K"),
    13: TensorType("Q5_K", 256, 176, None, _as_stored("q5_k"), "Q5_K"),
    14: TensorType("Q6_K", 256, 210, None, _as_stored("q6_k"), "Q6_K"),
    39: TensorType("MXFP4", 32, 17, None, _as_stored("mxfp4"), "MXFP4"),
    20: TensorType("IQ4_NL", 32, 18, None, _iq4_nl, "IQ4_NL"),
    23: TensorType("IQ4_XS", 256, 136, None, _iq4_xs, "IQ4_XS"),
    28: TensorType("F64", 1, 8, tp.float64),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    29: TensorType("IQ1_M", 256, 56),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    40: TensorType("NVFP4", 64, 36),
}
BY_NAME = {kind.name: kind for kind in TYPES.values()}
F32 = BY_NAME["F32"]


def type_name(code: int) -> str:
    from gguf import GGMLQuantizationType

    return next((kind.name for kind in GGMLQuantizationType if kind == code), f"number {code}")
