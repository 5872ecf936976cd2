"""A call that comes again may skip its ops, and nobody must be able to tell."""

import gc

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.kernels.op import Op
from tensorproof.kernels.plan import intercept

VIEWS = """x[2]; x[-1]; x[1:3]; x[::-2, 1]; x[..., None, 4:0:-1]; x[1, 2, 3]; x[2:2]; x.T; x.mT
    x.reshape(4, -1); x.reshape([-1]); tp.bitcast(x, "int32"); tp.broadcast_to(x, (2, 4, 3, 5))
    tp.squeeze(x[:1]); tp.expand_dims(x, axis=1); tp.slice(x, 1, axis=2); tp.flip(x)
    tp.moveaxis(x, 0, -1); tp.swapaxes(x, 0, 1); tp.split(x, [1, 3]); tp.unstack(x, 1)"""
OTHERS = """tp.stack([x, y], 1); tp.concat((y, x, y)); tp.roll(x, 2); tp.roll(x, 0, 1)
    tp.repeat(x, 2, 1); tp.repeat(x, [1, 0, 2], 1); tp.tile(x, (2, 1)); tp.pad(x, 1, "reflect")
    tp.pad(x, (1, 2), constant_values=-0.0); tp.clip(x, -0.5, y); tp.clip(min=y, x=x)
    tp.reciprocal(x); tp.slice_update(x, y[:1], 2); tp.take(x, tp.argmax(y, 0)); tp.zeros_like(x)
    tp.one_hot(tp.argmax(x, 0), 4); tp.eye(3, 4, 1); tp.arange(1, 9, 2); tp.linspace(0, 1, 5)"""


def calls(text):
    return [call.strip() for line in text.splitlines() for call in line.split(";")]


def by_ops(call):
    with intercept(lambda plan, arguments, proceed: proceed()):
        return call()


def facts(made):
    parts = made if isinstance(made, tuple) else (made,)
    return [(part._spec, part.numpy().tobytes()) for part in parts]


def operand(seed, strided=False):
    values = np.random.default_rng(seed).standard_normal((5, 3, 8) if strided else (4, 3, 5))
    x = tp.asarray(values, "float32", "cpu")
    return x.T[::-2] if strided else x


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("call", calls(VIEWS) + calls(OTHERS))
def test_a_repeated_call_gives_what_its_ops_give(call, strided):
    for turn in range(5):
        x = operand(turn, strided)
        # While the call is learnt, one tensor stands for both operands.
        names = {"tp": tp, "x": x, "y": x if turn < 2 else operand(9 + turn, strided)}
        assert facts(eval(call, names)) == facts(by_ops(lambda names=names: eval(call, names)))


@pytest.mark.parametrize(
    "call", ["x[2]", "x[1:, 0]", "tp.unstack(x)", "tp.tile(x, 2)", "tp.stack([x, x])"]
)
def test_a_repeated_call_runs_no_op(call, monkeypatch):
    names = {"tp": tp, "x": operand(0)}
    _, wanted = eval(call, names), facts(eval(call, names))
    monkeypatch.delattr(Op, "apply")
    monkeypatch.delattr("tensorproof.kernels.plan.Plan.execute")
    made = eval(call, names)
    monkeypatch.undo()
    assert facts(made) == wanted


@pytest.mark.parametrize(
    ("good", "bad", "error"),
    [
        ("x[1]", "x[True]", TypeError),
        ("x[1]", "x[4]", IndexError),
        ("x[1]", "x[-5]", IndexError),
        ("x[1:, 1]", "x[1:, 1.0]", TypeError),
        ("x[1:]", "x[1.0:]", TypeError),
        ("x.reshape(1, 60)", "x.reshape(True, 60)", TypeError),
        ("tp.flip(x, axis=1)", "tp.flip(x, axis=1.0)", TypeError),
        ("tp.zeros((1, 2))", "tp.zeros((1, 2.0))", TypeError),
        ("tp.roll(x, 1)", "tp.roll(x, True)", TypeError),
    ],
)
def test_a_known_call_excuses_no_mistake(good, bad, error):
    names = {"tp": tp, "x": operand(0)}
    for _ in range(3):
        eval(good, names)
    with pytest.raises(error):
        eval(bad, names)


def test_equal_numbers_of_other_kinds_are_other_calls():
    for value, dtype in [(0, "int64"), (False, "bool"), (0.0, "float32"), (-0.0, "float32")] * 4:
        assert tp.full(2, value).numpy().tobytes() == np.full(2, value, dtype).tobytes()


def test_a_bad_index_in_a_repeated_call_names_its_op():
    for _ in range(3):
        tp.take(operand(0), tp.asarray([59]))
    with pytest.raises(IndexError, match=r"take: 60 in `indices`"):
        tp.take(operand(0), tp.asarray([60]))


def test_the_default_device_is_part_of_a_call():
    for device in ["cpu"] * 3 + ["numpy"] * 3:
        with tp.default_device(device):
            assert tp.ones(3).device == device


@pytest.mark.parametrize("call", ["x[1]", "x[:1]", "x.T", "tp.unstack(x)[1]", "tp.tile(x, 1)"])
def test_a_repeated_view_ends_with_its_variables_value(call):
    variable = tp.Variable(operand(0))
    names = {"tp": tp, "x": variable.value}
    *_, view = (eval(call, names) for _ in range(4))
    variable.assign(operand(1))
    for use in (view.numpy, lambda: eval(call, names)):
        with pytest.raises(RuntimeError, match="has been written since"):
            use()


def test_a_repeated_view_keeps_its_memory_alive():
    rows = [tp.full((300, 40), float(n))[7] for n in range(6)]
    gc.collect()
    assert [row.tolist() for row in rows] == [[float(n)] * 40 for n in range(6)]


def test_gradients_pass_through_known_calls():
    def loss(x):
        return tp.tile(x[1], 2).sum()

    for _ in range(3):
        loss(operand(0))
    _, gradient = tp.value_and_grad(loss)(operand(0))
    assert gradient.sum((1, 2)).tolist() == [0, 30, 0, 0]


WITH_AN_INTEGER = """tp.zeros(n); tp.ones((n, 2)); tp.zeros(pair); tp.eye(n); tp.linspace(0, 1, n)
    tp.roll(x, n); tp.roll(x, pair, (0, 1)); tp.pad(x, n); tp.tile(x, n); tp.repeat(x, n)
    tp.stack([x, x], n); tp.concat([x, x], axis=n); tp.one_hot(i, n); tp.take(x, i, n)"""


@pytest.mark.parametrize("call", calls(WITH_AN_INTEGER))
def test_a_tensor_that_stands_for_an_integer_is_read_each_time(call):
    names = {"tp": tp, "x": operand(0), "i": tp.asarray([0, 0])}
    for n in (1, 1, 1, 2):
        got = eval(call, names, {"n": tp.asarray(n), "pair": tp.asarray([n, 3])})
        assert facts(got) == facts(eval(call, names, {"n": n, "pair": [n, 3]}))
