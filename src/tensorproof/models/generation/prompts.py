"""The forms of a prompt: a text, token ids, or a conversation to answer."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorproof.models.generation.options import variables_in
from tensorproof.models.generation.padding import without_padding
from tensorproof.models.text.conversations import (
    MESSAGE_KEYS,
    VARIABLE_KEYS,
    check_json,
    checked_messages,
    fields_of,
    is_metadata,
    parsed,
)
from tensorproof.models.text.template import Message, Variables

# A mapping has one of `CONTENT_KEYS`. Ids may also come as a tensor or an array.
Prompt = str | Sequence[int] | Sequence[Message] | Mapping[str, Any]
Prompts = list[str] | tuple[str, ...] | Sequence[Sequence[int]] | Sequence[Sequence[Message]]

CONTENT_KEYS = ("messages", "conversations", "conversation", "prompt", "input_ids")


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    variables: Variables  # for the template, such as tools


def _plain(value: object) -> Any:
    """Lists for a tensor or an array, of any library."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_message(value: object) -> bool:
    keys = {str(key).strip().lower() for key in value} if isinstance(value, Mapping) else set()
    return keys.isdisjoint(CONTENT_KEYS) and not keys.isdisjoint(MESSAGE_KEYS)


def _is_id(value: object) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def listed(prompt: object, attention_mask: object = None) -> tuple[Sequence[object], bool]:
    """The prompts, and whether they came as a batch."""
    if isinstance(prompt, Mapping) and prompt.keys() - {"attention_mask"} == {"input_ids"}:
        # As a tokenizer of transformers gives them.
        own = prompt.get("attention_mask")
        if own is not None and attention_mask is not None:
            raise ValueError("attention_mask is given twice")
        prompt, attention_mask = prompt["input_ids"], attention_mask if own is None else own
    given = _plain(prompt) if attention_mask is None else without_padding(prompt, attention_mask)
    if not isinstance(given, list | tuple):
        return [given], False
    is_one = bool(given) and (_is_id(given[0]) or is_message(given[0]))
    return ([given], False) if is_one else (given, True)


def content_of(prompt: object, variables: Variables) -> str | list[int] | Conversation:
    """One prompt. Its own variables win."""
    content = _plain(prompt)
    if isinstance(content, Mapping):
        content, own = _record(content)
        variables = {
            name: value for name, value in {**variables, **own}.items() if value is not None
        }
    if not isinstance(content, str | list | tuple):
        kind = type(prompt).__name__
        raise TypeError(f"the prompt must be a str, token ids or a list of messages, not {kind}")
    if content and isinstance(content[0], Mapping):
        return Conversation(checked_messages(content), variables)
    if content != "" and not content:
        raise ValueError("the prompt is an empty list")
    if name := next(iter(variables), None):
        raise ValueError(f'"{name}" is for a chat template, so give the prompt as messages')
    return content if isinstance(content, str) else _ids(content)


def _record(record: Mapping[str, Any]) -> tuple[object, Variables]:
    if is_message(record):
        raise ValueError("the prompt is one message; a conversation is a list of them")
    fields = fields_of(record, (*CONTENT_KEYS, *VARIABLE_KEYS, "attention_mask"))
    keys = [key for key in CONTENT_KEYS if key in fields]
    if len(keys) != 1:
        raise ValueError('expected one of "messages", "prompt" and "input_ids"')
    # An empty list takes away those of the call.
    emptied = {name: None for name in ("tools", "documents") if fields.get(name) in ([], ())}
    [key], variables = keys, emptied | variables_in(fields)
    content = _plain(fields.pop(key))
    mask = fields.pop("attention_mask", None) if key == "input_ids" else None
    if unknown := [name for name in fields if not is_metadata(str(name))]:
        raise ValueError(f'"{unknown[0]}" is not supported beside "{key}"')
    check_json(fields, "the prompt")
    if key == "input_ids":
        if not isinstance(content, list | tuple):
            raise ValueError('"input_ids" must be a list of token ids')
        content = _ids(content) if mask is None else without_padding(_ids(content), mask)
    elif key != "prompt":
        if not (content := checked_messages(parsed(content, f'"{key}"'))):
            raise ValueError("the conversation is empty")
    elif not isinstance(content, str | list | tuple):
        raise ValueError("a prompt is a text, a list of token ids or a list of messages")
    return content, variables


def _ids(given: Sequence[object]) -> list[int]:
    ids = [token if type(token) is int else _plain(token) for token in given]
    for token in ids:
        if type(token) is not int:
            raise ValueError(f"a token id must be an integer, not {token!r:.40}")
    return ids
