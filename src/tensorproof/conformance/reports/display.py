"""What every form of a report says alike. All of them read its JSON."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from tensorproof.conformance.matrix.results import STATUSES

Json: TypeAlias = Mapping[str, Any]

# From the gravest to the mildest: an entry of a grid shows the gravest status among its cells.
MARKS = {"crash": "C", "wrong": "X", "missing": "M", "not-run": "?", "differs": "D", "pass": "ok"}


def by_gravity(items: Iterable[Json]) -> list[Json]:
    return sorted(items, key=lambda item: [*MARKS].index(item["status"]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def short_dtype(dtype: str) -> str:
    if dtype == "bool":
        return dtype
    letters = dtype.rstrip("0123456789")
    return ("bf" if letters == "bfloat" else letters[0]) + dtype[len(letters) :]


def error_of_case(failure: Json) -> float:
    """Its error over bound, or 0. Older reports give that only in the text of the bound."""
    if "error_ratio" in failure:
        return float(failure["error_ratio"] or 0)
    stated = re.search(r"exceeded ([\d.]+(?:e\+\d+)?) times$", failure["bound"] or "")
    return float(stated[1]) if stated else 0.0


def error_of_cell(cell: Json) -> float:
    """The largest error over bound that it shows. It is inf if it is wrong beyond any number."""
    if cell["status"] == "wrong" and cell["error_ratio"] is None:
        return math.inf
    own = float(cell["error_ratio"] or 0)
    # The text of an older report is rounded, so the cell's own figure stands for its worst case.
    others = (f for f in cell["failures"] if not own or f["case"] != cell["worst_case"])
    return max(own, *map(error_of_case, others), 0.0)


def ratio_text(ratio: float) -> str:
    """At most six characters. An error past its bound never reads as 1.00."""
    if ratio < 100:
        return f"{max(ratio, 1.01) if ratio > 1 else ratio:.2f}"
    if ratio < 99_999 or ratio == math.inf:
        return f"{ratio:.0f}"
    return re.sub(r"\+0?", "", f"{ratio:.{int(ratio < 9e99)}e}")


def subject_of(report: Json) -> str:
    library, device = report.get("library"), str(report["device"])
    return f"{library} on {device}" if library else device


def verdict(report: Json) -> str:
    summary = report["summary"]
    others = "".join(f", {summary[s]:,} {s}" for s in STATUSES if summary[s] and s != "pass")
    if waived := summary.get("waived"):
        others += f"; {waived:,} waived"
    return f"{subject_of(report)}: {summary['pass']:,} of {summary['cells']:,} cells pass{others}"


def rerun_command(report: Json, case: str) -> str:
    command = ["audit", report["library"]] if report.get("library") else ["conform"]
    return shlex.join(["tensorproof", *command, "--device", report["device"], "--case", case])


def failure_facts(report: Json, failure: Json, kernel: str | None = None) -> list[tuple[str, str]]:
    """The labelled lines that follow a failure's reason."""
    facts = [
        *(("input", line) for line in failure["inputs"]),
        *((name, failure[name]) for name in ("got", "wanted", "bound")),
        ("kernel", kernel),
        ("rerun", rerun_command(report, failure["case"])),
    ]
    return [(name, value) for name, value in facts if value]


def failure_texts(failure: Json) -> list[tuple[str, str]]:
    """The blocks of several lines that follow its facts."""
    return [(name, failure[name]) for name in ("traceback", "output") if failure.get(name)]


def lacking_groups(report: Json) -> list[tuple[str, str]]:
    """Each set of dtypes that lacks kernels, with the ops that lack exactly those."""
    ops = defaultdict(list)
    for op, dtypes in report["lacks"].items():
        ops[" ".join(map(short_dtype, dtypes))].append(op)
    return [(dtypes, ", ".join(names)) for dtypes, names in ops.items()]
