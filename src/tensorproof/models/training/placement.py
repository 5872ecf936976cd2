"""A template leaves out whatever it has no place for, and says nothing. This finds out."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from tensorproof.models.text.conversations import (
    MESSAGE_KEYS,
    REASONING_KEYS,
    function_of,
    is_metadata,
    with_function,
)
from tensorproof.models.text.marks import END_THINK, THINK
from tensorproof.models.text.omissions import no_place, require_variables, tag
from tensorproof.models.text.template import Message, Template
from tensorproof.models.training.schemas import Conversation


class LeftOut(NamedTuple):
    reasonings: int  # Many templates print none before the last question.
    keys: list[str]  # of messages, and with no meaning of their own, such as "name"


class _Shape(NamedTuple):
    """What decides where a template puts a message."""

    role: str
    has_content: bool
    reasoning_keys: tuple[str, ...]  # "content" if it is written there
    calls: int
    other_keys: tuple[str, ...]

    @classmethod
    def of(cls, message: Message) -> "_Shape":
        keys = tuple(key for key in REASONING_KEYS if message.get(key, "").strip())
        thought, ended, _ = message["content"].partition(END_THINK)
        if ended and message["role"] == "assistant" and thought.replace(THINK, "").strip():
            keys += ("content",)
        calls = len(message.get("tool_calls", ()))
        others = tuple(key for key in message if key not in MESSAGE_KEYS and not is_metadata(key))
        return cls(message["role"], bool(message["content"].strip()), keys, calls, others)


_CONTENT, _REASONING = "-1", "-2"  # The other parts are tool calls, by their numbers.


def _tagged(message: dict[str, Any], shape: _Shape, number: int) -> dict[str, Any]:
    message = dict(message)
    if "content" in shape.reasoning_keys:
        ending = tag(number, _REASONING) + END_THINK
        message["content"] = message["content"].replace(END_THINK, ending, 1)
    for key in REASONING_KEYS if shape.reasoning_keys else ():
        if message.get(key):
            message[key] += tag(number, _REASONING)
    if shape.has_content:
        message["content"] += tag(number, _CONTENT)
    if shape.calls:
        message["tool_calls"] = [
            with_function(call, name=function_of(call)["name"] + tag(number, n))
            for n, call in enumerate(message["tool_calls"])
        ]
    return message


class Placement:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._known: dict[Hashable, LeftOut] = {}

    def check(self, conversation: Conversation) -> LeftOut:
        """Raises for whatever a model should learn from, if it has no place."""
        shapes = tuple(map(_Shape.of, conversation.messages))
        key = shapes, tuple(conversation.variables)
        if key not in self._known:
            self._known[key] = self._check(conversation, shapes)
        return self._known[key]

    def _check(self, conversation: Conversation, shapes: tuple[_Shape, ...]) -> LeftOut:
        template, variables = self._template, conversation.variables
        pairs = enumerate(zip(template.prepared(conversation.messages), shapes, strict=True), 1)
        messages = [_tagged(message, shape, number) for number, (message, shape) in pairs]
        text, lost = template.render(messages, variables), 0
        for number, shape in enumerate(shapes, 1):
            if any(tag(number, n) not in text for n in range(shape.calls)):
                raise no_place(template, f'the "tool_calls" of message {number}')
            if shape.has_content and tag(number, _CONTENT) not in text:
                beside = ", beside its tool calls" if shape.calls else ""
                raise no_place(template, f"the text of message {number} ({shape.role}){beside}")
            if shape.reasoning_keys and (mark := tag(number, _REASONING)) not in text:
                if mark not in template.render(messages[:number], variables):
                    where = f'"{shape.reasoning_keys[0]}" of message {number}'
                    raise no_place(template, f"the reasoning in the {where}")
                lost += 1
        require_variables(template, messages, variables, text)
        others = dict.fromkeys(key for shape in shapes for key in shape.other_keys)
        return LeftOut(lost, [key for key in others if self._ignores(key, conversation)])

    def _ignores(self, key: str, conversation: Conversation) -> bool:
        messages, variables = self._template.prepared(conversation.messages), conversation.variables
        without = [{k: value for k, value in message.items() if k != key} for message in messages]
        with suppress(ValueError):  # in which case it needs the key
            render = self._template.render
            return render(without, variables) == render(messages, variables)
        return False
