"""Builds a weight from runs of its rows, so that it is never in memory twice."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.models.weights import Quantized, Stacked, Weight, tensors_of
from tensorproof.serialization.reader import blank


class Rows(NamedTuple):
    """Some rows of a weight, which are read only when `runs` is iterated."""

    total: int
    form: Hashable  # equal for neighbours that one matrix can hold
    runs: Iterable[tp.Tensor | Quantized]


def _joined(pieces: Sequence[Rows]) -> tp.Tensor | Quantized:
    total, at = sum(piece.total for piece in pieces), 0
    wholes: list[tp.Variable] = []
    for run in chain.from_iterable(piece.runs for piece in pieces):
        tensors = tensors_of(run)
        wholes = wholes or [blank((total, *t.shape[1:]), t.dtype, t.device) for t in tensors]
        for whole, tensor in zip(wholes, tensors, strict=True):
            whole.write(tensor, at)
        at += tensors[0].shape[0]
    if isinstance(run, tp.Tensor):
        return wholes[0].value
    biases = None if run.biases is None else wholes[2].value
    return Quantized(wholes[0].value, wholes[1].value, biases, run.bits)


def assemble(pieces: Iterable[Rows]) -> Weight:
    parts = [_joined(list(alike)) for _, alike in groupby(pieces, lambda piece: piece.form)]
    return parts[0] if len(parts) == 1 else Stacked(tuple(parts))
