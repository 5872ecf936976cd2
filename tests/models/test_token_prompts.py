"""Prompts as token ids, padding masks, and the ids that end a text."""

from functools import partial

import numpy as np
import pytest
import torch
from models.agreement import exact_logits, write_random
from models.checkpoints import (
    END_OF_TEXT,
    make_checkpoint,
    mean_kl,
    reference_greedy,
    reference_model,
)
from models.dense import SWITCH, config_of, longrope_config
from models.test_qwen3_5 import written as recurrent

import tensorproof as tp
from tensorproof import nn
from tensorproof.models import BatchError, load

WIDTH = SWITCH + 5
IDS = np.random.default_rng(0).integers(256, size=(5, WIDTH))
MASK = np.ones_like(IDS)
MASK[1, :9] = MASK[2, 4:] = MASK[3, :2] = MASK[3, 11:13] = MASK[3, -3:] = MASK[4, :-1] = 0
ROWS = [ids[own == 1].tolist() for ids, own in zip(IDS, MASK, strict=True)]
GREEDY = {"temperature": 0, "max_tokens": 10}


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def model(untied):
    return load(untied)


def test_padded_logits_are_those_of_transformers(untied, device):
    logits = load(untied, device)(np.where(MASK, IDS, -100), attention_mask=MASK).numpy()
    ids, mask = torch.tensor(IDS), torch.tensor(MASK)
    with torch.inference_mode():  # with the positions that its `generate` gives
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        wanted = reference_model(untied)(ids, attention_mask=mask, position_ids=positions).logits
    np.testing.assert_allclose(logits[MASK == 1], wanted.numpy()[MASK == 1], atol=1e-4)
    assert not logits[MASK == 0].any()


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(partial(write_random, config=config_of("gemma3")), id="window"),
        pytest.param(partial(write_random, config=longrope_config()), id="longrope"),
        pytest.param(recurrent, id="recurrent", marks=pytest.mark.slow),
    ],
)
def test_each_row_has_the_logits_and_the_text_that_it_has_alone(tmp_path, write):
    model = load(write(tmp_path))
    logits = model(IDS.tolist(), MASK.tolist()).numpy()
    for row, ids in enumerate(ROWS):
        assert (
            mean_kl(exact_logits(tmp_path, np.array([ids]))[0], logits[row, MASK[row] == 1]) < 1e-9
        )
    options = GREEDY | {"repetition_penalty": 1.3}
    batch = model.complete(IDS, attention_mask=MASK, **options)
    assert batch == [model.complete(ids, **options) for ids in ROWS]


def test_a_mask_works_under_capture_and_gradients(untied):
    model = load(untied)
    ids, captured = tp.asarray(IDS), tp.capture(model)
    for mask in (MASK, MASK[::-1], 0 * MASK):
        wanted = model(IDS, mask.astype(float)).numpy()
        np.testing.assert_array_equal(captured(ids, tp.asarray(mask)).numpy(), wanted)

    gradients = nn.value_and_grad(model.module, lambda *given: tp.sum(tp.square(model(*given))))
    padded, alone = gradients(IDS[3:4], MASK[3:4])[1], gradients(ROWS[3:4])[1]
    for ours, wanted in zip(*map(tp.tree.leaves, (padded, alone)), strict=True):
        np.testing.assert_allclose(ours.numpy(), wanted.numpy(), rtol=1e-3, atol=1e-2)


def test_ids_come_in_any_container(model):
    ids = model.encode("Once")
    text, other = (model.generate(prompt, **GREEDY) for prompt in ("Once", "a"))
    for given in (ids, tuple(ids), np.array(ids), list(np.array(ids)), tp.asarray(ids)):
        assert model.generate(given, **GREEDY) == text == "".join(model.stream(given, **GREEDY))
    assert model.generate([ids, "a", torch.tensor(ids)], **GREEDY) == [text, other, text]
    encoded = {"input_ids": torch.tensor([[0, *ids]]), "attention_mask": [[0, 1, 1, 1, 1]]}
    assert model.generate(encoded, **GREEDY) == [text]
    assert "".join(model.stream(encoded, **GREEDY)) == text
    unpadded = {"input_ids": [ids, model.encode("a")], "attention_mask": [[1] * 4, [1]]}
    assert model.generate(unpadded, **GREEDY) == [text, other]


def test_a_model_without_a_tokenizer_continues_ids(tmp_path):
    (make_checkpoint(tmp_path, tie_word_embeddings=False) / "tokenizer.json").unlink()
    model, wanted = load(tmp_path), reference_greedy(reference_model(tmp_path), [5, 6], 10)
    written = model.complete([5, 6], logprobs=1, prompt_logprobs=0, **GREEDY)
    assert (written.tokens, written.text) == (wanted, "")
    assert [entry.top[0].token for entry in written.logprobs] == wanted
    assert [token for token, _ in model.stream([5, 6], **GREEDY).by_token()] == wanted
    with pytest.raises(FileNotFoundError, match="`complete` gives the ids"):
        model.generate([5, 6])
    for options in ({"stop": "a"}, {"regex": "a"}):
        with pytest.raises(FileNotFoundError, match="cannot read or write text"):
            model.complete([5, 6], **options)


def test_a_call_can_choose_its_end_tokens(tmp_path, model):
    free = model.complete("Once", **GREEDY).tokens
    first, second = list(dict.fromkeys(free))[1:3]
    ending = load(make_checkpoint(tmp_path, tie_word_embeddings=False, eos_token_id=[first, 0]))
    assert (model.eos_token_ids, ending.eos_token_ids) == ((), (first, 0))
    for given, last in ((None, first), (second, second), ([END_OF_TEXT, second], second)):
        written = ending.complete("Once", eos_token_id=given, **GREEDY)
        assert (written.tokens, written.stop_reason) == (free[: free.index(last) + 1], "eos")
    assert ending.complete("Once", eos_token_id=[], **GREEDY).tokens == free


def test_special_tokens_can_stay_in_the_text(model):
    options = {"logit_bias": {END_OF_TEXT: 99}, "max_tokens": 2}
    assert model.generate("a", **options) == ""
    assert model.generate("a", skip_special_tokens=False, **options) == "<|endoftext|>" * 2


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 257], {}, "the id 257, but ids are from 0 to 256"),
        ([-1], {}, "the id -1"),
        ([1.0, 2.0], {}, "must be an integer, not 1.0"),
        ([True], {}, "must be an integer, not True"),
        ([1] * 81, {}, "81 tokens"),
        ([[]], {}, r"prompts\[0\]: the prompt is an empty list"),
        ([1], {"eos_token_id": 257}, "eos_token_id has the id 257"),
        ([1], {"eos_token_id": [-1]}, "eos_token_id must be 0 or more"),
        ("text", {"attention_mask": [1]}, "is for prompts that are token ids"),
        ([[1, 2]], {"attention_mask": [1, 1]}, r"the shape of the ids, \[1, 2\], not \[2\]"),
        ([[1, 2]], {"attention_mask": [[0, -np.inf]]}, "1 at each token and 0 at padding"),
        ([[1], [2]], {"attention_mask": [[1], [0]]}, "row 1 of attention_mask has no token"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_ids_and_masks_are_named(model, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(prompt, **options)


def test_a_bad_row_costs_the_others_nothing(model):
    with pytest.raises(BatchError) as caught:
        model.complete([[1, 2], [999]], **GREEDY)
    assert caught.value.completions == [model.complete([1, 2], **GREEDY), None]
    with pytest.raises(TypeError, match="`stream` takes one prompt"):
        model.stream([[1], [2]])
