"""Reads a module's tensor out of the stored ones in which its placement has it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tensorproof import kernels as tp
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.quantized_matrix import Weight
from tensorproof.kernels.spec import Shape
from tensorproof.models.families.layout import Placement
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.filling import Fill, HostRuns, spans
from tensorproof.models.formats.mapping import LEAST_RUN_BYTES, Origin
from tensorproof.nn.state import converted
from tensorproof.serialization.reader import StoredTensor

Reader = Callable[[range, HostArray], None]


def slabs_of(place: Placement, stored: Sequence[StoredTensor]) -> list[StoredTensor]:
    slabs = stored if place.is_apart else map(stored[0].entry, range(place.slabs))
    return [slab if slab.shape else replace(slab, shape=(1,)) for slab in slabs]


def _as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)


def row_fills(slabs: Sequence[Sequence[Reader]], rows: range, row_bytes: int) -> Iterator[Fill]:
    """These rows of one slab after another. A slab has a reader for each tensor of the weight."""

    def read(readers: Sequence[Reader], some: range, *arrays: HostArray) -> None:
        for reader, out in zip(readers, arrays, strict=True):
            reader(some, out)

    for readers in slabs:
        for start, stop in spans(len(rows), row_bytes):
            yield Fill(stop - start, partial(read, readers, rows[start:stop]))


def _read_slabs(slabs: Sequence[StoredTensor], rows: range, out: HostArray) -> None:
    for index, slab in enumerate(slabs):
        slab.read_into(rows, out[index : index + 1])


def _origin(slab: StoredTensor, rows: range) -> Origin | None:
    return Origin(slab.file, slab.offset + rows.start * slab.row_bytes) if rows.step == 1 else None


def _fills(slabs: Sequence[StoredTensor], rows: range, is_stack: bool) -> Iterator[Fill]:
    first = slabs[0]
    if not is_stack:
        for start, stop in spans(len(rows), first.row_bytes):
            some = rows[start:stop]
            yield Fill(len(some), partial(first.read_into, some), _origin(first, some))
    elif (slab_bytes := len(rows) * first.row_bytes) >= LEAST_RUN_BYTES:
        yield from (Fill(1, partial(slab.read_into, rows), _origin(slab, rows)) for slab in slabs)
    else:
        for start, stop in spans(len(slabs), slab_bytes):
            yield Fill(stop - start, partial(_read_slabs, slabs[start:stop], rows))


def _columns(
    slabs: Sequence[StoredTensor], rows: range, is_stack: bool, device: str
) -> Iterator[tp.Tensor]:
    for slab in slabs:
        if is_stack:
            yield tp.asarray(slab.rows(0, slab.shape[0]), device=device).T[_as_slice(rows)][None]
            continue
        for _, chunk in slab.chunks():
            yield tp.asarray(chunk, device=device).T[_as_slice(rows)]


def plain_rows(
    place: Placement,
    name: str,
    shape: Shape,
    slabs: Sequence[StoredTensor],
    device: str,
    dtype: tp.DType,
) -> LazyRows:
    """The tensor `name`, of `shape`, from slabs that are not quantized."""
    rows, is_stack, stored = place.rows[name], place.layout.stacked, slabs[0].dtype

    def as_wanted(runs: Iterator[Weight]) -> Iterator[Weight]:
        for run in runs:
            assert isinstance(run, tp.Tensor)
            yield converted(run, dtype, place.stored)

    if place.layout.transposed:
        runs = as_wanted(_columns(slabs, rows, is_stack, device))
        return LazyRows(shape, dtype, runs, are_columns=not is_stack)
    host = HostRuns(device, [(shape[1:], stored)], shape[0], _fills(slabs, rows, is_stack))
    # An upload makes 0 or 1 of a bool's byte.
    is_ready = stored is dtype and dtype is not tp.bool
    return LazyRows(shape, dtype, host if is_ready else as_wanted(iter(host)))
