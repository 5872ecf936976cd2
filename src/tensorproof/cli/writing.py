"""What `generate` and `chat` share: the options of a generation, its printing and its figures."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, cast

import typer

from tensorproof.cli.common import err
from tensorproof.cli.model_options import load_model, read_input, usage_errors, write_text
from tensorproof.cli.prompt_files import read_object, read_tools

if TYPE_CHECKING:
    from tensorproof.models import Completion, Generation, Model, Options, TokenLogprob

TemperatureOption = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopKOption = Annotated[int | None, typer.Option(help="Draw among this many tokens.")]
TopPOption = Annotated[
    float, typer.Option(help="Draw among the fewest tokens that hold this probability.")
]
MinPOption = Annotated[
    float, typer.Option(help="Draw among tokens that have this share of the top probability.")
]
RepetitionOption = Annotated[
    float, typer.Option(help="Above 1, makes tokens of the prompt and the text less likely.")
]
PresenceOption = Annotated[
    float, typer.Option(help="Subtracted from the logit of each token that was written.")
]
FrequencyOption = Annotated[
    float, typer.Option(help="Subtracted for each time that a token was written.")
]
BiasOption = Annotated[
    list[str] | None,
    typer.Option(metavar="ID=BIAS", help="Added to a logit; -inf bans it. May be repeated."),
]
CheckpointSamplingOption = Annotated[
    bool,
    typer.Option(
        "--checkpoint-sampling", help="Take the checkpoint's own settings. Those given here win."
    ),
]
EosOption = Annotated[
    list[int] | None,
    typer.Option(
        metavar="ID", help="End at this token. May be repeated.", show_default="the model's"
    ),
]
IgnoreEosOption = Annotated[
    bool, typer.Option("--ignore-eos", help="Go on past the end-of-text tokens.")
]
SpecialOption = Annotated[
    bool | None,
    typer.Option(
        "--skip-special-tokens/--keep-special-tokens",
        help="Whether the text leaves special tokens out.",
        show_default="kept only in tool calls and around reasoning",
    ),
]
LogprobsOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="Give each token's log-probability, with N alternatives."),
]
VariablesOption = Annotated[
    str | None,
    typer.Option(
        metavar="JSON", help='Variables for the chat template, as {"enable_thinking": false}.'
    ),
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
LookupOption = Annotated[
    bool,
    typer.Option(
        "--prompt-lookup", help="Guess tokens from the text so far: quicker to copy and edit."
    ),
]
DraftOption = Annotated[
    str | None,
    typer.Option(
        "--draft", metavar="MODEL", help="Guess tokens with a smaller model of the same vocabulary."
    ),
]


def _read_bias(arguments: Sequence[str]) -> dict[str, object]:
    pairs: list[tuple[str, object]] = []
    for argument in arguments:
        if argument.lstrip().startswith("{"):
            pairs += read_object(argument, "--logit-bias", "a bias is").items()
            continue
        token, _, bias = argument.partition("=")
        try:
            pairs.append((token.strip(), float(bias)))
        except ValueError:
            raise ValueError(f"--logit-bias takes ID=BIAS, as in 13=-5, not {argument!r}") from None
    if len(biases := dict(pairs)) < len(pairs):
        raise ValueError("--logit-bias has an id twice")
    return biases


_READERS: dict[str, Any] = {
    "json_schema": lambda given: read_object(given, "the schema", "a schema is"),
    "grammar": lambda given: read_input(Path(given)),
    "logit_bias": _read_bias,
    "tools": read_tools,
    "chat_template_kwargs": lambda given: read_object(
        given, "--chat-template-kwargs", "variables are"
    ),
}


def options_in(context: typer.Context) -> "Options":
    """Those of `Options` that the command was given, checked before any model is loaded."""
    from tensorproof.models.generation.options import Options, Request

    options = {
        name: context.params[name]
        for name in Options.__annotations__
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    }
    with usage_errors():
        options |= {name: read(options[name]) for name, read in _READERS.items() if name in options}
        if context.params["ignore_eos"] and options.setdefault("eos_token_id", []):
            raise ValueError("give --eos-token-id or --ignore-eos, not both")
        checked = cast(Options, options)
        Request.of(checked)
    return checked


def with_own_settings(model: "Model", options: "Options") -> "Options":
    """For --checkpoint-sampling. It says which were taken."""
    settings = model.sampling_settings(**options)
    taken = [
        f"{name} of {len(value)} tokens" if isinstance(value, dict) else f"{name} {value!r}"
        for name, value in settings.items()
        if name not in options
    ]
    err.print(f"From the checkpoint: {', '.join(taken) or 'nothing'}", soft_wrap=True)
    return settings


def with_draft(model: "Model", options: "Options", draft: str | None) -> "Options":
    """Its guesses are all checked, so it loses nothing by the fastest precision."""
    if draft is None:
        return options
    return options | {"draft": load_model(draft, model.device, None, "fastest", None)}


def print_generation(generation: "Generation", as_ids: bool = False) -> None:
    """As it is written. But a pipe gets what follows a grammar whole, or not at all."""
    if generation._row.constraint and not sys.stdout.isatty():
        write_text("".join(generation) + "\n")
        return
    try:
        for token, piece in generation.by_token():
            if as_ids:
                piece = f"{',' * (len(generation.tokens) > 1)}{token}"
            if piece:
                write_text(piece)
    finally:
        if generation.text or not generation._failed:
            write_text("\n")


def show_logprobs(written: "Generation") -> None:
    """A line for each token, on standard error."""
    for entry in (*(written.prompt_logprobs or ()), *(written.logprobs or ())):
        own = "" if entry.logprob is None else f"{entry.logprob:.4f}"
        top = ", ".join(f"{each.token} {each.text!r} {each.logprob:.4f}" for each in entry.top)
        err.print(f"{entry.token:>7} {entry.text!r:<18} {own:>9}  {top}".rstrip(), soft_wrap=True)


def _as_json(entry: "TokenLogprob") -> dict[str, object]:
    return entry._asdict() | {"top": [each._asdict() for each in entry.top]}


def logprobs_of(written: "Generation | Completion") -> dict[str, object]:
    """Those that were asked for, as JSON."""
    lists = {"logprobs": written.logprobs, "prompt_logprobs": written.prompt_logprobs}
    return {name: list(map(_as_json, found)) for name, found in lists.items() if found is not None}


def details_of(written: "Generation | Completion") -> dict[str, object]:
    return {"tokens": written.tokens, "stop_reason": written.stop_reason} | logprobs_of(written)


class Figures(TypedDict):
    prompt_tokens: int
    new_tokens: int
    stop_reason: str | None
    prefill_seconds: float
    decode_seconds: float
    decode_tokens_per_second: float | None
    guesses: int
    right_guesses: int


def figures_of(generation: "Generation") -> Figures:
    decoded = len(generation.tokens) - generation._tokens_by_prefill
    return {
        "prompt_tokens": len(generation.prompt_tokens),
        "new_tokens": len(generation.tokens),
        "stop_reason": generation.stop_reason,
        "prefill_seconds": generation.prefill_seconds,
        "decode_seconds": generation.decode_seconds,
        "decode_tokens_per_second": decoded / generation.decode_seconds if decoded > 0 else None,
        "guesses": generation.guesses,
        "right_guesses": generation.right_guesses,
    }


def show_rate(figures: Figures, device: str, advice: str) -> None:
    read = f"{figures['prompt_tokens']} read in {figures['prefill_seconds']:.2f} s"
    written = f"{figures['new_tokens']} written"
    if rate := figures["decode_tokens_per_second"]:
        written += f" at {rate:.1f} a second"
    if figures["guesses"]:
        written += f", {figures['right_guesses']} of {figures['guesses']} guesses right"
    err.print(f"Tokens on {device}: {read}, {written}{advice}", soft_wrap=True)
