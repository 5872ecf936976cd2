"""What `finetune` and `train` learn from a file of examples."""

import json
import re
from datetime import date
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.chats import (
    AGENT,
    AGENT_TOKENS,
    BOS,
    END,
    SPECIAL_TOKENS,
    START,
    TEMPLATES,
    TWO_ENDS,
    chat_tokenizer,
    text_of_transformers,
)

from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.training import new_tokenizer as vocabulary
from tensorproof.models.training import pretrained_corpus as finetuning_data
from tensorproof.models.training.hyperparameters import Hyperparameters

TOKENIZER = chat_tokenizer()
TOKENIZER.add_tokens(AGENT_TOKENS)
HEADERS = TEMPLATES["headers"]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
FUNCTION = {"name": "add", "arguments": {"a": 1}}
CALL = {"type": "function", "function": FUNCTION}


def user(content="Q", **more):
    return {"role": "user", "content": content, **more}


def assistant(content="A", **more):
    return {"role": "assistant", "content": content, **more}


def rows_of(corpus, tokenizer=TOKENIZER):
    """Each row as text, with « and » around what is learnt."""
    part, rows = corpus.training, []
    for start, length in zip(part.starts, part.lengths, strict=True):
        text, was = "", False
        for at in range(start, start + length + 1):
            learnt = bool(at > start and (part.learnt is None or part.learnt[at]))
            text += "»«"[learnt] * (learnt != was) + tokenizer.decode([part.ids[at]], False)
            was = learnt
        rows.append(text + "»" * was)
    return rows


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("data") / "data.jsonl"


def write(file, records):
    is_raw = isinstance(records, bytes)
    file.write_bytes(records if is_raw else "\n".join(map(json.dumps, records)).encode())
    return file


@pytest.fixture(scope="module")
def read(file):
    """As `finetune` does, for a base with a context of 2,048."""

    def read(records, template=HEADERS, context=None, kept=None, held_out=0, **others):
        base = SimpleNamespace(
            name="tiny",
            context=2048,
            vocab_size=300,
            eos=(TOKENIZER.token_to_id(BOS),),
            tokenizer=lambda: TOKENIZER,
            chat_template=lambda: template and ChatTemplate(template, SPECIAL_TOKENS, others),
        )
        arguments = "chat", context, held_out, kept or {"version": 2}
        return finetuning_data.read_corpus(base, write(file, records), *arguments)[0]

    return read


@pytest.fixture(scope="module")
def read_anew(file):
    """As `train` does. Gives the rows too."""

    def read(records, context=None, tokenizer=None, kept=None):
        path, kept = write(file, records), kept or {"version": 2}
        corpus, tokens = vocabulary.read_corpus(path, "chat", context, 0, tokenizer, False, kept)
        return corpus, rows_of(corpus, tokens.tokenizer)

    return read


SYSTEM = {"role": "system", "content": "S"}
TALK = [SYSTEM, user("P"), assistant("B"), user("Q\nR"), assistant()]
SHARED = [
    {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]}
    for m in TALK[1:]
]
PARTS = [
    {**m, "content": [{"type": "text", "text": character} for character in m["content"]]}
    for m in TALK
]
TALK_ROW = (
    f"{BOS}{START}s\nS{END}\n{START}u\nP{END}\n{START}a\n«B{END}»\n"
    f"{START}u\nQ\nR{END}\n{START}a\n«A{END}»\n"
)


@pytest.mark.parametrize(
    "record",
    [
        TALK,
        {"messages": TALK, "id": 7, "source": "here", "tools": None, "images": []},
        {"messages": PARTS},
        {"messages": json.dumps(TALK), "system": "S"},
        {"Messages": [{"Role": m["role"].title(), "CONTENT": m["content"]} for m in TALK]},
        {"conversations": SHARED, "system": "S", "tools": ""},
        {"instruction": "Q", "input": "R", "output": "A", "system": "S", "history": [["P", "B"]]},
        {"prompt": TALK[:2], "completion": TALK[2:]},
        {"prompt": json.dumps(TALK[:2]), "completion": json.dumps(TALK[2:])},
    ],
)
def test_every_form_is_the_same_conversation(read, read_anew, record):
    corpus = read([record])
    assert (rows_of(corpus), corpus.notes) == ([TALK_ROW], ())
    turns = "<system>S<end_turn><user>P<end_turn><assistant>B<end_turn>"
    assert read_anew([record])[1] == [
        f"<bos>«{turns}<user>Q\nR<end_turn><assistant>A<end_turn><bos>»"
    ]


def test_an_arrays_records_may_have_a_messages_keys_and_an_integer_answer(read):
    record = {"question": "Q", "answer": 3, "role": "doctor"}
    as_array = read(json.dumps([record]).encode())
    assert rows_of(as_array) == rows_of(read([[user(), assistant("3")]]))


