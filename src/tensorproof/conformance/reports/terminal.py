"""A report for the terminal. It reads the JSON form, so a saved report prints like a fresh one."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from math import inf

from rich.text import Text

from tensorproof.conformance.contracts.common.dtypes import ALL
from tensorproof.conformance.matrix.waivers import waiver_notes
from tensorproof.conformance.reports import display
from tensorproof.conformance.reports.display import MARKS, Json, counted, short_dtype
from tensorproof.text import abridged, printable

STYLES = {
    "crash": "bold magenta",
    "wrong": "bold red",
    "missing": "bold yellow",
    "not-run": "yellow",
    "differs": "cyan",
    "pass": "green",
}
_FOLDS = {"through": "through it alone", "partly_through": "through it and another cause"}
_UNDEFINED = "."
_FAILURES_SHOWN = 20
_OUTPUTS_SHOWN = 5
_OPS_NAMED = 12
_COLUMNS = 80
_LONGEST_TEXT = 2000
_LONGEST_BLOCK = 6000
_LINES_AT_EACH_END = 20


def quoted(text: str, indent: int = 4) -> str:
    """A subject's words. Further lines are indented, so that none can pose as one of ours."""
    shown = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    return printable(shown).replace("\n", "\n" + " " * indent)


def render(report: Json) -> Iterator[Text]:
    yield from grid(report)
    yield from details(report)


def details(report: Json) -> Iterator[Text]:
    """Why cells failed, what they printed, the kernels that are lacking, and the waivers."""
    if not report.get("library"):
        yield from causes(report)
        yield from failures(report)
        yield from _printed(report)
    else:
        yield from findings(report) if report["findings"] else failures(report)
    yield from lacks(report)
    yield from _waivers(report)
    yield from _interruption(report["environment"])


def _width(dtype: str) -> int:
    return len(short_dtype(dtype)) + 1


def grid(report: Json) -> Iterator[Text]:
    """Ops by dtypes, with each op's worst error over bound."""
    statuses: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    worst: dict[str, float] = defaultdict(float)
    for cell in report["cells"]:
        statuses[cell["op"]][cell["dtype"]].add(cell["status"])
        worst[cell["op"]] = max(worst[cell["op"]], display.error_of_cell(cell))
    if "stopped" in report["environment"]:
        statuses = {op: row for op, row in statuses.items() if _was_reached(row)}
    dtypes = [dtype for dtype in ALL if any(dtype in row for row in statuses.values())]
    heads = "".join(short_dtype(dtype).rjust(_width(dtype)) for dtype in dtypes)
    op_width = min(max(map(len, ["op", *statuses])), _COLUMNS - len(f"{heads} error"))
    yield Text(f"{'op':<{op_width}}{heads} error", "bold")
    for op, row in statuses.items():
        line, end = Text(op), op_width
        for dtype in dtypes:
            found = ((MARKS[s], STYLES[s]) for s in MARKS if s in row.get(dtype, ()))
            mark, style = next(found, (_UNDEFINED, "dim"))
            end += _width(dtype)
            # The longest names reach into the blanks before their first mark.
            line.append(f" {mark}".rjust(end - len(line)), style)
        yield line.append(f" {display.ratio_text(worst[op]):>5}" if worst[op] else "")
    legend = ", ".join(f"{MARKS[s]} {s}" for s in reversed(MARKS) if report["summary"][s])
    yield Text(f"\n{legend}, {_UNDEFINED} no such cell", "dim")
    unmeasured = "; inf if no number says it" * (inf in worst.values())
    yield Text(f"error: the worst error over bound, which must not pass 1{unmeasured}", "dim")


def _was_reached(row: dict[str, set[str]]) -> bool:
    return any(found != {"not-run"} for found in row.values())


