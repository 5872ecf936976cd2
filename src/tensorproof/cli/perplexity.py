"""`tensorproof perplexity`: how well a model predicts a text."""

import math
import time
from pathlib import Path
from typing import Annotated

import typer

from tensorproof.cli import model_options as shared
from tensorproof.cli.common import DeviceOption, JsonOption, err, out, write_json


def perplexity(
    model: shared.ModelArgument,
    file: Annotated[Path, typer.Argument(help="UTF-8 text, or - for standard input.")],
    window: Annotated[
        int | None,
        typer.Option(help="The tokens read at a time.", show_default="the context, up to 2048"),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(help="The tokens from one window to the next.", show_default="the window"),
    ] = None,
    lines: Annotated[bool, typer.Option("--lines", help="Each line is a document.")] = False,
    dtype: shared.DtypeOption = None,
    compute: shared.ComputeOption = None,
    adapter: shared.AdapterOption = None,
    device: DeviceOption = "auto",
    json: JsonOption = None,
) -> None:
    """Measure how well a model predicts a text. Lower is better."""
    from rich.progress import Progress

    from tensorproof.models.generation.perplexity import check_windows

    with shared.usage_errors():
        check_windows(window, stride)
    text = shared.read_input(file)
    if not text.strip():
        raise ValueError(f"{file} holds no text")
    loaded = shared.load_model(model, device, dtype, compute, adapter)

    start = time.perf_counter()
    with Progress(console=err, transient=True, disable=not err.is_terminal) as shown:
        task = shown.add_task("Scoring", total=None)

        def progress(done: int, total: int) -> None:
            shown.update(task, completed=done, total=total)

        score = loaded._generator.score(text, window, stride, lines, progress=progress)
    seconds = time.perf_counter() - start
    out.print(
        f"Perplexity {score.perplexity:.4f} (loss {score.loss:.4f}) over {score.tokens:,} tokens",
        soft_wrap=True,
    )
    if json is not None:
        report = {"format": 1, "model": model, "device": loaded.device, "file": str(file)}
        value = score.perplexity if math.isfinite(score.perplexity) else None
        write_json(json, report | {"perplexity": value, **score._asdict(), "seconds": seconds})
