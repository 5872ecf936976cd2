"""The model's mathematics, against transformers in float64."""

import numpy as np
import pytest
from hardware.gpt import through_cache
from models.checkpoints import (
    CONTEXT,
    VOCABULARY,
    make_checkpoint,
    mean_kl,
    reference_logits,
    reference_model,
)

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.devices import backend_for
from tensorproof.models import load
from tensorproof.models.generation.decoder import Decoder
from tensorproof.models.language_model import logits_of

IDS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 37))


def assert_matches_transformers(folder, device, tolerance=3e-5, **options):
    logits = load(folder, device, **options)(IDS)
    wanted = reference_logits(reference_model(folder), IDS)
    np.testing.assert_allclose(logits.numpy(), wanted, rtol=0, atol=tolerance)
    return logits


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16", "float64"])
def test_any_stored_dtype_gives_float32_logits_at_float32_accuracy(tmp_path, device, stored):
    logits = assert_matches_transformers(make_checkpoint(tmp_path, stored), device)
    assert (logits.dtype, logits.device) == (tp.float32, device)


def test_float64_run_is_float64_throughout(tmp_path, device):
    folder = make_checkpoint(tmp_path, "float64")
    assert assert_matches_transformers(folder, device, 1e-12, dtype="f64").dtype is tp.float64


@pytest.mark.parametrize(
    "options",
    [
        *({"activation_function": name} for name in ("gelu", "relu", "silu", "swish")),
        *({"activation_function": name} for name in ("gelu_fast", "gelu_pytorch_tanh")),
        {"n_inner": 50},
        {"layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"reorder_and_upcast_attn": True},
        {"tie_word_embeddings": False},
    ],
    ids=str,
)
def test_config_options_are_honoured(tmp_path, options):
    assert_matches_transformers(make_checkpoint(tmp_path, **options), None, 1e-9, dtype="float64")


@pytest.mark.parametrize("option", ["dtype", "compute"])
@pytest.mark.parametrize(("narrow", "largest_kl"), [("float16", 2e-5), ("bfloat16", 1e-3)])
def test_16_bit_options_round_a_little(tiny, device, option, narrow, largest_kl):
    logits = load(tiny, device, **{option: narrow})(IDS)
    assert logits.dtype is tp.float32
    assert 1e-9 < mean_kl(reference_logits(reference_model(tiny), IDS), logits.numpy()) < largest_kl


def test_linear_weights_are_dense_out_by_in_and_of_the_back_ends_dtype(tmp_path, device):
    weight = (
        load(make_checkpoint(tmp_path, "bfloat16"), device).module.transformer.h[0].mlp.c_fc.weight
    )
    assert weight.dtype is backend_for(device).weight_dtype(tp.bfloat16)
    assert (weight.shape, weight.is_contiguous) == ((96, 24), True)


def test_cached_logits_equal_uncached_however_the_ids_are_split(tiny, device):
    gpt = load(tiny, device)._model
    ids = tp.asarray(IDS, device=device)
    cache = nn.Cache(gpt.module, IDS.shape[1], batch=len(IDS))
    spans = [(0, 20), (20, 21), (21, 22), (22, 36), (36, 37)]
    cached = np.concatenate(
        [through_cache(gpt, cache, ids[:, a:b]).numpy() for a, b in spans], axis=1
    )
    np.testing.assert_allclose(cached, gpt(ids).numpy(), rtol=0, atol=2e-5)


def test_last_only_gives_the_last_position(tiny, device):
    gpt = load(tiny, device)._model
    ids = tp.asarray(IDS, device=device)
    last = logits_of(gpt.module, ids, last_only=True).numpy()
    np.testing.assert_allclose(last, gpt(ids).numpy()[:, -1:], rtol=0, atol=2e-5)


@pytest.mark.parametrize(("tokens", "capacity"), [(1, 64), (64, 64), (65, CONTEXT)])
def test_cache_is_rounded_up_but_not_past_the_context(tiny, tokens, capacity, monkeypatch):
    monkeypatch.setattr("tensorproof.models.generation.decoder.CAPACITY_STEP", 64)
    assert Decoder(load(tiny)._model, tokens)._step.cache.size[:2] == (1, capacity)


def test_ids_may_be_a_list_an_array_or_a_tensor_on_any_device(tiny, device):
    model = load(tiny, device)
    wanted = model(IDS).numpy()
    for ids in (IDS.tolist(), IDS.astype(np.uint16), tp.asarray(IDS, "int32", "numpy")):
        np.testing.assert_array_equal(model(ids).numpy(), wanted)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_no_ids_give_no_logits(tiny, device, shape):
    assert load(tiny, device)(np.zeros(shape, np.int64)).shape == (*shape, VOCABULARY)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([1, 2], ValueError, r"\[batch, time\], not \[2\]"),
        ([[1, 2], [3]], ValueError, r"^ids: rows must be of one length, but \[0\] is 2 long"),
        ([[0.5]], TypeError, "integers, not float32"),
        ([[VOCABULARY]], IndexError, str(VOCABULARY)),
        ([[-1]], IndexError, "-1"),
        ([[0] * (CONTEXT + 1)], ValueError, f"{CONTEXT + 1} tokens.*context holds {CONTEXT}"),
    ],
)
def test_bad_ids_are_refused(tiny, ids, error, message):
    with pytest.raises(error, match=message):
        load(tiny)(ids)
