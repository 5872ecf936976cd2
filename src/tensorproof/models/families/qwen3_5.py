"""Qwen3.5's text models: Gated DeltaNet in most blocks, and gated attention in the others.

Their rotary positions have sections for an image's rows and columns. In a text all sections count
the same tokens, which leaves plain RoPE on a part of each head.
"""

from collections.abc import Callable
from functools import partial

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks, mixtures
from tensorproof.models.families.blocks import FULL, Block, Body, CausalLM
from tensorproof.models.families.family import ACTIVATIONS, Family, Sizes, initialize_normal
from tensorproof.models.families.gguf import (
    MINUS_EXP,
    PLUS_ONE,
    USUAL_NAMES,
    Gguf,
    GgufOptions,
    Order,
    Stored,
    swapped,
)
from tensorproof.models.families.multimodal import Multimodal
from tensorproof.models.families.rope import read_rotary
from tensorproof.nn.delta import draw_decays

LINEAR = "linear_attention"

_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
}
_MOE_DEFAULTS = _DEFAULTS | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
# From config.json's to llama.cpp's.
_EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


class GatedAttention(nn.Module):
    """`q_proj` gives each head its query, and then a gate for its result."""

    joined = ("q_proj", "k_proj", "v_proj")

    def __init__(self, config: Config, sizes: Sizes, rotary: nn.RotaryEmbedding) -> None:
        head_dim, bias = config.size("head_dim"), config.flag("attention_bias", False)
        self.num_heads, kv_heads = sizes.heads, sizes.key_heads or sizes.heads
        self.q_proj = nn.Linear(sizes.width, 2 * sizes.heads * head_dim, bias)
        self.k_proj = nn.Linear(sizes.width, kv_heads * head_dim, bias)
        self.v_proj = nn.Linear(sizes.width, kv_heads * head_dim, bias)
        self.o_proj = nn.Linear(sizes.heads * head_dim, sizes.width, bias)
        norm = blocks.read_norm(config, zero_centered=True)
        self.q_norm, self.k_norm = norm(head_dim), norm(head_dim)
        self.attend = nn.DotProductAttention(kv_heads, head_dim, rotary=rotary)

    def forward(
        self, x: tp.Tensor, cache: nn.CacheStep | None = None, *, last_only: bool = False
    ) -> tp.Tensor:
        q, k, v = nn.joined_linear(x, (self.q_proj, self.k_proj, self.v_proj))
        q, gate = tp.split(nn.split_heads(q, self.num_heads), 2, axis=-1)
        k, v = (nn.split_heads(part, self.attend.num_kv_heads) for part in (k, v))
        attended = self.attend(self.q_norm(q), self.k_norm(k), v, cache, last_only=last_only)
        gate = nn.merge_heads(tp.sigmoid(gate[:, :, -1:] if last_only else gate))
        y: tp.Tensor = self.o_proj(attended * gate)
        return y


class SparseMLP(nn.Module):
    """Each token's own experts, and beside them one that all share, behind a gate."""

    def __init__(self, config: Config, sizes: Sizes) -> None:
        activation = config.choice("hidden_act", ACTIVATIONS, "silu")
        experts, self.top_k = mixtures.read_experts(config, count=256, top_k=8)
        self.gate = nn.Linear(sizes.width, experts, bias=False)
        own_width = config.size("moe_intermediate_size", 512)
        self.experts = nn.GatedExperts(experts, sizes.width, own_width, activation=activation)
        shared_width = config.size("shared_expert_intermediate_size", 512)
        self.shared_expert = nn.GatedMLP(sizes.width, shared_width, activation=activation)
        self.shared_expert_gate = nn.Linear(sizes.width, 1, bias=False)

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        shared = self.shared_expert(x) * tp.sigmoid(self.shared_expert_gate(x))
        y: tp.Tensor = self.experts(x, nn.route(self.gate(x), self.top_k)) + shared
        return y


def _delta_net(config: Config, width: int) -> Callable[[], nn.GatedDeltaNet]:
    heads = config.size("linear_num_value_heads", 32)
    return partial(
        nn.GatedDeltaNet,
        width,
        heads,
        config.divisor("linear_num_key_heads", 16, "the value heads", heads),
        config.size("linear_key_head_dim", 128),
        config.size("linear_value_head_dim", 128),
        kernel_size=config.size("linear_conv_kernel_dim", 4),
        eps=config.number("rms_norm_eps", 1e-6),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
    )


def _require_usual(config: Config) -> None:
    """Published configs spell out choices that transformers has made for good."""
    config.refuse("mlp_only_layers")
    config.choice("output_gate_type", dict.fromkeys(("swish", "silu")), "swish")
    for key in ("attn_output_gate", "norm_topk_prob"):
        if not config.flag(key, True):
            raise config.invalid(key, "true")


