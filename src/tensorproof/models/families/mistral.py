"""Mistral: a Llama whose layers may slide. Ministral says which do, and Ministral 3 sharpens the
attention of far positions.
"""

from dataclasses import replace
from functools import partial

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks
from tensorproof.models.families.blocks import FULL, SLIDING, Block, Body, CausalLM
from tensorproof.models.families.family import Family, Sizes
from tensorproof.models.families.gguf import PAIRED_NAMES, Gguf, GgufOptions
from tensorproof.models.families.multimodal import Multimodal
from tensorproof.models.families.rope import read_whole_rotary, rope_section
from tensorproof.nn.cache import step_for
from tensorproof.nn.kv_cache import Keys

_BETA, _FIRST_CONTEXT = "llama_4_scaling_beta", "original_max_position_embeddings"
_DEFAULTS: dict[str, object] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MINISTRAL3_DEFAULTS = _DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0}
    | {"attention_factor": 1.0, _FIRST_CONTEXT: 16384, _BETA: 0.1},
}


class SharpeningAttention(nn.DotProductAttention):
    """A query is multiplied by `1 + beta * log(1 + position // span)`."""

    def __init__(self, plain: nn.DotProductAttention, beta: float, span: int) -> None:
        heads, width = plain.num_kv_heads, plain.head_dim
        super().__init__(heads, width, rotary=plain.rotary, window=plain.window)
        self.beta, self.span = beta, span

    def over(
        self,
        q: tp.Tensor,
        keys: Keys,
        cache: nn.CacheStep | None = None,
        *,
        last_only: bool = False,
    ) -> tp.Tensor:
        step = step_for(cache, q.shape[2], q.device)

        def gains() -> tp.Tensor:
            spans = tp.cast(step.positions // self.span + 1, q.dtype)
            return (tp.log(spans) * self.beta + 1)[..., None, :, None]

        sharpened = q * step.shared((SharpeningAttention, self.beta, self.span), gains)
        return super().over(sharpened, keys, step, last_only=last_only)


class Mistral(CausalLM):
    def __init__(self, config: Config, sharpens: bool = False) -> None:
        config = config.with_defaults(_MINISTRAL3_DEFAULTS if sharpens else _DEFAULTS)
        sizes, norm, rope = (
            blocks.read_sizes(config),
            blocks.read_norm(config),
            rope_section(config),
        )
        self.beta = rope.number(_BETA, 0) if sharpens else 0
        self.span = rope.size(_FIRST_CONTEXT) if self.beta else 0
        head_dim, idle = blocks.read_head_dim(config, sizes), ["max_position_embeddings"]
        rotary = read_whole_rotary(config, head_dim, sizes.context, rope=rope, without_effect=idle)
        window = blocks.read_window(config, sizes)
        types = [SLIDING if window else FULL] * sizes.layers
        if not sharpens:  # transformers takes a Mistral that has them for a Ministral.
            types = blocks.read_layer_types(config, types)
        if SLIDING in types:
            config.size("sliding_window")

        def block(kind: str) -> Block:
            attention = nn.Attention(
                sizes.width,
                sizes.heads,
                sizes.key_heads,
                head_dim,
                rotary=rotary,
                window=window if kind == SLIDING else None,
            )
            if self.beta:
                attention.attend = SharpeningAttention(attention.attend, self.beta, self.span)
            return Block(sizes.width, norm, attention, blocks.read_mlp(config, sizes))

        super().__init__(config, sizes, Body(sizes, [*map(block, types)], norm(sizes.width)))


def _new_config(kind: str, sizes: Sizes) -> dict[str, object]:
    config = blocks.new_config(kind, sizes)
    if kind == "ministral3":
        rope = {"rope_type": "default", "rope_theta": 1e6, _BETA: 0.1}
        return config | {"rope_parameters": rope | {_FIRST_CONTEXT: sizes.context}}
    return config


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    return blocks.config_of_gguf(options) | {"sliding_window": None}


def _ministral3_of_gguf(options: GgufOptions) -> dict[str, object]:
    first = options.size("rope.scaling.original_context_length", options.size("context_length"))
    rope = options.rope_parameters() | {_FIRST_CONTEXT: first}
    rope[_BETA] = options.number("attention.temperature_scale", 0)
    if (all_dim := options.number("rope.scaling.yarn_log_multiplier", 0)) and "factor" in rope:
        rope |= {"mscale": 1.0, "mscale_all_dim": all_dim}
    return _config_of_gguf(options) | {"rope_parameters": rope}


def _ministral3_metadata(module: Mistral) -> dict[str, object]:
    blocks.refuse_windows_in_gguf(module)
    keys = {"attention.temperature_scale": module.beta}
    return keys | {"rope.scaling.original_context_length": module.span} if module.beta else {}


_WITH_PIXTRAL = Multimodal(
    "mistral3",
    "vision_tower|multi_modal_projector",
    without_effect=("(multimodal_)?projector_.*", "spatial_merge_size"),
)
# llama.cpp stores a Mistral as a Llama, and so such a file is read as one.
_AS_LLAMA = Gguf(
    "llama", _config_of_gguf, PAIRED_NAMES, blocks.refuse_windows_in_gguf, claims=lambda _: False
)


def _family(kind: str, architecture: str, gguf: Gguf) -> Family:
    return Family(
        kind,
        partial(Mistral, sharpens=kind == "ministral3"),
        partial(_new_config, kind),
        blocks.initialize,
        architecture,
        prefix="model.",
        unused_tensors=blocks.STORED_FREQUENCIES,
        default_bos=(1,),
        default_eos=(2,),
        gguf=gguf,
        multimodal=replace(_WITH_PIXTRAL, is_default=kind == "mistral"),
    )


FAMILIES = [
    _family("mistral", "MistralForCausalLM", _AS_LLAMA),
    _family("ministral", "MinistralForCausalLM", _AS_LLAMA),
    _family(
        "ministral3",
        "Ministral3ForCausalLM",
        Gguf("mistral3", _ministral3_of_gguf, PAIRED_NAMES, _ministral3_metadata),
    ),
]
