"""Hugging Face folders with MXFP4 and float8 weights, against their expansions in float64."""

import re

import gguf
import pytest
import torch
import transformers
from models.agreement import (
    IDS,
    assert_agrees,
    assert_close,
    exact_logits,
    odd_config,
    write_random,
)
from models.dense import config_of
from models.sparse import WIDE, in_float8, in_mxfp4, tensors_of, twin, write_sparse

from tensorproof.kernels.quantized_matrix import bytes_of
from tensorproof.models import convert, load
from tensorproof.models.formats import filling
from tensorproof.serialization import reader

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
RAGGED = {"hidden_size": 150, "intermediate_size": 300, "num_hidden_layers": 1}


def compressed(**weights):
    usual = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    usual |= {"observer": "minmax", "observer_kwargs": {}, "group_size": None, "actorder": None}
    group = {"targets": ["Linear"], "weights": usual | weights, "output_activations": None}
    group["input_activations"] = usual | {"dynamic": True, "strategy": "token"}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "global_compression_ratio": 1.4,
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    """So that a matrix takes several reads, which end inside its blocks, on several threads."""
    monkeypatch.setattr(filling, "FILL_BYTES", 7000)
    monkeypatch.setattr(reader, "_SKIPPING_BYTES", 500)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    root = tmp_path_factory.mktemp("mxfp4")
    floats = write_sparse(root / "floats", "gpt_oss", **WIDE)
    stored, exact = in_mxfp4(tensors_of(floats))
    folder = twin(floats, root / "stored", stored, quantization_config=MXFP4)
    return folder, exact, exact_logits(twin(floats, root / "exact", exact))


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    root, experts = tmp_path_factory.mktemp("floats"), RAGGED | {"moe_intermediate_size": 131}
    return {
        "dense": write_random(root / "dense", odd_config("qwen3", **RAGGED)),
        "apart": write_sparse(root / "apart", "qwen3_moe", **experts),
        "fused": write_sparse(
            root / "fused", "qwen3_moe", saving={"save_original_format": False}, **experts
        ),
    }


def test_mxfp4_experts_give_the_logits_of_their_values(mxfp4, device):
    folder, _, wanted = mxfp4
    assert_close(wanted, load(folder, device)(IDS).numpy())
    if device == "cpu":  # which has other kernels for a few rows
        assert_agrees(folder, wanted, device)


def test_mxfp4_stays_as_stored_and_expands_as_in_transformers(mxfp4, tmp_path):
    folder, exact, _ = mxfp4
    weight = load(folder, "cpu").module.model.layers[0].mlp.experts.gate_proj.weight
    assert 8 * bytes_of(weight._stored()) / weight.size == 4.25
    convert(folder, tmp_path / "out")
    torch.testing.assert_close(tensors_of(tmp_path / "out"), exact, rtol=0, atol=0)
    load(folder).save(tmp_path / "saved")
    torch.testing.assert_close(tensors_of(tmp_path / "saved"), exact, rtol=0, atol=0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.float32
    )
    torch.testing.assert_close(theirs.state_dict(), exact, rtol=0, atol=0, check_dtype=False)


def test_mxfp4_goes_into_a_gguf_file_unchanged(mxfp4, tmp_path):
    folder, exact, wanted = mxfp4
    convert(folder, path := tmp_path / "model.gguf")
    stored = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_up_exps.weight")
    assert stored.tensor_type.name == "MXFP4"
    up = exact["model.layers.1.mlp.experts.gate_up_proj"][..., 1::2].mT
    assert (gguf.dequantize(stored.data, stored.tensor_type) == up.numpy()).all()
    assert_close(wanted, load(path)(IDS).numpy())


SCHEMES = {
    "blocks": (BLOCKS, (128, 128), "_scale_inv", {}),
    "wide blocks": (FP8 | {"weight_block_size": [48, 256]}, (48, 256), "_scale_inv", {}),
    "exponents": (
        BLOCKS | {"scale_fmt": "ue8m0"},
        (128, 128),
        "_scale_inv",
        {"scale_dtype": torch.float8_e8m0fnu},
    ),
    "tensor": (FP8, (None, None), "_scale", {"flat": True}),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        (1, None),
        "_scale",
        {},
    ),
    "channel": (
        compressed(strategy="channel"),
        (1, None),
        "_scale",
        {"scale_dtype": torch.bfloat16},
    ),
    "group": (compressed(strategy="group", group_size=128), (1, 128), "_scale", {}),
    "block": (compressed(strategy="block", block_structure=[128, 128]), (128, 128), "_scale", {}),
}


def float8_twins(source, root, scheme):
    section, block, ending, options = SCHEMES[scheme]
    stored, exact = in_float8(tensors_of(source), block, ending, **options)
    stored["model.layers.0.self_attn.q_proj.input_scale"] = torch.tensor(0.1)
    folder = twin(source, root / "stored", stored, quantization_config=section)
    return folder, twin(source, root / "exact", exact)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("layout", ["apart", "fused"])
