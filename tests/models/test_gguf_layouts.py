"""Each way in which a family can say that llama.cpp stores a tensor, read and written."""

import gguf
import numpy as np
import pytest
from models.gguf_files import TYPES, random_tensor, write

from tensorproof import kernels as tp
from tensorproof import models, nn
from tensorproof.models import families
from tensorproof.models.families.gguf import MINUS_EXP, PLUS_ONE, Gguf, Stored, swapped

WIDTH = 768


class Odd(nn.Module):
    vocab_size, context = 8, 16

    def __init__(self, config):
        self.embed, self.norm = nn.Embedding(8, 32), nn.RMSNorm(32)
        self.out = nn.Linear(WIDTH, 5, bias=False)
        self.both = nn.ExpertLinear(3, 32, 8)
        self.log = nn.Parameter(tp.zeros(6))
        self.kernel = nn.Parameter(tp.zeros((8, 1, 4)))

    def forward(self, ids):
        return self.embed(ids) @ self.embed.weight.T


NAMES = {
    "embed": "token_embd",
    "norm": Stored("output_norm", values=PLUS_ONE),
    "out": Stored("ssm_out", columns=lambda module: swapped(2, 3, 128)),
    "both": Stored(("ffn_gate_exps", "ffn_up_exps"), interleaved=True),
    "log": Stored("ssm_a", rows=lambda module: swapped(2, 3), values=MINUS_EXP),
    "kernel": Stored("conv.weight", rows=lambda module: swapped(2, 3, after=2), squeezed=True),
}
METADATA = {"general.architecture": "odd"}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    family = models.Family("odd", Odd, gguf=Gguf("odd", lambda options: {}, NAMES))
    monkeypatch.setitem(families._registered, "odd", family)


def tensors_of(out="F32", gate="F32", up="F32"):
    random = np.random.default_rng(0)
    shapes = {"token_embd.weight": (8, 32), "output_norm.weight": (32,), "conv.weight": (8, 4)}
    shapes |= {f"ffn_{part}_exps.bias": (3, 4) for part in ("gate", "up")}
    return {name: random_tensor(random, shape, "F32") for name, shape in shapes.items()} | {
        "ssm_a": (np.float32([-1, -2, -3, -4, -5, -6]).view(np.uint8), TYPES.F32),
        "ssm_out.weight": random_tensor(random, (5, WIDTH), out),
        "ffn_gate_exps.weight": random_tensor(random, (3, 4, 32), gate),
        "ffn_up_exps.weight": random_tensor(random, (3, 4, 32), up),
    }


def expected_of(tensors):
    file = {name: gguf.dequantize(*tensor) for name, tensor in tensors.items()}
    heads = np.split(file["ssm_out.weight"], 6, 1)
    both = {
        f"both.{kind}": np.stack([file[f"ffn_{part}_exps.{kind}"] for part in ("gate", "up")], 2)
        for kind in ("weight", "bias")
    }
    return {
        "norm.weight": file["output_norm.weight"] - 1,
        "out.weight": np.hstack([heads[i] for i in (0, 2, 4, 1, 3, 5)]),
        "both.weight": both["both.weight"].reshape(3, 8, 32),
        "both.bias": both["both.bias"].reshape(3, 8),
        "log": np.float32(np.log([1, 3, 5, 2, 4, 6])),
        "kernel": file["conv.weight"][[0, 1, 2, 4, 6, 3, 5, 7], None],
    }


@pytest.mark.parametrize(
    ("kinds", "in_codes"),
    [
        ("F32 F16 F16", ""),
        ("Q8_0 MXFP4 MXFP4", "out both"),
        ("Q4_K Q4_1 Q4_1", "out both"),  # Its blocks of 256 are cut by the order of the heads.
        ("Q6_K Q4_0 Q8_0", "out"),
        ("Q3_K Q5_0 Q5_0", "out both"),
        ("IQ2_S F32 Q4_0", ""),
    ],
)
def test_a_file_is_read_and_written_again(tmp_path, kinds, in_codes):
    tensors = tensors_of(*kinds.split())
    model = models.load(write(tmp_path / "in.gguf", METADATA, tensors))
    parameters = dict(model.named_parameters())
    for name, expected in expected_of(tensors).items():
        np.testing.assert_array_equal(tp.cast(parameters[name], tp.float32).numpy(), expected, name)
    assert [
        n for n in ("out", "both") if parameters[f"{n}.weight"].is_quantized
    ] == in_codes.split()

    model.save(tmp_path / "out.gguf")
    written = {t.name: t for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    assert written.keys() == tensors.keys()
    for name, tensor in written.items():
        found = gguf.dequantize(tensor.data, tensor.tensor_type)
        is_changed = name in ("ssm_a", "output_norm.weight")
        np.testing.assert_allclose(found, gguf.dequantize(*tensors[name]), 0, 1e-6 * is_changed)


def test_gate_and_up_may_be_one_stack(tmp_path):
    tensors = tensors_of(gate="Q4_0", up="Q4_0")
    expected = expected_of(tensors)["both.weight"]
    halves = [tensors.pop(f"ffn_{part}_exps.weight")[0] for part in ("gate", "up")]
    tensors["ffn_gate_up_exps.weight"] = np.concatenate(halves, 1), TYPES.Q4_0
    found = models.load(write(tmp_path / "in.gguf", METADATA, tensors)).module.both.weight
    np.testing.assert_array_equal(tp.cast(found, tp.float32).numpy(), expected)


def test_a_number_that_no_parameter_could_give_is_refused(tmp_path):
    tensors = tensors_of() | {"ssm_a": (np.ones(6, np.float32).view(np.uint8), TYPES.F32)}
    with pytest.raises(ValueError, match="ssm_a holds a number out of range"):
        models.load(write(tmp_path / "in.gguf", METADATA, tensors))
