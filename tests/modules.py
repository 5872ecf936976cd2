"""What the tests of `nn` and `optim` share: small modules, and ways to PyTorch and back."""

import numpy as np
import pytest

import tensorproof as tp
from tensorproof import nn, optim
from tensorproof.kernels.devices import why_unusable


@pytest.fixture(params=["cpu", "numpy", "mlx-cpu"])
def device(request):
    """One of each back end, as the default device."""
    if reason := why_unusable(request.param):
        pytest.skip(reason)
    with tp.default_device(request.param):
        yield request.param


def noise(*shape, seed=0, dtype="float32"):
    return tp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def some_ids(*shape, seed=0, below=24):
    return tp.asarray(np.random.default_rng(seed).integers(below, size=shape))


def to_torch(tree):
    import torch

    return tp.tree.map(lambda x: torch.from_dlpack(x.to("cpu"), copy=True), tree)


def _arrays(tree):
    def array(x):
        return np.asarray(x.detach() if hasattr(x, "detach") else x)

    return {name: array(x) for name, x in tp.tree.flatten(tree).items()}


def assert_close(got, wanted, tolerance=2e-6):
    """Of two trees. The tolerance is a share of each tensor's largest element."""
    got, wanted = _arrays(got), _arrays(wanted)
    assert got.keys() == wanted.keys()
    assert got
    for name, x in wanted.items():
        assert (got[name].shape, got[name].dtype) == (x.shape, x.dtype), name
        ours, x = got[name].astype(np.float64), x.astype(np.float64)
        limit = tolerance * np.abs(x).max(initial=0)
        np.testing.assert_allclose(ours, x, 0, limit, equal_nan=False, err_msg=name)


def assert_same(got, wanted):
    assert_close(got, wanted, 0)


def differ(these, those):
    these, those = _arrays(these), _arrays(those)
    return any(not np.array_equal(x, those[name]) for name, x in these.items())


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        self.norm, self.drop = nn.RMSNorm(16), nn.Dropout(dropout)
        self.attention = nn.Attention(16, 2, 1, rotary=nn.RotaryEmbedding(8))
        self.mlp = nn.GatedMLP(16, 32)

    def forward(self, x, cache=None):
        x = x + self.drop(self.attention(self.norm(x), cache))
        return x + self.mlp(x)


class Tiny(nn.Module):
    """A language model of 24 tokens, with a tied head."""

    def __init__(self, dropout=0.0, layers=1, seed=0):
        nn.seed(seed)
        self.embed = nn.Embedding(24, 16)
        self.layers = [Block(dropout) for _ in range(layers)]
        self.head = nn.Linear(16, 24, bias=False)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, ids, cache=None):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, cache)
        return self.head(x)

    def loss(self, ids):
        return tp.cross_entropy(self(ids[:, :-1]), ids[:, 1:])


def mlp(dropout=0.0, seed=0):
    nn.seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Dropout(dropout), nn.Linear(6, 3))


def whole_step(dropout=0.25):
    """A model, its optimizer and scaler, and a step with all that training has, not captured."""
    model, scaler = mlp(dropout), optim.GradScaler(2.0**10, growth_interval=2)
    optimizer = optim.AdamW(model, lr=optim.cosine_schedule(0.05, 8, warmup=2))
    loss_and_grads = scaler.value_and_grad(model, lambda x: model(x).square().mean())

    def step(x):
        loss, grads = loss_and_grads(x)
        grads, norm = optim.clip_grad_norm(grads, 0.1)
        return loss, norm, scaler.step(optimizer, grads)

    return model, optimizer, scaler, step
