"""Configs in the forms that are published, which leave keys out and have others of their own.

Each is given small sizes, and must then mean to us what it means to transformers.
"""

import json

import pytest
import transformers
from models.agreement import IDS, ODD, WINDOW, assert_close, exact_logits, write_random
from models.dense import FULL, PROPORTIONAL, SLIDING

from tensorproof.models import convert, load

SIZES = {key: value for key, value in ODD.items() if "token" not in key}
SHARED_HEADS = {key: value for key, value in SIZES.items() if key != "head_dim"}
SHARED_HEADS |= {"hidden_size": 48}
USUAL = {"attention_dropout": 0.0, "initializer_range": 0.02, "torch_dtype": "bfloat16"}
USUAL |= {"use_cache": True, "transformers_version": "4.45.0", "pad_token_id": 0}
PHI3 = {**SHARED_HEADS, **USUAL, "model_type": "phi3", "embd_pdrop": 0.0, "resid_pdrop": 0.0}
PHI3 |= {"original_max_position_embeddings": 20, "rope_theta": 10000.0, "attention_bias": False}
PHI3["auto_map"] = {
    "AutoConfig": "microsoft/Phi-3-mini-4k-instruct--configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
}
GEMMA3 = {**SIZES, **USUAL, "model_type": "gemma3_text", "num_hidden_layers": 7}
GEMMA3 |= {"sliding_window": WINDOW, "attn_logit_softcapping": None}
GEMMA4 = {**SIZES, **USUAL, "model_type": "gemma4_text", "layer_types": [SLIDING, FULL] * 2}
GEMMA4 |= {"num_hidden_layers": 4, "global_head_dim": 14, "sliding_window": WINDOW}
GEMMA4 |= {"final_logit_softcapping": 30.0, "expert_intermediate_size": None, "num_experts": None}
GEMMA4 |= {"moe_intermediate_size": None, "top_k_experts": None, "enable_moe_block": False}
GEMMA4 |= {"rope_parameters": {FULL: PROPORTIONAL, SLIDING: {"rope_type": "default"}}}
GEMMA4["rope_parameters"][SLIDING]["rope_theta"] = 10000.0
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "patch_size": 2, "image_size": 4}
GEMMA4_WHOLE = {"model_type": "gemma4", "audio_config": None, "vision_config": None}
GEMMA4_WHOLE |= {"boa_token_id": 300, "eoa_token_index": 301, "video_token_id": 302}
GEMMA4_WHOLE |= {"eos_token_id": [1, 106], "vision_soft_tokens_per_image": 280}
CONFIGS = {
    "Mistral-7B-v0.1": SHARED_HEADS | USUAL | {"model_type": "mistral", "sliding_window": WINDOW},
    "Ministral-8B": {**SIZES, **USUAL, "model_type": "mistral", "sliding_window": WINDOW}
    | {"layer_types": [FULL, SLIDING, SLIDING], "rope_theta": 1e8},
    "Mistral-Small-3.1": {"model_type": "mistral3", "image_token_index": 999}
    | {"multimodal_projector_bias": False, "projector_hidden_act": "gelu", "spatial_merge_size": 2}
    | {"vision_feature_layer": -1, "vision_config": VISION | {"model_type": "pixtral"}}
    | {"text_config": SIZES | {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e9}},
    "Ministral-3, by its defaults": SIZES | {"model_type": "ministral3"},
    "Phi-3-mini-4k": PHI3 | {"rope_scaling": None, "sliding_window": WINDOW},
    "Phi-3-mini-128k": PHI3
    | {"rope_scaling": {"type": "su", "short_factor": [1.1] * 4, "long_factor": [1, 2, 5, 9]}},
    "Phi-4-mini": PHI3
    | {"auto_map": PHI3["auto_map"] | {"AutoTokenizer": "Xenova/gpt-4o"}, "sliding_window": 262144}
    | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False}
    | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 3, "long_factor": [1, 3, 9]}},
    "SmolLM3-3B": {**SHARED_HEADS, **USUAL, "model_type": "smollm3", "layer_types": [FULL] * 3}
    | {"max_window_layers": 28, "no_rope_layer_interval": 4, "no_rope_layers": [1, 0, 1]}
    | {"pretraining_tp": 2, "sliding_window": None, "use_sliding_window": False},
    "gemma-3-270m": GEMMA3
    | {"_sliding_window_pattern": 6, "layer_types": [SLIDING, FULL] * 3 + [FULL]}
    | {"use_bidirectional_attention": False, "rope_local_base_freq": 50.0, "rope_theta": 700.0},
    "gemma-3-1b": GEMMA3
    | {"cache_implementation": "hybrid", "sliding_window_pattern": 3, "rope_scaling": None},
    "gemma-3-4b": {"model_type": "gemma3", "boi_token_index": 300, "eoi_token_index": 301}
    | {"image_token_index": 302, "mm_tokens_per_image": 4, "eos_token_id": [1, 106]}
    | {"vision_config": VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}}
    | {"text_config": GEMMA3 | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}},
    "gemma-4-E2B": GEMMA4_WHOLE
    | {
        "text_config": GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_k_eq_v": False}
        | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 257}
        | {"num_global_key_value_heads": None, "use_bidirectional_attention": None}
    },
    "gemma-4-31B": GEMMA4_WHOLE
    | {
        "text_config": GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
        | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 262144}
        | {"use_bidirectional_attention": "vision"}
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_means_what_it_does_to_transformers(tmp_path, name):
    text, folder = json.dumps(CONFIGS[name]), tmp_path / "model"
    (tmp_path / "config.json").write_text(text)
    auto = transformers.AutoModelForImageTextToText if "text_config" in text else None
    write_random(folder, transformers.AutoConfig.from_pretrained(tmp_path), auto=auto)
    (folder / "config.json").write_text(text)
    assert_close(exact_logits(folder, auto=auto), load(folder)(IDS).numpy())
    if "auto_map" in text:  # whose code a copy lacks
        convert(folder, tmp_path / "copy")
        assert "auto_map" not in (tmp_path / "copy" / "config.json").read_text()
