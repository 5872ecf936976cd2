"""`tensorproof generate`: continue a prompt with a GPT checkpoint."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorproof.cli.common import (
    DeviceOption,
    JsonOption,
    UsageError,
    choose_device,
    err,
    write_json,
)

if TYPE_CHECKING:
    from tensorproof.models import Generation


def _write(text: str) -> None:
    """Always UTF-8: a model may write any character, whatever the locale can spell."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _figures(generation: "Generation") -> dict[str, Any]:
    # The first token comes out of the prefill.
    decoded = len(generation.tokens) - 1
    return {
        "prompt_tokens": len(generation.prompt_tokens),
        "new_tokens": len(generation.tokens),
        "stop_reason": generation.stop_reason,
        "prefill_seconds": generation.prefill_seconds,
        "decode_seconds": generation.decode_seconds,
        "decode_tokens_per_second": decoded / generation.decode_seconds if decoded > 0 else None,
    }


def _rate_line(figures: dict[str, Any], device: str) -> str:
    read = f"{figures['prompt_tokens']} read in {figures['prefill_seconds']:.2f} s"
    written = f"{figures['new_tokens']} written"
    if rate := figures["decode_tokens_per_second"]:
        written += f" at {rate:.1f} a second"
    return f"Tokens on {device}: {read}, {written}"


def generate(
    model: Annotated[
        str, typer.Argument(help="A checkpoint's folder, or its name on the Hugging Face Hub.")
    ],
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    max_tokens: Annotated[int, typer.Option(min=0, help="The most new tokens.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(help="Draw among this many tokens.")] = None,
    top_p: Annotated[
        float, typer.Option(help="Draw among the fewest tokens that hold this probability.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeat.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The weights' dtype.", show_default="as stored")
    ] = None,
    compute: Annotated[
        str | None,
        typer.Option(help="The dtype that enters the linear layers.", show_default="float32"),
    ] = None,
    device: DeviceOption = "auto",
    json: JsonOption = None,
) -> None:
    """Continue a prompt, and print the new text as it is written."""
    from tensorproof.models import load
    from tensorproof.models.loading import compute_dtype, float_dtype
    from tensorproof.models.sampling import check_settings

    # Before a download or a load, which can take minutes.
    try:
        check_settings(temperature, top_k, top_p, seed)
        dtypes = float_dtype("dtype", dtype), compute_dtype(compute)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error

    loaded = load(model, choose_device(device), *dtypes)
    generation = loaded.stream(
        prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    # A reader wants the whole sentence, and a pipe only the result.
    if sys.stdout.isatty():
        _write(prompt)
    pieces = []
    for piece in generation:
        _write(piece)
        pieces.append(piece)
    _write("\n")

    figures = _figures(generation)
    if generation.stop_reason == "context":
        err.print(f"Stopped: the model's context of {loaded.context} tokens is full.")
    err.print(_rate_line(figures, loaded.device), soft_wrap=True)
    if json is not None:
        report = {"format": 1, "model": model, "device": loaded.device, "text": "".join(pieces)}
        write_json(json, report | figures)
