"""A profile's totals, grouped into rows."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tensorproof.kernels.layers import GRADIENT_OF, levels_of
from tensorproof.kernels.profiling import ceilings
from tensorproof.kernels.profiling.tally import Key, Layers, Tally, Total

GROUPINGS = ("op", "shape", "layer", "kernel")


@dataclass(frozen=True)
class ProfileRow:
    """Ops that a grouping puts together or, with a `name` in brackets, another use of time.

    Of `op`, `shape`, `layer` and `kernel`, those that the grouping leaves out are None.
    """

    name: str
    calls: int
    seconds: float
    kernel_seconds: float = 0.0
    bytes: int = 0
    flops: int = 0
    ceiling_share: float | None = None
    device: str | None = None
    op: str | None = None
    shape: str | None = None
    layer: str | None = None
    kernel: str | None = None


def fields_of(by: str | Sequence[str]) -> list[str]:
    """A shape or a kernel says little without its op."""
    names = list(by) if isinstance(by, list | tuple) else [by]
    if not names or any(name not in GROUPINGS for name in names):
        known = ", ".join(map(repr, GROUPINGS))
        raise ValueError(f"profile: `by` is one of {known}, or a list of them; got {by!r}")
    if "shape" in names or "kernel" in names:
        names.append("op")
    return [name for name in ("layer", "op", "shape", "kernel") if name in names]


def _layer_name(layers: Layers, depth: int | None) -> str:
    forward = [name for name in layers if not name.startswith(GRADIENT_OF)]
    kept, room = [], sys.maxsize if depth is None else depth
    for levels in map(levels_of, forward):
        if room > 0:
            kept.append(".".join(levels[:room]))
        room -= len(levels)
    return ("/".join(kept) or "no layer") + ", backward" * (len(forward) < len(layers))


def _labels(key: Key, depth: int | None) -> dict[str, str]:
    called, site, layers = key
    kernel = "decomposed" if site is None else site.kernel
    if site is not None and site.op != called.op:
        kernel = f"{site.op}: {kernel}"
    layer = _layer_name(layers, depth)
    return {"op": called.op, "shape": called.shape, "layer": layer, "kernel": kernel}


def op_rows(
    tally: Tally, by: str | Sequence[str], depth: int | None, with_ceilings: bool
) -> list[ProfileRow]:
    fields, roofline = fields_of(by), _Roofline()
    groups: dict[tuple[str, ...], list[tuple[Key, Total]]] = defaultdict(list)
    for key, total in tally.totals().items():
        if "kernel" in fields and key[1] is None and not total.time:
            continue  # A replay spends none between the kernels of a body.
        labels = _labels(key, depth)
        groups[key[0].device, *(labels[field] for field in fields)].append((key, total))
    rows = []
    for (device, *names), parts in groups.items():
        totals = [total for _, total in parts]
        calls = sum(total.calls for total in totals)
        if "kernel" in fields:
            calls = sum(total.kernel_calls or total.calls for total in totals)
        kernel_seconds = sum(total.kernel_time for total in totals) / 1e9
        least = roofline.least_seconds(parts) if with_ceilings else None
        row = ProfileRow(
            " ".join(names),
            calls,
            sum(total.time for total in totals) / 1e9,
            kernel_seconds,
            sum(total.bytes for total in totals),
            sum(total.flops for total in totals),
            least / kernel_seconds if least and kernel_seconds else None,
            device,
            **dict(zip(fields, names, strict=True)),
        )
        rows.append(row)
    return sorted(rows, key=lambda row: -row.seconds)


def other_rows(tally: Tally, wall_time: int, own_time: int) -> list[ProfileRow]:
    """The last is what no clock has covered."""
    others = list(tally.others.items())
    rows = [ProfileRow(f"({name})", t.calls, t.time / 1e9, bytes=t.bytes) for name, t in others]
    rows.append(ProfileRow("(profiler)", 0, own_time / 1e9))
    totals = (*tally.totals().values(), *(total for _, total in others))
    left = wall_time - own_time - sum(total.time for total in totals)
    rest = ProfileRow("(other Python)", 0, max(left, 0) / 1e9)
    return [*sorted(rows, key=lambda row: -row.seconds), rest]


class _Roofline:
    """It asks for no ceiling that the work does not need, and for each only once."""

    def __init__(self) -> None:
        self._bandwidth, self._product_rate = (
            cache(ceilings.bandwidth),
            cache(ceilings.product_rate),
        )

    def least_seconds(self, parts: Sequence[tuple[Key, Total]]) -> float | None:
        seconds = 0.0
        for (_, site, _), total in parts:
            if site is None or not total.bytes:
                continue
            bandwidth = self._bandwidth(site.device)
            rate = self._product_rate(site.device, site.has_16_bit_operands) if total.flops else 1
            if not bandwidth or not rate:
                return None
            seconds += max(total.bytes / bandwidth, total.flops / rate)
        return seconds
