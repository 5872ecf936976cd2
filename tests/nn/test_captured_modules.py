"""A captured function notices each change to a module, and is replayed between the changes."""

import sys
from types import SimpleNamespace

import pytest
from captures import counted
from modules import assert_same, differ, mlp, noise

import tensorproof as tp
from tensorproof import nn, optim

GAIN = 1.0


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        nn.seed(0)
        self.layers = [nn.Linear(16, 16), nn.Dropout(0.25)]
        self.extra, self.config, self.table = [], SimpleNamespace(scale=1.0), tp.ones(16)
        self.mlp = nn.GatedMLP(16, 16, activation=lambda x: x * self.config.scale)

    def forward(self, x):
        for layer in [*self.layers, *self.extra]:
            x = layer(x)
        return self.mlp(x) * self.table * GAIN + self.shift


CHANGES = {
    "eval": lambda net, _: net.eval(),
    "dropout": lambda net, _: setattr(net.layers[1], "p", 0.5),
    "dtype": lambda net, _: net.mlp.to("bf16"),
    "entry": lambda net, _: net.layers.__setitem__(0, nn.Linear(16, 16)),
    "appended": lambda net, _: net.extra.append(nn.Linear(16, 16)),
    "submodule": lambda net, _: setattr(net.mlp, "up_proj", nn.Linear(16, 16)),
    "parameter": lambda net, _: setattr(net.layers[0], "bias", nn.Parameter(tp.ones(16))),
    "tie": lambda net, _: setattr(net.mlp.up_proj, "weight", net.layers[0].weight),
    "assign": lambda net, _: net.layers[0].bias.assign(tp.ones(16)),
    "load": lambda net, _: net.load_state_dict(tp.tree.map(tp.negative, net.state_dict())),
    "tensor": lambda net, _: setattr(net, "table", net.table * 2),
    "config": lambda net, _: setattr(net.config, "scale", 2.0),
    "own-forward": lambda net, _: setattr(net.mlp, "forward", tp.tanh),
    "precision": lambda net, _: nn.mixed_precision(net, "bf16"),
    "quantize": lambda net, _: nn.quantize(net),
    "global": lambda _, patch: patch.setitem(Net.forward.__globals__, "GAIN", 2.0),
    "class": lambda _, patch: patch.setattr(Net, "shift", 1.0),
}
WAYS = {
    "closure": lambda net, wrap: wrap(lambda x: net(x)),
    "argument": lambda net, wrap: (lambda f: lambda x: f(net, x))(wrap(lambda m, x: m(x))),
    # No name in the captured code leads to the module.
    "unnamed": lambda net, wrap: wrap(lambda x: sys._net(x)),
    "gradient": lambda net, wrap: wrap(nn.value_and_grad(net, lambda x: net(x).mean())),
}


def results_around(change, way, wrap, *, repeats=3):
    with pytest.MonkeyPatch.context() as patch:
        net, x = Net(), noise(4, 16)
        patch.setattr(sys, "_net", net, raising=False)
        call = WAYS[way](net, wrap)
        results = [call(x) for _ in range(repeats)]
        change(net, patch)
        return results + [call(x) for _ in range(repeats)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_replays_go_on(change, way):
    counts = []

    def capture(fn):
        captured, runs = counted(fn)
        counts.append(runs)
        return captured

    replayed = results_around(CHANGES[change], way, capture)

    assert_same(replayed, results_around(CHANGES[change], way, lambda fn: fn))
    unchanged = results_around(lambda *_: None, way, lambda fn: fn)
    assert differ(*(tp.tree.leaves(results[-1])[0] for results in (replayed, unchanged)))
    # A gradient's first call gives the parameters memory of their own, and is recorded again.
    assert len(counts[0]) <= (4 if way == "gradient" else 2)


def test_freezing_changes_which_gradients_a_replay_gives():
    model, x = mlp(), noise(2, 4)
    step = tp.capture(nn.value_and_grad(model, lambda x: model(x).sum()))

    for _ in range(3):
        assert len(step(x)[1]) == 4
    model[0].freeze()

    assert list(step(x)[1]) == ["3.weight", "3.bias"]


def test_a_captured_module_sees_its_training():
    model, x = mlp(), noise(2, 4)
    forward = tp.capture(model)

    for _ in range(3):
        assert_same([forward(x), forward(x)], [model(x)] * 2)
        optim.SGD(model, lr=1).update(nn.value_and_grad(model, lambda: model(x).sum())()[1])


def test_a_buffer_is_carried_from_replay_to_replay():
    class Mean(nn.Module):
        def __init__(self):
            self.mean = nn.Buffer(tp.zeros(()))

        def forward(self, x):
            self.mean = 0.5 * self.mean + 0.5 * tp.stop_gradient(x)
            return x - self.mean

    step, runs = counted(Mean())

    assert [step(tp.asarray(16.0)).item() for _ in range(4)] == [8, 4, 2, 1]
    assert len(runs) == 2


def test_a_module_cannot_be_made_inside():
    with pytest.raises(RuntimeError, match="make it before the first call"):
        tp.capture(lambda x: nn.Linear(2, 2)(x))(noise(2))


def test_a_module_that_keeps_a_result_or_a_count_is_never_stale():
    class Keeper(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.aux_loss = x * self.calls
            return x

    module = Keeper()
    step = tp.capture(lambda x: module(x) + module.aux_loss)

    assert [step(tp.asarray(10.0)).item() for _ in range(4)] == [20, 30, 40, 50]
