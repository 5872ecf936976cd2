import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.checkpoints import (
    CONTEXT,
    END_OF_TEXT,
    byte_tokenizer,
    edit_json,
    edit_tensors,
    make_checkpoint,
    reference_greedy,
    reference_model,
)
from tokenizers import Tokenizer, decoders, models

from tensorproof.kernels.op import OPS
from tensorproof.models import load
from tensorproof.models.text.encoding import REPLACEMENT, Detokenizer, StopStrings

BYTES = byte_tokenizer()


def finished(model, prompt="Once", **options):
    generation = model.stream(prompt, **options)
    return "".join(generation), generation


def test_greedy_tokens_are_those_of_transformers(tmp_path, device):
    # With a tied head, a random model soon repeats one token.
    folder = make_checkpoint(tmp_path, tie_word_embeddings=False)
    _, run = finished(load(folder, device), max_tokens=60, temperature=0)
    assert run.tokens == reference_greedy(reference_model(folder), run.prompt_tokens, 60)
    assert len(set(run.tokens)) > 5
    assert run.stop_reason == "max_tokens"


def test_a_seed_gives_the_same_text_on_every_device(tiny, device):
    options = {"max_tokens": 30, "temperature": 0.9, "top_k": 100, "top_p": 0.95}
    text = load(tiny, device).generate("Once", seed=3, **options)
    assert text == load(tiny, "numpy").generate("Once", seed=3, **options)
    assert text != load(tiny, device).generate("Once", seed=4, **options)


def test_decoding_makes_no_new_plan_after_its_first_steps(tiny, device):
    def plans_made():
        return {name: op.plan_for.cache_info().misses for name, op in OPS.items()}

    generation = load(tiny, device).stream("Once", max_tokens=60, top_p=0.9, seed=0)
    while len(generation.tokens) < 3:
        next(generation)
    before, drawn = plans_made(), len(generation.tokens)
    list(generation)
    assert len(generation.tokens) - drawn > 40
    assert plans_made() == before


def test_runs_without_a_seed_differ(tiny):
    model = load(tiny)
    assert model.generate("Once") != model.generate("Once")


def test_two_streams_of_one_model_do_not_disturb_each_other(tiny):
    model = load(tiny)
    first, second = model.stream("a", seed=1), model.stream("bc", seed=2)
    opening = next(first)
    assert "".join(second) == model.generate("bc", seed=2)
    assert opening + "".join(first) == model.generate("a", seed=1)


@pytest.mark.parametrize("filename", ["config.json", "generation_config.json"])
def test_generation_stops_at_any_end_token_and_leaves_it_out(folder, filename):
    _, free = finished(load(folder), seed=0)
    end = free.tokens[9]
    count = free.tokens.index(end)
    (folder / "generation_config.json").write_text("{}")
    edit_json(folder / filename, eos_token_id=[999, end])
    text, run = finished(load(folder), seed=0)
    assert (run.tokens, run.stop_reason) == (free.tokens[: count + 1], "eos")
    assert text == load(folder).generate("Once", seed=0, max_tokens=count)


@pytest.mark.parametrize(
    ("prompt_length", "max_tokens", "count", "reason"),
    [
        (CONTEXT - 5, 10**12, 5, "context"),
        (CONTEXT - 5, 5, 5, "max_tokens"),
        (CONTEXT, 5, 0, "context"),
        (3, 0, 0, "max_tokens"),
    ],
)
def test_generation_stops_at_the_nearer_limit(tiny, prompt_length, max_tokens, count, reason):
    _, run = finished(load(tiny), "a" * prompt_length, max_tokens=max_tokens)
    assert (len(run.tokens), run.stop_reason) == (count, reason)


def test_an_empty_prompt_starts_a_document(tiny):
    model = load(tiny)
    assert model.stream("").prompt_tokens == [END_OF_TEXT]
    assert model.generate("", seed=0) == model.generate("<|endoftext|>", seed=0)


def test_an_empty_prompt_needs_a_token_to_start_from(tmp_path):
    with pytest.raises(ValueError, match="no bos_token_id"):
        load(make_checkpoint(tmp_path, bos_token_id=None)).generate("")


def test_a_tokenizer_too_large_for_the_model_is_named(tmp_path):
    with pytest.raises(ValueError, match="the model has only 20 tokens"):
        load(make_checkpoint(tmp_path, vocab_size=20, bos_token_id=0)).generate("z")


def test_damaged_weights_raise_and_write_nothing(folder):
    edit_tensors(folder, lambda t: t | {"transformer.ln_f.bias": np.full(24, np.nan, "f4")})
    with pytest.raises(ValueError, match=r"NaN or infinity.*tensorproof trace"):
        load(folder).generate("a")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompt": "a" * (CONTEXT + 1)}, ValueError, f"81 tokens.*context holds {CONTEXT}"),
        ({"prompt": "caf\udce9"}, ValueError, "not valid UTF-8 at character 3"),
        ({"prompt": b"a"}, TypeError, "a list of messages, not bytes"),
        ({"max_tokens": -1}, ValueError, "max_tokens must be 0 or more"),
        ({"max_tokens": 2.5}, TypeError, "max_tokens must be an integer"),
        ({"temperature": -0.1}, ValueError, "temperature must be"),
        ({"temperature": math.nan}, ValueError, "temperature must be"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"top_k": 0}, ValueError, "top_k must be 1 or more"),
        ({"top_p": 0}, ValueError, "top_p must be above 0"),
        ({"top_p": 1.5}, ValueError, "top_p must be above 0 and at most 1"),
        ({"stop": ["a", ""]}, ValueError, "stop string cannot be empty"),
        ({"stop": 3}, TypeError, "stop string must be a str"),
        ({"max_new_tokens": 3}, TypeError, "no option 'max_new_tokens'; the options are max_tok"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
    ],
    ids=ascii,
)
def test_bad_arguments_raise_before_anything_is_read_from_the_stream(tiny, options, error, message):
    with pytest.raises(error, match=message):
        load(tiny).stream(**({"prompt": "a"} | options))


