"""The config keys and the GGUF names that mixtures of experts share."""

from tensorproof import nn
from tensorproof.models.config import Config
from tensorproof.models.families import blocks
from tensorproof.models.families.family import Sizes
from tensorproof.models.families.gguf import GgufOptions
from tensorproof.models.families.layout import Layout

COUNT_KEYS = ("num_experts", "num_local_experts")  # transformers takes either
MOST_EXPERTS = 2**12
WITHOUT_EFFECT = ("output_router_logits", "router_aux_loss_coef")  # of a loss in training
GGUF_NAMES = {f"experts.{kind}_proj": f"ffn_{kind}_exps" for kind in ("gate", "up", "down")}

_GATE, _UP, _DOWN = _PARTS = [f"experts.{kind}_proj.weight" for kind in ("gate", "up", "down")]
APART = tuple(Layout(part.replace(".", ".{}.", 1), (part,), stacked=True) for part in _PARTS)
STACKED = (
    Layout("experts.gate_up_proj", (_GATE, _UP), stacked=True),
    Layout("experts.down_proj", (_DOWN,), stacked=True),
)


def read_experts(config: Config, count: int, top_k: int) -> tuple[int, int]:
    """How many a layer has, and how many a token takes. The arguments are the defaults."""
    key, other = COUNT_KEYS
    count = config.size(key, config.size(other, count, at_most=MOST_EXPERTS), at_most=MOST_EXPERTS)
    if config.size(other, count) != count:
        raise config.invalid(other, f"{count}, as {key} is")
    if (top_k := config.size("num_experts_per_tok", top_k)) > count:
        raise config.invalid("num_experts_per_tok", f"at most the {count} experts")
    return count, top_k


def new_config(sizes: Sizes) -> dict[str, object]:
    """Two of eight experts, each half as wide as a Llama's MLP, cost a token what that does."""
    width = sizes.mlp_width or 32 * -(-sizes.width // 24)
    return dict.fromkeys(COUNT_KEYS, 8) | {"num_experts_per_tok": 2, "intermediate_size": width}


def config_of_gguf(options: GgufOptions) -> dict[str, object]:
    return {
        **blocks.config_of_gguf(options),
        **dict.fromkeys(COUNT_KEYS, options.size("expert_count")),
        "num_experts_per_tok": options.size("expert_used_count"),
    }


def has_attention_bias(module: nn.Module) -> bool:
    return any(isinstance(m, nn.Attention) and m.o_proj.bias is not None for m in module.modules())


def gguf_metadata(experts: nn.GatedExperts, top_k: int) -> dict[str, object]:
    return {
        "expert_count": experts.up_proj.num_experts,
        "expert_used_count": top_k,
        "expert_feed_forward_length": experts.up_proj.out_features,
    }
