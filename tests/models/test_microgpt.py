import json
import math
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from training.microgpt_runs import GOLDEN_LOSSES, golden_losses, random_matrices, write_folder

from tensorproof.models import convert, finetune, load, merge
from tensorproof.models.formats.microgpt import write_microgpt
from tensorproof.models.text.template import Template

CHARS = list(" !<abc\N{SNOWMAN}")
META = {"vocab_size": 8, "n_embd": 8, "n_head": 2, "n_layer": 2, "block_size": 24, "chars": CHARS}
CHAT = META | {"vocab_size": 11, "special_tokens": ["user", "assistant", "end_turn"]}


def reference_logits(meta, weights, ids):
    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    w = {name: np.array(rows) for name, rows in weights.items()}
    x = norm(w["wte"][ids] + w["wpe"][: len(ids)])
    for layer in (f"layer{i}" for i in range(meta["n_layer"])):
        q, k, v = (
            np.stack(np.split(norm(x) @ w[f"{layer}.attn_w{part}"].T, meta["n_head"], -1))
            for part in "qkv"
        )
        odds = np.tril(np.exp(q @ k.mT / math.sqrt(q.shape[-1])))
        x = x + np.hstack(odds / odds.sum(-1, keepdims=True) @ v) @ w[f"{layer}.attn_wo"].T
        x = x + np.maximum(norm(x) @ w[f"{layer}.mlp_fc1"].T, 0) @ w[f"{layer}.mlp_fc2"].T
    return x @ w["lm_head"].T


@pytest.fixture
def weights():
    return random_matrices(META, random.Random(0), spread=0.4)


def test_float64_weights_load_on_every_device(tmp_path, weights, device):
    ids = [7, 3, 6, 0, 4]
    logits = load(write_folder(tmp_path, META, weights), device)([ids]).numpy()
    np.testing.assert_allclose(logits[0], reference_logits(META, weights, ids), atol=1e-4)


def test_a_float64_run_keeps_every_bit(tmp_path, weights):
    logits = load(write_folder(tmp_path, META, weights), dtype="float64")([[7, 1]]).numpy()
    np.testing.assert_allclose(logits[0], reference_logits(META, weights, [7, 1]), atol=1e-13)


def test_both_files_are_written_as_they_are_read(tmp_path, weights):
    model = load(write_folder(tmp_path / "read", META, weights))
    write_microgpt(tmp_path, META, model.module, as_json=True)
    assert json.loads((tmp_path / "meta.json").read_text()) == META
    assert json.loads((tmp_path / "weights.json").read_text()) == weights
    stored = load_file(tmp_path / "weights.safetensors")
    assert {name: matrix.tobytes() for name, matrix in stored.items()} == {
        name: np.array(rows, np.float32).tobytes() for name, rows in weights.items()
    }
    (tmp_path / "weights.json").unlink()
    np.testing.assert_allclose(load(tmp_path)([[7, 2]]).numpy(), model([[7, 2]]).numpy(), atol=1e-5)


def test_a_prompt_follows_bos_and_a_document_ends_at_it(tmp_path, weights):
    model = load(write_folder(tmp_path, META, weights))
    assert model.encode("ab \N{SNOWMAN}") == [7, 3, 4, 0, 6]
    ids = [7]
    while len(ids) < 24 and (token := reference_logits(META, weights, ids)[-1].argmax()) != 7:
        ids.append(token)
    assert model.generate("", temperature=0) == "".join(CHARS[token] for token in ids[1:])
    with pytest.raises(ValueError, match="no token for 'z'"):
        model.generate("az")


def test_a_conversation_has_bos_first(tmp_path):
    model = load(write_folder(tmp_path, CHAT, random_matrices(CHAT, random.Random(0))))
    template = Template.of(model._generator.chat_template(), model.tokenizer, "microgpt")
    asked, answered = {"role": "user", "content": "a!"}, {"role": "assistant", "content": "b"}
    user, assistant, end_turn, bos = range(7, 11)
    assert template.prompt([asked]) == [bos, user, 3, 1, end_turn, assistant]
    ids = template.encode(template.render([asked, answered])).ids
    assert ids == [bos, user, 3, 1, end_turn, assistant, 4, end_turn, bos]
    with pytest.raises(ValueError, match="knows no system messages"):
        template.prompt([{"role": "system", "content": "a"}, asked])


