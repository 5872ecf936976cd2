"""The report of the ops as terminal tables."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tensorproof.bench.report import Report
from tensorproof.bench.tables import PEER_NAMES, heading, new_table, ratio_text, timing_text


def _name(record: Report) -> str:
    return f"{record['op']} {record['shape']}"


def _rows_table(title: str, records: Sequence[Report], *, with_bare: bool) -> Table:
    peers = [("torch", "peer", "ratio"), *[("mlx", "bare", "bare_ratio")] * with_bare]
    headers = [header for name, _, _ in peers for header in (name, "ratio")]
    table = new_table(title, ["op and shape"], ["ours", *headers, "of ceiling"])
    for record in records:
        cells: list[RenderableType] = [
            Text("wrong", style="bold red") if record["error"] else timing_text(record["ours"])
        ]
        for _, key, ratio in peers:
            cells += (
                "wrong" if record[f"{key}_error"] else timing_text(record[key]),
                ratio_text(record[ratio]),
            )
        share = record["ceiling_share"]
        of_ceiling = "" if share is None else f"{share:.0%} {record['ceiling']:<7}"
        table.add_row(Text(_name(record)), *cells, of_ceiling)
    return table


def _summary_table(peer: str, summary: Sequence[Report]) -> Table:
    table = new_table(
        f"Speed as a multiple of {peer}'s",
        ["shapes", "dtypes"],
        ["rows", "geometric mean", "lowest", "lost"],
    )
    for group in summary:
        table.add_row(
            group["shapes"],
            group["group"],
            str(group["rows"]),
            ratio_text(group["geometric_mean"]),
            ratio_text(group["lowest"]),
            str(len(group["lost"])),
        )
    return table


def _lost_lines(
    records: Sequence[Report], summary: Sequence[Report], ratio: str, opening: str
) -> Iterator[Text]:
    lost_ids = {row_id for group in summary for row_id in group["lost"]}
    losses: dict[str, list[Text]] = {}
    for record in records:
        if record["id"] in lost_ids:
            loss = Text.assemble(f"{record['dtype']} ", ratio_text(record[ratio]))
            losses.setdefault(_name(record), []).append(loss)
    for name, parts in losses.items():
        yield Text.assemble(f"{opening} {name}: ", Text(", ").join(parts))


def goal_line(goal: Report) -> str:
    form = "{:.2f}x PyTorch" if goal["figure"] == "ratio" else "{:.1%} of the copy rate"
    verdict = {True: "met", False: "missed", None: "not judged"}[goal["met"]]
    figures = [f"{goal['rows']} of {goal['rows'] + goal['unmeasured']} measured"]
    if goal["rows"]:
        figures += (
            f"{key.replace('_', ' ')} {form.format(goal[key]).split()[0]}"
            for key in ("geometric_mean", "lowest")
        )
    if goal["below"]:
        figures.append(f"{len(goal['below'])} below")
    scope = "each" if goal["judged_by"] == "lowest" else "in the mean"
    aim = f"{goal['name']} {scope} at {form.format(goal['at_least'])}"
    return f"Goal {verdict}: {aim} ({', '.join(figures)})"


def render_ops(report: Report) -> Iterator[RenderableType]:
    yield from heading(report)
    records = report["rows"]
    sections: dict[str, list[Report]] = {}
    for record in records:
        title = f"{record['dtype']}, {record['shapes']} shapes"
        if record["shapes"] == "overhead":
            title = "Cost of a call (not in the means)"
        if record["ours"] or record["error"]:
            sections.setdefault(title, []).append(record)
    for title, members in sections.items():
        yield from ("", _rows_table(title, members, with_bare=bool(report.get("bare"))))
    for peer, key, ratio, opening in (
        ("peer", "summary", "ratio", "Lost"),
        ("bare", "bare_summary", "bare_ratio", "Lost to bare MLX,"),
    ):
        if summary := report.get(key):
            yield from ("", _summary_table(PEER_NAMES[peer], summary))
            yield from _lost_lines(records, summary, ratio, opening)
    for record in records:
        name = f"{_name(record)}, {record['dtype']}"
        if record["error"]:
            yield Text(f"Wrong, so not timed: {name}: {record['error']}", style="bold red")
        for key, peer in PEER_NAMES.items():
            if error := record[f"{key}_error"]:
                yield Text(f"Wrong in {peer}, so not timed there: {name}: {error}")
    if not_reached := report.get("not_reached"):
        yield Text(f"Stopped early: {len(not_reached)} of {len(records)} rows were not reached.")
    for goal in report.get("goals", ()):
        yield Text(goal_line(goal), style="bold red" if goal["met"] is False else "")
