"""The forms that a checkpoint comes in, and the ways that it can be broken."""

import json
import shutil

import numpy as np
import pytest
from models.checkpoints import byte_tokenizer, edit_json, edit_tensors, make_checkpoint

from tensorproof.models import load
from tensorproof.serialization import reader

IDS = [[5, 250, 17, 99, 0, 256]]
TOKENS = "transformer.wte.weight"
GAIN = "transformer.ln_f.weight"


def logits(name_or_folder):
    return load(name_or_folder)(IDS).numpy()


def renamed(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda t: renamed(t, "transformer.", ""), id="no prefix"),
        pytest.param(lambda t: t | {"lm_head.weight": t[TOKENS].copy()}, id="tied head saved too"),
        pytest.param(lambda t: renamed(t, TOKENS, "lm_head.weight"), id="only the head saved"),
        pytest.param(
            lambda t: t | {"h.0.attn.bias": np.ones((4, 4), bool), "h.1.attn.masked_bias": t[GAIN]},
            id="mask buffers",
        ),
    ],
)
def test_other_spellings_of_the_tensors_load_the_same(tiny, folder, change):
    edit_tensors(folder, change)
    np.testing.assert_array_equal(logits(folder), logits(tiny))
    assert "lm_head.weight" not in dict(load(folder).named_parameters())


def test_a_saved_head_that_differs_is_used_though_the_config_ties_it(tiny, folder):
    edit_tensors(folder, lambda t: t | {"lm_head.weight": 2 * t[TOKENS]})
    np.testing.assert_array_equal(logits(folder), 2 * logits(tiny))


def test_shards_load_the_same(tiny, tmp_path):
    make_checkpoint(tmp_path, shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    np.testing.assert_array_equal(logits(tmp_path), logits(tiny))


def test_reading_in_many_chunks_loads_the_same(tiny, monkeypatch):
    whole = logits(tiny)
    monkeypatch.setattr(reader, "CHUNK_ELEMENTS", 500)
    np.testing.assert_array_equal(logits(tiny), whole)


def test_files_with_a_bom_and_crlf_read_the_same(tiny, folder):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load(folder).generate("a", seed=1) == load(tiny).generate("a", seed=1)


def test_the_common_names_of_sizes_are_read(tiny, folder):
    edit_json(folder / "config.json", n_head=1, num_attention_heads=3)
    np.testing.assert_array_equal(logits(folder), logits(tiny))


def test_vocab_and_merges_stand_in_for_tokenizer_json(tiny, folder):
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(byte_tokenizer().get_vocab()))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    prompt = "é <|endoftext|>"
    assert load(folder).generate(prompt, seed=1) == load(tiny).generate(prompt, seed=1)


def test_a_tokenizer_saved_with_truncation_does_not_cut_the_prompt(folder):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert len(load(folder).stream("abcdef").prompt_tokens) == 6


