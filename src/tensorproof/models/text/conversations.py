"""Messages from outside, in the one form in which a template gets them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from tensorproof.models.text.encoding import check_text

ROLES = ("system", "developer", "user", "assistant", "tool")
SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
VARIABLE_KEYS = ("tools", "functions", "documents", "chat_template_kwargs")
MOST_DEPTH = 64

# As ShareGPT and older APIs have them.
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
}
_OTHER_KEYS = {"from": "role", "value": "content"}
MESSAGE_KEYS = {"role", "content", "tool_calls", "function_call", *_OTHER_KEYS, *REASONING_KEYS}
_TEXT_PARTS = ("text", "input_text", "output_text")
_METADATA = {"id", "idx", "index", "uuid", "source", "url", "meta", "metadata"}


def check_json(value: object, what: str, depth: int = 0) -> None:
    """Refuses half of a surrogate pair, which JSON can spell, and runaway nesting."""
    if isinstance(value, str):
        check_text(value, what)
    elif isinstance(value, Mapping | list | tuple):
        if depth >= MOST_DEPTH:
            raise ValueError(f"{what} is nested more than {MOST_DEPTH} deep")
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            check_json(item, what, depth + 1)


def parsed(value: object, what: str) -> Any:
    """Tables have no column for free-form JSON, so data sets often keep it in a string."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} holds text that is not valid JSON ({error.msg})") from error
    check_json(value, what)
    return value


def fields_of(record: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Without the keys that are null, and with the `known` ones in lower case."""
    fields = {}
    for key, value in record.items():
        if value is not None:
            name = folded if (folded := str(key).strip().lower()) in known else key
            if name in fields:
                raise ValueError(f'"{name}" is given twice')
            fields[name] = value
    return fields


def is_metadata(key: str) -> bool:
    return key.lower() in _METADATA or key.endswith("_id")


def take_variables(fields: dict[str, Any]) -> dict[str, Any]:
    """Removes the `VARIABLE_KEYS`, and gives the template's variables that they stand for."""
    variables = parsed(fields.pop("chat_template_kwargs", None) or {}, '"chat_template_kwargs"')
    if not isinstance(variables, Mapping):
        raise ValueError('"chat_template_kwargs" must be an object')
    if own := sorted(variables.keys() & {"messages", "add_generation_prompt"}):
        raise ValueError(f'"chat_template_kwargs" cannot set "{own[0]}"')
    variables = fields_of(variables, ())
    for key in ("tools", "functions", "documents"):
        items = parsed(fields.pop(key, None) or [], f'"{key}"') or []
        if not isinstance(items, list | tuple) or not all(isinstance(i, Mapping) for i in items):
            raise ValueError(f'"{key}" must be a list of objects')
        if key == "functions":
            key, items = "tools", [{"type": "function", "function": item} for item in items]
        if items and variables.setdefault(key, items) != items:
            raise ValueError(f'"{key}" is given twice')
    return variables


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """A copy, in which each has one of `ROLES` as its "role" and text as its "content"."""
    if not isinstance(messages, list | tuple):
        raise ValueError('expected a list of messages, as in [{"role": "user", "content": "Hi"}]')
    return [_checked(message, f"message {n}") for n, message in enumerate(messages, 1)]


def _checked(given: object, what: str) -> dict[str, Any]:
    message = fields_of(given, MESSAGE_KEYS) if isinstance(given, Mapping) else {}
    for other, key in _OTHER_KEYS.items():
        if other in message and key not in message:
            message[key] = message.pop(other)
    if "role" not in message:
        raise ValueError(f'{what} must be an object with "role" and "content"')
    check_json(message, what)
    role = str(message["role"]).strip().lower()
    if _OTHER_ROLES.get(role, role) not in ROLES:
        raise ValueError(
            f"{what} has the role {message['role']!r}, which is none of {', '.join(ROLES)}"
        )
    message["role"] = _OTHER_ROLES.get(role, role)
    if role == "function_call" and "content" in message:
        message.setdefault("function_call", message.pop("content"))
    _settle_calls(message, what)
    if isinstance(message.get("content"), list):
        _join_parts(message, what)
    for key in ("content", *(key for key in REASONING_KEYS if key in message)):
        if not isinstance(message.get(key), str):
            raise ValueError(f'{what} needs text as its "{key}"')
    return message


def _settle_calls(message: dict[str, Any], what: str) -> None:
    calls = parsed(message.pop("tool_calls", None) or [], f'"tool_calls" of {what}')
    older = parsed(message.pop("function_call", None) or [], f"the function call of {what}")
    if not isinstance(calls, list):
        raise ValueError(f'{what} needs a list as its "tool_calls"')
    older = older if isinstance(older, list) else [older]
    calls = [*calls, *({"type": "function", "function": function} for function in older)]
    for call in calls:
        function = function_of(call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f'{what} has a tool call without a "name"')
    if calls:
        message["tool_calls"] = calls
        message.setdefault("content", "")


def function_of(call: Mapping[str, Any]) -> Any:
    """The part of a tool call with "name" and "arguments". Templates take it nested or not."""
    return call.get("function") or call


def with_function(call: Mapping[str, Any], **changes: object) -> dict[str, Any]:
    function = {**function_of(call), **changes}
    return {**call, "function": function} if call.get("function") else function


def _join_parts(message: dict[str, Any], what: str) -> None:
    texts: list[str] = []
    thoughts: list[str] = []
    for given in message["content"]:
        part = fields_of(given, ()) if isinstance(given, Mapping) else {"text": given}
        kind = part.pop("type", "text")
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS):
            raise ValueError(f"{what} has a part of type {kind!r}; only text is supported")
        text = part.pop(kind if kind in part else "text", None)
        if not isinstance(text, str):
            raise ValueError(f'{what} has a part without "text"')
        # Any other key, such as a weight, would be lost in the joining.
        if others := sorted(part.keys() - {"annotations", "cache_control", "signature"}):
            raise ValueError(f'{what} has a part with "{others[0]}", which is not supported')
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
    message["content"] = "".join(texts)
    if thoughts:
        if any(message.get(key) for key in REASONING_KEYS):
            raise ValueError(f"{what} has reasoning both as a part and as a field")
        message[REASONING_KEYS[0]] = "".join(thoughts)
