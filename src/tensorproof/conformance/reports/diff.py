"""What changed between two reports, cell by cell."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

from rich.text import Text

from tensorproof.conformance.matrix.waivers import waiver_notes
from tensorproof.conformance.reports.display import Json, counted, subject_of
from tensorproof.conformance.reports.junit import Entry, as_junit
from tensorproof.conformance.reports.terminal import quoted

FORMAT = 1

# Each kind of change, with its heading and style.
_KINDS = {
    "broke": ("Broke", "bold red"),
    "removed": ("Only in the old report", "bold yellow"),
    "lost-cases": ("Lost cases", "bold yellow"),
    "lost-accuracy": ("Lost accuracy", "bold yellow"),
    "mended": ("Mended", "bold green"),
    "improved": ("Improved, but not yet passing", "bold"),
    "added": ("Only in the new report", "bold"),
}
_LOST_COVERAGE = ("removed", "lost-cases")
_BEST_TO_WORST = ("pass", "differs", "missing", "wrong", "crash", "not-run")
_FAILING = ("missing", "wrong", "crash")
# A loss must pass both, since a mere change in the order of terms often doubles a tiny error.
_ACCURACY_FACTOR = 2
_ACCURACY_STEP = 0.01
_SHOWN_OF_EACH = 20


def compare(
    old: Json, new: Json, *, strict: bool = False, allow_lost_coverage: bool = False
) -> dict[str, Any]:
    """The changes in the documented format. With `strict`, a loss of accuracy is a regression."""
    before, after = ({cell["id"]: cell for cell in report["cells"]} for report in (old, new))
    if not before.keys() & after.keys():
        raise ValueError("the reports have no cell in common; make both with the same filters")
    regressions = {"broke", "lost-accuracy"} if strict else {"broke"}
    if not allow_lost_coverage:
        regressions.update(_LOST_COVERAGE)
    changes = []
    for cell_id in after | before:
        was, now = before.get(cell_id), after.get(cell_id)
        # Dropping a cell's failed cases mends nothing, so a regression is named first.
        if kinds := [*filter(None, (_change_of_result(was, now), _change_of_coverage(was, now)))]:
            grave = [kind for kind in kinds if kind in regressions and not _is_waived(now, kind)]
            change = {"id": cell_id, "change": (grave or kinds)[0], "regression": bool(grave)}
            changes.append(change | {"old": _state(was), "new": _state(now)})
    return {
        "format": FORMAT,
        "old": subject_of(old),
        "new": subject_of(new),
        "environment": _changed_facts(old["environment"], new["environment"]),
        "summary": {
            "cells": len(after | before),
            "regressions": sum(change["regression"] for change in changes),
            **{kind: sum(change["change"] == kind for change in changes) for kind in _KINDS},
        },
        "changes": changes,
        "causes": [*_causes(old, new, changes)],
        "waivers": new["waivers"],
    }


def _is_waived(cell: Json | None, change: str) -> bool:
    """A waiver lets a cell fail, and not run fewer cases. But a crash ends its cell's cases."""
    if cell is None or not cell["waived"] or cell["status"] not in _FAILING:
        return False
    return change not in _LOST_COVERAGE or cell["status"] == "crash"


def _causes(old: Json, new: Json, changes: Sequence[Json]) -> Iterator[Json]:
    """The new report's findings behind what broke, and the old one's that are wholly mended.

    They are told by their cells, since a title changes with the ops and dtypes that it names.
    """
    broken = {c["id"] for c in changes if c["change"] == "broke" and c["regression"]}
    mended = {c["id"] for c in changes if c["change"] == "mended"}
    gone = [f for f in old["findings"] if mended.issuperset(f["cells"])]
    for kind, findings, ids in (("broke", new["findings"], broken), ("mended", gone, mended)):
        for finding in findings:
            if cells := [name for name in finding["cells"] if name in ids]:
                through = [name for name in finding["through"] if name in ids]
                yield {
                    "cause": finding["cause"],
                    "change": kind,
                    "cells": cells,
                    "through": through,
                }


def _changed_facts(old: Json, new: Json) -> dict[str, list[str]]:
    facts = {name: [str(old[name]), str(new[name])] for name in old if name in new}
    return {name: pair for name, pair in facts.items() if pair[0] != pair[1]}


def _state(cell: Json | None) -> Json | None:
    names = ("status", "error_ratio", "cases", "failed_cases", "reason", "waived")
    return cell and {name: cell[name] for name in names}


def _change_of_coverage(old: Json | None, new: Json | None) -> str | None:
    if old is None or old["status"] == "not-run":
        return None
    if new is None:
        return "removed"
    return "lost-cases" if new["cases"] < old["cases"] and new["check"] != "fuzz" else None


