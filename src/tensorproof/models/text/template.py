"""A conversation as the text and the ids that a checkpoint's chat template makes of it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorproof.lazy import cached_property, importing
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.conversations import (
    REASONING_KEYS,
    SYSTEM_ROLES,
    function_of,
    parsed,
    with_function,
)
from tensorproof.models.text.encoding import TOKENIZER_FILE, check_text
from tensorproof.models.text.marks import GUARD, Encoded, Marks, Probes

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Message = Mapping[str, Any]
Variables = Mapping[str, Any]  # for a template, such as tools

# Half of a surrogate pair, which no valid text holds.
MARK = "\ud800"
HOLLOW_ANSWER = {"role": "assistant", "content": MARK}
NO_VARIABLES: Variables = MappingProxyType({})
# A conversation is encoded whole, which takes some hundred bytes a character.
MOST_CHARACTERS = 2**22
_QUESTION = {"role": "user", "content": "?"}
_WITH_A_THINKING_PART = {
    "role": "assistant",
    "content": [{"type": "thinking", "thinking": MARK}, {"type": "text", "text": MARK}],
}


def with_tool_use(template: ChatTemplate) -> ChatTemplate:
    """As one text. Where there are tools, transformers takes the template named tool_use."""
    if "tool_use" not in template.others:
        return template
    # Jinja drops the line break at a template's end, and the one after a tag.
    named, usual = (
        text.removesuffix("\n") for text in (template.others["tool_use"], template.text)
    )
    text = f"{{% if tools is not none %}}\n{named}{{%+ else %}}\n{usual}{{%+ endif %}}"
    return ChatTemplate(text, template.special_tokens)


class Frame(NamedTuple):
    """What a template writes around an answer, and so what its model writes too."""

    opening: str  # between the generation prompt and the answer
    closing: str  # after the answer, as far as `end_token`
    end_token: int | None  # None if the turns are set apart by plain text


class _Calling(NamedTuple):
    """How a template wants a message that calls a tool."""

    no_content: str | None  # Some fail on None, and others print the calls only then.
    takes_text: bool  # as arguments. OpenAI's files have JSON text, which most would quote again.
    takes_objects: bool = True

    @property
    def example(self) -> dict[str, object]:
        return _call({"a": "b"} if self.takes_objects else '{"a": "b"}')

    def settled(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        """With its arguments in a form that the template takes."""
        function = function_of(call)
        if isinstance(arguments := function.get("arguments"), str) and not self.takes_text:
            what = f'"arguments" of the call to {function["name"]}'
            return with_function(call, arguments=parsed(arguments or {}, what))
        if isinstance(arguments, dict) and not self.takes_objects:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call


class Template:
    def __init__(self, template: ChatTemplate, tokenizer: "Tokenizer", name: str) -> None:
        with importing:
            from tensorproof.models.text.sandbox import Sandbox

        self.name, self.text = name, template.text
        self._tokenizer = tokenizer
        self._special_tokens = template.special_tokens
        self._clock: Variables = {}
        with self._named_errors():
            self._sandbox = Sandbox(template.text)

    @classmethod
    def of(
        cls, template: ChatTemplate | None, tokenizer: "Tokenizer | None", name: str
    ) -> "Template":
        if template is None:
            raise ValueError(
                f"{name} has no chat template, so it knows no conversations; "
                "use an instruction-tuned model, or continue plain text with `generate`"
            )
        if tokenizer is None:
            raise FileNotFoundError(f"{name} has no {TOKENIZER_FILE}")
        return cls(template, tokenizer, name)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a template's expressions can raise anything
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            cause = str(error).replace(GUARD, "") or type(error).__name__
            raise ValueError(f"the chat template of {self.name} failed{line}: {cause}") from error

    def has_variable(self, name: str) -> bool:
        return name in self._sandbox.names

    def mentions(self, name: str) -> bool:
        return name in self._words

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text))

    def stop_clock(self, day: date) -> None:
        self._clock = {"strftime_now": lambda layout: day.strftime(layout)}

    def render(
        self,
        messages: Sequence[Message],
        variables: Variables = NO_VARIABLES,
        *,
        answer: bool = False,
        edge: str = "",
    ) -> str:
        """The conversation's text. With `answer`, it ends by opening the assistant's turn."""
        from tensorproof.models.text.sandbox import BLOCK_EDGE

        usual = {**self._special_tokens, **self._clock, "tools": None, "documents": None}
        own = {"messages": list(messages), "add_generation_prompt": answer, BLOCK_EDGE: edge}
        with self._named_errors():
            return self._sandbox.render({**usual, **variables, **own})

    def _probe(self, *messages: Message, answer: bool = False) -> str:
        """Empty if the template refuses such a conversation."""
        with suppress(ValueError):
            return self.render(messages, answer=answer)
        return ""

    def prepared(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """As the template is to get them: in its own terms, and with their marks guarded."""
        prepared = [self.marks.guarded_message(self._in_own_terms(m)) for m in messages]
        for message in prepared:
            if "tool_calls" in message and not message["content"]:
                message["content"] = self._calling.no_content
        return prepared

    def encode(self, text: str) -> Encoded:
        """From what `render` made of prepared messages."""
        check_text(text, "the conversation")
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"the conversation has more than {MOST_CHARACTERS:,} characters")
        return self.marks.encode(text)

    def prompt(self, messages: Sequence[Message], variables: Variables = NO_VARIABLES) -> list[int]:
        """The ids that the assistant's next answer follows."""
        guarded = self.prepared(messages), self.marks.guarded(variables)
        return self.encode(self.render(*guarded, answer=True)).ids

    def _in_own_terms(self, message: Message) -> Message:
        given = [key for key in REASONING_KEYS if message.get(key)]
        if given and self._reasoning_keys and not set(given) & set(self._reasoning_keys):
            message = {**message, self._reasoning_keys[0]: message[given[0]]}
        elif given and not self._reasoning_keys and (around := self._around_a_thinking_part):
            content = around[0] + message[given[0]] + around[1] + message["content"]
            message = {**message, "content": content}
        elif not given and message["role"] == "assistant":
            message = self._with_reasoning_apart(message)
        if "tool_calls" in message:
            calls = list(map(self._calling.settled, message["tool_calls"]))
            message = {**message, "tool_calls": calls}
        return message

    def _with_reasoning_apart(self, answer: Message) -> Message:
        """gpt-oss sets its reasoning off with turn marks, which its content could not keep."""
        if not (around := self._turn_marks_around_reasoning):
            return answer
        if not (content := answer["content"]).startswith(around[0]):
            return {**answer, "content": content.removeprefix(self.frame.opening)}
        reasoning, _, content = content.removeprefix(around[0]).partition(around[1])
        return {**answer, "content": content, self._reasoning_keys[0]: reasoning}

    @cached_property
    def _turn_marks_around_reasoning(self) -> list[str]:
        thoughts = dict.fromkeys(self._reasoning_keys, MARK)
        around = self._last_turn({**HOLLOW_ANSWER, **thoughts}).split(MARK)[:-1]
        are_marks = len(around) == 2 and all(map(self.marks.in_answers.search, around))
        return around if are_marks else []

    @cached_property
    def _around_a_thinking_part(self) -> list[str]:
        """Mistral's templates take reasoning only as a part of the content."""
        around = self._last_turn(_WITH_A_THINKING_PART).split(MARK)[:-1]
        are_marks = len(around) == 2 and all(map(self.marks.is_mark, around))
        return around if are_marks else []

    @cached_property
    def _reasoning_keys(self) -> list[str]:
        """Those that the template prints."""
        answers = {key: {"role": "assistant", "content": "!", key: MARK} for key in REASONING_KEYS}
        return [key for key, answer in answers.items() if MARK in self._probe(_QUESTION, answer)]

    @cached_property
    def _calling(self) -> _Calling:
        arguments = f'{{"{MARK}": 1}}'
        for content in ("", None):
            text, of_object = (
                self._probe(_QUESTION, {**HOLLOW_ANSWER, "content": content, "tool_calls": [call]})
                for call in (_call(arguments), _call({MARK: 1}))
            )
            if MARK in text:
                # Gemma 4 puts text between braces of its own, in a notation that is not JSON.
                takes_text = arguments in text and "{" + arguments not in text
                return _Calling(content, takes_text, bool(of_object))
        return _Calling("", False)

    @cached_property
    def marks(self) -> Marks:
        turns = [_QUESTION, HOLLOW_ANSWER, _QUESTION]
        conversations = [
            turns,
            *([{**_QUESTION, "role": role}, *turns] for role in SYSTEM_ROLES),
            [*turns[:2], {**_QUESTION, "role": "tool", "tool_call_id": "call00000"}],
        ]
        written = [self._probe(*messages, answer=True) for messages in conversations]
        # A template's own system prompt may spell the tokens of reasoning.
        system = conversations[1][:1] if written[1] else []
        bare = [self._probe(*system, *m) for m in (turns[:2], turns, conversations[-1])]
        named = list(self._special_tokens.values())
        thoughtful = {**HOLLOW_ANSWER, **dict.fromkeys(REASONING_KEYS, MARK)}
        calling = {"content": self._calling.no_content, "tool_calls": [self._calling.example]}
        answers = (thoughtful, thoughtful | calling, _WITH_A_THINKING_PART) if bare[0] else ()
        probes = Probes(
            MARK.join(written + named),
            MARK.join(bare + named),
            [self._probe(*system, _QUESTION, answer) for answer in answers],
        )
        return Marks(self._tokenizer, self.text, probes, self.frame.end_token)

    def _last_turn(self, answer: Message) -> str:
        """What the template writes for it after the generation prompt, if it begins with that."""
        text, prompt = self._probe(_QUESTION, answer), self._probe(_QUESTION, answer=True)
        return text[len(prompt) :] if prompt and text.startswith(prompt) else ""

    @cached_property
    def frame(self) -> Frame:
        try:
            prompt = self.render([_QUESTION], answer=True)
            before, _, after = self.render([_QUESTION, HOLLOW_ANSWER]).partition(MARK)
        except ValueError:  # It may insist on a system prompt, say. Real messages will tell.
            return Frame("", "", None)
        opening = before[len(prompt) :] if before.startswith(prompt) else ""
        return Frame(opening, *self._to_first_token(after))

    def _name_of(self, added_token: int) -> str:
        return str(self._tokenizer.id_to_token(added_token))

    def _to_first_token(self, after: str) -> tuple[str, int | None]:
        added = self._tokenizer.get_added_tokens_decoder()
        places = [
            (after.index(token.content), -len(token.content), token_id)
            for token_id, token in added.items()
            if token.content.strip() and token.content in after
        ]
        if not places:
            return after, None
        start, shortness, token_id = min(places)
        return after[: start - shortness], token_id

    @cached_property
    def earlier_frame(self) -> Frame:
        """Of an answer that a question follows. OLMo 3 ends it with another token than the last.

        So does gpt-oss, but its token also ends reasoning. A model must not stop at that, and so
        must not learn to end an answer with it.
        """
        parts = self._around_an_earlier_answer
        closing, token = self._to_first_token(parts[1] if len(parts) == 3 else "")
        if token is None or self.frame.end_token in (None, token):
            return self.frame
        thoughts = dict.fromkeys(self._reasoning_keys, MARK)
        within = self._probe(_QUESTION, {**HOLLOW_ANSWER, **thoughts}).split(MARK)[1:-1]
        if self._name_of(token) in "".join(within):
            return self.frame
        return self.frame._replace(closing=closing, end_token=token)

    @cached_property
    def _around_an_earlier_answer(self) -> list[str]:
        return self._probe(_QUESTION, HOLLOW_ANSWER, {**_QUESTION, "content": MARK}).split(MARK)

    @cached_property
    def stops(self) -> tuple[str, ...]:
        """What else ends an answer: an earlier one's token, or the text before a question."""
        if (token := self.earlier_frame.end_token) is not None:
            return () if token == self.frame.end_token else (self._name_of(token),)
        parts = self._around_an_earlier_answer[1:-1]
        return tuple(filter(None, (part.rstrip() or part for part in parts)))


def _call(arguments: object) -> dict[str, object]:
    function = {"name": "f", "arguments": arguments}
    return {"id": "call00000", "type": "function", "function": function}
