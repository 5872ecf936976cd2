"""A conversation with a model, whose KV cache lasts from turn to turn."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Unpack

from tensorproof import kernels as tp
from tensorproof.models.generation.decoder import Decoder
from tensorproof.models.generation.generator import Generator, Start
from tensorproof.models.generation.loop import FIRST_NEW_TOKENS, Generation
from tensorproof.models.generation.options import Options, Request, refuse_logprobs
from tensorproof.models.generation.prompts import Conversation
from tensorproof.models.language_model import LanguageModel, Version
from tensorproof.models.text.conversations import SYSTEM_ROLES, checked_messages
from tensorproof.models.text.encoding import check_text
from tensorproof.models.text.omissions import require_places
from tensorproof.models.text.template import Message, Variables

# Dropping a turn means reading all the others again, so enough go to leave this share in use.
KEPT_SHARE = 0.75
# Sets the seeds of a chat's turns far apart: 2**64 over the golden ratio.
SEED_STEP = 0x9E3779B97F4A7C15
_NEXT_TURN = ({"role": "assistant", "content": "!"}, {"role": "user", "content": "?"})


class _PrefixCache:
    """A cache that knows its ids, and so reads only where a new text parts from them."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._device = model, model.device
        self._decoder: Decoder | None = None
        self._ids: list[int] = []  # the decoder holds the first `length` of these
        self._version = Version(model.module.modules())

    def is_stale(self) -> bool:
        """Whether the module has been trained or changed since."""
        return not self._version.is_same(Version(self._model.module.modules()))

    def read(self, ids: list[int], lasting: Callable[[], int] | None = None) -> tp.Tensor:
        """The logits after the whole text `ids`.

        For a prompt, `lasting` tells how many of its ids the next turn's will begin with.
        """
        if self._decoder is None:
            self._decoder = Decoder(self._model, len(ids) + FIRST_NEW_TOKENS)
        decoder = self._decoder
        # The last token is read in any case, for its logits.
        same = min(decoder.length, len(ids) - 1)
        if self._ids[:same] != ids[:same]:
            same = _in_common(self._ids, ids)
        same = decoder.rewind(same)
        self._ids = ids
        if lasting and not decoder.can_rewind and same < (kept := lasting()) < len(ids):
            # Qwen3.5 opens an answer with <think>, and drops that later. A snapshot after it
            # would be of no use, and each turn would read the whole conversation again.
            self._feed(decoder, ids[same:kept])
            decoder.mark()
            return self._feed(decoder, ids[kept:])
        logits = self._feed(decoder, ids[same:])
        if lasting:
            decoder.mark()
        return logits

    def _feed(self, decoder: Decoder, ids: list[int]) -> tp.Tensor:
        return decoder.feed(tp.asarray([ids], tp.int64, self._device))


