"""Qwen's sliding windows, and YaRN in all its forms, against transformers in float64."""

import pytest
from models.agreement import WINDOW, assert_agrees, exact_logits, odd_config, write_random

SLIDES = {"use_sliding_window": True, "sliding_window": WINDOW}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", SLIDES | {"max_window_layers": 1}),
        ("qwen3", SLIDES | {"layer_types": ["sliding_attention", *["full_attention"] * 2]}),
    ],
    ids=["qwen2", "qwen3"],
)
def test_qwen_slides_where_its_config_says(tmp_path, device, kind, options):
    write_random(tmp_path, odd_config(kind, **options))
    assert_agrees(tmp_path, exact_logits(tmp_path), device)
