"""The tutorial's example, beside the same model in PyTorch."""

import ast
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from modules import assert_close, to_torch
from torch.nn import functional as F

import tensorproof as tp
from tensorproof import nn, optim

ROOT = Path(__file__).parents[2]
PATH = ROOT / "examples/own_gpt.py"
TEXT = b"the quick brown fox jumps over the lazy dog. " * 4
example = SimpleNamespace(**runpy.run_path(str(PATH)))


def small_model(dropout=0.0):
    nn.seed(0)
    return example.GPT(128, context=12, width=16, heads=2, dropout=dropout)


def torch_logits(weights, ids):
    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def turned(x):
        angles = torch.arange(x.shape[2])[:, None] * 10_000 ** -(torch.arange(4) / 4)
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    x = weights["embed.weight"][ids]
    for block in ("blocks.0", "blocks.1"):
        h = F.rms_norm(x, [16], weights[f"{block}.norm.weight"])
        h = torch.lerp(h, F.pad(h, (0, 0, 1, -1)), weights[f"{block}.shift.mix"])
        q, k, v = (
            linear(f"{block}.attention.{name}_proj", h).unflatten(-1, (2, 8)).transpose(1, 2)
            for name in "qkv"
        )
        heads = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        attended = linear(f"{block}.attention.o_proj", heads.transpose(1, 2).flatten(2))
        x = x + linear(f"{block}.gate", h).sigmoid() * attended
        x = x + linear(f"{block}.down", linear(f"{block}.up", h).relu() ** 2)
    return linear("embed", F.rms_norm(x, [16], weights["norm.weight"]))


def torch_losses(state, steps):
    weights = {n: x.requires_grad_() for n, x in to_torch(state).items() if n != "head.weight"}
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=0.1)
    rate, batches = optim.cosine_schedule(1e-2, steps, steps // 10), example.batches(TEXT, 12)
    for step in range(steps):
        ids = to_torch(next(batches))
        loss = F.cross_entropy(torch_logits(weights, ids[:, :-1]).mT, ids[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.step()
        yield loss.item()


@pytest.fixture
def forwards(monkeypatch):
    """Grows each time the model's Python runs."""
    runs, forward = [], example.GPT.forward
    monkeypatch.setattr(example.GPT, "forward", lambda *args: runs.append(None) or forward(*args))
    return runs


def test_its_losses_follow_pytorchs_and_it_writes_as_without_a_cache(device, forwards, monkeypatch):
    if device == "cpu":  # which must take each step as one native call
        monkeypatch.delattr("tensorproof.kernels.capturing.function.step_by_step")
    model = small_model()
    wanted = list(torch_losses(model.state_dict(), 20))

    losses = list(example.train(model, TEXT, 20))
    written = example.write(model, b"the ", temperature=1e-4)

    assert losses == pytest.approx(wanted, rel=1e-5)
    assert losses[-1] < 0.8 * losses[0]
    assert len(forwards) == 3  # the training step, the prompt, and one token
    ids = tp.asarray([list(written)])
    assert_close(model(ids), torch_logits(to_torch(model.state_dict()), to_torch(ids)), 1e-5)
    assert model(ids)[0, 3:-1].argmax(-1).tolist() == list(written[4:])


def test_the_script_trains_saves_loads_and_writes(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_bytes(TEXT)
    options = [
        "--steps",
        "2",
        "--device",
        "numpy",
        "--out",
        str(out := tmp_path / "weights"),
    ]
    monkeypatch.setattr(sys, "argv", [str(PATH), str(text), *options])

    names = runpy.run_path(str(PATH), run_name="__main__")

    assert re.match(r"step 2: loss \d\.\d+\nthe quic.", capsys.readouterr().out, re.DOTALL)
    assert names["loaded"].head.weight.device == "numpy"
    assert_close([tp.load(out), names["loaded"].state_dict()], [names["model"].state_dict()] * 2, 0)


def test_it_is_short_and_uses_public_names_alone():
    source = PATH.read_text()
    nodes = list(ast.walk(ast.parse(source)))

    assert len(source.splitlines()) < 120
    assert not re.search(r"\._|tensorproof\.", source)
    for name, package in (("tp", tp), ("nn", nn), ("optim", optim)):
        used = {
            n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == name
        }
        assert used <= set(package.__all__)


def test_the_tutorial_quotes_the_file():
    page = next(ROOT.glob("docs/**/tutorial.md")).read_text()
    quoted = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    lines = {line.strip() for line in PATH.read_text().splitlines()}

    assert quoted
    assert [line for line in "".join(quoted).splitlines() if line.strip() not in lines] == []
