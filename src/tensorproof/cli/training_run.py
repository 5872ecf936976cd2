"""What `train` and `finetune` share: their options, and a run followed on the terminal."""

import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorproof.backends import get_threads, set_threads
from tensorproof.cli.common import UsageError, choose_device, err, out, write_json
from tensorproof.extras import install_hint
from tensorproof.files import replacing
from tensorproof.kernels.devices import why_unusable

if TYPE_CHECKING:
    from tensorproof.models.training.hyperparameters import Hyperparameters
    from tensorproof.models.training.loop import Run
    from tensorproof.models.training.ranks import Ranks
    from tensorproof.models.training.store import Record, Store

ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Continue the run in --out, with its own options.")
]
CHAT_SUFFIXES = (".jsonl", ".ndjson", ".json")


def run_option(help: str, default: object, metavar: str = "N") -> Any:
    """Its value is None unless it is given, so that a resumed run can keep its own."""
    return typer.Option(metavar=metavar, help=f"{help} [default: {default}]")


def open_store(out: Path, resume: bool) -> "Store":
    from tensorproof.models.training.store import Store

    try:
        return Store(out.expanduser(), resume)
    except FileExistsError as error:
        raise UsageError(str(error)) from error


@contextmanager
def launched_ranks() -> Iterator["Ranks"]:
    """This process alone, or all that a launcher started. Of those, one reports a failure."""
    from tensorproof.models.training.launchers import launch
    from tensorproof.models.training.mpi import FailedElsewhereError, MpiRanks
    from tensorproof.models.training.ranks import Ranks

    if (launched := launch()) is None:
        yield Ranks()
        return
    ranks = MpiRanks(launched)
    set_threads(max(1, get_threads() // ranks.sharing_cores))
    try:
        yield ranks
    except FailedElsewhereError:
        ranks.finish()
    except Exception as error:
        if ranks.has_failed_together or isinstance(error, typer.Exit):
            ranks.finish()
        raise
    else:
        ranks.finish()


def device_of_rank(name: str, ranks: "Ranks") -> str:
    """The ranks on one machine take its GPUs in turn, unless one is named by its number."""
    device = choose_device(name)
    if device != "cuda" or ":" in name:
        return device
    place = ranks.index_on_machine
    gpus = next((n for n in range(1, place + 1) if why_unusable(f"cuda:{n}")), place + 1)
    return choose_device(f"cuda:{place % gpus}")


def choose_hyperparameters(
    defaults: "Hyperparameters", options: Mapping[str, Any], store: "Store", ranks: int = 1
) -> "Hyperparameters":
    """The resumed run's or else `defaults`, changed by the options that are not None.

    `accumulate` is given for each rank. A resumed run keeps its total, on any number of ranks.
    """
    given = {f.name: options[f.name] for f in fields(defaults) if options.get(f.name) is not None}
    if "accumulate" in given or not store.saved:
        given["accumulate"] = given.get("accumulate", defaults.accumulate) * ranks
    try:
        return replace(store.saved.hyper if store.saved else defaults, **given)
    except ValueError as error:
        raise UsageError(str(error)) from error


def choose_settings(
    defaults: Mapping[str, Any], options: Mapping[str, Any], store: "Store"
) -> dict[str, Any]:
    """Likewise for the options that shape the model, and so cannot change on the way."""
    given = {name: options[name] for name in defaults if options.get(name) is not None}
    if store.saved is None:
        return {**defaults, **given}
    kept = store.saved.settings
    if not isinstance(kept, dict) or not kept.keys() >= defaults.keys():
        raise ValueError(f"the run in {store.path} was begun by another command")
    for name, value in given.items():
        if value != kept[name]:
            option = "--" + name.replace("_", "-")
            old, new = (",".join(x) if isinstance(x, list) else x for x in (kept[name], value))
            had = f"the default {option}" if old in (None, "") else f"{option} {old}"
            raise UsageError(f"the run in {store.path} has {had}, which cannot become {new}")
    return dict(kept)


@contextmanager
def _stopping_gently(run: "Run") -> Iterator[list[int]]:
    """The first Ctrl-C, SIGTERM or hang-up lets the step end and saves it. A second does not."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    if (on_hang_up := signal.getsignal(signal.SIGHUP)) != signal.SIG_IGN:  # as under nohup
        before[signal.SIGHUP] = on_hang_up
    heard: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def ask(number: int, _: object) -> None:
        run.stop_asked = True
        heard.append(number)
        # A launcher may pass on a signal that its ranks have had from the terminal too.
        # A closed terminal can send two hang-ups.
        if run.trainer.ranks.count == 1 and number != signal.SIGHUP:
            restore()

    for number in before:
        signal.signal(number, ask)
    try:
        yield heard
    finally:
        restore()


def _line(record: "Record") -> str:
    names = {"loss": "loss", "held_out_loss": "held-out loss"}
    return ", ".join(f"{name} {record[key]:.4f}" for key, name in names.items() if key in record)


def _show(run: "Run") -> None:
    from rich.progress import MofNCompleteColumn, Progress, TimeRemainingColumn

    hyper, speaks = run.trainer.hyper, run.trainer.ranks.is_first
    text, bar, *_ = Progress.get_default_columns()
    columns = (text, bar, MofNCompleteColumn(), TimeRemainingColumn())
    is_hidden = not (speaks and err.is_terminal)
    with Progress(
        *columns, console=err, transient=True, disable=is_hidden, refresh_per_second=4
    ) as progress:
        first = run.store.saved.step if run.store.saved else 0
        task = progress.add_task("Training", total=hyper.steps, completed=first)
        for record in run.records():
            if "loss" in record:
                description = f"Loss {record['loss']:.3f}"
                progress.update(task, completed=record["step"], description=description)
            is_due = record["step"] % hyper.evaluate_every == 0 or record["step"] == hyper.steps
            if speaks and is_due and _line(record):
                err.print(f"Step {record['step']}: {_line(record)}", soft_wrap=True)


def _draw(store: "Store") -> None:
    """The run has succeeded, whatever becomes of its picture."""
    from tensorproof.models.training.plot import PLOT_FILE, draw_losses, is_loss_plot

    path = store.path / PLOT_FILE
    try:
        if find_spec("matplotlib") is None:
            raise ImportError(f"it needs matplotlib; {install_hint('plot')}")
        if path.exists() and not is_loss_plot(path):
            raise FileExistsError(f"{path} lacks our mark, and so stays; remove it, and --resume")
        with replacing(path) as draft:
            draw_losses(store.records(), draft)
    except Exception as error:
        err.print(f"No loss plot: {error}", soft_wrap=True)


def follow(run: "Run", json: Path | None = None) -> None:
    """Train to the end, or to Ctrl-C, and say what came of it."""
    trainer, store, speaks = run.trainer, run.store, run.trainer.ranks.is_first
    if speaks and store.saved and store.saved.step <= trainer.hyper.steps:
        err.print(f"Resuming after step {store.saved.step} of {trainer.hyper.steps}.")
    elif speaks and store.resume and not store.saved:
        err.print(f"{store.path} has no checkpoint yet, so the run begins anew.", soft_wrap=True)
    began = time.perf_counter()
    with _stopping_gently(run) as heard:
        _show(run)
    seconds = time.perf_counter() - began
    if trainer.steps_taken < trainer.hyper.steps:
        if speaks:
            err.print(f"Stopped and saved after step {trainer.steps_taken}; go on with --resume.")
        raise typer.Exit(128 + (heard[0] if heard else signal.SIGINT))
    if not speaks:
        return
    last = max(store.records(), key=lambda record: record["step"], default={})
    figures = f", {_line(last)}" if _line(last) else ""
    with ExitStack() as afterwards:  # so that each is tried, whichever fails
        afterwards.callback(_draw, store)
        if json is not None:
            report = {"format": 1, "device": trainer.device, "seconds": seconds, **last}
            afterwards.callback(write_json, json, report)
        out.print(f"{store.path}: {trainer.steps_taken} steps{figures}", soft_wrap=True)
