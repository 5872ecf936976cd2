"""Gemma 3's text model: sliding and full layers, with a norm on both sides of each part."""

import math
from collections.abc import Callable, Sequence

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks
from tensorproof.models.families.blocks import FULL, SLIDING, Body, CausalLM
from tensorproof.models.families.family import Family, Sizes
from tensorproof.models.families.gguf import PLUS_ONE, USUAL_NAMES, Gguf, GgufOptions, Stored
from tensorproof.models.families.multimodal import Multimodal
from tensorproof.models.families.rope import read_whole_rotary

PERIOD = 6
ACTIVATION_KEY = "hidden_activation"
DEFAULTS: dict[str, object] = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    ACTIVATION_KEY: "gelu_pytorch_tanh",
}


class Gemma(CausalLM):
    """The two ends that Gemma 3 and 4 share: a scaled embedding, and logits with a soft cap."""

    def __init__(self, config: Config, sizes: Sizes, body: Body) -> None:
        super().__init__(config, sizes, body)
        if config.get("hidden_act") not in (None, config.get(ACTIVATION_KEY)):
            raise config.invalid("hidden_act", f"the same as {ACTIVATION_KEY}")
        # transformers rounds this to the weights' dtype. Like all but the matrices, ours is wide.
        self.embed_scale = math.sqrt(sizes.width)
        self.logit_cap = config.optional("final_logit_softcapping", config.positive)

    def embed(self, ids: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        x: tp.Tensor = self.model.dropout(self.model.embed_tokens(ids) * self.embed_scale)
        return x

    def head(self, hidden: tp.Tensor) -> tp.Tensor:
        return blocks.soft_capped(super().head(hidden), self.logit_cap)


def read_rope_sections(config: Config) -> dict[str, Config]:
    """For each type of layer."""
    both = config.section("rope_parameters")
    sections = {kind: both.section(kind) for kind in (FULL, SLIDING)}
    both.choice("rope_type", {"default": None}, "default")
    both.refuse_unheeded()
    return sections


class Block(nn.Module):
    def __init__(
        self, width: int, norm: Callable[[int], nn.Module], attention: nn.Module, mlp: nn.Module
    ) -> None:
        self.input_layernorm, self.self_attn = norm(width), attention
        self.post_attention_layernorm = norm(width)
        self.pre_feedforward_layernorm, self.mlp = norm(width), mlp
        self.post_feedforward_layernorm = norm(width)
        self.dropout = nn.Dropout(0)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        with tp.layer("attention"):
            attended = self.self_attn(self.input_layernorm(x), cache, last_only=last_only)
            attended = self.dropout(self.post_attention_layernorm(attended))
        x = (x[:, -1:] if last_only else x) + attended
        with tp.layer("mlp"):
            mixed = self.mlp(self.pre_feedforward_layernorm(x))
            mixed = self.dropout(self.post_feedforward_layernorm(mixed))
        y: tp.Tensor = x + mixed
        return y


def _read_rotaries(config: Config, head_dim: int, context: int) -> dict[str, nn.RotaryEmbedding]:
    """In transformers 4, `rope_scaling` and `rope_theta` are those of the full layers."""
    ropes = read_rope_sections(config)
    if (older := config.section("rope_scaling")).values:
        ropes[FULL] = older.with_defaults(ropes[FULL].values)
    bases = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}
    return {
        kind: read_whole_rotary(
            config, head_dim, context, rope=ropes[kind], base_key=key, base=base
        )
        for kind, (key, base) in bases.items()
    }


class Gemma3(Gemma):
    def __init__(self, config: Config) -> None:
        config = config.with_defaults(DEFAULTS)
        config.refuse("use_bidirectional_attention")
        sizes, norm = blocks.read_sizes(config), blocks.read_norm(config, zero_centered=True)
        usual = blocks.every_nth_full(sizes.layers, config.size("sliding_window_pattern", PERIOD))
        types, head_dim = blocks.read_layer_types(config, usual), config.size("head_dim")
        rotaries = _read_rotaries(config, head_dim, sizes.context)

        def block(kind: str, window: int | None) -> Block:
            attention = nn.Attention(
                sizes.width,
                sizes.heads,
                sizes.key_heads,
                head_dim,
                bias=config.flag("attention_bias", False),
                rotary=rotaries[kind],
                scale=config.positive("query_pre_attn_scalar", 256) ** -0.5,
                window=window,
                softcap=config.optional("attn_logit_softcapping", config.positive),
            )
            attention.q_norm, attention.k_norm = norm(head_dim), norm(head_dim)
            mlp = blocks.read_mlp(config, sizes, activation_key=ACTIVATION_KEY)
            return Block(sizes.width, norm, attention, mlp)

        layers = [*map(block, types, blocks.read_windows(config, types))]
        super().__init__(config, sizes, Body(sizes, layers, norm(sizes.width)))


def _new_config(sizes: Sizes) -> dict[str, object]:
    own = {"query_pre_attn_scalar": sizes.width // sizes.heads, "sliding_window": 512}
    return blocks.new_config("gemma3_text", sizes) | own


def ends_of_gguf(options: GgufOptions, types: Sequence[str], full: object) -> dict[str, object]:
    """The keys that Gemma 3 and 4 share. `full` are the rope parameters of the full layers."""
    sliding = {"rope_type": "default", "rope_theta": options.number("rope.freq_base_swa", 1e4)}
    return {
        "layer_types": list(types),
        "sliding_window": options.count("attention.sliding_window")
        or options.size("context_length"),
        "rope_parameters": {FULL: full, SLIDING: sliding},
        "final_logit_softcapping": options.number("final_logit_softcapping", 0) or None,
    }


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    config, layers = blocks.config_of_gguf(options), options.layers()
    types = options.layer_types(PERIOD)
    if not options.count("attention.sliding_window"):
        types = [FULL] * layers
    shared = options.size("embedding_length") // options.size("attention.head_count")
    # No key gives the scale. llama.cpp knows the one model that has another by its depth.
    config["query_pre_attn_scalar"] = shared if layers == 62 else config["head_dim"]
    return config | ends_of_gguf(options, types, config["rope_parameters"])


def gguf_metadata(module: Gemma) -> dict[str, object]:
    return {"final_logit_softcapping": module.logit_cap or 0.0}


GGUF_NORMS = {
    "input_layernorm": "attn_norm",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "norm": "output_norm",
}
_GGUF_NAMES = USUAL_NAMES | {own: Stored(name, values=PLUS_ONE) for own, name in GGUF_NORMS.items()}

FAMILIES = [
    Family(
        "gemma3_text",
        Gemma3,
        _new_config,
        blocks.initialize,
        "Gemma3ForCausalLM",
        prefix="model.",
        default_bos=(2,),
        default_eos=(1,),
        gguf=Gguf("gemma3", _config_of_gguf, _GGUF_NAMES, gguf_metadata, ACTIVATION_KEY),
        multimodal=Multimodal("gemma3", "vision_tower|multi_modal_projector"),
    )
]
