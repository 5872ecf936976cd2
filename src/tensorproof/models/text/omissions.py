"""A template drops in silence what it has no place for, and an answer would then lack it."""

from collections.abc import Sequence
from contextlib import suppress

from tensorproof.models.text.conversations import function_of, with_function
from tensorproof.models.text.marks import GUARD
from tensorproof.models.text.template import Message, Template, Variables


def tag(number: int, part: object) -> str:
    """Text by which to find a part of a message in what a template makes of it."""
    return f"{GUARD}{number}-{part}{GUARD}"


def no_place(template: Template, what: str) -> ValueError:
    return ValueError(f"the chat template of {template.name} has no place for {what}")


def require_variables(
    template: Template, messages: Sequence[Message], variables: Variables, text: str
) -> None:
    """`text` is what it makes of these prepared messages, with no answer opened."""
    for name in variables:
        if name in ("tools", "documents"):
            rest = {key: value for key, value in variables.items() if key != name}
            is_ignored = False
            with suppress(ValueError):  # in which case it needs them
                is_ignored = template.render(messages, rest) == text
            if is_ignored:
                raise no_place(template, f'"{name}"')
        elif not template.has_variable(name):
            raise no_place(template, f'"{name}" of "chat_template_kwargs"')


def require_places(template: Template, messages: Sequence[Message], variables: Variables) -> None:
    """For its variables, its tool calls and their results. Much else is left out on purpose."""
    if not variables and not any(m["role"] == "tool" or "tool_calls" in m for m in messages):
        return
    tagged, wanted = template.prepared(messages), {}
    for number, message in enumerate(tagged, 1):
        if message["role"] == "tool":
            message["content"] += tag(number, "result")
            wanted[tag(number, "result")] = f"the tool's result in message {number}"
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                with_function(call, name=function_of(call)["name"] + tag(number, n))
                for n, call in enumerate(calls)
            ]
            for n in range(len(calls)):
                wanted[tag(number, n)] = f'call {n + 1} in the "tool_calls" of message {number}'
    text = template.render(tagged, variables)
    require_variables(template, tagged, variables, text)
    for mark, what in wanted.items():
        if mark not in text:
            raise no_place(template, what + '; write it in a "content", as the model knows it')
