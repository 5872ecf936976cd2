"""`tensorproof bench`: time the ops, a model or a training step beside their peers."""

import math
import os
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorproof.backends import host
from tensorproof.cli.common import (
    DeviceOption,
    JsonOption,
    UsageError,
    choose_device,
    err,
    file_option,
    out,
    split_names,
    write_files,
    write_json,
)
from tensorproof.cli.interrupts import unwinding_on_sigterm
from tensorproof.cli.model_options import ComputeOption, usage_errors
from tensorproof.extras import install_hint

if TYPE_CHECKING:
    from tensorproof.bench.ops.libraries import Ours, Torch
    from tensorproof.bench.ops.shapes import Asked
    from tensorproof.bench.report import Report
    from tensorproof.kernels.dtypes import DType

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Shapes(StrEnum):
    STANDARD = "standard"
    OTHER = "other"
    GPU = "gpu"
    AWKWARD = "awkward"
    FLOAT64 = "float64"
    CHAINS = "chains"
    ALL = "all"


def _ours(device: str, threads: int | None) -> "Ours":
    from tensorproof.backends import set_threads
    from tensorproof.bench.ops.libraries import Ours

    ours = Ours(choose_device(device))
    if threads is not None:
        set_threads(threads)
    return ours


def _torch_beside(ours: "Ours", threads: int | None, *modules: str) -> "Torch | None":
    from tensorproof.bench.ops.libraries import Torch, is_installed

    if not is_installed(*modules):
        remedy = f"For the comparison: pip install {' '.join(modules)}"
    elif (torch := Torch(threads, ours.torch_device)).is_available():
        return torch
    else:
        remedy = f"torch {torch.describe()['version']} cannot use {ours.torch_device} here."
    err.print(f"Timing without PyTorch. {remedy}", soft_wrap=True)
    return None


def _shape_set(text: str) -> Shapes:
    if text not in tuple(Shapes):
        raise typer.BadParameter(
            f"{text!r} is not one of {', '.join(Shapes)}. "
            "For shapes of your own, use --shape or --shape-file."
        )
    return Shapes(text)


def _asked(texts: list[str], file: Path | None) -> "list[Asked]":
    from tensorproof.bench.ops.shape_file import read_shapes
    from tensorproof.bench.ops.shapes import parse

    asked = []
    for text in texts:
        try:
            asked += parse(text)
        except ValueError as error:
            hint = "; for a file, use --shape-file" if os.path.isfile(text) else ""
            raise UsageError(f"{error}{hint}") from None
    try:
        return asked + (read_shapes(file) if file else [])
    except ValueError as error:
        raise UsageError(str(error)) from None


def _list_ops(ops: list[str]) -> None:
    from tensorproof.bench.ops.catalog import CATALOG, EVERY_OP, NO_COUNTERPART, entry_of
    from tensorproof.bench.ops.tables import listing

    is_whole = not ops or EVERY_OP in ops
    try:
        lines = list(listing([entry_of(op) for op in (CATALOG if is_whole else ops)]))
    except ValueError as error:
        raise UsageError(str(error)) from None
    if is_whole:
        lines += (f"{op}\n  has no counterpart: {why}" for op, why in NO_COUNTERPART.items())
    out.print("\n".join(lines), soft_wrap=True)


def _bench_ops(
    device: str,
    threads: int | None,
    shapes: Shapes | None,
    ops: list[str],
    dtypes: list[str],
    asked: "list[Asked]",
    axes: list[str],
    named_rows: list[str],
    deadline: float,
) -> "Report":
    from rich.progress import track

    from tensorproof.bench.ops.libraries import BareMlx
    from tensorproof.bench.ops.runner import run_ops
    from tensorproof.bench.ops.selection import matching, select

    ours = _ours(device, threads)
    try:
        selection = select(ops, dtypes, asked, axes, shapes, on_gpu=ours.is_gpu)
        rows = matching(selection.rows, named_rows)
    except ValueError as error:
        raise UsageError(str(error)) from error
    for problem in selection.left_out:
        err.print(f"Left out: {problem}", soft_wrap=True)
    peer = _torch_beside(ours, threads, "torch")
    bare = BareMlx(on_gpu=ours.is_gpu) if ours.is_lazy else None
    # No refresh thread: it would take the interpreter's lock from the calls being timed.
    progress = track(
        rows, "Timing", auto_refresh=False, console=err, transient=True, disable=not err.is_terminal
    )
    return run_ops(progress, ours, peer, bare, deadline)


