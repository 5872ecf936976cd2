"""How well a model predicts a text."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.gpt import GPT
from tensorproof.models.sampling import check_integer, not_finite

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


class _Window(NamedTuple):
    ids: list[int]  # the model reads all but the last
    scored: int  # this many at the end


def check_windows(window: int | None, stride: int | None, context: float = math.inf) -> None:
    if window is not None:
        check_integer("window", window, 1, context)
    if stride is not None:
        check_integer("stride", stride, 1, window or min(context, DEFAULT_WINDOW))


def _windows(ids: Sequence[int], window: int, stride: int, bos: Sequence[int]) -> Iterator[_Window]:
    done = 0  # the place of the last token that is scored, or needs no score
    while done < len(ids) - 1:
        end = min(done + stride if done else window, len(ids) - 1)
        start = done + stride - window if done else 0
        head = list(bos) if start else []
        yield _Window(head + list(ids[start + len(head) : end + 1]), end - done)
        done = end


def _loss(gpt: GPT, windows: Sequence[_Window]) -> float:
    ids = tp.asarray([window.ids for window in windows], tp.int64, gpt.device)
    scored = windows[0].scored
    hidden = tp.reshape(gpt.hidden(ids[:, :-1])[:, -scored:], (1, len(windows) * scored, -1))
    targets = tp.reshape(ids[:, -scored:], (1, -1))
    total = 0.0
    for start in range(0, targets.size, LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        losses = tp.cross_entropy(gpt.logits(hidden[:, rows]), targets[:, rows], reduction="sum")
        total += losses.item()
    if not math.isfinite(total):
        raise not_finite("the text has no perplexity")
    return total


def score(
    gpt: GPT,
    documents: Sequence[Sequence[int]],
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
    check_windows(window, stride, gpt.config.context)
    window = int(window or min(gpt.config.context, DEFAULT_WINDOW))
    bos = bos if len(bos) < window else ()
    stride = min(int(stride or window), window - len(bos))
    alike = defaultdict(list)
    for ids in documents:
        for found in _windows(ids, window, stride, bos):
            alike[len(found.ids), found.scored].append(found)
    total = sum(scored * len(windows) for (_, scored), windows in alike.items())
    if not total:
        raise ValueError("the text is too short to score: it needs two tokens or more")

    loss, done = 0.0, 0
    for (length, scored), windows in alike.items():
        count = max(1, BATCH_TOKENS // length)
        for start in range(0, len(windows), count):
            batch = windows[start : start + count]
            loss += _loss(gpt, batch)
            progress(done := done + scored * len(batch), total)
    return Score(loss / total, total)
