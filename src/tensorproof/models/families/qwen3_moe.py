"""Qwen3's mixtures of experts: Qwen3, in which a router chooses a few of many small MLPs.

A missing config key has the default that transformers gives it.
"""

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks, mixtures
from tensorproof.models.families.family import ACTIVATIONS, Family, Sizes
from tensorproof.models.families.gguf import USUAL_NAMES, Gguf, GgufOptions
from tensorproof.models.families.rope import read_whole_rotary

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


class SparseMLP(nn.Module):
    def __init__(self, config: Config, width: int) -> None:
        count, self.top_k = mixtures.read_experts(config, count=128, top_k=8)
        self.normalize = config.flag("norm_topk_prob", False)
        hidden = config.size("moe_intermediate_size", 768)
        activation = config.choice("hidden_act", ACTIVATIONS, "silu")
        self.gate = nn.Linear(width, count, bias=False)
        self.experts = nn.GatedExperts(count, width, hidden, activation=activation)

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        y: tp.Tensor = self.experts(x, nn.route(self.gate(x), self.top_k, self.normalize))
        return y


def _sparse_layers(config: Config, layers: int) -> list[bool]:
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise config.invalid("mlp_only_layers", "a list of layers' numbers")
    has_experts = all(config.values.get(key) != 0 for key in mixtures.COUNT_KEYS)
    return [has_experts and n not in dense and (n + 1) % step == 0 for n in range(layers)]


class Qwen3Moe(blocks.CausalLM):
    def __init__(self, config: Config) -> None:
        config = config.with_defaults(_DEFAULTS)
        sizes, norm = blocks.read_sizes(config), blocks.read_norm(config)
        rotary = read_whole_rotary(config, blocks.read_head_dim(config, sizes), sizes.context)
        # Unlike Qwen3's, either every layer slides or none does.
        slides = config.get("sliding_window") and config.flag("use_sliding_window", False)
        kind = blocks.SLIDING if slides else blocks.FULL
        kinds = blocks.read_layer_types(config, [kind] * sizes.layers, [kind])

        def block(window: int | None, is_sparse: bool) -> blocks.Block:
            attention = nn.Attention(
                sizes.width,
                sizes.heads,
                sizes.key_heads,
                head_dim=rotary.dim,
                bias=config.flag("attention_bias", False),
                rotary=rotary,
                qk_norm_eps=config.number("rms_norm_eps", 1e-6),
                window=window,
            )
            mlp = SparseMLP(config, sizes.width) if is_sparse else blocks.read_mlp(config, sizes)
            return blocks.Block(sizes.width, norm, attention, mlp)

        windows, sparse = blocks.read_windows(config, kinds), _sparse_layers(config, sizes.layers)
        body = blocks.Body(sizes, [*map(block, windows, sparse)], norm(sizes.width))
        super().__init__(config, sizes, body)


def _new_config(sizes: Sizes) -> dict[str, object]:
    config = blocks.new_config("qwen3_moe", sizes) | mixtures.new_config(sizes)
    return config | {"moe_intermediate_size": config["intermediate_size"], "norm_topk_prob": True}


def _config_of_gguf(options: GgufOptions) -> dict[str, object]:
    config = mixtures.config_of_gguf(options)
    usual = options.size("feed_forward_length") // options.size("expert_used_count")
    return config | {
        "moe_intermediate_size": options.size("expert_feed_forward_length", usual),
        "norm_topk_prob": True,
        "attention_bias": "blk.0.attn_output.bias" in options.shapes,
    }


def _gguf_metadata(module: Qwen3Moe) -> dict[str, object]:
    mlps = [layer for layer in module.modules() if isinstance(layer, SparseMLP)]
    if len(mlps) < module.sizes.layers:
        raise ValueError(
            "llama.cpp has experts in every layer of a qwen3moe, so it has no mlp_only_layers or "
            "decoder_sparse_step"
        )
    if not mlps[0].normalize:
        raise ValueError("llama.cpp runs a qwen3moe only with norm_topk_prob")
    if mixtures.has_attention_bias(module):
        raise ValueError("llama.cpp has no attention_bias in a qwen3moe")
    return mixtures.gguf_metadata(mlps[0].experts, mlps[0].top_k)


_GGUF_NAMES = USUAL_NAMES | mixtures.GGUF_NAMES | {"mlp.gate": "ffn_gate_inp"}

FAMILIES = [
    Family(
        "qwen3_moe",
        Qwen3Moe,
        _new_config,
        blocks.initialize,
        "Qwen3MoeForCausalLM",
        prefix="model.",
        without_effect=(
            *mixtures.WITHOUT_EFFECT,
            "max_window_layers|use_sliding_window",
            # These are read if any layer has experts.
            "num_(local_)?experts|num_experts_per_tok|moe_intermediate_size|norm_topk_prob",
        ),
        gguf=Gguf("qwen3moe", _config_of_gguf, _GGUF_NAMES, _gguf_metadata),
        # Published files have a tensor for each expert, which every release of transformers reads.
        layouts=mixtures.APART + mixtures.STACKED,
    )
]
