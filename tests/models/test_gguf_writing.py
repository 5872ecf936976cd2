"""`convert`, `merge` and `Model.save` to a GGUF file, read by the `gguf` package."""

import json
import shutil

import gguf
import numpy as np
import pytest
from models.checkpoints import edit_json, make_checkpoint
from models.families import make_family
from models.gguf_files import HALVES, llama_weights, tiny_llama, write
from models.lora import make_adapter
from processes import run_here

from tensorproof import kernels as tp
from tensorproof import models, nn
from tensorproof.models import convert, load
from tensorproof.models.quantization import gguf_conversion

IDS = [list(range(3, 250, 7))]
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 20}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("llama"), "llama", "bfloat16", eos_token_id=256)


@pytest.fixture
def own(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "own")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "model.gguf"


def types_of(path):
    return {t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors}


def fields_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def assert_holds_the_weights_of(path, model):
    parameters = dict(model.named_parameters())
    for name, found in llama_weights(gguf.GGUFReader(path)):
        np.testing.assert_array_equal(found, tp.cast(parameters[name], tp.float32).numpy(), name)


@pytest.mark.parametrize(
    ("dtype", "kind"), [(None, "BF16"), ("float16", "F16"), ("float32", "F32")]
)
def test_matrices_have_the_dtype_and_vectors_float32(llama, path, dtype, kind, monkeypatch):
    monkeypatch.setattr(gguf_conversion, "CHUNK_ELEMENTS", 32 * 5)  # runs that end within a head
    convert(llama, path, dtype=dtype)
    assert_holds_the_weights_of(path, load(llama, dtype=dtype))
    assert {(name.endswith("norm.weight"), own) for name, own in types_of(path).items()} == {
        (True, "F32"),
        (False, kind),
    }
    assert gguf.LlamaFileType(fields_of(path)["general.file_type"]).name.endswith(f"_{kind}")


@pytest.mark.parametrize("bits", [4, 8])
def test_the_codes_are_those_of_a_quantized_folder(llama, path, tmp_path, bits):
    convert(llama, folder := tmp_path / "folder", bits=bits)
    convert(llama, path, bits=bits)
    convert(folder, again := tmp_path / "again.gguf")
    for each in (path, again):
        assert_holds_the_weights_of(each, load(folder))
        assert types_of(each)["blk.1.attn_k.weight"] == f"Q{bits}_0"
        assert types_of(each)["output.weight"] == "Q8_0"


@pytest.mark.parametrize("kind", [*HALVES, "MXFP4", "TQ2_0"])
def test_a_gguf_file_keeps_its_blocks(tmp_path, path, kind, caplog):
    metadata, tensors = tiny_llama("Q8_0", 256, attn_q=kind)
    source = write(tmp_path / "in.gguf", metadata | {"general.license": "mit"}, tensors, 256)
    convert(source, path)
    for tensor in gguf.GGUFReader(path).tensors:
        assert tensor.data.tobytes() == tensors[tensor.name][0].tobytes()
    assert fields_of(path).items() >= (metadata | {"general.license": "mit"}).items() - {
        ("llama.attention.layer_norm_rms_epsilon", 1e-5)
    }

    model = load(source, "cpu")
    caplog.clear()
    model.save(saved := tmp_path / "saved.gguf")
    assert_holds_the_weights_of(saved, model)
    # In memory these are in another layout, with wider scales.
    others = {"IQ4_NL": "Q8_0"} | dict.fromkeys(("Q2_K", "Q3_K", "IQ4_XS", "TQ2_0"), "F32")
    assert types_of(saved)["blk.0.attn_q.weight"] == others.get(kind, kind)
    assert ("has those in float32" in caplog.text) == (kind in ("Q2_K", "Q3_K", "IQ4_XS"))


def test_a_gguf_file_is_quantized_with_its_other_keys_as_they_are(tmp_path, path):
    metadata, tensors = tiny_llama("F16")
    others = {"general.license": "mit", "general.tags": ["a", "b"], "general.file_type": 1}
    convert(write(tmp_path / "in.gguf", metadata | others, tensors), path, bits=4)
    found = fields_of(path)
    assert {key: found[key] for key in others} == others | {"general.file_type": 2}


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        ({"rope_type": "linear", "factor": 2}, {"type": "linear", "factor": 2}),
        (YARN, {"type": "yarn", "factor": 4, "original_context_length": 20}),
        (
            YARN | {"attention_factor": 2 + 0.2 * np.log(4)},
            {"type": "yarn", "factor": 4, "original_context_length": 20, "attn_factor": 2},
        ),
    ],
)
def test_rope_scaling_is_in_the_keys_that_llama_cpp_reads(own, path, rope, keys):
    edit_json(own / "config.json", rope_parameters=rope)
    convert(own, path)
    prefix = "llama.rope.scaling."
    assert {k.removeprefix(prefix): v for k, v in fields_of(path).items() if prefix in k} == keys
    np.testing.assert_allclose(load(path)(IDS).numpy(), load(own)(IDS).numpy(), atol=1e-5)