def failures(report: Json) -> Iterator[Text]:
    """The worst case of each cell that has no cause. Each op gets its turn first."""
    explained = {cell_id for finding in report["findings"] for cell_id in finding["cells"]}
    by_op: dict[str, list[Json]] = defaultdict(list)
    for cell in display.by_gravity(report["cells"]):
        if cell["id"] in explained or cell.get("waived"):
            continue
        # The list of lacking kernels says in a few lines what these cells would say in many.
        if cell["failures"] and not (report["lacks"] and cell["status"] == "missing"):
            by_op[cell["op"]].append(cell)
    turns = [(turn, cell) for cells in by_op.values() for turn, cell in enumerate(cells)]
    turns.sort(key=lambda entry: entry[0])
    for _, cell in turns[:_FAILURES_SHOWN]:
        yield from cell_failure(report, cell)
    if (hidden := len(turns) - _FAILURES_SHOWN) > 0:
        yield Text(f"\n{hidden:,} more cells failed: narrow the run with --op, or add --html.")


def _heading(status: str, words: str) -> Text:
    return Text.assemble("\n", (status, STYLES[status]), f" {quoted(words)}")


def cell_failure(report: Json, cell: Json) -> Iterator[Text]:
    """A failed cell's worst case, or the worst of each cause."""
    others = cell["failed_cases"] - 1
    more = f" (and {others:,} more in this cell)" if others > 0 else ""
    first, *rest = cell["failures"]
    for failure in (first, *(failure for failure in rest if failure["cause"])):
        yield _heading(failure["status"], failure["case"] + more * (failure is first))
        yield from _evidence(report, failure, cell["kernel"], ("cause", failure["cause"]))


def _evidence(
    report: Json, failure: Json, kernel: str | None, *facts: tuple[str, str | None]
) -> Iterator[Text]:
    yield Text(f"  {quoted(failure['reason'])}")
    known = [(name, value) for name, value in facts if value]
    yield from _facts([*known, *display.failure_facts(report, failure, kernel)])
    for name, text in display.failure_texts(failure):
        yield _block(text) if name == "traceback" else Text.assemble("  it printed\n", _block(text))


def _block(text: str) -> Text:
    """Each line has a bar before it, so that none can pose as one of ours."""
    lines = printable(abridged(text, _LONGEST_BLOCK)).split("\n")
    if len(lines) > 2 * _LINES_AT_EACH_END + 1:
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = ["[...]"]
    return Text("\n").join(Text.assemble(("  | ", "dim"), line) for line in lines)


def causes(report: Json) -> Iterator[Text]:
    """A back end's faults, each with the cells that it costs and one example."""
    cells = {cell["id"]: cell for cell in report["cells"]}
    pressing: list[tuple[Json, list[Json]]] = []
    lacking: list[tuple[Json, list[Json]]] = []
    for finding in report["findings"]:
        if own := [cells[name] for name in finding["cells"] if not cells[name].get("waived")]:
            is_listed = report["lacks"] and finding["cause"].endswith(" has no kernel")
            (lacking if is_listed else pressing).append((finding, own))
    for finding, own in pressing[:_FAILURES_SHOWN]:
        yield from _cause_heading(finding, own)
        example = finding["example"]
        cell = cells.get(example["case"].rpartition("/")[0], {"id": None})
        kernel = None if cell["id"] in _of_other_ops(finding) else cell.get("kernel")
        yield from _evidence(report, example, kernel, ("case", example["case"]))
    if (hidden := len(pressing) - _FAILURES_SHOWN) > 0:
        yield Text(f"\n{counted(hidden, 'more cause')}: narrow the run with --op, or add --html.")
    # The list of lacking kernels has them all. These are the ones that hold other ops back.
    for finding, own in [pair for pair in lacking if _of_other_ops(pair[0])][:_FAILURES_SHOWN]:
        yield from _cause_heading(finding, own)


