"""Logit bias, the penalties and min-p, beside the logits processors of transformers."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from models.checkpoints import VOCABULARY, make_checkpoint, reference_model
from transformers import generation as theirs

import tensorproof as tp
from tensorproof.models import BatchError, load
from tensorproof.models.generation import sampling
from tensorproof.models.generation.options import Request
from tensorproof.models.generation.penalties import LEAST_ENTRIES, Changes, Tally

SIZE = 3001
BIAS = {0: 2.5, 7: -math.inf, 11: -6.0, SIZE - 1: 4.0}
PENALTIES = {"repetition_penalty": 1.7, "presence_penalty": 0.6, "frequency_penalty": 0.35}
DRAW = {"temperature": 0.7, "top_k": 200, "top_p": 0.9, "min_p": 0.05}


class OpenAiPenalties(theirs.LogitsProcessor):
    """mu[j] - c[j] * frequency - float(c[j] > 0) * presence, where c counts what was sampled."""

    def __init__(self, prompt_length, options):
        self.start, self.options = prompt_length, options

    def __call__(self, ids, scores):
        counts = torch.bincount(ids[0, self.start :], minlength=scores.shape[1]).to(scores.dtype)
        frequency, presence = (
            self.options.get(f"{n}_penalty", 0) for n in ("frequency", "presence")
        )
        return scores - counts * frequency - (counts > 0).to(scores.dtype) * presence


def processed(logits, prompt, written, options):
    """By the list that `generate` builds, in which a caller's own come before the draw's."""
    draw = {"top_k": 0} | {
        key: options[key] for key in (*DRAW, "repetition_penalty") if key in options
    }
    bias = {(token,): value for token, value in options.get("logit_bias", {}).items()}
    config = theirs.GenerationConfig(do_sample=True, sequence_bias=bias or None, **draw)
    model = theirs.GenerationMixin()
    model.config = type("Config", (), {"is_encoder_decoder": False})
    own = theirs.LogitsProcessorList([OpenAiPenalties(len(prompt), options)])
    processors = model._get_logits_processor(
        config, len(prompt), logits_processor=own, device="cpu", model_kwargs={}
    )
    return processors(torch.tensor([prompt + written]), torch.tensor(logits)[None])[0]


def texts_and_tallies(options):
    """The second is long enough for its table to grow."""
    random, penalties = np.random.default_rng(1), Request.of(options).penalties
    texts = [
        ([0, 5, 11, *random.integers(SIZE, size=n).tolist()], random.integers(40, size=n).tolist())
        for n in (30, 2 * LEAST_ENTRIES)
    ]
    tallies = [Tally(penalties, prompt) for prompt, _ in texts]
    for tally, (_, written) in zip(tallies, texts, strict=True):
        for token in written:
            tally.add(token)
    return texts, tallies


LOGITS = (3 * np.random.default_rng(0).standard_normal((2, SIZE))).astype(np.float32)
LOGITS[:, :40] += 4  # so that the penalties decide
LOGITS[:, 11] = 2  # whose sign the bias turns, before the repetition asks for it


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": BIAS},
        {"repetition_penalty": 0.4},
        {"logit_bias": BIAS, "repetition_penalty": 1.7},
    ],
    ids=["bias", "repetition", "both"],
)
def test_bias_and_repetition_give_the_very_logits_of_transformers(device, options):
    texts, tallies = texts_and_tallies(options)
    logits = tp.asarray(LOGITS, device=device)
    changed = Changes.of(tallies, logits).applied_to(logits).numpy()
    for row, text in enumerate(texts):
        np.testing.assert_array_equal(changed[row], processed(LOGITS[row], *text, options).numpy())


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.1},
        {"min_p": 0.02},
        {"min_p": 1.0},
        {"min_p": 0.1, "temperature": 3.0},
        {"min_p": 0.01, "top_p": 0.8},
        PENALTIES | DRAW | {"logit_bias": BIAS},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_draw_is_from_the_distribution_of_transformers(device, options, monkeypatch):
    seen, draw = [], sampling._draw
    monkeypatch.setattr(sampling.tp, "capture", lambda function: function)
    monkeypatch.setattr(sampling, "_draw", lambda x, *keys: seen.append(x) or draw(x, *keys))
    texts, tallies = texts_and_tallies(options)
    sampler = Request.of(options | {"seed": 0}).sampler(device)
    draws = [sampler(tp.asarray(LOGITS, device=device), (), tallies)[1] for _ in range(8)]

    for row, text in enumerate(texts):
        wanted = processed(LOGITS[row].astype(np.float64), *text, options).softmax(-1).numpy()
        ours = torch.tensor(seen[-1].numpy()[row]).double().softmax(-1).numpy()
        np.testing.assert_allclose(np.sort(ours[ours > 0]), np.sort(wanted[wanted > 0]), rtol=1e-4)
        assert all(wanted[tokens[row]] > 0 for tokens in draws)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def model(untied):
    return load(untied)


PROMPTS = ["Once upon a time", "a", "zzzz and so"]
GREEDY = PENALTIES | {"logit_bias": {3: 2.0, 97: -math.inf}, "temperature": 0, "max_tokens": 40}


@pytest.fixture(scope="module")
def greedy_of_transformers(untied, model):
    reference, found = reference_model(untied), []
    for prompt in map(model.encode, PROMPTS):
        ids = reference.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=40,
            repetition_penalty=GREEDY["repetition_penalty"],
            sequence_bias={(token,): value for token, value in GREEDY["logit_bias"].items()},
            logits_processor=[OpenAiPenalties(len(prompt), GREEDY)],
        )
        found.append(ids[0, len(prompt) :].tolist())
    return found


def test_greedy_tokens_are_those_of_transformers_alone_and_in_a_batch(
    untied, device, greedy_of_transformers
):
    model = load(untied, device)
    alone = model.complete(PROMPTS[0], **GREEDY).tokens
    assert alone == greedy_of_transformers[0]
    assert alone != model.complete(PROMPTS[0], temperature=0, max_tokens=40).tokens
    assert [each.tokens for each in model.complete(PROMPTS, **GREEDY)] == greedy_of_transformers


def test_forced_tokens_count_and_a_constraint_holds(model):
    options = {"regex": "abc[a-f]{3}", "presence_penalty": 100, "seed": 0}
    for text in model.generate(PROMPTS, **options):
        assert (text[:3], sorted(text[3:])) == ("abc", ["d", "e", "f"])


def test_a_frequency_penalty_evens_out_the_counts(model):
    text = model.generate("", regex="[abc]{30}", frequency_penalty=100, seed=0)
    assert Counter(text) == {"a": 10, "b": 10, "c": 10}


@pytest.mark.parametrize("draw", [{"temperature": 0}, {}, DRAW], ids=["greedy", "plain", "cut"])
def test_nothing_is_drawn_if_all_is_banned(model, draw):
    bans = dict.fromkeys(model.encode("ab"), -math.inf)
    with pytest.raises(ValueError, match="logit_bias bans every token"):
        model.generate("", logit_bias=dict.fromkeys(range(VOCABULARY), -math.inf), **draw)
    with pytest.raises(BatchError, match="logit_bias bans every token"):
        model.generate(PROMPTS, regex="[xy][ab]", logit_bias=bans, **draw)
    assert model.generate("", regex="[abc]{4}", logit_bias=bans, **draw) == "cccc"


def test_settings_of_any_size_draw_what_they_mean(model):
    huge = {"logit_bias": {"5": 1e300, 6: 10**400}, "max_tokens": 40, "seed": 0}
    assert set(model.complete("", **huge).tokens) == {5, 6}
    for penalty in ("presence_penalty", "frequency_penalty"):
        assert len(set(model.complete("", max_tokens=40, **{penalty: 1e300}).tokens)) == 40
    for factor in (1e-300, 1e300):
        assert len(model.complete("ab", repetition_penalty=factor, **huge).tokens) == 40


def test_settings_that_are_off_cost_no_op(model):
    def ops(**options):
        with tp.profile() as profile:
            text = model.generate("Once", seed=0, max_tokens=5, **options)
        return text, sum(row.calls for row in profile.rows(ceilings=False) if row.op)

    off = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "logit_bias": {}}
    ops(), ops()
    assert ops(**off) == ops()
    assert ops(repetition_penalty=1.1)[1] > ops()[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"min_p": 1.5}, ValueError, "min_p must be from 0 to 1"),
        ({"min_p": math.nan}, ValueError, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, ValueError, "above 0, not 0; 1 is no penalty"),
        ({"presence_penalty": math.inf}, ValueError, "presence_penalty must be finite"),
        ({"frequency_penalty": "1"}, TypeError, "frequency_penalty must be a number"),
        ({"logit_bias": [(1, 2)]}, TypeError, "must map token ids to numbers"),
        ({"logit_bias": {"the": 2}}, ValueError, "must be token ids, not 'the'"),
        ({"logit_bias": {-1: 2}}, ValueError, "must be token ids, not -1"),
        ({"logit_bias": {1: math.nan}}, ValueError, r"logit_bias\[1\] must be finite"),
        ({"logit_bias": {1: math.inf}}, ValueError, r"logit_bias\[1\] must be finite"),
        ({"logit_bias": {1: 1, "1": 2}}, ValueError, "the id 1 twice"),
        ({"logit_bias": {257: 1}}, ValueError, "the id 257, but the model has only 257"),
        ({"typical_p": 0.5}, TypeError, "no option 'typical_p'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_value_is_named(model, options, error, message):
    with pytest.raises(error, match=message):
        model.stream("a", **options)
