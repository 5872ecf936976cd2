"""Qwen's sliding windows, and YaRN in all its forms, against transformers in float64."""

import pytest
from models.agreement import (
    IDS,
    WINDOW,
    assert_agrees,
    assert_close,
    exact_logits,
    odd_config,
    write_random,
)
from models.checkpoints import edit_json
from models.dense import YARN

from tensorproof.models import load

SLIDES = {"use_sliding_window": True, "sliding_window": WINDOW}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", SLIDES | {"max_window_layers": 1}),
        ("qwen3", SLIDES | {"layer_types": ["sliding_attention", *["full_attention"] * 2]}),
    ],
    ids=["qwen2", "qwen3"],
)
def test_qwen_slides_where_its_config_says(tmp_path, kind, options):
    write_random(tmp_path, odd_config(kind, **options))
    assert_agrees(tmp_path, exact_logits(tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {"truncate": False, "beta_fast": 1.5, "beta_slow": 0.3},
        {"beta_fast": 1.5, "beta_slow": 0.3},
        {"attention_factor": 0.8, "mscale": 2.0, "mscale_all_dim": 0.5},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"factor": None},
    ],
    ids=str,
)
def test_each_option_of_yarn_is_honoured(tmp_path, options):
    write_random(tmp_path, odd_config("llama", rope_parameters=YARN | options))
    assert_close(exact_logits(tmp_path), load(tmp_path)(IDS).numpy())


def test_yarn_as_qwen_says_to_turn_it_on_extends_the_context(tmp_path):
    write_random(tmp_path, odd_config("qwen3", max_position_embeddings=13))
    assert load(tmp_path).context == 13
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 11}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=50, rope_scaling=scaling)
    assert load(tmp_path).context == 44
    assert_agrees(tmp_path, exact_logits(tmp_path))
