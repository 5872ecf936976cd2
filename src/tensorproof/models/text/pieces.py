"""The ids of a long text, from pieces of it: a tokenizer takes some hundred bytes a character.

Neighbouring pieces overlap, and are joined only where both give the same tokens and the same
starts of words. The regular expressions that split words go on alike from a common start. Within
a word, a common token is enough for BPE, since a row of tokens is its encoding exactly if each
pair of neighbours is. Other models weigh a word as a whole, and are joined between words.
"""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from tensorproof.models.text.alphabet import check_characters, named_failures
from tensorproof.models.text.patterns import looks_past

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

PIECE = 2**16
PIECES_AT_ONCE = 8  # each on a thread
MARGIN = 256
LONGEST_PIECE = 2**22


class _Token(NamedTuple):
    id: int
    start: int  # in the whole text
    end: int
    opens_word: bool


class _Piece:
    def __init__(self, start: int, encoding: "Encoding") -> None:
        self.start = start
        self.ids: list[int] = encoding.ids
        self._encoding = encoding

    def token(self, index: int) -> _Token:
        span, word_of = self._encoding.token_to_chars(index), self._encoding.token_to_word
        assert span is not None, "no special token was added"
        opens_word = index == 0 or word_of(index) != word_of(index - 1)
        return _Token(self.ids[index], self.start + span[0], self.start + span[1], opens_word)

    def within(self, start: int, end: int) -> range:
        """The indices of the tokens that begin in that part of the text."""
        indices = range(len(self.ids))
        first, last = (
            bisect_left(indices, at, key=lambda index: self.token(index).start)
            for at in (start, end)
        )
        return range(first, last)


class _Cutter:
    def __init__(self, tokenizer: "Tokenizer", text: str) -> None:
        from tokenizers.models import BPE

        self._tokenizer = tokenizer
        self._text = text
        self._cuts_words = isinstance(tokenizer.model, BPE)
        added = tokenizer.get_added_tokens_decoder().values()
        self._margin = max([MARGIN, *(len(token.content) for token in added)])
        self._is_awaited = looks_past(tokenizer)

    def _depends_on_later(self, character: str) -> bool:
        """Whether the way that a run of such characters ends can change the run's first tokens."""
        is_attached = unicodedata.combining(character) > 0
        return character.isspace() or is_attached or self._is_awaited(character)

    def _cuts(self) -> Iterator[int]:
        at, end = 0, len(self._text)
        while at < end:
            yield at
            reach = min(at + LONGEST_PIECE + 1, end)
            places = range(at + PIECE, reach)
            at = next((i for i in places if not self._depends_on_later(self._text[i])), reach)
        yield end

    def _encode(self, spans: Sequence[tuple[int, int]]) -> list[_Piece]:
        """Each span begins a piece, which runs two margins past the span's end."""
        for start, cut in spans:
            if cut - start > LONGEST_PIECE:
                raise ValueError(
                    f"the tokenizer cannot divide the text that follows character {start:,}: the "
                    f"limit for a word, or one run of white space, is {LONGEST_PIECE:,} characters"
                )
        texts = [self._text[start : cut + 2 * self._margin] for start, cut in spans]
        with named_failures(self._tokenizer, self._text):
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [_Piece(span[0], found) for span, found in zip(spans, encodings, strict=True)]

    def _guesses(self, cuts: Sequence[int]) -> Iterator[_Piece]:
        spans = [(max(0, cut - 2 * self._margin), end) for cut, end in pairwise(cuts)]
        for first in range(0, len(spans), PIECES_AT_ONCE):
            yield from self._encode(spans[first : first + PIECES_AT_ONCE])

    def _seam(self, left: _Piece, right: _Piece, cut: int) -> tuple[int, int] | None:
        """One token's index in each piece, if they agree for a margin on both sides of the cut."""
        ours, theirs = (p.within(cut - self._margin, cut + self._margin) for p in (left, right))
        if list(map(left.token, ours)) != list(map(right.token, theirs)):
            return None
        pairs = zip(ours, theirs, strict=True)
        return next((p for p in pairs if self._cuts_words or left.token(p[0]).opens_word), None)

    def _sequel(self, left: _Piece, guess: _Piece, cut: int, end: int) -> _Piece:
        """In a run such as "aaaa" or "1234", the tokens depend on where a piece begins."""
        if self._seam(left, guess, cut) is None and self._seam(left, left, cut) is not None:
            for start in range(guess.start - 1, max(guess.start - self._margin, 0) - 1, -1):
                if self._seam(left, self._encode([(start, cut)])[0], cut) is not None:
                    return self._encode([(start, end)])[0]
        return guess

    def runs(self) -> Iterator[list[int]]:
        cuts = list(self._cuts())
        guesses = self._guesses(cuts)
        left, given, reach = next(guesses), 0, cuts[1]
        for guess, (cut, end) in zip(guesses, pairwise(cuts[1:]), strict=True):
            if cut < reach:
                continue
            right = self._sequel(left, guess, cut, end)
            if seam := self._seam(left, right, cut):
                yield left.ids[given : seam[0]]
                left, given, reach = right, seam[1], end
                continue
            # By a share of its length, so that the time stays in proportion to the text.
            wanted = max(end, min(cut + (cut - left.start) // 4, cuts[-1]))
            reach = cuts[bisect_left(cuts, wanted)]
            shorter, [left] = left, self._encode([(left.start, reach)])
            if left.ids[:given] != shorter.ids[:given]:
                raise ValueError(
                    f"the tokenizer cannot divide the text near character {cut:,}, "
                    "since its tokens depend on what comes far after them"
                )
        yield left.ids[given:]


def id_runs(tokenizer: "Tokenizer", text: str) -> Iterator[list[int]]:
    """The ids of the whole text, a run at a time, with no special token added."""
    check_characters(tokenizer, text)
    if text:
        yield from _Cutter(tokenizer, text).runs()


def frame_of(tokenizer: "Tokenizer") -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    stand_in = 2**32 - 1
    text = tokenizer.encode("", add_special_tokens=False)
    text.pad(1, pad_id=stand_in)
    ids: list[int] = tokenizer.post_process(text).ids
    return ids[: ids.index(stand_in)], ids[ids.index(stand_in) + 1 :]
