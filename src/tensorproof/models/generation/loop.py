"""The decoding loop, and its text as a stream."""

import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tensorproof import kernels as tp
from tensorproof.models.generation.constraints import Constraint
from tensorproof.models.generation.decoder import Decoder
from tensorproof.models.generation.logprobs import Rater, Rating, TokenLogprob, entry_after
from tensorproof.models.generation.penalties import Tally
from tensorproof.models.generation.sampling import ALL_BANNED, NOT_FINITE, Sampler, not_finite
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.text.encoding import Detokenizer, NoText, StopStrings

StopReason = Literal["eos", "stop", "complete", "max_tokens", "context", "cancelled"]
# Takes each row's next ids, all of one length, and gives the logits that follow them.
Reader = Callable[[list[list[int]]], tp.Tensor]

# A cache starts with room for this many new tokens at most, and grows when they are written.
FIRST_NEW_TOKENS = 256


def continue_tokens(
    model: LanguageModel, prompt: Sequence[int], count: int, sampler: Sampler
) -> Generator[int, None, None]:
    """The `count` tokens after `prompt`, each computed when it is asked for."""
    decoder = Decoder(model, len(prompt) + count)
    ids = tp.asarray([list(prompt)], tp.int64, model.device)
    for _ in range(count):
        ids, [token] = sampler(decoder.feed(ids))
        yield _drawn(token)


def _drawn(token: int) -> int:
    if token == NOT_FINITE:
        raise not_finite("no token was drawn")
    if token == ALL_BANNED:
        raise ValueError("logit_bias bans every token that could come next")
    return token


@dataclass(frozen=True)
class Completion:
    """A finished text. `Model.complete` makes one, and its attributes are a `Generation`'s."""

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    stop_reason: StopReason
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None


class Continuation:
    """One text being written. It takes tokens, decodes them, and knows when to stop."""

    def __init__(
        self,
        prompt: Sequence[int],
        *,
        max_tokens: int,
        room: int,
        eos: Collection[int],
        stops: Sequence[str],
        detokenizer: Detokenizer | NoText | Constraint,
        tally: Tally | None = None,
        is_rated: bool = False,
        prompt_logprobs: list[TokenLogprob] | None = None,
    ) -> None:
        self.prompt = list(prompt)
        self.unread = list(prompt)  # what the model has yet to be given
        self.tokens: list[int] = []
        self.pieces: list[str] = []  # the text that each token released
        self.stop_reason: StopReason | None = None
        self.error: ValueError | None = None  # if that is what stopped it
        self.most = min(max_tokens, room)
        self.constraint = detokenizer if isinstance(detokenizer, Constraint) else None
        self.mask = b""
        self.guesses = self.right_guesses = 0
        self.tally = tally
        self.logprobs: list[TokenLogprob] | None = [] if is_rated else None
        self.prompt_logprobs = prompt_logprobs
        self._spelled: list[str] = []  # as `pieces`, if there were no stop strings
        self._limit: StopReason = "max_tokens" if max_tokens <= room else "context"
        self._eos = eos
        self._stops = StopStrings(stops)
        self._detokenizer = detokenizer

    @property
    def ready(self) -> int:
        """How many of its tokens have all that is due to them. The model reads only those."""
        return len(self.tokens if self.logprobs is None else self.logprobs)

    @property
    def unrated(self) -> int:
        return len(self.tokens) - self.ready

    @property
    def is_done(self) -> bool:
        return bool(self.error or (self.stop_reason and not self.unrated))

    def outcome(self) -> Completion | ValueError:
        assert self.stop_reason is not None
        rated = self.logprobs, self.prompt_logprobs
        text = "".join(self.pieces)
        return self.error or Completion(text, self.tokens, self.prompt, self.stop_reason, *rated)

    def advance(self, token: int | None = None) -> None:
        """Take a drawn token, and what it forces. A failure stops this row, and not its batch."""
        try:
            if token is not None:
                self._take(_drawn(token))
            self._settle()
        except ValueError as error:
            self._fail(error)

    def refuses(self, token: int) -> bool:
        """Whether a drawn token cannot come after all. If so, it leaves the mask."""
        if token < 0 or not self.constraint or not self.constraint.repeats_key(token):
            return False
        try:
            self.mask = self.constraint.without(token, self.mask)
        except ValueError as error:
            self._fail(error)
        return True

    def rate(self, rating: Rating) -> None:
        """Of its first token that is not ready."""
        assert self.logprobs is not None
        token, text = self.tokens[self.ready], self._spelled[self.ready]
        try:
            self.logprobs.append(entry_after(self.logprobs, token, text, rating))
        except ValueError as error:
            self._fail(error)

    def _fail(self, error: ValueError) -> None:
        self.error, self.stop_reason = error, "cancelled"

    def _take(self, token: int) -> None:
        self.tokens.append(token)
        self.unread.append(token)
        ends = token in self._eos
        if self.tally:
            self.tally.add(token)
        self._spelled.append("" if ends else self._detokenizer.push(token))
        self.pieces.append("" if ends else self._stops.push(self._spelled[-1]))
        if ends:
            self._end("eos")
        elif self._stops.found:
            self.stop_reason = "stop"

    def _settle(self) -> None:
        """Go as far as is possible without the model: through forced tokens, and to an end."""
        constraint = self.constraint
        if constraint and not self.stop_reason:
            for token in constraint.forced()[: self.most - len(self.tokens)]:
                self._take(token)
        if self.stop_reason:
            return
        if constraint:
            self.mask = constraint.mask()
            if constraint.must_end or constraint.is_empty(self.mask):
                return self._end("complete")
        if len(self.tokens) == self.most:
            if constraint and not constraint.may_end:
                limit = "the context is full" if self._limit == "context" else "raise max_tokens"
                raise ValueError(
                    f"the text does not meet {constraint.what} after {self.most} tokens; {limit}"
                )
            self._end(self._limit)

    def _end(self, reason: StopReason) -> None:
        if held := self._detokenizer.finish():
            self._spelled[-1] += held
        if rest := self._stops.push(held) + self._stops.finish():
            self.pieces[-1] += rest
        self.stop_reason = "stop" if self._stops.found else reason


