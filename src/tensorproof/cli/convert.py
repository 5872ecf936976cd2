"""`tensorproof convert`: write a model again, quantized or in another dtype."""

from pathlib import Path
from typing import Annotated

import typer

from tensorproof.cli.common import DeviceOption, UsageError, choose_device, err
from tensorproof.cli.common import out as results
from tensorproof.cli.model_options import ModelArgument, usage_errors
from tensorproof.cli.outputs import vacant_folder


def convert(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="DIR|FILE.gguf", help="The new folder or file.")],
    bits: Annotated[
        int | None, typer.Option(metavar="4|8", help="Quantize the matrices to this many bits.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="T", help="The dtype of all else.", show_default="as stored"),
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Write a model to a new folder or GGUF file, with 4- or 8-bit weights or in another dtype."""
    from rich import filesize
    from rich.progress import Progress

    from tensorproof import models
    from tensorproof.models.loading import float_dtype
    from tensorproof.nn.quantizer import BITS

    # Before a download, which can take minutes.
    if bits is not None and bits not in BITS:
        raise UsageError(f"--bits is 4 or 8, not {bits}; for 16 bits use --dtype")
    with usage_errors():
        floats = float_dtype("--dtype", dtype)
    out = vacant_folder(out)
    device = choose_device(device)

    with Progress(console=err, transient=True, disable=not err.is_terminal) as shown:
        task = shown.add_task("Converting", total=None)
        models.convert(
            model,
            out,
            bits=bits,
            dtype=floats,
            device=device,
            progress=lambda done, total: shown.update(task, completed=done, total=total),
        )
    size = sum(file.stat().st_size for file in (out, *out.rglob("*")) if file.is_file())
    results.print(f"Wrote {out}: {filesize.decimal(size)}", soft_wrap=True)
