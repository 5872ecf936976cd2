"""Reading a saved report, which may be old, cut short or something else altogether."""

import json
import sys
from pathlib import Path
from types import UnionType
from typing import Any

from tensorproof.conformance.matrix.results import STATUSES
from tensorproof.conformance.reports.display import Json
from tensorproof.conformance.reports.report import FORMAT

LARGEST_BYTES = 128 << 20


def read_report(path: Path) -> Json:
    """The parts of a report that `diff` compares. Any fault is a ValueError that names the file."""
    try:
        return checked_report(_parsed(path))
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parsed(path: Path) -> Any:
    with path.open("rb") as stream:
        content = stream.read(LARGEST_BYTES + 1)
    if len(content) > LARGEST_BYTES:
        raise ValueError(f"a report has at most {LARGEST_BYTES >> 20} MiB, and this has more")
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply to be a report") from None
    except ValueError as error:
        problem = f"it is truncated or not JSON ({error})" if content.strip() else "it is empty"
        raise ValueError(f"{problem}; write it again with --json") from None


def checked_report(report: Any) -> Json:
    """The same parts of a report that is already in memory."""
    if isinstance(report, dict) and report.get("kind") == "verify":
        raise ValueError(
            "it is a report of `tensorproof verify`, on one kernel, and diff compares those of "
            "`conform` and `audit`; its `verdict` and `precision` are the fields to compare"
        )
    version = report.get("format") if isinstance(report, dict) else None
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"its format is {version}, and this tensorproof reads up to {FORMAT}; upgrade it"
        )
    if version != FORMAT or not isinstance(report.get("cells"), list):
        raise ValueError("it is not a report of `tensorproof conform` or `tensorproof audit`")
    cells: dict[str, Json] = {}
    for position, raw in enumerate(report["cells"], 1):
        cell = _cell(raw, position)
        if cells.setdefault(cell["id"], cell) is not cell:
            raise ValueError(f"it lists the cell {cell['id']!r:.200} twice")
    return {
        "library": _field(report, "library", str, None),
        "device": _field(report, "device", str, "an unnamed device"),
        "environment": _field(report, "environment", dict, {}),
        "cells": list(cells.values()),
        "findings": [*map(_finding, _field(report, "findings", list, []))],
        "waivers": {
            kind: _names(_field(report, "waivers", dict, {}), kind)
            for kind in ("stale", "unmatched")
        },
    }


def _finding(finding: object) -> Json:
    if not isinstance(finding, dict) or not isinstance(finding.get("cause"), str):
        raise ValueError("each of `findings` must be an object with a `cause`")
    lists = {name: _names(finding, name) for name in ("cells", "through")}
    return {"cause": finding["cause"], **lists}


def _names(record: Json, name: str) -> list[str]:
    names: list[str] = _field(record, name, list, [])
    if not all(isinstance(each, str) for each in names):
        raise ValueError(f"each of `{name}` must be text")
    return names


def _cell(cell: object, position: int) -> Json:
    if not isinstance(cell, dict) or not isinstance(cell.get("id"), str):
        raise ValueError(f"cell number {position} has no `id`")
    try:
        if cell.get("status") not in STATUSES:
            raise ValueError(f"`status` must be one of {', '.join(STATUSES)}")
        ratio = _field(cell, "error_ratio", int | float, None)
        if ratio is not None and not 0 <= ratio <= sys.float_info.max:
            raise ValueError("`error_ratio` must be finite and not negative, or null")
        failures = _field(cell, "failures", list, [])
        if not all(isinstance(failure, dict) for failure in failures):
            raise ValueError("each of `failures` must be an object")
        return {
            "id": cell["id"],
            "status": cell["status"],
            "error_ratio": ratio,
            "check": _field(cell, "check", str, None),
            "cases": _field(cell, "cases", int, 0),
            "failed_cases": _field(cell, "failed_cases", int, 0),
            "waived": _field(cell, "waived", str, None),
            "reason": _field(failures[0], "reason", str, None) if failures else None,
        }
    except ValueError as error:
        raise ValueError(f"in the cell {cell['id']!r:.200}, {error}") from None


def _field(record: Json, name: str, kind: type | UnionType, default: object) -> Any:
    value = record.get(name)
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"`{name}` cannot be {value!r:.40}")
    return default if value is None else value
