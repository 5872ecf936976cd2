import gguf
import pytest
from models.gguf_files import tiny_llama, write
from processes import run_here
from tokenizers import AddedToken, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Split

from tensorproof.models import load

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
LETTERS = sorted(ByteLevel.alphabet())
BYTE_PAIRS = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": [*LETTERS, "12", "123", "1234", "ab", "<s:>", "<|eot_id|>", "<think>", "[PAD]"],
    "token_type": [NORMAL] * 260 + [CONTROL, CONTROL, USER_DEFINED, UNUSED],
    "merges": ["1 2", "12 3", "123 4"],
    "bos_token_id": 260,
    "eos_token_id": 260,
}
PIECES = ["▁", "a", "b", "c", "ab", "bc", "▁a"]
SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES],
    "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(PIECES),
    "scores": [0.0] * 259 + [-9.0, -9.0, -9.0, -9.0, -2.0, -1.0, -3.0],
}


def model_with(tmp_path, keys):
    metadata, tensors = tiny_llama()
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return load(write(tmp_path / "model.gguf", metadata, tensors))


def pieces(model, keys, text):
    return " ".join(keys["tokens"][i] for i in model.encode(text))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "1234 a b <think>"),
        ({"pre": "smollm"}, "1 2 3 4 a b <think>"),
        ({"pre": "qwen2", "add_eos_token": True}, "1 2 3 4 a b <think> <s:>"),
        ({"pre": "llama-bpe"}, "<s:> 123 4 ab <think>"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "123 4 ab <think>"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(tmp_path, change, expected):
    model = model_with(tmp_path, BYTE_PAIRS | change)
    assert pieces(model, BYTE_PAIRS, "1234ab<think>") == expected
    assert model.decode(model.encode("é <think><|eot_id|>🦙")) == "é <think>🦙"
    assert model._generator.eos == (260, 261, 263)


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(tmp_path):
    model = model_with(tmp_path, SENTENCEPIECE)
    assert pieces(model, SENTENCEPIECE, "abc abé") == "<s> ▁a bc ▁ ab <0xC3> <0xA9>"
    assert model.decode(model.encode("abc abé")) == "abc abé"
    assert (model._generator.bos, model._generator.eos) == ((1,), (2,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "bert"}, 'tokenizer.ggml.model must be .* but is "bert"'),
        ({"pre": "viking"}, 'tokenizer.ggml.pre must be .* but is "viking"'),
        ({"pre": None}, "tokenizer.ggml.pre must be .* but is missing"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"merges": ["1 3"]}, "the merge '1 3'"),
        ({"token_type": [1, 1]}, "token_type must be an array of numbers, one for each token"),
        ({"tokens": [1, 2]}, "tokens must be an array of strings"),
        ({"tokens": list(map(str, range(301))), "token_type": None}, "301 tokens, but the model"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme must be absent from byte pairs"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces is not supported"),
        ({"metaspace.prepend_scheme": "last"}, "prepend_scheme must be one that is supported"),
        ({"eos_token_id": "2"}, "eos_token_id must be a token id"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        model_with(tmp_path, BYTE_PAIRS | change)


def test_a_file_without_a_tokenizer_takes_only_ids(tmp_path):
    model = model_with(tmp_path, {})
    assert model([[1, 2]]).shape == (1, 2, 300)
    with pytest.raises(FileNotFoundError, match="cannot read or write text"):
        model.encode("a")


def with_tokens(**kinds):
    """Each name in `kinds` is the type of some more tokens."""
    numbers = {"normal": NORMAL, "control": CONTROL, "user": USER_DEFINED}
    more = [(token, numbers[kind]) for kind, tokens in kinds.items() for token in tokens.split()]
    return BYTE_PAIRS | {
        "tokens": BYTE_PAIRS["tokens"][:261] + [token for token, _ in more],
        "token_type": BYTE_PAIRS["token_type"][:261] + [kind for _, kind in more],
    }


@pytest.mark.parametrize(
    ("keys", "ends"),
    [
        (with_tokens(user="<|im_end|> <think>", normal="</s>"), "<|im_end|>"),
        (with_tokens(normal="<|endoftext|>", control="</s> <|im_start|>"), "<|endoftext|> </s>"),
        (with_tokens(user="<|fim_prefix|> <|fim_pad|> <|file_sep|>"), "<|fim_pad|> <|file_sep|>"),
        (with_tokens(control="<a> <|fim_pad|>") | {"fim_pad_token_id": 261}, "<a>"),
        (
            with_tokens(control="<a> <b> <c>") | {"eot_token_id": 263, "eom_token_id": 261},
            "<c> <a>",
        ),
        (with_tokens(control="<|end|> <|return|>"), "<|end|> <|return|>"),
        (with_tokens(control="<|end|> <|return|> <|call|>"), "<|return|> <|call|>"),
    ],
)
def test_generation_ends_where_llama_cpp_ends_it_also_after_convert(tmp_path, keys, ends):
    model = model_with(tmp_path, keys)
    assert run_here("convert", tmp_path / "model.gguf", "--out", tmp_path / "out").returncode == 0
    for each in (model, load(tmp_path / "out")):
        assert " ".join(keys["tokens"][i] for i in each._generator.eos) == f"<s:> {ends}"
        assert each.decode(each._generator.eos) == ""


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "▁ ▁a </s> ▁ b"),
        ({"metaspace.prepend_scheme": "always"}, "▁ ▁a </s> ▁ b"),
        ({"metaspace.prepend_scheme": "first"}, "▁a </s> b"),
        ({"metaspace.prepend_scheme": "never", "add_space_prefix": False}, "▁a </s> b"),
    ],
)
def test_a_space_comes_first_where_llama_cpp_puts_one(tmp_path, change, expected):
    model = model_with(tmp_path, SENTENCEPIECE | change)
    assert pieces(model, SENTENCEPIECE, " a</s>b") == f"<s> {expected}"
    first = "▁a" if change.get("add_space_prefix", True) else "a"
    assert pieces(model, SENTENCEPIECE, "a") == f"<s> {first}"


