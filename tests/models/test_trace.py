"""`tensorproof trace`."""

import json

import flawed_devices
import numpy as np
import pytest
import torch
from models.checkpoints import CONTEXT, edit_tensors, reference_model
from models.lora import make_base, run_command

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.conformance.contracts.common.bounds import GROWTH
from tensorproof.conformance.matrix import actual
from tensorproof.models import load
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.tracing.watcher import watch

PROMPT = "What do Llamas eat?"


@pytest.fixture
def trace(capfd, tmp_path):
    def run(model, *options):
        arguments = "trace", model, "--prompt", PROMPT, "--json", tmp_path / "trace.json"
        status, printed, errors = run_command(capfd, *arguments, *options)
        assert status == 0, errors
        report = json.loads((tmp_path / "trace.json").read_text())
        return report | {row["place"]: row for row in report["places"]}, printed

    return run


def scaled(folder, ending, factor):
    edit_tensors(folder, lambda t: {n: x * factor if ending in n else x for n, x in t.items()})


def test_the_magnitudes_are_those_that_transformers_has(tiny, trace, device):
    report, printed = trace(tiny, "--device", device)
    parts = "attention scores", "attention", "mlp", "output"
    blocks = [f"block {i} {part}" for i in range(2) for part in parts]
    assert [row["place"] for row in report["places"]] == ["embedding", *blocks, "head"]

    reference = reference_model(tiny)
    with torch.inference_mode():
        run = reference(torch.tensor([load(tiny).encode(PROMPT)]), output_hidden_states=True)
        block = reference.transformer.h[1]
        q, k, _ = block.attn.c_attn(block.ln_1(run.hidden_states[1]))[0].view(-1, 3, 3, 8).unbind(1)
        largest = torch.einsum("qhw,khw->hqk", q, k).abs().max().item()
    assert report["block 1 attention scores"]["largest"] == pytest.approx(largest, rel=1e-5)
    assert report["block 1 attention scores"]["float16_headroom"] == pytest.approx(65504 / largest)
    assert report["head"]["largest"] == pytest.approx(run.logits.abs().max().item(), rel=1e-5)
    assert all(0 < row["error"] < 1e-5 for row in report["places"])
    assert (report["first_overflow"], report["first_divergence"]) == (None, None)
    assert (report["first_fault"], printed[-3]) == (None, "No op breaks its bound.")
    assert printed[-1].startswith("Nothing overflows or passes")


@pytest.mark.parametrize("kind", ["gpt_neox", "qwen3"])
def test_an_imitation_is_the_same_model_with_coarser_rounding(tmp_path, trace, kind):
    base = make_base(tmp_path / "base", kind)
    half, bfloat = (trace(base, "--imitate", name)[0]["head"]["error"] for name in ("f16", "bf16"))
    assert 2**-12 < half < bfloat / 3 < 2**-5


@pytest.mark.parametrize("option", [{"window": 3}, {"softcap": 0.05}, {"sinks": True}], ids=str)
def test_an_imitated_attention_has_its_options(option):
    class Tiny(nn.Module):
        def __init__(self):
            self.embed, self.attention = nn.Embedding(9, 8), nn.Attention(8, 2, **option)

        def forward(self, ids):
            return self.attention(self.embed(ids)) @ self.embed.weight.T

    model = LanguageModel(Tiny(), 9, 9)
    own, imitated = (watch(model, range(9), dtype)[1].numpy() for dtype in (None, tp.float32))
    np.testing.assert_allclose(imitated, own, atol=1e-5)


def test_scores_that_only_float16_cannot_hold(folder, trace):
    scaled(folder, "h.1.attn.c_attn", 100)
    report, printed = trace(folder)
    assert report["first_overflow"] is None
    assert report["first_past_float16"] == "block 1 attention scores"
    assert "would, first in the attention scores of block 1" in printed[-1]

    report, printed = trace(folder, "--imitate", "float16")
    assert report["first_overflow"] == report["first_divergence"] == "block 1 attention scores"
    assert (report["head"]["error"], report["kl"]) == (None, None)
    assert "is past float16's limit of 65,504" in printed[-1]


def test_a_damaged_weight_and_a_true_overflow_are_told_apart(folder, trace):
    scaled(folder, "h.1.attn.c_attn", 1e20)
    assert trace(folder)[1][-1].endswith("scores of block 1, where matmul gives NaN or inf.")
    scaled(folder, "h.0.mlp.c_proj.weight", np.nan)
    assert "mlp of block 0, where a weight that enters matmul holds NaN" in trace(folder)[1][-1]


def test_a_flawed_kernel_is_named_where_it_first_errs(folder, trace):
    scaled(folder, "h.1.attn.c_attn", 3)
    with flawed_devices.registered():
        plain = trace(folder, "--device", "flawed:coarse_exp", "--no-bounds")[0]
        assert plain["first_fault"] is None
        # A tolerance that the flaw's effect passes only in the next block.
        errors = [row["error"] for row in plain["places"] if row["place"].startswith("block 0")]
        options = "--tolerance", max(errors) * 1.001
        report, printed = trace(folder, "--device", "flawed:coarse_exp", *options)
        as_reference = trace(folder, "--device", "cpu", "--against", "flawed:coarse_exp")[0]
    assert report["first_divergence"].startswith("block 1")
    fault = report["first_fault"]
    assert (fault["op"], fault["place"], fault["kernel"]) == ("exp", "block 0 attention", "coarse")
    assert as_reference["first_fault"]["device"] == "flawed:coarse_exp"
    headline = "exp breaks its bound on flawed:coarse_exp, in the attention of block 0."
    assert f"First fault: {headline}" in printed
    assert printed[-2].startswith("After that fault, the run diverges")


def test_a_suspect_op_is_pointed_out(tiny, trace, monkeypatch):
    assert not any("Suspect" in line for line in trace(tiny, "--device", "numpy")[1])
    # A tiny model has no sum long enough for an error between the usual one and the bound.
    monkeypatch.setattr(actual, "_USUAL_GROWTH", GROWTH["exact"])
    printed = trace(tiny, "--device", "numpy")[1]
    assert any(line.startswith("Suspect: matmul on numpy") for line in printed)


def test_the_reference_has_the_stored_weights_or_else_the_same_settings(tiny, trace):
    options = "--dtype", "bfloat16", "--tolerance", "1e-4"
    assert trace(tiny, *options)[0]["first_divergence"] == "embedding"
    assert trace(tiny, *options, "--against", "numpy")[0]["first_divergence"] is None


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ([], 2, "--prompt"),
        (["--prompt", "a", "--imitate", "int16"], 2, "float16 or bfloat16"),
        (["--prompt", "a", "--against", "abacus"], 2, "abacus"),
        (["--prompt", "a", "--tolerance", "nan"], 2, "--tolerance"),
        (["--prompt", "a" * (CONTEXT + 1)], 1, "context"),
    ],
)
def test_a_mistake_gets_one_line(tiny, capfd, options, status, words):
    ended, printed, [line] = run_command(capfd, "trace", tiny, *options)
    assert (ended, printed, words in line) == (status, [], True)


@pytest.mark.hub
@pytest.mark.slow
def test_pythia_overflows_in_the_scores_of_block_5(trace):
    report, printed = trace("EleutherAI/pythia-160m", "--imitate", "float16")
    assert report["first_overflow"] == "block 5 attention scores"
    assert report["block 5 attention scores"]["largest"] == pytest.approx(70777, rel=0.01)
    assert "the attention scores of block 5" in printed[-1]
