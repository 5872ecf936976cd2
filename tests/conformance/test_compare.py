"""`conformance.compare`."""

import runpy
from dataclasses import dataclass
from functools import reduce
from math import inf

import flawed_devices
import numpy as np
import pytest

import tensorproof as tp
from tensorproof import nn, optim
from tensorproof.conformance import compare
from tensorproof.conformance.comparison.faults import OpFault
from tensorproof.conformance.comparison.layouts import copied_to
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.matrix.actual import ActualCall, Ruling, inspect
from tensorproof.conformance.matrix.actual_references import contract_name
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.matrix.selection import select
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.op import OPS
from tensorproof.models import load

SOUND = ("cpu", "numpy")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 8)).astype(np.float32)
IDS = RNG.integers(0, 11, (2, 6))


@pytest.fixture(autouse=True, scope="module")
def _flawed():
    with flawed_devices.registered():
        yield


class Block(nn.Module):
    def __init__(self):
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        h = tp.silu(self.up(x))
        gate = tp.softmax(tp.tanh(h.mT).mT)
        return x + self.down(gate * h) + tp.sum(h[..., ::2], axis=-1, keepdims=True)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        self.embed, self.drop = nn.Embedding(11, 8), nn.Dropout(dropout)
        self.blocks = [Block(), Block()]

    def forward(self, ids):
        x = reduce(lambda x, block: block(x), self.blocks, self.drop(self.embed(ids)))
        return x @ self.embed.weight.T


def net(dropout=0.0, device="cpu"):
    nn.seed(0)
    with tp.default_device(device):
        return Net(dropout)


def training(model):
    optimizer = optim.AdamW(model, lr=0.01)
    with_gradients = nn.value_and_grad(model, lambda ids: tp.cross_entropy(model(ids), ids))

    @tp.capture
    def step(ids):
        loss, gradients = with_gradients(ids)
        optimizer.update(gradients)
        return loss, gradients

    return step


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("flaw", "op", "layers", "code"),
    [
        ("exp", "exp", ("blocks.0",), "tp.silu"),
        ("matmul", "matmul", ("blocks.0.up",), "self.up(x)"),
        ("strides", "tanh", ("blocks.0",), "tp.tanh"),
        ("slice", "slice", ("blocks.0",), "::2"),
        ("sum", "sum", ("blocks.0",), "tp.softmax"),
        ("gradient", "silu_backward", ("blocks.1", "gradient of silu"), "with_gradients"),
        ("raises", "exp", ("blocks.0",), "tp.silu"),
        ("builder", "exp", ("blocks.0",), "tp.silu"),
        ("missing", "exp", ("blocks.0",), "tp.silu"),
    ],
)
def test_a_flawed_op_is_named_with_its_place(flaw, op, layers, code, order):
    result = compare(training(net()), IDS, devices=("cpu", f"flawed:{flaw}")[::order])
    (fault,) = result.faults
    assert not result
    assert (fault.device, fault.op, fault.layers) == (f"flawed:{flaw}", op, layers)
    assert fault.source.file == __file__
    assert code in fault.source.code
    assert repr(result).startswith(f"{op} ")
    assert "On cpu, " in repr(result)
    assert select(ops=[fault.command.split()[5]], dtypes=[fault.command.split()[7]])


def test_the_earlier_of_two_faults_comes_first():
    result = compare(net(), IDS, devices=("flawed:slice", "flawed:matmul"))
    assert [fault.op for fault in result.faults] == ["matmul", "slice"]
    assert "`b` float32[8, 16] with strides [1, 8]" in repr(result.fault)
    assert f"{result.fault.error_ratio:.3g} times its bound" in repr(result)


def test_a_training_step_is_sound_and_leaves_all_as_it_was(device):
    model, untouched = net(0.2), net(0.2)
    step, ids = training(model), tp.asarray(IDS)
    held = model.embed.weight.value
    result = compare(step, ids, devices=(device, "cpu"))
    assert result.ok
    assert result.agree
    assert {"adamw", "random.bits", "slice_update"} <= set(result.runs[0].judged)
    assert not result.runs[0].not_judged
    assert np.array_equal(held, untouched.embed.weight)
    other = training(untouched)
    losses = [(step(ids)[0].item(), other(ids)[0].item()) for _ in range(3)]
    assert all(ours == theirs for ours, theirs in losses)
    assert result.runs[1].outputs["output[0]"] == losses[0][0]


def test_an_update_alone_follows_its_parameters():
    model = net()
    gradients = {name: np.ones(p.shape, np.float32) for name, p in model.named_parameters()}
    result = compare(optim.AdamW(model).update, gradients, devices=("numpy", "cpu"))
    assert [run.judged["adamw"] for run in result.runs] == [len(gradients)] * 2
    assert np.array_equal(model.embed.weight, net().embed.weight)


