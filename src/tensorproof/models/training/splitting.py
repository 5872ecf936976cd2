"""Rows for an example that is longer than the context. No answer parts from its question."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import pairwise, takewhile

from tensorproof.models.text.conversations import SYSTEM_ROLES
from tensorproof.models.training.data import Document
from tensorproof.models.training.schemas import Conversation, Text

Encoder = Callable[[Conversation | Text], Document]

_REPLIES = ("assistant", "tool")


def _most(fits: Callable[[int], bool], limit: int) -> int:
    """The largest count up to `limit` that fits, or 0. A far larger one is never tried."""
    step = 1
    while step <= limit and fits(step):
        step *= 2
    counts = range(step // 2 + 1, min(step, limit + 1))
    return step // 2 + bisect_left(counts, True, key=lambda count: not fits(count))


class _Exchanges:
    """Each is a question and all that follows it up to the next, tool calls and results too."""

    def __init__(self, whole: Conversation, encode: Encoder, context: int) -> None:
        self._whole, self._encode, self._context = whole, encode, context
        roles = [message["role"] for message in whole.messages]
        system = len(list(takewhile(SYSTEM_ROLES.__contains__, roles)))
        changes = enumerate(pairwise(role in _REPLIES for role in roles), 1)
        starts = [at for at, (before, own) in changes if before and not own]
        self._edges = [system, *starts, len(roles)]

    def _part(self, new: int, count: int, history: int = 0) -> Conversation:
        """The system prompt, `history` exchanges whose answers are not learnt, and `count` more."""
        messages, learnt, variables = self._whole
        first, start, end = (self._edges[at] for at in (new - history, new, new + count))
        kept = [*range(self._edges[0]), *range(first, end)]
        wishes = [
            False if at < start and messages[at]["role"] == "assistant" else learnt[at]
            for at in kept
        ]
        return Conversation([messages[at] for at in kept], wishes, variables)

    def _from(self, new: int) -> tuple[Conversation, int]:
        """A part whose first new exchange is `new`, and how many it has."""

        def fits(count: int, history: int, room: int = self._context) -> bool:
            return len(self._encode(self._part(new, count, history))[0]) <= room + 1

        # With more than half for history, a long conversation would take a row for each answer.
        history = _most(lambda n: fits(0, n, self._context // 2) and fits(1, n), new)
        count = max(1, _most(lambda n: fits(n, history), len(self._edges) - 1 - new))
        return self._part(new, count, history), count

    def parts(self) -> Iterator[Conversation]:
        new = 0
        while new < len(self._edges) - 1:
            part, count = self._from(new)
            if part.answers():
                yield part
            new += count


def fitted(
    content: Conversation | Text, encode: Encoder, context: int
) -> tuple[list[Document], int]:
    """Documents of one row each, and how many of them end before their answer does."""
    parts = [content] if isinstance(content, Text) else _Exchanges(content, encode, context).parts()
    documents: list[Document] = []
    shortened = 0
    for part in parts:
        ids, labels = encode(part)
        if len(ids) > context + 1:
            if (question := _question_length(part, labels, encode)) > context:
                raise ValueError(
                    f"a question takes {question:,} tokens with all that must come before it, "
                    f"which leaves no room for its answer in a context of {context:,}; "
                    "shorten it, or raise `context=` as far as the model allows"
                )
            shortened += labels is None or any(labels[context + 1 :])
        documents.append((ids[: context + 1], labels and labels[: context + 1]))
    return documents, shortened


def _question_length(part: Conversation | Text, labels: object, encode: Encoder) -> int:
    if isinstance(labels, list) and True in labels and not labels[0]:
        return labels.index(True)
    # A new model learns the question too, so the labels do not show where it ends.
    if isinstance(part, Text):
        return len(encode(Text(part.prompt, ""))[0])
    first = part.answers()[0]
    question = Conversation(part.messages[:first], part.learnt[:first], part.variables)
    return len(encode(question)[0]) if first else 0
