import pytest
from models.vocabularies import MARKS, PARTS, QWEN_WORDS, byte_pairs, llama, random_text, trained
from tokenizers import (
    AddedToken,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tensorproof.models.text import pieces
from tensorproof.models.text.characters import character_tokenizer
from tensorproof.models.text.encoding import encode


def unigram():
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    options = {"unk_token": "<unk>", "special_tokens": ["<unk>"], "show_progress": False}
    return trained(tokenizer, trainers.UnigramTrainer(vocab_size=80, **options))


def word_pieces():
    tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>", max_input_chars_per_word=30))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    return trained(tokenizer, trainers.WordPieceTrainer(vocab_size=90, **options))


def stripping():
    tokenizer = byte_pairs(prefix=True)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    flags = {"<s>": "lstrip", "</s>": "rstrip", "ba": "single_word", "   ": "normalized"}
    tokenizer.add_tokens([AddedToken(text, **{flag: True}) for text, flag in flags.items()])
    return tokenizer


KINDS = {
    "gpt2": byte_pairs,
    "qwen": lambda: byte_pairs(QWEN_WORDS, composes=True),
    "llama3": lambda: byte_pairs(QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    "digits from the right": lambda: byte_pairs(r"\d{1,3}(?=(?:\d{3})*\b)"),
    "llama2": llama,
    "metaspace": lambda: llama("first"),
    "characters": lambda: character_tokenizer(sorted(set("".join(PARTS + MARKS))), MARKS),
    "stripping": stripping,
    "unigram": unigram,
    "word pieces": word_pieces,
}


class Measured:
    """A tokenizer that notes the length of each text that it is given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.lengths = tokenizer, []

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode(self, text, **options):
        return self.encode_batch([text], **options)[0]

    def encode_batch(self, texts, **options):
        self.lengths += map(len, texts)
        return self._tokenizer.encode_batch(texts, **options)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 100)
    monkeypatch.setattr(pieces, "MARGIN", 24)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("seeds", [6, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_ids_of_the_whole(kind, seeds):
    tokenizer = KINDS[kind]()
    for seed in range(seeds):
        text = random_text(seed, 120, longest_run=(1, 20, 200)[seed % 3])
        framed = seed % 2 == 0
        whole = tokenizer.encode(text, add_special_tokens=framed).ids
        assert encode(tokenizer, text, add_special_tokens=framed) == whole, seed


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "metaspace", "characters"])
@pytest.mark.parametrize("parts", [("a",), ("1", "2"), ("=",), ("中", "文"), ("a", "b", "the")])
def test_a_text_without_spaces_is_cut_too(kind, parts):
    tokenizer, text = Measured(KINDS[kind]()), random_text(0, 1500, parts)
    ids = encode(tokenizer, text)
    assert max(tokenizer.lengths) < 400
    assert ids == tokenizer.encode(text).ids


@pytest.mark.usefixtures("small")
def test_a_word_that_cannot_be_cut_costs_time_in_proportion_and_has_a_limit(monkeypatch):
    tokenizer, text = Measured(unigram()), "ab" * 4000
    assert encode(tokenizer, text) == tokenizer.encode(text).ids
    assert sum(tokenizer.lengths) < 12 * len(text)
    monkeypatch.setattr(pieces, "LONGEST_PIECE", 1000)
    for long in (text, "a" + " " * 2000 + "b"):
        with pytest.raises(ValueError, match=r"one run of white space, is 1,000 characters"):
            encode(tokenizer, long)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("model", [models.BPE({"a": 0}, []), models.WordLevel({"a": 0})])
def test_an_unknown_character_far_into_a_text_is_named(model):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(ValueError, match="no token for 'é'"):
        encode(tokenizer, "a " * 2000 + "é")


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    "pattern",
    [
        r"<[^>]*>|.",
        r"(?:<(?:the| )+|x)>|.",
        r"\p{Ll}{2}(?=[a-z ]{9,}>)|.",
        r"<.+?>|.",
        r"<(the )\1+>|.",
    ],
)
def test_no_cut_falls_where_a_pattern_waits_for_what_comes_far_later(pattern):
    tokenizer, text = byte_pairs(pattern), ("<" + "the " * 150 + ">\n") * 3
    assert encode(tokenizer, text) == tokenizer.encode(text).ids
