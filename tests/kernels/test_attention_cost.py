"""What a window and a 16-bit cache save, and that the options survive a capture."""

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.kernels.ops.attention import attention_backward
from tensorproof.kernels.plan import intercept
from tensorproof.kernels.profiling.work import work_of


def plans_of(work):
    plans = []

    def note(plan, arguments, proceed):
        plans.append(plan)
        return proceed()

    with intercept(note):
        work()
    return plans


def normal(*shape, device, seed=0):
    return tp.asarray(np.random.default_rng(seed).normal(size=shape), "float32", device)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_windows_products_grow_only_as_the_queries_do(softcap, device):
    def cost(queries, keys):
        q, k = normal(1, 2, queries, 4, device=device), normal(1, 1, keys, 4, device=device)
        options = {"causal": True, "window": 16, "softcap": softcap}
        options["key_length"] = tp.asarray([keys - 3], device=device)
        plans = plans_of(
            lambda: (tp.attention(q, k, k, **options), attention_backward(q, q, k, k, **options))
        )
        return sum(work_of(plan).flops for plan in plans)

    assert 0 < cost(1, 100) == cost(1, 1000)
    assert 3.9 < cost(1024, 1024) / cost(256, 256) < 4.2


@pytest.mark.parametrize("width", [64, 96, 256, 512])
@pytest.mark.parametrize("queries", [1, 33])
def test_a_16_bit_cache_is_read_where_it_lies(queries, width):
    q, sinks = tp.zeros((1, 4, queries, width), device="cpu"), tp.zeros(4, "bf16", "cpu")
    cache = tp.zeros((1, 2, 100, width), "float16", "cpu")

    (plan,) = plans_of(
        lambda: tp.attention(q, cache, cache, True, window=9, softcap=50, sinks=sinks)
    )

    assert plan.kernel.name.startswith("native.attention")
    assert (plan.kernel.notes, plan.kernel.temporary_bytes) == ((), 0)
    assert work_of(plan).bytes == 2 * 4 * q.size + 2 * 2 * (queries + 8) * width * 2 + 8


def test_a_replay_moves_the_window_with_the_length(device):
    q, cache, sinks = (normal(*s, device=device) for s in ((2, 2, 1, 8), (2, 1, 40, 8), (2,)))

    def step(lengths):
        return tp.attention(q, cache, cache, True, key_length=lengths, window=5, sinks=sinks)

    captured = tp.capture(step)
    for lengths in ([40, 1], [3, 17], [6, 5], [29, 40]):
        got = captured(tp.asarray(lengths, device=device)).numpy()
        for row, end in enumerate(lengths):
            seen = cache[row : row + 1, :, max(end - 5, 0) : end]
            wanted = tp.attention(q[row : row + 1], seen, seen, sinks=sinks)
            np.testing.assert_allclose(got[row], wanted.numpy()[0], atol=1e-6)
