"""Reports and their differences as JUnit XML, with a test for each cell."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tensorproof.conformance.reports import display
from tensorproof.conformance.reports.display import Json
from tensorproof.text import printable

Outcome = Literal["failure", "error", "skipped"]

# A cell that did not run is an error, since CI would take a skipped one for success.
_OUTCOMES: dict[str, Outcome | None] = {
    "pass": None,
    "wrong": "failure",
    "missing": "failure",
    "crash": "error",
    "not-run": "error",
    "differs": "skipped",
}


class Entry(NamedTuple):
    cell_id: str
    outcome: Outcome | None = None
    kind: str = ""
    message: str = ""
    details: str = ""
    output: str | None = None


def report_as_junit(report: Json) -> str:
    entries = (_entry(report, cell) for cell in report["cells"])
    seconds = report["summary"]["seconds"]
    review = report.get("waivers", {})
    outdated = {f"{kind} waivers": " ".join(found) for kind, found in review.items() if found}
    return as_junit(display.subject_of(report), entries, report["environment"] | outdated, seconds)


def _entry(report: Json, cell: Json) -> Entry:
    status, failures, environment = cell["status"], cell["failures"], report["environment"]
    outcome, details = _OUTCOMES[status], "\n".join(_details(report, cell))
    if failures:
        reason = failures[0]["reason"]
    elif "stopped" in environment:
        reason = f"the run stopped, since {environment['stopped']}"
    else:
        reason, details = environment.get("unavailable", status), environment.get("traceback", "")
    if cell.get("waived"):
        outcome, reason = "skipped", f"waived: {cell['waived']}"
    return Entry(cell["id"], outcome, status, reason, details, cell.get("output"))


def _details(report: Json, cell: Json) -> Iterator[str]:
    for failure in cell["failures"]:
        yield f"{failure['case']}: {failure['reason']}"
        if failure["cause"]:
            yield f"  cause  {failure['cause']}"
        for name, value in display.failure_facts(report, failure, cell["kernel"]):
            yield f"  {name:<7}{value}"
        for name, text in display.failure_texts(failure):
            yield f"  {name}\n{textwrap.indent(text, ' ' * 4)}"


def as_junit(name: str, entries: Iterable[Entry], properties: Json, seconds: float = 0) -> str:
    root = Element("testsuites", name="tensorproof")
    suite = _add(root, "testsuite", name=name)
    listed = SubElement(suite, "properties")
    for key, value in properties.items():
        _add(listed, "property", name=key, value=str(value))
    counts: Counter[Outcome | None] = Counter()
    for entry in entries:
        counts[entry.outcome] += 1
        op = entry.cell_id.partition("/")[0]
        test = _add(suite, "testcase", classname=f"{name}.{op}", name=entry.cell_id, time="0")
        if entry.outcome is not None:
            kind = {} if entry.outcome == "skipped" else {"type": entry.kind}
            outcome = _add(test, entry.outcome, message=entry.message, **kind)
            outcome.text = printable(entry.details)
        if entry.output:
            SubElement(test, "system-out").text = printable(entry.output)
    totals = {"tests": counts.total(), "failures": counts["failure"], "errors": counts["error"]}
    for element in (root, suite):
        element.attrib |= {key: str(value) for key, value in (totals | {"time": seconds}).items()}
    suite.set("skipped", str(counts["skipped"]))
    indent(root, " ")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _add(parent: Element, tag: str, **attributes: str) -> Element:
    """ElementTree escapes markup, and lets through the characters that XML forbids."""
    return SubElement(parent, tag, {key: printable(text) for key, text in attributes.items()})
