"""What the page's scripts draw, from a report of this release or an earlier one."""

import math
import sys

from tensorproof.conformance.contracts.common.dtypes import ALL
from tensorproof.conformance.matrix.waivers import waiver_notes
from tensorproof.conformance.reports import display
from tensorproof.conformance.reports.display import Json

_OF_A_BACK_END = {
    "pass": "Every case met the contract.",
    "missing": "The device has no kernel for some of the cases.",
    "wrong": "A case broke the contract, or raised a stray error.",
    "crash": "The process died or hung, or lost its device.",
    "not-run": "No device, or the run left it out. Never a pass.",
}
_OF_A_LIBRARY = {
    "pass": _OF_A_BACK_END["pass"],
    "differs": "Excused: a convention, an undefined case, or rounding.",
    "missing": "The library refuses some of the cases, or has no such call.",
    "wrong": "A number is not the answer, and no convention explains it.",
    "crash": _OF_A_BACK_END["crash"],
    "not-run": _OF_A_BACK_END["not-run"],
}
_OF_A_CELL = (
    *("id", "op", "dtype", "index_dtype", "with_dtype", "to_dtype", "check", "status"),
    *("cases", "failed_cases", "worst_case", "kernel", "output", "waived"),
)
_OF_A_FAILURE = ("case", "status", "reason", "cause", "traceback", "output")
_OF_A_FINDING = ("status", "cause", "reason", "script", "cells")
_NOT_KEPT = "This is the worst case. The report has no more of it, but its command shows it."


def model_of(report: Json) -> Json:
    is_audit = report.get("library") or report["summary"]["differs"]
    return {
        "marks": display.MARKS,
        "meanings": _OF_A_LIBRARY if is_audit else _OF_A_BACK_END,
        "dtypes": {dtype: display.short_dtype(dtype) for dtype in ALL},
        "summary": report["summary"],
        "environment": report["environment"],
        "notices": _notices(report),
        "lacks": display.lacking_groups(report),
        "findings": [_finding(report, finding) for finding in report["findings"]],
        "cells": [_cell(report, cell) for cell in report["cells"]],
    }


def _notices(report: Json) -> list[tuple[str, str]]:
    """What a reader must know before the grid means anything, each with its lead."""
    facts = report["environment"]
    leads = {"unavailable": "Nothing ran:", "stopped": "The run stopped early:"}
    notices = [(lead, str(facts[name])) for name, lead in leads.items() if name in facts]
    if review := report.get("waivers"):
        notices += [("Note:", note) for note in waiver_notes(review)]
    return notices


def _picked(record: Json, names: tuple[str, ...]) -> dict[str, object]:
    return {name: record[name] for name in names if record.get(name) is not None}


def _finding(report: Json, finding: Json) -> Json:
    return _picked(finding, _OF_A_FINDING) | {
        "example": _failure(report, finding["example"]),
        "folded": [*finding.get("through", ()), *finding.get("partly_through", ())],
    }


def _failure(report: Json, failure: Json, kernel: str | None = None) -> Json:
    facts = display.failure_facts(report, failure, kernel)
    return _picked(failure, _OF_A_FAILURE) | {"facts": facts}


def _cell(report: Json, cell: Json) -> Json:
    """`error` is for the grid, and counts every case. `figure` is that of the case that leads."""
    figure, failures = _worst_first(cell)
    shown = _picked(cell, _OF_A_CELL)
    if error := display.error_of_cell(cell):
        shown |= {"error": min(error, sys.float_info.max), "error_text": display.ratio_text(error)}
    # Beside a failure that has no figure, that of a passing case would pass for it.
    if (1 if failures else 0) < figure < math.inf:
        shown["figure"] = display.ratio_text(figure)
    return shown | {"failures": [_failure(report, one, cell["kernel"]) for one in failures]}


def _worst_first(cell: Json) -> tuple[float, list[Json]]:
    """A cell's error over bound, and its failures with the one that has that error first."""
    failures, worst = [*cell["failures"]], cell["worst_case"]
    if cell["status"] in ("crash", "not-run"):
        return 0.0, failures
    if cell["status"] != "wrong":
        failures.sort(key=lambda failure: -display.error_of_case(failure))
        return display.error_of_cell(cell), failures
    # An earlier release kept a cell's first failures, whichever was the worst.
    if worst and all(failure["case"] != worst for failure in failures):
        nothing = dict.fromkeys(("got", "wanted", "bound"))
        failures.append({"case": worst, "reason": _NOT_KEPT, "inputs": [], **nothing})
    failures.sort(key=lambda failure: failure["case"] != worst)
    return cell["error_ratio"] or math.inf, failures
