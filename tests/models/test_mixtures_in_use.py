"""Mixtures of experts under training, adapters and `trace`, judged by transformers and PEFT."""

import json
import warnings

import peft
import pytest
import torch
from models.agreement import IDS, InFloat64, assert_close, exact_logits, exact_model
from models.checkpoints import mean_kl
from models.lora import run_command
from models.sparse import WIDE, in_mxfp4, tensors_of, twin, write_sparse
from safetensors.torch import load_file, save_file

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models import finetune, load, merge, train

KINDS = ["qwen3_moe", "gpt_oss"]
QUICK = {"steps": 8, "batch_size": 2, "lr": 0.02, "warmup": 0, "context": 16}


@pytest.fixture(scope="module", params=KINDS)
def base(request, tmp_path_factory):
    return write_sparse(tmp_path_factory.mktemp("base"), request.param, num_hidden_layers=2)


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorproof.models.training.running.try_plot", lambda store: None)
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog. " * 40)
    return tmp_path / "text.txt"


def adapted_logits(base, adapter):
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*missing adapter keys")
        return exact_logits(peft.PeftModel.from_pretrained(exact_model(base), adapter).double())


@pytest.mark.slow
def test_gradients_are_those_of_transformers(base, tmp_path):
    theirs, ids = exact_model(base), IDS[:, :12]
    with InFloat64():
        theirs(input_ids=torch.tensor(ids)).logits.square().mean().backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path)  # As weights, the gradients come to us under our names.
    wanted = load(tmp_path, dtype="float64").module.state_dict()
    module = load(base, dtype="float64").module
    _, gradients = nn.value_and_grad(module, lambda: tp.mean(module(tp.asarray(ids)) ** 2))()
    assert gradients.keys() == wanted.keys()
    for name, gradient in gradients.items():
        assert abs(gradient.numpy() - wanted[name].numpy()).max() < 1e-6, name


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_model_learns_and_loads_in_transformers(kind, text, tmp_path):
    train(text, tmp_path / "run", family=kind, layers=2, heads=2, width=16, **QUICK)
    log = [json.loads(line) for line in (tmp_path / "run/log.jsonl").read_text().splitlines()]
    losses = [entry["loss"] for entry in log if "loss" in entry]
    assert losses[-1] < losses[0] - 0.3
    model = load(tmp_path / "run")
    ids = IDS[:, :16] % model.module.vocab_size
    assert_close(exact_logits(tmp_path / "run", ids), model(ids).numpy())


def test_all_weights_train_on_from_mxfp4(text, tmp_path):
    floats = write_sparse(tmp_path / "floats", "gpt_oss", **WIDE)
    stored, exact = in_mxfp4(tensors_of(floats))
    base = twin(floats, tmp_path / "base", stored, quantization_config={"quant_method": "mxfp4"})
    train(text, tmp_path / "run", init=base, **QUICK | {"steps": 2, "lr": 1e-3})
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert 0 < (tensors_of(tmp_path / "run")[name] - exact[name]).abs().max() < 3e-3
    assert_close(exact_logits(tmp_path / "run"), load(tmp_path / "run")(IDS).numpy())


@pytest.mark.slow
def test_an_adapter_on_attention_is_the_same_in_peft_and_merged(base, text, tmp_path):
    finetune(base, text, adapter := tmp_path / "adapter", rank=2, **QUICK)
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["target_modules"] == ["k_proj", "o_proj", "q_proj", "v_proj"]
    wanted = adapted_logits(base, adapter)
    assert mean_kl(exact_logits(base), wanted) > 0.01
    assert_close(wanted, load(base, adapter=adapter)(IDS).numpy())
    merge(base, adapter, tmp_path / "merged")
    assert_close(wanted, exact_logits(tmp_path / "merged"))


def test_an_adapter_on_the_dense_layers_of_a_mixture_is_the_same_in_peft(text, tmp_path):
    base = write_sparse(tmp_path / "base", "qwen3_moe", num_hidden_layers=2, mlp_only_layers=[0])
    finetune(base, text, adapter := tmp_path / "adapter", rank=2, **QUICK)
    assert_close(adapted_logits(base, adapter), load(base, adapter=adapter)(IDS).numpy())


def test_an_adapter_for_experts_is_refused_by_name(base, text, tmp_path):
    with pytest.raises(ValueError, match="'up_proj' that takes an adapter"):
        finetune(base, text, tmp_path / "none", targets=["up_proj"], **QUICK)
    options = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(exact_model(base), peft.LoraConfig(r=2, **options))
        model.save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(ValueError, match="target_parameters is not supported"):
        load(base, adapter=adapter)
    # As transformers 4 had them, a layer for each expert.
    (adapter / "adapter_config.json").write_text('{"r": 2, "target_modules": "all-linear"}')
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({n.replace("experts.", "experts.0.down_proj."): x for n, x in tensors.items()}, path)
    with pytest.raises(ValueError, match=r"4 for experts \(model.layers.0.mlp.experts.0.down_proj"):
        load(base, adapter=adapter)


def test_trace_follows_a_mixture(base, capfd):
    status, printed, errors = run_command(capfd, "trace", base, "--prompt", "What do Llamas eat?")
    assert status == 0, errors
    assert any("block 1 mlp" in line for line in printed)
