import pytest
from models.memory_probe import probe


def assert_flat_and_repeating(report, allowed_growth):
    assert report["texts"][0]
    assert set(report["texts"]) == {report["texts"][0]}
    assert report["resident"][-1] - report["resident"][10] <= allowed_growth


def test_200_generations_keep_memory_flat_and_repeat(tiny):
    # A leak of each generation's cache would come to 4.5 MB.
    assert_flat_and_repeating(probe(tiny, generations=200, max_tokens=3), allowed_growth=2**20)


@pytest.mark.hub
@pytest.mark.slow
def test_200_generations_of_gpt2_keep_memory_flat_and_repeat():
    report = probe("openai-community/gpt2", generations=200, max_tokens=6)
    assert_flat_and_repeating(report, allowed_growth=8 * 2**20)


@pytest.mark.hub
@pytest.mark.slow
def test_peak_memory_of_gpt2_is_near_its_weights():
    report = probe("openai-community/gpt2", generations=1, max_tokens=20)
    assert report["weights"] < report["peak_over_interpreter"] <= 1.3 * report["weights"]
