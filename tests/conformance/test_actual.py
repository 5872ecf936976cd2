"""Judging each op of a running function on the inputs that it got."""

from functools import partial
from math import inf, nan, prod
from random import Random

import flawed_devices
import numpy as np
import pytest

import tensorproof as tp
from tensorproof.conformance.contracts import CONTRACTS, cross_entropy
from tensorproof.conformance.contracts.common.cases import Input
from tensorproof.conformance.matrix import actual_pieces, fuzzing
from tensorproof.conformance.matrix.actual import inspect
from tensorproof.conformance.matrix.actual_domains import INDEX_LIMITS
from tensorproof.conformance.matrix.actual_references import contract_name
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.kernels.op import OPS


@pytest.fixture(autouse=True, scope="module")
def _flawed():
    with flawed_devices.registered():
        yield


def values(device, *shape):
    return tp.asarray(np.random.default_rng(0).normal(size=shape), tp.float32, device)


def first_fault(work):
    return inspect(work).fault


def inspected(cell, case, device):
    trial, subject = Trial(cell, case), DeviceSubject(device)
    return inspect(lambda: trial.observe(subject))


def small(cases, most):
    return (c for c in cases if all(prod(x.shape) <= most for x in c.inputs.find(Input)))


def test_every_op_is_judged():
    judged = set(inspect(lambda: tp.Variable(values("numpy", 2)).assign(values("numpy", 2))).judged)
    assert judged >= {"slice_update", "contiguous"}
    for name in dict.fromkeys(map(contract_name, OPS)):
        contract = CONTRACTS[name]
        cells = [cell for cell in contract.cells() if cell.check == "values"]
        cell = next((cell for cell in cells if cell.dtype == "float32"), cells[0])
        found = inspected(cell, next(small(contract.cases(cell), 5000)), "numpy")
        assert (found.fault, found.not_judged) == (None, {}), name
        assert name in found.judged
    assert set(INDEX_LIMITS) == {name for name, op in OPS.items() if op.index}


@pytest.mark.slow
@pytest.mark.parametrize("op", CONTRACTS)
def test_no_case_of_the_matrix_is_blamed_on_a_sound_device(op, device):
    contract, rng = CONTRACTS[op], Random(0)
    cells = list(contract.cells())
    for cell in rng.sample(cells, min(len(cells), 12)):
        cases = list(small(contract.cases(cell), 2000))
        for case in rng.sample(cases, min(len(cases), 4)):
            assert inspected(cell, case, device).fault is None, case.id(cell)
    for cell in rng.choices(list(fuzzing.cells(op, fuzzing.CHECK)), k=6):
        case = fuzzing.case_named(cell, fuzzing.random_name(cell, rng))
        assert inspected(cell, case, device).fault is None, case.id(cell)


def written(x):
    tp.Variable(x).write(x[:1] * 2, 2)


@pytest.mark.parametrize(
    ("flaw", "work", "op", "inside", "status", "reason"),
    [
        ("exp", tp.softmax, "exp", ("softmax",), "wrong", "elements are wrong"),
        ("sum", tp.mean, "sum", ("mean",), "wrong", "1 of 1 elements"),
        ("matmul", lambda x: tp.exp(x) @ x.T, "matmul", (), "wrong", "elements are wrong"),
        ("slice", lambda x: x[1:3] + x[::2], "slice", (), "wrong", "5 of 10 elements"),
        ("strides", lambda x: tp.tanh(tp.tanh(x).T), "tanh", (), "wrong", "18 of 20 elements"),
        (
            "gradient",
            tp.value_and_grad(lambda x: tp.sum(tp.silu(x))),
            "silu_backward",
            (),
            "wrong",
            "20 of",
        ),
        ("fused", lambda x: tp.softmax(x * 100), "softmax", (), "wrong", "elements are wrong"),
        ("write", written, "slice_update", (), "wrong", "10 of 20 elements"),
        ("in_place", tp.negative, "negative", (), "wrong", "changed its operand `x`"),
        ("shape", tp.exp, "exp", (), "wrong", "float32[20] in place of float32[4, 5]"),
        ("raises", tp.softmax, "exp", ("softmax",), "raised", "KeyError: 'axis'"),
        ("builder", tp.softmax, "exp", ("softmax",), "raised", "KeyError: 'axis'"),
        ("missing", tp.softmax, "exp", ("softmax",), "missing", "has no kernel for float32"),
        ("missing", tp.exp, "exp", (), "missing", "has no kernel for float32"),
        (
            "clamps",
            lambda x: tp.index_select(x, tp.asarray([4], device=x.device)),
            *("index_select", (), "wrong", "4 in `index` is outside [0, 4)"),
        ),
    ],
)
def test_the_innermost_flawed_op_is_named(flaw, work, op, inside, status, reason):
    fault = first_fault(lambda: work(values(f"flawed:{flaw}", 4, 5)))
    assert (fault.op, fault.inside, fault.ruling.status) == (op, inside, status)
    assert reason in fault.ruling.reason


