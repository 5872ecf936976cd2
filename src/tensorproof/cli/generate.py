"""`tensorproof generate`: continue a prompt with a GPT checkpoint."""

import sys
import time
from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorproof.cli import model_options as shared
from tensorproof.cli import profiling, writing
from tensorproof.cli.common import DeviceOption, JsonOption, UsageError, err, write_json

if TYPE_CHECKING:
    from tensorproof.models import Model
    from tensorproof.models.generation.options import Options

Results = dict[str, object]


def _continue_one(model: "Model", prompt: str, options: "Options") -> Results:
    generation = model.stream(prompt, **options)
    # A reader wants the whole sentence, and a pipe only the result.
    if sys.stdout.isatty():
        shared.write_text(prompt)
    writing.print_generation(generation)

    figures = writing.figures_of(generation)
    if generation.stop_reason == "context":
        err.print(f"Stopped: the model's context of {model.context} tokens is full.")
    read = f"{figures['prompt_tokens']} read in {figures['prefill_seconds']:.2f} s"
    written = f"{figures['new_tokens']} written"
    if rate := figures["decode_tokens_per_second"]:
        written += f" at {rate:.1f} a second"
    err.print(f"Tokens on {model.device}: {read}, {written}", soft_wrap=True)
    return {"text": generation.text} | figures


def _continue_each(
    model: "Model", lines: dict[int, str], options: "Options", report: Callable[[Results], None]
) -> None:
    """Prints in the file's order. However it ends, what was finished is printed and reported."""
    from tensorproof.models.generation.options import Request

    numbers, prompts = list(lines), list(lines.values())
    outcomes: dict[int, str | ValueError] = {}
    printed = 0

    def print_next() -> None:
        nonlocal printed
        prompt, text = prompts[printed], outcomes.get(printed)
        printed += 1
        if isinstance(text, str):
            shared.write_text(dumps({"prompt": prompt, "text": text}, ensure_ascii=False) + "\n")

    start = time.perf_counter()
    try:
        for i, outcome in model._generator.continuations(prompts, Request.of(options)):
            outcomes[i] = outcome
            if isinstance(outcome, ValueError):
                err.print(f"tensorproof: --batch, line {numbers[i]}: {outcome}", soft_wrap=True)
            while printed in outcomes:
                print_next()
    finally:
        seconds = time.perf_counter() - start
        ordered = [outcomes.get(i) for i in range(len(prompts))]
        texts = [outcome if isinstance(outcome, str) else None for outcome in ordered]
        errors = [
            {"line": number, "error": str(outcome or "it was not finished")}
            for number, outcome in zip(numbers, ordered, strict=True)
            if not isinstance(outcome, str)
        ]
        try:
            while printed < len(prompts):
                print_next()
        finally:
            report({"texts": texts, "errors": errors, "seconds": seconds})
        count = f"{len(prompts) - len(errors)} of {len(prompts)}" if errors else len(prompts)
        err.print(f"Prompts on {model.device}: {count} continued in {seconds:.2f} s")
    if errors:
        raise typer.Exit(1)


def generate(
    context: typer.Context,
    model: shared.ModelArgument,
    prompt: shared.PromptOption = None,
    prompt_file: shared.PromptFileOption = None,
    batch: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Continue each line of a file, and print JSON lines."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=0, help="The most new tokens.", show_default="128, or 1024 under a constraint"
        ),
    ] = None,
    temperature: writing.TemperatureOption = 1.0,
    top_k: writing.TopKOption = None,
    top_p: writing.TopPOption = 1.0,
    seed: writing.SeedOption = None,
    stop: writing.StopOption = None,
    json_schema: writing.SchemaOption = None,
    free_whitespace: writing.WhitespaceOption = False,
    regex: writing.RegexOption = None,
    grammar: writing.GrammarOption = None,
    dtype: shared.DtypeOption = None,
    compute: shared.ComputeOption = None,
    cache_dtype: shared.CacheDtypeOption = None,
    adapter: shared.AdapterOption = None,
    device: DeviceOption = "auto",
    json: JsonOption = None,
    profile: profiling.ProfileOption = False,
    profile_by: profiling.ProfileByOption = None,
    profile_trace: profiling.ProfileTraceOption = None,
) -> None:
    """Continue a prompt, and print the new text as it is written."""
    options, profiler = writing.options_in(context), profiling.Profiling(context)
    text = shared.read_prompt(prompt, prompt_file)
    prompts = {}
    if batch is not None:
        if prompt is not None or prompt_file is not None:
            raise UsageError("--batch holds the prompts, so leave out --prompt and --prompt-file")
        lines = enumerate(shared.read_input(batch).split("\n"), 1)
        prompts = {number: line for number, line in lines if line.strip()}
        if not prompts:
            raise ValueError(f"{batch} holds no prompt")

    loaded = shared.load_model(model, device, dtype, compute, adapter, cache_dtype)

    def report(results: Results) -> None:
        if json is not None:
            write_json(json, {"format": 1, "model": model, "device": loaded.device} | results)

    with profiler.reported():
        profiler.start()
        if prompts:
            _continue_each(loaded, prompts, options, report)
        else:
            report(_continue_one(loaded, text, options))
