"""What `train` and `finetune` share: their options, and a run followed on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorproof.cli import profiling
from tensorproof.cli.common import UsageError, err, out, write_json
from tensorproof.cli.spellings import errors_in_flags, in_flags

if TYPE_CHECKING:
    from tensorproof.models import TrainingProgress, TrainingResult

ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Continue the run in --out, with its own options.")
]


def run_option(help: str, default: object, metavar: str = "N", flag: str | None = None) -> Any:
    """Its value is None unless it is given, so that a resumed run can keep its own."""
    flags = [flag] if flag else []
    return typer.Option(*flags, metavar=metavar, help=f"{help} [default: {default}]")


@contextmanager
def _progress_bar() -> Iterator[Callable[["TrainingProgress"], None]]:
    """It appears with the first step, since a download before that has a bar of its own."""
    from rich.progress import MofNCompleteColumn, Progress, TimeRemainingColumn

    text, bar, *_ = Progress.get_default_columns()
    columns = (text, bar, MofNCompleteColumn(), TimeRemainingColumn())
    shown = Progress(
        *columns, console=err, transient=True, disable=not err.is_terminal, refresh_per_second=4
    )
    with ExitStack() as stack:

        def show(now: "TrainingProgress") -> None:
            if not shown.task_ids:
                stack.enter_context(shown).add_task("Training", total=now.steps, completed=now.step)
            if now.loss is not None:
                description = f"Loss {now.loss:.3f}"
                shown.update(shown.task_ids[0], completed=now.step, description=description)

        yield show


def follow(run: Callable[..., "TrainingResult"], call: typer.Context, json: Path | None) -> None:
    """Call `run` with the command's parameters, and say what came of it."""
    profiler = profiling.Profiling(call)
    with profiler.reported():
        _follow(run, call, json, profiler)


def _follow(
    run: Callable[..., "TrainingResult"],
    call: typer.Context,
    json: Path | None,
    profiler: profiling.Profiling,
) -> None:
    from tensorproof.models import TrainingInterrupted
    from tensorproof.models.training.mpi import FailedElsewhereError
    from tensorproof.models.training.options import OptionError
    from tensorproof.models.training.running import RESUMING

    def say(line: str) -> None:
        err.print(in_flags(line, call), soft_wrap=True)
        if line.startswith(RESUMING):  # It makes no progress until its first step is over.
            profiler.start()

    def note(now: "TrainingProgress") -> None:
        """Reading the data and drawing the plot would drown a short run's steps."""
        profiler.start()
        show(now)
        if now.step == now.steps:
            profiler.stop()

    ours = ("json", *profiling.PARAMETERS)
    options = {name: value for name, value in call.params.items() if name not in ours}
    with errors_in_flags(call):
        try:
            with _progress_bar() as show:
                result = run(**options, progress=note, report=say)
        except OptionError as error:
            raise UsageError(in_flags(str(error), call)) from error
        except FailedElsewhereError:  # That rank says why, and its status is the job's.
            return
        except TrainingInterrupted as stop:
            if stop.result.rank == 0:
                say(str(stop))
            raise typer.Exit(128 + stop.signal) from None
    if result.rank:
        return
    try:
        out.print(str(result), soft_wrap=True)
    finally:
        if json is not None:
            figures = {"device": result.device, "seconds": result.seconds, **result.record}
            write_json(json, {"format": 1, **figures})