class Qwen35(CausalLM):
    def __init__(self, config: Config, has_experts: bool = False) -> None:
        config = config.with_defaults(_MOE_DEFAULTS if has_experts else _DEFAULTS)
        _require_usual(config)
        sizes, norm = blocks.read_sizes(config), blocks.read_norm(config, zero_centered=True)
        sections = ("mrope_section", "mrope_interleaved")
        rotary = read_rotary(
            config, config.size("head_dim"), sizes.context, share=0.25, without_effect=sections
        )
        usual = blocks.every_nth_full(
            sizes.layers, config.size("full_attention_interval", 4), LINEAR
        )
        delta_net = _delta_net(config, sizes.width)
        config.flag("attention_bias", False)  # which is idle if no block attends

        def block(kind: str) -> Block:
            mlp = SparseMLP(config, sizes) if has_experts else blocks.read_mlp(config, sizes)
            if kind == LINEAR:
                return Block(sizes.width, norm, delta_net(), mlp, "linear_attn")
            return Block(sizes.width, norm, GatedAttention(config, sizes, rotary), mlp)

        layers = [*map(block, blocks.read_layer_types(config, usual, (LINEAR, FULL)))]
        super().__init__(config, sizes, Body(sizes, layers, norm(sizes.width)))


def _new_config(name: str, has_experts: bool, sizes: Sizes) -> dict[str, object]:
    config = blocks.new_config(name, sizes)
    head_dim = sizes.width // sizes.heads
    kinds = blocks.every_nth_full(sizes.layers, 4, LINEAR)
    config |= {
        "layer_types": [*kinds[:-1], FULL],  # transformers cannot run a model that never attends
        "linear_num_key_heads": sizes.key_heads or sizes.heads,
        "linear_num_value_heads": sizes.heads,
        "linear_key_head_dim": head_dim,
        "linear_value_head_dim": head_dim,
        "partial_rotary_factor": 1.0 if head_dim % 8 else 0.25,
    }
    if has_experts:
        # A token passes three small MLPs, which together are about as wide as a dense one.
        share = 32 * -(-(sizes.mlp_width or 8 * sizes.width // 3) // 96)
        del config["intermediate_size"]
        config |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": share}
        config |= {"shared_expert_intermediate_size": share}
    return config


def _initialize(module: nn.Module, key: tp.Tensor) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.GatedDeltaNet)]
    of_matrices, *of_layers = tp.random.split(key, 1 + len(layers))
    initialize_normal(module, of_matrices, residual=["o_proj", "out_proj", "down_proj"])
    for layer, own in zip(layers, of_layers, strict=True):
        draw_decays(layer, own)


