"""From a GGUF file's metadata to the config.json of the same model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorproof.models.config import Rotary, Shape
from tensorproof.models.families.family import ACTIVATIONS, MOST_LAYERS
from tensorproof.models.families.rope import SCALINGS
from tensorproof.models.settings import Settings

# llama.cpp's name for an architecture, to the `model_type` and the class of transformers.
ARCHITECTURES = {
    "gpt2": ("gpt2", "GPT2LMHeadModel"),
    "gptneox": ("gpt_neox", "GPTNeoXForCausalLM"),
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
}
# Options that may be present, with the one value at which they do nothing.
_IDLE = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}
_WITHOUT_EFFECT = (
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "pooling_type",  # of embeddings, which leaves the logits alone
    # The converter copies these from any config that has them. Each architecture reads one
    # epsilon, and the rest wait on experts or a sliding window, which are refused.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "rope.freq_base_swa",
)
# The keys of YaRN, to transformers' names.
_YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class _Options:
    """The keys of the architecture. One that is never asked for would go unheeded."""

    def __init__(self, metadata: Settings, architecture: str) -> None:
        self.metadata = metadata
        self._prefix = f"{architecture}."
        self._heeded = {self._prefix + key for key in _WITHOUT_EFFECT}

    def key(self, option: str) -> str:
        self._heeded.add(self._prefix + option)
        return self._prefix + option

    def size(self, option: str, default: int = 0, at_most: int = 2**31) -> int:
        value = self.metadata.size(self.key(option), default, at_most=at_most)
        if not value:
            raise self.metadata.invalid(self.key(option), "an integer")
        return value

    def require(self, option: str, value: int, meaning: str) -> None:
        if self.size(option, value) != value:
            raise self.metadata.invalid(self.key(option), f"{value}, {meaning}")

    def refuse_the_rest(self) -> None:
        for key, value in self.metadata.values.items():
            unheeded = key.startswith(self._prefix) and key not in self._heeded
            if unheeded and value != _IDLE.get(key.removeprefix(self._prefix)):
                raise ValueError(f"{self.metadata.path}: {key} is not supported")


def _rope(options: _Options) -> dict[str, Any]:
    metadata, key = options.metadata, options.key
    kinds = {kind: kind for kind in ("none", "linear", "yarn")}
    kind = metadata.choice(key("rope.scaling.type"), kinds, "linear")
    # To llama.cpp, a factor of 0 means none.
    older = metadata.number(key("rope.scale_linear"), 0)
    factor = metadata.number(key("rope.scaling.factor"), older) or 1
    base = {"rope_theta": metadata.positive(key("rope.freq_base"), 10_000.0)}
    if kind == "none" or factor == 1:
        return base | {"rope_type": "default"}
    rope: dict[str, Any] = base | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        first = options.size("rope.scaling.original_context_length", options.size("context_length"))
        rope["original_max_position_embeddings"] = first
        for ours, theirs in _YARN.items():
            if (name := key(f"rope.scaling.{ours}")) in metadata.values:
                rope[theirs] = metadata.positive(name)
    return rope


def with_divisors(settings: Settings, rotary: Rotary, divisors: Sequence[float]) -> Settings:
    """The same model with each frequency divided, which is how a file holds Llama 3's scaling."""
    rope = dict(settings.values["rope_parameters"])
    context, pairs = settings.values["max_position_embeddings"], len(divisors)
    rope = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    wanted = [f / divisor for f, divisor in zip(rotary.frequencies, divisors, strict=True)]
    # Every program knows the published form, and few know the general one.
    llama3 = rope | {"rope_type": "llama3", "factor": max(divisors), "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    plain = Rotary.geometric(2 * pairs, rope["rope_theta"])
    found = SCALINGS["llama3"](Settings(settings.path, llama3), plain, rope["rope_theta"], context)
    if rotary.magnitude == 1 and np.allclose(found.frequencies, wanted, rtol=2e-6, atol=0):
        rope = llama3
    else:
        divisors = [f / slowed for f, slowed in zip(plain.frequencies, wanted, strict=True)]
        rope |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
        rope |= {"factor": 1.0, "attention_factor": rotary.magnitude}
        rope |= {"original_max_position_embeddings": context}
    return Settings(settings.path, {**settings.values, "rope_parameters": rope})


def _require_plain_heads(options: _Options, common: dict[str, int]) -> None:
    heads = common["num_attention_heads"]
    options.require("attention.head_count_kv", heads, "as the heads")
    for option in ("attention.key_length", "attention.value_length"):
        options.require(option, max(common["hidden_size"] // heads, 1), "the width of a head")


def _gpt2(options: _Options, common: dict[str, int]) -> dict[str, Any]:
    _require_plain_heads(options, common)
    eps = options.metadata.positive(options.key("attention.layer_norm_epsilon"))
    return {
        "n_embd": common["hidden_size"],
        "n_head": common["num_attention_heads"],
        "n_layer": common["num_hidden_layers"],
        "n_positions": common["max_position_embeddings"],
        "n_inner": common["intermediate_size"],
        "layer_norm_epsilon": eps,
    }


def _neox(options: _Options, common: dict[str, int]) -> dict[str, Any]:
    metadata, heads = options.metadata, common["num_attention_heads"]
    _require_plain_heads(options, common)
    head_width = max(common["hidden_size"] // heads, 1)
    turned = options.size("rope.dimension_count", head_width, at_most=head_width)
    share = turned / head_width
    if int(head_width * share) < turned:
        share = math.nextafter(share, 2)
    return common | {
        "rope_parameters": _rope(options) | {"partial_rotary_factor": share},
        "layer_norm_eps": metadata.positive(options.key("attention.layer_norm_epsilon")),
        "use_parallel_residual": metadata.flag(options.key("use_parallel_residual"), True),
    }


def _llama(options: _Options, common: dict[str, int]) -> dict[str, Any]:
    heads = common["num_attention_heads"]
    head_width = options.size("attention.key_length", common["hidden_size"] // heads)
    for option in ("attention.value_length", "rope.dimension_count"):
        options.require(option, head_width, "the width of a key")
    return common | {
        "num_key_value_heads": options.size("attention.head_count_kv", heads),
        "head_dim": head_width,
        "rope_parameters": _rope(options),
        "rms_norm_eps": options.metadata.positive(options.key("attention.layer_norm_rms_epsilon")),
    }


def settings_of(metadata: Settings, shapes: Mapping[str, Shape]) -> Settings:
    """`shapes` are the tensors', since only their presence tells of biases and of a tied head."""
    metadata.choice("general.type", {"model": None}, "model")
    if metadata.number("split.count", 0) > 1:  # A file that was joined has 0.
        raise ValueError(
            f"{metadata.path} is one part of a split GGUF file, which is not supported; "
            "join the parts with llama-gguf-split --merge"
        )
    kind, class_name = metadata.choice("general.architecture", ARCHITECTURES)
    options = _Options(metadata, metadata.values["general.architecture"])
    common = {
        "hidden_size": options.size("embedding_length"),
        "intermediate_size": options.size("feed_forward_length"),
        "max_position_embeddings": options.size("context_length"),
        "num_attention_heads": options.size("attention.head_count"),
        "num_hidden_layers": options.size("block_count", at_most=MOST_LAYERS),
    }
    values = {"gpt2": _gpt2, "gpt_neox": _neox}.get(kind, _llama)(options, common)
    if kind in ("llama", "qwen3"):
        values["attention_bias"] = "blk.0.attn_output.bias" in shapes
    if kind == "llama":
        values["mlp_bias"] = "blk.0.ffn_down.bias" in shapes
    values |= {
        "model_type": kind,
        "architectures": [class_name],
        "vocab_size": options.size("vocab_size", shapes.get("token_embd.weight", (1,))[0]),
        "tie_word_embeddings": "output.weight" not in shapes and kind != "gpt_neox",
    }
    if options.key("hidden_activation") in metadata.values:
        metadata.choice(options.key("hidden_activation"), ACTIVATIONS)
        key = "activation_function" if kind == "gpt2" else "hidden_act"
        values[key] = metadata.values[options.key("hidden_activation")]
    options.refuse_the_rest()
    return Settings(metadata.path, values)