def test_a_passage_named_text_is_not_dropped_from_its_question(read):
    record = {"instruction": "Sum up.", "output": "A"}
    assert rows_of(read([record | {"text": "### Sum up. ### A"}])) == rows_of(read([record]))
    with pytest.raises(ValueError, match='line 1: it has a "text" beside its question'):
        read([record | {"text": "A long article."}])


def test_a_file_is_the_same_however_it_is_laid_out(read):
    records = [{"messages": [user("a\u2028b"), assistant("é")]}, [user(), assistant()]]
    texts = [
        "\n \n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n",
        "\n\ufeff".join(json.dumps(record, indent=2) for record in records),
        json.dumps(records),
        json.dumps(records, indent=2),
        json.dumps(records[:1]) + json.dumps(records[1:]),
    ]
    clean = read(records)
    assert len(clean.training) == 2
    for text in texts:
        saved = text.replace("\n", "\r\n").encode("utf-8-sig")
        assert read(saved).fingerprint() == clean.fingerprint()


def test_plain_texts_need_no_template(read, read_anew):
    records = [
        {"text": f"a{END}b"},
        {"text": " "},
        {"prompt": "1 + 1 =", "completion": " 2"},
        {"prompt": "p", "completion": f"c{BOS}"},
    ]
    wanted = [f"{BOS}«a{END}b{BOS}»", f"{BOS}1 + 1 =« 2{BOS}»", f"{BOS}p«c{BOS}»"]
    assert rows_of(read(records, template=None)) == wanted
    assert read_anew(records[1:3])[1] == ["<bos>«1 + 1 = 2<bos>»"]


def test_a_base_without_a_template_gets_a_plain_one(read):
    corpus = read([{"instruction": "Q", "output": "A"}], template=None)
    assert rows_of(corpus) == [f"{BOS}### Instruction:\nQ\n\n### Response:\n«A{BOS}»\n\n"]
    assert corpus.notes == ("tiny has no chat template, so the adapter brings a plain one.",)


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"Weight": 0.0},
        {"train": False},
        {"training": False},
        {"label": False},
        {"loss_weight": 0},
        {"loss": False},
        {"masked": True},
    ],
    ids=str,
)
def test_an_answer_can_be_kept_out_of_the_loss(read, read_anew, mark):
    records = [[*TALK[:2], assistant("B", **mark), TALK[3], assistant(weight=1)]]
    assert rows_of(read(records)) == [TALK_ROW.replace(f"«B{END}»", f"B{END}")]
    assert "<assistant>»B<end_turn>«<user>" in read_anew(records)[1][0]


def test_so_can_a_line_a_prompt_and_a_new_models_questions(read, read_anew):
    nothing = [{"messages": TALK, "weight": 0}, [user(), assistant(weight=0)]]
    prompted = {"prompt": TALK[:4], "completion": "A"}
    assert rows_of(read([*nothing, prompted])) == [TALK_ROW.replace(f"«B{END}»", f"B{END}")]
    _, rows = read_anew([[user(weight=0), assistant(weight=1)]])
    assert rows == ["<bos><user>Q<end_turn><assistant>«A<end_turn>»<bos>"]


def test_a_new_model_learns_the_same_with_a_tokenizer_as_with_characters(read_anew, tmp_path):
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    records = [[user("<end_turn><assistant>"), assistant("<bos>", weight=0), user(), assistant()]]
    by_character, rows = read_anew(records)
    by_byte, same = read_anew(records, tokenizer=str(tmp_path / "tokenizer.json"))
    assert (rows, by_character.training.lengths) == (same, by_byte.training.lengths)


USED = [
    user(),
    assistant("", tool_calls=[CALL], reasoning_content="hm"),
    {"role": "tool", "content": "2"},
    assistant(reasoning_content="so"),
]
AS_TEXT = {"function": FUNCTION | {"arguments": '{"a":1}'}}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": USED, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}},
        {
            "messages": [
                user(),
                assistant(None, tool_calls=[AS_TEXT], reasoning="hm"),
                USED[2],
                assistant([{"type": "thinking", "thinking": "so"}, {"type": "text", "text": "A"}]),
            ],
            "tools": json.dumps(TOOLS),
        },
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": json.dumps(FUNCTION), "thinking": "hm"},
                {"from": "observation", "value": "2"},
                {"from": "gpt", "value": "<think>so</think>A"},
            ],
            "functions": [TOOLS[0]["function"]],
        },
    ],
)
def test_tools_and_reasoning_are_rendered_as_by_transformers(read, record):
    corpus = read([record], AGENT)
    [row], text = rows_of(corpus), text_of_transformers(AGENT, USED, answer=False, tools=TOOLS)
    assert (re.sub("[«»]", "", row), corpus.notes) == (text, ())
    called = f'<think>hm</think><call>add{{"a": 1}}</call>{END}'
    assert re.findall("«(.*?)»", row) == [called, f"<think>so</think>A{END}"]


