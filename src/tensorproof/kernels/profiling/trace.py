"""A profile in Chrome's trace event format, which Perfetto reads."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tensorproof.kernels.layers import levels_of
from tensorproof.kernels.profiling.tally import Event, Layers

TRACE_START = '{"otherData":{"generator":"tensorproof profile",'
"""By this an earlier trace is told from a user's own file."""

# Viewers read microseconds as floats, and drop a slice that a rounding makes overlap the next.
# Eighths of a microsecond are exact both as floats and as nanoseconds.
_TICK_NANOSECONDS = 125


@dataclass(slots=True)
class _Slice:
    start: int
    end: int
    text: str
    """All of its JSON object but the times."""
    path: Layers
    is_layer: bool
    depth: int


def _path(layers: Layers) -> Layers:
    return tuple(part for name in layers for part in levels_of(name))


def _members(**members: object) -> str:
    return json.dumps(members, separators=(",", ":"))[1:-1]


def _text(event: Event) -> str:
    subject = event.subject
    if isinstance(subject, str):
        moved = {"bytes": event.bytes} if event.bytes else {}
        return _members(name=f"({subject})", cat="other", args=moved)
    figures = {"kernel_us": event.kernel_time / 1e3, "bytes": event.bytes}
    facts = {"shape": subject.shape, "device": subject.device, "kernel": subject.kernel}
    return _members(name=subject.op, cat="op", args=facts | figures)


def _slices(events: Sequence[Event]) -> list[_Slice]:
    """Outermost first. A layer spans its consecutive events, within the event that holds them."""
    slices: list[_Slice] = []
    around: list[_Slice] = []
    paths = {layers: _path(layers) for layers in {event.layers for event in events}}

    def begin(event: Event, text: str, path: Layers, *, is_layer: bool) -> None:
        slices.append(_Slice(event.start, event.end, text, path, is_layer, len(around)))
        around.append(slices[-1])

    # An event is noted when it ends, so of two with equal times the later holds the earlier.
    for *_, event in sorted((e.start, -e.end, -place, e) for place, e in enumerate(events)):
        path = paths[event.layers]
        for outer in around:
            if not outer.is_layer and outer.end < event.end:
                del around[outer.depth :]
                break
        while around and around[-1].is_layer and path[: len(around[-1].path)] != around[-1].path:
            around.pop()
        for outer in around:
            outer.end = max(outer.end, event.end)
        outer_path = around[-1].path if around else ()
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(path, outer_path, strict=False))
        for depth in range(len(list(shared)), len(path)):
            begin(event, _members(name=path[depth], cat="layer"), path[: depth + 1], is_layer=True)
        begin(event, _text(event), path, is_layer=False)
    return slices


def _count_in_ticks(slices: Sequence[_Slice], start: int) -> None:
    """Each gets one at least, which may delay those right after it."""
    around: list[_Slice] = []
    reached = 0
    for opening in (*slices, None):
        while len(around) > (opening.depth if opening else 0):
            closing = around.pop()
            tick = (closing.end - start) // _TICK_NANOSECONDS
            closing.end = reached = max(reached, tick, closing.start + 1)
        if opening:
            opening.start = reached = max(reached, (opening.start - start) // _TICK_NANOSECONDS)
            around.append(opening)


def _lines(slices: Sequence[_Slice]) -> Iterator[str]:
    place, microseconds = _members(pid=1, tid=1), _TICK_NANOSECONDS / 1000
    yield "{" + _members(name="process_name", ph="M", args={"name": "tensorproof"}) + f",{place}}}"
    for part in slices:
        times = f'"ts":{part.start * microseconds},"dur":{(part.end - part.start) * microseconds}'
        yield f'{{{part.text},"ph":"X",{times},{place}}}'


def trace_of(events: Sequence[Event], start: int, dropped_events: int) -> str:
    slices = _slices(events)
    _count_in_ticks(slices, start)
    facts, body = _members(format=1, dropped_events=dropped_events), ",\n".join(_lines(slices))
    return f'{TRACE_START}{facts}}},"traceEvents":[\n{body}\n]}}\n'
