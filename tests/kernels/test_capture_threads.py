"""Recordings and gradients beside other threads."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import pytest
from captures import counted, number

import tensorproof as tp


def in_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def in_a_copy_of_the_context(work):
    return asyncio.run(asyncio.to_thread(work))


@pytest.mark.parametrize("elsewhere", [in_a_pool, in_a_copy_of_the_context])
def test_work_that_is_handed_to_another_thread_is_done_on_every_call(elsewhere):
    state, doubled = tp.Variable(number(0)), tp.capture(lambda x: x * 2)
    doubled(number(0))

    def count(x):
        elsewhere(lambda: state.assign(state.value + 2))
        return x * 2

    def count_and_read(x):
        before = state.value + 0
        elsewhere(lambda: state.assign(state.value + 2))
        return (state.value - before) * x

    for fn in [
        lambda x: elsewhere(lambda: x * 2),
        lambda x: elsewhere(lambda: -x) * -2,
        lambda x: elsewhere(lambda: doubled(x)),
        lambda x: number(elsewhere(x.item)) * 2,
        count,
        count_and_read,
    ]:
        step = tp.capture(fn)
        assert [step(number(n)).item() for n in (1, 2, 3)] == [2, 4, 6]
    assert state.value.item() == 12
    numbers = iter(range(3))
    step = tp.capture(lambda: elsewhere(lambda: number(next(numbers)) * 2) + 1)
    assert [step().item() for _ in range(3)] == [1, 3, 5]


@pytest.mark.parametrize("elsewhere", [in_a_pool, in_a_copy_of_the_context])
def test_a_gradient_is_never_lost_in_another_thread(elsewhere):
    doubled = tp.capture(lambda x: x * 2)
    doubled(number(0))

    def swallowing(x):
        with contextlib.suppress(TypeError):
            return elsewhere(lambda: x * 2)
        return number(0)

    for fn in [
        lambda x: elsewhere(lambda: x * x),
        lambda x: elsewhere(lambda: tp.exp(x)),
        lambda x: elsewhere(lambda: doubled(x)),
        lambda x: number(elsewhere(x.item)),
        swallowing,
    ]:
        with pytest.raises(TypeError, match="no gradient passes through another thread"):
            tp.value_and_grad(fn)(number(3))
    constant = tp.value_and_grad(lambda x: x * elsewhere(lambda: tp.stop_gradient(x) * 2))
    assert constant(number(3))[1].item() == 6


def test_an_unrelated_thread_neither_fails_nor_spoils_a_recording():
    weight, theirs = number(3), tp.Variable(number(0))
    their_step, their_runs = counted(lambda: theirs.assign(theirs.value + weight))
    turns = threading.Barrier(2, timeout=60)
    wait = methodcaller("wait")  # which keeps the barrier's own state out of the recording

    def unrelated():
        turns.wait()
        for _ in range(3):
            their_step()
        derivative = tp.value_and_grad(lambda x: x * weight)(weight)[1].item()
        turns.wait()
        return derivative

    def loss(x):
        wait(turns), wait(turns)
        return x * x * weight

    step, runs = counted(tp.value_and_grad(loss))
    with ThreadPoolExecutor(1) as pool:
        derivative = pool.submit(unrelated)
        assert [step(number(n))[1].item() for n in (1, 2, 3)] == [6, 12, 18]
    assert (derivative.result(), theirs.value.item(), len(runs), len(their_runs)) == (3, 9, 1, 1)
