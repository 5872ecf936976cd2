"""`tensorproof generate`: continue a prompt with a GPT checkpoint."""

import sys
import time
from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from tensorproof.cli import model_options as shared
from tensorproof.cli import profiling, prompt_files, writing
from tensorproof.cli.common import DeviceOption, JsonOption, UsageError, err, write_json
from tensorproof.cli.outputs import is_report_due
from tensorproof.cli.prompt_files import Entry

if TYPE_CHECKING:
    from tensorproof.models import Completion, Model, Options
    from tensorproof.models.generation.prompts import Prompt

Results = dict[str, object]


def _continue_one(
    model: "Model", prompt: "Prompt", options: "Options", compute: str | None
) -> Results:
    generation = model.stream(prompt, **options)
    # A reader wants the whole sentence, and a pipe only the result.
    if sys.stdout.isatty() and isinstance(prompt, str):
        shared.write_text(prompt)
    writing.print_generation(generation, as_ids=model.tokenizer is None)
    if not is_report_due():
        writing.show_logprobs(generation)

    figures = writing.figures_of(generation)
    if generation.stop_reason == "context":
        err.print(f"Stopped: the model's context of {model.context} tokens is full.")
    writing.show_rate(figures, model.device, shared.speed_advice(model, compute))
    return {"text": generation.text} | figures | writing.details_of(generation)


def _continue_each(
    model: "Model",
    entries: list[Entry],
    flag: str,
    options: "Options",
    report: Callable[[Results], None],
) -> None:
    """Prints in the file's order. However it ends, what was finished is printed and reported."""
    from tensorproof.models.generation.options import Request

    done: dict[int, Completion] = {}
    failures: dict[int, ValueError] = {}
    printed = 0
    details_of = writing.logprobs_of if flag == "--batch" else writing.details_of

    def print_next() -> None:
        nonlocal printed
        prompt, found = entries[printed].prompt, done.get(printed)
        printed += 1
        if found:
            line = {"prompt": prompt, "text": found.text} | details_of(found)
            shared.write_text(dumps(line, ensure_ascii=False) + "\n")

    start = time.perf_counter()
    # In an object, so that a value of the wrong type fails its own line and no other.
    prompts = [p if isinstance(p, str | list | dict) else {"prompt": p} for _, _, p in entries]
    try:
        for i, outcome in model._generator.outcomes(prompts, Request.of(options)):
            if isinstance(outcome, ValueError):
                failures[i] = outcome
                err.print(f"tensorproof: {flag}, {entries[i].place}: {outcome}", soft_wrap=True)
            else:
                done[i] = outcome
            while printed in done or printed in failures:
                print_next()
    finally:
        seconds = time.perf_counter() - start
        ordered = [done.get(i) for i in range(len(entries))]
        errors = [
            {"line": entry.line, "error": str(failures.get(i, "it was not finished"))}
            for i, entry in enumerate(entries)
            if i not in done
        ]
        try:
            while printed < len(entries):
                print_next()
        finally:
            texts = [each and each.text for each in ordered]
            details = [each and writing.details_of(each) for each in ordered]
            report({"texts": texts, "details": details, "errors": errors, "seconds": seconds})
        count = f"{len(done)} of {len(entries)}" if errors else len(entries)
        err.print(f"Prompts on {model.device}: {count} continued in {seconds:.2f} s")
    if errors:
        raise typer.Exit(1)


def _require_one_source(given: dict[str, Any]) -> None:
    def flags(*names: str) -> list[str]:
        return ["--" + name.replace("_", "-") for name in names if given[name] is not None]

    batches = flags("batch", "batch_json")
    sources = batches + flags("prompt", "prompt_file", "prompt_ids", "messages")
    if len(sources) > 1 and batches:
        raise UsageError(f"{sources[0]} holds the prompts, so leave out {sources[1]}")
    if len(sources) > 1:
        raise UsageError(f"give {sources[0]} or {sources[1]}, not both")
    if batches and (given["prompt_lookup"] or given["draft_name"] is not None):
        flag = "--prompt-lookup" if given["prompt_lookup"] else "--draft"
        raise UsageError(
            f"{flag} guesses for one text at a time, so it cannot go with {batches[0]}"
        )
    if (idle := flags("tools", "chat_template_kwargs")) and not flags("messages", "batch_json"):
        raise UsageError(
            f"{idle[0]} is for a chat template, so it needs --messages or --batch-json"
        )


def generate(
    context: typer.Context,
    model: shared.ModelArgument,
    prompt: shared.PromptOption = None,
    prompt_file: shared.PromptFileOption = None,
    prompt_ids: Annotated[
        str | None, typer.Option(metavar="IDS", help="The prompt as token ids: 464,3290.")
    ] = None,
    messages: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Answer this conversation: a file, or the JSON itself."),
    ] = None,
    batch: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Continue each line of a file, and print JSON lines."),
    ] = None,
    batch_json: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Likewise, for JSON lines of conversations or prompts."),
    ] = None,
    tools: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="What an answer may call: a file, or the JSON itself."),
    ] = None,
    chat_template_kwargs: writing.VariablesOption = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="The most new tokens.",
            show_default="128, or 1024 for an answer or under a constraint",
        ),
    ] = None,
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
    prompt_logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="Likewise, for the prompt's tokens.")
    ] = None,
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
    profile: profiling.ProfileOption = False,
    profile_by: profiling.ProfileByOption = None,
    profile_trace: profiling.ProfileTraceOption = None,
) -> None:
    """Continue a prompt or answer a conversation, and print the new text as it is written."""
    _require_one_source(context.params)
    options, profiler = writing.options_in(context), profiling.Profiling(context)
    given: object = shared.read_prompt(prompt, prompt_file)
    entries = []
    if prompt_ids is not None:
        with shared.usage_errors():
            given = prompt_files.read_ids(prompt_ids)
    elif messages is not None:
        given = prompt_files.read_conversation(messages)
    elif batch is not None:
        entries = prompt_files.read_lines(batch)
    elif batch_json is not None:
        entries = prompt_files.read_entries(batch_json)

    loaded = shared.load_model(model, device, dtype, compute, adapter, cache_dtype)
    if checkpoint_sampling:
        options = writing.with_own_settings(loaded, options)
    options = writing.with_draft(loaded, options, draft_name)

    def report(results: Results) -> None:
        if json is not None:
            write_json(json, {"format": 1, "model": model, "device": loaded.device} | results)

    with profiler.reported():
        profiler.start()
        if entries:
            _continue_each(loaded, entries, "--batch" if batch else "--batch-json", options, report)
        else:
            report(_continue_one(loaded, cast("Prompt", given), options, compute))
