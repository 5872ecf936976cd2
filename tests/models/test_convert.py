import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest
from models.checkpoints import edit_json, edit_tensors, mean_kl, reference_logits, reference_model
from models.families import make_family
from safetensors.numpy import load_file

from tensorproof import kernels as tp
from tensorproof.cli.main import main
from tensorproof.models import load
from tensorproof.models.formats import writing
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder
from tensorproof.models.quantization.importance import measure_importance
from tensorproof.serialization import reader

IDS = [list(range(3, 250, 7))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = make_family(tmp_path_factory.mktemp("llama"), "llama", "bfloat16", hidden_size=64)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


def converted(source, out, **options):
    write_folder(open_checkpoint(source), out, device="cpu", **options)
    return out


@pytest.fixture(scope="module")
def four_bits(llama, tmp_path_factory):
    return converted(llama, tmp_path_factory.mktemp("four"), bits=4)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tensorproof", "convert", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code or 0, *capsys.readouterr()

    return run


def bits_of(model):
    return {name: w._stored().bits for name, w in model.named_parameters() if w.is_quantized}


@pytest.mark.parametrize(("bits", "error"), [(8, 0.007), (4, 0.1)])
@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "qwen3", "gpt2"])
def test_each_family_keeps_its_weights_to_the_bits_asked(tiny, tmp_path, kind, bits, error):
    source = tiny if kind == "gpt2" else make_family(tmp_path / "source", kind)
    before, after = load(source), load(converted(source, tmp_path / "out", bits=bits))
    for name, weight in before.named_parameters():
        original, found = weight.numpy(), dict(after.named_parameters())[name].numpy()
        allowed = error * np.linalg.norm(original) if name in bits_of(after) else 0
        assert np.linalg.norm(found - original) <= allowed, name
    assert next(n for name, n in bits_of(after).items() if ".1.mlp." in name) == bits
    assert mean_kl(before(IDS).numpy(), after(IDS).numpy()) < 30 * error**2


def test_the_columns_with_large_inputs_are_found_and_spared(tmp_path):
    source, name = make_family(tmp_path / "source", "llama"), "model.layers.0.mlp.down_proj.weight"

    def excite(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][5] *= 100
        return tensors

    edit_tensors(source, excite)
    assert measure_importance(open_checkpoint(source), "cpu")[name].numpy().argmax() == 5
    four = converted(source, tmp_path / "out", bits=4)
    before, after = (dict(load(f).named_parameters())[name].numpy() for f in (source, four))
    errors = np.mean((after - before) ** 2, axis=0)
    assert errors[5] < errors.mean() / 4


def test_the_head_keeps_8_bits(four_bits, tmp_path):
    assert [name for name, n in bits_of(load(four_bits)).items() if n == 8] == ["lm_head.weight"]
    tied = make_family(tmp_path / "tied", "llama", tie_word_embeddings=True)
    assert (
        bits_of(load(converted(tied, tmp_path / "out", bits=4)))["model.embed_tokens.weight"] == 8
    )


def test_the_command_keeps_the_tokenizer_and_template(llama, four_bits, command, tmp_path):
    status, printed, complaint = command(llama, "--out", tmp_path / "a" / "b", "--bits", 4)
    assert (status, complaint) == (0, "")
    assert printed.startswith(f"Wrote {tmp_path}/a/b: ")
    written = {file.name: file.read_bytes() for file in (tmp_path / "a" / "b").iterdir()}
    assert written["model.safetensors"] == (four_bits / "model.safetensors").read_bytes()
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert written[name] == (llama / name).read_bytes()
    section = json.loads(written["config.json"])["quantization_config"]
    assert section == {"quant_method": "tensorproof", "format": 1, "bits": 4}


def test_a_quantized_folder_goes_back_to_floats_that_transformers_runs(
    four_bits, tmp_path, monkeypatch
):
    monkeypatch.setattr(reader, "CHUNK_ELEMENTS", 100)
    floats = converted(four_bits, tmp_path / "floats", dtype=tp.float32)
    expected = reference_logits(reference_model(floats), IDS)
    np.testing.assert_allclose(load(four_bits)(IDS).numpy(), expected, atol=2e-4)
    assert 0 < mean_kl(expected, load(four_bits, compute="int8")(IDS).numpy()) < 0.01


