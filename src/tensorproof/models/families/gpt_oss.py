"""gpt-oss: experts with a clamped SwiGLU, attention with sinks, and a window in every other layer.

A missing config key has the default that transformers gives it.
"""

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks, mixtures
from tensorproof.models.families.family import Family, Sizes
from tensorproof.models.families.gguf import USUAL_NAMES, Gguf, GgufOptions
from tensorproof.models.families.layout import Layout
from tensorproof.models.families.rope import read_whole_rotary, rope_section

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_ALPHA, _LIMIT = 1.702, 7.0


class ClampedExperts(nn.GatedExperts):
    def __init__(self, count: int, width: int, hidden: int, alpha: float, limit: float) -> None:
        super().__init__(count, width, hidden, bias=True)
        self.alpha, self.limit = alpha, limit

    def gated(self, gate: tp.Tensor, up: tp.Tensor) -> tp.Tensor:
        gate = tp.minimum(gate, self.limit)
        return gate * tp.sigmoid(gate * self.alpha) * (tp.clip(up, -self.limit, self.limit) + 1)


class SparseMLP(nn.Module):
    def __init__(self, config: Config, width: int) -> None:
        count, self.top_k = mixtures.read_experts(config, count=128, top_k=4)
        if config.size("experts_per_token", self.top_k) != self.top_k:
            raise config.invalid("experts_per_token", f"{self.top_k}, as num_experts_per_tok is")
        alpha = config.positive("swiglu_alpha", _ALPHA)
        limit = config.positive("swiglu_limit", _LIMIT)
        self.router = nn.Linear(width, count)
        self.experts = ClampedExperts(count, width, config.size("intermediate_size"), alpha, limit)

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        y: tp.Tensor = self.experts(x, nn.route(self.router(x), self.top_k))
        return y


class GptOss(blocks.CausalLM):
    def __init__(self, config: Config) -> None:
        config = config.with_defaults(_DEFAULTS)
        config.choice("hidden_act", {"silu": None}, "silu")
        sizes, norm = blocks.read_sizes(config), blocks.read_norm(config)
        rope = rope_section(config) if rope_section(config).values else Config(config.path, _YARN)
        head_dim = blocks.read_head_dim(config, sizes)
        rotary = read_whole_rotary(config, head_dim, sizes.context, rope=rope)

        def block(window: int | None) -> blocks.Block:
            attention = nn.Attention(
                sizes.width,
                sizes.heads,
                sizes.key_heads,
                head_dim=rotary.dim,
                bias=config.flag("attention_bias", True),
                rotary=rotary,
                window=window,
                sinks=True,
            )
            return blocks.Block(sizes.width, norm, attention, SparseMLP(config, sizes.width))

        kinds = blocks.read_layer_types(config, blocks.every_nth_full(sizes.layers, 2))
        layers = [*map(block, blocks.read_windows(config, kinds))]
        super().__init__(config, sizes, blocks.Body(sizes, layers, norm(sizes.width)))


def _new_config(sizes: Sizes) -> dict[str, object]:
    # A new model has no shorter context behind it for YaRN to stretch.
    rope = {"rope_type": "default", "rope_theta": _DEFAULTS["rope_theta"]}
    own = {"rope_parameters": rope, "sliding_window": _DEFAULTS["sliding_window"]}
    return blocks.new_config("gpt_oss", sizes) | mixtures.new_config(sizes) | own


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    return mixtures.config_of_gguf(options) | {
        "intermediate_size": options.size("expert_feed_forward_length"),
        "sliding_window": options.size("attention.sliding_window"),
        "layer_types": options.layer_types(2),
        "attention_bias": "blk.0.attn_output.bias" in options.shapes,
        "tie_word_embeddings": False,
    }


def _gguf_metadata(module: GptOss) -> dict[str, object]:
    mlp = next(layer for layer in module.modules() if isinstance(layer, SparseMLP))
    if (mlp.experts.alpha, mlp.experts.limit) != (_ALPHA, _LIMIT):
        raise ValueError(f"llama.cpp has only the swiglu_alpha {_ALPHA} and swiglu_limit {_LIMIT}")
    if not mixtures.has_attention_bias(module):
        raise ValueError("llama.cpp runs a gpt-oss only with attention_bias")
    return mixtures.gguf_metadata(mlp.experts, mlp.top_k)


def _layout(stored: str, *parts: str, transposed: bool = False) -> Layout:
    names = tuple(f"experts.{part}" for part in parts)
    return Layout(f"experts.{stored}", names, stacked=True, interleaved=True, transposed=transposed)


_LAYOUTS = (
    _layout("gate_up_proj", "gate_proj.weight", "up_proj.weight", transposed=True),
    _layout("gate_up_proj_bias", "gate_proj.bias", "up_proj.bias"),
    _layout("down_proj", "down_proj.weight", transposed=True),
    _layout("down_proj_bias", "down_proj.bias"),
)
_GGUF_NAMES = {
    **USUAL_NAMES,
    **mixtures.GGUF_NAMES,
    "router": "ffn_gate_inp",
    "sinks": "attn_sinks.weight",
    "post_attention_layernorm": "post_attention_norm",
}

FAMILIES = [
    Family(
        "gpt_oss",
        GptOss,
        _new_config,
        blocks.initialize,
        "GptOssForCausalLM",
        prefix="model.",
        # The last is another name for YaRN's original_max_position_embeddings.
        without_effect=(*mixtures.WITHOUT_EFFECT, "initial_context_length"),
        gguf=Gguf("gpt-oss", _config_of_gguf, _GGUF_NAMES, _gguf_metadata),
        layouts=_LAYOUTS,
    )
]
