"""The random models that `bench --model` makes, as the gguf package and our loader read them."""

import math

import gguf
import numpy as np
import pytest

from tensorproof import models
from tensorproof.bench.models import decoding, footprint, random_models
from tensorproof.bench.models.random_models import DEVIATION, FORMATS, SIZES, write_random
from tensorproof.bench.models.sides import ModelJob
from tensorproof.bench.ops.libraries import Ours
from tensorproof.models.loading import open_checkpoint


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("size", ["tiny", "tiny-moe"])
def test_the_weights_are_sound_and_the_model_writes(tmp_path, size, form):
    path = write_random(SIZES[size], form, tmp_path / "model.gguf")
    for tensor in gguf.GGUFReader(path).tensors:
        if len(tensor.shape) > 1:
            weights = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert weights.std() == pytest.approx(DEVIATION, rel=0.1), tensor.name
            assert abs(weights.mean()) < DEVIATION / 10, tensor.name
    model = models.load(path, "cpu")
    assert np.isfinite(model([model.tokenizer.encode("some text").ids]).numpy()).all()


def test_the_file_is_the_same_each_time(tmp_path):
    first, second = (write_random(SIZES["tiny"], "Q4_K_M", tmp_path / name) for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_the_1b_llama_has_the_weights_and_types_of_a_quantizers_file():
    tensors = list(random_models._tensors(SIZES["1b"], "Q4_K_M"))
    assert sum(math.prod(shape) for _, shape, _ in tensors) == 1_073_809_408
    finer = [name for name, _, kind in tensors if kind == "Q6_K"]
    layers = (0, 1, 4, 7, 10, 13, 14, 15)
    wanted = (f"blk.{layer}.{name}" for layer in layers for name in ("attn_v", "ffn_down"))
    assert finer == ["token_embd", *wanted]


def test_a_step_reads_only_the_experts_that_it_takes(tmp_path):
    model = models.load(write_random(SIZES["tiny-moe"], "BF16", tmp_path / "m.gguf"), "cpu")._model
    unread = 2 * (8 - 2) * 3 * 256 * 256 * 2
    assert footprint.weight_bytes_per_step(model) == footprint.weight_bytes(model) - unread


def test_the_fastest_setting_is_studied_as_a_load_makes_it(tmp_path):
    path = str(write_random(SIZES["tiny"], "Q4_0", tmp_path / "m.gguf"))
    job = ModelJob(path, 1, compute="fastest", context=32)
    subject = decoding._study(job, open_checkpoint(path), Ours("cpu"), tmp_path)

    loaded = models.load(path, "cpu", compute="fastest")._model
    assert subject.compute == loaded.compute.name
    assert subject.cache_bytes == {"short": footprint.cache_bytes(loaded, 256)}
