"""`tensorproof finetune`: train a LoRA adapter on a text or on conversations."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorproof.cli.common import DeviceOption, JsonOption, UsageError, err, split_names
from tensorproof.cli.model_options import ModelArgument, usage_errors
from tensorproof.cli.training_run import (
    CHAT_SUFFIXES,
    ResumeOption,
    choose_hyperparameters,
    choose_settings,
    device_of_rank,
    follow,
    launched_ranks,
    open_store,
    run_option,
)

if TYPE_CHECKING:
    from tensorproof.models.formats.checkpoint import Checkpoint
    from tensorproof.models.training.loop import Run
    from tensorproof.models.training.ranks import Ranks
    from tensorproof.models.training.store import Store


def _settings(file: Path, options: dict[str, Any], store: "Store") -> dict[str, Any]:
    from tensorproof.models.loading import float_dtype
    from tensorproof.models.training.hyperparameters import require_within
    from tensorproof.models.training.new_tokenizer import FORMATS

    defaults: dict[str, Any] = {
        "format": "chat" if file.suffix.lower() in CHAT_SUFFIXES else "text",
        "held_out": 0.1,
        "context": None,
        "rank": 8,
        "alpha": 2.0 * (options["rank"] or 8),
        "targets": [],
    }
    # What --targets means, and so whether it has changed, only the base can tell.
    settings = choose_settings(defaults, options | {"targets": None}, store)
    if settings["format"] not in FORMATS:
        raise UsageError(f"--format is one of {', '.join(FORMATS)}, not {settings['format']!r}")
    with usage_errors():
        require_within("the share held out", settings["held_out"], 0.0, 0.9)
        require_within("rank", settings["rank"], 1)
        require_within("alpha", settings["alpha"], 1e-6, 1e6)
        # This one may change on the way: a run can need more precision.
        compute = float_dtype("--compute", options["compute"] or settings.get("compute", "float32"))
    return settings | {"compute": str(compute)}


def _targets(base: "Checkpoint", given: list[str] | None, store: "Store") -> list[str]:
    """Empty for all of them, whether that is said by "all-linear" or by each name."""
    from tensorproof.models.training.new_adapter import all_targets

    def meaning(names: list[str]) -> list[str]:
        return [] if "all-linear" in names or set(names) == set(all_targets(base)) else names

    if store.saved is None:
        return meaning(given or [])
    kept: list[str] = store.saved.settings["targets"]
    if given is not None and meaning(given) != meaning(kept):
        had = f"--targets {','.join(kept)}" if kept else "the default --targets"
        raise UsageError(
            f"the run in {store.path} has {had}, which cannot become {','.join(given)}"
        )
    return kept


def _prepare(model: str, file: Path, out: Path, options: dict[str, Any], ranks: "Ranks") -> "Run":
    from tensorproof.kernels import float64
    from tensorproof.models.loading import float_dtype, open_checkpoint
    from tensorproof.models.training.base import confirmed_base
    from tensorproof.models.training.examples import kept_in
    from tensorproof.models.training.hyperparameters import require_within
    from tensorproof.models.training.loop import Run
    from tensorproof.models.training.new_adapter import ADAPTER_DEFAULTS, NewAdapter
    from tensorproof.models.training.pretrained_corpus import read_corpus
    from tensorproof.models.training.reading import require_enough
    from tensorproof.models.training.trainer import Trainer

    store = open_store(out, options["resume"])
    settings = _settings(file, options, store)
    hyper = choose_hyperparameters(ADAPTER_DEFAULTS, options, store, ranks.count)
    device = device_of_rank(options["device"], ranks)
    if not file.exists():  # before a download, which can take minutes
        raise FileNotFoundError(f"the file {file} does not exist")

    base = open_checkpoint(model)
    settings["targets"] = _targets(base, options["targets"], store)
    with usage_errors():
        if settings["context"] is not None:
            require_within("context", settings["context"], 1, base.context)
        adapter = NewAdapter(base, settings["rank"], settings["alpha"], settings["targets"])
    kept = kept_in(settings, store.saved is not None)
    form, context, held_out = (settings[name] for name in ("format", "context", "held_out"))
    corpus, template = read_corpus(base, file, form, context, held_out, kept)
    settings["context"] = corpus.training.context
    require_enough(corpus, hyper, file)
    compute = float_dtype("--compute", settings["compute"])
    loaded = base.load(device, compute if compute is float64 else None, compute)
    settings |= confirmed_base(base.name, loaded, corpus, store)

    adapter.attach(loaded, hyper.seed)
    if ranks.is_first:
        count = loaded.module.num_parameters(only_trainable=True)
        rows = f"{len(corpus.training):,} rows to train on and {len(corpus.held_out):,} held out"
        err.print(f"Adapter: {count:,} parameters, on {device}.", soft_wrap=True)
        err.print(f"Read as {settings['format']}: {rows}.", soft_wrap=True)
        for note in corpus.notes:
            err.print(note, soft_wrap=True)
    trainer = Trainer(loaded, hyper, ranks=ranks)
    return Run(trainer, corpus, store, settings, partial(adapter.export, loaded, template))


def finetune(
    call: typer.Context,
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(help="Examples in JSON or JSON Lines, or a text.")],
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
    context: Annotated[
        int | None, run_option("The most tokens in a row.", "512, or the longest conversation")
    ] = None,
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
        "targets": sorted(set(split_names(targets)) - {""}) or None,
    }
    with launched_ranks() as ranks:
        with ranks.together():
            run = _prepare(model, file, out, options, ranks)
        follow(run, json)
