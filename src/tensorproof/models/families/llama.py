"""Llama, and Qwen2 and Qwen3, which differ from it in their biases, norms and defaults.

A missing config key has the default that transformers gives it.
"""

from dataclasses import replace
from functools import partial

from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families.blocks import (
    FULL,
    SLIDING,
    STORED_FREQUENCIES,
    Block,
    Body,
    CausalLM,
    config_of_gguf,
    initialize,
    new_config,
    read_head_dim,
    read_layer_types,
    read_mlp,
    read_norm,
    read_sizes,
    read_windows,
)
from tensorproof.models.families.family import Family
from tensorproof.models.families.gguf import PAIRED_NAMES, USUAL_NAMES, Gguf, GgufOptions
from tensorproof.models.families.rope import read_whole_rotary

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_QWEN_DEFAULTS = _DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
_DEFAULTS_OF = {
    "llama": _DEFAULTS,
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}


def _qwen_windows(config: Config, layers: int) -> list[int | None]:
    """The layers from `max_window_layers` on slide, if any do."""
    slides = config.flag("use_sliding_window", False) and config.get("sliding_window") is not None
    if not slides:
        return read_windows(config, read_layer_types(config, [FULL] * layers, [FULL]))
    first = config.count("max_window_layers", 28)
    default = [FULL if layer < first else SLIDING for layer in range(layers)]
    return read_windows(config, read_layer_types(config, default))


class Llama(CausalLM):
    def __init__(self, config: Config, kind: str = "llama") -> None:
        config = config.with_defaults(_DEFAULTS_OF[kind])
        config.refuse("rope_interleaved")
        sizes, norm = read_sizes(config), read_norm(config)
        if kind == "llama":
            windows: list[int | None] = [None] * sizes.layers
            read_layer_types(config, [FULL] * sizes.layers, [FULL])
        else:
            windows = _qwen_windows(config, sizes.layers)
        rotary = read_whole_rotary(config, read_head_dim(config, sizes), sizes.context)
        has_bias = kind != "qwen2" and config.flag("attention_bias", False)

        def block(window: int | None) -> Block:
            attention = nn.Attention(
                sizes.width,
                sizes.heads,
                sizes.key_heads,
                head_dim=rotary.dim,
                bias=has_bias or kind == "qwen2",
                out_bias=has_bias,
                rotary=rotary,
                qk_norm_eps=config.number("rms_norm_eps", 1e-6) if kind == "qwen3" else None,
                window=window,
            )
            mlp = read_mlp(config, sizes, bias=kind == "llama" and config.flag("mlp_bias", False))
            return Block(sizes.width, norm, attention, mlp)

        super().__init__(config, sizes, Body(sizes, [*map(block, windows)], norm(sizes.width)))


def _config_of_gguf(kind: str, options: GgufOptions) -> dict[str, object]:
    config = config_of_gguf(options)
    if kind != "qwen2":
        config["attention_bias"] = "blk.0.attn_output.bias" in options.shapes
    if kind == "llama":
        config["mlp_bias"] = "blk.0.ffn_down.bias" in options.shapes
    return config


def _family(kind: str, architecture: str) -> Family:
    gguf = Gguf(
        kind, partial(_config_of_gguf, kind), PAIRED_NAMES if kind == "llama" else USUAL_NAMES
    )
    family = Family(
        kind,
        partial(Llama, kind=kind),
        partial(new_config, kind),
        initialize,
        architecture,
        prefix="model.",
        unused_tensors=STORED_FREQUENCIES,
        gguf=gguf,
    )
    if kind == "llama":
        return replace(family, default_bos=(1,), default_eos=(2,))
    return replace(family, without_effect=("max_window_layers",))  # unless layers slide


FAMILIES = [
    _family("llama", "LlamaForCausalLM"),
    _family("qwen2", "Qwen2ForCausalLM"),
    _family("qwen3", "Qwen3ForCausalLM"),
]
