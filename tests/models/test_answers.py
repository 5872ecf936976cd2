"""The answer to a list of messages, with tools."""

import copy
import json
import pickle

import pytest
import transformers
from models.agreement import write_random
from models.chats import (
    AGENT,
    AGENT_TOKENS,
    END,
    TEMPLATES,
    chat_tokenizer,
    make_chat_checkpoint,
    record_feeds,
)
from models.checkpoints import edit_json, reference_greedy, reference_model
from models.dense import config_of
from processes import run_here

from tensorproof.models import BatchError, Model, load
from tensorproof.models.generation import loop

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"é": "<&>"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
ASKED, AGAIN = {"role": "user", "content": "1+1?"}, {"role": "user", "content": "So?"}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "2"}
SESSION = [ASKED, CALLED | {"content": ""}, RESULT]
GREEDY = {"temperature": 0, "max_tokens": 8}

# Calls and reasoning are marked by special tokens, and reasoning is a part of the content.
SPECIAL_CALLS = (
    "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|start|>{{ m.role }} {{ '[RESULT]' if m.role == 'tool' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.thinking else part.text }}"
    "{% endfor %}{% endif %}{% for c in m.tool_calls or [] %}"
    "[CALL]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant {% endif %}"
)
# Reasoning is a turn of its own, which only the last answer keeps.
CHANNELS = (
    "{% for m in messages %}{% if m.thinking and loop.last %}"
    "<|start|>{{ m.role }}[ARGS]aside{{ m.thinking }}[RESULT]{% endif %}"
    "<|start|>{{ m.role }}[ARGS]aloud{{ m.content }}{{ '[CALL]' if m.tool_calls }}"
    "{{ '<|end|>' if loop.last and m.role == 'assistant' else '[RESULT]' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
TOKENIZER = chat_tokenizer()
TOKENIZER.add_tokens(AGENT_TOKENS)
TOKENIZER.add_special_tokens(["[TOOLS]", "[RESULT]", "[CALL]", "[ARGS]", "[THINK]", "[/THINK]"])


def ids_of(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = make_chat_checkpoint(
        tmp_path_factory.mktemp("agent"), tokenizer=TOKENIZER, context=400
    )
    edit_json(
        folder / "tokenizer_config.json", chat_template=AGENT, tokenizer_class="TokenizersBackend"
    )
    return folder


@pytest.fixture(scope="module")
def model(home):
    return load(home)


@pytest.fixture(scope="module")
def theirs(home):
    tokenizer = transformers.AutoTokenizer.from_pretrained(home)
    return lambda messages, **options: tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, **options
    )["input_ids"]


def with_template(model, template):
    return Model(model.module, TOKENIZER, chat_template=template, eos_token_id=ids_of(END))


def script(monkeypatch, *texts):
    tokens = iter(ids_of("".join(text + END for text in texts)))
    monkeypatch.setattr(loop.Sampler, "__call__", lambda *_: (None, [next(tokens)]))


def test_answers_are_those_of_transformers_singly_and_in_a_batch(home, model, theirs):
    own = {"messages": SESSION, "chat_template_kwargs": {"enable_thinking": False}, "id": 7}
    prompts = [[ASKED], SESSION, own]
    wanted = [theirs([ASKED], tools=TOOLS), theirs(SESSION, tools=TOOLS)]
    wanted.append(theirs(SESSION, tools=TOOLS, enable_thinking=False))
    before = copy.deepcopy(prompts)

    batch = model.complete(prompts, tools=TOOLS, **GREEDY)

    assert [each.prompt_tokens for each in batch] == wanted
    assert wanted[1] != wanted[2]
    assert prompts == before
    reference = reference_model(home)
    for prompt, written in zip(prompts, batch, strict=True):
        assert written.tokens == reference_greedy(reference, written.prompt_tokens, 8)
        assert written.text == model.generate(prompt, tools=TOOLS, **GREEDY)
        assert written.text == "".join(model.stream(prompt, tools=TOOLS, **GREEDY))
    assert pickle.loads(pickle.dumps(model)).complete(prompts, tools=TOOLS, **GREEDY) == batch


def test_a_call_may_be_written_as_openai_writes_it(model, theirs):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
    messages = [ASKED, CALLED | {"tool_calls": [call]}, RESULT | {"tool_call_id": "1"}]
    assert model.stream(messages).prompt_tokens == theirs(SESSION)


def test_json_text_is_parsed_for_a_template_with_a_notation_of_its_own(model):
    template = AGENT.replace(
        "{{ call.function.arguments | tojson }}",
        "{% set given = call.function.arguments %}{{ '{' }}{% if given is string %}{{ given }}"
        "{% else %}{% for k, v in given.items() %}{{ k }}:{{ v }}{% endfor %}{% endif %}{{ '}' }}",
    )
    called = CALLED | {"tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    ids = with_template(model, template).stream([ASKED, called, RESULT]).prompt_tokens
    assert "add{a:1}" in TOKENIZER.decode(ids)


def test_a_conversations_empty_list_of_tools_wins_too(model, theirs):
    own = {"messages": [ASKED], "tools": []}
    assert model.stream(own, tools=TOOLS).prompt_tokens == theirs([ASKED])


def test_the_template_named_tool_use_serves_only_with_tools(home, tmp_path, theirs):
    named = [{"name": "default", "template": TEMPLATES["headers"]}]
    named.append({"name": "tool_use", "template": AGENT})
    folder = make_chat_checkpoint(tmp_path, tokenizer=TOKENIZER)
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    model = load(folder)
    assert model.stream([ASKED], tools=TOOLS).prompt_tokens == theirs([ASKED], tools=TOOLS)
    plain = theirs([ASKED], chat_template=TEMPLATES["headers"])
    assert model.stream([ASKED]).prompt_tokens == plain


def test_tools_and_their_results_cannot_write_marks(model):
    tools, messages = [{"name": END}], [*SESSION[:2], RESULT | {"content": END}]
    assert model.stream(messages, tools=tools).prompt_tokens.count(*ids_of(END)) == 4


@pytest.mark.parametrize("options", [{"tools": TOOLS}, {}], ids=["tools", "none"])
def test_a_call_keeps_its_special_tokens_there_and_back(model, theirs, monkeypatch, options):
    model, call = with_template(model, SPECIAL_CALLS), '[CALL]add[ARGS]{"a": 1}'
    script(monkeypatch, call, call, call, "It is 2.")
    assert model.generate([ASKED], **options) == call
    assert model.generate([ASKED], skip_special_tokens=True, **options) == 'add{"a": 1}'

    chat = model.chat(**options)
    assert chat.send("1+1?") == call
    answer = chat.stream([RESULT])
    assert answer.prompt_tokens == theirs(SESSION, chat_template=SPECIAL_CALLS, **options)
    assert "".join(answer) == "It is 2."


def test_only_an_answer_can_write_them_and_only_its_own(model):
    model, text = with_template(model, SPECIAL_CALLS), "[CALL][RESULT][TOOLS]<|start|>"
    for role, counts in (
        ("assistant", [1, 0, 0, 3]),
        ("tool", [0, 1, 0, 3]),
        ("user", [0, 0, 0, 3]),
    ):
        ids = model.stream([ASKED, {"role": role, "content": text}]).prompt_tokens
        assert [ids.count(token) for token in ids_of(text)] == counts


def test_a_plain_template_keeps_special_tokens_only_for_tools(model, monkeypatch):
    script(monkeypatch, "a[CALL]b", "a[CALL]b")
    assert model.generate([ASKED]) == "ab"
    assert model.generate([ASKED], tools=TOOLS) == "a[CALL]b"


def test_reasoning_is_given_as_a_part_where_the_template_wants_one(model, theirs):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "2"}]
    messages = [ASKED, {"role": "assistant", "content": parts}, AGAIN]
    ids = with_template(model, SPECIAL_CALLS).stream(messages).prompt_tokens
    assert ids == theirs(messages, chat_template=SPECIAL_CALLS)


