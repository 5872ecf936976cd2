"""Mistral, Phi-3, SmolLM3 and Gemma 3 and 4, against transformers in float64 on random weights."""

from functools import cache

import pytest
from models.agreement import assert_agrees, exact_logits, write_random
from models.dense import CASES, config_of


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A case's folder and transformers' logits, which tests share, and so must not change."""

    @cache
    def make(case):
        folder = write_random(tmp_path_factory.mktemp(case), config_of(case))
        return folder, exact_logits(folder)

    return make


@pytest.mark.parametrize("case", CASES)
def test_each_family_matches_transformers(made, case, device):
    assert_agrees(*made(case), device)
