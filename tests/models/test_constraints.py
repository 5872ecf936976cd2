import json
import re

import jsonschema
import pytest
from models.chats import character_tokenizer, make_chat_checkpoint, record_feeds
from models.checkpoints import END_OF_TEXT, byte_tokenizer, edit_json
from models.schemas import PERSON, SCHEMAS, record, text
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from tensorproof.models import load
from tensorproof.models.generation.constraints import Constraint

SUM = 'start: NUMBER ("+" NUMBER)~1..3\nNUMBER: /[1-9][0-9]?/\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(make_chat_checkpoint(tmp_path_factory.mktemp("roomy"), context=400))


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_sample_meets_its_schema(model, schema):
    texts = model.generate(["a", "bc", ""], json_schema=schema, temperature=1.5, seed=0)
    for sample in texts:
        jsonschema.validate(json.loads(sample), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("low", "high"), [(-(2**63), 2**63 - 1), (2**53 - 2, 2**64), (-(2**70), 2 - 2**53)]
)
def test_bounds_past_float64s_integers_still_hold(model, low, high):
    schema = {"type": "integer", "minimum": low, "maximum": high}
    texts = model.generate([""] * 4, json_schema=schema, temperature=1.5, seed=0)
    assert all(low <= int(sample) <= high for sample in texts)


def test_separators_are_fixed_unless_they_are_freed(model):
    schema = record(a={"const": [1, 2]}, b={"type": "boolean"})
    run = model.stream("", json_schema=schema, seed=0)
    assert re.fullmatch(r'\{"a": \[1, 2\], "b": (true|false)\}', "".join(run))
    assert run.stop_reason == "complete"
    free = model.generate("", json_schema=schema, free_whitespace=True, seed=0)
    assert json.loads(free)["a"] == [1, 2]
    assert free != json.dumps(json.loads(free))


def test_forced_tokens_go_in_together_and_change_nothing(model, monkeypatch):
    feeds = record_feeds(monkeypatch)
    together = model.generate("Ada", json_schema=PERSON, temperature=0)
    passes = len(feeds)
    monkeypatch.setattr(Constraint, "forced", lambda self: [])
    assert model.generate("Ada", json_schema=PERSON, temperature=0) == together
    assert len(feeds) - passes == len(together.encode()) > 1.5 * passes


def test_a_batch_under_a_schema_gives_what_its_prompts_give_alone(model):
    prompts, options = ["Ada", "", "Grace Hopper"], {"json_schema": SCHEMAS[9], "temperature": 0}
    assert model.generate(prompts, **options) == [model.generate(p, **options) for p in prompts]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{3}-[é猫]{2}\n/"}, r"[0-9]{3}-[é猫]{2}\n/"),
        ({"regex": "^\ufffd$"}, "\ufffd"),
        ({"regex": ""}, ""),
        ({"grammar": SUM}, r"\d\d?(\+\d\d?){1,3}"),
        ({"grammar": 'root ::= ("yes" | "no") [.!]\n'}, "(yes|no)[.!]"),
    ],
    ids=ascii,
)
def test_text_follows_a_regex_or_a_grammar(model, options, pattern):
    for sample in model.generate([""] * 4, seed=0, top_p=0.9, **options):
        assert re.fullmatch(pattern, sample)


def test_any_end_token_may_come_once_the_text_is_whole_and_no_sooner(folder):
    [letter] = byte_tokenizer().encode("c").ids
    edit_json(folder / "generation_config.json", eos_token_id=[END_OF_TEXT, letter])
    model = load(folder)
    runs = [model.stream("", regex="[a-c]{5,}", seed=seed, temperature=9) for seed in range(12)]
    assert all(re.fullmatch("[ab]{5,}", "".join(run)) for run in runs)
    assert {run.tokens[-1] for run in runs} == {END_OF_TEXT, letter}


def test_running_out_of_tokens_is_an_error_unless_the_text_is_whole(model):
    with pytest.raises(ValueError, match="meet the schema after 20 tokens; raise max_tokens"):
        model.generate("", json_schema=PERSON, max_tokens=20)
    with pytest.raises(ValueError, match="after 4 tokens; the context is full"):
        model.generate(["a", "a" * 395], regex="a{5}")
    assert model.generate("", regex="a{5}", max_tokens=5) == "aaaaa"
    assert model.generate("", regex="a+", max_tokens=5) == "aaaaa"


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "strin"}}, "the schema cannot be used: Invalid type: strin"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/none"}}, "does not exist"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "the schema cannot be"),
        ({"json_schema": {"enum": {1}}}, "not JSON"),
        ({"json_schema": nested(200)}, "recursion"),
        ({"json_schema": {"const": "a" * 2**20}}, "longer than 1,048,576"),
        ({"json_schema": {"name": "a", "schema": {"type": "null"}}}, "nothing: 'name' is no keyw"),
        ({"json_schema": {"title": "a", "Type": "null"}}, "nothing: 'Type' is no keyword"),
        ({"json_schema": {"enum": [2**70]}}, "1180591620717411303424 lies beyond 2"),
        ({"json_schema": {"const": {"maximum": 2**53 + 1}}}, "9007199254740993 lies beyond 2"),
        ({"json_schema": {"minimum": 10**18 + 1}}, "1000000000000000001 lies beyond 2"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": nested(400)}, "recursion"),
        ({"json_schema": {"multipleOf": 3 * 10**9}}, "3000000000 has too many digits"),
        ({"json_schema": "{}"}, "must be a dict, not str"),
        ({"regex": "("}, "the regex cannot be used.*unclosed group$"),
        ({"regex": "[a&&b]"}, "the regex cannot be met"),
        ({"grammar": "start: a"}, 'unknown name: "a"$'),
        ({"grammar": "rule: 'a'"}, "no Lark rule `start:`"),
        ({"grammar": "start: <unheard_of>"}, "unheard_of"),
        ({"regex": "a", "json_schema": {}}, "only one"),
        ({"regex": "a", "stop": "b"}, "could cut short"),
        ({"free_whitespace": True}, "option of a JSON schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_named_in_one_line(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message) as raised:
        model.generate("", **options)
    assert "\n" not in str(raised.value)


def normalising_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


def sentencepiece_tokenizer():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {name: i for i, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


@pytest.mark.parametrize("make", [normalising_tokenizer, sentencepiece_tokenizer])
def test_a_tokenizer_that_changes_text_changes_no_key(tmp_path, make):
    tokenizer, key = make(), "a a e\u0301"
    model = load(make_chat_checkpoint(tmp_path, tokenizer=tokenizer))
    run = model.stream("a", json_schema=record(**{key: text(9)}), seed=0)
    sample = "".join(run)
    assert list(json.loads(sample)) == [key]
    assert tokenizer.decode(run.tokens) == sample


@pytest.mark.parametrize("kind", ["bpe", "words"])
def test_a_vocabulary_of_characters_writes_what_it_can_and_names_what_it_cannot(tmp_path, kind):
    model = load(make_chat_checkpoint(tmp_path, tokenizer=character_tokenizer('{}": abé', kind)))
    assert list(json.loads(model.generate("a", json_schema=record(é=text(5)), seed=0))) == ["é"]
    assert model.generate("a", regex="(x|b)a") == "ba"
    with pytest.raises(ValueError, match=r"cannot be met.*no token for 'ü' \(U\+00FC\)"):
        model.generate("a", json_schema=record(aüb=text(5)))
    with pytest.raises(ValueError, match="none of the model's tokens can continue it"):
        model.generate("a", regex="a[0-9]")
