"""Conversations from outside: lists of messages, and files with one on each line."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorproof.models.text import check_text, read_text

ROLES = ("system", "developer", "user", "assistant", "tool")


class Conversation(NamedTuple):
    line: int  # from 1
    messages: list[dict[str, Any]]


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """A copy with the roles in lower case, and without the keys that are null."""
    if not isinstance(messages, list | tuple):
        raise ValueError('expected a list of messages, as in [{"role": "user", "content": "Hi"}]')
    copies = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or "role" not in message:
            raise ValueError(f'message {number} must be an object with "role" and "content"')
        copy = {key: value for key, value in message.items() if value is not None}
        copy["role"] = str(message["role"]).strip().lower()
        if copy["role"] not in ROLES:
            raise ValueError(
                f"message {number} has the role {message['role']!r}, "
                f"which is none of {', '.join(ROLES)}"
            )
        if "tool_calls" in copy:
            copy.setdefault("content", "")
        if not isinstance(copy.get("content"), str):
            raise ValueError(f'message {number} needs text as its "content"')
        check_text(copy["content"], f"message {number}")
        copies.append(copy)
    return copies


def read_conversations(path: Path) -> Iterator[Conversation]:
    """Each line that is not blank: an array of messages, or an object with one as "messages"."""
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            # Files that were joined have a byte order mark at each seam.
            data = json.loads(line.removeprefix("\ufeff"))
            first = data[0] if isinstance(data, list) and data else None
            if isinstance(first, list) or (isinstance(first, dict) and "messages" in first):
                raise ValueError("it lists conversations; each line must hold one alone")
            messages = checked_messages(data.get("messages") if isinstance(data, dict) else data)
            if not messages:
                raise ValueError("the conversation is empty")
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: not valid JSON ({error.msg}, column {error.colno}); "
                "each line must hold one whole conversation"
            ) from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
        yield Conversation(number, messages)
