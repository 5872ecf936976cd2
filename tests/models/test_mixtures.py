"""qwen3_moe and gpt_oss against transformers in float64, and the files that they come in."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from models.agreement import IDS, WINDOW, assert_agrees, assert_close, exact_logits
from models.checkpoints import mean_kl
from models.sparse import WIDE, YARN, tensors_of, twin, write_sparse

from tensorproof import nn
from tensorproof.models import convert, load
from tensorproof.models.config import Config
from tensorproof.models.families import BUILT_IN
from tensorproof.models.families.family import WITHOUT_EFFECT

FUSED = {"save_original_format": False}
CASES = {
    "qwen3_moe": ("qwen3_moe", {}),
    "fused": ("qwen3_moe", {"saving": FUSED, "norm_topk_prob": False, "attention_bias": True}),
    "some dense": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": WINDOW, "rope_parameters": dict(YARN)}
        | {"saving": {"max_shard_size": "20KB"}, "tie_word_embeddings": True},
    ),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 1.3}),
    "gpt_oss, other options": (
        "gpt_oss",
        {"swiglu_alpha": 0.9, "attention_bias": False, "rope_parameters": ..., "dtype": "bfloat16"}
        | {"layer_types": ["full_attention", *["sliding_attention"] * 2]},
    ),
}
KINDS = ["qwen3_moe", "gpt_oss"]
OTHERS = [name for name in CASES if name not in KINDS]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def made(name):
        kind, options = CASES[name]
        folder = write_sparse(tmp_path_factory.mktemp("sparse"), kind, **options)
        return folder, exact_logits(folder)

    return made


@pytest.mark.parametrize("name", KINDS)
def test_logits_are_those_of_transformers(case, name, device):
    assert_agrees(*case(name), device)


@pytest.mark.parametrize("name", OTHERS)
def test_other_options_give_the_logits_of_transformers(case, name):
    assert_agrees(*case(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_options_do_so_on_every_device(case, name, device):
    assert_agrees(*case(name), device)


def test_the_cases_hold_each_layout(case):
    assert "model.layers.0.mlp.experts.4.up_proj.weight" in tensors_of(case("qwen3_moe")[0])
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_of(case("fused")[0])


def test_gpt_oss_has_its_own_yarn_by_default(case, tmp_path):
    folder, wanted = case("gpt_oss, other options")
    bare = twin(folder, tmp_path / "bare", tensors_of(folder), rope_parameters=None)
    assert_close(wanted, load(bare)(IDS).numpy())


@pytest.mark.parametrize("kind", KINDS)
def test_convert_and_save_write_the_published_tensors_again(case, kind, tmp_path):
    folder, _ = case(kind)
    convert(folder, tmp_path / "converted")
    load(folder).save(tmp_path / "saved")
    for name in ("converted", "saved"):
        torch.testing.assert_close(tensors_of(tmp_path / name), tensors_of(folder), rtol=0, atol=0)


def test_fused_experts_are_written_apart(case, tmp_path):
    folder, wanted = case("fused")
    convert(folder, tmp_path / "out")
    assert "model.layers.2.mlp.experts.4.gate_proj.weight" in tensors_of(tmp_path / "out")
    np.testing.assert_array_equal(exact_logits(tmp_path / "out"), wanted)


@pytest.mark.parametrize("kind", [pytest.param("qwen3_moe", marks=pytest.mark.slow), "gpt_oss"])
def test_quantized_experts_are_written_and_read(kind, tmp_path):
    own = {"moe_intermediate_size": 32} if kind == "qwen3_moe" else {}
    folder = write_sparse(tmp_path / "floats", kind, **WIDE, **own)
    convert(folder, tmp_path / "codes", bits=8)
    convert(tmp_path / "codes", tmp_path / "again")
    model = load(tmp_path / "codes")
    assert model.module.model.layers[1].mlp.experts.up_proj.weight.is_quantized
    assert_close(exact_logits(tmp_path / "again"), logits := model(IDS).numpy())
    assert mean_kl(exact_logits(folder), logits) < 0.05


EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(EXPERT), "1 missing (layers.1.mlp.experts.3.up_proj.weight)"),
        (
            lambda t: t.update({EXPERT.replace(".3.", ".5."): t[EXPERT].clone()}),
            "1 unexpected (layers.1.mlp.experts.5.up_proj.weight)",
        ),
        (
            lambda t: t.update({EXPERT: t[EXPERT].T}),
            "3.up_proj.weight is [42, 19] and not [19, 42]",
        ),
        (lambda t: t.update({EXPERT: t[EXPERT].half()}), "3.up_proj.weight is F16"),
        (
            lambda t: t.update({"model.layers.0.mlp.experts.down_proj": torch.zeros(5, 42, 19)}),
            "1 unexpected (layers.0.mlp.experts.down_proj)",
        ),
    ],
)
def test_a_fault_in_one_expert_is_named(case, tmp_path, change, message):
    folder, _ = case("qwen3_moe")
    change(tensors := tensors_of(folder))
    with pytest.raises(ValueError, match=re.escape(message)):
        load(twin(folder, tmp_path / "damaged", tensors))


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("qwen3_moe", "num_experts_per_tok", 6),
        ("qwen3_moe", "mlp_only_layers", "0"),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("qwen3_moe", "shared_expert_intermediate_size", 64),
        ("qwen3_moe", "layer_types", ["sliding_attention"] * 3),
        ("gpt_oss", "num_experts", 4),
        ("gpt_oss", "num_local_experts", 10**9),
        ("gpt_oss", "experts_per_token", 2),
        ("gpt_oss", "hidden_act", "gelu"),
        ("gpt_oss", "swiglu_limit", -1),
        ("gpt_oss", "sliding_window", None),
    ],
)
def test_an_option_that_cannot_be_run_is_named(case, tmp_path, kind, key, value):
    folder, _ = case(kind)
    with pytest.raises(ValueError, match=key):
        load(twin(folder, tmp_path / "other", tensors_of(folder), **{key: value}))


def test_a_config_of_too_many_experts_is_refused_before_they_are_listed(case, tmp_path):
    folder, _ = case("qwen3_moe")
    sizes = {"num_hidden_layers": 50, "num_experts": 4096, "num_local_experts": 4096}
    with pytest.raises(ValueError, match="614,400 tensors"):
        load(twin(folder, tmp_path / "huge", tensors_of(folder), **sizes))


COMMON = {"attention_dropout": 0.0, "hidden_act": "silu", "initializer_range": 0.02}
COMMON |= {"output_router_logits": False, "tie_word_embeddings": False, "use_cache": True}
COMMON |= {"transformers_version": "4.55.0", "torch_dtype": "bfloat16", "eos_token_id": 2}
# With every key that the published configs have, and their sizes.
PUBLISHED = {
    "qwen3_moe": {
        "attention_bias": False,
        "bos_token_id": 1,
        "decoder_sparse_step": 1,
        "head_dim": 128,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "max_position_embeddings": 40960,
        "max_window_layers": 48,
        "mlp_only_layers": [],
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "rope_scaling": None,
        "rope_theta": 1e6,
        "router_aux_loss_coef": 0.001,
        "sliding_window": None,
        "use_sliding_window": False,
        "vocab_size": 151936,
    },
    "gpt_oss": {
        "attention_bias": True,
        "experts_per_token": 4,
        "head_dim": 64,
        "hidden_size": 2880,
        "initial_context_length": 4096,
        "intermediate_size": 2880,
        "max_position_embeddings": 131072,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "num_attention_heads": 64,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 24,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "pad_token_id": 3,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "router_aux_loss_coef": 0.9,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "vocab_size": 201088,
        "rope_scaling": YARN
        | {"factor": 32.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
}


@pytest.mark.parametrize(("kind", "billions"), [("qwen3_moe", 30.5), ("gpt_oss", 20.9)])
def test_a_published_config_builds_a_model_of_its_size(tmp_path, kind, billions):
    family, config = BUILT_IN[kind], Config(tmp_path, COMMON | PUBLISHED[kind])
    with nn.without_weights():
        module = family.built(config)
    assert not config.unheeded(*WITHOUT_EFFECT, *family.without_effect)
    assert round(module.num_parameters() / 1e9, 1) == billions


@pytest.mark.parametrize("kind", KINDS)
def test_a_gguf_file_gives_its_folders_logits_and_tensors(kind, tmp_path):
    folder = write_sparse(tmp_path / "folder", kind)
    convert(folder, path := tmp_path / "model.gguf")
    assert_close(exact_logits(folder), load(path)(IDS).numpy())
    convert(path, tmp_path / "back")
    torch.testing.assert_close(tensors_of(tmp_path / "back"), tensors_of(folder), rtol=0, atol=0)
    assert_close(exact_logits(folder), exact_logits(tmp_path / "back"))


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("qwen3_moe", "norm_topk_prob", False),
        ("qwen3_moe", "mlp_only_layers", [1]),
        ("qwen3_moe", "attention_bias", True),
        ("qwen3_moe", "use_sliding_window", True),
        ("gpt_oss", "swiglu_limit", 3.0),
        ("gpt_oss", "attention_bias", False),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_not_written(tmp_path, kind, key, value):
    folder = write_sparse(tmp_path / "folder", kind, sliding_window=WINDOW, **{key: value})
    with pytest.raises(ValueError, match=key.removeprefix("use_sliding_")):
        convert(folder, tmp_path / "model.gguf")
