"""`tensorproof merge`: add a LoRA adapter to its base's weights."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorproof.cli.common import DeviceOption, choose_device, err
from tensorproof.cli.model_options import ModelArgument, usage_errors
from tensorproof.cli.outputs import vacant_folder
from tensorproof.cli.spellings import errors_in_flags

if TYPE_CHECKING:
    from tensorproof.models.lora.merging import MergeReport


def _names(report: "MergeReport") -> str:
    return " and ".join(sorted(dtype.name for dtype in report.dtypes))


def _choice(report: "MergeReport") -> str:
    line = (
        f"Stored in {_names(report)}, which holds the update with an error of "
        f"{report.error:.1%} of its size."
    )
    return f"{line} The base's own dtype would not." if report.is_widened else line


def _warning(report: "MergeReport") -> str:
    return (
        f"Warning: rounding to {_names(report)} kept {report.kept:.0%} of the adapter's "
        f"update, with an error of {report.error:.0%} of its size. To keep it whole, "
        "leave out --dtype, or run the base with --adapter."
    )


def merge(
    call: typer.Context,
    model: ModelArgument,
    adapter: Annotated[str, typer.Argument(help="A LoRA adapter in PEFT's format.")],
    out: Annotated[Path, typer.Option(metavar="DIR|FILE.gguf", help="The new folder or file.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            help="The weights' dtype, even if it rounds the update away.",
            show_default="as stored, or wider if the update needs it",
        ),
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Add a LoRA adapter to its base's weights, in a dtype that holds the update."""
    from tensorproof import models
    from tensorproof.models.loading import float_dtype

    with usage_errors():
        chosen = float_dtype("--dtype", dtype)
    with errors_in_flags(call):
        report = models.merge(
            model, adapter, vacant_folder(out), dtype=chosen, device=choose_device(device)
        )
    if chosen is None:
        err.print(_choice(report), soft_wrap=True)
    elif not report.is_whole:
        err.print(_warning(report), soft_wrap=True)
