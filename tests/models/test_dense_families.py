"""Mistral, Phi-3, SmolLM3 and Gemma 3 and 4, against transformers in float64 on random weights."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from models.agreement import (
    IDS,
    WINDOW,
    InFloat64,
    assert_agrees,
    assert_close,
    exact_logits,
    exact_model,
    write_random,
)
from models.checkpoints import edit_json, edit_tensors, mean_kl
from models.dense import CASES, FULL, GEMMA_ROPE, SLIDING, config_of, longrope_config
from transformers.models.gemma3 import modeling_gemma3

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models import convert, finetune, load, merge
from tensorproof.models.generation.decoder import Decoder


def cases(quick):
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in CASES]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A case's folder and transformers' logits, which tests share, and so must not change."""

    @cache
    def make(case):
        folder = write_random(tmp_path_factory.mktemp(case), config_of(case))
        return folder, exact_logits(folder)

    return make


@pytest.mark.parametrize("case", cases(["mistral", "phi3", "smollm3", "gemma3", "gemma4-shared"]))
def test_each_family_matches_transformers(made, case, device):
    assert_agrees(*made(case), device)


@pytest.mark.parametrize("case", ["ministral", "ministral3", "gemma4-experts", "gemma4-unified"])
def test_their_variants_match_on_the_default_device(made, case):
    assert_agrees(*made(case))


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("mistral", {"sliding_window": None, "head_dim": None, "hidden_size": 36}),
        ("smollm3", {"no_rope_layers": ..., "no_rope_layer_interval": 3}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": WINDOW}),
        ("gemma3", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gemma4-shared", {"use_double_wide_mlp": False, "attention_k_eq_v": True}),
        ("gemma4-experts", {"per_layer_config": {2: {"head_dim": 6, "num_key_value_heads": 1}}}),
    ],
    ids=str,
)
def test_options_are_honoured(tmp_path, case, options):
    write_random(tmp_path, config_of(case, **options))
    assert_close(exact_logits(tmp_path), load(tmp_path)(IDS).numpy())


def test_gemma_3_caps_its_scores_though_transformers_does_not(made, tmp_path, monkeypatch):
    folder, uncapped = made("gemma3")
    edit_json(shutil.copytree(folder, tmp_path / "a") / "config.json", attn_logit_softcapping=1.5)
    eager = modeling_gemma3.eager_attention_forward

    def capped(layer, *operands, **options):
        return eager(layer, *operands, **options | {"softcap": layer.attn_logit_softcapping})

    monkeypatch.setattr(modeling_gemma3, "eager_attention_forward", capped)
    wanted = exact_logits(tmp_path / "a")
    assert mean_kl(wanted, uncapped) > 1e-3
    assert_agrees(tmp_path / "a", wanted)


def test_gemma_3_adds_one_to_its_gains_without_rounding_them(tmp_path):
    write_random(tmp_path, config_of("gemma3"), dtype="bfloat16")
    model = load(tmp_path)
    assert_close(exact_logits(tmp_path), model(IDS).numpy())
    norm, x = model.module.model.norm, tp.ones((1, 42))
    wanted = norm(x).numpy()
    np.testing.assert_array_equal(norm.to(tp.bfloat16)(x).numpy(), wanted)


def test_gemma_4_passes_over_the_keys_of_the_layers_that_share_and_no_others(made, tmp_path):
    folder, wanted = made("gemma4-shared")
    idle = {f"model.layers.3.self_attn.{n}.weight": np.ones(2, "f4") for n in ("k_norm", "v_proj")}
    edit_tensors(shutil.copytree(folder, tmp_path / "a"), lambda tensors: tensors | idle)
    assert_close(wanted, load(tmp_path / "a")(IDS).numpy())
    extra = {"model.layers.2.self_attn.v_proj.weight": np.ones(2, "f4")}
    folder = shutil.copytree(made("gemma4-experts")[0], tmp_path / "b")
    edit_tensors(folder, lambda tensors: tensors | extra)
    with pytest.raises(ValueError, match=r"1 unexpected \(layers.2.self_attn.v_proj"):
        load(folder)


