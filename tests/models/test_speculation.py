"""Guesses, right or wrong, change no token."""

import io
import json
import random

import numpy as np
import pytest
from models import dense
from models.agreement import odd_config, write_random
from models.chats import character_tokenizer, make_chat_checkpoint, record_feeds
from models.checkpoints import CONTEXT, VOCABULARY, byte_tokenizer, make_checkpoint
from models.sparse import write_sparse
from models.test_own_module import Remembering, Uncached, model_of
from models.test_qwen3_5 import DENSE, with_long_memory
from models.test_robust_generation import MODELS, instants, interrupted_at
from processes import run_here

import tensorproof as tp
from tensorproof.models import Model, convert, load
from tensorproof.models.generation import decoder, generator, loop, speculation
from tensorproof.models.generation.decoder import Decoder
from tensorproof.models.generation.guessers import Guess, Lookup

PROMPT = "a cat, a cat, a dog, a"
BASE = {"max_tokens": 40, "seed": 3, "logprobs": 2}


@pytest.fixture
def oracle(monkeypatch):
    """Makes `prompt_lookup` guess the ids that this is given, with a share of them wrong."""

    def guess(text, wrong=0.25, instead=7):
        chance = random.Random(1).random

        def guesses(_, ids, most):
            ahead = text[len(ids) :][: min(most, 1 + int(10 * chance()))]
            return [Guess(instead if chance() < wrong else token, 1.0) for token in ahead]

        monkeypatch.setattr(Lookup, "guesses", guesses)

    monkeypatch.setattr(speculation, "LEAST_GAIN", 0)
    return guess


@pytest.fixture
def free_drafts(monkeypatch):
    """A tiny draft is as large as its model, and so would never be asked for much."""
    drafter = speculation.Drafter
    monkeypatch.setattr(speculation, "Drafter", lambda *given: drafter(*given[:-1], 0.02))
    monkeypatch.setattr(speculation, "LEAST_GAIN", 0)


def blurred(folder, device=None):
    """A draft that is often right."""
    draft = load(folder, device)
    for number, parameter in enumerate(draft.parameters()):
        noise = tp.random.normal(tp.random.key(number, draft.device), parameter.shape)
        parameter.assign(parameter * (1 + 0.15 * noise))
    return draft


def written(stream):
    list(stream)
    return stream


def assert_same(guessed, plain):
    assert (guessed.tokens, guessed.text) == (plain.tokens, plain.text)
    assert guessed.stop_reason == plain.stop_reason
    ours, theirs = ([entry.logprob for entry in each.logprobs or ()] for each in (guessed, plain))
    np.testing.assert_allclose(ours, theirs, atol=2e-4)


def assert_unchanged_by_guesses(model, oracle, prompt=PROMPT, **options):
    plain = written(model.stream(prompt, **options))
    oracle(plain.prompt_tokens + plain.tokens)
    guessed = written(model.stream(prompt, prompt_lookup=True, **options))
    assert_same(guessed, plain)
    assert 0 < guessed.right_guesses < guessed.guesses
    return guessed


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"temperature": 0}, "max_tokens"),
        ({"temperature": 1.4, "top_k": 20, "top_p": 0.9, "min_p": 0.02}, "max_tokens"),
        ({"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {9: 3}}, "max_tokens"),
        ({"max_tokens": 999, "logprobs": None}, "context"),
        ({"regex": "([a-f]{4} forced ){3}"}, "complete"),
        ({"regex": "([a-f]{4} forced ){3}", "logprobs": None}, "complete"),
    ],
    ids=str,
)
def test_every_option_writes_what_it_writes_without_guesses(tiny, oracle, options, reason):
    assert assert_unchanged_by_guesses(load(tiny), oracle, **BASE | options).stop_reason == reason


def test_a_text_ends_amid_right_guesses(tiny, oracle):
    model, options = load(tiny), BASE | {"logit_bias": dict.fromkeys(range(64, 90), 30)}
    whole = model.complete(PROMPT, **options)
    oracle(whole.prompt_tokens + whole.tokens, wrong=0)
    for place in range(12, 16):
        for end in ({"stop": whole.text[place - 2 : place]}, {"eos_token_id": whole.tokens[place]}):
            plain = model.complete(PROMPT, **options, **end)
            assert plain.stop_reason in ("stop", "eos")
            assert_same(model.complete(PROMPT, prompt_lookup=True, **options, **end), plain)


