"""`tensorproof verify`: judge a kernel against its author's own reference."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorproof.cli.common import (
    HtmlOption,
    JsonOption,
    JunitOption,
    UsageError,
    WaiveOption,
    as_json,
    err,
    file_option,
    out,
    split_names,
    time_option,
    waivers_of,
    write_files,
)
from tensorproof.cli.earlier_outputs import sealed
from tensorproof.extras import install_hint

if TYPE_CHECKING:
    from tensorproof.conformance.reports.display import Json
    from tensorproof.conformance.verification.command.stage import Stage

_STATUSES = {"pass": 0, "waived": 0, "fail": 1, "none": 3}
_Several = list[str] | None


def _target(metavar: str, help: str) -> object:
    def parse(text: str) -> os.PathLike[str]:
        from tensorproof.conformance.verification.command.request import Target

        return Target.of(os.path.expanduser(text))

    return typer.Argument(metavar=metavar, parser=parse, help=help)


def _option(flag: str, metavar: str, help: str) -> object:
    return typer.Option(flag, metavar=metavar, help=help)


def verify(
    reference_file: Annotated[
        Path,
        _target("REFERENCE", "A file with Model, get_inputs and get_init_inputs, or file.py:NAME."),
    ],
    kernel_file: Annotated[
        Path | None,
        _target("KERNEL", "A file with ModelNew, or file.py:NAME. By default the same file."),
    ] = None,
    inputs: Annotated[
        _Several,
        _option(
            "--input",
            "SPEC",
            "In place of get_inputs, one for each argument: float16:64x256, int64:64:0..999 or a "
            "Python literal.",
        ),
    ] = None,
    kwarg: Annotated[
        _Several, _option("--kwarg", "NAME=SPEC", "A keyword argument for both.")
    ] = None,
    settings: Annotated[
        _Several,
        _option("--set", "NAME=VALUE", "Give a module-level name another value, in both files."),
    ] = None,
    keep_sizes: Annotated[
        bool, typer.Option("--keep-sizes", help="Do not reduce the file's sizes.")
    ] = False,
    max_elements: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Reduce them until the reference computes so many."),
    ] = None,
    dtype: Annotated[
        str | None, _option("--dtype", "NAME", "Cast the float inputs and parameters to this.")
    ] = None,
    device: Annotated[
        str, _option("--device", "D", "One of torch's. auto is cuda if there is one, or else cpu.")
    ] = "auto",
    evaluating: Annotated[
        bool, typer.Option("--eval", help="Put both modules in evaluation mode.")
    ] = False,
    precision: Annotated[
        str, _option("--precision", "LEVEL", "What it may round: strict, tensor-core or eager.")
    ] = "eager",
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Judge the gradients of inputs and parameters too.")
    ] = False,
    gradient: Annotated[
        _Several, _option("--gradient", "NAME", "Judge the gradients of only these.")
    ] = None,
    grad_output: Annotated[
        _Several,
        _option("--grad-output", "SPEC", "The gradient that comes in for each output, or None."),
    ] = None,
    axes: Annotated[
        str | None, _option("--axes", "AXES", 'The sizes to vary, as in "m k, k n" or "x=m k".')
    ] = None,
    sizes: Annotated[
        _Several, _option("--sizes", "AXIS=N,N", "The lengths to try for an axis.")
    ] = None,
    fixed: Annotated[
        _Several, _option("--fixed", "NAME", "These inputs keep their values.")
    ] = None,
    mutates: Annotated[
        _Several, _option("--mutates", "NAME", "The kernel may overwrite these inputs.")
    ] = None,
    nondeterministic: Annotated[
        bool, typer.Option("--nondeterministic", help="Its bits may differ from call to call.")
    ] = False,
    case: Annotated[
        _Several, _option("--case", "NAME", "Only these cases, such as example or layout.")
    ] = None,
    skip: Annotated[_Several, _option("--skip", "NAME", "All cases but these.")] = None,
    waive: WaiveOption = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Of the inputs and parameters.")
    ] = 0,
    timeout: Annotated[
        float, time_option("For importing the kernel's file, and for each call of it.")
    ] = "5m",  # type: ignore[assignment]
    json: JsonOption = None,
    junit: JunitOption = None,
    html: HtmlOption = None,
    script: Annotated[
        Path | None, file_option("--script", "On a failure, write a script that shows it again.")
    ] = None,
) -> None:
    """Judge a kernel against your own PyTorch reference, with no tolerance to choose.

    It runs in a worker, so a crash or a hang is a failure. The exit status is 0 for a pass, 1 for
    a failure, 2 for bad usage and 3 for no verdict.
    """
    from tensorproof.conformance.verification.command.reports import as_text
    from tensorproof.conformance.verification.command.request import BadRequest, Request
    from tensorproof.conformance.verification.command.supervisor import supervise

    for file in filter(None, (reference_file, kernel_file)):
        _require_readable(os.fspath(file))
    request = Request(
        str(reference_file),
        str(kernel_file or os.fspath(reference_file)),
        input=inputs or [],
        kwarg=kwarg or [],
        set=settings or [],
        keep_sizes=keep_sizes,
        max_elements=max_elements,
        dtype=dtype,
        device=device,
        eval=evaluating,
        precision=precision,
        gradients=gradients,
        gradient=split_names(gradient),
        grad_output=grad_output or [],
        axes=axes,
        sizes=sizes or [],
        fixed=split_names(fixed),
        mutates=split_names(mutates),
        nondeterministic=nondeterministic,
        case=split_names(case),
        skip=split_names(skip),
        # A file is read once and here, since it may be a pipe.
        waive=[f"{each.pattern} # {each.reason or ''}".strip() for each in waivers_of(waive)],
        seed=seed,
        timeout=timeout,
    )
    try:
        request.check()
        if importlib.util.find_spec("torch") is None:
            raise BadRequest(f"verify needs torch: {install_hint('verify')}")
        with _progress() as on_stage:
            report = supervise(request, on_stage, lambda text: err.print(text, soft_wrap=True))
    except BadRequest as error:
        raise UsageError(str(error)) from None
    except OSError as error:  # Its usual status would read as the kernel's failure.
        raise UsageError(f"cannot run a worker: {error}") from None
    try:
        write_files(_files(report, json, junit, html, script))
    finally:
        out.print(as_text(report), soft_wrap=True)
    if script and not report["failure"]:
        err.print(f"There is no failure, so {script} was not written.", soft_wrap=True)
    elif report["failure"] and not (script or html or json):
        err.print("For a script that shows it, add --script FILE or --html FILE.", soft_wrap=True)
    raise typer.Exit(_STATUSES[report["verdict"]])


def _require_readable(path: str) -> None:
    if not os.path.isfile(path):
        raise UsageError(f"{path} is a folder" if os.path.isdir(path) else f"{path} is no file")
    if not os.access(path, os.R_OK):
        raise UsageError(f"no permission to read {path}")


def _files(
    report: "Json", json: Path | None, junit: Path | None, html: Path | None, script: Path | None
) -> dict[Path, str]:
    from tensorproof.conformance.verification.command.junit import verification_as_junit
    from tensorproof.conformance.verification.command.page import verification_as_html

    forms = ((json, as_json), (junit, verification_as_junit), (html, verification_as_html))
    files = {path: render(report) for path, render in forms if path is not None}
    if script is not None and report["failure"]:
        files[script] = sealed(report["failure"]["script"])
    return files


@contextmanager
def _progress() -> Iterator[Callable[["Stage", int], None]]:
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from tensorproof.conformance.reports.display import counted
    from tensorproof.text import printable

    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as shown:
        task = shown.add_task("")

        def show(stage: "Stage", judged: int) -> None:
            doing = "seeking the cause and a small case" if stage.is_diagnosis else stage.doing
            done = f"{counted(judged, 'case')} judged; " if judged else ""
            shown.update(task, description=printable(done + doing))

        yield show
