"""GPT-NeoX checkpoints, such as Pythia's."""

import re

from tensorproof.models.config import EVERY_BIAS, Config
from tensorproof.models.families.family import ACTIVATIONS, MOST_LAYERS, Family
from tensorproof.models.families.rope import read_rotary
from tensorproof.models.settings import Settings


def read_config(settings: Settings) -> Config:
    width = settings.size("hidden_size", 6144)
    heads = settings.divisor("num_attention_heads", 64, "the width", width)
    context = settings.size("max_position_embeddings", 2048)
    unbiased = () if settings.flag("attention_bias", True) else ("qkv", "attention_out")
    return Config(
        vocab_size=settings.size("vocab_size", 50432),
        context=context,
        width=width,
        layers=settings.size("num_hidden_layers", 44, at_most=MOST_LAYERS),
        heads=heads,
        mlp_width=settings.size("intermediate_size", 24576),
        activation=settings.choice("hidden_act", ACTIVATIONS, "gelu"),
        norm_eps=settings.number("layer_norm_eps", 1e-5),
        biases=EVERY_BIAS.difference(unbiased),
        rotary=read_rotary(
            settings,
            width // heads,
            context,
            base_key="rotary_emb_base",
            share_key="rotary_pct",
            share=0.25,
        ),
        qkv_by_head=True,
        parallel_residual=settings.flag("use_parallel_residual", True),
        tied_head=settings.flag("tie_word_embeddings", False),
    )


FAMILY = Family(
    read_config=read_config,
    prefix="gpt_neox.",
    block="layers",
    layers={
        "tokens": "embed_in",
        "attention_norm": "input_layernorm",
        "qkv": "attention.query_key_value",
        "attention_out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp_in": "mlp.dense_h_to_4h",
        "mlp_out": "mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": "embed_out",
    },
    aliases={"lm_head.weight": "embed_out.weight"},
    unused_tensors=re.compile(r"layers\.\d+\.attention\.(masked_)?bias|.*rotary_emb\.inv_freq"),
    default_bos=(0,),
    default_eos=(2,),
    # transformers 4 saves these as copies of rotary_emb_base and rotary_pct.
    without_effect=("rope_theta", "partial_rotary_factor"),
)
