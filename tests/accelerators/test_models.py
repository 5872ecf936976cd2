import numpy as np
import pytest
from hardware import gpt, replay, training
from hardware.session import read_report
from models.checkpoints import make_checkpoint, mean_kl
from models.families import OWN, make_family
from training.microgpt_runs import GOLDEN_LOSSES, golden_losses

import tensorproof as tp
from tensorproof.models import Sizes, load
from tensorproof.models.generation.decoder import Decoder

SMALL = Sizes(vocab_size=99, context=48, width=64, layers=1, heads=2, mlp_width=96)
# MLX's real tracer and fusion, for which the CPU stream compiles each kernel with g++.
FUSED = pytest.param("compiled-metal", marks=pytest.mark.slow)
DEVICES = ["cuda-host", "guarded-metal", "traced-metal", FUSED]


def decoded(model, ids):
    """The logits after a prefill, and after steps of which all but the first are replays."""
    decoder = Decoder(model, ids.shape[1])
    pieces = np.split(ids, range(ids.shape[1] - 3, ids.shape[1]), axis=1)
    logits = [decoder.feed(tp.asarray(piece, device=model.device)).numpy() for piece in pieces]
    return np.stack(logits, 1).astype(np.float64)


@pytest.fixture(scope="module", params=["gpt2", *OWN])
def checkpoint(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("family"), request.param
    return make_checkpoint(folder) if kind == "gpt2" else make_family(folder, kind, "bfloat16")


def test_each_family_agrees_with_cpu(checkpoint, device):
    ids = gpt.random_ids(SMALL, 1, 21)

    wanted, got = (decoded(load(checkpoint, on)._model, ids) for on in ("cpu", device))

    assert mean_kl(wanted, got) <= 1e-9


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_a_quantized_model_agrees_with_cpu(device):
    weights, ids = gpt.random_weights(SMALL), gpt.random_ids(SMALL, 1, 40)

    wanted, got = (decoded(gpt.build(SMALL, weights, on, True), ids) for on in ("cpu", device))

    assert mean_kl(wanted, got) <= 1e-9


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_training_agrees_with_cpu(device, tmp_path):
    training.compare(device, tmp_path / "report", SMALL, time=9)

    assert read_report(tmp_path / "report")["difference"] <= 1e-5


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_prefill_and_decoding_go_through_the_devices_own_replay(device, tmp_path):
    replay.compare(device, tmp_path / "report", SMALL, prompt=17, steps=2)

    report = read_report(tmp_path / "report")
    assert (report["own_replay"], report["refuses_bad_index"]) == (True, True)
    assert report["same_bits"] if "cuda" in device else report["mean_kl"] <= 1e-10


def test_microgpts_golden_run_begins_alike(device, tmp_path):
    losses = golden_losses(tmp_path, device, None, 3)

    assert losses == pytest.approx(GOLDEN_LOSSES[:3], abs=1e-3)
