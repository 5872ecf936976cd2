"""Small configs of the families without experts, each with the options that its models use."""

import transformers
from models.agreement import WINDOW, odd_config

SLIDING, FULL = "sliding_attention", "full_attention"
SWITCH = 19  # of LongRoPE
LONGROPE = {"rope_type": "longrope", "rope_theta": 60.0, "partial_rotary_factor": 0.6}
LONGROPE |= {"short_factor": [1.0, 1.3, 1.9], "long_factor": [1.5, 4.0, 11.0]}
YARN = {"rope_type": "yarn", "rope_theta": 60.0, "factor": 5.0}
YARN |= {"original_max_position_embeddings": 11}
GEMMA_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 30.0},
    FULL: {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0},
}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 90.0, "partial_rotary_factor": 0.3}
GEMMA3 = {
    "sliding_window": WINDOW,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_parameters": GEMMA_ROPE,
    "query_pre_attn_scalar": 7,
    "final_logit_softcapping": 3.0,
}
GEMMA4 = {
    "sliding_window": WINDOW,
    "layer_types": [SLIDING, SLIDING, FULL],
    "rope_parameters": GEMMA_ROPE | {FULL: PROPORTIONAL},
    "global_head_dim": 14,
    "final_logit_softcapping": 3.0,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 3}
CASES = {
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "ministral": ("ministral", {"sliding_window": WINDOW, "layer_types": [FULL, SLIDING, FULL]}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 2, "llama_4_scaling_beta": 0.4}},
    ),
    "phi3": ("phi3", {"sliding_window": WINDOW, "hidden_size": 60, "head_dim": ...}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1], "attention_bias": True, "mlp_bias": True}),
    "gemma3": ("gemma3_text", GEMMA3),
    # As E2B and E4B are.
    "gemma4-shared": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 259},
    ),
    # As 26B-A4B is.
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | KEYS_AS_VALUES
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 13},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES | {"attention_bias": True}),
}


def config_of(case, **changes) -> transformers.PreTrainedConfig:
    kind, options = CASES[case]
    return odd_config(kind, **(options | changes))


def longrope_config(**changes):
    own = {"rope_parameters": LONGROPE, "original_max_position_embeddings": SWITCH}
    return config_of("phi3", **({"sliding_window": None} | own | changes))
