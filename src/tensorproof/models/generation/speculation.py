"""Speculative decoding: guesses go through the model beside the last token, in one step.

Their logits are kept, and used if the text turns out to be as guessed. Every token is still drawn
from the model's own logits with the same random bits, so the loop knows nothing of this.
No choice here reads a clock, so a seed repeats its text even where more rows round differently.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.quantized_matrix import Quantized, bytes_of
from tensorproof.models.generation.guessers import Drafter, Guess, Lookup
from tensorproof.models.generation.loop import Continuation
from tensorproof.models.generation.prefix_cache import PrefixCache
from tensorproof.models.generation.sampling import Sampler
from tensorproof.models.language_model import LanguageModel
from tensorproof.nn.linear import Projection

# The tokens in a step. Each width needs a recording, so there are few.
WIDTHS = (2, 4, 8)
# Past this, codes in MLX's layouts are summed in another order, which int8 activations magnify.
WIDEST_OVER_INT8_CODES = 4
# Costs are in steps of one token. A width's first use bears a share of its recording.
NEW_WIDTH_COST = 0.3
# What each further token adds to a step: over weights that are read once for all, over codes that
# become floats for each, and over experts, of which each token needs others.
ROW_COST, DECODED_ROW_COST, EXPERT_ROW_COST = 0.1, 0.3, 0.5
# About this share of the experts is read for a token.
EXPERT_SHARE = 1 / 8
# The estimates are rough, so a smaller gain is not worth the risk.
LEAST_GAIN = 1.1
# A guess from the text that is this likely needs no draft.
SURE_ENOUGH = 0.7


class _StepCost(NamedTuple):
    weight_bytes: float  # that one token reads
    row: float
    widest: int

    @classmethod
    def of(cls, model: LanguageModel) -> "_StepCost":
        total, weighted, widest = 1.0, 0.0, WIDTHS[-1]
        for layer in model.module.modules():
            if isinstance(layer, Projection):
                weight = layer.weight._stored()
                read, row = float(bytes_of(weight)), ROW_COST
                if isinstance(weight, Quantized) and layer.compute is not tp.int8:
                    row = DECODED_ROW_COST
                elif isinstance(weight, Quantized) and not weight.format:
                    widest = WIDEST_OVER_INT8_CODES
                if isinstance(layer, nn.ExpertLinear):
                    read, row = read * EXPERT_SHARE, EXPERT_ROW_COST
                total, weighted = total + read, weighted + read * row
        return cls(total, max(weighted / total, ROW_COST), widest)


class Lookahead:
    """Reads one text as its `PrefixCache` would, and ahead of it where that is likely to pay."""

    def __init__(
        self,
        cache: PrefixCache,
        row: Continuation,
        sampler: Sampler,
        looks_up: bool,
        draft: PrefixCache | None,
    ) -> None:
        self._cache, self._row, self._cost = cache, row, _StepCost.of(cache.model)
        self._lookup, self._drafter = Lookup() if looks_up else None, None
        if draft is not None:
            share = _StepCost.of(draft.model).weight_bytes / self._cost.weight_bytes
            self._drafter = Drafter(draft, row, sampler, share + self._cost.row)
        self._used_widths: set[int] = set()
        self._length = 0  # of the last call's text
        self._logits: tp.Tensor | None = None  # of the last step
        self._start, self._guesses = 0, list[int]()  # the text's length then, and what followed
        self._meant = 0  # of those guesses. The others only fill the width.

    def read(self, ids: list[int], lasting: Callable[[], int] | None = None) -> tp.Tensor:
        """`ids` goes on from the last call's, unless it is a prompt, which comes with `lasting`."""
        last = None if lasting else self._logits
        for guesser in (self._lookup, self._drafter):
            if guesser is not None:
                guesser.follow(ids, is_new=last is None)
        # Tokens that a constraint forces come several at once, and take a step of their own.
        self._length, is_next = len(ids), len(ids) == self._length + 1
        if last is not None and is_next:
            if (new := ids[self._start :]) == self._guesses[: len(new)]:
                self._row.right_guesses += len(new) <= self._meant
                self._cache.confirmed = ids
                return last[:, len(new)]
            guesses, self._meant = self._guess(ids, last)
            if guesses and (logits := self._cache.try_out(ids, guesses)) is not None:
                self._start, self._guesses, self._logits = len(ids), guesses, logits
                self._row.guesses += self._meant
                return logits[:, 0]
        logits = self._cache.read(ids, lasting)
        self._start, self._guesses, self._logits = len(ids), [], logits[:, None]
        return logits

    def _guess(self, ids: list[int], like: tp.Tensor) -> tuple[list[int], int]:
        """Tokens that fill the width with the best promise, if any, and how many are guesses."""
        decoder = self._cache.rewound(ids)
        unread, room = len(ids) - decoder.length, min(decoder.room_to_try, self._cost.widest)
        widths = [width for width in WIDTHS if unread < width <= room]
        # The text's last token is never read.
        most = min(max(widths, default=0) - unread, self._row.most - self._row.ready - 1)
        if most < 1:
            return [], 0
        guesses = self._lookup.guesses(ids, most) if self._lookup else []
        is_sure = guesses and guesses[0].chance >= SURE_ENOUGH
        if self._drafter and not is_sure and (drafted := self._drafter.guesses(ids, most, like)):
            # These are paid for, so none is dropped.
            guesses, width = drafted, min(w for w in widths if w >= unread + len(drafted))
        else:
            gain, width = max((self._gain(guesses, unread, width), width) for width in widths)
            if not guesses or gain < LEAST_GAIN:
                return [], 0
        self._used_widths.add(width)
        tokens = [guess.token for guess in guesses[: width - unread]]
        return tokens + tokens[-1:] * (width - unread - len(tokens)), len(tokens)

    def _gain(self, guesses: Sequence[Guess], unread: int, width: int) -> float:
        """The tokens to expect for a cost, over those of a step without guesses."""
        chances = (guess.chance for guess in guesses[: width - unread])
        cost = 1 + self._cost.row * (width - 1) + NEW_WIDTH_COST * (width not in self._used_widths)
        return (1 + sum(accumulate(chances, mul))) * (1 + self._cost.row * (unread - 1)) / cost
