"""What a family of checkpoints says about itself, beside its module."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families.gguf import Gguf
from tensorproof.models.families.layout import Layout
from tensorproof.models.families.multimodal import TEXT_PREFIX, Multimodal
from tensorproof.nn.state import fill

_GELU_TANH = partial(tp.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[tp.Tensor], tp.Tensor]] = {
    "gelu": tp.gelu,
    "gelu_new": _GELU_TANH,
    "gelu_fast": _GELU_TANH,
    "gelu_pytorch_tanh": _GELU_TANH,
    "relu": tp.relu,
    "silu": tp.silu,
    "swish": tp.silu,
}
# Patterns for the keys of any config.json that leave the logits as they are.
WITHOUT_EFFECT = (
    # Where the model came from, and how a library should hold it.
    r"_.*|.*version|.*name(_or_path)?|architectures|base_model|license|(torch_)?dtype",
    r"unsloth.*|transformers\.js_config|is_\w+_config|.*tokenizer.*|.*_token(_ids?)?",
    r"use_cache|cache_implementation|return_dict\w*|output_\w*(attentions|states|past|scores)",
    r"attn_implementation|use_flash_att\w+|torchscript|use_bfloat16|chunk_size_feed_forward",
    r"is_decoder|pretraining_tp|keys_to_ignore_\w+|base_model_[tpe]p_plan",
    r"(n|num|total)_param(s|eters)",
    # Training, and the heads of other tasks.
    r".*dropout.*|.*_pdrop|initializer_range|gradient_checkpointing",
    r"id2label|label2id|num_labels|problem_type|finetuning_task|task_specific_params",
    # Defaults for generation, and other names for a length.
    r"do_sample|temperature|top_[kp]|typical_p|\w+_penalty|num_beam\w+|num_return_sequences",
    r"min_p|bad_words_ids|(begin_)?suppress_tokens|remove_invalid_values",
    r"early_stopping|no_repeat_ngram_size|(model_)?(max|min)_(length|new_tokens)",
    r"(max_)?seq(uence)?_len(gth)?",
    # The tensors show these, and are checked.
    r"(attention_|qkv_|mlp_|use_)?bias|tie_word_embeddings",
)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Those of a new model, as `train` is given them. None leaves the choice to the family."""

    vocab_size: int
    context: int
    width: int
    layers: int
    heads: int
    key_heads: int | None = None
    mlp_width: int | None = None
    dropout: float = 0.0  # for a config to record; `train` itself sets the layers' rate

    def require_plain_heads(self, family: str) -> None:
        if self.key_heads not in (None, self.heads):
            raise ValueError(
                f"`key_heads=` needs a family with grouped-query attention, not {family}"
            )

    def require_head_multiple(self, family: str, unit: int) -> None:
        if self.width // self.heads % unit:
            raise ValueError(f"{family} needs a width that is {unit} x heads x a whole number")


def usual_config(sizes: Sizes) -> dict[str, object]:
    """The sizes, under the keys that most of transformers' models have."""
    return {
        "vocab_size": sizes.vocab_size,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width or 4 * sizes.width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_heads or sizes.heads,
        "max_position_embeddings": sizes.context,
    }


def initialize_normal(
    module: nn.Module, key: tp.Tensor, std: float = 0.02, residual: Collection[str] = ()
) -> None:
    """Gains are 1, biases 0, and matrices normal with the standard deviation `std`.

    The layers whose names end in `residual` add to the residual stream, and share that variance.
    """
    draws = _draws(module, residual)
    offsets = {m.weight for m in module.modules() if isinstance(m, nn.RMSNorm) and m.zero_centered}
    endings = tuple(f".{name}.weight" for name in residual)
    sharers = sum(name.endswith(endings) for name in draws)
    for (name, parameters), own in zip(
        draws.items(), tp.random.split(key, len(draws)), strict=True
    ):
        first, top = parameters[0], 0
        if first.ndim == 1 or name.endswith(".bias"):
            for parameter in parameters:
                nn.init.constant_(parameter, int(name.endswith(".weight") and first not in offsets))
            continue
        shape = (sum(parameter.shape[0] for parameter in parameters), *first.shape[1:])
        spread = std / math.sqrt(sharers if name.endswith(endings) else 1)
        drawn = tp.cast(tp.random.normal(own, shape), first.dtype) * spread
        for parameter in parameters:
            fill(parameter, drawn[top : top + parameter.shape[0]])
            top += parameter.shape[0]