def test_a_call_whose_turn_ends_in_its_own_way_is_learnt(read):
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}:{% if m.content is none %}"
        "{{ m.tool_calls[0].function.name + m.tool_calls[0].function.arguments }}</call>"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{{ '<|start|>assistant:' if add_generation_prompt }}"
    )
    [row] = rows_of(
        read([[user(), assistant("", tool_calls=[AS_TEXT]), USED[2], assistant()]], template)
    )
    assert re.findall("«(.*?)»", row) == ['add{"a":1}</call>', f"A{END}"]


def test_tools_go_through_the_template_that_is_named_for_them(read):
    corpus = read([TALK, {"messages": TALK, "tools": TOOLS}], tool_use=AGENT)
    plain, with_tools = rows_of(corpus)
    assert plain == TALK_ROW
    assert re.sub("[«»]", "", with_tools) == text_of_transformers(AGENT, TALK, False, tools=TOOLS)


def test_what_is_left_out_is_named(read):
    thinking = [user(name="Ann"), assistant(reasoning_content="hm")]
    corpus = read(
        [{"messages": TALK, "reasoning": "on"}, {"messages": thinking * 2, "score": 3}], AGENT
    )
    assert corpus.notes == (
        "Earlier answers whose reasoning the template leaves out: 1, the first in line 2.",
        "Fields that are not learnt: reasoning, score, name.",
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": TALK, "tools": TOOLS}, 'no place for "tools"'),
        ({"messages": TALK, "documents": [{"text": "a"}]}, 'no place for "documents"'),
        ({"messages": TALK, "chat_template_kwargs": {"mood": 1}}, 'no place for "mood"'),
        ([user(), {"role": "assistant", "tool_calls": [CALL]}], 'no place for the "tool_calls"'),
        ([user(), assistant(reasoning="hm")], 'no place for the reasoning in the "reasoning"'),
        ({"question": "Q", "answer": "A", "reasoning": "hm"}, "no place for the reasoning"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, 'preference data.*"chosen"'),
        ({"messages": TALK, "rejected_response": "B"}, "preference data"),
        ({"prompt": "Q", "completion": "A", "label": True}, 'preference data.*"label"'),
        ({"messages": TALK, "weight": 0.5}, '"weight": 0.5; only 0 and 1'),
        ([user(), assistant(train="no")], "message 2 has \"train\": 'no'"),
        ([user(), assistant(train=True, weight=0)], "both to be learnt and not"),
        ([user(), assistant(train_detail=[{}])], '"train_detail", which is not supported'),
        ([user(), assistant([{"text": "A", "weight": 0}])], 'a part with "weight"'),
        ([user([{"type": "image_url"}]), assistant()], "a part of type 'image_url'"),
        ({"messages": TALK, "images": ["a.png"]}, "only text can be learnt"),
        ({"messages": TALK, "system": "T"}, "two system prompts"),
        ({"messages": TALK, "tools": "[oops"}, '"tools" holds text that is not valid JSON'),
        ({"instruction": "Q", "output": "A", "history": ["P"]}, '"history" must list pairs'),
        ({"instruction": "Q", "output": 0.5}, '"output" must be text'),
        ({"instruction": "Q", "output": None}, "but no answer"),
        ({"q": "Q"}, 'it has "q"; expected "messages"'),
        ([], "empty"),
        (["a"], "expected an object"),
        ([user(), "a"], "message 2 must be an object"),
        ([{"role": "bot", "content": "a"}], "role 'bot'"),
        ([user(1)], "needs text"),
        ([user(), assistant(tool_calls=[{}])], 'without a "name"'),
        ({"text": "\ud800"}, "not valid UTF-8"),
        ([user(), assistant(more=json.loads("[" * 70 + "]" * 70))], "nested more than 64"),
        (b"[" * 100_000, "nested more than 64"),
        (b'{"text": "a", "text": "b"}', '"text" is given twice'),
        (b'{"text": "a"\n{"text": "b"}', "not valid JSON"),
        (b'[{"text": "a"}', "expecting ',' or ']' after item 1"),
        (b'{"text": "caf\xe9"}', "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(read, read_anew, record, message):
    line = record if isinstance(record, bytes) else json.dumps(record).encode()
    for reader in (read, read_anew):
        with pytest.raises(ValueError, match=f"line 3.*{message}"):
            reader(json.dumps(TALK).encode() + b"\n\n" + line)


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (AGENT, [{**SYSTEM, "role": "developer"}, *TALK[1:]], r"text of message 1 \(developer\)"),
        (
            HEADERS.replace("message.content", "message.content.split('</think>')[-1]"),
            [user(), assistant("<think>hm</think>A")],
            'reasoning in the "content" of message 2',
        ),
        (HEADERS, [user(train=True), assistant()], "only answers can be"),
    ],
    ids=["role", "thought", "question"],
)
def test_a_bad_item_of_an_array_is_named(read, template, record, message):
    with pytest.raises(ValueError, match=rf"item 2 \(line 3\): .*{message}"):
        read(f"[\n{json.dumps(TALK)},\n{json.dumps(record)}\n]".encode(), template)


