import math

import numpy as np
import pytest
import torch
from models.chats import make_chat_checkpoint
from models.checkpoints import END_OF_TEXT, make_checkpoint, reference_logits, reference_model

import tensorproof as tp
from tensorproof.models import BatchError, load
from tensorproof.models.generation import logprobs, loop

PROMPTS = ["Once upon a time", "é", "ab"]
ALL_SETTINGS = {"temperature": 2, "top_k": 9, "repetition_penalty": 1.5, "logit_bias": {9: 3}}


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def model(untied):
    return load(untied)


@pytest.fixture(scope="module")
def reference(untied):
    return reference_model(untied)


def assert_are_those_of(reference, written, count):
    ids = written.prompt_tokens + written.tokens
    wanted = torch.tensor(reference_logits(reference, [ids])[0]).log_softmax(-1)
    entries = [*(written.prompt_logprobs or ())[1:], *written.logprobs]
    assert [entry.token for entry in entries] == ids[-len(entries) :]
    assert [entry.token for entry in written.logprobs] == written.tokens
    for entry, row in zip(entries, wanted[-len(entries) - 1 : -1], strict=True):
        values, tokens = row.topk(count)
        assert entry.logprob == pytest.approx(row[entry.token].item(), abs=1e-4)
        assert [each.token for each in entry.top] == tokens.tolist()
        np.testing.assert_allclose([each.logprob for each in entry.top], values, atol=1e-4)


def test_they_are_the_models_own_whatever_the_settings(untied, reference, device, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGIT_ROWS", 4)
    model, options = load(untied, device), ALL_SETTINGS | {"max_tokens": 12, "seed": 1}
    written = model.complete(PROMPTS[0], logprobs=3, prompt_logprobs=3, **options)
    assert_are_those_of(reference, written, 3)
    assert written.prompt_logprobs[0] == (written.prompt_tokens[0], "O", 0, None, ())
    assert written.tokens == model.complete(PROMPTS[0], **options).tokens


@pytest.mark.parametrize("regex", [None, "first [a-z]{1,4} then (so|it goes) end", "all forced"])
def test_a_batch_has_them_also_for_forced_tokens(model, reference, regex):
    options = {"regex": regex, "max_tokens": 40, "seed": 2}
    batch = model.complete(PROMPTS, logprobs=2, prompt_logprobs=2, **options)
    assert [each.text for each in batch] == model.generate(PROMPTS, **options)
    for written in batch:
        assert_are_those_of(reference, written, 2)
        assert "".join(entry.text for entry in written.logprobs) == written.text


@pytest.mark.parametrize("regex", [None, "first [a-z]{3} end"])
def test_a_stream_has_one_for_each_token_read(model, regex):
    options = {"regex": regex, "max_tokens": 20, "seed": 0, "logprobs": 1}
    stream = model.stream("a", **options)
    assert stream.logprobs == []
    for count, (token, _) in enumerate(stream.by_token(), 1):
        assert (len(stream.logprobs), stream.logprobs[-1].token) == (count, token)
    assert stream.logprobs == model.complete("a", **options).logprobs
    assert model.complete("a", max_tokens=2).logprobs is None


def scripted(monkeypatch, tokens):
    tokens = iter(tokens)
    monkeypatch.setattr(loop.Sampler, "__call__", lambda *_: (None, [next(tokens)]))


def test_offsets_are_in_the_text_though_stop_strings_hold_it_back(model, monkeypatch):
    scripted(monkeypatch, model.encode("aSé!STOPz"))
    written = model.complete("", stop="STOP", logprobs=0)
    assert (written.text, written.stop_reason) == ("aSé!", "stop")
    texts = [
        ("a", 0),
        ("S", 1),
        ("", 2),
        ("é", 2),
        ("!", 3),
        *zip("STOP", range(4, 8), strict=True),
    ]
    assert [(entry.text, entry.offset) for entry in written.logprobs] == texts


def test_the_end_token_has_one_and_alternatives_have_their_own_texts(model, monkeypatch):
    scripted(monkeypatch, [END_OF_TEXT])
    [end] = model.complete("a", eos_token_id=END_OF_TEXT, logprobs=1000).logprobs
    texts = {each.token: each.text for each in end.top}
    assert (end.token, end.text, texts[END_OF_TEXT]) == (END_OF_TEXT, "", "<|endoftext|>")
    assert [texts[token] for token in model.encode("a é")] == ["a", " ", "\ufffd", "\ufffd"]
    assert sum(math.exp(each.logprob) for each in end.top) == pytest.approx(1, abs=1e-5)


def test_a_prompt_alone_has_its_perplexity(model):
    entries = model.complete("Café au lait", max_tokens=0, prompt_logprobs=0).prompt_logprobs
    assert "".join(entry.text for entry in entries) == "Café au lait"
    loss = -np.mean([entry.logprob for entry in entries[1:]])
    assert math.exp(loss) == pytest.approx(model.perplexity("Café au lait"), rel=1e-5)


def test_a_chat_has_them(tmp_path):
    chat = load(make_chat_checkpoint(tmp_path)).chat(regex="so [a-z]{3} ends", logprobs=2, seed=0)
    reference = reference_model(tmp_path)
    for question in ("One", "Two"):
        answer = chat.stream(question)
        assert len("".join(answer)) == 11
        assert_are_those_of(reference, answer, 2)


@pytest.mark.parametrize("options", [{"prompt_logprobs": 0}, {"logprobs": 0, "regex": "forced"}])
def test_logits_that_are_not_finite_fail_their_own_prompt(untied, options):
    model = load(untied)
    table = next(parameter for name, parameter in model.named_parameters() if "wte" in name)
    spoiled = table.value.numpy()
    spoiled[model.encode("X")] = np.nan
    table.assign(tp.asarray(spoiled))
    with pytest.raises(BatchError, match=r"prompts\[1\]: the logits hold NaN") as caught:
        model.complete(["ab", "Xb"], temperature=0, max_tokens=6, **options)
    assert caught.value.completions[1] is None
    assert caught.value.completions[0].text == caught.value.texts[0]


def test_what_cannot_give_them_says_so(model):
    with pytest.raises(TypeError, match="gives only text; for log-probabilities use `complete`"):
        model.generate("a", logprobs=0)
    with pytest.raises(TypeError, match="the number of alternatives, not True"):
        model.complete("a", logprobs=True)
    with pytest.raises(ValueError, match="prompt_logprobs must be from 0 to 1024"):
        model.complete("a", prompt_logprobs=-1)
