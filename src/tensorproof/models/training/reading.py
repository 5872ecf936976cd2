"""From a user's file to ids, in time and memory that grow as the file does."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tensorproof.models.text.pieces import id_runs
from tensorproof.models.training.data import Corpus, Windows, id_dtype
from tensorproof.models.training.hyperparameters import Hyperparameters

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PART = 2**16  # characters that are widened to four bytes at once


def vocab_size_of(tokenizer: "Tokenizer") -> int:
    """The rows that a model needs for it, since its ids may have gaps."""
    return int(max(tokenizer.get_vocab().values(), default=0)) + 1


def character_ids(text: str, characters: Sequence[str]) -> NDArray[np.integer]:
    """Each character's place in `characters`, which has them all."""
    points = [ord(character) for character in characters]
    dtype = id_dtype(max(len(points), 1))
    table = np.zeros(max(points, default=0) + 1, dtype)
    table[points] = np.arange(len(points))
    ids = np.empty(len(text), dtype)
    for at in range(0, len(text), PART):
        ids[at : at + PART] = table[np.frombuffer(text[at : at + PART].encode("utf-32-le"), "<u4")]
    return ids


def text_ids(text: str, tokenizer: "Tokenizer") -> NDArray[np.integer]:
    """The ids of the whole text, with no special token added."""
    dtype = id_dtype(vocab_size_of(tokenizer))
    runs = [np.array(run, dtype) for run in id_runs(tokenizer, text)]
    return np.concatenate([np.empty(0, dtype), *runs])


def require_enough(corpus: Corpus, hyper: Hyperparameters, path: Path) -> None:
    rows = corpus.training
    if isinstance(rows, Windows):
        if len(rows.ids) <= hyper.batch * rows.context:
            raise ValueError(
                f"{path} is too short for one batch: it has {len(rows.ids)} tokens to train on, "
                f"and needs {hyper.batch * rows.context + 1}; add text, or lower `batch_size=` or "
                "`context=`"
            )
    elif len(rows) < hyper.batch:
        raise ValueError(
            f"{path} is too short for one batch: it has {len(rows)} rows to train on, and needs "
            f"{hyper.batch}; add lines, or lower `batch_size=`"
        )
