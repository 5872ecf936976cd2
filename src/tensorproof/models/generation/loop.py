"""The decoding loop, and its text as a stream."""

import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Literal

from tensorproof import kernels as tp
from tensorproof.models.generation.constraints import Constraint
from tensorproof.models.generation.decoder import Decoder
from tensorproof.models.generation.sampling import NOT_FINITE, Sampler, not_finite
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.text.encoding import Detokenizer, StopStrings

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
    return token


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
        detokenizer: Detokenizer | Constraint,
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
        self._limit: StopReason = "max_tokens" if max_tokens <= room else "context"
        self._eos = eos
        self._stops = StopStrings(stops)
        self._detokenizer = detokenizer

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
        if token == NOT_FINITE or not self.constraint or not self.constraint.repeats_key(token):
            return False
        try:
            self.mask = self.constraint.without(token, self.mask)
        except ValueError as error:
            self._fail(error)
        return True

    def _fail(self, error: ValueError) -> None:
        self.error, self.stop_reason = error, "cancelled"

    def _take(self, token: int) -> None:
        self.tokens.append(token)
        self.unread.append(token)
        ends = token in self._eos
        self.pieces.append("" if ends else self._stops.push(self._detokenizer.push(token)))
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
        rest = self._stops.push(self._detokenizer.finish()) + self._stops.finish()
        if rest:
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
    rows: Sequence[Continuation], read: Reader, sampler: Sampler
) -> Generator[bool, None, None]:
    """Write the rows to their ends, pausing before each pass through the model."""
    for row in rows:
        row.advance()
    while going := [row for row in rows if not row.stop_reason]:
        yield True
        # Forced tokens go in together. In a batch, as many do as every row has ready.
        count = min(len(row.unread) for row in going)
        logits = read([[0] * count if row.stop_reason else row.unread[:count] for row in rows])
        for row in rows:
            del row.unread[:count]
        # A row that refuses its token draws again from the same logits.
        while drawing := [row for row in going if not row.unread and not row.stop_reason]:
            masks = [(row if row in drawing else drawing[0]).mask for row in rows]
            _, tokens = sampler(logits, masks if rows[0].constraint else ())
            for row, token in zip(rows, tokens, strict=True):
                if row in drawing and not row.refuses(token):
                    row.advance(token)


class Generation:
    """An iterator over new text, in pieces that never split a character. `Model.stream` makes one.

    Attributes:
        prompt_tokens: The ids that the model read first.
        tokens: The ids written so far, the end-of-text token included.
        stop_reason: None until the end. Then "eos", "stop" for a stop string, "complete" where a
            grammar allows no more, "max_tokens", "context", or "cancelled" by `close` or an error.
        prefill_seconds: The time taken to read the prompt and draw the first token.
        decode_seconds: The time taken to draw the others.
    """

    def __init__(self, row: Continuation, read: Reader, sampler: Sampler) -> None:
        self.prompt_tokens = row.prompt
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self._row = row
        self._steps = write([row], read, sampler)
        self._passes = self._tokens_by_prefill = 0
        self._failed = False

    @property
    def text(self) -> str:
        """The text written so far."""
        return "".join(self._row.pieces[: len(self.tokens)])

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
        while not self.stop_reason and len(row.tokens) == len(self.tokens):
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
                self._tokens_by_prefill = len(row.tokens)
            else:
                self.decode_seconds += time.perf_counter() - start
            self._passes += 1
        return not self.stop_reason


class BatchError(ValueError):
    """Some of a list of prompts failed. The others were continued.

    Attributes:
        texts: The text for each prompt, and None for each that failed.
        errors: Why each failed, by its index.
    """

    def __init__(self, texts: list[str | None], errors: dict[int, ValueError]) -> None:
        super().__init__(texts, errors)
        self.texts, self.errors = texts, errors

    def __str__(self) -> str:
        first, finished = min(self.errors), len(self.texts) - len(self.errors)
        kept = "; this error's `texts` holds the others" if finished else ""
        counts = f"{len(self.errors):,} of {len(self.texts):,} failed"
        return f"prompts[{first}]: {self.errors[first]} ({counts}{kept})"
