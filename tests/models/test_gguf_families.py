"""A GGUF file against the folder that it was made from."""

import numpy as np
import pytest
from models.checkpoints import make_checkpoint
from models.families import make_family

from tensorproof.bench.llama_files import write_floats
from tensorproof.models import load
from tensorproof.models.conversion import write_folder
from tensorproof.models.loading import open_checkpoint

IDS = [list(range(3, 250, 7))]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}é{% endfor %}"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_a_file_runs_as_its_folder_and_converts_back(tmp_path, kind, options):
    folder = tmp_path / "folder"
    make_checkpoint(folder) if kind == "gpt2" else make_family(folder, kind, **options)
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    path = write_floats(folder, tmp_path / "model.gguf", "F32")
    original, checkpoint, back = load(folder), open_checkpoint(path), tmp_path / "back"
    expected = original(IDS).numpy()
    if "rope_parameters" in options:
        np.testing.assert_allclose(load(path)(IDS).numpy(), expected, atol=1e-4)
        with pytest.raises(ValueError, match=r"rope_freqs.weight, which a config.json cannot"):
            write_folder(checkpoint, back, device="cpu")
        assert not back.exists()
        return

    write_folder(checkpoint, back, device="cpu")
    text = "It's 1984, café<|endoftext|> 🦙"
    for model in (load(path), load(back)):
        np.testing.assert_array_equal(model(IDS).numpy(), expected)
        assert model.encode(text) == original.encode(text)
        assert model.decode(model.encode(text)) == text.replace("<|endoftext|>", "")
        assert model._checkpoint.bos == (256,)
        assert model._checkpoint.chat_template() == (TEMPLATE, {"bos_token": "<|endoftext|>"})
