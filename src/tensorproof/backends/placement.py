"""Where a recording's values lie, for a back end that replays it over memory planned once."""

from bisect import insort
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from tensorproof.kernels.capturing.recording import Recording

Name = TypeVar("Name", bound=Hashable)


class LiveRange(NamedTuple):
    """A buffer that is needed from one step to another, both included."""

    first: int
    last: int
    nbytes: int


def byte_offsets(recording: Recording) -> list[int]:
    """How far each value's first element lies from its root's."""
    offsets = [0] * len(recording.roots)
    for plan, operands, starts, results, _ in recording.steps:
        if plan.is_view:
            viewed = plan.call.operands[0]
            shift = starts[0] * viewed.strides[plan.call.attributes["axis"]] if starts else 0
            offsets[results[0]] = offsets[operands[0]] + shift * viewed.dtype.itemsize
    return offsets


def live_ranges(recording: Recording) -> dict[int, LiveRange]:
    """The buffers that the steps make and that no output shares, in the order of their making."""
    roots = recording.roots
    kept = {roots[value] for value in recording.outputs}
    last = {roots[v]: i for i, step in enumerate(recording.steps) for v in step.operands}
    return {
        value: LiveRange(i, last.get(value, i), spec.nbytes)
        for i, step in enumerate(recording.steps)
        for value, spec in zip(step.results, step.plan.call.outputs, strict=True)
        if roots[value] == value and value not in kept
    }


def pack(buffers: Iterable[tuple[Name, LiveRange]], alignment: int) -> tuple[dict[Name, int], int]:
    """Each buffer's offset in one arena, and that arena's size.

    A buffer takes the lowest gap that fits, which is the likeliest to be in the cache still.
    """
    offsets: dict[Name, int] = {}
    taken: list[tuple[int, int, int]] = []  # start, end and last step, by address
    total = 0
    for name, live_range in sorted(buffers, key=lambda buffer: buffer[1].first):
        taken = [span for span in taken if span[2] >= live_range.first]
        size, at = -(-live_range.nbytes // alignment) * alignment, 0
        for start, end, _ in taken:
            if start - at >= size:
                break
            at = end
        insort(taken, (at, at + size, live_range.last))
        offsets[name] = at
        total = max(total, at + size)
    return offsets, total
