"""A profile in Chrome's trace event format, which Perfetto reads."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from tensorproof.kernels.layers import levels_of
from tensorproof.kernels.profiling.tally import Event, Layers

TRACE_START = '{"otherData":{"generator":"tensorproof profile",'
"""By this an earlier trace is told from a user's own file."""


class _Slice(NamedTuple):
    start: int
    end: int
    text: str
    """All of its JSON object but the times."""


class _Open:
    """An event or a layer that later events may still lie in."""

    def __init__(self, path: Layers, place: int, is_layer: bool) -> None:
        self.path, self.place, self.is_layer = path, place, is_layer


def _path(layers: Layers) -> Layers:
    return tuple(part for name in layers for part in levels_of(str(name)))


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
    around: list[_Open] = []
    paths = {layers: _path(layers) for layers in {event.layers for event in events}}
    # An event is noted when it ends, so of two with equal times the later holds the earlier.
    for *_, event in sorted((e.start, -e.end, -place, e) for place, e in enumerate(events)):
        path = paths[event.layers]
        for depth, outer in enumerate(around):
            if not outer.is_layer and slices[outer.place].end < event.end:
                del around[depth:]
                break
        while around and around[-1].is_layer and path[: len(around[-1].path)] != around[-1].path:
            around.pop()
        outer_path = around[-1].path if around else ()
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(path, outer_path, strict=False))
        for depth in range(len(list(shared)), len(path)):
            around.append(_Open(path[: depth + 1], len(slices), is_layer=True))
            slices.append(_Slice(event.start, event.end, _members(name=path[depth], cat="layer")))
        for outer in around:
            if outer.is_layer and (layer := slices[outer.place]).end < event.end:
                slices[outer.place] = _Slice(layer.start, event.end, layer.text)
        around.append(_Open(path, len(slices), is_layer=False))
        slices.append(_Slice(event.start, event.end, _text(event)))
    return slices


def _lines(events: Sequence[Event], start: int) -> Iterator[str]:
    place = _members(pid=1, tid=1)
    yield "{" + _members(name="process_name", ph="M", args={"name": "tensorproof"}) + f",{place}}}"
    for begin, end, text in _slices(events):
        times = f'"ts":{(begin - start) / 1e3:.3f},"dur":{(end - begin) / 1e3:.3f}'
        yield f'{{{text},"ph":"X",{times},{place}}}'


def trace_of(events: Sequence[Event], start: int, dropped_events: int) -> str:
    body = ",\n".join(_lines(events, start))
    return (
        f"{TRACE_START}{_members(format=1, dropped_events=dropped_events)}}},"
        f'"displayTimeUnit":"ns","traceEvents":[\n{body}\n]}}\n'
    )
