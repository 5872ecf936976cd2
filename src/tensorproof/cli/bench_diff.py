"""`tensorproof diff`, given two runs of the benchmark."""

import re
from pathlib import Path
from typing import Annotated

import typer

from tensorproof.bench.runs.changes import THRESHOLD, diff
from tensorproof.bench.runs.saved import holds_run
from tensorproof.cli.common import UsageError, as_json, out, write_files


def _share(text: str) -> float:
    match = re.fullmatch(r"([0-9]{0,9}\.?[0-9]{1,9}) ?(%?)", text)
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a share such as 10% or 0.1.")
    # Read as a share, `--threshold 10` would let nearly any slowdown pass.
    if not match[2] and float(match[1]) >= 1:
        raise typer.BadParameter(f"{text} could be a share or a percentage: write {text}%.")
    return float(match[1]) / (100 if match[2] else 1)


ThresholdOption = Annotated[
    float | None,
    typer.Option(
        metavar="P%",
        parser=_share,
        help="For runs of `bench`: how much longer a row may take.",
        show_default=f"{THRESHOLD:.0%}",
    ),
]


def are_runs(old: Path, new: Path, threshold: float | None) -> bool:
    return threshold is not None or holds_run(old) or holds_run(new)


def diff_runs(
    old: Path,
    new: Path,
    threshold: float | None,
    allow_lost_coverage: bool,
    show_all: bool,
    json: Path | None,
    junit: Path | None,
) -> None:
    from tensorproof.conformance.reports.junit import Entry, as_junit

    threshold = THRESHOLD if threshold is None else threshold
    try:
        found = diff(old, new, threshold=threshold, allow_lost_coverage=allow_lost_coverage)
    except ValueError as error:
        raise UsageError(str(error)) from None
    entries = (
        Entry(change.id, "failure" if change.is_regression else None, change.status, str(change))
        for change in found.changes
    )
    files = {json: as_json(found.to_json()), junit: as_junit("bench diff", entries, found.new)}
    write_files({path: content for path, content in files.items() if path is not None})
    for line in found.lines(show_all=show_all):
        out.print(line, soft_wrap=True)
    if not found.ok:
        raise typer.Exit(1)
