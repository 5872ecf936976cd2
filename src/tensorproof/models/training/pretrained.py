"""A model that exists as the start of a run, and its folder once all its weights are trained."""

from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.kernels.dtypes import as_dtype
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.quantized_folder import SECTION
from tensorproof.models.formats.tokenizer_files import TEMPLATE_FILE
from tensorproof.models.formats.writing import write_config, write_weights
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.training.base import confirmed_base
from tensorproof.models.training.data import Corpus
from tensorproof.models.training.examples import kept_in
from tensorproof.models.training.hyperparameters import Hyperparameters, require_within
from tensorproof.models.training.options import Settings, checking_options
from tensorproof.models.training.pretrained_corpus import read_corpus
from tensorproof.models.training.reading import require_enough
from tensorproof.models.training.running import Call

# The rate for new weights would undo much of what these have learnt.
PRETRAINED_DEFAULTS = Hyperparameters(
    steps=200, batch=4, rate=5e-5, warmup=10, decay=0.0, evaluate_every=50, save_every=50
)


def read_and_load(
    call: Call,
    base: Checkpoint,
    settings: Settings,
    hyper: Hyperparameters,
    device: str,
    product: str,
) -> tuple[LanguageModel, Corpus, str | None]:
    """The model, the file in its tokens, and the chat template under which that was read.

    `settings` gains what a resumed run needs to know both again.
    """
    form, context, held_out = (settings[name] for name in ("format", "context", "held_out"))
    if context is not None:
        with checking_options():
            require_within("`context`", context, 1, base.context)
    kept = kept_in(settings, call.store.saved is not None)
    corpus, template = read_corpus(base, call.file, form, context, held_out, kept, product)
    settings["context"] = corpus.training.context
    require_enough(corpus, hyper, call.file)
    compute = as_dtype(settings["compute"])
    model = base.load(device, compute if compute is tp.float64 else None, compute)
    settings |= confirmed_base(base.name, model, corpus, call.store)
    return model, corpus, template


def widen(model: LanguageModel) -> None:
    """Make floats of the quantized weights, since codes have no gradient."""
    for parameter in model.module.parameters():
        if parameter.is_quantized:
            parameter._hold(tp.contiguous(parameter.value))
            parameter.requires_grad = True


def write_trained(
    base: Checkpoint, model: LanguageModel, template: str | None, folder: Path
) -> None:
    """With the base's config and tokenizer. `template` is kept if the base has none."""
    values = {key: value for key, value in base.config.values.items() if key != SECTION}
    values["model_type"] = base.family.model_type
    # transformers would round the weights to a narrower dtype that the config named.
    keys = [key for key in ("dtype", "torch_dtype") if key in values] or ["dtype"]
    values |= dict.fromkeys(keys, model.dtype.name)
    if base.untied:
        values["tie_word_embeddings"] = False
    base.write_companions(folder)
    if template is not None and base.chat_template() is None:
        (folder / TEMPLATE_FILE).write_bytes(template.encode())
    write_config(folder, values)
    write_weights(folder, base.family, model.module, model.module, model.dtype)
