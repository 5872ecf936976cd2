import math
import tracemalloc

import numpy as np
import pytest
import torch
from models.checkpoints import (
    CONTEXT,
    END_OF_TEXT,
    byte_tokenizer,
    edit_json,
    edit_tensors,
    reference_logits,
    reference_model,
)
from tokenizers import processors

from tensorproof.models import load
from tensorproof.models.generation import perplexity

TEXT = "The ferry left at seven, and the café on the quay had not yet opened. " * 3
IDS = byte_tokenizer().encode(TEXT).ids


@pytest.fixture(scope="module")
def reference(tiny):
    return reference_model(tiny)


def perplexity_of(reference, windows):
    """Each window is its ids, and how many at its end are scored."""
    losses = []
    for ids, scored in windows:
        logits = torch.tensor(reference_logits(reference, [ids[:-1]])[0])
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
        losses += each[-scored:].tolist()
    return pytest.approx(math.exp(np.mean(losses)), rel=1e-5)


def test_a_short_text_has_the_perplexity_of_transformers(tiny, reference, device):
    assert load(tiny, device).perplexity(TEXT[:30]) == perplexity_of(reference, [(IDS[:30], 29)])


def test_a_long_text_is_read_in_windows(tiny, reference):
    assert len(IDS) == 213
    windows = [(IDS[:81], CONTEXT), (IDS[80:161], CONTEXT), (IDS[160:], 52)]
    assert load(tiny).perplexity(TEXT) == perplexity_of(reference, windows)


def test_windows_that_overlap_score_each_token_once(tiny, reference):
    windows = [(IDS[:71], 70), (IDS[50:121], 50), (IDS[100:171], 50), (IDS[150:], 42)]
    assert load(tiny).perplexity(TEXT, window=70, stride=50) == perplexity_of(reference, windows)


def test_every_window_begins_with_the_bos_that_the_tokenizer_adds(folder, reference):
    tokenizer, bos = byte_tokenizer(), [END_OF_TEXT]
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", END_OF_TEXT)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    windows = [(bos + IDS[:80], 80), (bos + IDS[79:159], 79), (bos + IDS[158:], 54)]
    assert load(folder).perplexity(TEXT) == perplexity_of(reference, windows)


def test_lines_are_documents(folder, reference):
    edit_json(folder / "generation_config.json", eos_token_id=END_OF_TEXT)
    model, names = load(folder), ["emma", "ava", "liam"]
    windows = [([END_OF_TEXT, *model.encode(n), END_OF_TEXT], len(n) + 1) for n in names]
    assert model.perplexity("emma \n\nava\r\nliam", lines=True) == perplexity_of(reference, windows)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a", {}, "too short"),
        ("a" * (2**24 + 1), {}, "the limit is 16,777,216"),
        (TEXT, {"window": CONTEXT + 1}, "window must be from 1 to 80"),
        (TEXT, {"window": 8, "stride": 9}, "stride must be from 1 to 8"),
    ],
    ids=["short", "long", "window", "stride"],
)
def test_what_cannot_be_scored_is_refused(tiny, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny).perplexity(text, **options)


def test_damaged_weights_have_no_perplexity(folder):
    edit_tensors(folder, lambda t: t | {"transformer.ln_f.bias": np.full(24, np.nan, "f4")})
    with pytest.raises(ValueError, match="tensorproof trace"):
        load(folder).perplexity(TEXT)


@pytest.mark.parametrize("options", [{"stride": 1}, {"lines": True}])
def test_windows_and_lines_are_not_all_held_at_once(tiny, monkeypatch, options):
    model, text = load(tiny), "a\n" * 5000
    model.encode(text)
    monkeypatch.setattr(perplexity, "_loss", lambda gpt, windows, scored: len(windows) * scored)
    tracemalloc.start()
    try:
        assert model.perplexity(text, **options) == pytest.approx(math.e)
        assert tracemalloc.get_traced_memory()[1] < 40 * len(text)
    finally:
        tracemalloc.stop()
