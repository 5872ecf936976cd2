"""What a record of training data means, in each of the forms that people have."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple

from tensorproof.models.text.conversations import (
    REASONING_KEYS,
    SYSTEM_ROLES,
    VARIABLE_KEYS,
    check_json,
    checked_messages,
    fields_of,
    is_metadata,
    parsed,
    take_variables,
)
from tensorproof.models.text.records import blaming, read_records

_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "query")
_INPUTS = ("input", "context")
_ANSWERS = ("output", "completion", "response", "answer")
_SYSTEMS = ("system", "system_prompt")
_SETTINGS = ("history", *VARIABLE_KEYS)
# Each says whether to learn, by 1 or 0. "masked" says the opposite.
_WEIGHTS = (
    *("weight", "loss_weight", "sample_weight", "loss_scale", "loss", "loss_mask"),
    *("step_loss_mask", "train", "training", "trainable", "masked"),
)
_PREFERENCES = (
    *("chosen", "rejected", "chosen_response", "rejected_response", "response_chosen"),
    *("response_rejected", "preferred_output", "non_preferred_output", "kto_tag"),
)
_UNSUPPORTED = {
    **dict.fromkeys(
        ("image", "images", "video", "videos", "audio", "audios"), "only text can be learnt"
    ),
    **dict.fromkeys(
        ("input_ids", "labels", "completion_mask", "assistant_masks"),
        "the tokens and their labels are made from the text",
    ),
    **dict.fromkeys(
        ("mask", "weights", "train_detail", "train_details", "training_detail", "roles_to_train"),
        'to leave an answer out of the loss, give its message "weight": 0',
    ),
    "chat_template": "conversations go through the model's own template",
}
_KNOWN = {
    *(*_LISTS, *_QUESTIONS, *_INPUTS, *_ANSWERS, *_SYSTEMS, *_SETTINGS, *REASONING_KEYS),
    *(*_WEIGHTS, *_PREFERENCES, *_UNSUPPORTED, "text", "label"),
}
# In a reasoning field beside the messages, these are a setting of whatever wrote the answer.
_MODES = {"none", "", "on", "off", "true", "false", "low", "medium", "high"}
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:')


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    learnt: list[bool | None]  # for each message, what the file says of it
    variables: Mapping[str, object]  # for the template, such as tools

    def answers(self) -> list[int]:
        """The places of those that are to be learnt."""
        roles = enumerate(message["role"] for message in self.messages)
        return [at for at, role in roles if role == "assistant" and self.learnt[at] is not False]


class Text(NamedTuple):
    """It goes through no template. A plain document has no prompt."""

    prompt: str
    completion: str


class Example(NamedTuple):
    place: str  # in its file
    content: Conversation | Text
    unread: list[str]  # its fields that have no meaning here


def read_examples(path: Path) -> Iterator[Example]:
    """All but blank texts, and those that have a weight of 0 as a whole."""
    for place, record in read_records(path, (*_LISTS, *_QUESTIONS, *_INPUTS, "text")):
        with blaming(path, place):
            if not isinstance(record, list | dict):
                raise ValueError("expected an object, or a list of messages")
            fields = fields_of(record, _KNOWN) if isinstance(record, dict) else {"messages": record}
            _refuse_preferences(fields)
            is_learnt = _take_weight(fields, _WEIGHTS, "it") is not False
            content = _take_content(fields)
        if is_learnt and not (isinstance(content, Text) and not "".join(content).strip()):
            unread = [key for key, value in fields.items() if value not in ("", [], {})]
            yield Example(place, content, [key for key in unread if not is_metadata(key)])


def _refuse_preferences(fields: Mapping[str, object]) -> None:
    found = [key for key in _PREFERENCES if key in fields]
    # As KTO has it. Beside a plain text, a number is a class.
    label = fields.get("label")
    is_verdict = str(label).lower() in ("true", "false")
    if is_verdict or (label in (0, 1, "0", "1") and "text" not in fields):
        found.append("label")
    if found:
        raise ValueError(
            f'it is preference data, as for DPO or KTO (it has "{found[0]}"), which is not '
            "supported; keep only the good answers, as conversations"
        )


def _take_weight(fields: dict[str, Any], keys: tuple[str, ...], what: str) -> bool | None:
    """Whether the fields ask for their text to be learnt, if they say."""
    for key in fields:
        if key in _UNSUPPORTED and fields[key] not in ("", []):
            raise ValueError(f'{what} has "{key}", which is not supported: {_UNSUPPORTED[key]}')
    verdicts = set()
    for key in [key for key in fields if key in keys]:
        if (value := fields.pop(key)) not in (0, 1):
            raise ValueError(
                f'{what} has "{key}": {value!r:.40}; only 0 and 1, or false and true, are supported'
            )
        verdicts.add(bool(value) != (key == "masked"))
    if len(verdicts) > 1:
        raise ValueError(f"{what} is marked both to be learnt and not to be")
    return verdicts.pop() if verdicts else None


def _take(fields: dict[str, Any], keys: tuple[str, ...], kind: type | UnionType = str) -> Any:
    """The first of these that is there and not empty. None if none is there."""
    present = [key for key in keys if key in fields]
    if not present:
        return None
    key = next((key for key in present if fields[key] not in ("", [])), present[0])
    if not isinstance(value := fields.pop(key), kind):
        raise ValueError(f'"{key}" must be {"text" if issubclass(str, kind) else "a list"}')
    check_json(value, f'"{key}"')
    return value


def _take_content(fields: dict[str, Any]) -> Conversation | Text:
    if key := next((key for key in _LISTS if key in fields), None):
        return _conversation(fields, parsed(fields.pop(key), f'"{key}"'))
    questions = [key for key in (*_QUESTIONS, *_INPUTS) if key in fields]
    answers = [key for key in _ANSWERS if key in fields]
    if questions and answers:
        return _exchange(fields, is_plain=(questions, answers) == (["prompt"], ["completion"]))
    if "text" in fields:
        return Text("", _take(fields, ("text",)))
    if questions:
        raise ValueError(f'it has "{questions[0]}" but no answer, as "output" or "completion"')
    has = ", ".join(f'"{key}"' for key in list(fields)[:8]) or "no field"
    raise ValueError(
        f'it has {has}; expected "messages", "conversations", "instruction" and "output", '
        '"prompt" and "completion", or "text"'
    )


def _exchange(fields: dict[str, Any], is_plain: bool) -> Conversation | Text:
    """Alpaca, or a prompt and its completion."""
    for key in fields.keys() & {*_QUESTIONS, *_INPUTS, *_ANSWERS}:
        if type(fields[key]) is int:
            fields[key] = str(fields[key])
    question, answer = _take(fields, _QUESTIONS, str | list), _take(fields, _ANSWERS, str | list)
    if all(isinstance(part, str) and _MESSAGES_AS_TEXT.match(part) for part in (question, answer)):
        question, answer = parsed(question, "the prompt"), parsed(answer, "the completion")
    # Alpaca's own file repeats each example whole as "text". In other files that is the passage.
    passage = str(fields.get("text", "")).strip()
    if isinstance(answer, str) and passage and str(question).strip() not in passage:
        raise ValueError(
            'it has a "text" beside its question, which the answer may need; name it "input" to '
            "put it in the question, or remove it"
        )
    needs_template = any(fields.get(key) for key in (*_SYSTEMS, *_SETTINGS, *REASONING_KEYS))
    if is_plain and isinstance(question, str) and isinstance(answer, str) and not needs_template:
        return Text(question, answer)
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer}]
    if isinstance(question, list):
        return _conversation(fields, question + answer, given=len(question))
    content = "\n".join(filter(None, (question, _take(fields, _INPUTS))))
    return _conversation(fields, [{"role": "user", "content": content}, *answer])


def _conversation(fields: dict[str, Any], listed: object, given: int = 0) -> Conversation:
    """The first `given` messages are a prompt, so the answers among them are not learnt."""
    messages, learnt = [], []
    for number, checked in enumerate(checked_messages(listed), 1):
        message = fields_of(checked, _KNOWN)
        wish = _take_weight(message, (*_WEIGHTS, "label"), f"message {number}")
        is_given = number <= given and message["role"] == "assistant"
        messages.append(message)
        learnt.append(False if wish is None and is_given else wish)
    if not messages:
        raise ValueError("the conversation is empty")
    last = messages[-1]
    lacks_reasoning = last["role"] == "assistant" and not any(map(last.get, REASONING_KEYS))
    thoughts = [key for key in REASONING_KEYS if str(fields.get(key)).lower() not in _MODES]
    if lacks_reasoning and thoughts:
        last[REASONING_KEYS[0]] = _take(fields, tuple(thoughts))

    at = int(messages[0]["role"] in SYSTEM_ROLES)
    earlier = _history(_take(fields, ("history",), list) or [])
    if (system := _take(fields, _SYSTEMS)) and not at:
        earlier.insert(0, {"role": "system", "content": system})
    elif system and system != messages[0]["content"]:
        raise ValueError('it has two system prompts: "system", and its first message')
    messages[at:at], learnt[at:at] = earlier, [None] * len(earlier)
    return Conversation(messages, learnt, take_variables(fields))


def _history(pairs: list[Any]) -> list[dict[str, Any]]:
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise ValueError('"history" must list pairs of a question and its answer')
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
