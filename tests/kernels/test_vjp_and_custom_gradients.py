import numpy as np
import pytest
import torch
from captures import counted
from modules import assert_close, assert_same, device, noise, to_torch

import tensorproof as tp
from tensorproof import nn

__all__ = ["device"]


def grad(fn):
    return lambda *args: tp.value_and_grad(fn)(*args)[1]


def test_vjp_of_several_outputs_is_pytorchs_and_can_be_taken_again(device):
    def fn(a, b):
        product = a @ b
        return product.tanh(), product, product, a

    primals = noise(2, 3), noise(3, 3, seed=1)

    outputs, pullback = tp.vjp(fn, *primals)

    for seed in (2, 6):
        cotangents = tuple(noise(2, 3, seed=seed + n) for n in range(4))
        wanted = torch.autograd.functional.vjp(fn, to_torch(primals), to_torch(cotangents))
        assert_close((outputs, pullback(cotangents)), wanted)


def test_vjp_takes_trees_and_none_for_zeros():
    x = noise(3)
    _, pullback = tp.vjp(
        lambda p: {"y": p["a"] * 2, "z": p["b"], "n": x.argmax()}, {"a": x, "b": x}
    )

    (gradients,) = pullback({"y": x, "z": None, "n": None})

    assert_same(gradients, {"a": x * 2, "b": tp.zeros(3)})
    with pytest.raises(ValueError, match=r"vjp: .*cotangents\['y'\]"):
        pullback({"y": noise(2), "z": None, "n": None})
    with pytest.raises(ValueError, match="only one has 'z'"):
        pullback({"y": x, "n": None})


def test_a_gradient_passes_through_a_pullback():
    x = noise(3)

    second = grad(lambda x: tp.vjp(tp.sin, x)[1](x)[0].sum())(x)

    assert_close(second, tp.cos(x) - x * tp.sin(x))


def test_a_variable_is_followed_wherever_it_is_read():
    v = tp.Variable(noise(3))

    assert_close(grad(lambda w: (w * v + v.value).sum())(v), 2 * v + 1)


def test_a_pullback_refuses_a_variable_that_has_changed():
    v = tp.Variable(noise(3))
    _, pullback = tp.vjp(lambda w: w * w, v)
    v.assign(tp.ones(3))

    with pytest.raises(RuntimeError, match="written since"):
        pullback(tp.ones(3))


def test_a_custom_gradient_replaces_the_functions_own(device):
    rounded = tp.custom_gradient(lambda g, y, x: g)(tp.round)
    x = noise(4) * 3

    value, gradient = tp.value_and_grad(lambda x: (rounded(x) * x).sum())(x)

    assert_close([value, gradient], [(x.round() * x).sum(), x.round() + x])


def test_a_custom_gradient_with_several_arguments_and_outputs():
    def backward(cotangents, outputs, a, b, count, *, gain):
        assert cotangents[2] is None
        return cotangents[0] * gain + cotangents[1], None, None

    @tp.custom_gradient(backward)
    def fn(a, b, count, *, gain):
        return tp.asarray(np.sin(a.numpy())), a * b * count, a.argmax()

    x = noise(3)

    gradients = grad(lambda p: fn(*p, 2, gain=5.0)[0].sum())((x, x))

    assert_same(gradients, (tp.full(3, 5.0), tp.zeros(3)))
    with pytest.raises(TypeError, match="`gain` unless it is passed by position"):
        grad(lambda x: fn(x, x, 2, gain=x)[0].sum())(x)


def test_parameters_that_it_closes_over_get_their_own_gradients():
    layer, x = nn.Linear(3, 3), noise(2, 3)
    reversing = tp.custom_gradient(lambda g, y, x: -g)(layer)

    def gradients(fn):
        return grad(lambda p: (fn(p[0]) ** 2).sum())((x, layer.trainable_parameters()))

    assert_close(gradients(reversing), (-2 * layer(x), gradients(layer)[1]))


def test_custom_gradients_nest_and_have_second_derivatives():
    exp = tp.custom_gradient(lambda g, y, x: 2 * g * y)(tp.exp)
    outer = tp.custom_gradient(lambda g, y, x: 3 * g)(lambda x: exp(x))
    x = noise()

    assert_close(grad(grad(exp))(x), 4 * tp.exp(x))
    assert grad(outer)(x).item() == 3


def test_a_second_derivative_that_would_lose_a_term_is_refused():
    def of_weight(x):
        return grad(lambda w: tp.custom_gradient(lambda g, y, x: g * w)(lambda x: x * w)(x))(
            noise()
        )

    with pytest.raises(TypeError, match="pass the parameters that it uses as arguments"):
        grad(of_weight)(noise())


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda g, y, a, b: g, "for each of the 2 positional arguments"),
        (lambda g, y, a, b: (g, g[:1]), r"gradient\[1\]"),
    ],
)
def test_a_wrong_backward_function_is_named(backward, words):
    fn = tp.custom_gradient(backward)(tp.add)

    with pytest.raises((TypeError, ValueError), match=f"add: .*{words}"):
        grad(lambda x: fn(x, x).sum())(noise(2))


def test_a_capture_notices_what_the_backward_function_reads():
    gain = 2.0
    scaled = tp.custom_gradient(lambda g, y, x: g * gain)(tp.abs)
    step, runs = counted(grad(scaled))

    before = [step(noise()).item() for _ in range(2)]
    gain = 3.0

    assert (before, step(noise()).item(), len(runs)) == ([2, 2], 3, 2)
