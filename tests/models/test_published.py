"""The published Pythia and SmolLM2, against transformers in float64."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from models.checkpoints import mean_kl, reference_logits, reference_model
from models.texts import TEXT

from tensorproof.kernels.devices import why_unusable
from tensorproof.models import load

pytestmark = pytest.mark.hub

PYTHIA = "EleutherAI/pythia-160m"
# Its attention scores pass float16's limit on this.
QUESTION = "What do Llamas eat?"
FLOATS = ("float16", "bfloat16", "float32", "float64")


@cache
def exact_logits(name, ids):
    return reference_logits(reference_model(name), [list(ids)])


def kl_on(text, name, **settings):
    model = load(name, **settings)
    ids = model.encode(text)
    logits = model([ids]).numpy()
    assert np.isfinite(logits).all()
    kl = mean_kl(exact_logits(name, tuple(ids)), logits)
    print(f"{name} {settings}: KL {kl:.1e} over {len(ids)} tokens")
    return kl


@pytest.mark.parametrize(
    "name",
    [
        "EleutherAI/pythia-70m",
        pytest.param(PYTHIA, marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow),
    ],
)
def test_the_default_settings_are_within_a_kl_of_1e_5(name):
    assert kl_on(TEXT, name) <= 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "compute"), list(product(FLOATS, FLOATS)))
@pytest.mark.parametrize("device", ["cpu", "numpy", "mlx-cpu"])
def test_pythia_is_finite_in_every_setting_and_exact_without_bfloat16(device, dtype, compute):
    if reason := why_unusable(device):
        pytest.skip(reason)
    kl = kl_on(QUESTION, PYTHIA, device=device, dtype=dtype, compute=compute)
    assert kl <= (0.1 if "bfloat16" in (dtype, compute) else 1e-4)