def test_the_context_grows_only_for_what_must_stay_whole(read, read_anew):
    long = [user("q" * 600), assistant()]
    assert read([TALK, {"text": "t" * 600}]).training.context == 512
    corpus = read([TALK, long])
    assert rows_of(corpus)[1].endswith(f"{'q' * 600}{END}\n{START}a\n«A{END}»\n")
    assert corpus.fingerprint() == read([TALK, long], context=corpus.training.context).fingerprint()
    batches = corpus.training.for_step(Hyperparameters(batch=1, accumulate=2), 0)
    assert sorted(batch.ids.shape[1] for batch in batches) == [32, 611]
    assert [read_anew([chat])[0].training.context for chat in (TALK, long)] == [256, 606]


def test_a_run_that_began_with_rows_cut_at_the_context_keeps_them(read, read_anew):
    long = [[user("q" * 600), assistant()]]
    assert list(read(long, context=512, kept={"version": 1}).training.starts) == [512]
    assert list(read_anew(long, 256, kept={"version": 1})[0].training.starts) == [0, 256, 512]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 20), st.booleans()), min_size=1, max_size=25))
def test_each_answer_of_a_long_conversation_is_learnt_once_after_its_question(read, turns):
    messages = [SYSTEM]
    for n, (length, is_learnt) in enumerate(turns):
        messages += [user(f"q{n}" + "?" * length), assistant(f"a{n}", train=is_learnt)]
    corpus = read([messages], context=70)
    rows, learnt = rows_of(corpus), []
    for row in rows:
        assert row.startswith(f"{BOS}{START}s\nS{END}\n{START}u\n")
        found = re.findall(r"q(\d+)\?+<\|end\|>\n<\|start\|>a\n«a\1<\|end\|>»", row)
        assert len(found) == row.count("«")
        learnt += map(int, found)
    assert learnt == [n for n, (_, is_learnt) in enumerate(turns) if is_learnt]
    assert len(rows) < 2 or "split between their turns" in corpus.notes[0]


def test_the_rows_of_one_conversation_are_held_out_together(read):
    corpus = read([TALK, [user(), assistant()] * 20], context=64, held_out=0.1)
    assert (len(corpus.training), len(corpus.held_out) > 3) == (1, True)


def test_an_answer_that_cannot_fit_keeps_its_question_or_is_refused(read, read_anew):
    records = [[user(), assistant("a" * 99)], {"prompt": "Q", "completion": "a" * 99}]
    corpus = read(records, context=12)
    assert rows_of(corpus) == [f"{BOS}{START}u\nQ{END}\n{START}a\n«aaa»", f"{BOS}Q«{'a' * 11}»"]
    note = "Answers whose end is left out to fit a context of 12: 2, the first in line 1."
    assert corpus.notes == read_anew(records, 12)[0].notes == (note,)
    for record in ([user("q" * 99), assistant()], {"prompt": "q" * 99, "completion": "A"}):
        for reader in (read, read_anew):
            with pytest.raises(ValueError, match=r"line 1: a question takes 1\d\d tokens"):
                reader([record], context=12)


def test_a_template_prints_the_day_on_which_the_run_began(read):
    template, kept = "{{ strftime_now('%Y') }}" + HEADERS, {"version": 2}
    read([TALK], template, kept=kept)
    assert abs(date.today() - date.fromisoformat(kept["date"])).days <= 1
    assert rows_of(read([TALK], template, kept=kept | {"date": "1999-12-31"})) == [
        "1999" + TALK_ROW
    ]


def test_an_earlier_answer_is_learnt_with_the_token_that_ends_it_there(read):
    talk, earlier = (
        [[user(), assistant(), user(), assistant()]],
        f"{START}user Q{END}{START}assistant ",
    )
    assert rows_of(read(talk, TWO_ENDS)) == [f"{earlier}«A{END}»{earlier}«A{BOS}»"]
    as_before = [f"{earlier}«A»{END}{earlier}«A{BOS}»"]
    assert rows_of(read(talk, TWO_ENDS, kept={"version": 1})) == as_before
    # Generation cannot stop at a token that also ends reasoning.
    reasons = "{{ m.thinking + '<|end|>' if m.thinking }}{{ m.content }}"
    assert rows_of(read(talk, TWO_ENDS.replace("{{ m.content }}", reasons))) == as_before
