"""`tensorproof chat`: talk with a model in its own chat template."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from tensorproof.cli import model_options as shared
from tensorproof.cli import writing
from tensorproof.cli.common import DeviceOption, JsonOption, err, write_json
from tensorproof.cli.outputs import is_report_due
from tensorproof.cli.streams import stdout_failure

if TYPE_CHECKING:
    from tensorproof.models import Chat

HELP = (
    "/clear starts again, and /exit or Ctrl-D leaves. Ctrl-C stops an answer. "
    "A line that ends in \\ goes on."
)
_COMMAND = re.compile(r"/[a-z?]+")
_CUT_SHORT = {
    "max_tokens": "The answer was cut short by --max-tokens.",
    "context": "The answer was cut short: it fills the model's context.",
}


def _typed_line(prompt: str) -> str:
    if not sys.stdin.isatty():
        return input()
    if sys.stdout.isatty():
        return input(prompt)
    err.print(prompt, end="")  # The answers go to a file, and the prompts must not.
    return input()


def _messages() -> Iterator[str]:
    """What the user types, as far as the end of the input."""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # Importing it gives `input` editing and a history.

            # Otherwise each line of a pasted text would be sent as a message.
            readline.parse_and_bind("set enable-bracketed-paste on")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    while True:
        lines: list[str] = []
        try:
            while (line := _typed_line("... " if lines else ">>> ")).endswith("\\"):
                lines.append(line[:-1])
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            err.print("\nCtrl-D leaves.")
        except EOFError:
            if sys.stdin.isatty():
                err.print()
            yield "\n".join(lines)
            return
        else:
            yield "\n".join([*lines, line])


def _answer(conversation: "Chat", message: str) -> dict[str, object]:
    dropped = conversation.dropped
    answer = conversation.stream(message)
    try:
        writing.print_generation(answer)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        answer.close()
    if conversation.dropped > dropped:
        err.print(f"To fit the context, the oldest {conversation.dropped} messages are left out.")
    if answer.stop_reason in _CUT_SHORT:
        err.print(_CUT_SHORT[answer.stop_reason])
    if not is_report_due():
        writing.show_logprobs(answer)
    turn: dict[str, object] = {"message": message, "text": answer.text}
    return turn | writing.figures_of(answer) | writing.details_of(answer)


def _converse(conversation: "Chat", turns: list[dict[str, object]]) -> None:
    for message in filter(str.strip, _messages()):
        command = message.strip().lower()
        if command in ("/exit", "/quit", "/bye"):
            return
        if command == "/clear":
            conversation.clear()
            err.print("The conversation is cleared.")
        elif _COMMAND.fullmatch(command):
            unknown = "" if command in ("/help", "/?") else f"There is no command {command}. "
            err.print(unknown + HELP, soft_wrap=True)
        else:
            try:
                turns.append(_answer(conversation, message))
            except ValueError as error:
                # A person can try other words. A script must know that an answer is missing.
                if not sys.stdin.isatty():
                    raise
                err.print(f"tensorproof: {error}", soft_wrap=True)
        if stdout_failure():
            return


def chat(
    context: typer.Context,
    model: shared.ModelArgument,
    system: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The system prompt.", show_default="the template's"),
    ] = None,
    chat_template_kwargs: writing.VariablesOption = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 1024,
    temperature: writing.TemperatureOption = 1.0,
    top_k: writing.TopKOption = None,
    top_p: writing.TopPOption = 1.0,
    min_p: writing.MinPOption = 0.0,
    repetition_penalty: writing.RepetitionOption = 1.0,
    presence_penalty: writing.PresenceOption = 0.0,
    frequency_penalty: writing.FrequencyOption = 0.0,
    logit_bias: writing.BiasOption = None,
    checkpoint_sampling: writing.CheckpointSamplingOption = False,
    seed: writing.SeedOption = None,
    stop: writing.StopOption = None,
    eos_token_id: writing.EosOption = None,
    ignore_eos: writing.IgnoreEosOption = False,
    skip_special_tokens: writing.SpecialOption = None,
    logprobs: writing.LogprobsOption = None,
    json_schema: writing.SchemaOption = None,
    free_whitespace: writing.WhitespaceOption = False,
    regex: writing.RegexOption = None,
    grammar: writing.GrammarOption = None,
    prompt_lookup: writing.LookupOption = False,
    draft_name: writing.DraftOption = None,
    dtype: shared.DtypeOption = None,
    compute: shared.ComputeOption = None,
    cache_dtype: shared.CacheDtypeOption = None,
    adapter: shared.AdapterOption = None,
    device: DeviceOption = "auto",
    json: JsonOption = None,
) -> None:
    """Talk with a model. Each line of standard input is a message, or /clear, /help or /exit."""
    options = writing.options_in(context)
    loaded = shared.load_model(model, device, dtype, compute, adapter, cache_dtype)
    if checkpoint_sampling:
        options = writing.with_own_settings(loaded, options)
    options = writing.with_draft(loaded, options, draft_name)
    conversation = loaded.chat(system, **options)
    if sys.stdin.isatty():
        advice = shared.speed_advice(loaded, compute)
        err.print(f"Chatting with {model} on {loaded.device}{advice}. {HELP}", soft_wrap=True)

    turns: list[dict[str, object]] = []
    try:
        _converse(conversation, turns)
    finally:
        if json is not None:
            write_json(json, {"format": 1, "model": model, "device": loaded.device, "turns": turns})
