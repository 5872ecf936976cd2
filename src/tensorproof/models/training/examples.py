"""A file's examples as a corpus, with a note of all that is not learnt as it stands there."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from tensorproof.models.text.records import blaming
from tensorproof.models.text.template import Template
from tensorproof.models.training.data import Corpus, Document
from tensorproof.models.training.placement import Placement
from tensorproof.models.training.schemas import Conversation, Example, Text
from tensorproof.models.training.splitting import Encoder, fitted

FIELDS_SHOWN = 8

# What a run keeps among its settings, so that it reads its file in the same way when it resumes:
# the "version" of the rules, and the "date" that its template prints.
Kept = MutableMapping[str, Any]


def kept_in(settings: MutableMapping[str, Any], is_resumed: bool) -> Kept:
    kept: Kept = settings.setdefault("reading", {"version": 1 if is_resumed else 2})
    return kept


def has_first_rules(kept: Kept) -> bool:
    """Those of checkpoint format 1: tokenizer.json alone, and rows cut at the context."""
    return bool(kept["version"] == 1)


@dataclass
class ExampleReader:
    """The context is `least`, or up to `most` where an example needs more to stay whole."""

    path: Path
    encode: Encoder
    template: Template | None  # None only if no example is a conversation
    least: int
    most: int
    kept: Kept

    def __post_init__(self) -> None:
        self._context = self.least
        self._placement = Placement(self.template) if self.template else None
        self._unread: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        if self.template and self.template.mentions("strftime_now"):
            day = self.kept.setdefault("date", date.today().isoformat())
            self.template.stop_clock(date.fromisoformat(day))

    def corpus(self, examples: Iterable[Example], vocab_size: int, held_out: float) -> Corpus:
        # The context is known only after the last, so they wait in four bytes a token.
        groups = [
            [
                (array("I", ids), labels and bytes(labels))
                for ids, labels in self._documents(example)
            ]
            for example in examples
        ]
        corpus = Corpus.of_groups(groups, vocab_size, self._context, held_out)
        return corpus._replace(notes=(*corpus.notes, *self._notes()))

    def _documents(self, example: Example) -> list[Document]:
        place, content, unread = example
        self._unread |= dict.fromkeys(unread)
        with blaming(self.path, place):
            document = self.encode(content)
            if has_first_rules(self.kept):
                return [document]
            if isinstance(content, Conversation):
                self._check(content, place)
            if not (content.prompt if isinstance(content, Text) else content.answers()):
                return [document]
            inputs = len(document[0]) - 1
            self._context = max(self._context, min(inputs, self.most))
            if inputs <= self.most:
                return [document]
            documents, shortened = fitted(content, self.encode, self.most)
        fit = f"to fit a context of {self.most:,}"
        is_split = len(documents) > 1 or not shortened
        self._count(f"Conversations split between their turns {fit}", is_split, place)
        self._count(f"Answers whose end is left out {fit}", shortened, place)
        return documents

    def _check(self, conversation: Conversation, place: str) -> None:
        assert self._placement is not None
        lost, unread = self._placement.check(conversation)
        self._count("Earlier answers whose reasoning the template leaves out", lost, place)
        self._unread |= dict.fromkeys(unread)

    def _count(self, what: str, count: int, place: str) -> None:
        if count:
            self._counts[what] += count
            self._first.setdefault(what, place)

    def _notes(self) -> Iterator[str]:
        for what, count in self._counts.items():
            yield f"{what}: {count:,}, the first in {self._first[what]}."
        if names := list(self._unread):
            more = ", ..." if len(names) > FIELDS_SHOWN else "."
            yield f"Fields that are not learnt: {', '.join(names[:FIELDS_SHOWN])}{more}"