def _draw(report: "Report", path: Path) -> None:
    from tensorproof.bench.ops.libraries import is_installed

    if not is_installed("matplotlib"):
        err.print(f"Drew no plot. For one, {install_hint('plot')}", soft_wrap=True)
        return
    from tensorproof.bench.plot import picture_of

    if picture := picture_of(report, path.suffix[1:].lower()):
        write_files({path: picture})
    else:
        err.print("Drew no plot: no row was timed beside a peer.")


def _one_dtype(dtypes: list[str], beside: str) -> "DType | None":
    from tensorproof.models.loading import float_dtype

    if len(dtypes) > 1:
        raise UsageError(f"{beside} takes one --dtype")
    with usage_errors():
        return float_dtype("--dtype", dtypes[0] if dtypes else None)


@unwinding_on_sigterm()  # It keeps copies of the model in a temporary folder.
def _bench_model(
    device: str,
    threads: int | None,
    model: str,
    dtypes: list[str],
    compute: str | None,
    bits: int | None,
    context: int | None,
    compiled: bool,
    plugins: tuple[str, ...],
) -> "Report":
    from tensorproof.bench.models.decoding import LONG_CONTEXT, ModelJob, run_decoding
    from tensorproof.models.loading import compute_dtype

    dtype = _one_dtype(dtypes, "--model")
    if bits not in (None, 4, 8):
        raise UsageError(f"--bits is 4 or 8, not {bits}; for 16 bits use --dtype")
    with usage_errors():
        entering = compute_dtype(compute)
    ours = _ours(device, threads)
    has_peer = _torch_beside(ours, threads, "torch", "transformers") is not None
    err.print(f"Timing {model}")
    threads, context = threads or host.usable_cores(), context or LONG_CONTEXT
    job = ModelJob(model, threads, dtype, entering, bits, has_peer, compiled, context, plugins)
    return run_decoding(job, ours)


def _bench_training(
    device: str, threads: int | None, dtypes: list[str], shapes: Shapes | None, compiled: bool
) -> "Report":
    from tensorproof.bench.models.training import run_training
    from tensorproof.kernels.dtypes import float32, float64

    compute = _one_dtype(dtypes, "--train") or float32
    if compute is float64 or shapes not in (None, Shapes.STANDARD, Shapes.GPU):
        raise UsageError("--train takes float32 or a 16-bit --dtype, and standard or gpu --shapes")
    ours = _ours(device, threads)
    is_large = ours.is_gpu if shapes is None else shapes is Shapes.GPU
    peer = _torch_beside(ours, threads, "torch")
    return run_training(ours, peer, compute, is_large=is_large, compiled=compiled)


