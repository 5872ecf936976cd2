"""Replay as a CUDA graph, over the host run's model of stream capture."""

import gc
from concurrent.futures import ThreadPoolExecutor

import cuda_host
import numpy as np
import pytest
from accelerators.plain_capture import noise, same_bits
from cuda_host.cupy_model import CUDARuntimeError

import tensorproof as tp
from tensorproof.kernels.devices import backend_for


@pytest.fixture
def gpu():
    return cuda_host.device()


@pytest.fixture
def runtime(gpu):
    return backend_for(gpu)._runtime


def test_a_replay_is_one_launch_between_a_copy_in_and_a_copy_out(gpu, runtime):
    weight, total = noise((24, 24), gpu), tp.Variable(tp.zeros((24, 24), device=gpu))

    @tp.capture
    def step(x):
        total.assign(total.value + tp.softmax(x @ weight))
        return total.value @ weight

    arguments = [noise((24, 24), gpu, seed) for seed in range(5)]
    step(arguments[0]), step(arguments[1])
    runtime.machine.calls.clear()
    *_, last = map(step, arguments[2:])

    assert runtime.machine.calls == {"graph": 3, "copy": 6}
    # cuBLAS goes back to the ordinary stream.
    assert same_bits(last, total.value @ weight)
    assert same_bits(total.value, sum(tp.softmax(x @ weight) for x in arguments))


def test_an_argument_keeps_its_alignment_and_so_its_sums_bits(gpu, runtime):
    values, step = noise(2000, gpu), tp.capture(tp.sum)
    rows = [values[start : start + 1900] for start in range(20)]
    runtime.machine.calls.clear()

    got = [step(row).item() for row in rows]

    assert got == [tp.sum(row).item() for row in rows]
    assert runtime.machine.calls["instantiate"] == 8


def test_reversed_and_broadcast_arguments_are_staged_whole(gpu):
    step = tp.capture(lambda a, b: a + b)
    for seed in range(3):
        a, b = noise((4, 6), gpu, seed)[::-1, ::-2], tp.broadcast_to(noise(3, gpu, seed), (4, 3))
        assert same_bits(step(a, b), a + b)


def test_a_graph_owns_its_memory_and_gives_it_back(gpu, runtime):
    def captured():
        weight = noise((8, 8), gpu)
        return tp.capture(lambda x: tp.tanh(x @ weight) @ weight)

    x = noise((2, 8), gpu)
    gc.collect()
    before, step = runtime.machine.allocated, captured()
    results = [step(x).tolist() for _ in range(3)]
    assert results == results[:1] * 3
    assert runtime.machine.allocated > before

    del step
    gc.collect()
    assert runtime.machine.allocated == before


def test_another_thread_works_on_while_one_captures(gpu, runtime):
    x, seen = tp.ones((24, 24), device=gpu), []

    def issue():
        with ThreadPoolExecutor(1) as other:
            seen.append(other.submit(lambda: tp.max(x @ x).item()).result())

    runtime.graph_of(issue)

    assert seen == [24]


def test_captured_work_waits_for_the_launch_and_a_failed_capture_leaves_none(gpu, runtime):
    state, one = tp.Variable(tp.zeros(3, device=gpu)), tp.ones(3, device=gpu)
    state.assign(one * 2)

    def interrupted():
        state.assign(one)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runtime.graph_of(interrupted)
    with pytest.raises(CUDARuntimeError, match="900"):
        runtime.graph_of(lambda: runtime._target.stream.synchronize())
    launch = runtime.graph_of(lambda: state.assign(one))

    assert state.value.tolist() == [2, 2, 2]
    launch()
    np.testing.assert_array_equal(state.value.numpy(), 1)