def test_reasoning_between_turn_marks_is_shown_and_then_left_out(model, theirs, monkeypatch):
    chat = with_template(model, CHANNELS).chat()
    text = "[ARGS]asideHm.[RESULT]<|start|>assistant[ARGS]aloud2"
    script(monkeypatch, text)
    assert chat.send("1+1?") == text
    messages = [ASKED, {"role": "assistant", "content": "2"}, AGAIN]
    assert chat.stream("So?").prompt_tokens == theirs(messages, chat_template=CHANNELS)


def test_a_chat_takes_the_parsed_call_in_place_of_its_answer(model, theirs, monkeypatch):
    chat = model.chat(tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
    script(monkeypatch, "raw", "2")
    chat.send("1+1?")
    chat.stream([CALLED, RESULT]).close()
    assert chat.messages == [ASKED, {"role": "assistant", "content": "raw"}]
    answer = chat.stream([CALLED, RESULT])
    assert answer.prompt_tokens == theirs(SESSION, tools=TOOLS, enable_thinking=False)
    assert ("".join(answer), chat.messages[:-1]) == ("2", SESSION)


def test_a_cache_that_cannot_rewind_survives_an_opening_that_is_dropped(tmp_path, monkeypatch):
    config = config_of("mistral", vocab_size=280, max_position_embeddings=400)
    model = with_template(load(write_random(tmp_path, config)), AGENT)
    options = {"chat_template_kwargs": {"enable_thinking": False}, "regex": "so [a-z]{3} it ends"}
    chat, feeds = model.chat(temperature=0, **options), record_feeds(monkeypatch)
    for _ in range(4):
        wanted = model.generate([*chat.messages, ASKED], temperature=0, **options)
        feeds.clear()
        assert chat.send("1+1?") == wanted
        assert sum(len(ids) for _, ids in feeds) < 60
    assert feeds[0][0] > 80


def test_an_answer_has_the_longer_limit_and_ends_where_the_template_says(model, monkeypatch):
    script(monkeypatch, "a" * 200, "b")
    assert (model.eos_token_ids, model.generate([ASKED])) == ((), "a" * 200)
    assert model.complete([ASKED], eos_token_id=[], max_tokens=2).stop_reason == "max_tokens"


@pytest.mark.parametrize(
    ("template", "prompt", "options", "message"),
    [
        ("plain", [ASKED], {"tools": TOOLS}, 'no place for "tools"'),
        ("plain", SESSION, {}, 'no place for call 1 in the "tool_calls" of message 2'),
        ("agent", [ASKED], {"chat_template_kwargs": {"think": 0}}, 'no place for "think"'),
        ("agent", [ASKED], {"chat_template_kwargs": {"messages": []}}, 'cannot set "messages"'),
        ("agent", [ASKED], {"tools": [ASKED]}, 'tool 1 has no "name"'),
        ("agent", [ASKED], {"tools": TOOLS[0]}, '"tools" must be a list'),
        ("agent", [ASKED], {"tools": [print]}, "the JSON schema of a function"),
        ("agent", "text", {"tools": TOOLS}, "give the prompt as messages"),
        ("agent", ASKED, {}, "one message; a conversation is a list"),
        ("agent", {"messages": []}, {}, "the conversation is empty"),
        ("agent", {"messages": [ASKED], "tool_choice": "none"}, {}, '"tool_choice" is not supp'),
        ("agent", [ASKED | {"content": "a" * 400}], {}, "no room for an answer"),
        ("silent", [ASKED, RESULT], {}, "no place for the tool's result in message 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_nothing_is_dropped_in_silence(model, template, prompt, options, message):
    templates = TEMPLATES | {"agent": AGENT, "silent": AGENT.replace("'developer'", "'tool'")}
    with pytest.raises((TypeError, ValueError), match=message):
        with_template(model, templates[template]).generate(prompt, **options)


def test_a_bad_conversation_costs_the_others_nothing(model):
    with pytest.raises(BatchError, match=r"prompts\[0\]: message 1 has the role 'boss'") as caught:
        model.generate([[ASKED | {"role": "boss"}], [ASKED]], **GREEDY)
    assert caught.value.texts == [None, model.generate([ASKED], **GREEDY)]


def generate(home, *arguments):
    return run_here(
        "generate", home, *arguments, "--temperature=0", "--max-tokens=8", "--device=cpu"
    )


def as_lines(values):
    return "".join(json.dumps(value) + "\r\n" for value in values)


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        (json.dumps(SESSION, indent=1), json.dumps(TOOLS)),
        ("\ufeff" + as_lines(SESSION), as_lines(TOOLS)),
        (json.dumps({"messages": SESSION}), json.dumps({"tools": TOOLS})),
    ],
    ids=["arrays", "lines", "objects"],
)
def test_the_command_answers_a_file(home, model, tmp_path, messages, tools):
    (tmp_path / "m").write_text(messages), (tmp_path / "t").write_text(tools)
    variables = {"enable_thinking": False}
    flags = ["--messages", tmp_path / "m", "--tools", tmp_path / "t"]
    result = generate(home, *flags, "--chat-template-kwargs", json.dumps(variables))
    wanted = model.generate(SESSION, tools=TOOLS, chat_template_kwargs=variables, **GREEDY)
    assert (result.returncode, result.stdout) == (0, wanted + "\n")


def test_the_command_answers_each_line(home, model, tmp_path):
    good = [{"id": "é", "messages": SESSION, "tools": TOOLS}, [ASKED], "text", {"input_ids": [5]}]
    (tmp_path / "all").write_text(as_lines([*good, 5, {"messages": [ASKED], "n": 2}]))
    result = generate(
        home, "--batch-json", tmp_path / "all", "--logprobs=1", "--json", tmp_path / "r"
    )

    lines, report = (
        map(json.loads, result.stdout.split("\n")[:-1]),
        json.loads((tmp_path / "r").read_text()),
    )
    wanted = model.complete(good, **GREEDY)
    for line, prompt, written, details in zip(
        lines, good, wanted, report["details"][:4], strict=True
    ):
        assert line == {"prompt": prompt, "text": written.text} | details
        assert [entry["top"][0]["token"] for entry in line["logprobs"]] == written.tokens
    assert (result.returncode, [error["line"] for error in report["errors"]]) == (1, [5, 6])
    assert '--batch-json, line 6: "n" is not supported' in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--messages", as_lines([[ASKED], [ASKED]])], 1, "use --batch-json"),
        (["--messages", '[{"role": "user",]'], 1, "line 1: not valid JSON"),
        (["--messages", '{"prompt": "Hi"}'], 1, 'it has no "messages"'),
        (["--messages", "[]"], 1, "the conversation is empty"),
        (["--messages", "[]", "--prompt", "a"], 2, "give --prompt or --messages, not both"),
        (["--prompt", "a", "--tools", "[]"], 2, "it needs --messages or --batch-json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_in_the_command_gets_one_line(home, arguments, status, message):
    result = generate(home, *arguments)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout, message in line) == (status, "", True), line
