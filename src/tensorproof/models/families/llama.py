"""Llama checkpoints, and Qwen2's and Qwen3's, which differ in their biases, norms and defaults."""

import re
from dataclasses import replace
from functools import partial

from tensorproof.models.config import Biased, Config
from tensorproof.models.families.family import ACTIVATIONS, MOST_LAYERS, Family
from tensorproof.models.families.rope import read_rotary
from tensorproof.models.settings import Settings

QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
}


def _biases(settings: Settings, kind: str) -> frozenset[Biased]:
    if kind == "qwen2":
        return frozenset(["qkv"])
    biases: list[Biased] = []
    if settings.flag("attention_bias", False):
        biases += ["qkv", "attention_out"]
    if kind == "llama" and settings.flag("mlp_bias", False):
        biases += ["mlp"]
    return frozenset(biases)


def read_config(kind: str, settings: Settings) -> Config:
    if kind != "llama":
        head = {"head_dim": 128} if kind == "qwen3" else {}
        settings = settings.with_defaults(QWEN_DEFAULTS | head)
    settings.refuse("use_sliding_window", "rope_interleaved")
    layer_types = settings.get("layer_types") or []
    if not isinstance(layer_types, list) or any(t != "full_attention" for t in layer_types):
        raise settings.invalid("layer_types", "full_attention throughout")

    width = settings.size("hidden_size", 4096)
    heads = settings.size("num_attention_heads", 32)
    if settings.values.get("head_dim") is None:
        settings.divisor("num_attention_heads", heads, "the width", width)
    head_width = settings.size("head_dim", width // heads)
    context = settings.size("max_position_embeddings", 2048)
    rotary = read_rotary(settings, head_width, context)
    if 2 * len(rotary.frequencies) != head_width:
        raise ValueError(f"{settings.path}: partial_rotary_factor is not supported for {kind}")
    return Config(
        vocab_size=settings.size("vocab_size", 32000),
        context=context,
        width=width,
        layers=settings.size("num_hidden_layers", 32, at_most=MOST_LAYERS),
        heads=heads,
        key_heads=settings.divisor("num_key_value_heads", heads, "the heads", heads),
        head_width=head_width,
        mlp_width=settings.size("intermediate_size", 11008),
        activation=settings.choice("hidden_act", ACTIVATIONS, "silu"),
        gated=True,
        norm="rms",
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        biases=_biases(settings, kind),
        rotary=rotary,
        qk_norms=kind == "qwen3",
        tied_head=settings.flag("tie_word_embeddings", False),
    )


LLAMA = Family(
    read_config=partial(read_config, "llama"),
    prefix="model.",
    block="layers",
    layers={
        "tokens": "embed_tokens",
        "attention_norm": "input_layernorm",
        "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "attention_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp_in": "mlp.gate_proj mlp.up_proj",
        "mlp_out": "mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    },
    unused_tensors=re.compile(r".*rotary_emb\.inv_freq"),
    default_bos=(1,),
    default_eos=(2,),
)
QWEN2 = replace(
    LLAMA,
    read_config=partial(read_config, "qwen2"),
    default_bos=(),
    default_eos=(),
    # These wait on use_sliding_window, which is refused.
    without_effect=("sliding_window", "max_window_layers"),
)
QWEN3 = replace(QWEN2, read_config=partial(read_config, "qwen3"))
