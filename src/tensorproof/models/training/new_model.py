"""A new model of some family and size, and the files in which others expect it."""

from contextlib import nullcontext
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import MOST_LAYERS, Config
from tensorproof.models.families import BUILT_IN, family_names, find_family
from tensorproof.models.families.family import WITHOUT_EFFECT, Family, Sizes, limits_of
from tensorproof.models.families.microgpt import MICROGPT
from tensorproof.models.formats import microgpt
from tensorproof.models.formats.checkpoint import HOST
from tensorproof.models.formats.tokenizer_files import (
    token_ids,
    write_generation_ids,
    write_tokenizer,
)
from tensorproof.models.formats.writing import write_config, write_weights
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.text.encoding import TOKENIZER_FILE
from tensorproof.models.training.hyperparameters import Hyperparameters, require_within
from tensorproof.models.training.new_tokenizer import NewTokenizer
from tensorproof.nn.init import seeded

MICROGPT_DEFAULTS = Hyperparameters(
    steps=1000,
    batch=1,
    rate=0.01,
    warmup=0,
    schedule="linear",
    final_share=0,
    beta1=0.85,
    decay=0,
    clip=0,
)
LARGEST_SIZE = 2**24
# Past this, each checkpoint would spend seconds on microgpt's weights.json.
MOST_IN_JSON = 2_000_000
# The sizes that a family is free to lack, with their usual keys.
_OPTIONAL = {"key_heads": "num_key_value_heads", "mlp_width": "intermediate_size"}


def family_named(name: str | Family) -> Family:
    """A name in another letter case will do, if only one family has it."""
    if isinstance(name, Family):
        if BUILT_IN.get(name.model_type, name) is not name:  # whose folder would load as ours
            raise ValueError(f"{name.model_type} is built in; choose another model_type")
        return name
    alike = [known for known in family_names() if known.lower() == str(name).lower()]
    family = find_family(name) or (find_family(alike[0]) if len(alike) == 1 else None)
    if family is None:
        raise ValueError(f"the family is one of {', '.join(family_names())}, not {name!r}")
    return family


def check_sizes(family: Family, sizes: Sizes) -> None:
    require_within("`layers`", sizes.layers, 1, MOST_LAYERS)
    for name in ("heads", "width", "context", "key_heads", "mlp_width"):
        if (size := getattr(sizes, name)) is not None:
            require_within(f"`{name}`", size, 1, LARGEST_SIZE)
    if sizes.width % sizes.heads:
        raise ValueError(f"{sizes.heads} heads do not divide the width {sizes.width}")
    family.new_config(sizes)
    if sizes.heads % (sizes.key_heads or 1):
        raise ValueError(f"{sizes.key_heads} key heads do not divide the {sizes.heads} heads")


class NewModel:
    """Its module is built from its config as a load will build it, so the two cannot differ."""

    def __init__(self, family: Family, sizes: Sizes) -> None:
        check_sizes(family, sizes)
        self.family = family
        config = Config(Path(family.model_type), family.new_config(sizes))
        with tp.default_device(HOST), nn.without_weights(), seeded(0):
            self._skeleton = family.built(config)
        self._limits = limits_of(self._skeleton, config)
        # A load would refuse the keys that the family does not read.
        unread = config.unheeded(*WITHOUT_EFFECT, *family.without_effect)
        for option, key in _OPTIONAL.items():
            if key in unread and getattr(sizes, option) is not None:
                raise ValueError(
                    f"the family {family.model_type} reads no {key}, so it takes no `{option}=`"
                )
        self.values = {key: value for key, value in config.values.items() if key not in unread}

    def build(self, device: str, seed: int = 0, compute: tp.DType = tp.float32) -> LanguageModel:
        family, dtype = self.family, tp.float64 if compute is tp.float64 else tp.float32
        config = Config(Path(family.model_type), self.values)
        with tp.default_device(device), seeded(seed):
            with nn.without_weights() if family.initialize else nullcontext():
                module = family.built(config).to(dtype)
            if family.initialize:
                family.initialize(module, tp.random.key(seed))
        model = LanguageModel(module, *self._limits)
        model.set_precision(dtype, compute)
        return model

    def write(self, model: LanguageModel, tokenizer: NewTokenizer, folder: Path) -> None:
        if self.family is MICROGPT:
            return self._write_microgpt(model, tokenizer, folder)
        bos = () if tokenizer.bos is None else (tokenizer.bos,)
        names: dict[str, object] = {"model_type": self.family.model_type}
        if self.family.architecture:
            names = {"architectures": [self.family.architecture], **names}
        ids = token_ids(bos, tokenizer.eos)
        write_weights(folder, self.family, model.module, self._skeleton, model.dtype)
        write_config(folder, names | self.values | ids | {"dtype": model.dtype.name})
        write_generation_ids(folder, bos, tokenizer.eos)
        write_tokenizer(
            folder,
            tokenizer.tokenizer,
            tokenizer.special,
            tokenizer.template,
            model_type=self.family.model_type,
            context=model.context,
        )

    def _write_microgpt(self, model: LanguageModel, tokenizer: NewTokenizer, folder: Path) -> None:
        meta = dict(self.values)
        if tokenizer.characters is None:
            (folder / TOKENIZER_FILE).write_bytes(tokenizer.tokenizer.to_str().encode())
        else:
            meta["chars"] = tokenizer.characters
        if tokenizer.template:
            meta["special_tokens"] = microgpt.CHAT_TOKENS
        as_json = model.module.num_parameters() <= MOST_IN_JSON
        microgpt.write_microgpt(folder, meta, model.module, as_json=as_json)
