"""The characters that a tokenizer has no token for, which must not vanish from a text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CHARACTERS_SHOWN = 5


def check_characters(tokenizer: "Tokenizer", text: str) -> None:
    """With no token for the unknown, BPE leaves a character out and says nothing."""
    from tokenizers.models import BPE

    if isinstance(tokenizer.model, BPE) and tokenizer.model.unk_token is None:
        _refuse_unknown_characters(tokenizer, text)


@contextmanager
def named_failures(tokenizer: "Tokenizer", text: str) -> Iterator[None]:
    """The other models do raise, but do not say for which character."""
    try:
        yield
    except Exception as error:  # tokenizers raises nothing narrower
        _refuse_unknown_characters(tokenizer, text)
        raise ValueError(f"the tokenizer cannot encode the text: {error}") from error


def _refuse_unknown_characters(tokenizer: "Tokenizer", text: str) -> None:
    unknown = {character for character in set(text) if not _spells(tokenizer, character)}
    if unknown:
        for token in tokenizer.get_added_tokens_decoder().values():
            text = text.replace(token.content, "")
        if found := sorted(unknown.intersection(text), key=text.index):
            raise ValueError(no_token_for(found))


def no_token_for(characters: Sequence[str]) -> str:
    names = ", ".join(f"{c!r} (U+{ord(c):04X})" for c in characters[:CHARACTERS_SHOWN])
    more = ", ..." if len(characters) > CHARACTERS_SHOWN else ""
    return f"the model's tokenizer has no token for {names}{more}"


def _spells(tokenizer: "Tokenizer", character: str) -> bool:
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    text = normalizer.normalize_str(character) if normalizer else character
    for word in [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]:
        try:
            tokens = tokenizer.model.tokenize(word)
        except Exception:
            return False
        if sum(token.offsets[1] - token.offsets[0] for token in tokens) < len(word.encode()):
            return False
    return True
