"""Keeps text that spells a turn mark from becoming that mark.

Before a template sees a message, `GUARD` is put between the characters of each mark that it spells.
So a mark that stands whole in the rendered text is the template's own, and only such a one is
encoded as its token.
"""

import random
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tensorproof.lazy import cached_property
from tensorproof.models.text.encoding import encoding_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Span = tuple[int, int]

# Digits pass unchanged through `tojson`, `trim`, `upper` and the like. Its first digit does not
# recur, so it cannot overlap itself.
GUARD = "9" + "".join(random.SystemRandom().choices("012345678", k=20))
# An answer holds its reasoning between these, and templates look for them there.
THINK, END_THINK = "<think>", "</think>"
_BRACKETED = re.compile(r"[<\[].+[>\]]")


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[Span]  # in the text without its guards


def unguarded_place(text: str) -> Callable[[int], int]:
    """From a place in `text` to the same place once the guards are gone."""
    ends = [found.end() for found in re.finditer(GUARD, text)]
    return lambda place: place - len(GUARD) * bisect_right(ends, place)


def _any_of(marks: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)")


def _broken(found: re.Match[str]) -> str:
    return "".join(character + GUARD for character in found[0])


def _alias(mark: str) -> str:
    at = len(mark) - len(mark.lstrip()) + 1
    return mark[:at] + GUARD + mark[at:]


class Probes(NamedTuple):
    """What a template writes."""

    turns: str  # for some plain conversations, as far as the answer that is to follow
    bare: str  # for such, with no answer opened and no system prompt of its own
    answers: list[str]  # for those that end with reasoning, or with a call of a tool


class Marks:
    """The special tokens, and the other added tokens that a template writes.

    `source` is the template. Added tokens that are words or runs of spaces are vocabulary, and no
    marks.
    """

    def __init__(
        self, tokenizer: "Tokenizer", source: str, probes: Probes, end: int | None
    ) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._marks: dict[int, str] = {}
        of_turns = set()
        for token_id, token in self._added.items():
            mark = token.content.strip()
            is_written = len(mark) > 1 and not mark.isalnum() and mark in probes.turns
            if mark and (token.special or token_id == end or is_written):
                of_turns.add(mark)
            elif not (_BRACKETED.fullmatch(mark) and mark in source):
                continue
            self._marks[token_id] = mark
        marks = self._marks.values()
        self._anywhere = _any_of(marks)
        # The rest, such as <tool_call>, are what a model writes within its own turn. So are special
        # tokens that only reasoning and calls have, as [TOOL_CALLS], but for a turn's last.
        within = {mark for text in probes.answers for mark in self._anywhere.findall(text)[:-1]}
        own = {mark for mark in within if mark not in probes.bare}
        self.in_answers = _any_of(of_turns - {THINK, END_THINK, *own})
        special = (mark for token_id, mark in self._marks.items() if self._added[token_id].special)
        self.are_only_for_turns = all(m in probes.bare or m not in source for m in special)
        """Whether an answer loses nothing with its special tokens."""
        self._beginnings = tuple({mark[:n] for mark in marks for n in range(1, len(mark))})
        self._have_other_spellings = tokenizer.normalizer is not None and any(
            self._added[token_id].normalized for token_id in self._marks
        )

    def is_mark(self, text: str) -> bool:
        return bool(self._anywhere.fullmatch(text.strip()))

    def guarded(self, value: Any) -> Any:
        """A copy of JSON data, with its keys and strings guarded."""
        if isinstance(value, str):
            return self._anywhere.sub(_broken, value)
        if isinstance(value, Mapping):
            return {self.guarded(key): self.guarded(item) for key, item in value.items()}
        return [self.guarded(item) for item in value] if isinstance(value, list | tuple) else value

    def guarded_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        marks = self.in_answers if message["role"] == "assistant" else self._anywhere
        content = marks.sub(_broken, message["content"])
        # Whatever the template puts next could complete a mark.
        if (trimmed := content.rstrip()).endswith(self._beginnings):
            content = trimmed + GUARD + content[len(trimmed) :]
        own = {"role": message["role"], "content": content}
        return {key: own[key] if key in own else self.guarded(v) for key, v in message.items()}

    def encode(self, guarded: str) -> Encoded:
        """No token is added: a template writes BOS itself, if its model has one."""
        *pieces, last = guarded.split(GUARD)
        text, guards = "".join([*pieces, last]), list(accumulate(map(len, pieces)))
        encoding = encoding_of(self._tokenizer, text, add_special_tokens=False)
        plain = Encoded(encoding.ids, encoding.offsets)
        if not guards and not self._have_other_spellings:
            return plain
        found = [(self._marks[t], span) for t, span in zip(*plain, strict=True) if t in self._marks]
        written = [
            at
            for mark, span in found
            if (at := text.find(mark, *span)) >= 0
            and bisect_right(guards, at) >= bisect_left(guards, at + len(mark))
        ]
        return plain if len(written) == len(found) else self._encode_with_only(written, text)

    def _encode_with_only(self, written: list[int], text: str) -> Encoded:
        """As if the marks that begin at `written` were the only ones.

        The text is encoded whole: in parts, some tokenizers would put a space before each.
        """
        cuts = [at + 1 for at in written]
        aliased = GUARD.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        twin, original_ids = self._twin
        encoding, place = encoding_of(twin, aliased, False), unguarded_place(aliased)
        ids: list[int] = []
        offsets: list[Span] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            tokens = [original_ids.get(token, token)]
            # A Unigram model, say, has the marks among its own pieces too.
            mark = "" if token in original_ids else self._marks.get(token, "")
            if len(mark) > 1 and mark in aliased[start:end]:
                tokens = [piece.id for c in mark for piece in twin.model.tokenize(c)]
            ids += tokens
            offsets += [(place(start), place(end))] * len(tokens)
        return Encoded(ids, offsets)

    @cached_property
    def _twin(self) -> tuple["Tokenizer", dict[int, int]]:
        """The tokenizer with each mark under an alias, and our id for each of its added tokens."""
        from tokenizers import AddedToken, Tokenizer

        twin = Tokenizer(self._tokenizer.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if (own := getattr(self._tokenizer, stage)) is not None:
                setattr(twin, stage, own)
        tokens = {
            token_id: AddedToken(
                _alias(token.content) if token_id in self._marks else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self._added.items()
        }
        twin.add_tokens(list(tokens.values()))
        return twin, {cast(int, twin.token_to_id(t.content)): i for i, t in tokens.items()}