def recurrent(folder):
    with_long_memory(write_random(folder, odd_config("qwen3_5_text", **DENSE)))
    return folder


FAMILIES = {
    "window": lambda at: write_random(at, dense.config_of("gemma4-shared", sliding_window=11)),
    "window-below-a-step": lambda at: write_random(at, dense.config_of("mistral")),
    "longrope": lambda at: write_random(at, dense.longrope_config()),
    "experts": lambda at: write_sparse(at, "gpt_oss"),
    "recurrent": recurrent,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_cache_takes_wrong_guesses_back(family, tmp_path, oracle, monkeypatch):
    monkeypatch.setattr(decoder, "CAPACITY_STEP", 10)  # so that it grows, and becomes a ring
    for module in (loop, generator):
        monkeypatch.setattr(module, "FIRST_NEW_TOKENS", 1)
    model = load(FAMILIES[family](tmp_path))
    assert_unchanged_by_guesses(model, oracle, "ab", **BASE | {"max_tokens": 70})


def test_a_ring_takes_guesses_back_on_every_device(tmp_path, oracle, device):
    folder = write_random(
        tmp_path, dense.config_of("mistral", sliding_window=9, num_hidden_layers=1)
    )
    assert_unchanged_by_guesses(load(folder, device), oracle, **BASE | {"max_tokens": 20})


@pytest.mark.parametrize(("bits", "compute"), [(None, None), (None, "bfloat16"), (4, "int8")])
@pytest.mark.parametrize("name", ["model", "model.gguf"])
def test_on_cpu_the_logits_keep_their_bits(wide, tmp_path, oracle, name, bits, compute):
    convert(wide, tmp_path / name, bits=bits)
    model = load(tmp_path / name, "cpu", compute=compute)
    guessed = assert_unchanged_by_guesses(model, oracle, **BASE)
    assert guessed.logprobs == model.complete(PROMPT, **BASE).logprobs


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_attention_heads": 4}
    return write_random(tmp_path_factory.mktemp("wide"), odd_config("llama", **sizes), "bfloat16")


def test_a_layer_of_ones_own_takes_guesses_back(oracle):
    assert_unchanged_by_guesses(model_of(Remembering), oracle, "3 squared", **BASE)


def test_a_module_without_a_cache_makes_no_guesses(oracle):
    model = model_of(Uncached)
    plain = model.complete("3 squared", **BASE)
    oracle(plain.prompt_tokens + plain.tokens)
    guessed = written(model.stream("3 squared", prompt_lookup=True, **BASE))
    assert_same(guessed, plain)
    assert guessed.guesses == 0


def test_a_wrong_guess_that_gives_nan_spoils_nothing(tmp_path, oracle):
    model = load(make_checkpoint(tmp_path, tie_word_embeddings=False))
    table = model.module.transformer.wte.weight
    table.write(tp.full((1, table.shape[1]), float("nan")), 7)
    options = BASE | {"logit_bias": {7: -float("inf")}}
    plain = model.complete(PROMPT, **options)
    oracle(plain.prompt_tokens + plain.tokens, instead=7)
    guessed = written(model.stream(PROMPT, prompt_lookup=True, **options))
    assert_same(guessed, plain)
    assert 0 < guessed.right_guesses < 30


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("family", ["window-below-a-step", "recurrent"])
def test_a_draft_like_its_model_is_always_right_though_they_sample(family, tmp_path):
    model = load(FAMILIES[family](tmp_path))
    guessed = written(model.stream(PROMPT, draft=model, **BASE))
    assert guessed.right_guesses == guessed.guesses > 20

    guessed = written(model.stream(PROMPT, draft=blurred(tmp_path), **BASE))
    assert_same(guessed, model.complete(PROMPT, **BASE))
    assert 3 < guessed.right_guesses < guessed.guesses


def chi_square(model, texts, temperature):
    """Of the tokens' places in the model's own distributions, over 10 equal shares of each."""
    rng, places = np.random.default_rng(0), []
    for text in texts:
        logits = model([text.prompt_tokens + text.tokens]).numpy()[0].astype(np.float64)
        for row, token in zip(logits[len(text.prompt_tokens) - 1 :], text.tokens, strict=False):
            p = np.exp((row - row.max()) / temperature)
            places.append((p[p > p[token]].sum() + rng.random() * p[token]) / p.sum())
    counts, expected = np.histogram(places, 10, (0, 1))[0], len(places) / 10
    return ((counts - expected) ** 2).sum() / expected


@pytest.mark.usefixtures("free_drafts")
def test_sampled_text_has_the_models_distribution_and_not_the_drafts(tiny):
    model, draft, options = load(tiny), blurred(tiny), {"temperature": 0.4, "max_tokens": 70}
    rare = 27.9  # Chance passes it once in 1,000 times.

    def texts(writer, **more):
        return [written(writer.stream("a", seed=seed, **options, **more)) for seed in range(12)]

    for guessing in ({"draft": draft}, {"prompt_lookup": True}):
        guessed = texts(model, **guessing)
        assert 20 < sum(t.right_guesses for t in guessed) < sum(t.guesses for t in guessed)
        assert chi_square(model, guessed, 0.4) < rare
    assert chi_square(model, texts(draft), 0.4) > rare


def test_lookup_follows_the_longest_match_and_then_the_latest():
    def guessed(*ids):
        lookup = Lookup()
        lookup.follow(list(ids), is_new=True)
        return [guess.token for guess in lookup.guesses(list(ids), 3)]

    assert guessed(1, 2, 3, 4, 5, 9, 2, 6, 1, 2) == [3, 4, 5]
    assert guessed(2, 3, 0, 2, 6, 7, 8, 2) == [6, 7, 8]
    assert guessed(0xD800, 5, 0xD800) == [5, 0xD800, 5]
    assert guessed(1, 2, 3) == guessed(1) == []


def test_a_repeating_text_takes_few_steps_and_a_new_one_no_guesses(tiny):
    model = load(tiny)
    repeating = written(model.stream("a" * 20, prompt_lookup=True, logit_bias={64: 99}))
    assert repeating.right_guesses > 0.8 * len(repeating.tokens)
    assert written(model.stream(PROMPT, prompt_lookup=True, temperature=50, seed=0)).guesses == 0


def test_a_draft_that_fails_is_seldom_asked(tiny, tmp_path, monkeypatch):
    draft, feed, asked = load(make_checkpoint(tmp_path, n_embd=12)), Decoder.feed, []
    monkeypatch.setattr(Decoder, "feed", lambda d, ids: asked.append(d._model) or feed(d, ids))
    assert len(load(tiny).complete("a", draft=draft, temperature=0).tokens) == CONTEXT - 1
    assert 0 < asked.count(draft._model) < CONTEXT / 4


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return make_chat_checkpoint(tmp_path_factory.mktemp("talker"), context=96)


@pytest.mark.usefixtures("free_drafts")
def test_a_chat_with_guesses_goes_as_one_without(talker):
    model, options = load(talker), {"seed": 1, "temperature": 0.5, "max_tokens": 25}
    plain = model.chat(**options)
    guessing = model.chat(draft=blurred(talker), prompt_lookup=True, **options)
    for message in ("Hi", "And then?", "Why?", "So?"):
        answer = written(guessing.stream(message))
        assert_same(answer, written(plain.stream(message)))
        assert answer.right_guesses
    assert guessing.dropped == plain.dropped > 0


def chatty(folder):
    loaded = load(folder)
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    return Model(loaded.module, loaded.tokenizer, chat_template=template, context=83)


@pytest.mark.usefixtures("free_drafts")
def test_prompts_and_forced_tokens_take_the_steps_that_they_take_without(tmp_path, monkeypatch):
    """Those may be too long to round as steps of one token do."""
    model, feeds = chatty(recurrent(tmp_path)), record_feeds(monkeypatch)

    def long_steps(**guessing):
        feeds.clear()
        chat = model.chat(seed=0, regex="[a-z]{5} is forced [a-z]{4}", **guessing)
        answers = [written(chat.stream("A question")) for _ in range(2)]
        assert all(answer.right_guesses for answer in answers) == bool(guessing)
        return [feed for feed in feeds if len(feed[1]) > max(speculation.WIDTHS)]

    plain, draft = long_steps(), chatty(tmp_path)
    assert len(plain) >= 4
    guessed = long_steps(draft=draft)
    assert all(step in guessed for step in plain)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("family", ["window", "recurrent"])
@pytest.mark.slow
def test_a_chat_with_guesses_goes_on_after_ctrl_c(family, tmp_path):
    model, draft = chatty(FAMILIES[family](tmp_path)), blurred(tmp_path)
    options = {"max_tokens": 10, "seed": 0, "logit_bias": dict.fromkeys(range(64, 90), 30)}
    within = tuple(f"{MODELS}/generation/{name}.py" for name in ("decoder", "prefix_cache"))

    def chat():
        return model.chat(draft=draft, **options)

    for instant in instants(40, lambda: chat().send("A question"), within):
        talk = chat()
        with interrupted_at(instant, within):
            talk.send("A question")
        assert model.chat(messages=talk.messages, **options).send("C") == talk.send("C"), instant


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("sizes", [{"vocab_size": VOCABULARY + 63}, {"n_positions": 30}], ids=str)
def test_a_draft_may_differ_in_padding_and_context(tiny, tmp_path, sizes):
    models = load(tiny), load(make_checkpoint(tmp_path, **sizes))
    for model, draft in (models, models[::-1]):
        options = BASE | {"presence_penalty": 1}
        assert_same(
            model.complete(PROMPT, draft=draft, **options), model.complete(PROMPT, **options)
        )


def test_bad_requests_are_refused(tiny):
    model, reordered = load(tiny), json.loads(byte_tokenizer().to_str())
    reordered["model"]["vocab"] |= {"a": 65, "b": 64}
    for tokenizer, difference in (
        (character_tokenizer("abc"), "it has 6 tokens, and not 257"),
        (model.tokenizer.from_str(json.dumps(reordered)), "its token 64 is 'b', and not 'a'"),
    ):
        with pytest.raises(ValueError, match=f"has another vocabulary than .*: {difference}"):
            model.generate("a", draft=Model(model.module, tokenizer, context=9))
    with pytest.raises(TypeError, match="draft must be a Model, as `load` gives, not a str"):
        model.generate("a", draft=str(tiny))
    with pytest.raises(TypeError, match="prompt_lookup must be True or False"):
        model.generate("a", prompt_lookup=3)
    with pytest.raises(ValueError, match="one text at a time; give batch_size=1"):
        model.generate(["a", "b"], prompt_lookup=True)
    one_by_one = {"batch_size": 1, "seed": 0, "max_tokens": 9}
    texts = model.generate(["a", "b"], draft=model, **one_by_one)
    assert texts == model.generate(["a", "b"], **one_by_one)


def test_the_commands_guess_and_say_how_well(talker, tmp_path, monkeypatch):
    monkeypatch.setattr(speculation, "LEAST_GAIN", 0)
    common = (talker, "--temperature=0", "--max-tokens=30", "--json", tmp_path / "run.json")
    plain = run_here("generate", *common, "--prompt", PROMPT)
    assert "guesses" not in plain.stderr
    for flags in (["--prompt-lookup"], ["--draft", talker]):
        result = run_here("generate", *common, "--prompt", PROMPT, *flags)
        report = json.loads((tmp_path / "run.json").read_text())
        assert result.stdout == plain.stdout
        assert f"{report['right_guesses']} of {report['guesses']} guesses right" in result.stderr

        refused = run_here("generate", talker, "--batch", tmp_path / "prompts.txt", *flags)
        assert refused.returncode == 2
        assert "one text at a time" in refused.stderr
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    result = run_here("chat", *common[:-1], tmp_path / "chat.json", "--draft", talker)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "chat.json").read_text())["turns"][0]["right_guesses"] > 0