def test_the_other_keys_of_llama_cpps_converter_load(tmp_path):
    idle = {"add_sep_token": True, "add_space_prefix": True, "clean_spaces": True}
    assert pieces(model_with(tmp_path, BYTE_PAIRS | idle), BYTE_PAIRS, "aB") == "a B"
    folding = {"normalizer.lowercase": True, "normalizer.strip_accents": True}
    assert pieces(model_with(tmp_path, SENTENCEPIECE | folding), SENTENCEPIECE, "Á") == "<s> ▁a"


def test_a_converted_file_gives_its_ids_and_templates_in_transformers(tmp_path):
    import transformers

    metadata, tensors = tiny_llama()
    keys = BYTE_PAIRS | {"padding_token_id": LETTERS.index("2"), "add_bos_token": True}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    path = write(
        tmp_path / "model.gguf", metadata | {"tokenizer.chat_templates": ["tool_use"]}, tensors
    )
    assert run_here("convert", path, "--out", tmp_path / "out").returncode == 0
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "1234<think>é"
    assert theirs(text).input_ids == load(tmp_path / "out").encode(text) == load(path).encode(text)
    assert theirs.chat_template == {"default": "plain", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("qwen2", "camelCase|'s| |1|2|3|4|!/|x|\u0334y"),
        ("qwen35", "camelCase|'s| |1|2|3|4|!/|x\u0334y"),
        ("tekken", "camel|Case|'s| |1|2|3|4|!/|x\u0334y"),
        ("gpt-4o", "camel|Case's| |123|4|!/|x\u0334y"),
    ],
)
def test_the_newer_splittings_differ_in_case_marks_and_digits(tmp_path, pre, words):
    tokenizer = model_with(tmp_path, BYTE_PAIRS | {"pre": pre}).tokenizer
    text = words.replace("|", "")
    found = [
        text[start:stop] for _, (start, stop) in tokenizer.pre_tokenizer.pre_tokenize_str(text)
    ]
    assert "|".join(found) == words


GEMMA4 = SENTENCEPIECE | {"model": "gemma4", "merges": ["a b", "b c", "▁ a"], "scores": None}
GEMMA4 |= {"bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": False}


def test_gemma_4_joins_characters_by_its_merges(tmp_path):
    model = model_with(tmp_path, GEMMA4)
    assert pieces(model, GEMMA4, "abc aé") == "<s> ab c ▁a <0xC3> <0xA9>"
    assert model.decode(model.encode(" abc aé")) == " abc aé"


@pytest.mark.parametrize("end", ["<end_of_turn>", "<|tool_response>"])
def test_gemma_does_not_stop_at_a_tag_of_html(tmp_path, end):
    keys = with_tokens(user="</s>", control=end)
    assert [keys["tokens"][i] for i in model_with(tmp_path, keys)._generator.eos] == ["<s:>", end]


