"""Nothing is evaluated before it is read, and nothing is lost by waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import tensorproof as tp
from tensorproof.backends.mlx import pending
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.judge import judge_cell
from tensorproof.kernels.devices import backend_for


def lazy(values, dtype, device):
    """A tensor that has not been evaluated."""
    return tp.asarray(tp.asarray(values, dtype, device))


class LazyOperands(DeviceSubject):
    """The matrix loads evaluated operands, whose indices are judged at once."""

    def load(self, array):
        return tp.asarray(super().load(array))


@pytest.mark.parametrize(
    "op",
    ["index_select", "take_along_axis", "index_add", "slice_update", "attention", "cross_entropy"],
)
def test_lazy_indices_meet_the_contract(op, either):
    subject = LazyOperands(either)
    cells = [
        cell
        for cell in CONTRACTS[op].cells()
        if cell.dtype == "float32" and cell.check in ("errors", "overflow", "special")
    ]

    results = [judge_cell(cell, [subject])[0] for cell in cells]

    assert cells
    assert [result.failures[0] for result in results if result.status != "pass"] == []


def test_many_ops_take_one_evaluation(evaluations):
    table = tp.arange(10, device="mlx-cpu")
    x = tp.zeros((), "i64", "mlx-cpu")
    for _ in range(100):
        x = tp.index_select(table, (x + 3) % 10)
    assert evaluations == []

    assert x.item() == 0
    assert len(evaluations) == 1


@pytest.mark.parametrize("bad", [-1, 4, 2**40, -(2**63)])
def test_a_bad_index_is_raised_by_the_next_read_and_only_once(bad, either):
    x = tp.arange(4, device=either)
    tp.index_select(x, lazy([1, bad, 9], "i64", either))  # Dropped, and judged all the same.

    with pytest.raises(IndexError, match=rf"^index_select: {bad} in `index` is outside \[0, 4\)$"):
        x.tolist()
    assert x.tolist() == [0, 1, 2, 3]


def test_a_bad_index_outlasts_an_unasked_evaluation(monkeypatch):
    x = tp.cross_entropy(tp.ones((1, 3), device="mlx-cpu"), lazy([7], "u8", "mlx-cpu"))
    monkeypatch.setattr(pending, "MOST_OPS", 8)
    for _ in range(20):
        x = x + 1

    with pytest.raises(IndexError, match="cross_entropy: 7 in `targets`"):
        backend_for("mlx-cpu").synchronize()


@pytest.mark.parametrize(("at", "dtype"), [(3, "u8"), (-1, "i8"), (2**32, "i64"), (2**63, "u64")])
def test_a_write_at_a_bad_lazy_position_changes_nothing(at, dtype, either):
    v = tp.Variable(tp.arange(4, device=either))

    v.write(tp.full(2, 9, device=either), lazy(at, dtype, either))

    with pytest.raises(IndexError, match=rf"write: {at} in `at` is outside \[0, 3\)"):
        v.value.tolist()
    assert v.value.tolist() == [0, 1, 2, 3]


def test_a_write_reuses_the_variables_memory():
    def address():
        return np.asarray(v.value, copy=False).ctypes.data

    v = tp.Variable(tp.zeros((64, 1024), device="mlx-cpu"))
    row = tp.ones((1, 1024), device="mlx-cpu")
    first = address()

    for at in range(8):
        v.write(row, at)

    assert address() == first
    assert tp.sum(v.value).item() == 8 * 1024


def test_a_long_loop_keeps_a_short_graph(evaluations):
    x = tp.zeros((), "i32", "mlx-cpu")

    for _ in range(3 * pending.MOST_OPS):
        x = x + 1

    assert x.item() == 3 * pending.MOST_OPS
    assert max(ops.total() for ops in evaluations) <= pending.MOST_OPS


def test_a_long_loop_lets_go_of_its_inputs(monkeypatch):
    monkeypatch.setattr(pending, "MOST_BYTES", 1 << 22)
    batch, total = np.ones(1 << 18, np.float32), tp.zeros((), device="mlx-cpu")
    before = mx.get_active_memory()
    mx.reset_peak_memory()

    for _ in range(64):
        total = total + tp.max(tp.asarray(batch, device="mlx-cpu"))

    assert total.item() == 64
    assert mx.get_peak_memory() - before < 16 * batch.nbytes


def test_threads_share_lazy_tensors():
    start, everyone = tp.arange(100, device="mlx-cpu") * 2, threading.Barrier(4)

    def work(n):
        everyone.wait()
        x = start
        for step in range(50):
            x = x + n
            assert step % 10 or x[0].item() == (step + 1) * n
        return x

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))

    assert [x[1].item() for x in results] == [2, 52, 102, 152]
