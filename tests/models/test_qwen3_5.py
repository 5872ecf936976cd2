"""Qwen3.5's text models, dense and with experts, against transformers in float64."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from models.agreement import (
    IDS,
    ODD,
    InFloat64,
    assert_agrees,
    assert_close,
    exact_logits,
    exact_model,
    odd_config,
    write_random,
)
from models.chats import SPECIAL_TOKENS, chat_tokenizer, record_feeds
from safetensors.numpy import load_file, save_file

import tensorproof as tp
from tensorproof import nn
from tensorproof.models import convert, finetune, load, train

LINEAR, FULL = "linear_attention", "full_attention"
# With the keys that published configs have and transformers' defaults lack.
DENSE = {
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 1],
    },
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "full_attention_interval": 4,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
}
SPARSE = DENSE | {
    "layer_types": [LINEAR, LINEAR, FULL],
    "intermediate_size": ...,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 13,
    "shared_expert_intermediate_size": 17,
    "linear_conv_kernel_dim": 3,
    "attention_bias": True,
}
OPTIONS = {"qwen3_5_text": DENSE, "qwen3_5_moe_text": SPARSE}


def with_long_memory(folder):
    """Random rates would forget all but the last token or two, and so hide a fault in the state."""
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if name.endswith("A_log"):
            tensors[name] = tensors[name] + np.linspace(-5, 2, len(tensors[name]), dtype=np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def written(folder, kind="qwen3_5_text", **changes):
    return with_long_memory(write_random(folder, odd_config(kind, **OPTIONS[kind] | changes)))


@pytest.fixture(scope="module", params=OPTIONS)
def checkpoint(request, tmp_path_factory):
    folder = written(tmp_path_factory.mktemp(request.param), request.param)
    return folder, exact_logits(folder)


def test_it_agrees_with_transformers(checkpoint, device):
    assert_agrees(*checkpoint, device)


def test_it_agrees_past_a_chunk_of_the_delta_rule(checkpoint):
    ids = np.random.default_rng(1).integers(ODD["vocab_size"], size=(1, 83))

    assert_close(exact_logits(checkpoint[0], ids), load(checkpoint[0], "numpy")(ids).numpy())


def test_padding_on_the_left_changes_nothing(checkpoint, device):
    model, padding = load(checkpoint[0], device), 9
    ids = tp.asarray(np.stack([IDS[0, :14], np.roll(IDS[1], padding)[:14]]), device=device)
    cache, parts = nn.Cache(model.module, 14, 2, [0, padding]), []
    # The first part is all padding in one row, and the second is partly so.
    for part in (ids[:, :6], ids[:, 6:13], ids[:, 13:]):
        with cache.step(part.shape[1]) as step:
            parts.append(model.module(part, step).numpy())

    logits = np.concatenate(parts, 1)
    assert_close(checkpoint[1][0, :14], logits[0])
    assert_close(checkpoint[1][1, : 14 - padding], logits[1, padding:])


def test_its_gradients_are_those_of_transformers(checkpoint):
    theirs, module = exact_model(checkpoint[0]), load(checkpoint[0]).module
    with InFloat64():
        logits = theirs(input_ids=torch.tensor(IDS[:, :-1]), use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.mT, torch.tensor(IDS[:, 1:])).backward()
    ids = tp.asarray(IDS)

    module.requires_grad_(True)
    _, ours = nn.value_and_grad(module, lambda: tp.cross_entropy(module(ids[:, :-1]), ids[:, 1:]))()

    wanted = {n: p.grad.numpy() for n, p in theirs.named_parameters() if ".experts." not in n}
    assert any(name.endswith("A_log") for name in wanted)
    for name, gradient in wanted.items():
        assert np.abs(ours[name].numpy() - gradient).max() < 1e-4 * np.abs(gradient).max(), name


@pytest.mark.parametrize("kind", OPTIONS)
def test_the_text_model_is_read_out_of_a_multimodal_checkpoint(kind, tmp_path):
    text = odd_config(kind, **OPTIONS[kind], tie_word_embeddings=True).to_dict()
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": ODD["hidden_size"], "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        kind.removesuffix("_text"),
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=True,
        language_model_only=False,
    )
    auto = transformers.AutoModelForImageTextToText
    # As published, where each block's experts are two stacked tensors.
    folder = write_random(tmp_path, config, auto=auto, save_original_format=False)
    wanted = exact_logits(folder, auto=auto)
    tensors = load_file(folder / "model.safetensors")
    drafting = {"mtp.fc.weight": np.ones((2, 2)), "mtp.layers.0.mlp.up_proj.weight": np.ones(2)}
    save_file(tensors | drafting, folder / "model.safetensors")

    assert "model.language_model.layers.0.linear_attn.A_log" in tensors
    assert any(name.startswith("model.visual.") for name in tensors)
    assert_close(wanted, load(folder)(IDS).numpy())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("mlp_only_layers", [0]),
        ("layer_types", [LINEAR, "sliding_attention", FULL]),
        ("linear_num_key_heads", 4),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(key, value, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint[0], tmp_path / "changed")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: value}))

    with pytest.raises(ValueError, match=key):
        load(folder)


# As in the published template, an answer opens with a tag that later turns leave out.
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant <think>{% endif %}"
)


def test_a_chat_goes_back_to_a_snapshot_and_not_to_its_start(tmp_path, monkeypatch):
    tokenizer = chat_tokenizer()
    folder = written(tmp_path, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=400)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": THINKING, **SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model, options = load(folder), {"temperature": 0, "max_tokens": 6}
    chat, question = model.chat(**options), "A question of more than forty characters?"
    chat.send(question)
    chat.send(question)
    fresh = model.chat(messages=chat.messages, **options).send("And now?")

    feeds = record_feeds(monkeypatch)

    assert chat.send("And now?") == fresh
    assert min(start for start, _ in feeds) > 2 * len(question)


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_gguf_file_is_laid_out_as_llama_cpp_has_it(kind, tmp_path):
    folder = written(tmp_path / "folder", kind, linear_key_head_dim=5, attention_bias=False)
    convert(folder, path := tmp_path / "model.gguf")

    own = load_file(folder / "model.safetensors")
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    # Value head h of the file has the key head h % 2.
    heads = np.array([0, 3, 1, 4, 2, 5])
    features, layer = (5 * heads[:, None] + np.arange(5)).ravel(), "model.layers.0.linear_attn"
    wanted = {
        "ssm_a": -np.exp(own[f"{layer}.A_log"])[heads],
        "ssm_dt.bias": own[f"{layer}.dt_bias"][heads],
        "ssm_conv1d.weight": own[f"{layer}.conv1d.weight"][np.r_[:20, 20 + features], 0],
        "ssm_out.weight": own[f"{layer}.out_proj.weight"][:, features],
        "ssm_norm.weight": own[f"{layer}.norm.weight"],
        "attn_norm.weight": own["model.layers.0.input_layernorm.weight"] + 1,
    }
    for name, values in wanted.items():
        np.testing.assert_allclose(stored[f"blk.0.{name}"], values, rtol=1e-6, err_msg=name)
    assert_close(exact_logits(folder), load(path)(IDS).numpy())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({}, "linear_key_head_dim"), ({"attention_bias": True}, "attention_bias")],
)
def test_a_model_that_llama_cpp_cannot_run_is_not_written(changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        convert(written(tmp_path / "folder", **changes), tmp_path / "model.gguf")


@pytest.mark.parametrize("kind", OPTIONS)
def test_what_train_and_finetune_make_runs_in_transformers(kind, tmp_path):
    peft = pytest.importorskip("peft")
    (text := tmp_path / "text.txt").write_text("one two three four five. " * 200)
    sizes = {"width": 24, "layers": 2, "heads": 4, "key_heads": 2, "context": 16}
    train(text, tmp_path / "model", family=kind, steps=20, batch_size=4, lr=0.01, **sizes)
    finetune(tmp_path / "model", text, tmp_path / "adapter", steps=3, batch_size=2, lr=0.01)
    ids = IDS[:, :16] % 10

    plain, tuned = (load(tmp_path / "model", adapter=a) for a in (None, tmp_path / "adapter"))

    theirs = exact_model(tmp_path / "model")
    assert_close(exact_logits(theirs, ids), plain(ids).numpy())
    adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    assert_close(exact_logits(adapted, ids), tuned(ids).numpy())
    assert np.abs(tuned(ids).numpy() - plain(ids).numpy()).max() > 0.01
