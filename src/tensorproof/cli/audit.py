"""`tensorproof audit`: run the conformance matrix on another library's own calls."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorproof.cli.common import UsageError, WaiveOption, err, waivers_of
from tensorproof.cli.matrix import Matrix, matrix_command
from tensorproof.cli.spellings import Command
from tensorproof.kernels.errors import DeviceError
from tensorproof.text import printable

_LONGEST_NAME = 120
_ONE_OF = "One of {}."


class AuditCommand(Command):
    """To list the libraries before the help is shown would slow the start of every command."""

    def format_help(self, *arguments: Any) -> None:
        from tensorproof.conformance.audit.libraries import library_names

        library: Any = self.params[0]
        library.help = _ONE_OF.format(printable(", ".join(library_names())))
        super().format_help(*arguments)


@matrix_command
def audit(
    library: Annotated[str, typer.Argument(metavar="LIBRARY", help=_ONE_OF)],
    device: Annotated[
        str,
        typer.Option(
            "--device",
            metavar="D",
            help="A device of the library's own: cpu, cuda, mps, metal, tpu.",
        ),
    ] = "auto",
    scripts: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write each finding's script into this folder."),
    ] = None,
    everything: Annotated[
        bool,
        typer.Option(
            "--all", help="Run every case, even in a library that compiles each. That takes hours."
        ),
    ] = False,
    waive: WaiveOption = None,
    *,
    matrix: Matrix,
) -> None:
    """Find what another library lacks or gets wrong, with a script for each finding.

    The filters, the deeper runs and the reports are those of `conform`.
    """
    from tensorproof.conformance.audit import run, sampling
    from tensorproof.conformance.audit.libraries import adapter_of, ready_to_audit

    sample, waivers = None, waivers_of(waive)
    try:
        adapter = adapter_of(library)
        matrix.jobs[:] = chosen = run.auditable(library, matrix.jobs)
        if adapter.sample and not everything:
            filters = bool(matrix.dtype), bool(matrix.check)
            matrix.jobs[:] = sampling.sampled(adapter, chosen, *filters)
            sample = sampling.coverage(matrix.jobs, chosen)
        arrays = ready_to_audit(library, device)
    except ValueError as error:
        raise UsageError(str(error)) from None
    except DeviceError as error:
        # The report says that no cell ran, so that an older one cannot be taken for this run's.
        matrix.write(run.not_run(library, device, matrix.jobs, error).to_json())
        raise
    if scripts is not None:
        try:
            scripts.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"--scripts: cannot make the folder {scripts}: {error.strerror}"
            ) from None
    if sample:
        err.print(f"{library} compiles each case, so this is a sample: {sample}. --all runs all.")
    with matrix.progress(arrays.title) as advance:
        report = run.audit(arrays, matrix.jobs, matrix.depth, advance, sample, waivers)
    scripted = [finding for finding in report.to_json()["findings"] if finding["script"]]
    files = {} if scripts is None else _script_files(scripts, library, scripted)
    try:
        matrix.finish(report, files)
    finally:
        if scripts is not None:
            written = sum(path.is_file() for path in files)
            err.print(f"Wrote {written} script{'s' * (written != 1)} to {scripts}")
        elif scripted and not (matrix.json or matrix.html):
            err.print("For a script that shows each finding, add --scripts DIR or --html FILE.")


def _script_files(
    folder: Path, library: str, findings: Sequence[Mapping[str, Any]]
) -> dict[Path, str]:
    """A file that holds anything else keeps its name, since the user may have edited it."""
    files: dict[Path, str] = {}
    for finding in findings:
        title, script = f"{library} {finding['status']} {finding['cause']}", finding["script"]
        name = "-".join(re.findall(r"[a-z0-9_]+", title.lower()))[:_LONGEST_NAME]
        for number in count(1):
            path = folder / (f"{name}-{number}.py" if number > 1 else f"{name}.py")
            is_ours = path.is_file() and path.read_bytes() == script.encode()
            if path not in files and (is_ours or not os.path.lexists(path)):
                break
        files[path] = script
    return files
