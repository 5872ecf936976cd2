"""The sampler's distributions, judged statistically at fixed seeds."""

import math

import numpy as np
import pytest

from tensorproof import kernels as tp
from tensorproof.kernels.devices import backend_for
from tensorproof.models.generation.sampling import BLOCK, CANDIDATES, NOT_FINITE, Sampler

PROBABILITIES = np.array([0.05, 0.4, 0.02, 0.25, 0.1, 0.18])
DRAWS = 20_000


def logits_of(probabilities, device=None, rows=1):
    return tp.asarray(np.tile(np.log(probabilities) + 7, (rows, 1)), "float32", device)


def assert_drawn_from(draws, weights):
    expected = np.asarray(weights) / np.sum(weights)
    counts = np.bincount(draws, minlength=len(expected))
    # Four standard deviations, which for an excluded token is no draw at all.
    allowed = 4 * np.sqrt(len(draws) * expected * (1 - expected))
    assert np.all(np.abs(counts - len(draws) * expected) <= allowed), counts


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 3}, PROBABILITIES ** (1 / 3)),
        ({"temperature": 1e300}, [1] * 6),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0, 0]),
        ({"top_k": 1000}, PROBABILITIES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0, 0.18]),
        # Top-p sees the probabilities as the settings before it leave them.
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.7}, [0, 0.4**2, 0, 0.25**2, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0, 0]),
        ({"top_p": 1e-300}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 1}, [0, 1, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(device, settings, weights):
    ids, draws = Sampler(device, seed=0, **settings)(logits_of(PROBABILITIES, device, DRAWS))
    assert ids.tolist() == [[token] for token in draws]
    assert_drawn_from(draws, weights)


def test_each_call_draws_afresh():
    logits = logits_of(PROBABILITIES)
    sampler = Sampler(logits.device, seed=1)
    assert_drawn_from([sampler(logits)[1][0] for _ in range(500)], PROBABILITIES)


def packed(allowed):
    return np.packbits(allowed, bitorder="little").tobytes()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.05, 0, 0.02, 0.25, 0, 0.18]),
        ({"temperature": 0}, [0, 0, 0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 0, 0, 1, 0, 0]),
        ({"top_k": 5}, [0.05, 0, 0.02, 0.25, 0, 0.18]),
        ({"top_k": 2}, [0, 0, 0, 0.25, 0, 0.18]),
        ({"top_p": 0.9}, [0.05, 0, 0, 0.25, 0, 0.18]),
    ],
    ids=str,
)
def test_the_mask_comes_before_the_settings(device, settings, weights):
    masks = [packed([1, 0, 1, 1, 0, 1])] * 4000 + [packed([0, 0, 1, 0, 0, 0])]
    _, draws = Sampler(device, seed=0, **settings)(logits_of(PROBABILITIES, device, 4001), masks)
    assert_drawn_from(draws[:-1], weights)
    assert draws[-1] == 2


def test_a_long_row_is_drawn_from_as_a_short_one(device):
    size = 5 * BLOCK + 3
    places = [0, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 1, size - 1]
    weights = np.ones(size)
    weights[places] = PROBABILITIES
    masks = [packed(weights < 1)] * 1500
    _, draws = Sampler(device, seed=0)(logits_of(weights, device, 1500), masks)
    assert_drawn_from(draws, np.where(weights < 1, weights, 0))


@pytest.mark.parametrize(("likely", "reads"), [(CANDIDATES // 2, 1), (CANDIDATES * 2, 2)])
def test_top_p_looks_no_further_than_it_must(likely, reads, monkeypatch):
    weights = np.where(
        np.arange(3 * CANDIDATES) < likely, 1 + np.arange(3 * CANDIDATES) / 1e5, 1e-9
    )
    best_first = np.argsort(-weights)
    needed = np.searchsorted(np.cumsum(weights[best_first]) / weights.sum(), 0.75) + 1
    logits, views = logits_of(weights, rows=400), []
    backend = backend_for(logits.device)
    view = backend.to_numpy
    monkeypatch.setattr(backend, "to_numpy", lambda *a: views.append(a) or view(*a))

    _, draws = Sampler(logits.device, top_p=0.75, seed=0)(logits)

    assert 0.97 * needed < np.argsort(best_first)[draws].max() < needed
    assert len(views) == reads


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("size", [3, 2 * CANDIDATES])
def test_nothing_is_drawn_from_non_finite_logits(device, bad, size):
    logits = np.zeros((2, size), "f4")
    logits[1, 1] = bad
    for settings in ({"temperature": 0}, {}, {"top_k": 1}, {"top_p": 0.5, "temperature": 2}):
        # Even where the mask hides the token, the others cannot be trusted.
        for masks in ((), [packed(np.arange(size) != 1)] * 2):
            _, tokens = Sampler(device, **settings)(tp.asarray(logits, device=device), masks)
            assert (tokens[0] in range(size), tokens[1]) == (True, NOT_FINITE)
