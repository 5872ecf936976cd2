"""A conversation with a model, whose KV cache lasts from turn to turn."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Unpack

from tensorproof import kernels as tp
from tensorproof.models.generation.generator import Generator, Start
from tensorproof.models.generation.loop import FIRST_NEW_TOKENS, Generation
from tensorproof.models.generation.options import Options, Request, refuse_logprobs
from tensorproof.models.generation.prefix_cache import PrefixCache, in_common
from tensorproof.models.generation.prompts import Conversation
from tensorproof.models.generation.speculation import Lookahead
from tensorproof.models.text.conversations import SYSTEM_ROLES, checked_messages
from tensorproof.models.text.encoding import check_text
from tensorproof.models.text.omissions import require_places
from tensorproof.models.text.template import Message, Variables

# Dropping a turn means reading all the others again, so enough go to leave this share in use.
KEPT_SHARE = 0.75
# Sets the seeds of a chat's turns far apart: 2**64 over the golden ratio.
SEED_STEP = 0x9E3779B97F4A7C15
_NEXT_TURN = ({"role": "assistant", "content": "!"}, {"role": "user", "content": "?"})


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
        self._cache = PrefixCache(self._model, FIRST_NEW_TOKENS)
        self._draft_cache: PrefixCache | None = None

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
            self._cache = PrefixCache(self._model, FIRST_NEW_TOKENS)
        row = generator.continuation(start, request, context - len(shortest.ids))
        sampler, rater = request.sampler(self._model.device), generator.rater(request.logprobs)
        cache: PrefixCache | Lookahead = self._cache
        if request.speculates:
            cache = Lookahead(self._cache, row, sampler, request.looks_up, self._draft_for(request))

        def lasting() -> int:
            with suppress(ValueError):  # The next turn will tell.
                later = self._start([*turns, *_NEXT_TURN], self._dropped, variables)
                return in_common(start.ids, later.ids)
            return 0

        def read(_: list[list[int]]) -> tp.Tensor:
            nonlocal start
            if is_full := len(start.ids) + row.ready > context:
                start = self._drop_turns(turns, row.ready, variables)
            # The first read is of the prompt, which the row has yet to count as read.
            is_prompt = is_full or len(row.unread) > len(row.tokens)
            return cache.read(start.ids + row.tokens[: row.ready], lasting if is_prompt else None)

        self._open = turns, Generation(row, read, sampler, rater)
        return self._open[1]

    def _draft_for(self, request: Request) -> PrefixCache | None:
        if request.draft is None:
            return None
        kept = self._draft_cache
        if kept is None or kept.model is not request.draft.model or kept.is_stale():
            self._draft_cache = PrefixCache(request.draft.model, FIRST_NEW_TOKENS)
        return self._draft_cache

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