def test_a_fault_has_its_place_and_its_worst_element():
    x = values("flawed:exp", 4, 5)
    with tp.layer("head"):
        fault = first_fault(lambda: tp.exp(x))
    worst = fault.ruling.worst
    assert (fault.kernel, fault.layers) == ("short_series", ("head",))
    assert worst.wanted == pytest.approx(np.exp(x.numpy().astype(float))[worst.position], 1e-12)
    assert fault.ruling.error_ratio == pytest.approx(abs(worst.got - worst.wanted) / worst.bound)


def loss(reduction, x):
    targets = tp.asarray([[3, -100, 15], [0, 7, 7]], device=x.device)
    return tp.sum(tp.cross_entropy(x.reshape((2, 3, 16)), targets, reduction=reduction) ** 2)


def hidden_nan(device):
    q, kv = values(device, 1, 1, 2, 4), values(device, 1, 1, 2, 4).numpy()
    kv[0, 0, 1] = nan
    kv = tp.asarray(kv, device=device)
    return tp.attention(q, kv, kv, causal=True)


@pytest.mark.parametrize(
    "work",
    [
        hidden_nan,
        lambda device: tp.sum(tp.asarray([3e38, 3e38, -3e38, -3e38] * 9, device=device)),
        lambda device: tp.var(tp.asarray([2e19, -2e19, 0, 0, 0], device=device)),
        lambda device: tp.index_select(values(device, 3), tp.asarray([3], device=device)),
        lambda device: tp.value_and_grad(lambda x: tp.sum(tp.silu(x) * inf))(
            values(device, 3) * inf
        ),
        lambda device: tp.layer_norm(tp.full((2, 67), 0.1, device=device), eps=0.0),
        lambda device: tp.value_and_grad(
            lambda x: tp.sum(tp.rms_norm(x, tp.full(3, 3e38, device=device)) * 4)
        )(values(device, 3) + 4e4),
        lambda device: values(device, 3) + values(device, 4),
        lambda device: tp.explain(tp.softmax, values(device, 3)),
        lambda device: tp.sum(values(device, 3, 2), axis=[np.int64(0)], keepdims=np.True_),
    ],
)
def test_what_the_contract_leaves_open_is_not_blamed(work, device):
    found = inspect(lambda: work(device))
    assert found.fault is None
    assert not any("reference" in reason for _, reason in found.not_judged)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x @ x.T[:, :3],
        lambda x: x[0] @ x.T,
        lambda x: tp.softmax(x, 0) * x[:, :1] + x[0],
        lambda x: tp.cumsum(x, 1),
        *(tp.value_and_grad(partial(loss, reduction)) for reduction in ("mean", "sum", "none")),
        tp.value_and_grad(lambda x: tp.sum(tp.index_select(x, tp.asarray([1, 1, 0])) ** 2)),
        tp.value_and_grad(
            lambda x: tp.sum(
                tp.attention(
                    x.reshape((1, 4, 3, 8)),
                    x[:3].reshape((1, 2, 3, 8)),
                    x[3:].reshape((1, 2, 3, 8)),
                    mask=tp.stop_gradient(x[:4, :3, None][None]),
                    sinks=x[0, :4],
                )
            )
        ),
    ],
)
def test_a_call_is_judged_alike_in_pieces(work, monkeypatch):
    whole = inspect(lambda: work(values("cpu", 6, 16)))
    monkeypatch.setattr(actual_pieces, "MOST_ELEMENTS", 20)
    monkeypatch.setattr(cross_entropy, "_LOGITS_AT_ONCE", 70)
    cut = inspect(lambda: work(values("cpu", 6, 16)))
    assert (cut.error, cut.fault, cut.not_judged) == (None, None, {})
    assert cut.error_ratios == pytest.approx(whole.error_ratios, abs=1e-6)


def test_the_worst_element_is_found_among_the_pieces(monkeypatch):
    x = values("flawed:exp", 6, 16)
    whole = first_fault(lambda: tp.exp(x)).ruling
    monkeypatch.setattr(actual_pieces, "MOST_ELEMENTS", 6)
    assert first_fault(lambda: tp.exp(x)).ruling == whole


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((3,), (2, 3, 40)), ((40, 3), (3,)), ((2, 20, 3), (3, 20))]
)
def test_the_reference_of_a_product_with_values_that_are_not_finite(a, b):
    rng = np.random.default_rng(0)
    a, b = (rng.choice([inf, -inf, nan, 0, *range(-4, 5)], shape) for shape in (a, b))
    with np.errstate(invalid="ignore"):
        rows, columns = np.atleast_2d(a), b if b.ndim > 1 else b[:, None]
        terms = rows[..., None] * columns[..., None, :, :]
        wanted, got = terms.sum(-2), CONTRACTS["matmul"].reference(a, b).value
        assert got.shape == (a @ b).shape
    np.testing.assert_array_equal(got.ravel(), wanted.ravel())
