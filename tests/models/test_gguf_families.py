"""A GGUF file against the folder that it was made from."""

import gguf
import numpy as np
import pytest
from models.checkpoints import make_checkpoint, reference_logits, reference_model
from models.families import make_family
from models.gguf_files import tiny_llama, write

from tensorproof.models import convert, load
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder

IDS = [list(range(3, 250, 7))]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}é{% endfor %}"


def assert_names_are_the_gguf_packages(path, own_names):
    reader = gguf.GGUFReader(path)
    name = reader.fields["general.architecture"].contents()
    [architecture] = [key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == name]
    names = gguf.get_tensor_name_map(architecture, 2)
    expected = [names.get_name(own, (".weight", ".bias")) for own in own_names]
    assert [tensor.name for tensor in reader.tensors] == expected


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_a_file_runs_as_its_folder_and_converts_back(tmp_path, kind, options):
    folder = tmp_path / "folder"
    make_checkpoint(folder) if kind == "gpt2" else make_family(folder, kind, **options)
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    convert(folder, path := tmp_path / "model.gguf")
    assert_names_are_the_gguf_packages(path, open_checkpoint(folder).tensors)
    original, checkpoint, back = load(folder), open_checkpoint(path), tmp_path / "back"
    expected = original(IDS).numpy()
    write_folder(checkpoint, back, device="cpu")
    special = {"bos_token": "<|endoftext|>"} | original._generator.chat_template().special_tokens
    text = "It's 1984, café<|endoftext|> 🦙"
    for model in (load(path), load(back)):
        np.testing.assert_array_equal(model(IDS).numpy(), expected)
        assert model.encode(text) == original.encode(text)
        assert model.decode(model.encode(text)) == text.replace("<|endoftext|>", "")
        assert model._generator.bos == (256,)
        assert model._generator.chat_template()[:2] == (TEMPLATE, special)


@pytest.mark.parametrize(("first_context", "written"), [(8192, "llama3"), (32, "longrope")])
def test_a_file_with_rope_freqs_converts_to_a_folder(tmp_path, first_context, written):
    rope = LLAMA3 | {"original_max_position_embeddings": first_context, "rope_theta": 5e5}
    folder = make_family(tmp_path / "folder", "llama", head_dim=32, rope_parameters=rope)
    path, back = tmp_path / "model.gguf", tmp_path / "back"
    convert(folder, path)
    write_folder(open_checkpoint(path), back, device="cpu")
    assert open_checkpoint(back).config.values["rope_parameters"]["rope_type"] == written
    logits = load(path)(IDS).numpy()
    np.testing.assert_array_equal(load(back)(IDS).numpy(), logits)
    np.testing.assert_allclose(load(folder)(IDS).numpy(), logits, atol=1e-4)
    np.testing.assert_allclose(reference_logits(reference_model(back), IDS), logits, atol=1e-4)


def test_the_keys_of_yarn_become_those_of_transformers(tmp_path):
    metadata, tensors = tiny_llama()
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 16, "yarn_ext_factor": 1.0}
    keys |= {"yarn_attn_factor": 1.5, "yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0}
    metadata |= {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    settings = open_checkpoint(write(tmp_path / "model.gguf", metadata, tensors)).config
    assert settings.values["rope_parameters"] == {
        "rope_type": "yarn",
        "rope_theta": 10_000,
        "factor": 4,
        "original_max_position_embeddings": 16,
        "attention_factor": 1.5,
        "beta_fast": 8,
        "beta_slow": 2,
    }
