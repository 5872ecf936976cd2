"""The report of `verify` as one web page, which needs no other file and runs no script."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from string import Template

from tensorproof.conformance.matrix.waivers import waiver_notes
from tensorproof.conformance.reports import page as matrix_page
from tensorproof.conformance.reports.display import Json, counted
from tensorproof.conformance.verification.command.page.markup import tag, text
from tensorproof.conformance.verification.command.page.picture import figure, ratio_text
from tensorproof.conformance.verification.command.reports import remarks, traceback_of
from tensorproof.conformance.verification.verify.result import fault_facts, headline

# The class of the matrix's page that each takes, and its word.
_MARKS = {
    "pass": ("pass", "pass"),
    "fail": ("wrong", "fail"),
    "waived": ("differs", "waived"),
    "refused": ("differs", "refused"),
    "set-aside": ("not-run", "set aside"),
    "none": ("missing", "no verdict"),
}


def verification_as_html(report: Json) -> str:
    here = Path(__file__).parent
    sheets = (Path(matrix_page.__file__).with_name("page.css"), here / "page.css")
    style = "".join(sheet.read_text("utf-8") for sheet in sheets)
    files = {name: report["command"][name] for name in ("reference", "kernel")}
    return Template((here / "page.html").read_text("utf-8")).substitute(
        policy=f"default-src 'none'; style-src {matrix_page.digest(style)}",
        style=style,
        kernel=text(report["kernel"]),
        reference=text(report["reference"]),
        mark=_mark(report["verdict"]),
        headline=text(headline(report)),
        notes="".join(tag("li", text(note)) for note in _notes(report)),
        environment=_facts((files | report["environment"]).items()),
        findings="\n".join(_findings(report)),
        cases=_cases(report["cases"]),
    )


def _mark(status: str) -> str:
    kind, word = _MARKS[status]
    return tag("span", word, class_=f"mark {kind}")


def _notes(report: Json) -> Iterator[str]:
    if report["batch_invariant"] is not None:
        verb = "do not depend" if report["batch_invariant"] else "depend"
        yield f"a row's bits {verb} on its batch"
    if "triton" in report["environment"]:
        yield "Triton's interpreter ran the kernel, which was not compiled or run on a GPU"
    yield from remarks(report)
    yield from waiver_notes(report["waivers"])
    yield from (f"warning: {warning}" for warning in report["warnings"])


def _facts(facts: Iterable[tuple[str, object]]) -> str:
    return tag("dl", *(tag("dt", text(name)) + tag("dd", text(value)) for name, value in facts))


def _section(name: str, title: str, *parts: str) -> str:
    return tag("section", tag("h2", title), *parts, id=name)


def _code(content: str) -> str:
    return tag("pre", text(content), tabindex=0)


def _findings(report: Json) -> Iterator[str]:
    failure = report["failure"]
    if failure:
        cause = tag("strong", text(f"Likely cause: {failure['cause']}"))
        yield _section(
            "failure",
            text(f"Case {failure['case']}"),
            tag("p", text(failure["reason"]), class_="reason"),
            tag("p", cause, text(f" ({failure['explanation']})")) if failure["cause"] else "",
            _facts([*fault_facts(failure), ("rerun", report["command"]["rerun"])]),
        )
    if trace := traceback_of(report):
        yield _section("traceback", "Traceback", _code(trace))
    if report["picture"]:
        title = "Where the errors lie" if failure else "The case nearest to its bounds"
        yield _section("picture", title, figure(report["picture"]))
    if failure and (small := failure["small"]):
        reason = tag("p", text(small["reason"]), class_="reason")
        yield _section("small", "A small case", reason, _facts(fault_facts(small)))
    if failure:
        note = tag("p", "It fails until the kernel is mended. A click selects it.", class_="note")
        yield _section("script", "The script", note, _code(failure["script"]))


def _cases(cases: list[Json]) -> str:
    if not cases:
        return ""
    head = tag(
        "tr", *(tag("th", name, scope="col") for name in ("case", "status", "error / bound"))
    )
    rows = []
    for case in cases:
        note = tag("div", text(case["note"]), class_="note") if case["note"] else ""
        if case.get("waived"):
            note += tag("div", text(f"waived: {case['waived']}"), class_="note")
        name = tag("th", text(case["name"]), note, scope="row")
        ratio = "" if case["error_ratio"] is None else ratio_text(case["error_ratio"])
        rows.append(tag("tr", name, tag("td", _mark(case["status"])), tag("td", ratio)))
    return _section("cases", counted(len(cases), "case"), tag("table", head, *rows))
