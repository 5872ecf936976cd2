"""A report for the terminal. It reads the JSON form, so a saved report prints like a fresh one."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from rich.text import Text

from tensorproof.conformance.contracts.common.dtypes import ALL
from tensorproof.conformance.reports import display
from tensorproof.conformance.reports.display import MARKS, Json, counted, short_dtype
from tensorproof.text import printable

STYLES = {
    "crash": "bold magenta",
    "wrong": "bold red",
    "missing": "bold yellow",
    "not-run": "yellow",
    "differs": "cyan",
    "pass": "green",
}
_UNDEFINED = "."
_FAILURES_SHOWN = 20
_LONGEST_TEXT = 2000


def quoted(text: str, indent: int = 4) -> str:
    """A subject's words. Further lines are indented, so that none can pose as one of ours."""
    shown = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    return printable(shown).replace("\n", "\n" + " " * indent)


def render(report: Json) -> Iterator[Text]:
    """The grid, then an audit's findings or a device's failures, then the kernels it lacks."""
    yield from grid(report)
    yield from findings(report) if report["findings"] else failures(report)
    yield from lacks(report)


def _width(dtype: str) -> int:
    return len(short_dtype(dtype)) + 1


def grid(report: Json) -> Iterator[Text]:
    """Ops by dtypes, with each op's worst error over bound."""
    statuses: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    worst: dict[str, float] = defaultdict(float)
    for cell in report["cells"]:
        statuses[cell["op"]][cell["dtype"]].add(cell["status"])
        worst[cell["op"]] = max(worst[cell["op"]], display.error_of_cell(cell))
    dtypes = [dtype for dtype in ALL if any(dtype in row for row in statuses.values())]
    heads = "".join(short_dtype(dtype).rjust(_width(dtype)) for dtype in dtypes)
    op_width = max(map(len, ["op", *statuses]))
    yield Text(f"{'op':<{op_width}}{heads} error", "bold")
    for op, row in statuses.items():
        line = Text(op.ljust(op_width))
        for dtype in dtypes:
            found = ((MARKS[s], STYLES[s]) for s in MARKS if s in row.get(dtype, ()))
            mark, style = next(found, (_UNDEFINED, "dim"))
            line.append(mark.rjust(_width(dtype)), style)
        yield line.append(f" {display.ratio_text(worst[op]):>5}" if worst[op] else "")
    legend = ", ".join(f"{MARKS[s]} {s}" for s in reversed(MARKS) if report["summary"][s])
    yield Text(f"\n{legend}, {_UNDEFINED} no such cell", "dim")
    unmeasured = "; inf if no number says it" * (inf in worst.values())
    yield Text(f"error: the worst error over bound, which must not pass 1{unmeasured}", "dim")


def failures(report: Json) -> Iterator[Text]:
    """The worst case of each failed cell. With many, each op gets its turn first."""
    by_op: dict[str, list[Json]] = defaultdict(list)
    for cell in display.by_gravity(report["cells"]):
        # The list of lacking kernels says in a few lines what these cells would say in many.
        if cell["failures"] and not (report["lacks"] and cell["status"] == "missing"):
            by_op[cell["op"]].append(cell)
    turns = [(turn, cell) for cells in by_op.values() for turn, cell in enumerate(cells)]
    turns.sort(key=lambda entry: entry[0])
    for _, cell in turns[:_FAILURES_SHOWN]:
        yield from _failure(report, cell)
    if (hidden := len(turns) - _FAILURES_SHOWN) > 0:
        yield Text(f"\n{hidden:,} more cells failed: narrow the run with --op, or add --html.")


def _heading(status: str, words: str) -> Text:
    return Text.assemble("\n", (status, STYLES[status]), f" {quoted(words)}")


def _failure(report: Json, cell: Json) -> Iterator[Text]:
    failure = cell["failures"][0]
    others = cell["failed_cases"] - 1
    more = f" (and {others:,} more in this cell)" if others > 0 else ""
    yield _heading(cell["status"], failure["case"] + more)
    yield Text(f"  {quoted(failure['reason'])}")
    yield from _facts(display.failure_facts(report, failure, cell["kernel"]))


def _facts(facts: list[tuple[str, str]]) -> Iterator[Text]:
    return (Text(f"  {name:<7}{quoted(value, indent=9)}") for name, value in facts)


def findings(report: Json) -> Iterator[Text]:
    """Every cause that an audit found, with an example where the answer is wrong or absent."""
    dtype_of = {cell["id"]: cell["dtype"] for cell in report["cells"]}
    for finding in report["findings"]:
        met = {dtype_of[cell_id] for cell_id in finding["cells"]}
        dtypes = " ".join(short_dtype(dtype) for dtype in ALL if dtype in met)
        cells = counted(len(finding["cells"]), "cell")
        yield _heading(finding["status"], finding["cause"]).append(f" ({cells}: {dtypes})", "dim")
        yield Text(f"  {quoted(finding['reason'])}")
        if finding["status"] in ("crash", "wrong"):
            yield from _facts(display.failure_facts(report, finding["example"]))


def lacks(report: Json) -> Iterator[Text]:
    if report["lacks"]:
        count = counted(len(report["lacks"]), "op")
        yield Text(f"\n{quoted(report['device'])} still lacks kernels for {count}:", "bold")
        for dtypes, ops in display.lacking_groups(report):
            yield Text.assemble(f"  {ops}", (f" in {dtypes}", "dim"))
