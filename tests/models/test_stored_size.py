"""A GGUF file whose common types stay in memory as it has them."""

import gguf
import numpy as np
import pytest
from models.gguf_files import tiny_llama, write

from tensorproof.kernels.quantized_matrix import bytes_of
from tensorproof.models import load

IDS = [[5, 17, 299, 0, 42, 7]]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    mixed = tiny_llama("Q4_K", 256, attn_v="Q6_K", attn_output="Q5_K", ffn_down="Q5_0")
    return write(tmp_path_factory.mktemp("stored") / "model.gguf", *mixed)


def matrices(model):
    return [p._stored() for _, p in model.named_parameters() if p.is_quantized]


def assert_same_logits(first, second):
    ours, theirs = (model(IDS).numpy() for model in (first, second))
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_the_matrices_take_in_memory_what_they_take_in_the_file(path):
    in_file = sum(t.n_bytes for t in gguf.GGUFReader(path).tensors if len(t.shape) == 2)

    held = matrices(load(path, "cpu"))

    assert {weight.format for weight in held} == {"q4_k", "q5_k", "q6_k", "q5_0"}
    assert sum(map(bytes_of, held)) == in_file


def test_the_model_saves_and_reloads_with_the_same_logits(path, tmp_path):
    model = load(path, "cpu")

    model.save(tmp_path / "saved")

    assert_same_logits(load(tmp_path / "saved", "cpu"), model)


def test_mlx_gets_the_layouts_of_its_own_kernels(path):
    pytest.importorskip("mlx")

    model = load(path, "mlx-cpu")

    assert {weight.kind for weight in matrices(model)} == {"4-bit", "8-bit"}
    assert_same_logits(model, load(path, "cpu"))
