"""`bench.compare`. Whatever depends on time runs on a made-up clock."""

import sys
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from processes import output_of

import tensorproof as tp
from tensorproof.bench import DisagreementError, compare, timing
from tensorproof.bench.functions import comparison, waiting

X = np.random.default_rng(0).standard_normal((6, 50), dtype=np.float32)
ADDED_MASK = np.where(np.arange(50) < 10, 0, -1e4).astype(np.float32)
NAN, INF = float("nan"), float("inf")


class Clock:
    """Stands in for the `time` module. Each reading takes a millisecond."""

    def __init__(self):
        self.now, self.events = 0.0, []

    def perf_counter(self):
        self.now += 1e-3
        return self.now

    def taking(self, name, *seconds):
        def call():
            self.now += seconds[self.events.count(name) % len(seconds)]
            self.events.append(name)
            return 1

        return call


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "wait_until_idle", lambda: clock.events.append("pause"))
    monkeypatch.setattr(comparison.host, "others_busy_seconds", lambda: 0.0)
    monkeypatch.setattr(waiting, "loaded_backends", list)
    return clock


def judged(ours, theirs, **options):
    return compare(lambda: ours, lambda: theirs, seconds=0.005, **options)


def test_the_sides_take_turns_with_a_pause_between_and_the_faster_is_named(clock):
    found = compare(clock.taking("a", 0.999), clock.taking("b", 2.999), names=("new", "old"))

    assert (found.ours.median, found.ratio) == pytest.approx((1, 3))
    assert (found.ours.samples, found.theirs.samples, found.within_noise) == (5, 5, False)
    assert clock.events[-16:] == ["pause", "a", "pause", "b"] * 4
    assert str(found).endswith("new is 3.00x as fast as old. The results agree.")


@pytest.mark.parametrize(
    ("ours", "theirs", "is_noise"),
    [((1, 2, 3), (1.2, 2.2, 3.2), True), ((1,), (1.02,), True), ((1.1,), (1,), False)],
)
def test_a_difference_within_the_spread_is_called_noise(clock, ours, theirs, is_noise):
    found = compare(clock.taking("a", *ours), clock.taking("b", *theirs))

    assert found.within_noise is is_noise
    assert ("within the noise" if is_noise else "theirs is 1.10x as fast") in str(found)


@dataclass
class Output:
    loss: object
    logits: object


class Elementwise:
    """Compares as a sparse matrix does."""

    __hash__ = None

    def __eq__(self, other):
        return X > 0


def masked(x):
    return np.where(np.arange(50) < 10, x, np.float32(-1e30))


AGREEING = {
    "three libraries": ([tp.asarray(X), torch.tensor(X).requires_grad_()], (X, X * (1 + 1e-6))),
    "bfloat16": (tp.asarray(X, "bf16").T, (torch.tensor(X) * 1.004).bfloat16().T),
    "a variable": (tp.Variable(tp.asarray(X)), X),
    "named pairs": (tp.topk(tp.asarray(X), 3), torch.topk(torch.tensor(X), 3)),
    "a dataclass": (Output(0.1, None), {"logits": None, "loss": tp.asarray(0.1)}),
    "specials": (np.array([NAN, INF, -INF, 0]), np.array([NAN, INF, -INF, -0.0])),
    "python": ([1, "a", {2}, 2**80, 0.1, NAN], [1.0, "a", {2}, 2**80, 0.1 + 1e-9, NAN]),
    "floats": ([0.1, 0.2, 1e-9], [0.1, 0.2, 0.0]),
    "empty": (np.zeros((0, 3)), np.zeros((0, 3))),
    "complex": (np.array([1j, 2]), torch.tensor([1j, 2], dtype=torch.complex128)),
    "containers": (SimpleNamespace(a=deque([X])), {"a": np.array([X.copy(), 1], object)[:1]}),
    "hidden by a mask": (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 3], mask=[0, 1])),
    "text": (np.array(["a"]), np.array(["a"])),
}