@pytest.mark.parametrize(
    ("meta", "changes", "message"),
    [
        ({"vocab_size": 9}, {}, "vocab_size must be 8"),
        ({"vocab_size": None}, {}, "vocab_size must be an integer"),
        ({"chars": ["a", "a"]}, {}, "distinct single characters"),
        ({"chars": None}, {}, "distinct single characters"),
        ({"special_tokens": ["tool"]}, {}, "special_tokens must be"),
        ({"n_head": 3}, {}, "n_head must be a divisor"),
        ({"n_head": None}, {}, "n_head must be an integer"),
        ({"n_layer": 3}, {}, r"6 missing \(layer2.attn_wq"),
        ({"n_layer": 1}, {}, r"6 unexpected \(layer1.attn_wq"),
        ({}, {"wpe": [[0.5] * 8]}, r"wpe is \[1, 8\] and not \[24, 8\]"),
        ({}, {"wpe": [[0.5], []]}, "wpe must be rows of finite numbers"),
        ({}, {"wpe": [[None] * 8] * 24}, "wpe must be rows of finite numbers"),
    ],
)
def test_files_that_do_not_fit_are_refused(tmp_path, weights, meta, changes, message):
    with pytest.raises(ValueError, match=message):
        load(write_folder(tmp_path, META | meta, weights | changes))


def test_weights_must_be_there_and_be_floats(tmp_path, weights):
    (write_folder(tmp_path, META, weights) / "weights.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no weights\.safetensors or weights\.json"):
        load(tmp_path)
    whole = {name: np.array(rows, np.int8) for name, rows in weights.items()}
    save_file(whole, tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="is I8"):
        load(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_golden_run(tmp_path, dtype):
    losses = golden_losses(tmp_path, "cpu", dtype, 1000)
    print("Losses:", *(f"{loss:.5f}" for loss in [*losses[:3], losses[-1]]))
    assert [*losses[:3], losses[-1]] == pytest.approx(GOLDEN_LOSSES, abs=1e-3)


def test_the_golden_run_begins_alike_on_every_device(tmp_path, device):
    losses = golden_losses(tmp_path, device, None, 3)
    assert losses == pytest.approx(GOLDEN_LOSSES[:3], abs=1e-3)


def test_it_is_converted_and_saved(tmp_path):
    meta, ids = META | {"n_embd": 32}, [7, 3, 6, 0, 4]
    weights = random_matrices(meta, random.Random(0), spread=0.2)
    base, wanted = (
        write_folder(tmp_path / "base", meta, weights),
        reference_logits(meta, weights, ids),
    )

    convert(base, tmp_path / "floats", dtype="float32")
    convert(base, tmp_path / "codes", bits=8)
    load(base).save(tmp_path / "saved")

    for name, error in (("floats", 1e-4), ("saved", 1e-4), ("codes", wanted.std() / 10)):
        model = load(tmp_path / name)
        np.testing.assert_allclose(model([ids]).numpy()[0], wanted, atol=error)
        assert model.encode("ab") == [7, 3, 4]
    assert [name for name, p in model.named_parameters() if not p.is_quantized] == ["wpe.weight"]


def test_it_takes_an_adapter_that_learns_a_files_lines(tmp_path, weights):
    base, text, ids = (
        write_folder(tmp_path / "base", META, weights),
        tmp_path / "t.txt",
        [[7, 3, 4]],
    )
    text.write_text("abc!\n" * 30)

    finetune(base, text, tmp_path / "adapter", steps=40, lr=0.05, warmup=0, plot=False)
    merge(base, tmp_path / "adapter", tmp_path / "merged")

    adapted, merged = load(base, adapter=tmp_path / "adapter"), load(tmp_path / "merged")
    assert load(base).generate("", temperature=0) != "abc!"
    assert adapted.generate("", temperature=0) == merged.generate("", temperature=0) == "abc!"
    np.testing.assert_allclose(merged(ids).numpy(), adapted(ids).numpy(), atol=1e-4)
