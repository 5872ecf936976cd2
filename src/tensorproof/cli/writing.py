"""What `generate` and `chat` share: the options of a generation, its printing and its figures."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict, cast

import typer

from tensorproof.cli.model_options import read_input, usage_errors, write_text

if TYPE_CHECKING:
    from tensorproof.models import Generation
    from tensorproof.models.generation.options import Options

TemperatureOption = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopKOption = Annotated[int | None, typer.Option(help="Draw among this many tokens.")]
TopPOption = Annotated[
    float, typer.Option(help="Draw among the fewest tokens that hold this probability.")
]
SeedOption = Annotated[int | None, typer.Option(help="Makes the draws repeat.")]
StopOption = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. May be repeated.")
]
SchemaOption = Annotated[
    str | None,
    typer.Option(
        "--json-schema",
        "--schema",
        metavar="FILE",
        help="Write JSON that meets this schema: a file, or the JSON itself.",
    ),
]
WhitespaceOption = Annotated[
    bool, typer.Option("--free-whitespace", help="Let the model lay out the JSON.")
]
RegexOption = Annotated[
    str | None, typer.Option(metavar="PATTERN", help="Write text that matches this whole.")
]
GrammarOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Follow this grammar, in Lark or GBNF.")
]


def _read_schema(argument: str) -> dict[str, object]:
    inline = argument.lstrip().startswith("{")
    name = "the schema" if inline else argument
    try:
        schema = json.loads(argument if inline else read_input(Path(argument)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(schema, dict):
        raise ValueError(f"{name} must hold a JSON object, as a schema is")
    return schema


def options_in(context: typer.Context) -> "Options":
    """The command's parameters that `Options` names, checked before any model is loaded."""
    from tensorproof.models.generation.options import Options, Request

    options = {name: context.params[name] for name in Options.__annotations__}
    with usage_errors():
        if options["json_schema"] is not None:
            options["json_schema"] = _read_schema(options["json_schema"])
        if options["grammar"] is not None:
            options["grammar"] = read_input(Path(options["grammar"]))
        checked = cast(Options, options)
        Request.of(checked)
    return checked


def print_generation(generation: "Generation") -> None:
    """As it is written. But a pipe gets what follows a grammar whole, or not at all."""
    if generation._row.constraint and not sys.stdout.isatty():
        write_text("".join(generation) + "\n")
        return
    try:
        for piece in generation:
            write_text(piece)
    finally:
        if generation.text or not generation._failed:
            write_text("\n")


class Figures(TypedDict):
    prompt_tokens: int
    new_tokens: int
    stop_reason: str | None
    prefill_seconds: float
    decode_seconds: float
    decode_tokens_per_second: float | None


def figures_of(generation: "Generation") -> Figures:
    decoded = len(generation.tokens) - generation._tokens_by_prefill
    return {
        "prompt_tokens": len(generation.prompt_tokens),
        "new_tokens": len(generation.tokens),
        "stop_reason": generation.stop_reason,
        "prefill_seconds": generation.prefill_seconds,
        "decode_seconds": generation.decode_seconds,
        "decode_tokens_per_second": decoded / generation.decode_seconds if decoded > 0 else None,
    }