def _in_common(first: list[int], second: list[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class Chat:
    """A conversation in the checkpoint's own template. `Model.chat` makes one.

    Every turn's ids are the template's for the messages that fit, never a slice of older ids, so
    they always begin as the template begins them.
    """

    def __init__(self, generator: Generator, messages: Sequence[Message], options: Options) -> None:
        request = Request.of(options)
        self._generator, self._model = generator, generator.model
        self._options = options
        self._template = generator.template(request.variables)
        generator.check(request)
        history = checked_messages(messages)
        roles = [message["role"] in SYSTEM_ROLES for message in history]
        self._system = history[: [*roles, False].index(False)]
        self._open: tuple[list[dict[str, Any]], Generation] | None = None
        self.clear()
        self._turns = history[len(self._system) :]
        if self._system or request.variables:  # A template that does not take them says so now.
            probe = [*self._system, {"role": "user", "content": ""}]
            self._template.prompt(probe, request.variables)
            require_places(self._template, probe, request.variables)

    def __repr__(self) -> str:
        return f"<Chat with {self._generator.name}: {len(self.messages)} messages>"

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation so far, with the turns that the model no longer sees."""
        return [dict(message) for message in (*self._system, *self._kept_turns())]

    @property
    def dropped(self) -> int:
        """How many of the oldest messages no longer fit the context. The system prompt stays."""
        return self._dropped if self._open and not self._open[1]._failed else self._dropped_before

    def clear(self) -> None:
        """Forget all but the system prompt, and go on exactly as a new chat would."""
        if self._open:
            self._open[1].close()
        self._open, self._turns, self._dropped = None, [], 0
        self._dropped_before = 0  # the open turn, whose own drops count only if it is kept
        self._cache = _PrefixCache(self._model)

    def send(self, text: str | Sequence[Message], **options: Unpack[Options]) -> str:
        """The answer to `text`, or to a list of messages such as the results of tools.

        If the first of those is the assistant's, it takes the place of the last answer: that is how
        to give it "tool_calls". The options are `Model.generate`'s, for this turn alone.
        """
        refuse_logprobs(options, "send", "`stream`")
        return "".join(self.stream(text, **options))

    def stream(self, text: str | Sequence[Message], **options: Unpack[Options]) -> Generation:
        """As `send`, but an iterator. The conversation keeps as much of the answer as is read."""
        sent, generator = _as_messages(text), self._generator
        request = Request.of(self._options | options)
        generator.check(request)
        if self._open:
            self._open[1].close()
            dropped = self._dropped if self._is_answered() else self._dropped_before
            # In one statement, or a Ctrl-C in between would leave the turn there twice.
            self._turns, self._dropped_before, self._open = self._kept_turns(), dropped, None
        self._dropped = self._dropped_before
        if request.seed is not None and "seed" not in options:
            request = request._replace(seed=(request.seed + SEED_STEP * len(self._turns)) % 2**64)

        replaces = [m["role"] for m in (*self._turns[-1:], sent[0])] == ["assistant"] * 2
        turns = [*self._turns[: -1 if replaces else None], *sent]
        context, variables = self._model.context, request.variables
        shortest = self._start(turns, self._questions(turns)[-1], variables)
        if len(shortest.ids) >= context:
            raise generator.no_room("the message", len(shortest.ids))
        seen = [*self._system, *turns[self._dropped :]]
        require_places(generator.template(variables), seen, variables)
        start = self._start(turns, self._dropped, variables)
        if len(start.ids) >= context:
            start = self._drop_turns(turns, 0, variables)
        if self._cache.is_stale():
            self._cache = _PrefixCache(self._model)
        row = generator.continuation(start, request, context - len(shortest.ids))

        def lasting() -> int:
            with suppress(ValueError):  # The next turn will tell.
                later = self._start([*turns, *_NEXT_TURN], self._dropped, variables)
                return _in_common(start.ids, later.ids)
            return 0

        def read(_: list[list[int]]) -> tp.Tensor:
            nonlocal start
            if is_full := len(start.ids) + row.ready > context:
                start = self._drop_turns(turns, row.ready, variables)
            # The first read is of the prompt, which the row has yet to count as read.
            is_prompt = is_full or len(row.unread) > len(row.tokens)
            return self._cache.read(
                start.ids + row.tokens[: row.ready], lasting if is_prompt else None
            )

        sampler, rater = request.sampler(self._model.device), generator.rater(request.logprobs)
        self._open = turns, Generation(row, read, sampler, rater)
        return self._open[1]

    def _is_answered(self) -> bool:
        """Not if the last answer failed, or never began."""
        return bool(self._open and self._open[1].tokens and not self._open[1]._failed)

    def _kept_turns(self) -> list[dict[str, Any]]:
        if not self._open or not self._is_answered():
            return self._turns
        turns, answer = self._open
        content = answer.text.removeprefix(self._template.frame.opening)
        return [*turns, {"role": "assistant", "content": content}]

    def _start(self, turns: Sequence[dict[str, Any]], first: int, variables: Variables) -> Start:
        messages = [*self._system, *turns[first:]]
        return self._generator.start_of_answer(Conversation(messages, variables))

    def _questions(self, turns: Sequence[Message]) -> list[int]:
        """The places from which the model may be given the conversation."""
        places = range(self._dropped, len(turns))
        return [i for i in places if turns[i]["role"] == "user"] or [self._dropped]

    def _drop_turns(
        self, turns: Sequence[dict[str, Any]], written: int, variables: Variables
    ) -> Start:
        """The prompt from the first question on that leaves room, or else from the last."""
        most, firsts = KEPT_SHARE * self._model.context - written, self._questions(turns)

        def fits(first: int) -> bool:
            return len(self._start(turns, first, variables).ids) <= most

        self._dropped = firsts[bisect_left(firsts[:-1], True, key=fits)]
        return self._start(turns, self._dropped, variables)


def _as_messages(sent: object) -> list[dict[str, Any]]:
    if isinstance(sent, list | tuple) and sent and not isinstance(sent[0], str):
        return checked_messages(sent)
    check_text(sent, "the message")
    return [{"role": "user", "content": sent}]