def _change_of_result(old: Json | None, new: Json | None) -> str | None:
    if new is None:
        return None
    if old is None or old["status"] == "not-run" != new["status"]:
        # Only a failure that the old report shows is a known one.
        return "broke" if new["status"] in _FAILING else "added"
    was, now = (_BEST_TO_WORST.index(cell["status"]) for cell in (old, new))
    if was != now:
        return "broke" if now > was else "mended" if new["status"] == "pass" else "improved"
    if new["check"] == "fuzz":  # Its figures depend on the seed and on the time allowed.
        return None
    # A known failure must not hide new ones in its cell.
    if new["failed_cases"] - old["failed_cases"] > max(new["cases"] - old["cases"], 0):
        return "broke"
    if new["cases"] == old["cases"] and new["failed_cases"] < old["failed_cases"]:
        return "improved"
    if old["error_ratio"] is None or (new["error_ratio"] is None and new["status"] != "wrong"):
        return None
    limit = max(_ACCURACY_FACTOR * old["error_ratio"], old["error_ratio"] + _ACCURACY_STEP)
    return "lost-accuracy" if _error(new) >= limit else None


def _error(cell: Json) -> float:
    """A wrong cell with no figure, as for a misplaced NaN, is worse than any with one."""
    return inf if cell["error_ratio"] is None else float(cell["error_ratio"])


def _transition(change: Json) -> str:
    old, new = change["old"], change["new"]
    if old is None or new is None:
        return f"{old['status'] if old else 'absent'} -> {new['status'] if new else 'absent'}"
    if change["change"] == "lost-accuracy":
        return f"error over bound {old['error_ratio']:.3g} -> {_error(new):.3g}"
    cases = counted(new["cases"], "case")
    if change["change"] == "lost-cases":
        return f"{old['status']} in {old['cases']} -> {new['status']} in {cases}"
    if old["status"] == new["status"]:
        return f"{new['status']} in {old['failed_cases']} -> {new['failed_cases']} of {cases}"
    return f"{old['status']} -> {new['status']}"


def _cause(cause: Json) -> Text:
    through = f", {len(cause['through']):,} of them only through it" * bool(cause["through"])
    extent = f"{counted(len(cause['cells']), 'cell')}{through}"
    return Text(quoted(f"  cause: {cause['cause']}")).append(f" ({extent})", "dim")


def _change(change: Json, is_explained: bool) -> Iterator[Text]:
    new = change["new"] or {}
    waived = f" (waived: {new['waived']})" if new.get("waived") else ""
    yield Text(quoted(f"  {change['id']}: {_transition(change)}{waived}"))
    if change["change"] == "broke" and new["reason"] and not (waived or is_explained):
        yield Text(f"    {quoted(new['reason'], indent=6)}", "dim")


def render(diff: Json, *, show_all: bool = False, is_command: bool = True) -> Iterator[Text]:
    yield Text(quoted(f"{diff['old']} -> {diff['new']}"), "bold")
    for name, (old, new) in diff["environment"].items():
        yield Text(quoted(f"  {name}: {old} -> {new}"), "dim")
    shown, lister = None if show_all else _SHOWN_OF_EACH, "--all" if is_command else ".changes"
    for kind, (heading, style) in _KINDS.items():
        changes = [change for change in diff["changes"] if change["change"] == kind]
        causes = [cause for cause in diff["causes"] if cause["change"] == kind]
        if kind == "lost-accuracy":
            changes.sort(key=lambda change: -_error(change["new"]))
        # The cells at fault come before those that fail only through them, or that are waived.
        folded = {name for cause in causes for name in cause["through"]}
        changes.sort(key=lambda change: (not change["regression"], change["id"] in folded))
        if changes:
            yield Text(f"\n{heading} ({len(changes):,})", style)
        yield from map(_cause, causes[:shown])
        for change in changes[:shown]:
            yield from _change(change, is_explained=change["id"] in folded)
        if hidden := len(changes) - len(changes[:shown]):
            yield Text(f"  and {hidden:,} more, which {lister} lists")
    if any(c["regression"] and c["change"] in _LOST_COVERAGE for c in diff["changes"]):
        option = "--allow-lost-coverage" if is_command else "allow_lost_coverage=True"
        yield Text(f"\nIf the new report is meant to cover less, pass {option}.")
    for number, note in enumerate(waiver_notes(diff["waivers"])):
        yield Text("\n" * (not number) + quoted(note), "yellow")
    summary = diff["summary"]
    counts = [f"{summary[kind]:,} {kind.replace('-', ' ')}" for kind in _KINDS if summary[kind]]
    outcome = counted(summary["regressions"], "regression") if summary["regressions"] else None
    cells = counted(summary["cells"], "cell")
    yield Text(f"\n{outcome or 'No regression'} in {cells}: {', '.join(counts) or 'no change'}")


def diff_as_junit(diff: Json, new: Json) -> str:
    """A test for each cell. A regression fails; a known failure, or an allowed removal, skips."""
    regressions = {change["id"]: change for change in diff["changes"] if change["regression"]}
    removed = [{"id": c["id"], "status": "removed"} for c in diff["changes"] if c["new"] is None]

    def entry(cell: Json) -> Entry:
        reason = cell.get("reason") or ""
        if change := regressions.get(cell["id"]):
            return Entry(cell["id"], "failure", change["change"], _transition(change), reason)
        if cell["status"] == "pass":
            return Entry(cell["id"])
        known = f"waived: {cell['waived']}" if cell.get("waived") else f"known: {cell['status']}"
        return Entry(cell["id"], "skipped", message=known, details=reason)

    return as_junit(diff["new"], map(entry, new["cells"] + removed), new["environment"])
