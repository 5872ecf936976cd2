"""Random operands: their shapes, their layouts and their values."""

from dataclasses import dataclass, replace
from itertools import permutations
from math import factorial, prod
from zlib import crc32

import numpy as np
from numpy.random import Generator

from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cell,
    Input,
)
from tensorproof.conformance.contracts.common.choices import Choices
from tensorproof.conformance.contracts.common.data import (
    Fill,
)
from tensorproof.conformance.contracts.common.dtypes import (
    Array,
    Shape,
)
from tensorproof.conformance.contracts.common.layouts import (
    Broadcast,
    Layout,
    Operand,
    Permute,
    Slice,
    ViewStep,
    build_operand,
)
from tensorproof.conformance.contracts.common.values import WHOLE, Kinds, anything, stream

SKIP = "skip"
MOST_AXES = 5
SOME_AXES = range(1, MOST_AXES + 1)
STEPS = {"one": 1, "two": 2, "seven": 7, "back": -1, "back-three": -3}
_STRIDES = {"one": 1, "two": 2, "three": 3, "back": -1, "back-two": -2, "zero": 0}
# Past this many terms, a sum of the largest whole products may round in float32.
_EXACT_TERMS = 2**24 // 16


@dataclass(frozen=True, slots=True)
class _Viewed(Input):
    """An input whose layout was drawn at random, and is none of the named ones."""

    drawn: Layout = ((), ())

    def draw(self, rng: Generator) -> Operand:
        return build_operand(
            self.drawn,
            self.shape,
            self.dtype,
            self.layout,
            lambda shape: self.fill(rng, shape, self.dtype),
        )


class Draft:
    """A case of `cell` in the making.

    Axes are numbered from the last, so that decisions keep their meaning as the rank shrinks.
    """

    def __init__(self, cell: Cell, choices: Choices) -> None:
        self.cell, self.choose = cell, choices
        self._seed = choices.number("seed", 0, 999_999)
        self._skip = choices.unused(SKIP, 2**32)
        self._kinds: set[str] = set()
        self._repeats = False

    def shape(
        self,
        *others: str,
        ranks: range = range(MOST_AXES + 1),
        least: int = 0,
        scale: float = 1,
        chance: float = 1,
    ) -> tuple[Shape, list[int]]:
        """A shape, and a size for each of `others` out of the same budget.

        Only with `chance` may the rank be above its least.
        """
        rank = self.choose.rank(ranks, chance)
        keys = [f"n{axis}" for axis in reversed(range(rank))]
        sizes = self.choose.sizes(*keys, *others, least=least, scale=scale)
        return tuple(sizes[:rank]), sizes[rank:]

    def axis(self, rank: int) -> int:
        """An axis, counted from either end."""
        axis = -1 - self.choose.number("axis", 0, rank - 1)
        return axis + rank if self.choose.flag("from-start", 0.5) else axis

    def axes(self, rank: int) -> int | Shape | None:
        """One axis, some, or None for all."""
        form = self.choose.pick("over", ("one", "all", "some"), 0.7) if rank else "all"
        if form != "some":
            return self.axis(rank) if form == "one" else None
        chosen = self.choose.number("axes", 0, 2**rank - 1)
        return tuple(-1 - axis for axis in range(rank) if chosen >> axis & 1)

    def narrowed(self, name: str, shape: Shape, keep_rank: bool = False) -> Shape:
        """A shape that broadcasts to `shape`."""
        lacks = 0 if keep_rank else self.choose.number(f"{name}.lacks", 0, len(shape), 0.2)
        shape = shape[lacks:]
        units = self.choose.number(f"{name}.units", 0, 2 ** len(shape) - 1, 0.25)
        return tuple(1 if units >> (len(shape) - 1 - a) & 1 else n for a, n in enumerate(shape))

    def permutation(self, key: str, rank: int, chance: float = 1.0) -> Shape:
        orders = list(permutations(range(rank)))
        return orders[self.choose.number(key, 0, factorial(rank) - 1, chance)]

    def tensor(
        self, name: str, shape: Shape, kinds: Kinds | None = None, dtype: str | None = None
    ) -> Input:
        dtype = dtype or self.cell.dtype
        fill = self._fill(name, kinds or anything(dtype))
        self.choose.afford(prod(shape))
        layout, description = self._layout(name, shape)
        self.choose.afford(prod(layout[0]) / 3)
        if not layout[1]:
            return Input(dtype, shape, fill)
        return _Viewed(dtype, shape, fill, description, layout)

    def scalar(self, name: str) -> float:
        """A Python number that the cell's dtype holds."""
        fill = self._fill(name, anything(self.cell.dtype))
        with np.errstate(all="ignore"):
            number: float = fill(np.random.default_rng(0), (), self.cell.dtype).item()
        return number

    def bounded(self, call: Case, terms: int | None = None) -> Case:
        """The call, with the tightest growth of error that its values allow.

        `terms` is given where the op is a plain sum of that many values or products.
        """
        if terms is not None and terms <= _EXACT_TERMS and self._kinds <= {*WHOLE, "anywhere"}:
            return call.exact()
        independent = self._kinds <= {"noise", "anywhere"} and not self._repeats
        return replace(call, data="random" if independent else "any")

    def _fill(self, name: str, kinds: Kinds) -> Fill:
        # Noise comes up more often than the others, since its bound is the tightest.
        options = [*kinds, *["noise"] * (len(kinds) // 3 * ("noise" in kinds))]
        kind = self.choose.pick(name, options)
        self._kinds.add(kind)
        seed, skip = (self._seed, crc32(name.encode())), self._skip

        def fill(rng: Generator, shape: Shape, dtype: str) -> Array:
            return stream(kinds[kind], seed, skip, shape, dtype)

        return fill

    def _layout(self, name: str, shape: Shape) -> tuple[Layout, str]:
        """Any order of the axes in memory, each of them stepped, reversed, repeated or padded."""
        rank = len(shape)
        order = self.permutation(f"{name}.order", rank, 0.3)
        base: list[int] = []
        steps: list[ViewStep] = []
        if order != tuple(range(rank)):
            steps.append(Permute(tuple(order.index(axis) for axis in range(rank))))
        notes = [f"axes stored as {list(order)}"] * len(steps)
        repeats = False
        for axis, size in enumerate(shape):
            key, chance = rank - 1 - axis, 0.35 / rank
            stride = _STRIDES[self.choose.pick(f"{name}.step{key}", list(_STRIDES), chance)]
            margin = self.choose.number(f"{name}.pad{key}", 0, 9, chance)
            span = size * abs(stride) if stride else 1
            base.append(margin + span + bool(margin))
            if stride < 0:
                steps.append(Slice(axis, margin + span - 1, margin - 1 if margin else None, stride))
            elif margin or stride > 1:
                steps.append(Slice(axis, margin, margin + span, stride or 1))
            repeats |= stride == 0
            notes += [f"axis {axis} step {stride}"] * (stride != 1)
            notes += [f"axis {axis} offset {margin}"] * bool(margin)
        self._repeats |= repeats
        steps += [Broadcast(shape)] * repeats
        return (tuple(base[axis] for axis in order), tuple(steps)), f"({', '.join(notes)})"


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
