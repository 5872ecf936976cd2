"""`tensorproof finetune`: train a LoRA adapter on a text or on conversations."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorproof.cli.common import DeviceOption, JsonOption, UsageError, err, split_names
from tensorproof.cli.model_options import ModelArgument, usage_errors
from tensorproof.cli.training_run import (
    CHAT_SUFFIXES,
    ResumeOption,
    choose_recipe,
    choose_settings,
    device_of_rank,
    follow,
    launched_ranks,
    open_store,
    run_option,
)

if TYPE_CHECKING:
    from tensorproof.models.training.loop import Run
    from tensorproof.models.training.ranks import Ranks
    from tensorproof.models.training.store import Store

CONTEXT = 512


def _settings(file: Path, options: dict[str, Any], store: "Store") -> dict[str, Any]:
    from tensorproof.models.loading import float_dtype
    from tensorproof.models.training.recipe import require_within
    from tensorproof.models.training.vocabulary import FORMATS

    defaults: dict[str, Any] = {
        "format": "chat" if file.suffix.lower() in CHAT_SUFFIXES else "text",
        "held_out": 0.1,
        "context": None,
        "rank": 8,
        "alpha": 2.0 * (options["rank"] or 8),
        "targets": [],
    }
    settings = choose_settings(defaults, options, store)
    if settings["format"] not in FORMATS:
        raise UsageError(f"--format is one of {', '.join(FORMATS)}, not {settings['format']!r}")
    with usage_errors():
        require_within("the share held out", settings["held_out"], 0.0, 0.9)
        require_within("rank", settings["rank"], 1)
        require_within("alpha", settings["alpha"], 1e-6, 1e6)
        # This one may change on the way: a run can need more precision.
        compute = float_dtype("--compute", options["compute"] or settings.get("compute", "float32"))
    return settings | {"compute": str(compute)}


def _prepare(model: str, file: Path, out: Path, options: dict[str, Any], ranks: "Ranks") -> "Run":
    from tensorproof.kernels import float64
    from tensorproof.models.finetuning import RECIPE, NewAdapter, fingerprint, read_corpus
    from tensorproof.models.loading import float_dtype, open_checkpoint
    from tensorproof.models.training.loop import Run
    from tensorproof.models.training.reading import require_enough
    from tensorproof.models.training.recipe import require_within
    from tensorproof.models.training.step import Trainer

    store = open_store(out, options["resume"])
    settings = _settings(file, options, store)
    recipe = choose_recipe(RECIPE, options, store, ranks.count)
    device = device_of_rank(options["device"], ranks)
    if not file.exists():  # before a download, which can take minutes
        raise FileNotFoundError(f"the file {file} does not exist")

    base = open_checkpoint(model)
    if settings["context"] is None:
        settings["context"] = min(CONTEXT, base.config.context)
    with usage_errors():
        require_within("context", settings["context"], 1, base.config.context)
        adapter = NewAdapter(base, settings["rank"], settings["alpha"], settings["targets"])
    corpus = read_corpus(base, file, settings["format"], settings["context"], settings["held_out"])
    require_enough(corpus, recipe, file)
    compute = float_dtype("--compute", settings["compute"])
    gpt = base.load(device, compute if compute is float64 else None, compute)
    if settings.setdefault("base", found := fingerprint(gpt)) != found:
        raise ValueError(f"the run in {store.path} was begun on other weights than {base.name}")

    factors = adapter.initial(recipe.seed, device)
    if ranks.is_first:
        count = sum(factor.size for factor in factors.values())
        rows = f"{len(corpus.training):,} rows to train on and {len(corpus.held_out):,} held out"
        err.print(f"Adapter: {count:,} parameters, on {device}.", soft_wrap=True)
        err.print(f"Read as {settings['format']}: {rows}.", soft_wrap=True)
        if corpus.cut:
            note = f"Lines split to fit --context {settings['context']}: {corpus.cut:,}."
            err.print(note, soft_wrap=True)
    trainer = Trainer(gpt, recipe, factors, adapter.assemble, ranks=ranks)
    return Run(trainer, corpus, store, settings, adapter.export)


def finetune(
    call: typer.Context,
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(help="JSONL with a conversation a line, or UTF-8 text.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new adapter's folder.")],
    resume: ResumeOption = False,
    format: Annotated[
        str | None,
        run_option("chat, text, or lines (a document on each).", "chat for .jsonl, else text", "F"),
    ] = None,
    rank: Annotated[int | None, run_option("The rank of each layer's update.", 8)] = None,
    alpha: Annotated[
        float | None, run_option("The update is scaled by alpha / rank.", "2 x rank", "X")
    ] = None,
    targets: Annotated[
        list[str] | None,
        run_option("The layers to adapt, as in q_proj,v_proj.", "all in the blocks", "NAMES"),
    ] = None,
    context: Annotated[int | None, run_option("The most tokens in a row.", CONTEXT)] = None,
    held_out: Annotated[float | None, run_option("The share to test on.", 0.1, "X")] = None,
    steps: Annotated[int | None, run_option("Steps of AdamW.", 200)] = None,
    batch: Annotated[int | None, run_option("Rows in a batch.", 4)] = None,
    accumulate: Annotated[int | None, run_option("Batches in a step, on each rank.", 1)] = None,
    rate: Annotated[float | None, run_option("The highest learning rate.", 0.0003, "X")] = None,
    warmup: Annotated[int | None, run_option("Steps in which the rate rises.", 10)] = None,
    decay: Annotated[float | None, run_option("Weight decay on the adapter.", 0, "X")] = None,
    clip: Annotated[float | None, run_option("The largest gradient norm, or 0.", 1, "X")] = None,
    compute: Annotated[
        str | None, run_option("The dtype that enters the base's linear layers.", "float32", "T")
    ] = None,
    seed: Annotated[int | None, run_option("Chooses the first factors and the batches.", 0)] = None,
    evaluate_every: Annotated[int | None, run_option("Steps between held-out losses.", 50)] = None,
    save_every: Annotated[int | None, run_option("Steps between checkpoints.", 50)] = None,
    device: DeviceOption = "auto",
    json: JsonOption = None,
) -> None:
    """Train a LoRA adapter in PEFT's format. In a conversation, it learns the answers alone."""
    options = call.params | {
        "format": format and format.lower(),
        "targets": sorted(set(split_names(targets)) - {"", "all-linear"}) or None,
    }
    with launched_ranks() as ranks:
        with ranks.together():
            run = _prepare(model, file, out, options, ranks)
        follow(run, json)
