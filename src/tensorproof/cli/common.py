"""What the commands share: consoles, options and the writing of reports."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from tensorproof.cli.errors import UsageError as UsageError
from tensorproof.cli.outputs import write_files as write_files
from tensorproof.kernels.devices import resolve_device, why_unusable
from tensorproof.text import printable

if TYPE_CHECKING:
    from tensorproof.conformance.matrix.waivers import Waiver


class _PlainConsole(Console):
    """Prints a control character as its escape, since messages quote files and other libraries."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


# Markup is off, so that a user's text, and shapes such as [8, 64], print as they are.
out = _PlainConsole(markup=False, highlight=False, emoji=False)
err = _PlainConsole(markup=False, highlight=False, emoji=False, stderr=True)


def file_option(name: str, help: str) -> object:
    """Its parameter must be among `outputs.FILE_OUTPUTS`, which guards it."""
    return typer.Option(name, metavar="FILE", help=help)


_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}


def _seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{0,9}\.?[0-9]{1,9})([smh]?)", text)
    if match is None or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a time such as 90, 45s, 30m or 2h.")
    return float(match[1]) * _SECONDS_IN[match[2]]


def time_option(help: str) -> object:
    return typer.Option(metavar="TIME", parser=_seconds, help=help)


DeviceOption = Annotated[
    str,
    typer.Option("--device", metavar="D", help="cpu, numpy, auto, or another that `doctor` lists."),
]
WaiveOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Known failures. Also takes a file of patterns."),
]
JsonOption = Annotated[Path | None, file_option("--json", "Also write the figures to this file.")]
HtmlOption = Annotated[Path | None, file_option("--html", "Also write a page to browse.")]
JunitOption = Annotated[Path | None, file_option("--junit", "Also write JUnit XML, for CI.")]


def waivers_of(options: list[str] | None) -> "tuple[Waiver, ...]":
    from tensorproof.conformance.matrix.waivers import read_waivers

    try:
        return read_waivers(options)
    except ValueError as error:
        raise UsageError(f"--waive: {error}") from None


def split_names(options: list[str] | None) -> list[str]:
    """The names given to an option that may be repeated, or may list several with commas."""
    return [name.strip() for option in options or () for name in option.split(",")]


def choose_device(name: str) -> str:
    try:
        device = resolve_device(name)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if device == "numpy" and name.lower() == "auto":
        err.print(f"Running on the slower `numpy` device: {why_unusable('cpu')}", soft_wrap=True)
    return device


def report_files(
    report: Mapping[str, Any], json: Path | None, html: Path | None, junit: Path | None
) -> dict[Path, str]:
    """A conformance report, given as its JSON, in each form that has a path."""
    from tensorproof.conformance.reports.junit import report_as_junit
    from tensorproof.conformance.reports.page import report_as_html

    forms = ((json, as_json), (html, report_as_html), (junit, report_as_junit))
    return {path: render(report) for path, render in forms if path is not None}


def as_json(data: object) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, data: object) -> None:
    write_files({path: as_json(data)})
