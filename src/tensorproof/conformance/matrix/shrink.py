"""Make a failing case as small and as plain as it can be while it still fails."""

import re
from collections.abc import Callable
from math import prod

from tensorproof.conformance.contracts.common.cases import Case, Cell, Input
from tensorproof.conformance.contracts.common.choices import Made, TooLargeError, parse
from tensorproof.conformance.contracts.common.draft import SKIP
from tensorproof.conformance.matrix import fuzzing

_SMALL = range(1, 9)
_OF_AN_AXIS = re.compile(r"(n|.*\.step|.*\.pad)(\d)")


class _Shrinker:
    def __init__(self, cell: Cell, name: str, fails: Callable[[str], bool]) -> None:
        self._cell, self._fails = cell, fails
        self.case, self._choices = fuzzing.build(cell, parse(name))
        self._tried = {name}

    def simplify_each(self) -> bool:
        """One pass over the decisions. Returns whether any became simpler."""
        before = self.case.name
        # Dropping comes first: each decision that goes makes the other steps cheaper and surer.
        for key in list(self._choices.made):
            self._attempt(key, None)
        for key in list(self._choices.made):
            value = self._choices.made.get(key)
            if isinstance(value, str):
                options = list(self._choices.options[key])
                any(self._attempt(key, option) for option in options[: options.index(value)])
            elif value is not None and key != SKIP:
                self._lower(key, value)
        for axis in reversed(range(int(self._choices.made.get("rank", 0)))):
            self._accept(_without_axis(self._choices.made, axis))
        return self.case.name != before

    def _lower(self, key: str, value: int) -> None:
        if any(self._attempt(key, small) for small in _SMALL if small < value):
            return
        # A seed's size means nothing. Any other number falls by powers of two, which keep its
        # remainders: a fault in a vector's tail or a tile's edge depends on those.
        for bit in reversed(range(0 if key == "seed" else value.bit_length())):
            while value - 2**bit > _SMALL[-1] and self._attempt(key, value - 2**bit):
                value -= 2**bit

    def _attempt(self, key: str, value: int | str | None) -> bool:
        if key not in self._choices.made:
            return False
        made = {other: kept for other, kept in self._choices.made.items() if other != key}
        return self._accept(made if value is None else made | {key: value})

    def _accept(self, made: Made) -> bool:
        """Take these decisions if they fail. A tensor made shorter keeps its start, or its end."""
        try:
            old, new = _sizes(self.case), _sizes(fuzzing.build(self._cell, made)[0])
        except TooLargeError:
            return False
        lost = {max(a - b, 0) for a, b in zip(old, new, strict=False)}
        for count in sorted({0, *lost}):
            case, choices = fuzzing.build(
                self._cell, {**made, SKIP: int(made.get(SKIP, 0)) + count}
            )
            if case.name not in self._tried:
                self._tried.add(case.name)
                if self._fails(case.name):
                    self.case, self._choices = case, choices
                    return True
        return False


def _sizes(case: Case) -> list[int]:
    return [prod(x.shape) for x in case.inputs.find(Input)]


def _without_axis(made: Made, axis: int) -> Made:
    """The decisions with one axis taken out, and those before it moved up."""
    kept = {}
    for key, value in made.items():
        match = _OF_AN_AXIS.fullmatch(key)
        if match is None:
            kept[key] = int(value) - (int(value) > axis) if key in ("rank", "axis") else value
        elif (own := int(match[2])) != axis:
            kept[f"{match[1]}{own - (own > axis)}"] = value
    return kept


def shrink(cell: Cell, name: str, fails: Callable[[str], bool]) -> str:
    """The name of a case that `fails`, and that no single step makes simpler."""
    shrinker = _Shrinker(cell, name, fails)
    while shrinker.simplify_each():
        pass
    return shrinker.case.name