def test_dtype_alone_rounds_every_tensor(tiny, tmp_path):
    out = converted(tiny, tmp_path / "out", dtype=tp.float16)
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny, out))
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        np.testing.assert_array_equal(after[name], tensor.astype(np.float16), strict=True)
    assert json.loads((out / "config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--bits", 3], "--bits is 4 or 8"), (["--dtype", "int8"], "--dtype must be float16")],
)
def test_wrong_usage_takes_one_line(tiny, command, tmp_path, options, message):
    status, _, complaint = command(tiny, "--out", tmp_path / "out", *options)
    assert (status, complaint.count("\n")) == (2, 1)
    assert message in complaint


def test_nothing_is_overwritten(folder, command):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    for out in (folder, folder / "config.json"):
        status, _, complaint = command(folder, "--out", out, "--bits", 8)
        assert status == 2
        assert "already holds something" in complaint
    assert before == {file: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("options", [["--bits", 8], ["--dtype", "float16"]])
def test_a_failure_leaves_nothing_behind(folder, command, tmp_path, options):
    name = "transformer.h.1.mlp.c_proj.weight"
    edit_tensors(folder, lambda tensors: tensors | {name: np.full_like(tensors[name], 1e10)})
    status, _, complaint = command(folder, "--out", tmp_path / "out", *options)
    assert status == 1
    assert "h.1.mlp.c_proj.weight" in complaint
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "quantized in format 2, and this tensorproof reads format 1"),
        ({"format": None}, "format must be 1"),
        ({"bits": 3}, "bits must be 4 or 8"),
        ({"sparse": True}, "quantization_config.sparse is not supported"),
    ],
)
def test_another_format_is_refused_by_name(four_bits, tmp_path, change, message):
    config = shutil.copytree(four_bits, tmp_path / "copy") / "config.json"
    section = json.loads(config.read_text())["quantization_config"]
    edit_json(config, quantization_config=section | change)
    with pytest.raises(ValueError, match=message):
        load(config.parent)


def test_faulty_tensors_are_listed(four_bits, tmp_path):
    def damage(tensors):
        del tensors["lm_head.scales"]
        tensors["lm_head.biases"] = np.zeros(1, np.float16)
        tensors["lm_head.codes"] = tensors["lm_head.codes"].view(np.int32)
        return tensors | {"model.embed_tokens.scales": np.zeros((257, 3), np.float16)}

    edit_tensors(shutil.copytree(four_bits, tmp_path / "copy"), damage)
    with pytest.raises(ValueError, match="do not fit") as refusal:
        load(tmp_path / "copy")
    assert str(refusal.value).endswith(
        "1 missing (lm_head.scales); 1 unexpected (lm_head.biases); "
        "1 misshapen (embed_tokens.scales is [257, 3] and not [257, 2]); "
        "1 of an unsupported dtype (lm_head.codes is I32)"
    )


def test_the_configs_dtype_holds_every_tensor_or_is_the_sources(folder, tmp_path):
    def dtype_after(name):
        return json.loads((converted(folder, tmp_path / name) / "config.json").read_text())["dtype"]

    edit_tensors(folder, lambda t: t | {n: t[n].astype("f2") for n in t if t[n].ndim == 2})
    edit_json(folder / "config.json", dtype="bfloat16")
    assert dtype_after("declared") == "bfloat16"
    edit_json(folder / "config.json", dtype=None)
    assert dtype_after("undeclared") == "float32"


def test_sigterm_removes_the_draft_and_dot_is_then_filled(tiny, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(writing, "converted", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert command(tiny, "--out", ".") == (143, "", "")
    assert not os.listdir()

    assert command(tiny, "--out", ".")[0] == 0
    assert sorted(os.listdir()) == sorted(os.listdir(tiny))
