"""`tensorproof diff`: compare two saved reports."""

from pathlib import Path
from typing import Annotated

import typer

from tensorproof.cli.bench_diff import ThresholdOption, are_runs, diff_runs
from tensorproof.cli.common import JsonOption, JunitOption, UsageError, as_json, out, write_files


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="The report to compare with.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="The report to judge.")],
    strict: Annotated[
        bool, typer.Option("--strict", help="Count a loss of accuracy as a regression too.")
    ] = False,
    allow_lost_coverage: Annotated[
        bool,
        typer.Option("--allow-lost-coverage", help="Let the new report lack cells or cases."),
    ] = False,
    threshold: ThresholdOption = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every change.")] = False,
    json: JsonOption = None,
    junit: JunitOption = None,
) -> None:
    """Show what broke, what was mended and what lost coverage or accuracy between two reports.

    Given two runs of `bench`, show what became slower.
    The exit status is 1 on a regression, and 2 if the reports cannot be compared.
    """
    from tensorproof.conformance.reports.diff import compare, diff_as_junit, render
    from tensorproof.conformance.reports.saved import read_report

    if are_runs(old, new, threshold):
        return diff_runs(old, new, threshold, allow_lost_coverage, show_all, json, junit)
    try:
        before, after = read_report(old), read_report(new)
        changes = compare(before, after, strict=strict, allow_lost_coverage=allow_lost_coverage)
    except ValueError as error:
        raise UsageError(str(error)) from None
    files = {}
    if json is not None:
        files[json] = as_json(changes)
    if junit is not None:
        files[junit] = diff_as_junit(changes, after)
    write_files(files)
    for line in render(changes, show_all=show_all):
        out.print(line, soft_wrap=True)
    if changes["summary"]["regressions"]:
        raise typer.Exit(1)