def test_what_a_function_sets_or_draws_is_put_back():
    model = net(0.5)
    model.log = []
    weight = model.embed.weight._source

    def meddle(x):
        model.eval().freeze().to(tp.float16)
        model.log.append(1)
        return nn.Linear(8, 8)(x) + np.random.rand()

    nn.seed(3)
    assert compare(meddle, X, devices=SOUND).agree
    assert all(part.training for part in model.modules())
    assert all(p.requires_grad and p.dtype is tp.float32 for p in model.parameters())
    assert (model.log, model.embed.weight._source) == ([], weight)
    after = nn.Linear(8, 8).weight
    nn.seed(3)
    assert np.array_equal(after, nn.Linear(8, 8).weight)


def test_a_kernel_that_writes_to_its_operand_spares_the_users():
    x = tp.asarray(X, device="flawed:in_place")
    assert "changed its operand" in compare(tp.negative, x, devices=(x.device, "cpu")).fault.reason
    assert np.array_equal(x, X)


@dataclass
class Pair:
    first: object
    second: object


def test_inputs_and_outputs_of_any_form():
    seen = []

    def fn(tree, pair, *, power, name):
        seen.append(pair.first.device)
        y = tree["x"][0] ** power + pair.first + tp.ones(8)
        return {"pair": Pair(y, y.numpy()), "plain": [tp.max(y).item(), name, None]}

    inputs = {"x": [X]}, Pair(tp.asarray(X), 1)
    result = compare(fn, *inputs, devices=("numpy", "cpu"), power=2, name="a")
    assert (result.ok, result.agree, seen) == (True, True, ["numpy", "cpu"])
    outputs = result.runs[0].outputs
    assert [d.name for d in result.differences] == list(outputs)
    np.testing.assert_allclose(outputs["output['pair'].first"], X**2 + X + 1, 1e-6)
    assert outputs["output['plain'][1]"] == "a"


@pytest.mark.parametrize("home", ["cpu", "numpy", "flawed:exp"])
def test_tensors_that_it_closes_over_may_lie_anywhere(home):
    weight = tp.asarray(X, device=home).T
    result = compare(lambda x: tp.exp(x @ weight), X, devices=("cpu", "flawed:exp"))
    assert [(fault.device, fault.op) for fault in result.faults] == [("flawed:exp", "exp")]
    assert compare(lambda x: tp.exp(x @ weight), X, devices=SOUND).agree


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT,
        lambda x: x[:, ::-1, 1::3],
        lambda x: tp.permute(x[1:, :2, ::-2], (2, 0, 1)),
        lambda x: tp.broadcast_to(x[:, :1, 2], (2, 3, 5)),
        lambda x: tp.broadcast_to(x[0, 0, 0], (2, 3)),
        lambda x: x[::2, 1, :],
    ],
)
def test_a_copy_on_another_device_has_the_same_strides(view):
    x = view(tp.asarray(RNG.normal(size=(3, 4, 6))))
    twin = copied_to(x, "numpy")
    assert (twin.device, twin._spec.strides) == ("numpy", x._spec.strides)
    assert np.array_equal(twin, x)


def test_strides_that_no_dense_base_has_keep_their_values():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(9.0), 4)
    for x in (tp.asarray(windows, copy=False), tp.asarray(RNG.normal(size=(5, 7, 5)))[::2, ::3]):
        assert np.array_equal(copied_to(x, "numpy"), x)


def test_outputs_that_part_though_every_op_met_its_bound():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16, 300)).astype(np.float32)

    def residual(x):
        return tp.exp(x) * tp.exp(-x) - 1

    def winner(x):
        return tp.argmax(tp.exp(x) * tp.exp(-x), axis=1)

    def noisy(x):
        return x + tp.asarray(rng.normal(size=300), tp.float32)

    for fn, op, cause in (
        (residual, "subtract", "conditioning"),
        (winner, "argmax", "tie"),
        (noisy, "cast", "data"),
    ):
        result = compare(fn, x, devices=SOUND)
        assert (result.ok, result.agree) == (True, False)
        assert (result.parting.op, result.parting.cause) == (op, cause)
        assert result.parting.source.function == fn.__name__
        assert "The outputs part, though every op met its bound" in repr(result)


def test_an_error_that_only_the_worst_case_allows_is_pointed_out():
    result = compare(tp.sum, np.ones(10_000, np.float32), devices=("cpu", "flawed:leaning_sum"))
    assert result.ok
    assert [list(run.suspects) for run in result.runs] == [[], ["sum"]]
    assert result.runs[1].suspects["sum"] == pytest.approx(1e-4 / (129 * 2**-24), 0.01)
    assert "Suspect: sum on flawed:leaning_sum" in repr(result)