@pytest.mark.parametrize("name", AGREEING)
def test_results_that_agree_are_timed(name):
    assert judged(*AGREEING[name]).checked


DISAGREEING = {
    "300 of 300 elements differ; the worst, at [": (X, X + 1e-3),
    "at [1], is nan from ours, and 2 from theirs": (np.array([1, NAN]), np.array([1.0, 2])),
    "is 5 from ours, and inf from theirs": (np.array([5.0]), np.array([INF])),
    "60 of 300 elements differ": (X + ADDED_MASK, X + ADDED_MASK + 0.01),
    "result['mask']": (np.ma.array([1, 0], mask=[0, 1]), np.ma.array([1, 0])),
    "60 of 300 elements": (masked(X), masked(X + 0.01)),
    "elements differ": ((X * 1.05).astype(ml_dtypes.bfloat16), X.astype(ml_dtypes.bfloat16)),
    "rtol=1e-10": (X.astype(float), X.astype(float) + 1e-7),
    "1e-20 from ours, and 2e-20": (1e-20, 2e-20),
    f"{2**60 + 1} from ours": (np.array([2**60 + 1]), np.array([2**60])),
    "the shape is (6, 50) from ours, and (1, 6, 50) from theirs": (X, X[None]),
    "the dtype is float32 from ours, and float64 from theirs": (X, X.astype(float)),
    "result['a'][1]: 2 from ours, and 3 from theirs": ({"a": [1, 2]}, {"a": [1, 3]}),
    "1 of 2 elements differ": ([0.1, 0.2], [0.1, 0.3]),
    "only theirs has the key 'b'": ({"a": 1}, {"a": 1, "b": 2}),
    "a sequence of 1 from ours, and a sequence of 2": ([X], [X, X]),
    "None from ours, and an array of shape (6, 50)": (None, X),
    "'a' from ours, and 'b' from theirs": ("a", "b"),
    "and more": (list(range(9)), list(range(1, 10))),
}


@pytest.mark.parametrize("message", DISAGREEING)
def test_results_that_differ_say_how_and_are_not_timed(message, clock):
    with pytest.raises(DisagreementError, match="not timed") as raised:
        judged(*DISAGREEING[message])

    assert message in str(raised.value)
    assert "pause" not in clock.events


def test_the_user_sets_the_tolerance():
    assert judged(X, X + 1e-3, atol=2e-3).checked
    assert judged(X, X * 1.01, rtol=0.02).checked
    assert judged(X.astype(np.float16), X, check_dtype=False).checked
    with pytest.raises(DisagreementError):
        judged(X, np.nextafter(X, INF), rtol=0)


@pytest.mark.parametrize(
    ("results", "options", "note"),
    [
        ((None, None), {}, "neither function returns any"),
        ((1, 2), {"check": False}, "not compared: check=False"),
    ],
)
def test_an_unchecked_ratio_says_so(results, options, note):
    found = judged(*results, **options)

    assert not found.checked
    assert note in str(found)
    assert "agree" not in str(found)


