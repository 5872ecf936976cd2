"""From a user's file to ids, in time and memory that grow as the file does."""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensorproof.models.text import encoding_of
from tensorproof.models.training.data import Corpus, Windows, id_dtype
from tensorproof.models.training.recipe import Recipe

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

# A tokenizer keeps over a hundred bytes for each token, so it gets a long text in parts.
PART = 2**16
PARTS_AT_ONCE = 16
MARGIN = 512


def vocab_size_of(tokenizer: "Tokenizer") -> int:
    """The rows that a model needs for it, since its ids may have gaps."""
    return int(max(tokenizer.get_vocab().values(), default=0)) + 1


def character_ids(text: str, characters: Sequence[str]) -> NDArray[Any]:
    """Each character's place in `characters`, which has them all."""
    points = [ord(character) for character in characters]
    table = np.zeros(max(points, default=0) + 1, id_dtype(max(len(points), 1)))
    table[points] = np.arange(len(points))
    ids = np.empty(len(text), table.dtype)
    for at in range(0, len(text), PART):
        ids[at : at + PART] = table[np.frombuffer(text[at : at + PART].encode("utf-32-le"), "<u4")]
    return ids


def text_ids(text: str, tokenizer: "Tokenizer") -> NDArray[Any]:
    """The ids of the whole text, with no special token added.

    Each part is encoded with some text on either side, and keeps the tokens that begin within it.
    """
    dtype = id_dtype(vocab_size_of(tokenizer))
    encoding_of(tokenizer, "".join(sorted(set(text))))  # which refuses a character that it lacks
    parts = [np.empty(0, dtype)]
    for first in range(0, len(text), PART * PARTS_AT_ONCE):
        starts = range(first, min(first + PART * PARTS_AT_ONCE, len(text)), PART)
        texts = [text[max(0, at - MARGIN) : at + PART + MARGIN] for at in starts]
        for at, encoding in zip(starts, tokenizer.encode_batch(texts, False, False), strict=True):
            lead = min(at, MARGIN)
            end = None if at + PART >= len(text) else _token_at(encoding, lead + PART)
            parts.append(np.array(encoding.ids[_token_at(encoding, lead) : end], dtype))
    return np.concatenate(parts)


def _token_at(encoding: "Encoding", character: int) -> int:
    """The first token that begins there or later."""

    def start_of(token: int) -> int:
        span = encoding.token_to_chars(token)
        assert span is not None, "no special token was added"
        return span[0]

    return bisect_left(range(len(encoding)), character, key=start_of)


def require_enough(corpus: Corpus, recipe: Recipe, path: Path) -> None:
    rows = corpus.training
    if isinstance(rows, Windows):
        if len(rows.ids) <= recipe.batch * rows.context:
            raise ValueError(
                f"{path} is too short for one batch: it has {len(rows.ids)} tokens to train on, "
                f"and needs {recipe.batch * rows.context + 1}; add text, or lower --batch or "
                "--context"
            )
    elif len(rows) < recipe.batch:
        raise ValueError(
            f"{path} is too short for one batch: it has {len(rows)} rows to train on, and needs "
            f"{recipe.batch}; add lines, or lower --batch"
        )
