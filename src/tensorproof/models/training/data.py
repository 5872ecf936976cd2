"""Token ids on the host, and the batches that are cut from them.

A step's rows follow from the seed and the step's number alone, so a checkpoint needs no state of a
generator, and every rank knows the whole batch.
"""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorproof.models.training.hyperparameters import Hyperparameters

IGNORED = -100
SHORTEST_BATCH = 16

# Its ids, and which of them are to be learnt if not all are.
Document = tuple[Sequence[int], Sequence[int] | None]

Integers: TypeAlias = NDArray[np.integer]


class Batch(NamedTuple):
    ids: Integers  # [rows, time]
    targets: Integers  # the same shape, with IGNORED where nothing is to be learnt

    @property
    def tokens(self) -> int:
        """How many targets count in the loss."""
        return int(np.count_nonzero(self.targets != IGNORED))


def id_dtype(vocab_size: int) -> np.dtype[np.integer]:
    return np.min_scalar_type(vocab_size - 1)


def _random_words(seed: int, stream: int, count: int) -> NDArray[np.uint64]:
    # NumPy keeps the raw bits the same from version to version, which it does not for shuffles.
    return np.random.PCG64([stream, seed]).random_raw(count)


class Examples:
    """Rows of ids: row `i` has `lengths[i]` inputs from `starts[i]` on, each before its target.

    `learnt` says of each id whether it counts as a target, and is None if all do.
    """

    def __init__(
        self,
        ids: Integers,
        starts: Integers,
        lengths: Integers,
        context: int,
        learnt: NDArray[np.bool_] | None = None,
    ) -> None:
        self.ids, self.starts, self.lengths, self.learnt = ids, starts, lengths, learnt
        self.context = context
        self._shuffled: tuple[tuple[int, int], NDArray[np.intp]] | None = None

    def __len__(self) -> int:
        return len(self.starts)

    def for_step(self, hyper: Hyperparameters, step: int) -> list[Batch]:
        """The batches of the step that follows `step` others."""
        starts, lengths = self._draw(hyper.seed, step, hyper.batch * hyper.accumulate)
        return self._batches(starts, lengths, hyper.batch)

    def spread(self, most: int, batch: int) -> list[Batch]:
        """Every row, or `most` at even distances. Rows of like length go together."""
        count = min(most, len(self))
        rows = np.arange(count) * len(self) // max(count, 1)
        rows = rows[np.argsort(self.lengths[rows], kind="stable")]
        return self._batches(self.starts[rows], self.lengths[rows], batch)

    def _draw(self, seed: int, step: int, count: int) -> tuple[Integers, Integers]:
        """Each row comes once in an epoch, and each epoch has an order of its own."""
        rows = []
        for place in range(step * count, (step + 1) * count):
            epoch, within = divmod(place, len(self))
            if self._shuffled is None or self._shuffled[0] != (seed, epoch):
                order = np.argsort(_random_words(seed, epoch, len(self)), kind="stable")
                self._shuffled = (seed, epoch), order
            rows.append(self._shuffled[1][within])
        return self.starts[rows], self.lengths[rows]

    def _batches(self, starts: Integers, lengths: Integers, rows: int) -> list[Batch]:
        firsts = range(0, len(starts), rows)
        return [self._batch(starts[i : i + rows], lengths[i : i + rows]) for i in firsts]

    def _batch(self, starts: Integers, lengths: Integers) -> Batch:
        offsets = np.arange(min(self.context, _padded(int(lengths.max()))))
        live = offsets < lengths[:, None]
        places = np.where(live, starts[:, None] + offsets, 0)
        if self.learnt is not None:
            live &= self.learnt[places + 1]
        targets = np.where(live, self.ids[places + 1].astype(np.int32), IGNORED)
        return Batch(self.ids[places].astype(np.uint32), targets)


def _padded(length: int) -> int:
    """16, 24, 32, 48, 64 and so on: each shape is captured anew, so there should be few."""
    step = 1 << max(0, (length - 1).bit_length() - 2)
    return max(SHORTEST_BATCH, -(-length // step) * step)


class Windows(Examples):
    """One long text. Its rows lie end to end, but a step draws windows that start anywhere."""

    def __init__(self, ids: Integers, context: int) -> None:
        starts = np.arange(0, len(ids) - 1, context)
        super().__init__(ids, starts, np.minimum(context, len(ids) - 1 - starts), context)

    def _draw(self, seed: int, step: int, count: int) -> tuple[Integers, Integers]:
        starts = _random_words(seed, step, count) % np.uint64(len(self.ids) - self.context)
        return starts.astype(np.int64), np.full(count, self.context)


class Corpus(NamedTuple):
    training: Examples
    held_out: Examples
    notes: tuple[str, ...] = ()  # for the user, on what had to change on the way from the file

    @classmethod
    def of_text(cls, ids: Integers, context: int, held_out: float) -> Self:
        """Holds out the last part."""
        end = int(len(ids) * (1 - held_out))
        return cls(Windows(ids[:end], context), Windows(ids[end:], context))

    @classmethod
    def of_documents(
        cls, documents: Iterable[Document], vocab_size: int, context: int, held_out: float
    ) -> Self:
        return cls.of_groups(([one] for one in documents), vocab_size, context, held_out)

    @classmethod
    def of_groups(
        cls, groups: Iterable[Iterable[Document]], vocab_size: int, context: int, held_out: float
    ) -> Self:
        """From groups of documents, each of which is trained on or held out as one.

        A long document becomes several rows, and a row with nothing to learn is left out. The
        groups held out lie at even distances, since a file may be sorted, and include the last.
        """
        dtype = id_dtype(vocab_size)
        ids, learnt = array(dtype.char), bytearray()
        starts, lengths, owners = array("q"), array("i"), array("i")
        count = cut = 0
        for group in groups:
            rows = len(starts)
            for tokens, marks in group:
                for at in range(0, len(tokens) - 1, context):
                    if marks is None or any(marks[at + 1 : at + 1 + context]):
                        starts.append(len(ids) + at)
                        lengths.append(min(context, len(tokens) - 1 - at))
                        owners.append(count)
                if marks is not None:
                    learnt += b"\1" * (len(ids) - len(learnt)) + bytes(marks)
                ids.fromlist(list(tokens))
                cut += len(tokens) > context + 1 and (marks is None or any(marks))
            count += len(starts) > rows
        mask = np.frombuffer(learnt.ljust(len(ids), b"\1"), np.bool_) if learnt else None
        held = min(count - 1, max(1, round(count * held_out))) if held_out else 0
        is_held = np.isin(owners, np.arange(1, held + 1) * count // max(held, 1) - 1)
        flat, row_starts, row_lengths = np.asarray(ids), np.asarray(starts), np.asarray(lengths)
        training, kept = (
            Examples(flat, row_starts[chosen], row_lengths[chosen], context, mask)
            for chosen in (~is_held, is_held)
        )
        notes = (f"Lines split to fit `context={context}`: {cut:,}.",) if cut else ()
        return cls(training, kept, notes)

    def fingerprint(self) -> str:
        """Differs if any batch could."""
        digest = hashlib.sha256()
        for part in (self.training, self.held_out):
            for values in (part.ids, part.starts, part.lengths, part.learnt):
                digest.update(b"" if values is None else values.data)
        return digest.hexdigest()
