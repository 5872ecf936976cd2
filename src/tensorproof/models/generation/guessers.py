"""Where guesses at the next tokens come from: the text so far, or a smaller model.

Each guess has a chance, which is how often its like have been right in this text.
"""

import math
import sys
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.generation.logprobs import Rater
from tensorproof.models.generation.loop import Continuation
from tensorproof.models.generation.prefix_cache import PrefixCache
from tensorproof.models.generation.sampling import Sampler

# An estimate counts for this many outcomes at first, and each outcome fades by this factor.
PRIOR_WEIGHT, FADING = 4.0, 0.95
# By the least length of a match, the chance that the text goes on as it did there.
MATCH_CHANCES = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.6, 8: 0.85}
LONGEST_MATCH = 32
# By the least probability that a draft gives its own token, the chance that it is right.
DRAFT_CHANCES = {0.0: 0.3, 0.25: 0.5, 0.5: 0.7, 0.8: 0.92}
# A draft that does not pay sits out this many tokens, and each time this factor more.
FIRST_REST, REST_GROWTH = 32, 8


class Guess(NamedTuple):
    token: int
    chance: float  # if those before it are right


class HitRate:
    def __init__(self, prior: float) -> None:
        self._prior, self._hits, self._tries = prior, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._hits + PRIOR_WEIGHT * self._prior) / (self._tries + PRIOR_WEIGHT)

    def note(self, is_hit: bool) -> None:
        self._hits, self._tries = self._hits * FADING + is_hit, self._tries * FADING + 1


class HitRates:
    """One for each range of some sign of a good guess."""

    def __init__(self, priors: dict[int, float] | dict[float, float]) -> None:
        self._floors, self._rates = list(priors), [HitRate(prior) for prior in priors.values()]

    def __getitem__(self, sign: float) -> HitRate:
        return self._rates[bisect_right(self._floors, sign) - 1]


class Lookup:
    """Finds the longest end of the text that came before, and guesses what followed it last.

    It learns from every token, whether or not its guess went through the model.
    """

    def __init__(self) -> None:
        self._rates = HitRates(MATCH_CHANCES)
        self._text = ""  # a character for each id, since Python searches strings fast
        self._length = self._end = 0  # of the match

    def follow(self, ids: list[int], is_new: bool) -> None:
        """`ids` goes on from the last call's, unless it `is_new`."""
        known = "" if is_new else self._text
        text = known + "".join([chr(token % (sys.maxunicode + 1)) for token in ids[len(known) :]])
        if self._length and 0 < len(known) < len(text):
            self._rates[self._length].note(text[len(known)] == text[self._end])
        before, lengths = text[:-1], range(1, min(LONGEST_MATCH, len(text)) + 1)
        length = bisect_left(lengths, True, key=lambda n: text[-n:] not in before)
        end = before.rfind(text[-length:]) + length if length else 0
        self._text, self._length, self._end = text, length, end

    def guesses(self, ids: list[int], most: int) -> list[Guess]:
        if not self._length:
            return []
        after = ids[self._end : self._end + most]  # If that reaches the end, the text repeats.
        return [
            Guess(after[i % len(after)], self._rates[self._length + i].chance) for i in range(most)
        ]


class Drafter:
    """Lets a smaller model write on, for as long as its next token is likely to earn its cost.

    It draws with the random bits that `sampler` will use for the same places, so two models that
    agree on a distribution also agree on the draw. `cost` is that of a guess, in steps.
    """

    def __init__(
        self, cache: PrefixCache, row: Continuation, sampler: Sampler, cost: float
    ) -> None:
        self._cache, self._row, self._sampler, self._cost = cache, row, sampler, cost
        self._rater = Rater(0, None)
        self._rates, self._overall = HitRates(DRAFT_CHANCES), HitRate(0.75)
        self._open: dict[int, tuple[int, HitRate]] = {}  # its last guesses, by their places
        self._rest, self._rest_ends = FIRST_REST, 0
        self._is_on_probation = True  # Until a guess is right, none goes through the larger model.

    def follow(self, ids: list[int], is_new: bool) -> None:
        if is_new:
            self._open, self._rest_ends = {}, 0
        for place in [place for place in self._open if place < len(ids)]:
            token, rate = self._open.pop(place)
            for each in (rate, self._overall):
                each.note(ids[place] == token)
            if ids[place] != token:
                self._open = {}
                if self._overall.chance < self._cost:
                    self._rest_ends, self._rest = len(ids) + self._rest, self._rest * REST_GROWTH
                    self._is_on_probation = True
                return
            self._is_on_probation = False
            if self._overall.chance > (1 + self._cost) / 2:
                self._rest = FIRST_REST

    def guesses(self, ids: list[int], most: int, like: tp.Tensor) -> list[Guess]:
        """`like` is some logits of the larger model's."""
        model, row = self._cache.model, self._row
        most = min(most, model.context + 1 - len(ids))
        if len(ids) < self._rest_ends or most < 1:
            return []
        if model.vocab_size < like.shape[-1] and max(ids) >= model.vocab_size:
            return []
        sampler, tallies = self._sampler.branch(), [row.tally] if row.tally else []
        guesses: list[Guess] = []
        self._open, reach = {}, 1.0
        while not guesses or (len(guesses) < most and reach * self._overall.chance > self._cost):
            text = ids + [guess.token for guess in guesses]
            logits = _fitted(self._cache.read(text, None if guesses else ids.__len__), like)
            # Only the next token's mask is known.
            _, [token] = sampler(logits, [row.mask] if row.mask and not guesses else (), tallies)
            if not 0 <= token < model.vocab_size:
                break
            [rating] = self._rater(logits, [token])
            rate = self._rates[math.exp(rating.logprob)]
            self._open[len(text)], reach = (token, rate), reach * rate.chance
            if self._is_on_probation:
                break
            guesses.append(Guess(token, rate.chance))
        return guesses


def _fitted(logits: tp.Tensor, like: tp.Tensor) -> tp.Tensor:
    """Two models of one tokenizer may pad their vocabularies to different sizes."""
    if logits.device != like.device:
        logits = tp.asarray(logits, device=like.device)
    if (missing := like.shape[-1] - logits.shape[-1]) <= 0:
        return logits[:, :missing] if missing else logits
    least = tp.min(logits, axis=-1, keepdims=True)
    return tp.concat([logits, tp.broadcast_to(least, (1, missing))], axis=1)
