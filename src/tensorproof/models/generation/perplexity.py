"""How well a model predicts a text."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.generation.sampling import check_integer, not_finite
from tensorproof.models.language_model import LanguageModel

DEFAULT_WINDOW = 2048
# Short windows go through the model together, up to this many tokens.
BATCH_TOKENS = 1024
# A row of logits is far wider than the residual stream, so only this many exist at a time.
LOGIT_ROWS = 128


class Score(NamedTuple):
    loss: float  # the mean over the tokens, in nats
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 709 else math.inf


class _Form(NamedTuple):
    """Windows that have this in common go through the model together."""

    head: tuple[int, ...]  # stands before the document's ids
    length: int  # of those ids. The model reads all but the last.
    scored: int  # this many at the end


def check_windows(window: int | None, stride: int | None, context: float = math.inf) -> None:
    if window is not None:
        check_integer("window", window, 1, context)
    if stride is not None:
        check_integer("stride", stride, 1, window or min(context, DEFAULT_WINDOW))


def _windows(
    count: int, window: int, stride: int, bos: Sequence[int]
) -> Iterator[tuple[int, _Form]]:
    """Where each begins, in a document of `count` ids."""
    done = 0  # the place of the last token that is scored, or needs no score
    while done < count - 1:
        end = min(done + stride if done else window, count - 1)
        start = done + stride - window if done else 0
        head = tuple(bos) if start else ()
        yield start + len(head), _Form(head, end + 1 - start - len(head), end - done)
        done = end


def _loss(model: LanguageModel, windows: list[list[int]], scored: int) -> float:
    ids = tp.asarray(windows, tp.int64, model.device)
    hidden = tp.reshape(model.hidden(ids[:, :-1])[:, -scored:], (1, len(windows) * scored, -1))
    targets = tp.reshape(ids[:, -scored:], (1, -1))
    total = 0.0
    for start in range(0, targets.size, LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        losses = tp.cross_entropy(model.logits(hidden[:, rows]), targets[:, rows], reduction="sum")
        total += losses.item()
    if not math.isfinite(total):
        raise not_finite("the text has no perplexity")
    return total


def score(
    model: LanguageModel,
    documents: Iterable[Sequence[int]],
    window: int | None = None,
    stride: int | None = None,
    *,
    bos: Sequence[int] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Score:
    """Scores every token of each document but its first, once.

    The model reads `window` tokens at a time, and moves on by `stride`. Every window begins with
    `bos`, as the documents do: a model that was trained on it predicts badly without it.
    """
    check_windows(window, stride, model.context)
    window = int(window or min(model.context, DEFAULT_WINDOW))
    bos = bos if len(bos) < window else ()
    stride = min(int(stride or window), window - len(bos))
    # Arrays, since a list for each window or line would take a hundred times the text's size.
    ids = array("i")
    alike: defaultdict[_Form, array[int]] = defaultdict(lambda: array("q"))
    for document in documents:
        for start, form in _windows(len(document), window, stride, bos):
            alike[form].append(len(ids) + start)
        ids.extend(document)
    total = sum(form.scored * len(starts) for form, starts in alike.items())
    if not total:
        raise ValueError("the text is too short to score: it needs two tokens or more")

    loss, done = 0.0, 0
    for (head, length, scored), starts in alike.items():
        count = max(1, BATCH_TOKENS // (len(head) + length))
        for first in range(0, len(starts), count):
            batch = [[*head, *ids[at : at + length]] for at in starts[first : first + count]]
            loss += _loss(model, batch, scored)
            progress(done := done + scored * len(batch), total)
    return Score(loss / total, total)
