"""Kernel arguments, field for field as the structs in `kernels/` have them.

A struct is a tuple of its fields here, and every field is 8 bytes wide.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorproof.backends.planning import Loops, split_innermost
from tensorproof.kernels.spec import MAX_RANK, Shape, merge_axes

Value: TypeAlias = "int | float | tuple[Value, ...]"
Struct: TypeAlias = tuple[Value, ...]


def encoded(value: Value) -> Any:
    """`value` as a NumPy scalar, which CuPy passes by its bytes."""
    packed = _packed(value)
    if isinstance(value, tuple):
        return np.frombuffer(packed, [("fields", np.uint64, (len(packed) // 8,))])[0]
    return np.frombuffer(packed, np.float64 if isinstance(value, float) else np.int64)[0]


def _packed(value: Value) -> bytes:
    if isinstance(value, tuple):
        return b"".join(map(_packed, value))
    if isinstance(value, float):
        return struct.pack("d", value)
    return struct.pack("Q", value % 2**64)


def ceil_div(amount: int, per: int) -> int:
    return -(-amount // per)


def divisor(value: int) -> Struct:
    """A `Divisor`, which is exact for dividends below 2^63."""
    shift = (value - 1).bit_length()
    return value, (2**shift - value) * 2**64 // value + 1, shift


def strided_indexer(loops: Loops, operands: int = 1) -> Struct:
    """A `StridedIndexer`."""
    used: Struct = tuple((divisor(length), *steps) for length, steps in reversed(loops))
    return len(loops), used, (0,) * (MAX_RANK - len(loops)) * (3 + operands)


def pack_indexer(
    shape: Shape, strides: Sequence[Shape], pack: int, *, along_rows: bool = False
) -> tuple[int, Struct]:
    """The number of threads that a `PackIndexer` takes, and the struct.

    With `along_rows` the last operand stays the same within a pack, if need be by packs of one.
    """
    loops = merge_axes(shape, strides)
    if along_rows and loops and loops[-1][1][-1] != 0:
        loops.append((1, (1,) * (len(strides) - 1) + (0,)))
    rows, width, steps = split_innermost(loops, len(strides))
    packs_per_row = ceil_div(width, pack)
    packs = math.prod(length for length, _ in rows) * packs_per_row
    return packs, (packs, width, divisor(packs_per_row), steps, strided_indexer(rows, len(strides)))
