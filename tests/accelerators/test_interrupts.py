"""Ctrl-C at any instant leaves each variable old or new, and the library in working order."""

import contextlib
import os
import random
import signal
import sys
from contextvars import copy_context

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.kernels.detours import detours
from tensorproof.kernels.watching import watchers

PACKAGE = os.path.dirname(tp.__file__)


class Interrupt(KeyboardInterrupt):
    """Of a class of its own, so that a real Ctrl-C still ends the tests."""


def interrupted_at(instant, work):
    """Raises where Python handles signals: on entering a function, and after a call into C.

    Returns how many such instants there were, up to that one.
    """
    passed = 0

    def count(frame, event, _):
        nonlocal passed
        code = frame.f_code
        # A generator that is dropped is entered once more, but handles no signal then.
        is_instant = event == "c_return" or (event == "call" and code.co_name != "<genexpr>")
        if is_instant and code.co_filename.startswith(PACKAGE):
            passed += 1
            if passed == instant:
                raise Interrupt

    try:
        sys.setprofile(count)
        work()
    except Interrupt:
        assert not any(copy_context().get(name) for name in ours()), instant
    finally:
        sys.setprofile(None)
    return passed


def ours():
    names = (
        "interceptor",
        "watchers",
        "layer",
        "is_unchecked",
        "is_stopped",
        "index_user",
        "trace",
    )
    return [variable for variable in copy_context() if variable.name in names]


class Steps:
    """Each way adds one to every element of each variable."""

    def __init__(self, device, count):
        self.variables = [tp.Variable(tp.zeros(3, device=device)) for _ in range(count)]
        self.one = tp.ones((), device=device)
        self.replay = tp.capture(self.add)
        self.counts = [0] * count
        self.read = [variable.value for variable in self.variables]

    def add(self, amount):
        for place, variable in enumerate(self.variables):
            if place % 2:
                variable.write(variable.value + amount, 0)
            else:
                variable.assign(variable.value + amount)

    def plain(self):
        self.add(self.one)

    def replayed(self):
        self.replay(self.one)

    def recorded(self):
        tp.capture(self.add)(self.one)

    def first_replayed(self):
        self.fresh(self.one)

    def watched(self):
        with tp.layer("outer"), tp.checked():
            derivative = tp.value_and_grad(lambda x: x * tp.stop_gradient(x))(self.one)[1]
        self.add(derivative)

    def prepare(self, way):
        if way == "first_replayed":
            self.fresh = tp.capture(self.add)
            self.fresh(self.one)
            self.require(1)

    def require(self, *allowed):
        assert not watchers
        assert not detours
        for place, variable in enumerate(self.variables):
            before, values = self.counts[place], variable.value.tolist()
            assert values in [[before + gain] * 3 for gain in allowed]
            with contextlib.suppress(RuntimeError):  # An earlier reading is refused, or still true.
                assert self.read[place].tolist() == [before] * 3
            self.counts[place], self.read[place] = values[0], variable.value


def survives_seeded_interrupts(device, way, trials):
    steps = Steps(device, 2)
    work = getattr(steps, way)
    for _ in range(3):
        steps.prepare(way)
        instants = interrupted_at(0, work)
        steps.require(1)
    for instant in random.Random(0).sample(range(1, instants + 1), min(trials, instants)):
        steps.prepare(way)
        interrupted_at(instant, work)
        steps.require(0, 1)
        if way == "first_replayed":
            work()
            steps.require(1)
    work()
    steps.require(1)


