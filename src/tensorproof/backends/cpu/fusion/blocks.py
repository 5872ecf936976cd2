"""How a group's elements are cut into blocks."""

import math
from typing import NamedTuple

from tensorproof.backends.cpu.fusion.members import LONGEST_ROW
from tensorproof.backends.planning import Loops
from tensorproof.kernels.capturing.groups import Group, Input

# Small blocks interleave memory's work with the processor's. Rows have more stages to pay for.
_ELEMENTS, _ROW_ELEMENTS = 1024, 2048
LONG_ROW = 256
"""Shorter rows are better laid side by side than taken one at a time."""
# A whole number of fold blocks, on every instruction set.
_TOTAL_ELEMENTS = 2048
# Blocks of a multiple of this begin on a cache line, whatever the dtype.
_ALIGNED_ELEMENTS = 64


class Layout(NamedTuple):
    """An operand as rows of a given width, with strides in elements."""

    rows: Loops
    step: int


class Blocks(NamedTuple):
    """A block is whole rows, or else a piece of one."""

    rows: int
    width: int
    block_rows: int
    block_width: int

    @property
    def elements(self) -> int:
        return self.block_rows * self.block_width

    def layout_of(self, source: Input) -> Layout | None:
        """None unless one step leads through each block's rows, and another along them."""
        rows, step = list(source.loops), 0
        if not source.is_per_row and rows:
            length, (step,) = rows.pop()
            if length % self.width:
                return None
            if length > self.width:
                rows.append((length // self.width, (step * self.width,)))
        return None if len(rows) > 1 and rows[-1][0] % self.block_rows else Layout(rows, step)


def blocks_of(group: Group) -> Blocks:
    size = group.rows * group.width
    if group.width > LONGEST_ROW:
        return Blocks(1, size, 1, _TOTAL_ELEMENTS)
    width, wanted = group.width, _ROW_ELEMENTS
    if width == 1:
        # The rows are chosen so that broadcast and sliced inputs can be read where they lie.
        runs = [source.loops[-1][0] for source in group.inputs if source.loops]
        width, wanted = math.gcd(size, *runs), _ELEMENTS
        if width >= 2 * wanted:
            return Blocks(size // width, width, 1, wanted)
    rows = max(wanted // width, 1)
    aligned = _ALIGNED_ELEMENTS // math.gcd(_ALIGNED_ELEMENTS, width)
    if rows >= aligned:
        rows -= rows % aligned
    return Blocks(size // width, width, min(rows, size // width), width)