def new_reader(model: LanguageModel, rows: Sequence[Continuation]) -> Reader:
    """Pads the rows on the left, so that their prompts end together."""
    longest = max(len(row.prompt) for row in rows)
    padding = [longest - len(row.prompt) for row in rows]
    for row, count in zip(rows, padding, strict=True):
        row.unread[:0] = row.prompt[:1] * count
    room = min(max(row.most for row in rows), FIRST_NEW_TOKENS)
    decoder, device = Decoder(model, longest + room, len(rows), padding), model.device
    return lambda ids: decoder.feed(tp.asarray(ids, tp.int64, device))


def write(
    rows: Sequence[Continuation], read: Reader, sampler: Sampler, rater: Rater | None = None
) -> Generator[bool, None, None]:
    """Write the rows to their ends, pausing before each pass through the model."""
    for row in rows:
        row.advance()
    tallies = [row.tally for row in rows if row.tally]
    while going := [row for row in rows if not row.is_done]:
        yield True
        # Forced tokens go in together, unless each needs the logits before it for its rating.
        # In a batch, as many do as every row has ready.
        count = min(len(row.unread) - row.unrated for row in going)
        logits = read([[0] * count if row.is_done else row.unread[:count] for row in rows])
        for row in rows:
            del row.unread[:count]
        # A row that refuses its token draws again from the same logits.
        while drawing := [row for row in going if not row.unread and not row.stop_reason]:
            masks = [(row if row in drawing else drawing[0]).mask for row in rows]
            _, tokens = sampler(logits, masks if rows[0].constraint else (), tallies)
            for row, token in zip(rows, tokens, strict=True):
                if row in drawing and not row.refuses(token):
                    row.advance(token)
        if rater and (due := [r for r in going if not r.error and 0 < r.unrated == len(r.unread)]):
            ratings = rater(logits, [row.unread[0] if row in due else 0 for row in rows])
            for row, rating in zip(rows, ratings, strict=True):
                if row in due:
                    row.rate(rating)


