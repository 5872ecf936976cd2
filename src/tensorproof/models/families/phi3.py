"""Phi-3, 3.5 and 4: a Llama with fused projections, partial rotary positions and LongRoPE."""

from collections.abc import Callable

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks
from tensorproof.models.families.blocks import Block, Body, CausalLM
from tensorproof.models.families.family import ACTIVATIONS, Family, Sizes
from tensorproof.models.families.gguf import USUAL_NAMES, Gguf, GgufOptions
from tensorproof.models.families.rope import read_rotary, rope_section, scaling_key

_FIRST_CONTEXT = "original_max_position_embeddings"
_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    _FIRST_CONTEXT: 4096,
}


class FusedAttention(nn.Module):
    """One layer gives the queries, the keys and the values, and adapters are made for that one."""

    def __init__(self, width: int, heads: int, attend: nn.DotProductAttention) -> None:
        self.num_heads = heads
        all_heads = heads + 2 * attend.num_kv_heads
        self.qkv_proj = nn.Linear(width, all_heads * attend.head_dim, bias=False)
        self.o_proj = nn.Linear(heads * attend.head_dim, width, bias=False)
        self.attend = attend

    def forward(
        self, x: tp.Tensor, cache: nn.CacheStep | None = None, *, last_only: bool = False
    ) -> tp.Tensor:
        heads, key_heads = self.num_heads, self.attend.num_kv_heads
        fused = nn.split_heads(self.qkv_proj(x), heads + 2 * key_heads)
        q, k, v = fused[:, :heads], fused[:, heads:-key_heads], fused[:, -key_heads:]
        y: tp.Tensor = self.o_proj(self.attend(q, k, v, cache, last_only=last_only))
        return y


class FusedMLP(nn.Module):
    def __init__(self, sizes: Sizes, activation: Callable[[tp.Tensor], tp.Tensor]) -> None:
        hidden = sizes.mlp_width or 4 * sizes.width
        self.gate_up_proj = nn.Linear(sizes.width, 2 * hidden, bias=False)
        self.down_proj = nn.Linear(hidden, sizes.width, bias=False)
        self.activation = activation

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        both, hidden = self.gate_up_proj(x), self.down_proj.in_features
        y: tp.Tensor = self.down_proj(self.activation(both[..., :hidden]) * both[..., hidden:])
        return y


def _rope_section(config: Config) -> Config:
    """As in transformers, the outer first context wins, and LongRoPE has two older names."""
    rope = rope_section(config)
    rope = rope.with_values({_FIRST_CONTEXT: config.size(_FIRST_CONTEXT)})
    key = scaling_key(rope)
    return rope.with_values({key: "longrope"}) if rope.values.get(key) in ("su", "yarn") else rope


class Phi3(CausalLM):
    def __init__(self, config: Config) -> None:
        config = config.with_defaults(_DEFAULTS)
        for key in ("full_attn_mod", "interpolate_factor"):  # Phi-4-mini has both.
            if config.get(key) not in (None, 1):
                raise config.invalid(key, "1")
        sizes, norm = blocks.read_sizes(config), blocks.read_norm(config)
        head_dim, window = blocks.read_head_dim(config, sizes), blocks.read_window(config, sizes)
        rotary = read_rotary(config, head_dim, sizes.context, rope=_rope_section(config))
        activation = config.choice("hidden_act", ACTIVATIONS, "silu")

        def block() -> Block:
            key_heads = sizes.key_heads or sizes.heads
            attend = nn.DotProductAttention(key_heads, head_dim, rotary=rotary, window=window)
            attention = FusedAttention(sizes.width, sizes.heads, attend)
            return Block(sizes.width, norm, attention, FusedMLP(sizes, activation))

        layers = [block() for _ in range(sizes.layers)]
        super().__init__(config, sizes, Body(sizes, layers, norm(sizes.width)))


# transformers' default is past the end of a smaller vocabulary.
_NO_PADDING = {"pad_token_id": None}


def _new_config(sizes: Sizes) -> dict[str, object]:
    return blocks.new_config("phi3", sizes) | _NO_PADDING | {_FIRST_CONTEXT: sizes.context}


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    first = options.size("rope.scaling.original_context_length", options.size("context_length"))
    window = options.count("attention.sliding_window") or None
    config = blocks.config_of_gguf(options, turns_all=False)
    return config | _NO_PADDING | {_FIRST_CONTEXT: first, "sliding_window": window}


_GGUF_NAMES = USUAL_NAMES | {"qkv_proj": "attn_qkv", "gate_up_proj": "ffn_up"}

FAMILIES = [
    Family(
        "phi3",
        Phi3,
        _new_config,
        blocks.initialize,
        "Phi3ForCausalLM",
        prefix="model.",
        unused_tensors=blocks.STORED_FREQUENCIES,
        default_bos=(1,),
        default_eos=(32000,),
        gguf=Gguf("phi3", _config_of_gguf, _GGUF_NAMES, blocks.refuse_windows_in_gguf),
        published_code=r"configuration_phi3\.Phi3Config|modeling_phi3\.Phi3\w+",
    )
]