def test_a_batch_gives_what_its_prompts_give_alone(tmp_path, device):
    folder = make_checkpoint(tmp_path, tie_word_embeddings=False)
    model = load(folder, device)
    prompts = ["A longer prompt", "", "x" * (CONTEXT - 4), "é", "y" * CONTEXT]
    options = {"max_tokens": 10, "temperature": 0}
    options["stop"] = model.generate(prompts[0], **options)[-4:-1]
    alone = [model.generate(prompt, **options) for prompt in prompts]
    assert len(set(map(len, alone))) > 2
    assert model.generate(prompts, **options) == alone
    assert model.generate(tuple(prompts), batch_size=2, **options) == alone


def test_each_prompt_of_a_batch_has_draws_of_its_own(tiny):
    model = load(tiny)
    texts = model.generate(["a"] * 4, seed=0, max_tokens=10, batch_size=2)
    assert len(set(texts)) == 4
    assert texts == model.generate(["a"] * 4, seed=0, max_tokens=10, batch_size=2)
    assert model.generate([]) == []
    with pytest.raises(ValueError, match=r"prompts\[1\]: the prompt has 81 tokens"):
        model.generate(["a", "a" * 81])


def test_the_text_ends_before_a_stop_string(tiny):
    model = load(tiny)
    whole, free = finished(model, seed=0, max_tokens=40)
    stop = whole[12:15]
    text, run = finished(model, seed=0, stop=["never", stop])
    assert (text, run.text, run.stop_reason) == (whole[: whole.index(stop)], text, "stop")
    assert len(run.tokens) < len(free.tokens)
    # What was held back as a possible beginning comes out at the end.
    assert model.generate("Once", seed=0, max_tokens=40, stop=whole[-2:] + "never") == whole


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_stop_strings_do_not_depend_on_the_pieces(pieces, stops):
    text, watcher = "".join(pieces), StopStrings(stops)
    passed = "".join(watcher.push(piece) for piece in pieces if not watcher.found)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            text = text[: end - max(lengths)]
            break
    assert passed + watcher.finish() == text


def test_tokens_come_one_by_one_with_their_text(tiny):
    model = load(tiny)
    text, whole = finished(model, seed=0, max_tokens=30)
    run = model.stream("Once", seed=0, max_tokens=30)
    first = next(run.by_token())
    assert (run.tokens, run.stop_reason) == (whole.tokens[:1], None)
    ids, pieces = zip(first, *run.by_token(), strict=True)
    assert (list(ids), "".join(pieces), run.stop_reason) == (whole.tokens, text, "max_tokens")


def test_a_closed_stream_writes_no_more(tiny):
    run = load(tiny).stream("Once", seed=0)
    first = next(run)
    run.close()
    assert (list(run), run.text, run.stop_reason) == ([], first, "cancelled")


def pieces_of(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.finish()]


@settings(derandomize=True, deadline=None)
@given(*[st.text(st.characters(codec="utf-8", exclude_characters=REPLACEMENT))] * 2)
def test_each_character_comes_whole_and_as_soon_as_it_is(prompt, text):
    pieces = pieces_of(BYTES, BYTES.encode(prompt).ids, BYTES.encode(text).ids)
    assert [piece for piece in pieces if piece] == list(text)


def test_a_character_cut_short_is_dropped_at_the_end_and_replaced_in_the_middle():
    a, *cut, _ = BYTES.encode("a\N{SNOWMAN}").ids
    assert "".join(pieces_of(BYTES, [], [a, *cut, a, *cut])) == f"a{REPLACEMENT}a"


def test_a_word_keeps_the_space_that_it_would_lose_at_the_start_of_a_text():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    tokenizer.decoder = decoders.Metaspace()
    assert pieces_of(tokenizer, [0], [1, 0]) == [" two", " one", ""]


@pytest.mark.parametrize("prompt", ["", "é", "猫猫", "é猫", "🦙é"])
def test_a_tokenizer_that_falls_back_on_bytes_gives_whole_characters(prompt):
    names = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(names, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    pieces = pieces_of(tokenizer, list(prompt.encode()), "犬é🦙".encode()[:-1])
    assert [piece for piece in pieces if piece] == ["犬", "é"]

    text = prompt + "🦙犬a"
    for cut in range(1, 4):  # as where a text goes on that max_tokens cut short
        for each, ids in ((tokenizer, list(text.encode())), (BYTES, BYTES.encode(text).ids)):
            at = len(prompt.encode()) + cut
            assert "".join(pieces_of(each, ids[:at], ids[at:])) == "🦙犬a"


def test_a_prompts_own_replacement_character_is_not_written_again():
    assert pieces_of(BYTES, BYTES.encode(REPLACEMENT).ids, BYTES.encode("a").ids) == ["a", ""]
