"""What the commands that run a model share: their options, the loading and the printing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorproof.cli.common import UsageError, choose_device
from tensorproof.cli.outputs import is_report_due
from tensorproof.cli.streams import stdout_failure, was_closed
from tensorproof.text import printable

if TYPE_CHECKING:
    from tensorproof.models import Model

ModelArgument = Annotated[
    str,
    typer.Argument(help="A checkpoint's folder, a GGUF file, or a Hub name: NAME[@REVISION]."),
]
DtypeOption = Annotated[
    str | None, typer.Option(metavar="T", help="The weights' dtype.", show_default="as stored")
]
ComputeOption = Annotated[
    str | None,
    typer.Option(
        metavar="T",
        help="The dtype that enters the linear layers: a float, int8 for quantized weights, or "
        "fastest for the quickest here.",
        show_default="float32",
    ),
]
CacheDtypeOption = Annotated[
    str | None,
    typer.Option(
        metavar="T", help="The KV cache's dtype: float16 or bfloat16.", show_default="float32"
    ),
]
AdapterOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="A LoRA adapter in PEFT's format.")
]
PromptOption = Annotated[str | None, typer.Option(metavar="TEXT", help="The text to continue.")]
PromptFileOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Read the prompt from a file, or from standard input: -."),
]


@contextmanager
def usage_errors() -> Iterator[None]:
    """For checking options before a download or a load, which can take minutes."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error


def load_model(
    model: str,
    device: str,
    dtype: str | None,
    compute: str | None,
    adapter: str | None,
    cache_dtype: str | None = None,
) -> "Model":
    from tensorproof.models import load
    from tensorproof.models.loading import float_dtype, kv_cache_dtype
    from tensorproof.models.precision import compute_setting

    with usage_errors():
        dtypes = float_dtype("dtype", dtype), compute_setting(compute)
        kv_cache_dtype(cache_dtype, dtypes[0])
    return load(model, choose_device(device), *dtypes, adapter, cache_dtype=cache_dtype)


def speed_advice(model: "Model", compute: str | None) -> str:
    """The end of a line with the rate, for whoever has left the precision as it is."""
    from tensorproof.models.precision import fastest_compute

    if compute is not None or (fastest := fastest_compute(model._model)) is model.compute:
        return ""
    return f"; --compute fastest would be quicker, with {fastest.name} activations"


def read_input(path: Path) -> str:
    """The text of a file that a command was given. "-" is standard input."""
    from tensorproof.text import read_text

    if str(path) == "-" and was_closed(0):
        raise OSError("cannot read standard input: it is closed")
    # Not /dev/stdin, which cannot be opened if a parent process has made it a socket.
    return read_text("standard input", 0) if str(path) == "-" else read_text(path)


def read_prompt(prompt: str | None, prompt_file: Path | None) -> str:
    if prompt_file is None:
        return prompt or ""
    if prompt is not None:
        raise UsageError("give --prompt or --prompt-file, not both")
    # Editors end the last line whether or not its writer meant to.
    return read_input(prompt_file).removesuffix("\n")


def write_text(text: str) -> None:
    """Print a model's text at once: as UTF-8 in any locale, and on a terminal only as text."""
    sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()
    if stdout_failure() and not is_report_due():
        raise typer.Exit(1)  # Nobody would see the rest.