def test_without_a_tokenizer_only_text_is_refused(tiny, folder):
    (folder / "tokenizer.json").unlink()
    np.testing.assert_array_equal(logits(folder), logits(tiny))
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        load(folder).generate("a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, r'model_type must be .*\(.*, gpt2, .*\), but is "bert"'),
        ({"model_type": ["gpt2"]}, "model_type must be"),
        ({"activation_function": "mish"}, 'activation_function must be .* but is "mish"'),
        ({"add_cross_attention": True}, "add_cross_attention is not supported"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is not supported"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map is not supported"),
        ({"alibi": True, "logit_scale": 2}, "not supported, and so not run: alibi, logit_scale;"),
        (
            {"position_embedding_type": "x", "useFoo": 1},
            "not run: position_embedding_type, useFoo;",
        ),
        ({"novelty": 2, "kind": "alibi", "train_window": 8}, "run: novelty, kind, train_window;"),
        ({"is_causal": False}, "is_causal must be true"),
        ({"n_head": 5}, "n_head must be a divisor of the width 24, but is 5"),
        ({"n_head": 0}, "n_head must be an integer from 1"),
        ({"n_embd": "24"}, 'n_embd must be an integer .* but is "24"'),
        ({"n_layer": True}, "n_layer must be an integer"),
        ({"n_layer": 10**9}, "n_layer must be an integer from 1 to 10000"),
        ({"layer_norm_epsilon": float("nan")}, "layer_norm_epsilon must be a finite number"),
        ({"scale_attn_weights": "false"}, "scale_attn_weights must be true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
        ({"n_layer": 3}, r"12 missing \(h\.2\.ln_1\.weight, .*\.\.\.\)"),
        ({"n_layer": 1}, r"12 unexpected \(h\.1\."),
        ({"vocab_size": 300}, r"wte\.weight is \[257, 24\] and not \[300, 24\]"),
        ({"tie_word_embeddings": False}, r"1 missing \(lm_head\.weight\)"),
    ],
    ids=str,
)
def test_a_bad_config_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message) as raised:
        load(folder)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {GAIN: t[GAIN].astype(np.int8)}, r"unsupported dtype \(ln_f.weight is I8\)"),
        (lambda t: t | {"ln_f.weight": t[GAIN].copy()}, "ln_f.weight twice"),
        (lambda t: t | {"lm_head.weight": np.ones((), "f4")}, r"lm_head.weight is \[\] and not"),
    ],
)
def test_bad_tensors_are_named(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("filename", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "truncated"),
        ("model.safetensors", lambda data: data[:50], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: b"{}", "model_type must be .* but is missing"),
        ("tokenizer.json", lambda data: data[:50], "not a valid tokenizer"),
    ],
)
def test_a_damaged_file_is_named(folder, filename, damage, message):
    path = folder / filename
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{filename}.*{message}"):
        load(folder)


def test_pickled_weights_are_refused_with_the_way_to_convert_them(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"Pickled weights.*save_pretrained"):
        load(folder)
    with pytest.raises(ValueError, match=r"Pickled weights.*save_pretrained"):
        load(folder / "pytorch_model.bin")


def test_keys_that_leave_the_logits_alone_are_let_pass(tiny, folder):
    notes = {"_name_or_path": "a/b", "unsloth_version": "1", "transformers.js_config": {"a": 1}}
    notes |= {"author": "A. Writer", "created_date": 20240102, "trainingArgs": {"steps": 3}}
    notes |= {"homepage": "https://example.org", "keywords": ["small"], "num_epochs": 3}
    unused = {"n_ctx": 8, "summary_type": "mean", "pad_token_id": 3, "top_k": 50, "novelty": None}
    edit_json(folder / "config.json", **notes, **unused, is_causal=True, alibi=False)
    np.testing.assert_array_equal(load(folder)([[1, 2]]).numpy(), load(tiny)([[1, 2]]).numpy())


def test_a_missing_shard_is_named(tmp_path):
    shard = min(make_checkpoint(tmp_path, shard_size="30KB").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {shard.name}"):
        load(tmp_path)


@pytest.mark.parametrize("weight_map", [None, {"a": 1}, {"a": "../model.safetensors"}])
def test_a_bad_shard_index_is_refused(folder, weight_map):
    shutil.move(folder / "model.safetensors", folder.parent)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match="weight_map must map each tensor to a file in the same"):
        load(folder)


def test_a_wrong_path_is_explained(tiny, tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load(str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        load(tmp_path)
    with pytest.raises(NotADirectoryError, match="give the folder"):
        load(tiny / "model.safetensors")
    with pytest.raises(ValueError, match="name is empty"):
        load("")


@pytest.mark.parametrize("option", ["dtype", "compute"])
def test_only_float_dtypes_are_taken(tiny, option):
    with pytest.raises(TypeError, match=f"{option} must be .*float.* not int16"):
        load(tiny, **{option: "int16"})


def test_int8_compute_needs_quantized_weights(tiny):
    with pytest.raises(ValueError, match=r"needs quantized weights.*convert --bits 8"):
        load(tiny, compute="int8")