def bench(
    call: typer.Context,
    device: DeviceOption = "auto",
    op: Annotated[
        list[str] | None,
        typer.Option(help="These ops, or `every`. Repeat it, or use commas. --list shows them."),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="These dtypes.", show_default="float32, float16 and bfloat16"),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="MxKxN", help="Time --op at this shape. May be repeated."),
    ] = None,
    shape_file: Annotated[
        Path | None,
        typer.Option(
            "--shape-file",
            "--shapes-file",
            metavar="FILE",
            help="Time the shapes in this text, CSV or JSON file, which may name their ops.",
        ),
    ] = None,
    axis: Annotated[
        list[str] | None,
        typer.Option(metavar="N", help="The axis of --op, or as in 0,2 its axes. May be repeated."),
    ] = None,
    list_ops: Annotated[
        bool, typer.Option("--list", help="Show what each op's shape means, and time nothing.")
    ] = False,
    shapes: Annotated[
        Shapes | None,
        typer.Option(
            metavar="SET",
            parser=_shape_set,
            help="standard; other (odd, small and large); gpu; awkward (calls off a model's path); "
            "float64; chains (captured, beside torch.compile); or all.",
            show_default="gpu on a GPU, or else standard",
        ),
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only these rows. Repeat it, or use commas."),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Threads on both sides.", show_default="every core"),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Time this checkpoint's prefill and decoding, and not the ops."),
    ] = None,
    bits: Annotated[
        int | None, typer.Option(metavar="4|8", help="With --model: quantize it first.")
    ] = None,
    compute: ComputeOption = None,
    context: Annotated[
        int | None,
        typer.Option(min=4, help="With --model: the longest context to time.", show_default="2048"),
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Time a training step, and not the ops.")
    ] = False,
    compiled: Annotated[
        bool,
        typer.Option("--compile", help="With --model or --train: time torch.compile too."),
    ] = False,
    max_seconds: Annotated[
        int | None, typer.Option(min=1, metavar="S", help="Start no row after this long.")
    ] = None,
    json: JsonOption = None,
    plot: Annotated[
        Path | None, file_option("--plot", "Also draw the ratios, as .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Time the ops or a training step beside PyTorch, or a model beside its peers."""
    from tensorproof.bench.models.tables import render_decoding, render_training
    from tensorproof.bench.ops.tables import render_ops
    from tensorproof.bench.report import busy_warning

    if list_ops:
        if json or plot:
            raise UsageError("--list times nothing, so it has no --json or --plot to write")
        return _list_ops(split_names(op))
    if (shape or shape_file or axis) and (train or model is not None):
        raise UsageError("--shape, --shape-file and --axis do not go with --model or --train")
    if (shape or shape_file) and shapes:
        raise UsageError("--shapes names a set of ours, so it does not go with shapes of your own")
    if plot is not None and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot: the name {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    started, others_before = time.perf_counter(), host.others_busy_seconds()
    if model is None and (bits or compute or context):
        raise UsageError("--bits, --compute and --context go with --model")
    if train:
        if model is not None or op or max_seconds:
            raise UsageError("--model, --op and --max-seconds do not go with --train")
        report = _bench_training(device, threads, split_names(dtype), shapes, compiled)
        parts = render_training(report)
    elif model is None:
        if compiled:
            raise UsageError("--compile goes with --model or --train")
        deadline = started + (max_seconds or math.inf)
        ops, dtypes, asked = split_names(op), split_names(dtype), _asked(shape or [], shape_file)
        report = _bench_ops(
            device, threads, shapes, ops, dtypes, asked, axis or [], split_names(row), deadline
        )
        parts = render_ops(report)
    elif op or max_seconds or shapes not in (None, Shapes.STANDARD):
        raise UsageError(
            "--op, --shapes and --max-seconds are for op rows, and do not go with --model"
        )
    else:
        dtypes = split_names(dtype)
        plugins = tuple(map(str, call.find_root().params.get("plugin") or ()))
        report = _bench_model(
            device, threads, model, dtypes, compute, bits, context, compiled, plugins
        )
        parts = render_decoding(report)
    for part in parts:
        out.print(part)
    busy_cores = (host.others_busy_seconds() - others_before) / (time.perf_counter() - started)
    report["other_busy_cores"] = max(0.0, round(busy_cores, 2))
    if warning := busy_warning(busy_cores):
        err.print(warning)
    try:
        if json is not None:
            write_json(json, report)
    finally:
        if plot is not None:
            _draw(report, plot)
    if any(row.get("error") for row in report["rows"]):
        raise typer.Exit(1)
