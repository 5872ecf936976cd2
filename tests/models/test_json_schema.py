"""Seeded random walks through the masks, judged by jsonschema and by the formats' own standards."""

import calendar
import ipaddress
import json
import random
import re
from datetime import date, datetime, time
from fractions import Fraction
from functools import cache
from uuid import UUID

import jsonschema
import numpy as np
import pytest
from models.schemas import record, several, text, whole
from tokenizers import Tokenizer, decoders, models

from tensorproof.models.generation import constraints, json_schema
from tensorproof.models.generation.constraints import Constraint, grammar_of
from tensorproof.models.generation.json_validation import fault_in
from tensorproof.models.generation.loop import Continuation, write
from tensorproof.models.generation.token_bytes import TokenBytes

# Long tokens too, since one may close a key, or hold a whole one.
FAVOURITES = [
    *'ab"\\09.:-,}]',
    '"a"',
    'a"',
    '": ',
    ', "',
    '", "a": ',
    "\\u006",
    "\\u0061",
    "\\u000a",
]
FAVOURITES += ["02-29", "60", "0000", "9" * 18, "0" * 18, "a" * 30, "😀", "\\ud83d", "\\ude00"]
NAMES = list(dict.fromkeys([*FAVOURITES, *map(chr, range(128)), "é"]))
END = len(NAMES)


@cache
def vocabulary():
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(NAMES)}, []))
    tokenizer.decoder = decoders.Fuse()
    return TokenBytes(tokenizer, END + 1, [END])


def written(schema, choose, count=1, **options):
    """The rows that the decoding loop writes, if `choose` picks from each mask's tokens."""
    grammar = grammar_of(schema, **options)
    settings = {"max_tokens": 400, "room": 400, "eos": [END], "stops": ()}
    rows = [
        Continuation([0], detokenizer=Constraint(grammar, vocabulary()), **settings)
        for _ in range(count)
    ]

    def sampler(_, masks, tallies):
        bits = np.unpackbits(np.frombuffer(masks[0], np.uint8), bitorder="little")
        return None, [choose(np.flatnonzero(bits).tolist())]

    for row in rows:
        list(write([row], lambda ids: None, sampler))
    return rows


def wandering(draws):
    def choose(allowed):
        liked = [token for token in allowed if token < len(FAVOURITES) or token == END]
        return draws.choice(liked if liked and draws.random() < 0.7 else allowed)

    return choose


def samples(schema, count, **options):
    rows = written(schema, wandering(random.Random(0)), count, **options)
    # Only the length may stop one: what the last guard catches is a hole in the grammar.
    assert not [row.error for row in rows if row.error and "after 400" not in str(row.error)]
    texts = ["".join(row.pieces) for row in rows if not row.error]
    assert len(texts) > count // 2
    return texts


def preferring(*names):
    """Each of these tokens in turn, as soon as it is offered. Else the shortest way out."""
    wishes = [NAMES.index(name) for name in names]

    def choose(allowed):
        if wishes and wishes[0] in allowed:
            return wishes.pop(0)
        exits = (END, *map(NAMES.index, '"}]1b'), *allowed)
        return next(token for token in exits if token in allowed)

    return choose


def allows(schema, value):
    matcher = Constraint(grammar_of(schema), vocabulary())._matcher
    tokens = [NAMES.index(character) for character in json.dumps(value)]
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def is_host(name):
    label = "[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?"
    return len(name) <= 253 and all(re.fullmatch(label, part) for part in name.split("."))


def is_email(address):
    local, domain = address.split("@")
    is_place = ipaddress.IPv4Address(domain[1:-1]) if domain[0] == "[" else is_host(domain)
    return is_place and len(local) <= 64 and len(address) <= 254 and all(local.split("."))


FORMATS = {
    "date": date.fromisoformat,
    "time": lambda value: time.fromisoformat(value.upper()).tzinfo,
    "date-time": lambda value: datetime.fromisoformat(value.upper()).tzinfo,
    "duration": re.compile(
        r"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+S)?)?)"
    ).fullmatch,
    "hostname": is_host,
    "email": is_email,
    "ipv4": lambda value: str(ipaddress.IPv4Address(value)) == value,
    "ipv6": lambda value: ipaddress.IPv6Address(value).version,
    "uuid": lambda value: str(UUID(value)) == value.lower(),
    "uri": re.compile(r"[A-Za-z][-+.A-Za-z0-9]*:([][!#$&-;=?-Z_a-z~]|%[0-9A-Fa-f]{2})*").fullmatch,
}


