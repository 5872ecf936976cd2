import pytest
from models.chats import (
    END,
    SPECIAL_TOKENS,
    TEMPLATES,
    character_tokenizer,
    chat_tokenizer,
    ids_of_transformers,
)

from tensorproof.models.text import sandbox
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.encoding import encode
from tensorproof.models.text.template import Template
from tensorproof.models.training import answers
from tensorproof.models.training.schemas import Conversation

TOKENIZER = chat_tokenizer()
TURNS = ["Say <b>é</b>", "Oui, é", "Oui, é", " 猫 "]
MESSAGES = [
    {"role": "system", "content": "Be <brief> & naïve"},
    *({"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(TURNS)),
]


def template_of(text):
    return Template(ChatTemplate(text, SPECIAL_TOKENS), TOKENIZER, "tiny")


def labelled(template, messages, learnt=None):
    return answers.labelled(template, Conversation(messages, learnt or [None] * len(messages), {}))


def answers_in(name, messages, learnt=None):
    ids, labels = labelled(template_of(TEMPLATES[name]), messages, learnt)
    kept = [token for token, label in zip(ids, labels, strict=True) if label]
    return TOKENIZER.decode(kept, skip_special_tokens=False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_the_text_of_transformers(name):
    template = template_of(TEMPLATES[name])
    assert template.prompt(MESSAGES[:-1]) == ids_of_transformers(name, TOKENIZER, MESSAGES[:-1])
    assert labelled(template, MESSAGES)[0] == ids_of_transformers(name, TOKENIZER, MESSAGES, False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("headers", f"Oui, é{END}猫{END}"),
        ("declared", f"Oui, é{END}猫{END}"),
        ("brackets", f"Oui, é{END}猫{END}"),
        ("thinking", f"Oui, é{END}<think></think>猫{END}"),
        ("plain", "Oui, é\n\n猫\n\n"),
    ],
)
def test_the_assistant_has_its_answers_and_their_ends(name, expected):
    assert answers_in(name, MESSAGES) == expected
    assert answers_in(name, MESSAGES[:2]) == ""
    first = answers_in(name, MESSAGES, [None, None, True, None, False])
    second = answers_in(name, MESSAGES, [None, None, False, None, None])
    assert (first + second, "猫" in first, "Oui" in second) == (expected, False, False)


def test_answers_that_the_template_rewrites_are_found():
    thought = {"role": "assistant", "content": "<think>hm</think>No"}
    empty = {"role": "assistant", "content": ""}
    messages = [empty, MESSAGES[1], thought, MESSAGES[1], thought]
    assert answers_in("thinking", messages) == f"{END}No{END}<think>hm</think>No{END}"


def test_answers_that_cannot_be_found_are_not_guessed():
    template = template_of("{% for m in messages %}{{ m.content | length }}{% endfor %}")
    with pytest.raises(ValueError, match="which text is the assistant's"):
        labelled(template, MESSAGES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n{% for %}", "at line 2"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[9].role }}", "no element 9"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'a' * 10**12 }}", "more than 16,777,216 characters"),
        ("{{ 9 ** (9 ** 9) }}", "integer of more than"),
        ("{% for i in range(99) %}{{ 'a' * 10**6 }}{% endfor %}", "characters"),
        (
            "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}"
            "{% endfor %}",
            "characters",
        ),
        (
            "{% set r = range(999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
            "steps",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_broken_template_is_named(text, message, monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_STEPS", 10_000)
    with pytest.raises(ValueError, match=f"chat template of tiny failed.*{message}"):
        template_of(text).prompt(MESSAGES)


def test_a_conversation_too_long_to_encode_is_refused():
    with pytest.raises(ValueError, match="more than 4,194,304 characters"):
        template_of(TEMPLATES["plain"]).prompt([{"role": "user", "content": "a" * 2**22}])


@pytest.mark.parametrize("kind", ["bpe", "words"])
def test_a_character_without_a_token_is_named(kind):
    tokenizer = character_tokenizer("ab \n", kind)
    assert encode(tokenizer, f"a b\n{END}") == [0, 2, 1, 3, 6]
    with pytest.raises(ValueError, match=r"no token for 'é' \(U\+00E9\), '<' \(U\+003C\)$"):
        encode(tokenizer, f"{END}aéb<é")
