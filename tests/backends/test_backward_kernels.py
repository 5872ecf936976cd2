"""What the matrix does not ask of the backward kernels: any threads, and little memory."""

import numpy as np
import pytest
from processes import output_of

import tensorproof as tp
from tensorproof.kernels.ops.backward_table import BACKWARD_OPS
from tensorproof.kernels.plan import intercept


def gradients_and_a_step(dtype):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return tp.cast(tp.asarray(rng.normal(size=shape)), dtype)

    def loss(table, gain, kv, stack):
        x = tp.layer_norm(tp.index_select(table, ids), gain, gain)
        q = tp.reshape(tp.silu(tp.gelu(x)), (1, 4, 150, 136))
        conv, _ = tp.causal_conv1d(q[0], table[:4].T)
        gate = tp.sigmoid(conv[None, ..., 0])
        q, _ = tp.gated_delta_rule(kv, kv / 16, conv[None], -gate, gate)
        mixed = tp.reshape(tp.attention(q, kv, kv, causal=True), (600, 136))
        mixed = tp.expert_matmul(mixed, stack, ids[:, None] % 3)[:, 0]
        return tp.cross_entropy(tp.rms_norm(mixed, gain), ids)

    ids, table = tp.asarray(rng.integers(0, 99, 600)), normal(99, 136)
    _, gradients = tp.value_and_grad(lambda p: loss(*p))(
        (table, normal(136), normal(1, 1, 150, 136), normal(3, 136, 136))
    )
    return [*gradients, *tp.adamw(table, gradients[0], table, abs(table), 0.1, 3)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gradients_do_not_depend_on_the_number_of_threads(dtype, threads):
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append([x.numpy().tobytes() for x in gradients_and_a_step(dtype)])

    assert results[1:] == results[:1] * 2


def test_a_gradient_runs_each_backward_op_as_one_native_program():
    kernels = {}

    def record(plan, arguments, proceed):
        kernels[plan.call.op] = plan.kernel.name if plan.kernel else "its body"
        return proceed()

    with intercept(record):
        gradients_and_a_step("float16")

    assert {op: kernels[op] for op in (*BACKWARD_OPS, "adamw") if "native" not in kernels[op]} == {}


def test_the_gradient_of_attention_holds_no_score_matrix():
    printed = output_of("""
        import resource
        import tensorproof as tp
        from tensorproof.kernels.ops.attention import attention_backward

        def peak_bytes():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        tp.backends.set_threads(2)
        x = tp.ones((1, 1, 8192, 4))
        before = peak_bytes()
        attention_backward(x, x, x, x, causal=True)
        print(peak_bytes() - before)
    """)

    assert int(printed) < 8192**2 * 4 / 8


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_long_adamw_step_equals_that_of_its_halves(dtype):
    """Results too large for the caches are written in another way."""
    length = (1 << 21) + 37
    values = tp.asarray(np.random.default_rng(0).random(length + 3, np.float32), device="cpu")
    wide = "float32" if dtype == "bfloat16" else dtype
    operands = [values[i : i + length].astype(t) for i, t in enumerate((dtype, dtype, wide, wide))]
    halves = [
        tp.adamw(*(x[half] for x in operands), 0.1, 3)
        for half in (slice(length // 2), slice(length // 2, None))
    ]
    for whole, *parts in zip(tp.adamw(*operands, 0.1, 3), *halves, strict=True):
        assert tp.all(whole == tp.concat(parts))
