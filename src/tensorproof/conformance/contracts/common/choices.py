"""The decisions that make a fuzzed case. Written out they are its name, so a name rebuilds it.

Each decision has a simplest outcome, which the name leaves out. `rank=2+n0=67+x.step0=2` is a
matrix of 1 by 67 whose columns are stepped, with everything else as plain as it can be.
"""

from collections.abc import Mapping, Sequence
from math import prod
from random import Random
from typing import TypeAlias

Made: TypeAlias = Mapping[str, int | str]

_PLAIN = "plain"
# Enough for every threaded and tiled path, and still quick for the reference.
_MOST_ELEMENTS = 700_000
_BUDGETS = {40: 30, 1_000: 35, 20_000: 24, 200_000: 8, _MOST_ELEMENTS: 3}
_RANK_WEIGHTS = (1, 6, 9, 7, 4, 3)


class TooLargeError(ValueError):
    """These decisions would take too much time or memory."""


def name_of(made: Made) -> str:
    return "+".join(f"{key}={value}" for key, value in made.items()) or _PLAIN


def parse(name: str) -> dict[str, int | str]:
    pairs = (part.partition("=") for part in name.split("+") if name != _PLAIN)
    return {
        key: int(text) if text.isdecimal() and len(text) <= 20 else text for key, _, text in pairs
    }


class Choices:
    """Decides at random, or repeats the decisions that it is given."""

    def __init__(self, source: Random | Made) -> None:
        self._rng = source if isinstance(source, Random) else None
        self._given: Made = {} if isinstance(source, Random) else source
        self._decided: set[str] = set()
        self.made: dict[str, int | str] = {}
        self.options: dict[str, Sequence[str]] = {}
        """For each `pick`, what there was to pick from, simplest first."""

    def number(self, key: str, low: int, high: int, chance: float = 1.0) -> int:
        """From `low`, the simplest, to `high`. Only with `chance` is it drawn at all."""
        if self._rng is None:
            value = self._given_number(key, low)
        else:
            value = self._rng.randint(low, high) if self._rng.random() < chance else low
        return self._note(key, max(low, min(value, high)), low)

    def rank(self, ranks: range, chance: float = 1.0) -> int:
        """Two or three axes are the likeliest. Only with `chance` is it above the least."""
        if self._rng is None or self._rng.random() >= chance:
            return self.number("rank", ranks[0], ranks[-1], chance=0)
        (rank,) = self._rng.choices(ranks, [_RANK_WEIGHTS[rank] for rank in ranks])
        return self._note("rank", rank, ranks[0])

    def signed(self, key: str, most: int) -> int:
        """From `-most` to `most`. The simplest is 0."""
        size = self.number(key, 0, most)
        return -size if self.flag(f"{key}-negative", 0.5) else size

    def unused(self, key: str, high: int) -> int:
        """A number that is zero until the shrinker sets it."""
        return self.number(key, 0, high, chance=0)

    def flag(self, key: str, chance: float) -> bool:
        return bool(self.number(key, 0, 1) if self._rng is None else self._toss(key, chance))

    def pick(self, key: str, options: Sequence[str], chance: float = 1.0) -> str:
        """One of `options`, of which the first is the simplest. One listed twice is likelier."""
        self._claim(key)
        self.options[key] = options
        if self._rng is None:
            value = str(self._given.get(key))
        else:
            value = self._rng.choice(options) if self._rng.random() < chance else options[0]
        if value == options[0] or value not in options:
            return options[0]
        self.made[key] = value
        return value

    def sizes(self, *keys: str, least: int = 0, scale: float = 1) -> list[int]:
        """Sizes that share one budget of elements, which `scale` widens. The simplest is 1."""
        if self._rng is None:
            sizes = [self._given_number(key, 1) for key in keys]
        else:
            sizes = _random_sizes(self._rng, len(keys), scale)
        self.afford(prod(max(size, 1) for size in sizes) / scale)
        return [self._note(key, max(n, least), 1) for key, n in zip(keys, sizes, strict=True)]

    def afford(self, elements: float) -> None:
        if elements > 2 * _MOST_ELEMENTS:
            raise TooLargeError

    def _toss(self, key: str, chance: float) -> int:
        assert self._rng is not None
        return self._note(key, int(self._rng.random() < chance), 0)

    def _given_number(self, key: str, simplest: int) -> int:
        value = self._given.get(key)
        return value if isinstance(value, int) else simplest

    def _claim(self, key: str) -> None:
        """A name has one value for each key, so a second decision could not be rebuilt."""
        assert key not in self._decided, f"the fuzzer decides {key} twice"
        self._decided.add(key)

    def _note(self, key: str, value: int, simplest: int) -> int:
        self._claim(key)
        if value != simplest:
            self.made[key] = value
        return value


def _random_sizes(rng: Random, count: int, scale: float) -> list[int]:
    """Split a budget unevenly, so that long, wide, square and degenerate shapes all come up."""
    (elements,) = rng.choices(list(_BUDGETS), list(_BUDGETS.values()))
    budget = elements * scale * rng.uniform(0.1, 1)
    shares = [rng.expovariate(1) * (rng.random() > 0.12) for _ in range(count)]
    # A split by exponents seldom gives a few hundred, where each remainder of a block is a path.
    middling = rng.randint(9, 300) if count and rng.random() < 0.4 else 1
    sizes = [round(max(budget / middling, 1) ** (share / (sum(shares) or 1))) for share in shares]
    if middling > 1:
        sizes[rng.choice((-1, rng.randrange(count)))] = middling
    return [0 if rng.random() < 0.04 / count else _near_an_edge(rng, size) for size in sizes]


def _near_an_edge(rng: Random, size: int) -> int:
    """Often a size at or beside the end of a vector, a tile or a block."""
    if size < 8 or rng.random() < 0.55:
        return size
    block = 1 << rng.randint(max(2, size.bit_length() - 4), size.bit_length() - 1)
    return size // block * block + rng.choice((-1, 0, 0, 1))
