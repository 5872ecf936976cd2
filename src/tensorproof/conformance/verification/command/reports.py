"""The command's report: that of `verify`, with what only the command knows. It needs no torch."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorproof.conformance.matrix.waivers import covering
from tensorproof.conformance.reports.display import Json
from tensorproof.conformance.verification.command.request import Request, Target
from tensorproof.conformance.verification.command.stage import Stage
from tensorproof.conformance.verification.verify.result import VerifyResult, blank_report

# The cases under which a failure of the kernel's file is listed. `--case` does not know them.
_LOADING = ("import", "build")
_FLAGS = {
    "pass deterministic=False": "pass --nondeterministic",
    "name that in mutates": "name that with --mutates",
    "pass None for it in grad_outputs": "pass --grad-output None for it",
    r"call eval\(\) on a module": "pass --eval for a module",
    "name that axis in axes": "name that axis with --axes",
    "grad_outputs": "--grad-output",
    "^cases names": "--case names",
    "^gradients names": "--gradient names",
    "^(skip|fixed|mutates|sizes|axes)(?= (names|has|gives))": r"--\1",
    "and axes does not": "and --axes does not",
    r"cases='([^']*)'": r"--case \1",
    "pass example inputs after the reference, one tensor at least": "the inputs hold no tensor",
}
_RERUN_SCRIPT = """\
import subprocess
import sys

command = [sys.executable, "-m", "tensorproof"]
command += {arguments}
# The failing case alone, and then all of them, since it may need those that came before.
for options in {attempts}:
    if status := subprocess.call([*command, *options]):
        sys.exit(status)
"""


def blank(request: Request) -> dict[str, Any]:
    kernel, reference = Target.of(request.kernel), Target.of(request.reference)
    names = kernel.name or "ModelNew", reference.name or "Model"
    facts: Json = {
        "reference": request.reference,
        "kernel": request.kernel,
        "reduced": {},
        "notes": [],
        "rerun": None,
    }
    return blank_report(*names, request.options().precision) | {"command": facts}


def in_flags(message: str) -> str:
    """`verify` speaks of its keywords."""
    for keyword, flag in _FLAGS.items():
        message = re.sub(keyword, flag, message)
    return message


def without_verdict(report: Json, reason: str, trace: str | None = None) -> dict[str, Any]:
    cases = [case for case in report["cases"] if case["status"] != "fail"]
    nothing = dict.fromkeys(("precision", "failure", "picture"))
    return {**report, **nothing, "verdict": "none", "reason": reason, "cases": cases} | {
        "traceback": trace
    }


def ended(report: Json, stage: Stage, check: str, event: str, trace: str) -> dict[str, Any]:
    """The report of a run that was cut short in `stage`. `event` is as "ends with SIGSEGV" is."""
    is_kernels = stage.whose == "kernel"
    who = {"kernel": "the kernel", "reference": "the reference", "ours": "the worker"}[stage.whose]
    if report["failure"] and (stage.is_diagnosis or not is_kernels):
        warning = f"the search for a cause and a small case was cut short: {who} {event}"
        return {**report, "warnings": [*report["warnings"], warning]}
    if not is_kernels:
        reason = f"while {stage.doing}, {who} {event}"
        if stage.whose == "ours" and stage.case and check == "crash":
            reason += "; a kernel that writes out of bounds can cause that"
        return without_verdict(report, reason, trace or None)
    reason = f"while {stage.doing}, it {event}" if stage.case in _LOADING else f"it {event}"
    failure: Json = dict.fromkeys(("element", "cause", "explanation", "small", "script")) | {
        "case": stage.case,
        "check": check,
        "reason": reason,
        "inputs": [],
        "traceback": trace or None,
    }
    case = {
        "name": stage.case,
        "status": "fail",
        "error_ratio": None,
        "note": reason,
        "waived": None,
    }
    return {**report, "verdict": "fail", "precision": None, "picture": None, "failure": failure} | {
        "cases": [*report["cases"], case]
    }


def fatal_but_waived(report: Json, request: Request) -> dict[str, Any] | None:
    """The case that ended the worker or cost its device, if a waiver covers it."""
    failure = report["failure"]
    if failure is None or failure["case"] in (*_LOADING, *request.skip):
        return None
    waiver = covering(request.options().waivers, failure["case"])
    return {**report["cases"][-1], "waived": str(waiver), "failure": failure} if waiver else None


def finished(report: dict[str, Any], request: Request) -> dict[str, Any]:
    """With a way to repeat its failure, and its advice in the command's own terms."""
    report.setdefault("traceback", None)
    report["warnings"] = [in_flags(w) for w in report["warnings"] if "is no script" not in w]
    for case in report["cases"]:
        case["note"] = case["note"] and in_flags(case["note"])
    report["reason"] = report["reason"] and in_flags(report["reason"])
    if (failure := report["failure"]) is None:
        return report
    for fault in filter(None, (failure, failure["small"])):
        fault["reason"] = in_flags(fault["reason"])
    alone = [] if failure["case"] in _LOADING else [failure["case"]]
    narrowed = replace(request, case=alone or request.case, waive=[])
    report["command"]["rerun"] = shlex.join(["tensorproof", *narrowed.arguments()])
    if failure["script"] is None:
        failure["script"] = _rerun_script(report, request, alone)
    return report


def _rerun_script(report: Json, request: Request, alone: list[str]) -> str:
    """For a failure whose inputs were not saved. It runs from any folder."""
    reference, kernel = (
        str(target._replace(path=str(Path(target.path).resolve())))
        for target in map(Target.of, (request.reference, request.kernel))
    )
    arguments = replace(request, reference=reference, kernel=kernel, case=[]).arguments()
    lists = [cases for cases in (alone, request.case) if cases or cases is request.case]
    attempts = [[word for case in cases for word in ("--case", case)] for cases in lists]
    headline = f"{report['kernel']} fails: {report['failure']['reason']}"
    comment = headline.encode("unicode_escape").decode()
    return f"# {comment}\n" + _RERUN_SCRIPT.format(arguments=arguments, attempts=attempts)


def remarks(report: Json) -> Iterator[str]:
    """What the command did that was not asked for in so many words."""
    facts = report["command"]
    if reduced := facts["reduced"]:
        sizes = (f"{n}={_size(s['to'])} (from {_size(s['from'])})" for n, s in reduced.items())
        yield f"sizes reduced to {', '.join(sizes)}; --keep-sizes keeps the file's own"
        failure = report["failure"]
        if failure and failure["case"] == "example" and not failure["cause"]:
            yield "a kernel that is written for the file's sizes alone fails at any others"
    yield from facts["notes"]


def _size(size: int | list[int]) -> str:
    return str(size if isinstance(size, int) else tuple(size)).replace(" ", "")


def traceback_of(report: Json) -> str | None:
    trace: str | None = (report["failure"] or report)["traceback"]
    return trace


def as_text(report: Json) -> str:
    lines = [repr(VerifyResult(report)), *(f"note: {remark}" for remark in remarks(report))]
    if trace := traceback_of(report):
        lines.append(trace.rstrip())
    if rerun := report["command"]["rerun"]:
        lines.append(f"rerun: {rerun}")
    return "\n".join(lines)