def _config_of_gguf(has_experts: bool, options: GgufOptions) -> dict[str, object]:
    # The last blocks may be a draft model's, which guesses further tokens.
    all_layers = options.layers()
    if (layers := all_layers - options.count("nextn_predict_layers")) < 1:
        raise options.metadata.invalid(options.key("nextn_predict_layers"), "below the blocks")
    for drafting in range(layers, all_layers):
        options.pass_over(rf"blk\.{drafting}\..*")
    kinds = blocks.every_nth_full(layers, options.size("full_attention_interval", 4), LINEAR)
    if options.has("attention.recurrent_layers"):
        kinds = [
            LINEAR if flag else FULL for flag in options.per_layer("attention.recurrent_layers")
        ]
    head_dim, heads = options.size("attention.key_length"), options.size("ssm.time_step_rank")
    options.require("attention.value_length", head_dim, "the width of a key")
    state_size = options.size("ssm.state_size")
    options.require("ssm.inner_size", heads * state_size, "the value heads times ssm.state_size")
    turned = options.size("rope.dimension_count", head_dim, at_most=head_dim)
    _require_text_sections(options, turned // 2)
    # Half a feature more, so that rounding down gives the count again.
    share = (
        turned / head_dim
        if int(turned / head_dim * head_dim) == turned
        else (turned + 0.5) / head_dim
    )
    config: dict[str, object] = {
        "hidden_size": options.size("embedding_length"),
        "max_position_embeddings": options.size("context_length"),
        "num_hidden_layers": layers,
        "layer_types": kinds[:layers],
        "num_attention_heads": options.size("attention.head_count"),
        "num_key_value_heads": options.size("attention.head_count_kv"),
        "head_dim": head_dim,
        "rope_parameters": options.rope_parameters() | {"partial_rotary_factor": share},
        "rms_norm_eps": options.epsilon("layer_norm_rms"),
        "linear_num_key_heads": options.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": state_size,
        "linear_value_head_dim": state_size,
        "linear_conv_kernel_dim": options.size("ssm.conv_kernel"),
    }
    if not has_experts:
        return config | {"intermediate_size": options.size("feed_forward_length")}
    options.key("feed_forward_length")  # No block has such an MLP.
    return config | {key: options.size(option) for key, option in _EXPERT_KEYS.items()}


def _require_text_sections(options: GgufOptions, pairs: int) -> None:
    """llama.cpp deals the pairs to three sections in turn. One that finds no room never turns."""
    key = options.key("rope.dimension_sections")
    sections = options.metadata.get(key)
    is_list = isinstance(sections, list) and len(sections) == 4
    if not (is_list and all(type(n) is int and n >= 0 for n in sections) and sum(sections)):
        raise options.metadata.invalid(key, "four counts")
    sectors = range(min(pairs, sum(sections)))
    if any(sector >= 3 * sections[sector % 3] for sector in sectors):
        raise options.metadata.invalid(key, f"sections that turn all {pairs} pairs of a text")


def _gguf_metadata(module: Qwen35) -> dict[str, object]:
    layers = [m for m in module.modules() if isinstance(m, nn.GatedDeltaNet)]
    attention = next((m for m in module.modules() if isinstance(m, GatedAttention)), None)
    if not layers or attention is None or attention.attend.rotary is None:
        raise ValueError("llama.cpp needs layer_types of both kinds in a Qwen3.5")
    if attention.o_proj.bias is not None:
        raise ValueError("llama.cpp has no attention_bias in a Qwen3.5")
    first, pairs = layers[0], attention.attend.rotary.dim // 2
    if first.key_dim != first.value_dim:
        raise ValueError("llama.cpp needs linear_key_head_dim to equal linear_value_head_dim")
    metadata: dict[str, object] = {
        "attention.recurrent_layers": [hasattr(b, "linear_attn") for b in module.model.layers],
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "ssm.conv_kernel": first.conv1d.kernel_size,
        "ssm.state_size": first.key_dim,
        "ssm.group_count": first.num_key_heads,
        "ssm.time_step_rank": first.num_heads,
        "ssm.inner_size": first.num_heads * first.value_dim,
    }
    if mlp := next((m for m in module.modules() if isinstance(m, SparseMLP)), None):
        metadata |= mixtures.gguf_metadata(mlp.experts, mlp.top_k)
        metadata["expert_shared_feed_forward_length"] = mlp.shared_expert.up_proj.out_features
        metadata["feed_forward_length"] = None
    return metadata


def _tiled(layer: nn.GatedDeltaNet, width: int = 1, after: int = 0) -> Order:
    """In llama.cpp value head `h` has key head `h % key heads`, and here `h // group`."""
    return swapped(layer.num_key_heads, layer.num_heads // layer.num_key_heads, width, after=after)


def _tiled_values(layer: nn.GatedDeltaNet) -> Order:
    return _tiled(layer, layer.value_dim)


def _tiled_channels(layer: nn.GatedDeltaNet) -> Order:
    return _tiled(layer, layer.value_dim, after=2 * layer.num_key_heads * layer.key_dim)


_GGUF_NAMES: dict[str, str | Stored] = {
    **USUAL_NAMES,
    "input_layernorm": Stored("attn_norm", values=PLUS_ONE),
    "post_attention_layernorm": Stored("post_attention_norm", values=PLUS_ONE),
    "q_norm": Stored("attn_q_norm", values=PLUS_ONE),
    "k_norm": Stored("attn_k_norm", values=PLUS_ONE),
    "norm": Stored("output_norm", values=PLUS_ONE),
    "linear_attn.norm": "ssm_norm",
    "in_proj_qkv": Stored("attn_qkv", rows=_tiled_channels),
    "in_proj_z": Stored("attn_gate", rows=_tiled_values),
    "in_proj_b": Stored("ssm_beta", rows=_tiled),
    "in_proj_a": Stored("ssm_alpha", rows=_tiled),
    "conv1d": Stored("ssm_conv1d", rows=_tiled_channels, squeezed=True),
    "A_log": Stored("ssm_a", rows=_tiled, values=MINUS_EXP),
    "dt_bias": Stored("ssm_dt.bias", rows=_tiled),
    "out_proj": Stored("ssm_out", columns=_tiled_values),
    "mlp.gate": "ffn_gate_inp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    **mixtures.GGUF_NAMES,
    **{f"shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}


def _family(whole: str, architecture: str, in_gguf: str, has_experts: bool) -> Family:
    name = f"{whole}_text"
    return Family(
        name,
        partial(Qwen35, has_experts=has_experts),
        partial(_new_config, name, has_experts),
        _initialize,
        architecture,
        prefix="model.",
        unused_tensors=r"mtp\..*",
        # The state is always float32 or wider, and nothing here drafts tokens.
        without_effect=("mamba_ssm_dtype", r"mtp_\w+", *mixtures.WITHOUT_EFFECT),
        gguf=Gguf(in_gguf, partial(_config_of_gguf, has_experts), _GGUF_NAMES, _gguf_metadata),
        multimodal=Multimodal(whole, "visual", ("language_model_only",), ties_embeddings=False),
        layouts=mixtures.STACKED + mixtures.APART if has_experts else (),
    )


FAMILIES = [
    _family("qwen3_5", "Qwen3_5ForCausalLM", "qwen35", has_experts=False),
    _family("qwen3_5_moe", "Qwen3_5MoeForCausalLM", "qwen35moe", has_experts=True),
]