def test_gemma_4_keeps_no_keys_and_reads_no_prompt_in_the_layers_that_share(made):
    model, lengths = load(made("gemma4-shared")[0]), []
    for layer in model.module.model.layers:
        layer.mlp.activation = lambda x: lengths.append(x.shape[1]) or x
    reader = Decoder(model._model, 37, batch=2)
    reader.feed(tp.asarray(IDS))
    assert lengths == [37, 37, 1, 1, 1]
    states = reader._step.cache._layers.values()
    assert [s.keys.shape[2] for s in states if isinstance(s, nn.KVCache)] == [WINDOW, 83, WINDOW]


@pytest.mark.parametrize("case", cases(["ministral3", "gemma4-shared"]))
def test_a_padded_row_has_its_own_logits(made, case):
    (folder, wanted), pad = made(case), 9
    rows = tp.asarray([IDS[0], np.roll(IDS[1], pad)])
    reader = Decoder(load(folder)._model, 37, batch=2, padding=[0, pad])
    for start, end in [(0, 12), (12, 13), (13, 30), (30, 31)]:
        logits = reader.feed(rows[:, start:end]).numpy()
        assert_close(wanted[[0, 1], [end - 1, end - 1 - pad]], logits, end)


@pytest.mark.parametrize("case", cases(["gemma4-shared"]))
def test_gradients_match_with_each_block_checkpointed(made, case):
    folder, pull = made(case)[0], np.random.default_rng(1).normal(size=(2, 37, 257))
    module, peer = load(folder, dtype="float64").module, exact_model(folder)
    with InFloat64():
        (peer(torch.tensor(IDS)).logits * torch.tensor(pull)).sum().backward()
    module.model.layers = [tp.checkpoint(block) for block in module.model.layers]
    ids, weights = tp.asarray(IDS), tp.asarray(pull)
    _, found = nn.value_and_grad(module, lambda: tp.sum(module(ids) * weights))()
    wanted = {name: parameter.grad.numpy() for name, parameter in peer.named_parameters()}
    for name in [name for name in wanted if ".experts." in name]:
        start, _, end = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if end == "gate_up_proj" else [end]
        split = np.split(wanted.pop(name), len(parts), axis=1)
        wanted |= {f"{start}.{part}.weight": x for part, x in zip(parts, split, strict=True)}
    assert found.keys() == wanted.keys()
    for name, gradient in wanted.items():
        np.testing.assert_allclose(found[name].numpy(), gradient, 1e-8, 1e-8, err_msg=name)


@pytest.mark.usefixtures("without_plots")
@pytest.mark.parametrize("case", cases(["phi3"]))
def test_a_model_is_tuned_merged_and_traced(made, tmp_path, case):
    (folder, bare), adapter = made(case), tmp_path / "adapter"
    (text := tmp_path / "text.txt").write_text("The ferry left at seven. " * 40)
    finetune(folder, text, adapter, steps=2, warmup=0, lr=0.02, context=16, rank=2)
    merge(folder, adapter, tmp_path / "merged")
    wanted, model = exact_logits(tmp_path / "merged"), load(folder, adapter=adapter)
    assert mean_kl(bare, wanted) > 1e-3
    assert_close(wanted, model(IDS).numpy())
    assert "block 2" in str(model.trace("The ferry left at seven"))


