"""Loading and merging PEFT's adapters, against PEFT itself."""

import json
import re
import shutil

import numpy as np
import pytest
from models.checkpoints import VOCABULARY, edit_json, mean_kl, reference_logits, reference_model
from models.gguf_files import tiny_llama, write
from models.lora import adapted_reference, make_adapter, make_base, run_command
from safetensors.numpy import load_file, save_file

from tensorproof.models import load, merge
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder

IDS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 30))
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\..*up_proj": 7},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20, "proj": 99},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="module")
def shared_adapter(base, tmp_path_factory):
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    return make_adapter(base, tmp_path_factory.mktemp("adapter"), target_modules=targets)


@pytest.fixture
def adapter(shared_adapter, tmp_path):
    return shutil.copytree(shared_adapter, tmp_path / "adapter")


def edit_factors(adapter, change):
    path = adapter / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


@pytest.mark.parametrize(
    ("kind", "base_options", "options"),
    [
        ("gpt2", {}, {"fan_in_fan_out": True}),
        ("gpt2", {}, {"target_modules": ["attn.c_proj", "lm_head"]}),
        ("gpt_neox", {"dtype": "float16"}, {"stored": "float16", "use_rslora": True}),
        ("gpt_neox", {}, {"target_modules": ["query_key_value", "lm_head"]}),
        ("llama", {"dtype": "bfloat16", "shard_size": "20KB"}, {"stored": "bfloat16", **PATTERNS}),
        ("llama", {}, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 0}),
        ("qwen2", {}, {"target_modules": r".*\.(k|up)_proj", "exclude_modules": ["1.mlp.up_proj"]}),
        ("qwen3", {"tie_word_embeddings": True}, {"target_modules": ["o_proj", "lm_head"]}),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits_applied_and_merged(
    tmp_path, capfd, kind, base_options, options
):
    base = make_base(tmp_path / "base", kind, **base_options)
    adapter = make_adapter(base, tmp_path / "adapter", **options)
    wanted = reference_logits(adapted_reference(base, adapter), IDS)
    assert mean_kl(wanted, load(base)(IDS).numpy()) > 1e-4
    assert mean_kl(wanted, load(base, adapter=adapter)(IDS).numpy()) < 1e-10

    merged = tmp_path / "merged"
    arguments = "merge", base, adapter, "--out", merged, "--dtype", "float32"
    assert run_command(capfd, *arguments) == (0, [], [])
    assert mean_kl(wanted, reference_logits(reference_model(merged), IDS)) < 1e-10
    assert mean_kl(wanted, load(merged)(IDS).numpy()) < 1e-10
    assert json.loads((merged / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_a_quantized_base_takes_the_adapter_of_its_weights_in_floats(base, tmp_path, capfd, form):
    if form == "gguf":
        packed = write(tmp_path / "base.gguf", *tiny_llama("Q4_0", attn_v="Q8_0", ffn_up="F32"))
    else:
        write_folder(open_checkpoint(base), packed := tmp_path / "packed", bits=4, device="cpu")
    write_folder(open_checkpoint(packed), floats := tmp_path / "floats", device="cpu")
    adapter = make_adapter(floats, tmp_path / "adapter")
    wanted = reference_logits(adapted_reference(floats, adapter), IDS)
    assert mean_kl(wanted, load(packed)(IDS).numpy()) > 1e-7
    assert mean_kl(wanted, load(packed, adapter=adapter)(IDS).numpy()) < 1e-10
    assert run_command(capfd, "merge", packed, adapter, "--out", tmp_path / "m")[:2] == (0, [])
    assert mean_kl(wanted, reference_logits(reference_model(tmp_path / "m"), IDS)) < 1e-10


def test_every_device_decodes_with_it_and_merges_it(base, shared_adapter, device, tmp_path):
    merge(base, shared_adapter, tmp_path, device=device)
    models = load(base, device, adapter=shared_adapter), load(tmp_path), load(base)
    adapted, merged, plain = (model.generate("a", max_tokens=8, temperature=0) for model in models)
    assert adapted == merged != plain


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("llama", {"hidden_size": 64}, r"misshapen \(.*q_proj.lora_A.weight is \[4, 32\] and not"),
        ("llama", {"num_hidden_layers": 3}, r"14 missing \(model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, r"14 unexpected \(model.layers.1"),
        ("gpt_neox", {}, "28 unexpected"),
    ],
)
def test_an_adapter_for_another_base_is_refused(base, adapter, tmp_path, kind, options, words):
    other = make_base(tmp_path / "other", kind, **options)
    with pytest.raises(ValueError, match=re.escape(f"made for {base}, does not fit {other}")) as e:
        load(other, adapter=adapter)
    assert re.search(words, str(e.value))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("lora_bias", True),
        ("bias", "all"),
        ("layer_replication", [[0, 2]]),
        ("a_newer_variant", {"on": 1}),
        ("init_lora_weights", "pissa_niter_4"),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("r", 0),
        ("lora_alpha", "8"),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", {"q_proj": None}),
        ("target_modules", [1]),
        ("layers_to_transform", "0"),
    ],
    ids=str,
)
def test_an_option_that_is_not_implemented_is_refused_by_name(base, adapter, key, value):
    edit_json(adapter / "adapter_config.json", **{key: value})
    with pytest.raises(ValueError, match=rf"adapter_config.json: {key}\b"):
        load(base, adapter=adapter)


def test_tensors_that_are_no_sound_factors_are_refused(base, adapter):
    first = min(load_file(adapter / "adapter_model.safetensors"))
    head = np.zeros((VOCABULARY, 32), "f4")
    for change, words in [
        (lambda t: t | {first: t[first] * np.nan}, "holds NaN or inf in"),
        (lambda t: t | {first: np.zeros(t[first].shape, "i4")}, "1 of an unsupported dtype"),
        (lambda t: t | {"lm_head.base_layer.weight": head}, "replace the base's weights"),
        (lambda t: t | {"model.embed_tokens.lora_embedding_A": head}, "1 for an embedding"),
        (lambda t: {}, "holds no LoRA factors"),
    ]:
        edit_factors(adapter, change)
        with pytest.raises(ValueError, match=words):
            load(base, adapter=adapter)


def test_a_folder_that_is_no_adapter_is_refused(base, adapter):
    with pytest.raises(FileNotFoundError, match="so it is no adapter"):
        load(base, adapter=base)
    pickled = (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="are never read"):
        load(base, adapter=adapter)
    with pytest.raises(NotADirectoryError, match="folder that holds adapter_config"):
        load(base, adapter=pickled)