WAYS = ["plain", "replayed", "recorded", "first_replayed", "watched"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("host", ["cpu", "numpy"])
def test_seeded_interrupts_on_the_host(host, way):
    survives_seeded_interrupts(host, way, 400)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("device", ["cuda-host", "mlx-cpu", "traced-metal"], indirect=True)
@pytest.mark.parametrize("trials", [25, pytest.param(2000, marks=pytest.mark.slow)])
def test_seeded_interrupts_on_the_code_of_a_gpu(device, way, trials):
    survives_seeded_interrupts(device, way, trials)


@contextlib.contextmanager
def handling_alarms(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupt(*_):
    raise Interrupt


# A real signal can arrive in a weak reference's callback, where Python drops what is raised.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["plain", "replayed", "watched"])
def test_interrupts_from_a_timer(way):
    steps, chooser = Steps("cpu", 8), random.Random(0)
    work = getattr(steps, way)
    with handling_alarms(interrupt):
        for _ in range(1000):
            with contextlib.suppress(Interrupt):
                signal.setitimer(signal.ITIMER_REAL, chooser.uniform(1e-6, 3e-4))
                work()
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert not any(variable.get() for variable in ours())
            steps.require(0, 1)


def repeated(value, *shape, dtype="f32"):
    """It takes no memory, and nor does a result that is never written."""
    return tp.broadcast_to(tp.full((), value, dtype), shape)


def long_attention():
    q = tp.ones((1, 1, 60_000, 64))
    tp.attention(q, q, q)


def long_row_of_attention():
    k = tp.broadcast_to(tp.ones(64), (1, 1, 10**8, 64))
    tp.attention(tp.ones((1, 1, 64, 64)), k, k)


def long_matmul():
    repeated(1, 96, 10**9) @ repeated(1, 10**9, 96)


def long_quantized_matmul():
    codes, scales = tp.zeros((16384, 512), "u32"), tp.ones((16384, 64))
    tp.quantized_matmul(tp.ones((4096, 4096)), codes, scales, bits=4)


def long_sum():
    tp.sum(tp.broadcast_to(tp.ones(10**5), (10**7, 10**5)), axis=1)


def finished_kernels(name):
    from tensorproof.backends.cpu import _native

    return sum(sum(runs) for kernel, runs in _native.kernel_usage().items() if name in kernel)


@pytest.mark.parametrize(
    ("work", "kernel", "count"),
    [
        (long_attention, "attention", 2),
        (long_row_of_attention, "attention", 1),
        (long_matmul, "matmul", 3),
        pytest.param(long_quantized_matmul, "quantized", 1, marks=pytest.mark.slow),
        pytest.param(long_sum, "reduce", 2, marks=pytest.mark.slow),
    ],
)
def test_a_long_native_op_is_stopped_before_it_ends(work, kernel, count, threads):
    threads(count)
    before = finished_kernels(kernel)

    def from_inside_an_op(_, frame):
        if frame.f_code.co_name in ("execute", "of_two_tensors", "of_one_tensor", "_run_large"):
            raise Interrupt

    with handling_alarms(from_inside_an_op), pytest.raises(Interrupt):  # noqa: PT012
        signal.setitimer(signal.ITIMER_REAL, 0.15, 0.15)
        work()

    assert finished_kernels(kernel) == before
    assert tp.sum(tp.ones((300, 300)) @ tp.ones((300, 300))).item() == 300**3


@pytest.mark.parametrize("count", [1, 2])
def test_a_handler_may_compute_and_let_the_op_go_on(count, threads):
    threads(count)
    rng = np.random.default_rng(0)
    q, k, v = (tp.asarray(rng.normal(size=(1, 1, n, 64)), "f32") for n in (64, 4096, 4096))
    small = q[0, 0] @ k[0, 0].T
    wanted, handled = tp.attention(q, k, v).numpy(), []

    def compute(*_):
        handled.append((finished_kernels("attention"), tp.all(q[0, 0] @ k[0, 0].T == small).item()))

    # Longer and longer, until one is handled in the middle.
    with handling_alarms(compute):
        for batch in (256 << doubling for doubling in range(8)):
            operands = [tp.broadcast_to(x, (batch, *x.shape[1:])) for x in (q, k, v)]
            tp.explain(tp.attention, *operands)
            before = finished_kernels("attention")
            handled.clear()  # One from just after the last op would pass for one inside this.
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            got = tp.attention(*operands).numpy()
            signal.setitimer(signal.ITIMER_REAL, 0)
            if (before, True) in handled:
                break

    assert handled[-1] == (before, True)
    assert (got == wanted).all()


@pytest.mark.parametrize("kernel", ["adamw", "copy"])
def test_a_long_replay_stops_between_whole_updates(kernel, threads):
    threads(1)
    size = 1 << 22
    variables = [tp.Variable(tp.zeros(size)) for _ in range(3 if kernel == "adamw" else 1)]
    one, two = tp.ones(size), tp.full(size, 2.0)

    @tp.capture
    def update(rounds):
        for turn in range(rounds):
            if kernel == "copy":
                variables[0].assign(two if turn % 2 else one)
                continue
            weight, first, second = (variable.value for variable in variables)
            moved = tp.adamw(weight, one, first, second, 0.1, 1)
            for variable, value in zip(variables, moved, strict=True):
                variable.assign(value)

    def from_inside_the_replay(_, frame):
        if frame.f_code.co_qualname == "_NativeReplay.__call__":
            raise Interrupt

    # Longer and longer, until one is stopped in the middle.
    with handling_alarms(from_inside_the_replay):
        for rounds in (64 << doubling for doubling in range(8)):
            update(rounds)
            before = finished_kernels(kernel)
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            with contextlib.suppress(Interrupt):
                update(rounds)
            signal.setitimer(signal.ITIMER_REAL, 0)
            if before < finished_kernels(kernel) < before + rounds:
                break

    assert before < finished_kernels(kernel) < before + rounds
    for variable in variables:
        assert tp.min(variable.value).item() == tp.max(variable.value).item() != 0
