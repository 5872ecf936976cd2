"""GPT-NeoX, as Pythia. A missing config key has the default that transformers gives it."""

import math
from collections.abc import Sequence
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
from tensorproof.models.families.gguf import Gguf, GgufOptions, Order, Stored, swapped
from tensorproof.models.families.rope import read_rotary
from tensorproof.models.transformer import Transformer


class Attention(nn.Module):
    """The rows of its one projection are q, k and v of the first head, and so on."""

    def __init__(self, config: Config, sizes: Sizes, rotary: nn.RotaryEmbedding) -> None:
        bias = config.flag("attention_bias", True)
        self.query_key_value = nn.Linear(sizes.width, 3 * sizes.width, bias)
        self.dense = nn.Linear(sizes.width, sizes.width, bias)
        self.attend = nn.DotProductAttention(sizes.heads, sizes.width // sizes.heads, rotary=rotary)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        qkv = nn.split_heads(self.query_key_value(x), self.attend.num_kv_heads)
        width = self.attend.head_dim
        q, k, v = (tp.slice(qkv, at, at + width, axis=3) for at in (0, width, 2 * width))
        y: tp.Tensor = self.dense(self.attend(q, k, v, cache, last_only=last_only))
        return y


class MLP(nn.Module):
    def __init__(self, config: Config, sizes: Sizes) -> None:
        hidden = sizes.mlp_width or 4 * sizes.width
        self.dense_h_to_4h = nn.Linear(sizes.width, hidden)
        self.dense_4h_to_h = nn.Linear(hidden, sizes.width)
        self.activation = config.choice("hidden_act", ACTIVATIONS, "gelu")

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        y: tp.Tensor = self.dense_4h_to_h(self.activation(self.dense_h_to_4h(x)))
        return y


def _norm(config: Config, sizes: Sizes) -> nn.LayerNorm:
    return nn.LayerNorm(sizes.width, config.number("layer_norm_eps", 1e-5))


class Block(nn.Module):
    def __init__(self, config: Config, sizes: Sizes, rotary: nn.RotaryEmbedding) -> None:
        self.input_layernorm = _norm(config, sizes)
        self.attention = Attention(config, sizes, rotary)
        self.post_attention_layernorm = _norm(config, sizes)
        self.mlp = MLP(config, sizes)
        self.dropout = nn.Dropout(0)
        self.is_parallel = config.flag("use_parallel_residual", True)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        with tp.layer("attention"):
            attended = self.dropout(self.attention(self.input_layernorm(x), cache, last_only))
        before = x[:, -1:] if last_only else x
        x = before + attended
        with tp.layer("mlp"):
            normed = self.post_attention_layernorm(before if self.is_parallel else x)
            mixed = self.dropout(self.mlp(normed))
        y: tp.Tensor = x + mixed
        return y


class Body(nn.Module):
    def __init__(self, config: Config, sizes: Sizes) -> None:
        rotary = read_rotary(
            config,
            sizes.width // sizes.heads,
            sizes.context,
            base_key="rotary_emb_base",
            share_key="rotary_pct",
            share=0.25,
        )
        self.embed_in, self.emb_dropout = nn.Embedding(sizes.vocab_size, sizes.width), nn.Dropout(0)
        self.layers = [Block(config, sizes, rotary) for _ in range(sizes.layers)]
        self.final_layer_norm = _norm(config, sizes)


class GPTNeoX(Transformer):
    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size", 6144)
        self.sizes = sizes = Sizes(
            vocab_size=config.size("vocab_size", 50432),
            context=config.size("max_position_embeddings", 2048),
            width=width,
            layers=config.size("num_hidden_layers", 44, at_most=MOST_LAYERS),
            heads=config.divisor("num_attention_heads", 64, "the width", width),
            mlp_width=config.size("intermediate_size", 24576),
        )
        self.vocab_size, self.context = sizes.vocab_size, sizes.context
        self.gpt_neox = Body(config, sizes)
        self.embed_out = nn.Linear(width, sizes.vocab_size, bias=False)
        if config.flag("tie_word_embeddings", False):
            self.embed_out.weight = self.gpt_neox.embed_in.weight

    def embed(self, ids: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        x: tp.Tensor = self.gpt_neox.emb_dropout(self.gpt_neox.embed_in(ids))
        return x

    def blocks(self) -> Sequence[nn.Module]:
        return self.gpt_neox.layers

    def head(self, hidden: tp.Tensor) -> tp.Tensor:
        logits: tp.Tensor = self.embed_out(self.gpt_neox.final_layer_norm(hidden))
        return logits


def _new_config(sizes: Sizes) -> dict[str, object]:
    sizes.require_plain_heads("gpt_neox")
    sizes.require_head_multiple("gpt_neox", 8)  # Rotary positions turn pairs of a head's quarter.
    config = usual_config(sizes) | {"tie_word_embeddings": True}
    del config["num_key_value_heads"]
    return config


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    sizes, head_width = options.sizes(), options.plain_head_width()
    turned = options.size("rope.dimension_count", head_width, at_most=head_width)
    share = turned / head_width
    if int(head_width * share) < turned:
        share = math.nextafter(share, 2)
    return sizes | {
        "rope_parameters": options.rope_parameters() | {"partial_rotary_factor": share},
        "layer_norm_eps": options.epsilon("layer_norm"),
        "use_parallel_residual": options.flag("use_parallel_residual", True),
        "tie_word_embeddings": False,
    }


def _gguf_qkv_rows(attention: Attention) -> Order:
    """llama.cpp has all of q, then k, then v."""
    return swapped(attention.attend.num_kv_heads, 3, attention.attend.head_dim)


def _gguf_metadata(module: GPTNeoX) -> dict[str, object]:
    return {"use_parallel_residual": module.gpt_neox.layers[0].is_parallel}


_GGUF_NAMES: dict[str, str | Stored] = {
    "embed_in": "token_embd",
    "input_layernorm": "attn_norm",
    "query_key_value": Stored("attn_qkv", rows=_gguf_qkv_rows),
    "dense": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "dense_h_to_4h": "ffn_up",
    "dense_4h_to_h": "ffn_down",
    "final_layer_norm": "output_norm",
    "embed_out": "output",
}

FAMILIES = [
    Family(
        "gpt_neox",
        GPTNeoX,
        _new_config,
        partial(initialize_normal, residual=["dense", "dense_4h_to_h"]),
        architecture="GPTNeoXForCausalLM",
        prefix="gpt_neox.",
        aliases={"lm_head.weight": "embed_out.weight"},
        unused_tensors=r"layers\.\d+\.attention\.(masked_)?bias|.*rotary_emb\.inv_freq",
        default_bos=(0,),
        default_eos=(2,),
        # transformers 4 saves these as copies of rotary_emb_base and rotary_pct.
        without_effect=("rope_theta", "partial_rotary_factor"),
        gguf=Gguf("gptneox", _config_of_gguf, _GGUF_NAMES, _gguf_metadata),
    )
]