@pytest.mark.parametrize("depth", [3072, 16384])
def test_a_deep_product_in_tf32_is_suspected_and_not_called_ill_conditioned(depth):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(np.float32) for shape in ((8, depth), (depth, 32)))
    result = compare(lambda a, b: (a @ b) * 2, a, b, devices=("cpu", "flawed:deep_tf32"))
    assert list(result.suspects) == [("flawed:deep_tf32", "matmul")]
    assert (result.parting.op, result.parting.cause) == ("matmul", "suspect")
    assert not compare(tp.matmul, a, b, devices=SOUND).suspects
    assert not compare(tp.matmul, a, b, devices=["flawed:deep_tf32"] * 2).suspects


def test_the_distance_between_the_outputs():
    result = compare(tp.exp, X, devices=("flawed:exp", "numpy"))
    ours, theirs = (run.outputs["output"].astype(float) for run in result.runs)
    (difference,) = result.differences
    assert difference.largest == np.abs(ours - theirs).max() > 0
    relative = np.linalg.norm(ours - theirs) / np.linalg.norm(ours)
    assert difference.relative == pytest.approx(relative, 1e-3)
    assert compare(lambda x: tp.log(x * inf), X, devices=SOUND).agree
    assert compare(tp.softmax, X * 200, devices=("flawed:fused", "cpu")).differences[0].parts


@pytest.mark.parametrize(
    ("flaw", "fn"),
    [
        ("strides", lambda x: tp.tanh(x[:, ::-2].T)),
        ("gradient", tp.value_and_grad(lambda x: tp.sum(tp.silu(x)))),
        ("write", lambda x: tp.Variable(x).write(x[:1], 2)),
        ("slice", lambda x: x[::2]),
        ("raises", tp.exp),
    ],
)
def test_a_saved_script_fails_until_the_kernel_is_mended(flaw, fn, tmp_path, capsys):
    fault = compare(fn, X, devices=("cpu", f"flawed:{flaw}")).fault
    script = fault.save(tmp_path / "fault")
    with pytest.raises(SystemExit, match="True"):
        runpy.run_path(script)
    printed = capsys.readouterr().out
    assert fault.headline in printed
    assert fault.reason in printed
    script.write_text(script.read_text().replace(f"flawed:{flaw}", "cpu"))
    with pytest.raises(SystemExit, match="False"):
        runpy.run_path(script)
    with pytest.raises(FileExistsError):
        fault.save(tmp_path / "fault")


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_every_op_has_a_script_and_a_command(op, tmp_path, monkeypatch):
    contract = CONTRACTS[contract_name(op)]
    cell = next(cell for cell in contract.cells() if cell.check == "values")
    trial = Trial(cell, next(iter(contract.cases(cell))))
    judge = ActualCall.judge

    def condemn(actual, result):
        return Ruling("wrong", inf, "no") if actual.call.op == op else judge(actual, result)

    def work():
        trial.observe(DeviceSubject("numpy"))
        tp.Variable(x := tp.asarray(X, device="numpy")).assign(x)

    monkeypatch.setattr(ActualCall, "judge", condemn)
    fault = OpFault.of(inspect(work).fault)
    assert select(ops=[fault.command.split()[5]], dtypes=[fault.command.split()[7]])
    with pytest.raises(SystemExit, match="True"):
        runpy.run_path(fault.save(tmp_path))
    monkeypatch.undo()
    with pytest.raises(SystemExit, match="False"):
        runpy.run_path(tmp_path / "reproduce.py")


def test_a_device_that_changes_what_it_is_given(monkeypatch):
    backend = backend_for("flawed:exp")
    monkeypatch.setattr(backend, "from_numpy", lambda x: x.astype(np.float16).astype(x.dtype))
    result = compare(net(), IDS, devices=("cpu", "flawed:exp"))
    assert not result.ok
    assert "from_numpy or to_numpy changes the values" in repr(result)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (3, {}, TypeError, "needs a function or a module"),
        (tp.exp, {"devices": "cpu"}, ValueError, "two names"),
        (tp.exp, {"devices": ["cpu"]}, ValueError, "two names"),
        (tp.exp, {"devices": ["cpu", "nunpy"]}, ValueError, "did you mean 'numpy'"),
        (lambda x: x @ x, {}, ValueError, "matmul"),
        (lambda x: tp.take(x, tp.asarray([48])), {}, IndexError, "48 in `indices`"),
        (lambda x: 1, {}, ValueError, "ran no op"),
    ],
)
def test_bad_input(fn, options, error, message):
    with pytest.raises(error, match=message):
        compare(fn, X, **options)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_distilgpt2_raises_no_false_alarm(dtype, device):
    model = load("distilbert/distilgpt2", device="cpu", dtype=dtype)
    result = compare(model.module, np.array([model.encode("It was a")]), devices=(device, "cpu"))
    assert (result.ok, result.agree, result.runs[0].not_judged) == (True, True, {})
