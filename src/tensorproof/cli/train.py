"""`tensorproof train`: a new GPT from a text or from conversations."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorproof.cli.common import DeviceOption, JsonOption, UsageError, err
from tensorproof.cli.model_options import usage_errors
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
    from tensorproof.models.language_model import LanguageModel
    from tensorproof.models.training.data import Corpus
    from tensorproof.models.training.loop import Run
    from tensorproof.models.training.ranks import Ranks


def _default_settings(file: Path, family: str | None, form: str | None) -> dict[str, Any]:
    is_microgpt = family == "microgpt"
    if form is None:
        is_chat = file.suffix.lower() in CHAT_SUFFIXES
        form = "chat" if is_chat else "lines" if is_microgpt else "text"
    layers, width, context = (1, 16, 16) if is_microgpt else (4, 128, 64)
    return {
        "format": form,
        "held_out": 0.1,
        "family": "gpt2",
        "layers": layers,
        "heads": 4,
        "width": width,
        "context": None if form == "chat" else context,  # Examples choose their own.
        "key_heads": None,
        "mlp_width": None,
    }


def _introduction(
    family: str, form: str, model: "LanguageModel", corpus: "Corpus", ranks: int
) -> Iterator[str]:

    count = model.module.num_parameters()
    place = model.device + (f", in {ranks} ranks" if ranks > 1 else "")
    yield f"Model: {family}, {count:,} parameters, on {place}."
    training, held_out = (int(part.lengths.sum()) for part in (corpus.training, corpus.held_out))
    tokens = f"{training:,} tokens to train on and {held_out:,} held out"
    yield f"Read as {form}: {tokens}, of {model.vocab_size:,} kinds."
    yield from corpus.notes


def _prepare(file: Path, out: Path, options: dict[str, Any], ranks: "Ranks") -> "Run":
    from tensorproof.models.families.family import Sizes
    from tensorproof.models.families.microgpt import MICROGPT
    from tensorproof.models.loading import float_dtype
    from tensorproof.models.training.examples import kept_in
    from tensorproof.models.training.hyperparameters import Hyperparameters, require_within
    from tensorproof.models.training.loop import Run
    from tensorproof.models.training.new_model import (
        MICROGPT_DEFAULTS,
        NewModel,
        check_sizes,
        family_named,
    )
    from tensorproof.models.training.new_tokenizer import FORMATS, read_corpus
    from tensorproof.models.training.reading import require_enough
    from tensorproof.models.training.trainer import Trainer

    store = open_store(out, options["resume"])
    defaults = _default_settings(file, options["family"], options["format"])
    settings = choose_settings(defaults, options, store)
    # These two may change: a tokenizer can move, and a run can need more precision.
    tokenizer = options["tokenizer"] or settings.get("tokenizer")
    if tokenizer and Path(tokenizer).exists():
        tokenizer = str(Path(tokenizer).resolve())
    form, context, held_out = settings["format"], settings["context"], settings["held_out"]
    with usage_errors():
        compute = float_dtype("--compute", options["compute"] or settings.get("compute", "float32"))
        assert compute is not None
        shape = {k: settings[k] for k in defaults if k not in ("format", "held_out", "family")}
        if context is None:  # until the file is read, so that the other options are checked first
            shape["context"] = 1
        family, sizes = family_named(settings["family"]), Sizes(vocab_size=1, **shape)
        check_sizes(family, sizes)
        require_within("the share held out", held_out, 0.0, 0.9)
    settings |= {"tokenizer": tokenizer, "compute": compute.name}
    is_microgpt = family is MICROGPT
    if form not in FORMATS:
        raise UsageError(f"--format is one of {', '.join(FORMATS)}, not {form!r}")
    if is_microgpt and form == "text":
        raise UsageError("microgpt learns from documents, so its --format is lines or chat")
    hyper = choose_hyperparameters(
        MICROGPT_DEFAULTS if is_microgpt else Hyperparameters(), options, store, ranks.count
    )
    device = device_of_rank(options["device"], ranks)

    kept = kept_in(settings, store.saved is not None)
    corpus, vocabulary = read_corpus(file, form, context, held_out, tokenizer, is_microgpt, kept)
    settings["context"] = corpus.training.context
    require_enough(corpus, hyper, file)
    new = NewModel(family, replace(sizes, vocab_size=vocabulary.size, context=settings["context"]))
    model = new.build(device, hyper.seed, compute)
    if ranks.is_first:
        for line in _introduction(family.model_type, form, model, corpus, ranks.count):
            err.print(line, soft_wrap=True)
    trainer = Trainer(model, hyper, ranks=ranks)
    return Run(trainer, corpus, store, settings, partial(new.write, model, vocabulary))


def train(
    context_of_call: typer.Context,
    file: Annotated[Path, typer.Argument(help="A text, or examples in JSON or JSON Lines.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new model's folder.")],
    resume: ResumeOption = False,
    format: Annotated[
        str | None,
        run_option("text, lines (a document on each) or chat.", "chat for .jsonl, else text", "F"),
    ] = None,
    tokenizer: Annotated[
        str | None,
        run_option("A tokenizer.json, or a model that has one.", "the file's characters", "NAME"),
    ] = None,
    held_out: Annotated[float | None, run_option("The share to test on.", 0.1, "X")] = None,
    family: Annotated[
        str | None,
        run_option(
            "gpt2, gpt_neox, llama, qwen2, qwen3, or microgpt, which has its own defaults.",
            "gpt2",
            "F",
        ),
    ] = None,
    layers: Annotated[int | None, run_option("Blocks.", 4)] = None,
    heads: Annotated[int | None, run_option("Attention heads.", 4)] = None,
    key_heads: Annotated[int | None, run_option("Heads of keys and values.", "--heads")] = None,
    width: Annotated[int | None, run_option("Features of a token.", 128)] = None,
    mlp_width: Annotated[
        int | None, run_option("Features in the MLP.", "4 x width, or 8/3 x if gated")
    ] = None,
    context: Annotated[
        int | None, run_option("Tokens in a row.", "64; for chat 256 to 2048, as needed")
    ] = None,
    steps: Annotated[int | None, run_option("Steps of AdamW.", 2000)] = None,
    batch: Annotated[int | None, run_option("Rows in a batch.", 12)] = None,
    accumulate: Annotated[int | None, run_option("Batches in a step, on each rank.", 1)] = None,
    rate: Annotated[float | None, run_option("The highest learning rate.", 0.001, "X")] = None,
    warmup: Annotated[int | None, run_option("Steps in which the rate rises.", 100)] = None,
    decay: Annotated[float | None, run_option("Weight decay on matrices.", 0.1, "X")] = None,
    clip: Annotated[float | None, run_option("The largest gradient norm, or 0.", 1, "X")] = None,
    compute: Annotated[
        str | None, run_option("The dtype of the linear layers' operands.", "float32", "T")
    ] = None,
    seed: Annotated[int | None, run_option("Chooses the first weights and the batches.", 0)] = None,
    evaluate_every: Annotated[int | None, run_option("Steps between held-out losses.", 250)] = None,
    save_every: Annotated[int | None, run_option("Steps between checkpoints.", 250)] = None,
    device: DeviceOption = "auto",
    json: JsonOption = None,
) -> None:
    """Train a new GPT on a file. The defaults are nanoGPT's recipe for a CPU."""
    options = dict(context_of_call.params)
    for name in ("family", "format"):
        options[name] = options[name] and options[name].lower()
    with launched_ranks() as ranks:
        with ranks.together():
            run = _prepare(file, out, options, ranks)
        follow(run, json)