class Generation:
    """An iterator over new text, in pieces that never split a character. `Model.stream` makes one.

    Attributes:
        prompt_tokens: The ids that the model read first.
        tokens: The ids written so far, the end-of-text token included.
        logprobs: A `TokenLogprob` for each of `tokens`, if the option asked for them.
        prompt_logprobs: Likewise, for each of `prompt_tokens`.
        stop_reason: None until the end. Then "eos", "stop" for a stop string, "complete" where a
            grammar allows no more, "max_tokens", "context", or "cancelled" by `close` or an error.
        prefill_seconds: The time taken to read the prompt and draw the first token.
        decode_seconds: The time taken to draw the others.
        guesses: How many tokens `prompt_lookup` or a `draft` has put through the model.
        right_guesses: How many of those have spared it a step.
    """

    def __init__(
        self, row: Continuation, read: Reader, sampler: Sampler, rater: Rater | None = None
    ) -> None:
        self.prompt_tokens, self.prompt_logprobs = row.prompt, row.prompt_logprobs
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self._row = row
        self._steps = write([row], read, sampler, rater)
        self._passes = self._tokens_by_prefill = 0
        self._failed = False

    @property
    def text(self) -> str:
        """The text written so far."""
        return "".join(self._row.pieces[: len(self.tokens)])

    @property
    def logprobs(self) -> list[TokenLogprob] | None:
        entries = self._row.logprobs
        return None if entries is None else entries[: len(self.tokens)]

    @property
    def guesses(self) -> int:
        return self._row.guesses

    @property
    def right_guesses(self) -> int:
        return self._row.right_guesses

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        for _, piece in self.by_token():
            if piece:
                return piece
        raise StopIteration

    def by_token(self) -> Iterator[tuple[int, str]]:
        """Each new token's id, with the text that it completes, which may be empty."""
        row = self._row
        # `tokens` alone says how far the reader has come, so Ctrl-C cannot skip or repeat one.
        while self._advance():
            place = len(self.tokens)
            self.tokens.append(row.tokens[place])
            if len(self.tokens) == len(row.tokens):
                self.stop_reason = row.stop_reason
            yield row.tokens[place], row.pieces[place]

    def close(self) -> None:
        """Write no more, and let go of the cache."""
        self.stop_reason = self.stop_reason or "cancelled"
        self._steps.close()

    def _advance(self) -> bool:
        """Whether there is a token to read, once the model has had its say."""
        row = self._row
        while not self.stop_reason and row.ready == len(self.tokens):
            start = time.perf_counter()
            try:
                if not next(self._steps, False):
                    if row.error:
                        raise row.error
                    if not row.stop_reason or len(row.tokens) == len(self.tokens):
                        self.stop_reason = row.stop_reason or "cancelled"
            except BaseException as error:
                self._failed = isinstance(error, Exception)
                self.close()
                raise
            # The first step ends before the model has run, and the second has read the prompt.
            if self._passes < 2:
                self.prefill_seconds += time.perf_counter() - start
                self._tokens_by_prefill = row.ready
            else:
                self.decode_seconds += time.perf_counter() - start
            self._passes += 1
        return not self.stop_reason


class BatchError(ValueError):
    """Some of a list of prompts failed. The others were continued.

    Attributes:
        texts: The text for each prompt, and None for each that failed.
        errors: Why each failed, by its index.
        completions: As `texts`, with each `Completion` whole.
    """

    def __init__(self, texts: list[str | None], errors: dict[int, ValueError]) -> None:
        super().__init__(texts, errors)
        self.texts, self.errors = texts, errors
        self.completions: list[Completion | None] = []

    def __str__(self) -> str:
        first, finished = min(self.errors), len(self.texts) - len(self.errors)
        kept = "; this error's `texts` holds the others" if finished else ""
        counts = f"{len(self.errors):,} of {len(self.texts):,} failed"
        return f"prompts[{first}]: {self.errors[first]} ({counts}{kept})"
