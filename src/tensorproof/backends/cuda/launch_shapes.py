"""How work is cut into blocks and thread groups.

It follows from the shapes, and never from the size of the GPU, so that the order of a sum
is the same on all of them.
"""

import math
from dataclasses import dataclass

from tensorproof.backends.cuda.arguments import Struct, ceil_div, divisor, strided_indexer
from tensorproof.backends.planning import Loops, loops_over
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.spec import Spec

# The kernels' headers have the same four.
WARP = 32
THREADS = 256
MAX_GROUP_SIZE = 512
PACKS_PER_TILE = 4

FILLING_BLOCKS = 1024
"""About as many as the largest GPUs run at once."""
FILLING_THREADS = 1 << 16
"""With fewer, a kernel waits on the memory's latency rather than on its bandwidth."""

# A second launch costs about as much as a thread group takes for these.
_MOST_TILES_UNSPLIT = 4


def pack_of(dtype: DType) -> int:
    """The elements in a `Pack`."""
    return 8 if dtype.itemsize <= 2 else 4


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@dataclass(frozen=True)
class Rows:
    """The `Rows` of rows.cuh."""

    starts: Loops
    length: int
    group_size: int
    tiles_per_part: int
    parts: int

    @property
    def count(self) -> int:
        return math.prod(n for n, _ in self.starts)

    @property
    def is_one_tile(self) -> bool:
        return self.tiles_per_part == self.parts == 1

    @property
    def threads(self) -> int:
        return max(self.group_size, THREADS)

    @property
    def blocks(self) -> int:
        return ceil_div(self.count * self.parts * self.group_size, self.threads)

    @property
    def struct(self) -> Struct:
        sizes = self.count, self.length, self.group_size, self.tiles_per_part
        return *sizes, divisor(self.parts), strided_indexer(self.starts)


def cut_rows(
    starts: Loops, length: int, dtype: DType, most_parts: int, longest_part: int | None = None
) -> Rows:
    count, packs = math.prod(n for n, _ in starts), ceil_div(length, pack_of(dtype))
    group_size = power_of_two(ceil_div(packs, PACKS_PER_TILE))
    if group_size <= MAX_GROUP_SIZE:
        while group_size < min(packs, THREADS) and count * group_size < FILLING_THREADS:
            group_size *= 2
        return Rows(starts, length, group_size, 1, 1)
    group_size = THREADS if most_parts > 1 else MAX_GROUP_SIZE
    # One pack more leaves room to follow the alignment of any row.
    tiles = ceil_div(packs + 1, group_size * PACKS_PER_TILE)
    parts = 1 if tiles <= _MOST_TILES_UNSPLIT else ceil_div(FILLING_BLOCKS, count)
    parts = max(parts, ceil_div(length, longest_part or length))
    tiles_per_part = ceil_div(tiles, min(parts, most_parts))
    return Rows(starts, length, group_size, tiles_per_part, ceil_div(tiles, tiles_per_part))


def rows_of(x: Spec, most_parts: int) -> Rows:
    """For a kernel that works along the last axis, which is dense."""
    return cut_rows(loops_over(x.shape[:-1], x), x.shape[-1], x.dtype, most_parts)