def _cause_heading(finding: Json, cells: list[Json]) -> Iterator[Text]:
    yield _finding_heading(finding, cells)
    for key, words in _FOLDS.items():
        names = set(finding.get(key, ()))
        folded = [cell for cell in cells if cell["id"] in names]
        if ops := [*dict.fromkeys(cell["op"] for cell in folded)]:
            more = f" and {len(ops) - _OPS_NAMED} more" * (len(ops) > _OPS_NAMED)
            count = counted(len(folded), "cell")
            yield Text(f"  {words}: {count} of {', '.join(ops[:_OPS_NAMED])}{more}")


def _of_other_ops(finding: Json) -> list[str]:
    return [name for key in _FOLDS for name in finding.get(key, ())]


def _finding_heading(finding: Json, cells: list[Json]) -> Text:
    met = {cell["dtype"] for cell in cells}
    dtypes = " ".join(short_dtype(dtype) for dtype in ALL if dtype in met)
    extent = f" ({counted(len(cells), 'cell')}: {dtypes})"
    return _heading(finding["status"], finding["cause"]).append(extent, "dim")


def _printed(report: Json) -> Iterator[Text]:
    """What no example has shown. Cells that printed the same are given once."""
    shown = {
        finding["example"]["case"].rpartition("/")[0]
        for finding in report["findings"]
        if finding["example"].get("output")
    }
    alike: dict[str, list[str]] = defaultdict(list)
    for cell in report["cells"]:
        if cell.get("output") and cell["id"] not in shown:
            alike[cell["output"]].append(cell["id"])
    for text, (first, *others) in [*alike.items()][:_OUTPUTS_SHOWN]:
        more = f" and {len(others):,} more" * bool(others)
        yield Text(f"\n{quoted(first)}{more} printed", "bold")
        yield _block(_without_repeats(text))
    if hidden := sum(map(len, [*alike.values()][_OUTPUTS_SHOWN:])):
        advice = "narrow the run with --op or --case, or add --in-process"
        yield Text(f"\n{counted(hidden, 'more cell')} printed: {advice}.")


def _without_repeats(text: str) -> str:
    runs = ((line, len([*same])) for line, same in groupby(text.split("\n")))
    return "\n".join(line + f"  ({count} times)" * (count > 1) for line, count in runs)


def _waivers(report: Json) -> Iterator[Text]:
    reasons = Counter(cell["waived"] for cell in report["cells"] if cell.get("waived"))
    notes = [*waiver_notes(report["waivers"])] if "waivers" in report else []
    if reasons or notes:
        yield Text()
    for reason, count in reasons.items():
        yield Text(f"waived {counted(count, 'cell')}: {quoted(reason)}", "dim")
    yield from (Text(quoted(note), "yellow") for note in notes)


def _interruption(environment: Json) -> Iterator[Text]:
    if "stopped" in environment:
        yield Text(f"\nThe run stopped, since {quoted(environment['stopped'])}.")
    if "unavailable" in environment:
        yield Text(f"\n{quoted(environment['unavailable'])}")
    if "traceback" in environment:
        yield _block(environment["traceback"])


def _facts(facts: list[tuple[str, str]]) -> Iterator[Text]:
    return (Text(f"  {name:<7}{quoted(value, indent=9)}") for name, value in facts)


def findings(report: Json) -> Iterator[Text]:
    """Every cause that an audit found, with an example where the answer is wrong or absent."""
    cells = {cell["id"]: cell for cell in report["cells"]}
    for finding in report["findings"]:
        yield _finding_heading(finding, [cells[name] for name in finding["cells"]])
        yield Text(f"  {quoted(finding['reason'])}")
        if finding["status"] in ("crash", "wrong"):
            yield from _facts(display.failure_facts(report, finding["example"]))


def lacks(report: Json) -> Iterator[Text]:
    if report["lacks"]:
        count = counted(len(report["lacks"]), "op")
        yield Text(f"\n{quoted(report['device'])} still lacks kernels for {count}:", "bold")
        for dtypes, ops in display.lacking_groups(report):
            yield Text.assemble(f"  {ops}", (f" in {dtypes}", "dim"))