def exact_multiple(validator, multiple, value, _):
    """jsonschema divides in float64, and so refuses 0.3 as a multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(multiple)):
        yield jsonschema.ValidationError(f"{value} is no multiple")


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


def judge(sample, schema):
    draft = jsonschema.validators.validator_for(schema)
    validator = jsonschema.validators.extend(draft, {"multipleOf": exact_multiple})
    value = json.loads(sample, object_pairs_hook=without_repeats)
    validator(schema, format_checker=draft.FORMAT_CHECKER).validate(value)
    json.dumps(value, ensure_ascii=False).encode()  # which half a surrogate pair would fail
    return value


COUNTS = [8, pytest.param(400, marks=pytest.mark.slow)]


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_real_values(name, count):
    schema = {"type": "string", "format": name}
    for sample in samples(schema, count):
        assert FORMATS[name](judge(sample, schema)), sample


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "7694-02-29"),
        ("date", "0001-12-31", "0000-12-31"),
        ("date-time", "2000-02-29T23:59:59.5+01:00", "1900-02-29T23:59:59Z"),
        ("date-time", "2023-02-28T00:00:00Z", "2023-02-28T12:30:60Z"),
        ("time", "23:59:59Z", "12:30:60Z"),
        ("hostname", "a." * 126 + "a", "a." * 126 + "ab"),
        ("email", "a" * 64 + "@b.org", "a" * 65 + "@b.org"),
        ("email", "a@" + "b" * 63, "a@" + "b" * 64),
        ("email", "a@" + "b." * 125 + "cd", "a@" + "b." * 126 + "c"),
    ],
    ids=lambda value: value[:20],
)
def test_a_format_ends_where_its_standard_does(name, good, bad):
    string = {"type": "string", "format": name}
    schema = record(enum={"$ref": "#/parts/day"}) | {"parts": {"day": string}}
    assert (allows(schema, {"enum": good}), allows(schema, {"enum": bad})) == (True, False)
    assert fault_in(json.dumps(good), json.dumps(string)) is None
    assert f"is not a {name}" in fault_in(json.dumps(bad), json.dumps(string))


def test_an_address_may_have_a_pattern_too():
    schema = {"format": "email", "pattern": r"^\w+([.-]?\w+)*@\w+([.-]?\w+)*(\.\w{2,})+$"}
    assert (allows(schema, "a@b.org"), allows(schema, "a@b")) == (True, False)


def test_february_has_29_days_in_leap_years_alone():
    pattern = re.compile(json_schema.FORMATS["date"]["pattern"])
    years = [year for year in range(10_000) if pattern.match(f"{year:04}-02-29")]
    assert years == list(filter(calendar.isleap, range(1, 10_000)))


INTEGER, NULL = {"type": "integer"}, {"type": "null"}
OPEN = {"type": "object", "properties": {"a": INTEGER, "\n": INTEGER}, "additionalProperties": NULL}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def number(**bounds):
    return {"type": "number", **bounds}


SCHEMAS = [
    OPEN,
    several(OPEN | {"required": ["a"]}, 1, 2),
    {"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": NULL},
    {"type": "object", "additionalProperties": NULL, "minProperties": 3, "maxProperties": 4},
    {"allOf": [OPEN, {"required": ["b"]}]},
    {
        "allOf": [
            {"patternProperties": {"^a": whole(0, 9)}},
            {"type": "object", "additionalProperties": whole(5, 20)},
        ]
    },
    {
        "type": "object",
        "additionalProperties": {"anyOf": [NULL, {"$ref": "#"}]},
        "maxProperties": 2,
    },
    number(exclusiveMinimum=0, exclusiveMaximum=1),
    number(exclusiveMinimum=0, exclusiveMaximum=1e-7),
    number(exclusiveMinimum=-1e-7, exclusiveMaximum=0),
    number(minimum=0.9, maximum=0.9999999999999999),
    number(exclusiveMinimum=0.1 + 0.2, exclusiveMaximum=1 / 3, minimum=0),
    number(minimum=-273.15, exclusiveMaximum=9.99, multipleOf=0.01),
    number(exclusiveMinimum=0, maximum=100, multipleOf=2.5),
    number(minimum=0.1 + 0.2, maximum=0.1 + 0.2),
    number(minimum=0, maximum=1, exclusiveMinimum=True, exclusiveMaximum=True) | DRAFT_4,
    INTEGER | {"exclusiveMinimum": 2**53 - 3, "exclusiveMaximum": 2**53},
    INTEGER | {"minimum": -0.5, "maximum": 0.9999999999999999},
    {"allOf": [whole(-99, 99) | {"multipleOf": 4}, {"multipleOf": 6}]},
    text(2) | {"minLength": 2},
    text(5) | {"pattern": r"^a|\d$", "allOf": [{"pattern": '[\\\\"]'}]},
    {"format": "date", "enum": ["2023-02-29", "2024-02-29", None]},
    {"type": "string", "format": "date", "pattern": "-29$", "allOf": [{"pattern": "-02-"}]},
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": {"format": "date"}})]},
    {"type": "array", "prefixItems": [NULL, text(1)], "items": whole(0, 1), "maxItems": 4},
    {"type": "array", "items": [NULL, text(1)], "additionalItems": False} | DRAFT_4,
    record(const=whole(0, 2**70), default={"type": "string", "format": "date"}),
]


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_a_walk_meets_its_schema(schema, count):
    for sample in samples(schema, count, free_whitespace=schema is OPEN):
        judge(sample, schema)


@pytest.mark.parametrize(
    "wishes",
    [
        ['"a"', "9", ', "', "\\u0061"],
        ['"', "\\u006"],
        ['"', "\\u000a"],
        ['"', "b", '": ', ', "', "b", '": '],
    ],
)
def test_no_key_comes_twice_or_in_a_second_spelling(wishes):
    [row] = written(OPEN, preferring(*wishes))
    assert row.error is None
    sample = "".join(row.pieces)
    assert json.dumps(judge(sample, OPEN)) == sample


def test_few_possible_keys_are_each_used_once_or_the_text_is_refused():
    schema = {
        "type": "object",
        "patternProperties": {"^[ab]c$": NULL},
        "additionalProperties": False,
    }
    [row] = written(schema | {"minProperties": 2}, preferring("a", "a"))
    assert "".join(row.pieces) == '{"ac": null, "bc": null}'
    [row] = written(schema | {"minProperties": 3}, preferring())
    assert "only by repeating a key" in str(row.error)


def test_the_last_guard_raises_for_what_the_grammar_lets_through(monkeypatch):
    monkeypatch.setattr(constraints, "narrowed", lambda _: json.dumps(record(a={"const": "x"})))
    [row] = written(record(a=INTEGER), preferring())
    assert (
        str(row.error) == "the text does not meet the schema: at $.a, 'x' is not of type 'integer'"
    )


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.1}, "0.3", "0.35"),
        ({"multipleOf": 3}, "3" * 40, "1e999"),
        ({"const": 1e-7}, "0.0000001", "0.00000011"),
        ({"exclusiveMaximum": 1}, "0.5", "1.0"),
        ({"minimum": 0, "exclusiveMinimum": True}, "0.5", "0"),
        ({"pattern": r"^\p{L}+$"}, '"é"', '"é1"'),
        ({"pattern": "^(a+)+$"}, '"aa"', f'"{"a" * 99}b"'),
        ({"patternProperties": {r"\p{Lu}": NULL}}, '{"É": null, "é": 1}', '{"É": 1}'),
        (
            {"patternProperties": {"a": NULL}, "additionalProperties": False},
            '{"a": null}',
            '{"b": 1}',
        ),
        ({"items": [NULL], "additionalItems": INTEGER}, "[null, 1]", "[null, null]"),
        (DRAFT_4 | {"items": {"$ref": "#"}, "multipleOf": 0.1}, "[[0.3]]", "[[0.35]]"),
        ({"items": {"$ref": "other.json"}}, "[]", "[1]"),
    ],
)
def test_the_last_guard_reads_a_schema_as_the_standard_does(schema, good, bad):
    assert fault_in(good, json.dumps(schema)) is None
    assert fault_in(bad, json.dumps(schema))


def random_schema(draws, depth=0):
    bounds = [0, 1, -1, 0.5, 0.15, -0.05, 0.999, 10, 2.675, 1e-7, 1 - 2**-53, 1 / 3, 1e15, 99]
    low, high = sorted(draws.sample(bounds, 2))
    keywords = {
        "number": lambda: {
            draws.choice(["minimum", "exclusiveMinimum"]): low,
            draws.choice(["maximum", "exclusiveMaximum"]): high,
        },
        "integer": lambda: {"minimum": -99, "maximum": high, "multipleOf": draws.choice([3, 2.5])},
        "string": lambda: {
            "minLength": draws.randrange(3),
            "maxLength": draws.randrange(2, 12),
            **draws.choice([{}, {"pattern": "^a|b$"}, {"pattern": "[^a]."}, {"format": "date"}]),
        },
        "array": lambda: {"prefixItems": [inner()], "items": inner(), "maxItems": 3},
        "object": lambda: {
            "properties": {draws.choice(["a", "b", "ab", '"']): inner()},
            "patternProperties": {draws.choice(["^a", "b$", "^0.*0$"]): inner()},
            "additionalProperties": inner(),
            "required": [draws.choice("ab")],
        },
    }

    def inner():
        if depth == 2 or draws.random() < 0.3:
            return draws.choice([NULL, False, whole(0, 9), {"enum": [1, "a", [0.5], {"a": 1}]}])
        return random_schema(draws, depth + 1)

    def of_kind(kind):
        return {"type": kind} | {k: v for k, v in keywords[kind]().items() if draws.random() < 0.7}

    kind = draws.choice([*keywords, "object"])
    joint = draws.choice([None, "allOf", "anyOf", "oneOf"])
    other = kind if joint == "allOf" else draws.choice(list(keywords))
    return {joint: [of_kind(kind), of_kind(other)]} if joint else of_kind(kind)


@pytest.mark.parametrize("count", [15, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_random_schema_is_met_or_refused(count):
    draws, met = random.Random(0), 0
    for _ in range(count):
        schema = random_schema(draws)
        try:
            grammar_of(schema)
        except ValueError:
            continue
        for row in written(schema, wandering(draws), 3):
            if row.error is None:
                judge("".join(row.pieces), schema)
                met += 1
    assert met > count
