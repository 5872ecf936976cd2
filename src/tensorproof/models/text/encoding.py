"""Text to token ids and back."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from tensorproof.models.text import pieces
from tensorproof.models.text.alphabet import check_characters, named_failures
from tensorproof.models.text.alphabet import no_token_for as no_token_for

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

TOKENIZER_FILE = "tokenizer.json"
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# For a prompt, a conversation or a text to score, whose ids are held as a list.
MOST_CHARACTERS = 2**24


def lines_of(text: str) -> Iterator[str]:
    """Those that are not blank, without the space around them."""
    return filter(None, (line[0].strip() for line in re.finditer(".+", text)))


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} is not valid UTF-8 at character {error.start}") from error


def encode(
    tokenizer: "Tokenizer", text: str, what: str = "the prompt", add_special_tokens: bool = True
) -> list[int]:
    check_text(text, what)
    if len(text) <= pieces.PIECE:
        ids: list[int] = encoding_of(tokenizer, text, add_special_tokens).ids
        return ids
    before, after = pieces.frame_of(tokenizer) if add_special_tokens else ([], [])
    return [*before, *chain.from_iterable(pieces.id_runs(tokenizer, text)), *after]


def check_size(characters: int, what: str) -> None:
    if characters > MOST_CHARACTERS:
        raise ValueError(f"{what} has {characters:,} characters; the limit is {MOST_CHARACTERS:,}")


def check_ids(ids: Sequence[int], vocabulary: int) -> None:
    if max(ids, default=0) >= vocabulary:
        raise ValueError(
            f"the tokenizer gave the id {max(ids)}, but the model has only {vocabulary} tokens"
        )


def encoding_of(tokenizer: "Tokenizer", text: str, add_special_tokens: bool = True) -> "Encoding":
    """Of the whole text at once. Raises for a character that the tokenizer has no token for."""
    if tokenizer.truncation or tokenizer.padding:  # as a call of transformers' leaves its back end
        raise ValueError(
            "the model's tokenizer has been set to cut or pad its input; "
            "call its no_truncation() and no_padding()"
        )
    check_characters(tokenizer, text)
    with named_failures(tokenizer, text):
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)


def spelling(tokenizer: "Tokenizer", token: int) -> str:
    """A token's own text, also if it is special. A part of a character is `REPLACEMENT`."""
    # The second time, since the first token of a text may lose its space.
    once, twice = (tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
    return str(twice[len(once) :] or once)


class NoText:
    """Stands for the `Detokenizer` of a model that has no tokenizer."""

    def push(self, token: int) -> str:
        return ""

    def finish(self) -> str:
        return ""


class Detokenizer:
    """Turns tokens into text as they arrive, and holds back a character that is not yet whole."""

    def __init__(
        self, tokenizer: "Tokenizer", prompt: Sequence[int], keeps_special: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._decode = partial(tokenizer.decode, skip_special_tokens=not keeps_special)
        # Some tokenizers spell a token differently at the start of a text, so each is decoded
        # after the ones before it. They must begin with a whole character, of four tokens at most:
        # one stray byte makes a decoder that falls back on bytes replace its neighbours too.
        tails = [list(prompt[-count:]) for count in range(4, 8)]
        whole = (tail for tail in tails if any(t[:1] != REPLACEMENT for t in self._cuts(tail)))
        self._before = next(whole, tails[0])
        # A prompt of ids may end within a character, which the text then completes.
        self._is_cut = self._decode(self._before).endswith(REPLACEMENT)
        self._held: list[int] = []

    def _cuts(self, ids: list[int]) -> Iterator[str]:
        """Their text, and then that without the last few, which may be a part of a character."""
        return (self._decode(ids[:end]) for end in range(len(ids), -1, -1)[:4])

    def _held_text(self) -> str:
        known = self._decode(self._before)
        text: str = self._decode(self._before + self._held)
        if self._is_cut and not text.startswith(known):
            known = max((cut.rstrip(REPLACEMENT) for cut in self._cuts(self._before)), key=len)
        return text[len(known) :]

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith(REPLACEMENT):
            return ""
        kept = self._before if self._is_cut else []
        self._before, self._held, self._is_cut = kept + self._held, [], False
        return text

    def finish(self) -> str:
        """The text still held, less a last character that was cut short."""
        text = self._held_text()
        by_byte = getattr(self._tokenizer.model, "byte_fallback", False)  # as many as the bytes
        text = text.rstrip(REPLACEMENT) if by_byte else text.removesuffix(REPLACEMENT)
        self._held = []
        return text


class StopStrings:
    """Passes text on as far as the first stop string, and holds back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = stops
        self._held = ""

    def push(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        # The one that ends first, so that the result does not depend on where the pieces break.
        places = [(text.find(s) + len(s), text.find(s)) for s in self._stops if s in text]
        if places:
            self.found = True
            return text[: min(places)[1]]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def finish(self) -> str:
        text, self._held = self._held, ""
        return text
