"""A map of a result's errors over their bounds, in SVG."""

import math
from collections.abc import Iterator
from itertools import groupby

from tensorproof.conformance.reports.display import Json
from tensorproof.conformance.verification.command.page.markup import tag, text

# A report's ratios stop here, since JSON has no infinity.
_UNBOUNDED = 1e30
# The largest ratio of each shade, and its line in the legend. Those above 1 have a pattern too.
_SHADES = (
    (0.25, "up to 0.25"),
    (1, "up to 1"),
    (100, "wrong: up to 100"),
    (math.nextafter(_UNBOUNDED, 0), "wrong: over 100"),
    (math.inf, "wrong: NaN, infinite, or unequal where it must be exact"),
)
_PATTERNS = {2: "M0 4L4 0M-1 1L1 -1M3 5L5 3", 3: "M0 4L4 0M0 0L4 4", 4: "M0 2H4"}
_LEFT, _TOP, _SIDE, _RIGHT, _BELOW, _TALLEST_CELL = 60, 8, 288, 20, 38, 28


def ratio_text(ratio: float) -> str:
    return "∞" if ratio >= _UNBOUNDED else f"{ratio:.2f}" if ratio < 1000 else f"{ratio:.2g}"


def figure(picture: Json) -> str:
    """Its rows are all the axes but the last, flattened."""
    shape, ratios, (tall, wide) = picture["shape"], picture["ratios"], picture["cell"]
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    height = min(_SIDE, _TALLEST_CELL * len(ratios))
    shades = [[_shade(ratio) for ratio in row] for row in ratios]
    wrong = sum(ratio > 1 for row in ratios for ratio in row)
    summary = f"{wrong:,} of {len(ratios) * len(ratios[0]):,} cells hold a wrong element"
    # The last cell of a row may hold fewer elements, and is drawn as wide as the others.
    across, down = _SIDE / len(ratios[0]), height / len(ratios)
    plot = tag(
        "svg",
        tag("defs", *(_pattern(shade, lines) for shade, lines in _PATTERNS.items())),
        *_cells(shades, across, down),
        tag("rect", x=_LEFT, y=_TOP, width=_SIDE, height=height, class_="frame"),
        *_axes(shape, height, _ticks(columns, wide, across), _ticks(rows, tall, down)),
        viewBox=f"0 0 {_LEFT + _SIDE + _RIGHT} {_TOP + height + _BELOW}",
        role="img",
        aria_label=summary,
        id="map",
    )
    each = "one element" if tall * wide == 1 else f"the worst of {tall:,} by {wide:,} elements"
    caption = (
        f"Error over bound in {picture['result']}, of shape {shape}, on the case "
        f"{picture['case']}. A cell shows {each}. {summary}."
    )
    return tag("figure", plot, _legend(), tag("figcaption", text(caption), class_="note"))


def _shade(ratio: float) -> int:
    return next(shade for shade, (most, _) in enumerate(_SHADES) if ratio <= most)


def _pattern(shade: int, lines: str) -> str:
    return tag(
        "pattern",
        tag("rect", width=4, height=4, class_=f"ground-{shade}"),
        tag("path", d=lines, class_="hatch"),
        id=f"pattern-{shade}",
        width=4,
        height=4,
        patternUnits="userSpaceOnUse",
    )


def _cells(shades: list[list[int]], across: float, down: float) -> Iterator[str]:
    outlines: dict[int, list[str]] = {}
    for row, line in enumerate(shades):
        column = 0
        for shade, run in groupby(line):
            count = len(list(run))
            x, y, width = _LEFT + column * across, _TOP + row * down, count * across
            outline = f"M{x:.2f} {y:.2f}h{width:.2f}v{down:.2f}h{-width:.2f}z"
            outlines.setdefault(shade, []).append(outline)
            column += count
    for shade, parts in sorted(outlines.items()):
        yield tag("path", d="".join(parts), class_=f"shade-{shade}")


def _ticks(length: int, cell: int, extent: float) -> list[tuple[int, float]]:
    """Indices at powers of two, as tiles' edges are, and the last. Each with its place."""
    step = 1 << max((length - 1).bit_length() - 2, 0)
    indices = [i for i in range(0, length - 1, step) if length - 1 - i >= 0.6 * step]
    return [(index, (index + 0.5) / cell * extent) for index in (*indices, length - 1)]


def _axes(
    shape: list[int], height: int, columns: list[tuple[int, float]], rows: list[tuple[int, float]]
) -> Iterator[str]:
    bottom, last = _TOP + height, len(shape) - 1
    for index, place in columns:
        x = round(_LEFT + place, 2)
        yield tag("path", d=f"M{x} {bottom}v4", class_="frame")
        yield tag("text", str(index), x=x, y=bottom + 16, text_anchor="middle")
    title = f"index on axis {last}" if shape else "a scalar"
    yield tag("text", title, x=_LEFT + _SIDE // 2, y=bottom + 33, text_anchor="middle")
    if last < 1:
        return
    for index, place in rows:
        y = round(_TOP + place, 2)
        yield tag("path", d=f"M{_LEFT} {y}h-4", class_="frame")
        yield tag("text", str(index), x=_LEFT - 6, y=round(y + 4, 2), text_anchor="end")
    title = "axis 0" if last == 1 else f"axes 0 to {last - 1}"
    if height > 6 * _TALLEST_CELL:
        title = f"index on {title}" + ", flattened" * (last > 1)
    if height < 3 * _TALLEST_CELL:  # There is no room beside the plot.
        yield tag("text", f"↑ {title}", x=0, y=bottom + 33)
    else:
        turn = f"translate(11 {_TOP + height // 2}) rotate(-90)"
        yield tag("text", title, transform=turn, text_anchor="middle")


def _legend() -> str:
    def entry(shade: int, label: str) -> str:
        swatch = tag("rect", width=12, height=12, class_=f"shade-{shade}")
        return tag("li", tag("svg", swatch, viewBox="0 0 12 12", aria_hidden="true"), label)

    return tag("ul", *(entry(n, label) for n, (_, label) in enumerate(_SHADES)), id="legend")
