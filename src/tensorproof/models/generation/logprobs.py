"""Log-probabilities under the model's own distribution, before any setting of the draw."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.generation.perplexity import LOGIT_ROWS
from tensorproof.models.generation.sampling import not_finite
from tensorproof.models.language_model import LanguageModel, evaluating
from tensorproof.models.text.encoding import Detokenizer, NoText, spelling

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Alternative(NamedTuple):
    """One of the likeliest tokens at a place. `text` is its own, also if it is special."""

    token: int
    text: str
    logprob: float


class TokenLogprob(NamedTuple):
    """A token that was written, or one of the prompt.

    Attributes:
        token: Its id.
        text: The characters that it completes, before any stop string is cut off.
        offset: Where those begin in the text.
        logprob: The natural logarithm of its probability. None for a prompt's first token.
        top: The likeliest tokens at its place, the likeliest first.
    """

    token: int
    text: str
    offset: int
    logprob: float | None
    top: tuple[Alternative, ...]


class Rating(NamedTuple):
    logprob: float
    top: tuple[Alternative, ...]


def entry_after(
    earlier: Sequence[TokenLogprob], token: int, text: str, rating: Rating
) -> TokenLogprob:
    if not math.isfinite(rating.logprob):
        raise not_finite("a token has no log-probability")
    offset = earlier[-1].offset + len(earlier[-1].text) if earlier else 0
    return TokenLogprob(token, text, offset, *rating)


class Rater:
    """Rates a token for each row of logits, with `count` alternatives, in one captured call."""

    def __init__(self, count: int, tokenizer: "Tokenizer | None") -> None:
        self._tokenizer = tokenizer
        self._rate = tp.capture(partial(_rate, count))
        self._spellings: dict[int, str] = {}

    def __call__(self, logits: tp.Tensor, tokens: Sequence[int]) -> list[Rating]:
        ids = tp.asarray([[token] for token in tokens], tp.int64, logits.device)
        values, best = (x.tolist() for x in self._rate(logits, ids))
        return [
            Rating(own, tuple(map(self._alternative, others[1:], logprobs)))
            for (own, *logprobs), others in zip(values, best, strict=True)
        ]

    def _alternative(self, token: int, logprob: float) -> Alternative:
        if token not in self._spellings:
            self._spellings[token] = spelling(self._tokenizer, token) if self._tokenizer else ""
        return Alternative(token, self._spellings[token], logprob)

    def of_prompt(self, model: LanguageModel, ids: Sequence[int]) -> list[TokenLogprob]:
        """By a pass of its own, since reading a prompt gives the logits of its last token alone."""
        tokenizer = self._tokenizer
        reader = Detokenizer(tokenizer, [], keeps_special=True) if tokenizer else NoText()
        texts = [reader.push(token) for token in ids]
        texts[-1] += reader.finish()
        entries = [TokenLogprob(ids[0], texts[0], 0, None, ())]
        with evaluating(model.module):
            for token, text, rating in zip(ids[1:], texts[1:], self._all(model, ids), strict=True):
                entries.append(entry_after(entries, token, text, rating))
        return entries

    def _all(self, model: LanguageModel, ids: Sequence[int]) -> Iterator[Rating]:
        if len(ids) > 1:
            # With the last token, since a model's positions may depend on the text's length.
            hidden = model.hidden(tp.asarray([list(ids)], tp.int64, model.device))[:, :-1]
            for start in range(0, len(ids) - 1, LOGIT_ROWS):
                logits = model.logits(hidden[:, start : start + LOGIT_ROWS])[0]
                yield from self(logits, ids[start + 1 : start + 1 + LOGIT_ROWS])


@tp.layer("logprobs")
def _rate(count: int, logits: tp.Tensor, ids: tp.Tensor) -> tuple[tp.Tensor, tp.Tensor]:
    """The log-probabilities and the ids [rows, 1 + count] of `ids`, and then of the likeliest."""
    if logits.dtype is not tp.float64:
        logits = tp.cast(logits, tp.float32)
    if count:
        ids = tp.concat([ids, tp.topk(logits, min(count, logits.shape[1])).indices], axis=1)
    return tp.take_along_axis(tp.log_softmax(logits), ids), ids
