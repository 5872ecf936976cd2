"""GPT-2 checkpoints."""

import re

from tensorproof.models.config import Config
from tensorproof.models.families.family import ACTIVATIONS, MOST_LAYERS, Family
from tensorproof.models.settings import Settings

END_OF_TEXT = 50256


def read_config(settings: Settings) -> Config:
    settings.refuse("add_cross_attention", "pruned_heads")

    def key(own: str, common: str) -> str:
        """transformers also takes the name that most of its models use, and prefers it."""
        settings.get(own)
        return common if common in settings.values else own

    width = settings.size(key("n_embd", "hidden_size"), 768)
    return Config(
        vocab_size=settings.size("vocab_size", 50257),
        context=settings.size(key("n_positions", "max_position_embeddings"), 1024),
        width=width,
        layers=settings.size(key("n_layer", "num_hidden_layers"), 12, at_most=MOST_LAYERS),
        heads=settings.divisor(key("n_head", "num_attention_heads"), 12, "the width", width),
        mlp_width=settings.size("n_inner", 4 * width),
        activation=settings.choice("activation_function", ACTIVATIONS, "gelu_new"),
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        tied_head=settings.flag("tie_word_embeddings", True),
        scale_by_head_width=settings.flag("scale_attn_weights", True),
        scale_by_depth=settings.flag("scale_attn_by_inverse_layer_idx", False),
    )


FAMILY = Family(
    read_config=read_config,
    prefix="transformer.",
    block="h",
    layers={
        "tokens": "wte",
        "positions": "wpe",
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "attention_out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp_in": "mlp.c_fc",
        "mlp_out": "mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    transposed=("qkv", "attention_out", "mlp_in", "mlp_out"),
    unused_tensors=re.compile(r"h\.\d+\.attn\.(masked_)?bias|multiple_choice_head\..*"),
    default_bos=(END_OF_TEXT,),
    default_eos=(END_OF_TEXT,),
    # The first asks for float32 scores, which every run here has.
    without_effect=("reorder_and_upcast_attn", "n_ctx", "summary_.*", "predict_special_tokens"),
)
