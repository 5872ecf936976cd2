"""The published GPT-2, against transformers in float64."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hardware.gpt import through_cache
from models.checkpoints import mean_kl, reference_greedy, reference_logits, reference_model
from models.texts import TEXT

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models import load

pytestmark = pytest.mark.hub

NAME = "openai-community/gpt2"


@pytest.fixture(scope="module")
def model():
    return load(NAME)


@pytest.fixture(scope="module")
def reference():
    return reference_model(NAME)


def test_mean_kl_is_at_most_a_millionth(model, reference):
    ids = [model.encode(TEXT)]
    assert len(ids[0]) >= 200
    assert mean_kl(reference_logits(reference, ids), model(ids).numpy()) <= 1e-6


def test_text_survives_its_ids(model):
    assert model.decode(model.encode("naïve 猫")) == "naïve 猫"
    with pytest.raises(ValueError, match="from 0 to 50256, not -1"):
        model.decode([-1])


def test_greedy_text_is_the_same(model, reference):
    prompt = "The ferry left the harbour at seven, and"
    wanted = reference_greedy(reference, model.encode(prompt), 24)
    assert model.generate(prompt, max_tokens=24, temperature=0) == model.decode(wanted)


def test_cached_and_uncached_logits_agree(model):
    ids = tp.asarray([model.encode(TEXT)[:40]])
    cache = nn.Cache(model.module, 40)
    spans = [(0, 30), *((i, i + 1) for i in range(30, 40))]
    cached = np.concatenate(
        [through_cache(model._model, cache, ids[:, a:b]).numpy() for a, b in spans], axis=1
    )
    # GPT-2's logits are near -100, where float32's spacing is 8e-6.
    np.testing.assert_allclose(cached, model(ids).numpy(), rtol=0, atol=1e-3)


def test_a_model_once_downloaded_runs_offline(model):
    command = ["generate", NAME, "--prompt", "One, two,", "--max-tokens", "4", "--temperature", "0"]
    result = subprocess.run(
        [sys.executable, "-m", "tensorproof", *command],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert result.stdout == model.generate("One, two,", max_tokens=4, temperature=0) + "\n"
