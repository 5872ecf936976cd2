"""Llama, and Qwen2 and Qwen3, which differ from it in their biases, norms and defaults.

A missing config key has the default that transformers gives it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import MOST_LAYERS, Config
from tensorproof.models.families.family import (
    ACTIVATIONS,
    Family,
    Sizes,
    initialize_normal,
    usual_config,
)
from tensorproof.models.families.gguf import PAIRED_NAMES, USUAL_NAMES, Gguf, GgufOptions
from tensorproof.models.families.rope import read_rotary
from tensorproof.models.transformer import Transformer

_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
}


def _eps(config: Config) -> float:
    return config.number("rms_norm_eps", 1e-6)


class Block(nn.Module):
    def __init__(self, config: Config, sizes: Sizes, rotary: nn.RotaryEmbedding, kind: str) -> None:
        has_bias = kind != "qwen2" and config.flag("attention_bias", False)
        self.input_layernorm = nn.RMSNorm(sizes.width, _eps(config))
        self.self_attn = nn.Attention(
            sizes.width,
            sizes.heads,
            sizes.key_heads,
            head_dim=rotary.dim,
            bias=has_bias or kind == "qwen2",
            out_bias=has_bias,
            rotary=rotary,
            qk_norm_eps=_eps(config) if kind == "qwen3" else None,
        )
        self.post_attention_layernorm = nn.RMSNorm(sizes.width, _eps(config))
        self.mlp = nn.GatedMLP(
            sizes.width,
            sizes.mlp_width or 4 * sizes.width,
            bias=kind == "llama" and config.flag("mlp_bias", False),
            activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        )
        self.dropout = nn.Dropout(0)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        with tp.layer("attention"):
            normed = self.input_layernorm(x)
            attended = self.dropout(self.self_attn(normed, cache, last_only=last_only))
        x = (x[:, -1:] if last_only else x) + attended
        with tp.layer("mlp"):
            mixed = self.dropout(self.mlp(self.post_attention_layernorm(x)))
        y: tp.Tensor = x + mixed
        return y


class Body(nn.Module):
    def __init__(self, config: Config, sizes: Sizes, kind: str) -> None:
        if config.values.get("head_dim") is None:
            config.divisor("num_attention_heads", sizes.heads, "the width", sizes.width)
        head_dim = config.size("head_dim", sizes.width // sizes.heads)
        rotary = read_rotary(config, head_dim, sizes.context)
        if rotary.dim != head_dim:
            raise ValueError(f"{config.path}: partial_rotary_factor is not supported for {kind}")
        self.embed_tokens, self.dropout = nn.Embedding(sizes.vocab_size, sizes.width), nn.Dropout(0)
        self.layers = [Block(config, sizes, rotary, kind) for _ in range(sizes.layers)]
        self.norm = nn.RMSNorm(sizes.width, _eps(config))


class Llama(Transformer):
    def __init__(self, config: Config, kind: str = "llama") -> None:
        if kind != "llama":
            config = config.with_defaults(
                _QWEN_DEFAULTS | ({"head_dim": 128} if kind == "qwen3" else {})
            )
        config.refuse("use_sliding_window", "rope_interleaved")
        layer_types = config.get("layer_types") or []
        if not isinstance(layer_types, list) or any(t != "full_attention" for t in layer_types):
            raise config.invalid("layer_types", "full_attention throughout")
        heads = config.size("num_attention_heads", 32)
        self.sizes = sizes = Sizes(
            vocab_size=config.size("vocab_size", 32000),
            context=config.size("max_position_embeddings", 2048),
            width=config.size("hidden_size", 4096),
            layers=config.size("num_hidden_layers", 32, at_most=MOST_LAYERS),
            heads=heads,
            key_heads=config.divisor("num_key_value_heads", heads, "the heads", heads),
            mlp_width=config.size("intermediate_size", 11008),
        )
        self.vocab_size, self.context = sizes.vocab_size, sizes.context
        self.model = Body(config, sizes, kind)
        self.lm_head = nn.Linear(sizes.width, sizes.vocab_size, bias=False)
        if config.flag("tie_word_embeddings", False):
            self.lm_head.weight = self.model.embed_tokens.weight

    def embed(self, ids: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        x: tp.Tensor = self.model.dropout(self.model.embed_tokens(ids))
        return x

    def blocks(self) -> Sequence[nn.Module]:
        return self.model.layers

    def head(self, hidden: tp.Tensor) -> tp.Tensor:
        logits: tp.Tensor = self.lm_head(self.model.norm(hidden))
        return logits


def _new_config(kind: str, sizes: Sizes) -> dict[str, object]:
    sizes.require_head_multiple(kind, 2)  # Rotary positions turn pairs.
    return usual_config(sizes) | {
        # A gated MLP has three matrices, and at 8/3 of the width as many weights as two at 4.
        "intermediate_size": sizes.mlp_width or 32 * -(-sizes.width // 12),
        "head_dim": sizes.width // sizes.heads,
        "tie_word_embeddings": True,
    }


def _config_of_gguf(kind: str, options: GgufOptions) -> dict[str, object]:
    sizes = options.sizes()
    heads = sizes["num_attention_heads"]
    head_dim = options.size("attention.key_length", sizes["hidden_size"] // heads)
    for option in ("attention.value_length", "rope.dimension_count"):
        options.require(option, head_dim, "the width of a key")
    config: dict[str, object] = sizes | {
        "num_key_value_heads": options.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rope_parameters": options.rope_parameters(),
        "rms_norm_eps": options.epsilon("layer_norm_rms"),
    }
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
        partial(_new_config, kind),
        partial(initialize_normal, residual=["o_proj", "down_proj"]),
        architecture,
        prefix="model.",
        unused_tensors=r".*rotary_emb\.inv_freq",
        gguf=gguf,
    )
    if kind == "llama":
        return replace(family, default_bos=(1,), default_eos=(2,))
    # These wait on use_sliding_window, which is refused.
    return replace(family, without_effect=("sliding_window", "max_window_layers"))


FAMILIES = [
    _family("llama", "LlamaForCausalLM"),
    _family("qwen2", "Qwen2ForCausalLM"),
    _family("qwen3", "Qwen3ForCausalLM"),
]
