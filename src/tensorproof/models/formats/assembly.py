"""Builds a weight from runs of its rows, so that it is never in memory twice."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.kernels.quantized_matrix import Quantized, Weight, tensors_of
from tensorproof.kernels.spec import Shape
from tensorproof.kernels.variable import final_value
from tensorproof.models.formats.filling import HostRuns, Job, can_fill, filled
from tensorproof.serialization.reader import blank


class LazyRows(NamedTuple):
    """A tensor of a checkpoint, which is read only when `runs` is iterated."""

    shape: Shape
    form: Hashable  # equal for tensors that one weight can hold
    runs: Iterable[Weight]
    are_columns: bool = False  # whether each run is some columns, of all the rows


def assemble(pieces: Sequence[LazyRows]) -> Weight:
    """The pieces, which have one form, one below the other."""
    return assemble_all([pieces])[0]


def assemble_all(
    weights: Sequence[Sequence[LazyRows]], meanwhile: Job | None = None
) -> list[Weight]:
    direct = {
        place: [piece.runs for piece in pieces if isinstance(piece.runs, HostRuns)]
        for place, pieces in enumerate(weights)
        if all(can_fill(piece.runs) for piece in pieces)
    }
    done: dict[int, Weight] = {}
    if direct:
        done = dict(zip(direct, filled(list(direct.values()), meanwhile), strict=True))
    elif meanwhile:
        meanwhile()
    return [done[at] if at in done else _written(pieces) for at, pieces in enumerate(weights)]


def _written(pieces: Sequence[LazyRows]) -> Weight:
    total, top = sum(piece.shape[0] for piece in pieces), 0
    wholes: list[tp.Variable] = []
    for piece in pieces:
        at = top
        for run in piece.runs:
            tensors = tensors_of(run)
            if not wholes:
                rests = [piece.shape[1:]] if piece.are_columns else [t.shape[1:] for t in tensors]
                wholes = [
                    blank((total, *rest), t.dtype, t.device)
                    for rest, t in zip(rests, tensors, strict=True)
                ]
            axis = int(piece.are_columns)
            for whole, tensor in zip(wholes, tensors, strict=True):
                whole.write(tensor, at, axis)
            at += tensors[0].shape[axis]
        top += piece.shape[0]
    finished = [final_value(whole) for whole in wholes]
    return run.with_tensors(finished) if isinstance(run, Quantized) else finished[0]
