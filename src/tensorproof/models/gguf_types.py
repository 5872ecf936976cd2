"""GGUF's tensor types, and how the blocks of each become the operands of `tp.quantized_matmul`.

No weight changes. Bits only move, and the products of a block's scales are exact in float32.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorproof import kernels as tp
from tensorproof.models.weights import Quantized

Bytes: TypeAlias = NDArray[Any]  # of uint8, which NumPy's types lose in arithmetic


class _Blocks:
    """Rows of blocks, whose fields come out dense and with a block in each row."""

    def __init__(self, data: Bytes, block_bytes: int, device: str) -> None:
        self._rows = len(data)
        self._data = data.reshape(-1, block_bytes)
        self.device = device

    def field(self, start: int, stop: int) -> Bytes:
        # As one item, a field is copied several times faster than byte by byte.
        return self._data[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)

    def half(self, start: int) -> tp.Tensor:
        return tp.asarray(self.field(start, start + 2).view("<f2"), device=self.device)

    def scaled(self, start: int, factors: NDArray[Any]) -> tp.Tensor:
        """The float16 at `start` of each block, times that block's whole numbers."""
        return tp.cast(self.half(start), tp.float32) * tp.asarray(factors, tp.float32, self.device)

    def matrix(
        self, bits: int, codes: Bytes, scales: tp.Tensor, biases: tp.Tensor | None = None
    ) -> Quantized:
        by_row = (self._rows, -1)
        words = tp.asarray(codes.reshape(by_row).view("<u4"), device=self.device)
        biases = None if biases is None else tp.reshape(biases, by_row)
        return Quantized(words, tp.reshape(scales, by_row), biases, bits)


def _side_by_side(first: Bytes, second: Bytes, run: int) -> Bytes:
    """`run` bytes of each in turn."""
    runs = [half.reshape(-1).view(f"V{run}") for half in (first, second)]
    return np.stack(runs, -1).view(np.uint8)


def _nibbles_in_order(packed: Bytes, run: int) -> Bytes:
    """GGUF fills the low nibbles of `run` bytes and then the high ones. We fill byte by byte."""
    pairs = packed.view("<u2")
    crossed = (pairs ^ pairs >> 4) & 0x00F0
    swapped = pairs ^ crossed ^ crossed << 4  # now the two low nibbles, then the two high ones
    return _side_by_side(swapped.astype(np.uint8), (swapped >> 8).astype(np.uint8), run // 2)


def _nibbles_as_bytes(packed: Bytes, run: int) -> Bytes:
    return _side_by_side(packed & 15, packed >> 4, run).reshape(len(packed), -1)


def _q8_0(blocks: _Blocks) -> Quantized:
    return blocks.matrix(8, blocks.field(2, 34) ^ 128, blocks.half(0))


def _q4_0(blocks: _Blocks) -> Quantized:
    return blocks.matrix(4, _nibbles_in_order(blocks.field(2, 18), 16), blocks.half(0))


def _q4_1(blocks: _Blocks) -> Quantized:
    codes = _nibbles_in_order(blocks.field(4, 20), 16)
    return blocks.matrix(4, codes, blocks.half(0), blocks.half(2))


def _q5_0(blocks: _Blocks) -> Quantized:
    fifth = np.unpackbits(blocks.field(2, 6).reshape(-1), bitorder="little").reshape(-1, 32)
    codes = _nibbles_as_bytes(blocks.field(6, 22), 16) | fifth * np.uint8(16)
    return blocks.matrix(8, codes + np.uint8(128 - 16), blocks.half(0))


def _q4_k(blocks: _Blocks) -> Quantized:
    # Eight scales and eight minimums of six bits. The first four of each lie in a byte, whose two
    # spare bits top the nibbles of the last four.
    scales, minimums, nibbles = (blocks.field(at, at + 4) for at in (4, 8, 12))
    scales = np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, nibbles >> 4 | minimums >> 6 << 4])
    codes = _nibbles_in_order(blocks.field(16, 144), 32)
    return blocks.matrix(4, codes, blocks.scaled(0, scales), -blocks.scaled(2, minimums))


def _q6_k(blocks: _Blocks) -> Quantized:
    # In each half of a block, 32 bytes hold the top two bits of four runs of 32 weights.
    tops = blocks.field(128, 192).view("V32")
    runs = [(tops.view(np.uint8) >> shift & 3).view("V32") for shift in (0, 2, 4, 6)]
    high = np.stack(runs, -1).view(np.uint8).reshape(-1, 256)
    codes = _nibbles_as_bytes(blocks.field(0, 128), 64) | high * np.uint8(16)
    scales = blocks.scaled(208, blocks.field(192, 208).view(np.int8))
    return blocks.matrix(8, codes + np.uint8(128 - 32), scales)


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int
    dtype: tp.DType | None = None  # unless it is quantized
    repack: Callable[[_Blocks], Quantized] | None = None
    form: Hashable = None  # equal where the repacked rows of two types fit one matrix

    def bytes_of(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes

    def read(self, rows: Bytes, device: str) -> tp.Tensor | Quantized:
        if self.repack:
            return self.repack(_Blocks(rows, self.block_bytes, device))
        assert self.dtype is not None
        return tp.asarray(rows.view(self.dtype.numpy), device=device)


# By their numbers in the file.
TYPES = {
    0: TensorType("F32", 1, 4, tp.float32),
    1: TensorType("F16", 1, 2, tp.float16),
    30: TensorType("BF16", 1, 2, tp.bfloat16),
    8: TensorType("Q8_0", 32, 34, None, _q8_0, "Q8_0"),
    2: TensorType("Q4_0", 32, 18, None, _q4_0, "Q4_0"),
    3: TensorType("Q4_1", 32, 20, None, _q4_1, "Q4_1"),
    6: TensorType("Q5_0", 32, 22, None, _q5_0, "Q8_0"),
    12: TensorType("Q4_K", 256, 144, None, _q4_k, "Q4_K"),
    14: TensorType("Q6_K", 256, 210, None, _q6_k, "Q6_K"),
}


def type_name(code: int) -> str:
    from gguf import GGMLQuantizationType

    return next((kind.name for kind in GGMLQuantizationType if kind == code), f"number {code}")
