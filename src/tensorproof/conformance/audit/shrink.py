"""Make a failing call as small and as plain as it can be while it fails in the same way."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorproof.conformance.audit.edits import all_dense, cut, holding, lengths, without
from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import Array, comparable, is_float, wide
from tensorproof.conformance.contracts.common.layouts import Operand

# An attempt counts once more for each so many elements.
_COSTLY_SIZE = 2**18
# Past this many values in an operand, a shorter text is worth the search.
_FEW = 4
_ROWS_TRIED = 6
_VECTOR = 16

StillFails: TypeAlias = Callable[[Arguments, bool], bool]
"""Takes a call, and whether its values are new ones and not merely fewer."""


class Budget(NamedTuple):
    attempts: int = 400
    per_shape: int = 1
    """What an attempt counts for if a compiler would see it as a new call."""


def shrink(
    arguments: Arguments,
    still_fails: StillFails,
    budget: Budget,
    worst: Callable[[], Mapping[int, int]] = dict,
    drops: bool = True,
) -> Arguments:
    """Take each simpler call that still fails, until none does. `drops` lets options go too.

    `worst` gives the place of the worst element so far, by the length of each axis.
    """
    shrinker, before = _Shrinker(arguments, still_fails, budget), None
    while before is not shrinker.arguments:
        before = shrinker.arguments
        if any(operand.steps for operand in shrinker.operands):
            shrinker.attempt(all_dense(before))
        for option in before.kwargs if drops else ():
            shrinker.attempt(without(shrinker.arguments, option))
        # Constants come before the cuts, after which a fault may depend on every value left.
        shrinker.simplify_values(_constants)
        shrinker.shorten(worst)
        if before is shrinker.arguments:
            shrinker.simplify_values(_plainer)
    return shrinker.arguments


class _Shrinker:
    def __init__(self, arguments: Arguments, still_fails: StillFails, budget: Budget) -> None:
        self.arguments, self._still_fails = arguments, still_fails
        self._left, self._per_shape = budget

    @property
    def operands(self) -> list[Operand]:
        return self.arguments.find(Operand)

    def attempt(self, candidate: Arguments, has_new_values: bool = False) -> bool:
        if self._left <= 0:
            return False
        self._left -= 1 if has_new_values else self._per_shape
        self._left -= sum(x.values.size for x in candidate.find(Operand)) // _COSTLY_SIZE
        if fails := self._still_fails(candidate, has_new_values):
            self.arguments = candidate
        return fails

    def simplify_values(self, simpler: Callable[[Array], Iterator[Array]]) -> None:
        for n, operand in enumerate(self.operands):
            for values in simpler(operand.values) if self._left > 0 else ():
                other = holding(operand, values)
                if other.values.tobytes() == operand.values.tobytes():
                    continue
                if self.attempt(self.arguments.substitute(Operand, {n: other}), True):
                    break

    def shorten(self, worst: Callable[[], Mapping[int, int]]) -> None:
        for length in lengths(self.arguments):
            while length > 1 and self._left > 0:
                parts = _parts(length, worst().get(length, 0))
                kept = (p for p in parts if self.attempt(cut(self.arguments, {length: p})))
                if (part := next(kept, None)) is None:
                    break
                length = part.stop - part.start


def _parts(length: int, worst: int) -> list[slice]:
    """The boldest cut first, since each attempt may cost a compilation."""
    half = (length + 1) // 2
    around = [(min(worst // n * n, length - n), n) for n in (1, min(half, _VECTOR))]
    parts = dict.fromkeys((*around, (0, half), (length - half, half)))
    return [slice(start, start + n) for start, n in parts]


def _constants(values: Array) -> Iterator[Array]:
    """Ones, zeros, its own values that are likeliest to be the cause, then one row repeated."""
    numbers = comparable(values)
    if (numbers == 1).all() or (numbers == 0).all():
        return
    yield np.ones_like(values)
    yield np.zeros_like(values)
    # `argmax` finds a NaN, if there is one.
    places = (np.argmax(numbers), np.argmin(numbers), np.argmin(np.abs(wide(values))))
    for place in dict.fromkeys((*map(int, places), 0)):
        yield np.full_like(values, values.flat[place])
    if values.ndim > 1 and values.size > _FEW:
        for axis in np.argsort(values.shape)[::-1]:
            rows = np.unique(np.linspace(0, values.shape[axis] - 1, _ROWS_TRIED, dtype=int))
            for row in rows:
                yield np.broadcast_to(np.take(values, [row], axis), values.shape)


def _is_constant(values: Array) -> bool:
    return values.tobytes() == values.flat[:1].tobytes() * values.size


def _plainer(values: Array) -> Iterator[Array]:
    """Where nothing repeats: fewer digits, and then stretches of one value."""
    flat = values.reshape(-1)
    if is_float(values):
        with np.errstate(all="ignore"):
            yield np.round(wide(values)).astype(values.dtype)
    if flat.size > _FEW and not _is_constant(values):
        for pieces in (2, 4, 8):
            for piece in np.array_split(np.arange(flat.size), min(pieces, flat.size)):
                levelled = flat.copy()
                levelled[piece] = flat[piece[0]]
                yield levelled.reshape(values.shape)
