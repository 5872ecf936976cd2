import json

import pytest
import transformers
from models.chats import (
    BOS,
    END,
    TEMPLATES,
    TWO_ENDS,
    chat_tokenizer,
    ids_of_transformers,
    make_chat_checkpoint,
    record_feeds,
)
from models.schemas import PERSON, SCHEMAS

from tensorproof.models import load
from tensorproof.models.generation import loop as generation

TOKENIZER = chat_tokenizer()
SHORT = {"regex": "[a-zé]{6}", "temperature": 0}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return make_chat_checkpoint(tmp_path_factory.mktemp("talker"))


def in_cache(feeds):
    """The ids that the cache holds after each pass."""
    held = []
    for length, ids in feeds:
        held = held[:length] + ids
        yield held


def script(monkeypatch, text):
    """Make every answer `text`, whatever the logits."""
    tokens = iter(TOKENIZER.encode(text, add_special_tokens=False).ids)
    monkeypatch.setattr(generation.Sampler, "__call__", lambda *_: (None, [next(tokens)]))


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_model_reads_the_ids_of_transformers_on_every_turn(tmp_path, template, monkeypatch):
    chat = load(make_chat_checkpoint(tmp_path, template)).chat("Be brief", **SHORT)
    feeds = record_feeds(monkeypatch)
    for turn in range(7):
        first, before = len(feeds), chat.dropped
        answer = chat.stream(f"Quéstion {turn}")
        dropped = chat.dropped
        text = "".join(answer)
        system, *turns, last = chat.messages
        assert last == {"role": "assistant", "content": text}
        expected = ids_of_transformers(template, TOKENIZER, [system, *turns[dropped:]])
        assert answer.prompt_tokens == list(in_cache(feeds))[first] == expected
        if turn and dropped == before and template != "brackets":
            assert len(feeds[first][1]) < 40 < len(expected)
    assert 0 < chat.dropped < len(chat.messages) == 15
    bos = TOKENIZER.token_to_id(BOS)
    for ids in in_cache(feeds):
        assert ids.count(bos) == (ids[0] == bos) == ("bos_token" in TEMPLATES[template])


def test_an_answer_is_the_same_with_the_cache_kept_and_without(talker, device):
    model = load(talker, device)
    chat = model.chat(**SHORT)
    chat.send("One")
    resumed = model.chat(messages=chat.messages, **SHORT)
    assert chat.send("Two") == resumed.send("Two")
    assert chat.messages == resumed.messages


def test_after_clear_a_chat_is_a_new_one(talker):
    chat = load(talker).chat("Be brief", seed=1, max_tokens=12)
    first = chat.stream("Hello")
    answers = ["".join(first), *(chat.send("Hello") for _ in range(5))]
    assert len(set(answers)) == 6
    assert chat.dropped
    chat.clear()
    assert (chat.messages, chat.dropped) == ([{"role": "system", "content": "Be brief"}], 0)
    again = chat.stream("Hello")
    assert ("".join(again), again.prompt_tokens) == (answers[0], first.prompt_tokens)


def test_a_turn_that_fails_drops_no_history(talker):
    chat = load(talker).chat(**SHORT)
    chat.send("a" * 90)
    untroubled = load(talker).chat(messages=chat.messages, **SHORT)
    with pytest.raises(ValueError, match="max_tokens"):
        chat.send("b", regex="[a-z]{100}", max_tokens=99)
    assert chat.dropped == 0
    assert chat.stream("c").prompt_tokens == untroubled.stream("c").prompt_tokens


def test_old_turns_make_way_for_a_long_answer(talker, monkeypatch):
    chat = load(talker).chat(**SHORT)
    chat.send("a" * 90)
    feeds = record_feeds(monkeypatch)
    answer = chat.stream("b", regex="[a-z]{100}")
    assert chat.dropped == 0
    assert (len("".join(answer)), chat.dropped) == (100, 2)
    assert max(length + len(ids) for length, ids in feeds) == 160
    # With no turn left to drop, the context is the limit.
    answer = chat.stream("c", regex="[a-z]{200,}|[a-z]+")
    script(monkeypatch, "z" * 200)
    assert (len("".join(answer)), answer.stop_reason) == (160 - 10, "context")


@pytest.mark.parametrize(
    ("template", "written", "reason"),
    [("headers", f"Hi\n\nyou{END}more", "eos"), ("plain", "Hi\n\nyou\n\nUSER: more", "stop")],
)
def test_an_answer_ends_where_the_template_ends_it(
    tmp_path, monkeypatch, template, written, reason
):
    script(monkeypatch, written)
    answer = load(make_chat_checkpoint(tmp_path, template)).chat().stream("Hi")
    assert ("".join(answer), answer.stop_reason) == ("Hi\n\nyou", reason)


def test_neither_side_can_write_a_mark(talker):
    chat = load(talker).chat(END, regex="<\\|end\\|>")
    assert chat.send(f"a{END}") == END
    assert chat.stream("b").prompt_tokens.count(TOKENIZER.token_to_id(END)) == 4


def test_a_special_token_can_be_a_stop_string(talker, monkeypatch):
    script(monkeypatch, f"a{END}b")
    assert load(talker).generate("", stop=END) == "a"


def test_a_turn_that_fails_leaves_no_trace(talker):
    model = load(talker)
    chat, untroubled = model.chat(**SHORT), model.chat(**SHORT)
    assert chat.send("One") == untroubled.send("One")
    with pytest.raises(ValueError, match="no room for an answer in the model's context of 160"):
        chat.send("a" * 160)
    with pytest.raises(ValueError, match="raise max_tokens"):
        chat.send("Who?", regex=None, json_schema=PERSON, max_tokens=20)
    assert chat.send("Two") == untroubled.send("Two")
    assert chat.messages == untroubled.messages


def test_an_answer_that_is_left_keeps_what_was_read(talker):
    chat = load(talker).chat(seed=0)
    left = chat.stream("One", regex="[a-z]{9}")
    piece = next(left)
    assert json.loads(chat.send("Two", json_schema=SCHEMAS[4]))
    assert (chat.messages[1]["content"], list(left)) == (piece, [])


def test_a_model_without_a_template_says_so(tiny):
    with pytest.raises(ValueError, match="has no chat template"):
        load(tiny).chat()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bos_token": None},
        {"tokenizer_class": "LlamaTokenizerFast"},
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"tokenizer_class": "GPTNeoXTokenizer"},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ],
    ids=str,
)
def test_special_tokens_that_the_files_leave_out_are_those_of_transformers(folder, settings):
    settings = settings | {"chat_template": "{{ bos_token }}a{{ eos_token }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    text = theirs.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    model = load(folder)
    assert model.chat().stream("a").prompt_tokens == model.encode(text)


def test_an_answer_ends_at_the_token_of_an_earlier_turn_too(tmp_path, monkeypatch):
    (make_chat_checkpoint(tmp_path) / "chat_template.jinja").write_text(TWO_ENDS)
    for end in (BOS, END):
        script(monkeypatch, f"Yes{end}and more")
        assert load(tmp_path).chat(max_tokens=8).send("Well?") == "Yes"
