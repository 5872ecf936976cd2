import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import output_of

import tensorproof as tp
from tensorproof.backends import get_threads, set_threads
from tensorproof.kernels.ops.attention import attention_backward


def rounding_heavy_work(device):
    def normal(*shape):
        return tp.random.normal(tp.random.key(sum(shape), device), shape)

    x, long, q = normal(300, 1100), normal(700_001), normal(1, 6, 150, 40)
    sinks = normal(q.shape[1])
    return [
        x @ normal(1100, 333),
        x[:3] @ normal(901, 1100).T,
        x[:1] @ normal(1100, 901),
        tp.sum(long),
        tp.var(long),
        tp.sum(x, 0),
        tp.softmax(x, 0),
        tp.cumsum(x, 0),
        tp.index_add(x[:5], tp.arange(300, device=device) % 5, x),
        tp.cross_entropy(x, tp.arange(300, device=device)),
        tp.attention(q, q, q, causal=True),
        tp.attention(q[:, :, :1], *[normal(1, 1, 3000, 40)] * 2),
        tp.attention(q[:, :, :2], *[normal(1, 1, 3000, 40)] * 2, True, window=999, sinks=sinks),
        *attention_backward(*[q[:1, :, :140, :16]] * 4, True, window=70, softcap=3, sinks=sinks),
    ]


def bits_of(tensors):
    return [tensor.numpy().tobytes() for tensor in tensors]


def test_results_do_not_depend_on_the_number_of_threads(device, threads):
    results = []
    for count in (1, 2, 5, 16):
        threads(count)
        results.append(bits_of(rounding_heavy_work(device)))

    assert results[1:] == results[:1] * 3


def test_another_librarys_flush_to_zero_does_not_reach_the_kernels():
    printed = output_of("""
        import numpy as np, torch
        import tensorproof as tp

        x = tp.asarray(np.full(1 << 20, 1e-39, np.float32))
        tp.backends.set_threads(3)
        torch.set_flush_denormal(True)
        print(tp.sum(x * 1.0 != 0).item(), (torch.tensor(1e-30) * 1e-9).item())
    """)

    assert printed == f"{1 << 20} 0.0"


def test_indices_that_change_during_a_call_cannot_lead_it_astray():
    printed = output_of("""
        import threading
        import tensorproof as tp

        good, bad = tp.zeros(200_000, "i64"), tp.full(200_000, 2**44)
        table, index = tp.ones(4), tp.Variable(good)

        def write():
            while True:
                index.assign(bad), index.assign(good)

        threading.Thread(target=write, daemon=True).start()
        for _ in range(300):
            try:
                assert tp.all(tp.index_select(table, index.value) == 1)
            except (IndexError, RuntimeError):
                pass
        print("alive")
    """)

    assert printed == "alive"


def test_several_python_threads_can_compute_at_once(threads):
    threads(3)
    wanted = bits_of(rounding_heavy_work("cpu"))

    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda _: bits_of(rounding_heavy_work("cpu")), range(12)))

    assert results == [wanted] * 12


def test_a_child_forked_in_the_middle_of_a_job_has_a_pool_of_its_own():
    statuses = output_of("""
        import os, signal, threading
        import tensorproof as tp

        tp.backends.set_threads(3)
        x = tp.ones((400, 400))

        def compute():
            while True:
                x @ x

        threading.Thread(target=compute, daemon=True).start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(tp.max(x @ x).item() != 400)
            print(os.waitpid(child, 0)[1])
    """)

    assert statuses.split() == ["0"] * 20


def test_a_child_forked_in_the_middle_of_a_recording_or_of_numpys_product_works():
    statuses = output_of("""
        import faulthandler, os, signal, threading
        import tensorproof as tp
        from tensorproof.kernels.devices import why_unusable
        from tensorproof.kernels.watching import watchers

        faulthandler.dump_traceback_later(120, exit=True)
        x, has_begun = tp.ones((300, 300), device="numpy"), threading.Event()
        lazy = None if why_unusable("mlx-cpu") else tp.ones(2, device="mlx-cpu")

        def compute(x):
            while True:
                has_begun.set(), x @ x

        def works():
            try:
                lazy is None or lazy.tolist()
            except tp.DeviceError as error:
                assert "spawn" in str(error)
            return not watchers and tp.max(tp.capture(lambda x: x @ x)(x)).item() == 300

        threading.Thread(target=tp.capture(compute), args=[x], daemon=True).start()
        has_begun.wait()
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(not works())
            print(os.waitpid(child, 0)[1], flush=True)
        os._exit(0)
    """)

    assert statuses.split() == ["0"] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has processor affinity")
def test_the_pool_respects_affinity():
    core = min(os.sched_getaffinity(0))

    script = f"import os; os.sched_setaffinity(0, [{core}]); import tensorproof as tp;"

    assert output_of(script + "print(tp.backends.get_threads())") == "1"


def test_a_bad_thread_count_changes_nothing():
    before = get_threads()

    for count, error in [(0, ValueError), (10**30, ValueError), (2.0, TypeError)]:
        with pytest.raises(error, match="count"):
            set_threads(count)

    assert get_threads() == before
