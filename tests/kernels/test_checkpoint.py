"""Activation checkpointing changes the memory that is held, and no gradient."""

import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from captures import counted
from modules import Tiny, assert_close, assert_same, device, mlp, noise, some_ids

import tensorproof as tp
from tensorproof import nn, optim

__all__ = ["device"]


def grad(fn):
    return lambda *args: tp.value_and_grad(fn)(*args)[1]


def same_with_and_without(compute):
    assert_close(compute(tp.checkpoint), compute(lambda fn: fn), 5e-6)


def test_a_model_with_dropout_gets_the_same_gradients_step_after_step(device):
    def compute(checkpoint):
        model = Tiny(dropout=0.3, layers=2)
        optim.SGD(model)
        model.layers = [checkpoint(layer) for layer in (*model.layers, model.layers[0])]
        step, runs = counted(nn.value_and_grad(model, model.loss))
        results = [step(some_ids(2, 5)) for _ in range(3)]
        assert len(runs) == 1
        return results

    same_with_and_without(compute)


def test_checkpoints_nest_and_take_closed_over_tensors_and_several_outputs():
    def compute(checkpoint):
        drop = mlp(0.5)[2]
        doubled = tp.custom_gradient(lambda g, y, x: 2 * g)(tp.sin)

        def loss(x):
            near = x.tanh()
            inner = checkpoint(lambda y, *, gain: doubled(drop(y) * near) * gain)
            parts = checkpoint(
                lambda: {"a": drop(inner(x, gain=x)), "b": x, "c": near.exp(), "n": 1}
            )()
            return (parts["a"] * parts["b"] * near).sum()

        return [grad(loss)(noise(16)) for _ in range(2)]

    same_with_and_without(compute)


def test_second_derivatives_pass_through():
    def compute(checkpoint):
        model = mlp(0.25)
        derivative = grad(lambda x: checkpoint(model)(x).tanh().sum())
        return nn.value_and_grad(model, lambda x: (derivative(x) ** 2).sum())(noise(5, 4))

    same_with_and_without(compute)


def test_a_function_made_in_a_loop_runs_again_with_its_own_layer():
    def compute(checkpoint):
        nn.seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

        def loss(x):
            for gain, layer in enumerate(model, 1):
                x = checkpoint(lambda: layer(x).tanh() * gain)()  # noqa: B023
            return x.sum()

        return nn.value_and_grad(model, loss)(noise(2, 4))

    same_with_and_without(compute)


def test_a_buffer_is_written_once():
    calls = nn.Buffer(tp.ones(()))

    def fn(x):
        y = x * (calls + 0)
        calls.assign(calls + 1)
        return y

    assert (grad(tp.checkpoint(fn))(noise()).item(), calls.item()) == (1, 2)


def test_threads_checkpoint_their_own_models_at_once():
    def gradients(model):
        return nn.value_and_grad(model, tp.checkpoint(model.loss))(some_ids(2, 5))

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(gradients, [Tiny(0.3) for _ in range(3)]))

    assert_same(results, [gradients(Tiny(0.3))] * 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda held, x: held.model.eval(), "has changed since it ran"),
        (lambda held, x: held.gain.assign(tp.zeros(())), "has changed since it ran"),
        (lambda held, x: setattr(held, "x", x * 2), "used other tensors"),
    ],
)
def test_a_function_that_would_run_differently_is_refused(change, words):
    class Held:  # whose attributes are not put back as a dataclass's are
        model, gain = mlp(0.5), tp.Variable(tp.ones(()))

    held = Held()

    def loss(x):
        held.x = x
        y = tp.checkpoint(lambda: held.model(held.x) * held.gain)()
        change(held, x)
        return y.sum()

    with pytest.raises(RuntimeError, match=words):
        grad(loss)(noise(2, 4))


def test_a_tensor_that_leaves_by_another_way_has_no_gradient():
    kept = []

    def loss(x):
        return tp.checkpoint(lambda: kept.append(x * 2) or x)() + kept[0]

    with pytest.raises(TypeError, match="a tensor that its function does not return"):
        grad(loss)(noise())


def test_it_holds_less_memory():
    """On `numpy`, whose arrays tracemalloc sees."""
    x = noise(2**15).to("numpy")

    def block(x):
        for _ in range(8):
            x = tp.sin(x)
        return x

    def peak(layer):
        def loss(x):
            for _ in range(8):
                x = layer(x)
            return x.sum()

        grad(loss)(x)
        tracemalloc.start()
        try:
            grad(loss)(x)
            return tracemalloc.get_traced_memory()[1] / (4 * x.size)
        finally:
            tracemalloc.stop()

    # In activations: all 64, against the blocks' 8 inputs, one block's 8, and some temporaries.
    assert peak(block) >= 63
    assert peak(tp.checkpoint(block)) <= 24


def growing_argument(x, checkpoint):
    features = [x]
    for _ in range(2):
        features.append(checkpoint(lambda earlier: tp.sin(sum(earlier)))(features))
    return features[-1], features


def growing_enclosed_window(x, checkpoint):
    window = deque([x], maxlen=2)
    for _ in range(3):
        window.append(checkpoint(lambda: tp.sin(sum(window)))())
    return window[-1], window


def shrinking_argument(x, checkpoint):
    gains = [3.0, 2.0, 1.0]
    for _ in range(2):
        x = checkpoint(lambda x, gains: tp.sin(x * gains.pop()))(x, gains)
    return x, gains


def changing_options(x, checkpoint):
    options = {"layer": SimpleNamespace()}
    for gain in (1.0, 2.0):
        options["shift"] = options["layer"].gain = gain
        x = checkpoint(lambda x, o: tp.sin(x * o["layer"].gain + o["shift"]))(x, o=options)
    return x, options


def rebound_name_of_a_helper(x, checkpoint):
    def helper(x):
        return tp.sin(x * gain)

    for gain in (1.0, 2.0):  # noqa: B007
        x = checkpoint(partial(helper))(x)
    return x, ()


@pytest.mark.parametrize(
    "program",
    [
        growing_argument,
        growing_enclosed_window,
        shrinking_argument,
        changing_options,
        rebound_name_of_a_helper,
    ],
)
def test_the_second_run_finds_containers_as_they_were_and_leaves_them_as_they_are(program):
    def compute(checkpoint):
        kept = []

        def loss(x):
            y, container = program(x, checkpoint)
            kept.extend([container, len(container)])
            return y.sum()

        gradient = grad(loss)(noise(3))
        assert len(kept[0]) == kept[1]
        return gradient

    same_with_and_without(compute)