def test_float8_weights_are_their_codes_times_their_scales(floats, tmp_path, layout, scheme):
    folder, exact = float8_twins(floats[layout], tmp_path, scheme)
    ours, wanted = (dict(load(f, "cpu").module.named_parameters()) for f in (folder, exact))
    for name, parameter in ours.items():
        assert parameter.is_quantized == ("_proj" in name)
        # The product is rounded once, to float32.
        assert (parameter.numpy() == wanted[name].numpy().astype("float32")).all(), name


@pytest.mark.parametrize("layout", [pytest.param("dense", marks=pytest.mark.slow), "apart"])
def test_float8_models_give_the_logits_of_their_values(floats, tmp_path, layout, device, caplog):
    folder, exact = float8_twins(floats[layout], tmp_path, "blocks")
    assert_close(exact_logits(exact), load(folder, device)(IDS).numpy())
    assert "Activations stay unquantized" in caplog.text


def test_a_gemma4_in_float8_has_a_tensor_for_each_expert(tmp_path):
    source = write_random(tmp_path / "floats", config_of("gemma4-experts"))
    stored, exact = in_float8(tensors_of(source), (1, None), "_scale")
    for name in [name for name in stored if ".experts." in name]:
        start, _, last = name.rpartition(".")
        parts, _, ending = last.partition("_proj")
        for expert, rows in enumerate(stored.pop(name)):
            for part, own in zip(kinds := parts.split("_"), rows.chunk(len(kinds)), strict=True):
                stored[f"{start}.{expert}.{part}_proj.weight{ending}"] = own.clone()
    section = compressed(strategy="channel")
    folder = twin(source, tmp_path / "stored", stored, quantization_config=section)
    assert_close(exact_logits(twin(source, tmp_path / "exact", exact)), load(folder)(IDS).numpy())


def test_float8_blocks_expand_as_in_transformers(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    source = write_sparse(tmp_path / "floats", "qwen3_moe", head_dim=64, **sizes)
    stored, _ = in_float8(tensors_of(source), (128, 128), "_scale_inv")
    folder = twin(source, tmp_path / "stored", stored, quantization_config=BLOCKS)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
        dtype=torch.float32,
        experts_implementation="eager",
    )
    assert_close(exact_logits(theirs.double()), load(folder)(IDS).numpy())


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"quant_method": "awq"}, "'awq' is not supported"),
        ({"quant_method": ["fp8"]}, "is not supported"),
        (FP8 | {"fmt": "e5m2"}, "fmt"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"weight_block_size": [32, 32]}, "weight_block_size"),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size"),
        (FP8 | {"use_hadamard": True}, "use_hadamard"),
        (MXFP4 | {"activation_format": "mxfp4"}, "activation_format"),
        (compressed() | {"format": "pack-quantized"}, "format"),
        (compressed() | {"quantization_status": "initialized"}, "quantization_status"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed() | {"config_groups": {}}, "config_groups"),
        (compressed(type="int"), "group_0.weights.type"),
        (compressed(num_bits=4), "num_bits"),
        (compressed(symmetric=False), "symmetric"),
        (compressed(strategy="group", group_size=32), "group_size"),
    ],
)
def test_other_quantizations_are_refused_by_name(floats, tmp_path, section, named):
    source = floats["dense"]
    with pytest.raises(ValueError, match=re.escape(named)):
        load(twin(source, tmp_path / "other", tensors_of(source), quantization_config=section))


UP = "model.layers.0.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}_scale_inv"), "1 missing (layers.0.mlp.experts.2.up_proj.weight_sc"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(2, 3)}), "is [2, 3] and not [2, 2]"),
        (lambda t: t.update({UP: t[UP].view(torch.float8_e5m2)}), "up_proj.weight is F8_E5M2"),
        (lambda t: t.update({"lm_head.weight_scale_inv": torch.ones(1)}), "1 unexpected (lm_head"),
    ],
)
def test_a_fault_in_float8_tensors_is_named(floats, tmp_path, change, message):
    stored, _ = in_float8(tensors_of(floats["apart"]), (128, 128), "_scale_inv")
    change(stored)
    with pytest.raises(ValueError, match=re.escape(message)):
        load(twin(floats["apart"], tmp_path / "damaged", stored, quantization_config=BLOCKS))


def test_codes_without_their_scales_or_their_config_are_refused(mxfp4, floats, tmp_path):
    folder, _, _ = mxfp4
    stored = tensors_of(folder)
    del stored["model.layers.1.mlp.experts.down_proj_scales"]
    with pytest.raises(ValueError, match=r"1 missing \(layers.1.mlp.experts.down_proj_scales\)"):
        load(twin(folder, tmp_path / "no scales", stored))
    stored, _ = in_float8(tensors_of(floats["dense"]), (128, 128), "_scale_inv")
    with pytest.raises(ValueError, match="is F8_E4M3"):
        load(twin(floats["dense"], tmp_path / "no config", stored))