def _draws(module: nn.Module, residual: Collection[str]) -> dict[str, list[nn.Parameter]]:
    """The parameters that share a key, in the order on which a seed's weights depend.

    Joined layers are one matrix, and a residual layer follows the rest of the module that holds it.
    """
    firsts = {
        f"{path}.{layer}": f"{path}.{owner.joined[0]}"
        for path, owner in module.named_modules()
        for layer in owner.joined
    }
    draws: dict[str, list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        layer, dot, kind = name.rpartition(".")
        draws.setdefault(firsts.get(layer, layer) + dot + kind, []).append(parameter)
    parts = [name.rsplit(".", 2) for name in draws]  # the holder, the layer and the kind
    ends = {part[0]: place + 0.5 for place, part in enumerate(parts)}
    places = {
        name: ends[part[0]] if len(part) == 3 and part[1] in residual else place
        for place, (name, part) in enumerate(zip(draws, parts, strict=True))
    }
    return {name: draws[name] for name in sorted(draws, key=places.__getitem__)}


@dataclass(frozen=True)
class Family:
    """An architecture, and the checkpoints of it. Only the first two fields are needed.

    Attributes:
        model_type: Its name in config.json, and for `train`.
        build: Makes the module, whose state dict has the checkpoint's names. A config key that it
            does not read is refused.
        new_config: The config of a new model, from its sizes.
        initialize: Fills a new module from a random key. Without it, the layers' own values stay.
        architecture: Its class in transformers, if it has one.
        prefix: The start of the tensors' names that a file may leave out.
        aliases: Other names that a file may have for tensors, to the module's without the prefix.
        unused_tensors: A pattern for those that a file may hold besides, without the prefix, or a
            function that gives one for a module.
        default_bos, default_eos: The token ids of a config that names none.
        without_effect: Patterns for config keys that leave the logits as they are.
        gguf: How llama.cpp stores it.
        layouts: The stored tensors that join, stack or transpose the module's. A folder may have
            any that holds a tensor, and the first is written.
        multimodal: The checkpoints that hold it as their text model.
        published_code: A pattern for the classes in an `auto_map` that are the family itself, as
            it was published before transformers had it. They are never run.
    """

    model_type: str
    build: Callable[[Config], nn.Module]
    new_config: Callable[[Sizes], Mapping[str, object]] = usual_config
    initialize: Callable[[nn.Module, tp.Tensor], None] | None = None
    architecture: str | None = None
    prefix: str = ""
    aliases: Mapping[str, str] = field(default_factory=dict)
    unused_tensors: str | Callable[[Any], str] | None = None
    default_bos: tuple[int, ...] = ()
    default_eos: tuple[int, ...] = ()
    without_effect: tuple[str, ...] = ()
    gguf: Gguf | None = None
    layouts: tuple[Layout, ...] = ()
    multimodal: Multimodal | None = None
    published_code: str | None = None

    def short_name(self, stored: str) -> str:
        if self.multimodal and (outer := TEXT_PREFIX.match(stored)):
            stored = stored[outer.end() :]
        name = stored.removeprefix(self.prefix)
        return self.aliases.get(name, name)

    def is_unused(self, stored: str, module: nn.Module) -> bool:
        name, own = self.short_name(stored), self.unused_tensors
        if self.multimodal and re.fullmatch(self.multimodal.other_tensors, name.partition(".")[0]):
            return True
        pattern = own(module) if callable(own) else own
        return pattern is not None and re.fullmatch(pattern, name) is not None

    def built(self, config: Config) -> nn.Module:
        module = self.build(config)
        if not isinstance(module, nn.Module):
            kind = type(module).__name__
            raise TypeError(f"the family {self.model_type} must build an nn.Module, not a {kind}")
        return module


def limits_of(module: nn.Module, config: Config) -> tuple[int, int]:
    """The vocabulary's size and the context: the module's attributes, or else the usual keys."""

    def limit(attribute: str, key: str) -> int:
        own: int | None = getattr(module, attribute, None)
        # A key that only repeats the attribute counts as read, since `Model.save` writes both.
        return own if own and own != config.values.get(key) else config.size(key)

    return limit("vocab_size", "vocab_size"), limit("context", "max_position_embeddings")