# Rows of whole groups, and only what llama.cpp can follow.
EVEN = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
FOR_GGUF = {
    "mistral": {"sliding_window": None},
    "ministral": {"layer_types": [FULL] * 3},
    "phi3": {"sliding_window": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": ..., "attention_bias": False}
    | {"mlp_bias": False},
    "gemma3": {"query_pre_attn_scalar": 16},
    "gemma4-shared": {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 257},
    "gemma4-experts": {"global_head_dim": 32, "moe_intermediate_size": 32},
    "gemma4-unified": {"global_head_dim": 32, "attention_bias": False},
}
QUICK_FOR_GGUF = ["ministral3", "smollm3", "gemma3", "gemma4-shared", "gemma4-experts"]


@pytest.mark.parametrize("case", [*cases(QUICK_FOR_GGUF), "longrope"])
def test_a_gguf_file_runs_as_its_folder_and_converts_back(tmp_path, case):
    options = EVEN | FOR_GGUF.get(case, {})
    config = longrope_config() if case == "longrope" else config_of(case, **options)
    wanted = exact_logits(write_random(tmp_path / "folder", config))
    convert(tmp_path / "folder", path := tmp_path / "model.gguf")
    assert_close(wanted, load(path)(IDS).numpy())
    convert(path, tmp_path / "back")
    assert_close(wanted, exact_logits(tmp_path / "back"))


def test_gemma_4_quantizes_the_table_for_its_layers(tmp_path):
    write_random(tmp_path / "a", config_of("gemma4-shared", **EVEN | FOR_GGUF["gemma4-shared"]))
    wanted = load(tmp_path / "a")(IDS).numpy()
    for out in (tmp_path / "8", tmp_path / "8.gguf"):
        convert(tmp_path / "a", out, bits=8)
        model = load(out)
        assert model.module.model.embed_tokens_per_layer.weight.is_quantized
        assert mean_kl(wanted, model(IDS).numpy()) < 0.05
    assert not model.module.model.per_layer_model_projection.weight.is_quantized


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("mistral", "llama.cpp would ignore its sliding_window of 7"),
        ("phi3", "llama.cpp would ignore its sliding_window of 7"),
        ("smollm3", "no no_rope_layers but those of every 4th layer"),
        ("gemma3", "cannot follow its query_pre_attn_scalar"),
        ("gemma4-shared", "the layers with keys to end in a sliding and a full one"),
    ],
)
def test_no_gguf_file_is_written_that_llama_cpp_would_run_otherwise(made, tmp_path, case, message):
    with pytest.raises(ValueError, match=message):
        convert(made(case)[0], tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window must be an integer from 1"),
        ("ministral", {"sliding_window": None}, "sliding_window must be an integer from 1"),
        ("ministral", {"layer_types": [FULL]}, "layer_types must be .* for 3 layers"),
        ("mistral", {"partial_rotary_factor": 0.4}, "partial_rotary_factor is not supported"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 1}}, "not run: rope_parameters.l"),
        ("phi3", {"auto_map": {"AutoModel": "modeling_own.Phi3"}}, "auto_map is not supported"),
        ("phi3", {"interpolate_factor": 2}, "interpolate_factor must be 1, but is 2"),
        ("phi3", {"rope_parameters": {"type": "su"}}, "short_factor must be 5 positive"),
        (
            "mistral",
            {"rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_theta": 7}},
            "whose rope_theta would be lost",
        ),
        ("ministral", {"rope_parameters": GEMMA_ROPE}, "not run: rope_parameters.\\w+_attention"),
        ("gemma4-shared", {"rope_scaling": {"type": "yarn"}}, "rope_scaling is not supported"),
        ("phi3", {"lm_head_bias": True}, "not run: lm_head_bias;"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers must be 0 or 1 for each of 3"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is not"),
        ("gemma3", {"hidden_act": "silu"}, "hidden_act must be the same as hidden_activation"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "not run: rope_parameters.rope_theta;"),
        (
            "gemma3",
            {"rope_parameters": GEMMA_ROPE | {SLIDING: {"factor": 2}}},
            "not run: rope_parameters.sliding_attention.factor;",
        ),
        ("gemma4-shared", {"use_bidirectional_attention": "all"}, 'must be null or "vision"'),
        ("gemma4-shared", {"num_kv_shared_layers": 4}, "so few that each type of layer has keys"),
        ("gemma4-shared", {"vocab_size_per_layer_input": 9}, "must be vocab_size at least"),
        ("gemma4-shared", {"per_layer_config": {"4": {"head_dim": 4}}}, "for layers 1 and 4"),
        ("gemma4-shared", {"per_layer_config": {"5": {}}}, "by the numbers of the 5 layers"),
        ("gemma4-shared", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "config.1.skip is not"),
        ("gemma4-shared", {"attn_logit_softcapping": 5}, "not run: attn_logit_softcapping;"),
        ("gemma4-experts", {"layer_types": [SLIDING] * 3}, "a list that ends in full_attention"),
        ("gemma4-experts", {"top_k_experts": 6}, "top_k_experts must be an integer from 1 to 5"),
    ],
    ids=str,
)
def test_what_would_run_wrongly_is_refused_by_name(made, tmp_path, case, changes, message):
    config = json.loads((made(case)[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
