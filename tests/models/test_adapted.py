"""What an adapter brings beside its factors, and a folder that holds a model and an adapter."""

import json
import shutil
import warnings

import numpy as np
import peft
import pytest
from models.checkpoints import (
    byte_tokenizer,
    edit_json,
    edit_tensors,
    mean_kl,
    reference_logits,
    reference_model,
)
from models.lora import adapted_reference, make_adapter, make_base
from processes import run_here
from safetensors.numpy import load_file, save_file

from tensorproof.models import load
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.lora.base import base_record, check_base
from tensorproof.models.quantization.conversion import write_folder

IDS = [list(range(3, 250, 17))]
WEIGHTS = "adapter_model.safetensors"
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = make_base(tmp_path_factory.mktemp("base"), "llama", vocab_size=260, eos_token_id=256)
    (folder / "chat_template.jinja").write_text("the base's")
    return folder


@pytest.fixture(scope="module")
def shared_adapter(base, tmp_path_factory):
    return make_adapter(base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(shared_adapter, tmp_path):
    return shutil.copytree(shared_adapter, tmp_path / "adapter")


@pytest.fixture
def both(base, adapter):
    return shutil.copytree(base, adapter, dirs_exist_ok=True)


def logits(name, **options):
    return load(name, **options)(IDS).numpy()


def test_a_folder_that_holds_an_adapter_runs_as_in_transformers(base, both):
    wanted = reference_logits(reference_model(both), IDS)
    assert mean_kl(wanted, logits(base)) > 1e-4
    assert mean_kl(wanted, logits(both)) < 1e-10
    assert mean_kl(wanted, logits(str(both), adapter=both / ".")) < 1e-10
    loaded = open_checkpoint(both).load("cpu", None, None)
    assert any(name.endswith("lora_A.weight") for name, _ in loaded.module.named_parameters())


def test_no_command_leaves_a_folders_own_adapter_out(both, shared_adapter, tmp_path):
    for command in (["convert", both], ["merge", both, both]):
        assert run_here(*command, "--out", tmp_path / command[0]).returncode == 0
        assert mean_kl(logits(both), logits(tmp_path / command[0])) < 1e-10
    (text := tmp_path / "text.txt").write_text("The ferry left at seven. " * 100)
    for command in (["finetune", both, text], ["merge", both, shared_adapter]):
        refused = run_here(*command, "--out", tmp_path / "out")
        assert refused.returncode
        assert f"tensorproof merge {both} {both}" in refused.stderr
    with pytest.raises(ValueError, match="first merge the two"):
        load(both, adapter=shared_adapter)


def test_an_adapter_alone_is_no_model(base, adapter):
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match="is an adapter and holds no model"):
            load(adapter)
        shutil.copy(base / "config.json", adapter)


def test_its_own_tokenizer_template_and_end_win_applied_and_merged(base, adapter, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    assert run_here("merge", base, adapter, "--out", tmp_path / "merged").returncode == 0
    for model in (load(base, adapter=adapter), load(tmp_path / "merged")):
        assert model.encode("<|end|>") == [257]
        assert model._generator.eos == (257, 256)
        template = model._generator.chat_template()
        assert (template.text, template.special_tokens["eos_token"]) == (TEMPLATE, "<|end|>")


def test_without_its_own_it_has_the_bases(base, adapter):
    checkpoint = load(base, adapter=adapter)._generator
    assert (checkpoint.eos, checkpoint.chat_template().text) == ((256,), "the base's")
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    assert load(base, adapter=adapter)._generator.eos == (3, 4)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama"])
def test_copies_of_the_bases_embeddings_are_let_pass(tmp_path, kind):
    base = make_base(tmp_path / "base", kind, dtype="bfloat16")
    plain, saved = make_adapter(base, tmp_path / "plain"), tmp_path / "saved"
    with warnings.catch_warnings(action="ignore"):
        adapted_reference(base, plain).save_pretrained(saved, save_embedding_layers=True)
    np.testing.assert_array_equal(logits(base, adapter=saved), logits(base, adapter=plain))

    tensors = load_file(saved / WEIGHTS)
    copies = [name for name in tensors if "lora_" not in name]
    assert copies
    for name in copies:
        save_file(tensors | {name: tensors[name] * 1.01}, saved / WEIGHTS)
        with pytest.raises(ValueError, match="replace the base's weights"):
            load(base, adapter=saved)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_copies_of_the_embedding_fit_a_base_that_was_converted(base, adapter, dtype, tmp_path):
    saved, half = tmp_path / "saved", tmp_path / "half"
    with warnings.catch_warnings(action="ignore"):
        adapted_reference(base, adapter).float().save_pretrained(saved, save_embedding_layers=True)
    assert run_here("convert", base, "--out", half, "--dtype", dtype).returncode == 0
    np.testing.assert_array_equal(logits(half, adapter=saved), logits(half, adapter=adapter))


def test_keys_that_leave_the_update_alone_are_let_pass(base, adapter):
    expected = logits(base, adapter=adapter)
    idle = {"ensure_weight_tying": True, "corda_config": {"corda_method": "ipm"}}
    idle |= {"lora_ga_config": {"scale": "stable"}, "loftq_config": {"loftq_bits": 4}}
    assert idle.keys() < peft.LoraConfig().to_dict().keys()
    edit_json(adapter / "adapter_config.json", **idle, author="A. Writer")
    np.testing.assert_array_equal(logits(base, adapter=adapter), expected)


def test_an_adapter_that_was_trained_here_knows_its_base_from_a_twin(base, adapter, tmp_path):
    save_file(load_file(adapter / WEIGHTS), adapter / WEIGHTS, base_record(open_checkpoint(base)))
    for name, options in {"half": ["--dtype", "bfloat16"], "packed": ["--bits", "4"]}.items():
        assert run_here("convert", base, "--out", tmp_path / name, *options).returncode == 0
        load(tmp_path / name, adapter=adapter)

    write_folder(open_checkpoint(base), twin := tmp_path / "twin", device="cpu")
    edit_tensors(twin, lambda tensors: {name: x * 1.01 for name, x in tensors.items()})
    with pytest.raises(ValueError, match=f"trained on {base}, with other weights than {twin}"):
        load(twin, adapter=adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    load(twin, adapter=adapter)


@pytest.mark.parametrize(
    ("given", "warns"),
    [("one/Tiny-1B", True), ("other/tiny-1b-instruct@v2", False), ("one/Tiny-1B-bnb", False)],
)
def test_without_a_record_the_names_of_twins_give_a_warning(base, caplog, given, warns):
    checkpoint = open_checkpoint(base)
    checkpoint.name = given
    check_base("adapter", "one/Tiny-1B-Instruct", {}, checkpoint)
    assert bool(caplog.messages) == warns