def test_notes_name_what_may_mislead(monkeypatch):
    assert "all NaN" in str(judged(X * NAN, X * NAN))

    for threads, notes in ((tp.backends.get_threads(), 0), (99, 1)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert str(judged(tp.asarray(X), torch.tensor(X))).count("The threads differ") == notes


def test_inputs_are_shared_or_each_sides_own():
    assert compare(np.tanh, lambda x: tp.tanh(tp.asarray(x)), X, seconds=0.005).checked
    own = {"their_inputs": (torch.tensor(X),), "seconds": 0.005}
    assert compare(tp.tanh, torch.tanh, tp.asarray(X), **own).checked
    with pytest.raises(TypeError) as raised:
        compare(tp.tanh, torch.tanh, tp.asarray(X))
    assert "theirs raised this; to give the two sides different" in raised.value.__notes__[0]


def test_neither_a_shared_buffer_nor_a_later_call_hides_a_difference():
    buffer, answers = np.empty_like(X), iter([1, 1, 2])
    with pytest.raises(DisagreementError):
        compare(lambda: np.sin(X, out=buffer), lambda: np.cos(X, out=buffer))
    with pytest.raises(DisagreementError, match="on call 3, though not before"):
        compare(lambda: next(answers), lambda: 1)
    for data in (X.copy(), [3, 1, 2]):
        with pytest.raises(ValueError, match="ours changed input 0"):
            compare(lambda x: x.sort(), lambda x: None, data)
    with pytest.raises(ValueError, match="theirs changed input 0"):
        compare(lambda x: None, lambda x: x.update(step=2), {"step": 1})


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, np.tanh), {}, "`ours` must be a function"),
        ((lambda: iter([1]), list), {}, "whose work is still to do"),
        ((object, object), {}, "result is a object, which cannot be compared"),
        ((Elementwise, Elementwise), {}, "result is a Elementwise, which cannot be compared"),
        ((list, list), {"their_inputs": X}, "must be a tuple"),
        ((list, list), {"rtol": -1}, "`rtol` must be"),
        ((list, list), {"seconds": 0}, "`seconds` must be"),
        ((list, list), {"names": "ab"}, "`names` must be"),
    ],
)
def test_wrong_use_is_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(*arguments, **options)


def test_every_lazy_result_is_evaluated(monkeypatch):
    mx = pytest.importorskip("mlx.core")
    made, evaluated, evaluate = [], set(), mx.eval
    monkeypatch.setattr(mx, "eval", lambda held: evaluated.update(map(id, held)) or evaluate(held))

    def lazy():
        made.append(mx.array(X).astype(mx.bfloat16))
        return {"y": made[-1]}

    assert compare(lazy, lambda: {"y": tp.asarray(X, "bf16")}, seconds=0.005).checked
    assert set(map(id, made)) == evaluated


def test_our_lazy_results_are_alive_when_their_device_is_waited_for(monkeypatch):
    pytest.importorskip("mlx.core")
    x, calls, alive = tp.asarray(X, device="mlx-cpu"), [], []
    backend = tp.backends.backend_for("mlx-cpu")
    assert backend in tp.kernels.devices.loaded_backends()

    def synchronize():
        alive.extend(1 for result in backend._pending._results.values() if result() is not None)
        backend._pending.settle()

    monkeypatch.setattr(waiting, "loaded_backends", lambda: [backend])
    backend.synchronize()
    monkeypatch.setattr(backend, "synchronize", synchronize)
    compare(lambda: calls.append(1) or x + x, lambda: X + X, seconds=0.005)

    assert len(alive) == len(calls) > 20


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_the_wait_for_queued_work_is_part_of_its_time(library, clock, monkeypatch):
    queue = []

    def drain(_):
        clock.now += sum(queue)
        queue.clear()

    class Pending:
        def __array__(self, dtype=None, copy=None):
            return X

    cuda = {"is_initialized": lambda: True, "device_count": lambda: 1, "memory_reserved": id}
    stand_ins = {
        "torch": SimpleNamespace(cuda=SimpleNamespace(**cuda, synchronize=drain)),
        "jax": SimpleNamespace(Array=Pending, block_until_ready=drain),
    }
    monkeypatch.setitem(sys.modules, library, stand_ins[library])
    found = compare(lambda: queue.append(2.0) or Pending(), lambda: X, seconds=0.005)

    assert found.ours.median == pytest.approx(2, rel=0.01)


def test_it_loads_on_first_use_and_needs_no_torch():
    script = """
        import sys
        sys.modules["torch"] = None
        import tensorproof as tp
        print("tensorproof.bench" in sys.modules)
        x = tp.ones(8)
        print(tp.bench.compare(lambda: x + x, lambda: x * 2, seconds=0.01).checked)
    """

    assert output_of(script).split() == ["False", "True"]
