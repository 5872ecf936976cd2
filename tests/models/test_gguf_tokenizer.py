import pytest
from models.gguf_files import tiny_llama, write
from tokenizers.pre_tokenizers import ByteLevel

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
    assert model._checkpoint.eos == (260, 261)


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(tmp_path):
    model = model_with(tmp_path, SENTENCEPIECE)
    assert pieces(model, SENTENCEPIECE, "abc abé") == "<s> ▁a bc ▁ ab <0xC3> <0xA9>"
    assert model.decode(model.encode("abc abé")) == "abc abé"
    assert (model._checkpoint.bos, model._checkpoint.eos) == ((1,), (2,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "bert"}, 'tokenizer.ggml.model must be .* but is "bert"'),
        ({"pre": "tekken"}, 'tokenizer.ggml.pre must be .* but is "tekken"'),
        ({"pre": None}, "tokenizer.ggml.pre must be .* but is missing"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"merges": ["1 3"]}, "the merge '1 3'"),
        ({"token_type": [1, 1]}, "token_type must be an array of numbers, one for each token"),
        ({"tokens": [1, 2]}, "tokens must be an array of strings"),
        ({"tokens": list(map(str, range(301))), "token_type": None}, "301 tokens, but the model"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase is not supported"),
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
