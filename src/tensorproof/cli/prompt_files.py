"""What `generate` and `chat` are given as JSON: conversations, tools and other settings."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tensorproof.cli.model_options import read_input


class Entry(NamedTuple):
    """One prompt of a batch."""

    line: int
    place: str  # as messages name it
    prompt: object


def _is_inline(argument: str | Path) -> bool:
    return isinstance(argument, str) and argument.lstrip().startswith(("{", "["))


def _records(argument: str | Path, keys: Collection[str] = ()) -> list[tuple[str, object]]:
    """From a file, or from the JSON itself."""
    from tensorproof.models.text.records import read_records

    is_inline = _is_inline(argument)
    name = Path("the JSON" if is_inline else argument)
    text = str(argument) if is_inline else read_input(name)
    if not (records := list(read_records(name, keys, text))):
        raise ValueError(f"{name} is empty")
    return records


def read_object(argument: str, name: str, what: str) -> dict[str, Any]:
    """From a file, or from the JSON itself, which is then called `name`."""
    inline = argument.lstrip().startswith("{")
    name = name if inline else argument
    try:
        value = json.loads(argument if inline else read_input(Path(argument)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object, as {what}")
    return value


def read_tools(argument: str) -> object:
    """An array of them, one on each line, or an object with "tools"."""
    tools = [tool for _, tool in _records(argument)]
    match tools:
        case [{"tools": listed}] | [list() as listed]:
            return listed
    return tools


def read_conversation(argument: str) -> object:
    """An array of messages, one on each line, or an object with "messages"."""
    from tensorproof.models.generation.prompts import (
        CONTENT_KEYS,
        Conversation,
        content_of,
        is_message,
    )
    from tensorproof.models.text.records import blaming

    places, values = zip(*_records(argument, CONTENT_KEYS), strict=True)
    name = Path("the JSON" if _is_inline(argument) else argument)
    prompt = list(values) if is_message(values[0]) else values[0]
    if len(values) > 1 and prompt is values[0]:
        raise ValueError(
            f"{name} has {len(values):,} entries that are no messages; "
            "to answer several conversations, use --batch-json"
        )
    with blaming(name, places[0] if prompt is values[0] else f"from {places[0]} on"):
        record = prompt if isinstance(prompt, dict) else {"messages": prompt}
        if not isinstance(content_of(record, {}), Conversation):
            raise ValueError('it has no "messages"')
    return prompt


def read_ids(argument: str) -> list[int]:
    """With commas or spaces between them, and in brackets or not."""
    words = re.split(r"\s*,\s*|\s+", argument.strip().removeprefix("[").removesuffix("]").strip())
    for word in words:
        if not re.fullmatch("[0-9]{1,18}", word):
            raise ValueError(f"--prompt-ids takes ids, as in 464,3290, and has {word!r:.40}")
    return list(map(int, words))


def read_lines(path: Path) -> list[Entry]:
    lines = enumerate(read_input(path).split("\n"), 1)
    if not (entries := [Entry(n, f"line {n}", line) for n, line in lines if line.strip()]):
        raise ValueError(f"{path} holds no prompt")
    return entries


def read_entries(path: Path) -> list[Entry]:
    from tensorproof.models.generation.prompts import CONTENT_KEYS

    records = _records(path, CONTENT_KEYS)
    return [Entry(int(re.findall(r"\d+", place)[-1]), place, value) for place, value in records]
