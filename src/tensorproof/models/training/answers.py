"""Which of a conversation's tokens are learnt."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from tensorproof.models.text.marks import THINK, Span, unguarded_place
from tensorproof.models.text.template import HOLLOW_ANSWER, MARK, Message, Template, Variables
from tensorproof.models.training.data import Document
from tensorproof.models.training.schemas import Conversation


def learns_questions(conversation: Conversation) -> bool:
    """For a new model, which learns every token unless the file says otherwise."""
    pairs = zip(conversation.messages, conversation.learnt, strict=True)
    return all(wish is not False for message, wish in pairs if message["role"] != "assistant")


def labelled(
    template: Template,
    conversation: Conversation,
    questions: bool = False,
    first_rules: bool = False,
) -> Document:
    """An answer is learnt with the end of its turn, and with `questions` so is all between.

    The `first_rules` know only the end that a conversation's last turn has.
    """
    messages = template.prepared(conversation.messages)
    variables = template.marks.guarded(conversation.variables)
    text = template.render(messages, variables)
    ids, offsets = template.encode(text)
    pairs = zip(messages, conversation.learnt, strict=True)
    wishes = [wish is not False for message, wish in pairs if message["role"] == "assistant"]
    if questions and all(wishes):
        return ids, None

    spans = _declared(template, messages, variables)
    if not spans or (len(spans) != len(wishes) and not all(wishes)):
        spans = _found(template, messages, variables, text, len(wishes))
    frames = [template.frame, *([] if first_rules else [template.earlier_frame])]
    closings, place = ["", *(frame.closing for frame in frames)], unguarded_place(text)
    starts = [place(start) for start, _ in spans]
    ends = [place(at + max(len(c) for c in closings if text.startswith(c, at))) for _, at in spans]
    if all(wishes):
        wishes = [True] * len(spans)
    labels = []
    for first, last in offsets:
        turn = bisect_right(ends, first)
        labels.append(wishes[turn] if turn < len(spans) and last > starts[turn] else questions)
    return ids, labels


def _declared(template: Template, messages: Sequence[Message], variables: Variables) -> list[Span]:
    if not template.mentions("endgeneration"):
        return []
    edges = list(accumulate(map(len, template.render(messages, variables, edge=MARK).split(MARK))))
    return list(zip(edges[::2], edges[1::2], strict=False))


def _found(
    template: Template, messages: Sequence[Message], variables: Variables, text: str, count: int
) -> list[Span]:
    """A span for each of the `count` answers."""
    # A turn with a tool call or with reasoning may be framed in a way of its own.
    are_plain = all(m.keys() <= {"role", "content"} and THINK not in m["content"] for m in messages)
    for way in (_by_hollowing,) if are_plain else (_by_hollowing, _by_prefixes):
        with suppress(ValueError):
            if len(spans := way(template, messages, variables, text)) == count:
                return spans
    raise ValueError(
        f"the chat template of {template.name} does not show which text is the assistant's; "
        "put that between {% generation %} and {% endgeneration %}"
    )


def _by_hollowing(
    template: Template, messages: Sequence[Message], variables: Variables, text: str
) -> list[Span]:
    """The answers are what the text has more than the same conversation without them."""
    hollow = [HOLLOW_ANSWER if m["role"] == "assistant" else m for m in messages]
    *before, tail = template.render(hollow, variables).split(MARK)
    spans, at = [], 0
    for between in (part.removesuffix(template.frame.opening) for part in before):
        if (found := text.find(between, at)) < 0:
            return []
        spans.append((at, found))
        at = found + len(between)
    return [*spans, (at, len(text) - len(tail))][1:] if text.endswith(tail) else []


def _by_prefixes(
    template: Template, messages: Sequence[Message], variables: Variables, text: str
) -> list[Span]:
    """An answer is what it adds to its prompt, unless later turns rewrite earlier ones."""
    spans = []
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and at:
            prompt = template.render(messages[:at], variables, answer=True)
            answered = template.render(messages[: at + 1], variables).rstrip()
            if not (text.startswith(answered) and answered.startswith(prompt)):
                return []
            spans.append((len(prompt), len(answered)))
    return spans
