"""GPT-NeoX, Llama and Qwen, against transformers on random weights."""

import json
import shutil
import weakref

import numpy as np
import pytest
from models.checkpoints import (
    CONTEXT,
    VOCABULARY,
    edit_json,
    edit_tensors,
    reference_greedy,
    reference_logits,
    reference_model,
)
from models.families import OWN, make_family

from tensorproof import kernels as tp
from tensorproof.models import load
from tensorproof.models.generation import decoder
from tensorproof.models.generation.decoder import Decoder

IDS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 70))
# transformers computes its norms and angles in float32 even in a float64 model.
TOLERANCE = 1e-4
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 20}
LONGROPE = {"rope_type": "longrope", "rope_theta": 50.0, "factor": 4.0, "attention_factor": 1.2}
LONGROPE |= {"short_factor": [1, 2, 3, 5], "long_factor": [1, 2, 3, 5]}
LONGROPE |= {"original_max_position_embeddings": 20}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return {kind: make_family(tmp_path_factory.mktemp(kind), kind) for kind in OWN}


def assert_matches_transformers(folder, device=None):
    wanted = reference_logits(reference_model(folder), IDS)
    np.testing.assert_allclose(load(folder, device)(IDS).numpy(), wanted, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("kind", OWN)
def test_each_family_matches_transformers(made, kind, device):
    assert_matches_transformers(made[kind], device)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "relu"}),
        ("gpt_neox", {"attention_bias": False, "tie_word_embeddings": True}),
        ("gpt_neox", {"rotary_pct": 1.0, "rotary_emb_base": 30, "dtype": "float16"}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": LONGROPE}),
        ("qwen3", {"rope_parameters": YARN}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 2, "truncate": False}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 99.0}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("llama", {"head_dim": 12, "num_key_value_heads": 1, "tie_word_embeddings": True}),
        ("llama", {"dtype": "bfloat16", "shard_size": "20KB"}),
        ("qwen3", {"attention_bias": True}),
    ],
    ids=str,
)
def test_config_options_are_honoured(tmp_path, kind, options):
    assert_matches_transformers(make_family(tmp_path, kind, **options))


@pytest.mark.parametrize(
    ("kind", "new", "old"),
    [
        (
            "gpt_neox",
            {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.5},
            {"rotary_emb_base": 30, "rotary_pct": 0.5},
        ),
        ("llama", LLAMA3, {"rope_theta": 50, "rope_scaling": LLAMA3 | {"rope_theta": None}}),
        (
            "qwen2",
            {"rope_type": "linear", "factor": 2.0, "rope_theta": 70.0},
            {"rope_theta": 70, "rope_scaling": {"type": "linear", "factor": 2}},
        ),
    ],
)
def test_old_config_keys_mean_what_new_ones_do(tmp_path, kind, new, old):
    path = make_family(tmp_path, kind, rope_parameters=dict(new)) / "config.json"
    wanted = load(tmp_path)(IDS).numpy()
    settings = json.loads(path.read_text())
    del settings["rope_parameters"]
    path.write_text(json.dumps(settings | old))
    np.testing.assert_array_equal(load(tmp_path)(IDS).numpy(), wanted)


