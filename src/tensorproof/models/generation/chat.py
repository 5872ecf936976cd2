"""A conversation with a model, whose KV cache lasts from turn to turn."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, Unpack

from tensorproof import kernels as tp
from tensorproof.models.generation.decoder import Decoder
from tensorproof.models.generation.generator import Generator
from tensorproof.models.generation.loop import FIRST_NEW_TOKENS, Generation
from tensorproof.models.generation.options import Options, Request
from tensorproof.models.language_model import LanguageModel, Version
from tensorproof.models.text.conversations import SYSTEM_ROLES, checked_messages
from tensorproof.models.text.encoding import check_ids, check_text
from tensorproof.models.text.template import Message, Template

# Dropping a turn means reading all the others again, so enough go to leave this share in use.
KEPT_SHARE = 0.75
# Sets the seeds of a chat's turns far apart: 2**64 over the golden ratio.
SEED_STEP = 0x9E3779B97F4A7C15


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

    def read(self, ids: list[int]) -> tp.Tensor:
        """The logits after the whole text `ids`."""
        if self._decoder is None:
            self._decoder = Decoder(self._model, len(ids) + FIRST_NEW_TOKENS)
        # The last token is read in any case, for its logits.
        same = min(self._decoder.length, len(ids) - 1)
        if self._ids[:same] != ids[:same]:
            same = next(i for i in range(same) if self._ids[i] != ids[i])
        same = self._decoder.rewind(same)
        self._ids = ids
        logits = self._decoder.feed(tp.asarray([ids[same:]], tp.int64, self._device))
        if len(ids) - same > 1:  # a prompt, after which the next turn's ids may part from these
            self._decoder.mark()
        return logits


class Chat:
    """A conversation in the checkpoint's own template. `Model.chat` makes one.

    Every turn's ids are the template's for the messages that fit, never a slice of older ids, so
    they always begin as the template begins them.
    """

    def __init__(self, generator: Generator, messages: Sequence[Message], options: Options) -> None:
        Request.of(options)
        self._generator, self._model = generator, generator.model
        self._options = options
        self._template = Template.of(generator.chat_template(), generator.tokenizer, generator.name)
        history = checked_messages(messages)
        roles = [message["role"] in SYSTEM_ROLES for message in history]
        self._system = history[: [*roles, False].index(False)]
        self._open: tuple[dict[str, Any], Generation] | None = None
        self.clear()
        self._turns = history[len(self._system) :]
        if self._system:  # A template that takes no system prompt says so now.
            self._template.prompt([*self._system, {"role": "user", "content": ""}])

    def __repr__(self) -> str:
        return f"<Chat with {self._generator.name}: {len(self.messages)} messages>"

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation so far, with the turns that the model no longer sees."""
        return [dict(message) for message in (*self._system, *self._turns, *self._open_turn())]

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

    def send(self, text: str, **options: Unpack[Options]) -> str:
        """The answer to `text`. The options are `Model.generate`'s, for this turn alone."""
        return "".join(self.stream(text, **options))

    def stream(self, text: str, **options: Unpack[Options]) -> Generation:
        """As `send`, but an iterator. The conversation keeps as much of the answer as is read."""
        check_text(text, "the message")
        request = Request.of(self._options | options, has_end=True)
        if self._open:
            self._open[1].close()
            finished = self._open_turn()
            dropped = self._dropped if finished else self._dropped_before
            # In one statement, or a Ctrl-C in between would leave the turn there twice.
            self._turns, self._dropped_before, self._open = self._turns + finished, dropped, None
        self._dropped = self._dropped_before
        if request.seed is not None and "seed" not in options:
            request = request._replace(seed=(request.seed + SEED_STEP * len(self._turns)) % 2**64)
        if not request.grammar:
            request = request._replace(stops=request.stops + self._template.stops)

        question = {"role": "user", "content": text}
        turns, context = [*self._turns, question], self._model.context
        shortest = self._prompt(turns, len(turns) - 1)
        if len(shortest) >= context:
            raise ValueError(
                f"with its template the message has {len(shortest)} tokens, "
                f"which leaves no room for an answer in the model's context of {context}"
            )
        prompt = self._prompt(turns, self._dropped)
        if len(prompt) >= context:
            prompt = self._drop_turns(turns, 0)
        if self._cache.is_stale():
            self._cache = _PrefixCache(self._model)
        end = self._template.frame.end_token
        row = self._generator.continuation(prompt, request, context - len(shortest), end)

        def read(_: list[list[int]]) -> tp.Tensor:
            nonlocal prompt
            if len(prompt) + len(row.tokens) > context:
                prompt = self._drop_turns(turns, len(row.tokens))
            return self._cache.read(prompt + row.tokens)

        self._open = question, Generation(row, read, request.sampler(self._model.device))
        return self._open[1]

    def _open_turn(self) -> list[dict[str, Any]]:
        """The last question and its answer, unless that failed or never began."""
        if self._open is None:
            return []
        question, answer = self._open
        if answer._failed or not answer.tokens:
            return []
        content = answer.text.removeprefix(self._template.frame.opening)
        return [question, {"role": "assistant", "content": content}]

    def _prompt(self, turns: Sequence[Message], first: int) -> list[int]:
        ids = self._template.prompt([*self._system, *turns[first:]])
        if not ids:
            raise ValueError("the chat template makes no text of the message")
        check_ids(ids, self._model.vocab_size)
        return ids

    def _drop_turns(self, turns: Sequence[Message], written: int) -> list[int]:
        """The prompt from the first question on that leaves room, or else from the last."""
        most = KEPT_SHARE * self._model.context - written
        starts = [i for i in range(self._dropped, len(turns)) if turns[i]["role"] == "user"]
        found = bisect_left(starts[:-1], True, key=lambda i: len(self._prompt(turns, i)) <= most)
        self._dropped = starts[found]
        return self._prompt(turns, self._dropped)
