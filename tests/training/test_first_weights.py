"""A seed keeps its meaning from one release to the next."""

import pytest

from tensorproof import models

# Of `tensorproof train` in the release e4b12a8, with the text and the options below.
FIRST_LOSSES = {
    "gpt2": 3.0679035,
    "gpt_neox": 3.0710316,
    "llama": 3.0762219,
    "qwen2": 3.0693048,
    "qwen3": 3.0653657,
    "microgpt": 3.0728726,
}


@pytest.mark.parametrize("family", FIRST_LOSSES)
def test_a_seed_gives_the_weights_that_it_gave(family, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)))
    sizes = {"layers": 2, "width": 32, "heads": 2, "context": 24}
    if family.startswith(("llama", "qwen")):
        sizes["key_heads"] = 1

    result = models.train(
        text, tmp_path / "out", family=family, steps=1, seed=5, device="cpu", plot=False, **sizes
    )

    assert result.loss == pytest.approx(FIRST_LOSSES[family], abs=1e-5)
