"""Logit bias, and the penalties for repetition, presence and frequency.

They touch only the tokens that are biased or have been seen, so a text keeps a short table of those
and the draw changes just their logits. Nothing is kept for each token of the vocabulary.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorproof import kernels as tp

# A table's length is this times a power of four, so that few lengths need recordings.
LEAST_ENTRIES = 256
# Changed logits are held within this, so that no difference of two overflows float32.
LARGEST_LOGIT = 1e37
# The rows of a table. An entry whose factor is 0 is empty.
_BIAS, _FACTOR, _DEDUCTION = range(3)


class Penalties(NamedTuple):
    bias: Mapping[int, float] = {}
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0

    @property
    def are_off(self) -> bool:
        return self == Penalties()


class Tally:
    """What one text has due for each token. A repetition counts the prompt, and the others not."""

    def __init__(self, penalties: Penalties, prompt: Iterable[int]) -> None:
        self._penalties = penalties
        self._places: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self.tokens = np.zeros(LEAST_ENTRIES, np.int64)
        self.table = np.zeros((3, LEAST_ENTRIES))
        for token, bias in penalties.bias.items():
            self._enter(token, _BIAS, bias)
        if penalties.repetition != 1:
            for token in set(prompt):
                self._enter(token, _FACTOR, penalties.repetition)

    def _enter(self, token: int, row: int, value: float) -> None:
        if token not in self._places:
            place = self._places[token] = len(self._places)
            if place == len(self.tokens):
                self.tokens = np.pad(self.tokens, (0, 3 * place))
                self.table = np.pad(self.table, ((0, 0), (0, 3 * place)))
            self.tokens[place], self.table[_FACTOR, place] = token, 1
        self.table[row, self._places[token]] = value

    def add(self, token: int) -> None:
        """Count a token that was written."""
        _, repetition, presence, frequency = self._penalties
        if repetition != 1:
            self._enter(token, _FACTOR, repetition)
        if presence or frequency:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            self._enter(token, _DEDUCTION, presence + count * frequency)


class Changes(NamedTuple):
    """The tallies of a batch, on its device."""

    places: tp.Tensor  # in the flattened logits
    table: tp.Tensor

    @classmethod
    def of(cls, tallies: Sequence[Tally], logits: tp.Tensor) -> "Changes":
        dtype = tp.float64 if logits.dtype is tp.float64 else tp.float32
        size = max(len(tally.tokens) for tally in tallies)
        places = np.zeros((len(tallies), size), np.int64)
        table = np.zeros((3, len(tallies), size), dtype.numpy)
        for row, tally in enumerate(tallies):
            places[row, : len(tally.tokens)] = tally.tokens + row * logits.shape[1]
            table[:, row, : len(tally.tokens)] = tally.table
        arrays = places.reshape(-1), table.reshape(3, -1)
        return cls(*(tp.asarray(array, device=logits.device) for array in arrays))

    def applied_to(self, logits: tp.Tensor) -> tp.Tensor:
        """In the order of transformers: the bias, then the repetition. The deductions come last."""
        bias, factor, deduction = tp.unstack(self.table)
        flat, is_used = tp.reshape(tp.cast(logits, bias.dtype), (-1,)), factor > 0
        old = tp.index_select(flat, self.places)
        new = old + bias
        new = tp.where(new < 0, new * factor, new / tp.where(is_used, factor, 1)) - deduction
        new = tp.where(bias == -math.inf, bias, tp.clip(new, -LARGEST_LOGIT, LARGEST_LOGIT))
        # Through zero, since adding the difference would round a second time.
        for term in (-old, new):
            flat = tp.index_add(flat, self.places, tp.where(is_used, term, 0))
        return tp.reshape(flat, logits.shape)