def test_what_llama_cpp_cannot_do_without_is_filled_in(tmp_path, path):
    options = {"tie_word_embeddings": True, "attention_bias": False, "hidden_act": "gelu_new"}
    convert(folder := make_family(tmp_path / "neox", "gpt_neox", **options), path)
    assert {"output.weight", "blk.1.attn_qkv.bias"} <= types_of(path).keys()
    np.testing.assert_allclose(load(path)(IDS).numpy(), load(folder)(IDS).numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"hidden_act": "gelu"}, {}, "llama.cpp's llama cannot follow its hidden_act$"),
        ({"rope_parameters": YARN | {"beta_fast": 0.5}}, {}, "cannot follow its rope_parameters$"),
        ({"eos_token_id": [1, 2, 3, 4]}, {}, "ends a text at 3 ids that llama.cpp does not know"),
        ({}, {"dtype": "float64"}, "llama.cpp runs no float64"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(own, path, change, options, message):
    edit_json(own / "config.json", **change)
    (own / "generation_config.json").unlink()
    with pytest.raises(ValueError, match=message):
        convert(own, path, **options)
    assert not path.parent.exists()


def test_other_models_are_refused_by_name(tmp_path, path):
    folder = make_checkpoint(tmp_path / "gpt2", n_inner=48)
    with pytest.raises(ValueError, match="no matrix of it has rows of a multiple of 32"):
        convert(folder, path, bits=8)
    edit_json(folder / "config.json", scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(ValueError, match=r"cannot follow its scale_attn_by_inverse_layer_idx$"):
        convert(folder, path)

    class Tiny(nn.Module):
        context = 4

        def __init__(self):
            self.embed = nn.Embedding(3, 32)

        def forward(self, ids):
            return self.embed(ids) @ self.embed.weight.T

    with pytest.raises(ValueError, match="has no architecture for tiny"):
        models.Model(Tiny()).save(path)


def test_the_ends_and_the_sampling_settings_travel(own, path):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "suppress_tokens": [7]}
    (own / "generation_config.json").write_text(
        json.dumps(settings | {"eos_token_id": [256, 9, 4]})
    )
    convert(own, path)
    checkpoint = models.loading.open_checkpoint(path)
    assert (checkpoint.eos, checkpoint.generation_config) == ((256, 9, 4), settings)


def test_merge_writes_one_and_convert_asks_for_that(tmp_path, path):
    adapter = make_adapter(folder := make_checkpoint(tmp_path / "gpt2"), tmp_path / "adapter")
    assert run_here("merge", folder, adapter, "--out", path).returncode == 0
    expected = load(folder, adapter=adapter)
    np.testing.assert_allclose(load(path)(IDS).numpy(), expected(IDS).numpy(), atol=1e-4)
    with pytest.raises(ValueError, match=r"first (merge|fold)"):
        expected.save(tmp_path / "unmerged.gguf")


def test_merge_keeps_a_files_license_and_the_codes_that_it_does_not_change(tmp_path, path):
    metadata, tensors = tiny_llama("Q5_0")
    source = write(tmp_path / "in.gguf", metadata | {"general.license": "mit"}, tensors)
    convert(source, folder := tmp_path / "folder")
    adapter = make_adapter(folder, tmp_path / "adapter", target_modules=["q_proj"])
    models.merge(source, adapter, path)
    assert fields_of(path)["general.license"] == "mit"
    matrices = {name: kind for name, kind in types_of(path).items() if "norm" not in name}
    assert matrices == dict.fromkeys(matrices, "Q5_0") | {"blk.0.attn_q.weight": "F32"}
    expected = load(source, adapter=adapter)(IDS).numpy()
    np.testing.assert_allclose(load(path)(IDS).numpy(), expected, atol=1e-5)


def test_a_failure_leaves_nothing_and_nothing_is_replaced(own, llama, path):
    def interfere(done, total):
        path.write_text("mine")

    with pytest.raises(FileExistsError, match="already exists"):
        convert(llama, path, progress=interfere)
    result = run_here("convert", llama, "--out", path)
    assert (result.returncode, path.read_text()) == (2, "mine")
    path.unlink()
    name = "model.layers.1.mlp.up_proj.weight"
    model = load(llama, dtype="float32")
    nn.init.constant_(dict(model.named_parameters())[name], 1e9)
    with pytest.raises(ValueError, match=f"{name} holds 1e.09, which float16 cannot"):
        model.save(path, dtype="float16")
    assert list(path.parent.iterdir()) == []
    result = run_here("convert", llama, "--out", path, "--bits", "8")
    assert f"{path}: {path.stat().st_size / 1000:.1f} kB" in result.stdout
