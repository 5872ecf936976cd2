"""A report's ratios as a picture."""

import io
import textwrap
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from tensorproof.bench.report import Report
from tensorproof.pictures import mark_of

# The shapes tell the dtypes apart without the colours. The last number moves a mark off its line.
_MARKS = {
    "float32": ("o", "#0072b2", -0.2),
    "float16": ("s", "#e69f00", 0.0),
    "bfloat16": ("^", "#009e73", 0.2),
}
_OTHER_MARK = ("D", "#555555", 0.0)
_LINE_INCHES = 0.26
_TITLE_COLUMNS = 80


def _label(record: Report) -> str:
    return f"{record['op']} {record['shape']}" if "op" in record else str(record["phase"])


def _panel(axes: Axes, report: Report, labels: Sequence[str], key: str) -> None:
    points: dict[str, list[tuple[float, int]]] = {}
    for record in report["rows"]:
        if record[key] is not None:
            dtype = record.get("dtype") or report["dtype"]
            points.setdefault(dtype, []).append((record[key], labels.index(_label(record))))
    for dtype, series in points.items():
        marker, colour, offset = _MARKS.get(dtype, _OTHER_MARK)
        ratios, lines = zip(*series, strict=True)
        heights = [line + offset for line in lines]
        axes.scatter(ratios, heights, s=22, marker=marker, color=colour, label=dtype, zorder=3)

    every = [1.0, *(ratio for series in points.values() for ratio, _ in series)]
    low, high = min(every) / 1.5, max(every) * 1.5
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    steps = (1, 1.5, 2, 3, 5, 7) if high / low < 12 else (1, 2, 5) if high / low < 500 else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.axvspan(low, 1, color="#f1f1f1", zorder=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(color="#dddddd", linewidth=0.5)
    axes.spines[["top", "right"]].set_visible(False)


def _peer_name(report: Report, key: str) -> str:
    if key == "best_ratio":
        return "the fastest peer"
    peer = report["bare" if key == "bare_ratio" else "peer"]
    return f"{peer['name']} {peer['version']}"


def figure_of(report: Report) -> Figure | None:
    """A line for each op and shape, and a panel for each peer. None if there is no ratio."""
    peers = {
        key: _peer_name(report, key)
        for key in ("ratio", "bare_ratio", "best_ratio")
        if any(record.get(key) is not None for record in report["rows"])
    }
    if not peers:
        return None
    labels = list(dict.fromkeys(map(_label, report["rows"])))
    size = (3 + 5 * len(peers), 1.6 + _LINE_INCHES * len(labels))
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    panels = figure.subplots(1, len(peers), sharey=True, squeeze=False)[0]
    legend: dict[str, Artist] = {}
    for axes, (key, peer) in zip(panels, peers.items(), strict=True):
        _panel(axes, report, labels, key)
        axes.set_xlabel(f"time of {peer} over ours (shaded: we lose)")
        handles, names = axes.get_legend_handles_labels()
        legend |= dict(zip(names, handles, strict=True))
    panels[0].set_yticks(range(len(labels)), labels, fontsize=9)
    panels[0].set_ylim(len(labels) - 0.4, -0.6)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)

    facts = report["environment"]
    hardware = facts.get("gpu") or facts.get("processor")
    title = f"{report.get('model', 'tensorproof')} on {report['device']}"
    # Matplotlib's own wrapping would read a name with dollar signs as a formula.
    title = textwrap.fill(f"{title}: {hardware}" if hardware else title, _TITLE_COLUMNS)
    figure.suptitle(title, parse_math=False)
    return figure


def picture_of(report: Report, file_type: str) -> bytes | None:
    figure = figure_of(report)
    if figure is None:
        return None
    picture = io.BytesIO()
    figure.savefig(picture, format=file_type, metadata=mark_of("ratios"))
    return picture.getvalue()