def with_phi3_marks(tmp_path, name):
    keys = SENTENCEPIECE | {
        "tokens": [*SENTENCEPIECE["tokens"], "<|endoftext|>", "<|user|>"],
        "token_type": [*SENTENCEPIECE["token_type"], CONTROL, CONTROL],
        "scores": [*SENTENCEPIECE["scores"], 0.0, 0.0],
    }
    metadata, tensors = tiny_llama()
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys, load(write(tmp_path / f"{name}.gguf", metadata | {"general.name": name}, tensors))


def test_the_marks_of_phi_3_take_the_white_space_after_them(tmp_path):
    text = "<|user|>\na<|endoftext|>\n"
    for name, middle in (("Phi-3 Mini", "▁a"), ("Other", "▁ <0x0A> a")):
        keys, model = with_phi3_marks(tmp_path, name)
        model.save(saved := tmp_path / f"{name} again.gguf")
        for each in (model, load(saved)):
            assert pieces(each, keys, text) == f"<s> <|user|> {middle} <|endoftext|> ▁ <0x0A>"


@pytest.mark.parametrize(
    "keys",
    [
        *(BYTE_PAIRS | {"pre": pre} for pre in "gpt-2 olmo smollm llama-bpe smaug-bpe".split()),  # noqa: SIM905
        *(BYTE_PAIRS | {"pre": pre} for pre in ("qwen2", "qwen35", "tekken", "gpt-4o")),
        BYTE_PAIRS | {"add_eos_token": True, "add_bos_token": True},
        SENTENCEPIECE,
        SENTENCEPIECE | {"add_space_prefix": False, "add_bos_token": False},
    ],
)
def test_a_tokenizer_is_written_as_it_was_read(tmp_path, keys, caplog):
    model = model_with(tmp_path, keys)
    model.save(path := tmp_path / "again.gguf")
    fields = gguf.GGUFReader(path).fields
    for key in keys.keys() - {"scores", "tokens", "token_type"}:
        assert fields[f"tokenizer.ggml.{key}"].contents() == keys[key]
    for key in ("tokens", "token_type"):
        used = sum(kind != UNUSED for kind in keys["token_type"])
        assert fields[f"tokenizer.ggml.{key}"].contents()[:used] == keys[key][:used]
    text = " abc ab1234</s>a<think>e\u0301"
    assert load(path).encode(text) == model.encode(text)
    composes = keys.get("pre") in ("olmo", "qwen2", "qwen35")
    assert [note.endswith("compose a text to NFC") for note in caplog.messages] == [True] * composes


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("normalizer", normalizers.NFKC(), "byte pairs and the normalizer NFKC"),
        ("pre_tokenizer", ByteLevel(add_prefix_space=True), "byte pairs and add_prefix_space"),
        ("pre_tokenizer", ByteLevel(add_prefix_space=False, use_regex=False), "the splitting of n"),
        ("pre_tokenizer", None, "characters that it cannot spell in bytes"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_not_written(tmp_path, part, value, message):
    model = model_with(tmp_path, BYTE_PAIRS)
    setattr(model.tokenizer, part, value)
    with pytest.raises(ValueError, match=f"as GGUF: llama.cpp has no tokenizer with {message}"):
        model.save(tmp_path / "again.gguf")


def test_one_line_says_where_llama_cpp_will_put_other_spaces(tmp_path, caplog):
    model = model_with(tmp_path, SENTENCEPIECE | {"metaspace.prepend_scheme": "first"})
    model.save(path := tmp_path / "again.gguf")
    assert load(path).encode(" a</s>b") == model.encode(" a</s>b")
    [note] = caplog.messages
    assert "llama.cpp puts one more space after a special token" in note


def test_gemmas_steps_and_its_marks_past_the_embedding_are_written(tmp_path, caplog):
    keys = GEMMA4 | {"tokens": [*GEMMA4["tokens"], "▁▁"], "merges": ["▁ ▁", *GEMMA4["merges"]]}
    model = model_with(tmp_path, keys | {"token_type": [*GEMMA4["token_type"], NORMAL]})
    tokenizer = model.tokenizer
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = Split(" ", "merged_with_previous")
    tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
    tokenizer.add_special_tokens([f"<mark {i}>" for i in range(40)])
    model.save(path := tmp_path / "again.gguf")
    text = "abc   ab<mark 3> a"
    assert load(path).encode(text) == model.encode(text)
    assert load(path).tokenizer.get_vocab_size() == 300 < tokenizer.get_vocab_size()
    assert not caplog.messages