@pytest.mark.parametrize("head", ["embed_out.weight", "lm_head.weight"])
def test_neox_takes_either_name_of_its_head_and_skips_its_buffers(made, tmp_path, head):
    def as_pythia(tensors):
        (stored,) = {"embed_out.weight", "lm_head.weight"} & set(tensors)
        tensors[head] = tensors.pop(stored)
        buffers = ("bias", "masked_bias", "rotary_emb.inv_freq")
        return tensors | {f"gpt_neox.layers.0.attention.{b}": np.ones(2, "u1") for b in buffers}

    edit_tensors(make_family(tmp_path, "gpt_neox"), as_pythia)
    np.testing.assert_array_equal(load(tmp_path)(IDS).numpy(), load(made["gpt_neox"])(IDS).numpy())


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic"}}, 'rope_scaling.type .* is "dynamic"'),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 2}}, "not run: rope_parameters.mscale;"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor must be a positive"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ("llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 1}}, "above low_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ("llama", {"num_key_value_heads": 3}, "a divisor of the heads 4, but is 3"),
        ("llama", {"num_key_value_heads": 4}, r"4 misshapen \(layers.0.self_attn.k_proj.weight"),
        ("llama", {"attention_bias": True}, r"8 missing \(layers.0.self_attn.q_proj.bias"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "'awq' is not supported"),
        ("llama", {"sliding_window": 8}, "not run: sliding_window;"),
        ("llama", {"rope_scaling": {"factor": 2}}, "not run: rope_scaling.factor;"),
        ("qwen3", {"rope_parameters": LLAMA3 | {"mscale": 2}}, "not run: rope_parameters.mscale;"),
        ("llama", {"use_sliding_window": True}, "not run: use_sliding_window;"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "layer_types must be full_att"),
        ("gpt_neox", {"rope_parameters": None, "rotary_pct": 0.4}, "rotary_pct 0.4 does not give"),
    ],
    ids=str,
)
def test_what_would_run_wrongly_is_refused_by_name(made, tmp_path, kind, changes, message):
    edit_json(shutil.copytree(made[kind], tmp_path, dirs_exist_ok=True) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("kind", [*OWN, "gpt2"])
def test_saved_parameters_open_in_transformers(made, tiny, tmp_path, kind):
    folder = made.get(kind, tiny)
    load(folder).save(tmp_path)
    logits = [reference_logits(reference_model(each), IDS) for each in (folder, tmp_path)]
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize("kind", [*OWN, "gpt2"])
def test_state_dicts_carry_over_to_transformers_and_back(made, tiny, kind):
    model, peer = load(made.get(kind, tiny)), reference_model(made.get(kind, tiny))
    ours, theirs = model.module.state_dict(), peer.state_dict()
    if kind == "gpt_neox":  # whose checkpoints have a name that transformers changes as it loads
        theirs = {name.replace("lm_head", "embed_out"): x for name, x in theirs.items()}
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name].numpy(), tensor.numpy(), name)
    before = model(IDS).numpy()
    model.module.load_state_dict({name: x * 0 for name, x in theirs.items()})
    assert not model(IDS).numpy().any()
    model.module.load_state_dict(theirs)
    np.testing.assert_allclose(model(IDS).numpy(), before, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_q_k_and_v_share_a_product_until_one_changes(made, kind):
    model = load(made[kind])
    attention, ids = model.module.model.layers[0].self_attn, tp.asarray(IDS)

    def products():
        return str(tp.explain(model.module, ids)).count("matmul(")

    assert (joined := products()) == 4 * len(model.module.blocks()) + 1
    text = model.generate("A", max_tokens=8, temperature=0)
    attention.v_proj.weight.assign(-30 * attention.v_proj.weight)
    assert products() == joined + 1
    peer = reference_model(made[kind])
    peer.model.layers[0].self_attn.v_proj.weight.data *= -30
    np.testing.assert_allclose(model(IDS), reference_logits(peer, IDS), rtol=0, atol=TOLERANCE)
    changed = model.stream("A", max_tokens=8, temperature=0)
    assert "".join(changed) != text
    assert changed.tokens == reference_greedy(peer, changed.prompt_tokens, 8)


@pytest.mark.parametrize("kind", ["gpt_neox", "qwen3", "gpt2"])
def test_a_decoder_grows_rewinds_and_reads_in_parts(made, tiny, device, monkeypatch, kind):
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 25)
    monkeypatch.setattr(decoder, "CAPACITY_STEP", 64)
    gpt = load(made.get(kind, tiny), device)._model
    ids = tp.asarray(IDS, device=device)
    wanted = gpt(ids).numpy()
    reader = Decoder(gpt, 1, batch=2)
    for start, end in [(0, 62), *((n, n + 1) for n in range(62, 68)), (30, 33), (33, 34)]:
        reader.rewind(start)
        logits = reader.feed(ids[:, start:end]).numpy()
        np.testing.assert_allclose(logits, wanted[:, end - 1], rtol=0, atol=TOLERANCE)


def test_a_cache_is_taken_over_only_when_its_decoder_is_gone(made, device):
    gpt = load(made["llama"], device)._model
    ids = tp.asarray(IDS, device=device)
    first, beside = Decoder(gpt, 30), Decoder(gpt, 30)
    wanted, step = first.feed(ids[:1, :20]).numpy(), first._step
    assert beside._step is not step
    first.feed(ids[1:, :9])
    kv = next(iter(step.cache._layers.values()))
    kv.values = kv.values * float("nan")
    del first
    second = Decoder(gpt, 30)
    assert second._step is step
    np.testing.assert_allclose(second.feed(ids[:1, :20]).numpy(), wanted, rtol=0, atol=1e-5)

    model, module = weakref.ref(gpt), weakref.ref(gpt.module)
    del gpt, second, beside, step
    assert (model(), module()) == (None, None)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_padding_changes_nothing_and_takes_no_context(made, tiny, device, kind):
    gpt = load(made.get(kind, tiny), device)._model
    row = tp.asarray(np.tile(IDS[0], 2)[None, :CONTEXT], device=device)
    wanted = gpt(row).numpy()[0]
    padded = tp.concat([tp.concat([row, row[:, :9]], 1), tp.concat([row[:, :9], row], 1)])
    reader = Decoder(gpt, 20, batch=2, padding=[0, 9])
    early = reader.feed(padded[:, :20]).numpy()
    np.testing.assert_allclose(early, wanted[[19, 10]], rtol=0, atol=TOLERANCE)
    late = reader.feed(padded[:, 20:]).numpy()
    np.testing.assert_allclose(late[1], wanted[-1], rtol=0, atol=TOLERANCE)


def test_float16_compute_holds_inputs_beyond_its_range(tmp_path, device):
    def louder(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] *= 1e6
        tensors["model.layers.0.mlp.down_proj.weight"] /= 1e6
        return tensors

    edit_tensors(make_family(tmp_path, "llama"), louder)
    wanted = load(tmp_path, device)(IDS).numpy()
    np.testing.assert_allclose(load(tmp_path, device, compute="f16")(IDS), wanted, atol=0.05)
    with pytest.raises(ValueError, match=r"up_proj.weight holds .*, which float16 cannot"):
        load(tmp_path, device, dtype="float16")
