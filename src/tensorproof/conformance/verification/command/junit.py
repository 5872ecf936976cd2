"""The report of `verify` as JUnit XML, with a test for each case."""

from collections.abc import Iterator

from tensorproof.conformance.reports.display import Json
from tensorproof.conformance.reports.junit import Entry, as_junit
from tensorproof.conformance.verification.command.reports import as_text, remarks


def verification_as_junit(report: Json) -> str:
    facts = {key: report[key] for key in ("verdict", "precision_asked", "precision") if report[key]}
    notes = {"notes": text} if (text := "; ".join([*remarks(report), *report["warnings"]])) else {}
    properties = facts | report["environment"] | notes
    return as_junit(report["kernel"], _entries(report), properties, report["seconds"])


def _entries(report: Json) -> Iterator[Entry]:
    failure = report["failure"]
    for case in report["cases"]:
        name, status, note = case["name"], case["status"], case["note"] or ""
        if status == "pass":
            yield Entry(name)
        elif case.get("waived"):
            yield Entry(name, "skipped", message=f"waived: {case['waived']}", details=note)
        elif status != "fail":
            yield Entry(name, "skipped", message=f"{status}: {note}")
        elif name == failure["case"]:
            yield Entry(name, "failure", failure["check"], note, as_text(report))
        else:
            yield Entry(name, "failure", "values", note)
    if report["verdict"] == "none":  # CI would take a skipped test for success.
        yield Entry("verdict", "error", "no verdict", report["reason"], as_text(report))
