"""The gated delta rule and its convolution: others' faults fail, and a text may be cut anywhere."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from conformance.subjects import ArrayKernel, judge, sound
from processes import output_of
from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

import tensorproof as tp
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.bounds import GROWTH
from tensorproof.kernels.ops import delta_chunks
from tensorproof.kernels.ops.delta_rule import gated_delta_rule_backward
from tensorproof.kernels.plan import intercept

RULE, BACKWARD = sound("gated_delta_rule"), sound("gated_delta_rule_backward")
CONVOLUTION = sound("causal_conv1d")


def verdict(cell_id, kernel):
    def named(*args, **options):
        return kernel(*args, **options)

    result = judge(cell_id, ArrayKernel(named))
    assert all(" are wrong" in failure.reason for failure in result.failures), result.failures
    return result.status


def of_transformers(function, q, k, v, log_decay, beta, state=None, scale=None):
    by_time = (torch.tensor(x).transpose(1, 2) for x in (q, k, v, log_decay, beta))
    first = None if state is None else torch.tensor(state)
    out, last = function(*by_time, initial_state=first, output_final_state=True)
    factor = 1 if scale is None else scale * k.shape[3] ** 0.5
    return (out * factor).transpose(1, 2).numpy(), last.numpy()


@pytest.mark.parametrize("way", ["recurrent", "chunk"])
def test_both_ways_of_transformers_pass_on_everyday_values(way):
    kernel = partial(of_transformers, getattr(theirs, f"torch_{way}_gated_delta_rule"))

    assert verdict("gated_delta_rule/float32/values", kernel) == "pass"


@pytest.mark.parametrize("case", ["special/forgets", "overflow/log-decay-at-least"])
def test_a_difference_of_running_log_decays_is_caught(case):
    def kernel(q, k, v, log_decay, beta, **options):
        return RULE(q, k, v, np.diff(log_decay.cumsum(2), prepend=np.float32(0)), beta, **options)

    assert verdict(f"gated_delta_rule/float32/{case}", kernel) == "wrong"


def test_an_inverse_by_a_series_of_powers_is_caught(monkeypatch):
    def by_series(chunks, lower):
        identity = tp.eye(chunks.length, device=lower.device)
        inverse, power = identity - lower, lower
        for _ in range(5):
            power = power @ power
            inverse = inverse @ (identity + power)
        return inverse

    monkeypatch.setattr(delta_chunks._Chunks, "_inverse", by_series)

    assert verdict("gated_delta_rule/float32/values/tiled", RULE) == "pass"
    assert verdict("gated_delta_rule/float32/special/one-key-overwrites", RULE) == "wrong"


def key_heads_tiled(q, k, v, *gates, **options):
    q, k = (np.tile(x, (1, v.shape[1] // x.shape[1], 1, 1)) for x in (q, k))
    return RULE(q, k, v, *gates, **options)


def state_in_sixteen_bits(q, *others, **options):
    out, last = RULE(q, *others, **options)
    return out, last.astype(q.dtype).astype(last.dtype)


def keys_in_tf32(q, k, *others, **options):
    return RULE(q, k.astype(np.float16).astype(k.dtype), *others, **options)


def decay_in_the_inputs_dtype(q, k, v, log_decay, beta, **options):
    return RULE(q, k, v, log_decay.astype(q.dtype), beta, **options)


def padding_decays_the_state(q, k, v, log_decay, beta, **options):
    out, last = RULE(q, k, v, log_decay, beta, **options)
    return out, last * np.exp(log_decay[..., -1:, None]) if v.shape[2] == 65 else last


def last_states_gradient_dropped(*operands, state_gradient=None, **options):
    return BACKWARD(*operands, **options)


def gradient_stops_at_a_chunk(gradient, *operands, **options):
    early = np.where(np.arange(gradient.shape[2])[:, None] < 64, gradient, 0)
    cut, right = BACKWARD(early, *operands, **options), BACKWARD(gradient, *operands, **options)
    return *right[:2], np.concatenate([cut[2][:, :, :64], right[2][:, :, 64:]], 2), *right[3:]


def taps_reversed(x, weight, **options):
    return CONVOLUTION(x, weight[:, ::-1], **options)


def short_input_drops_the_state(x, weight, **options):
    return CONVOLUTION(x, weight, **options)[0], CONVOLUTION(x, weight)[1]


FAULTS = {
    key_heads_tiled: "gated_delta_rule/bfloat16/values/step",
    state_in_sixteen_bits: "gated_delta_rule/float16/values/step",
    keys_in_tf32: "gated_delta_rule/float32/values/step",
    decay_in_the_inputs_dtype: "gated_delta_rule/bfloat16/with-float32/values",
    padding_decays_the_state: "gated_delta_rule/float32/values/past-a-chunk",
    last_states_gradient_dropped: "gated_delta_rule_backward/bfloat16/values/step",
    gradient_stops_at_a_chunk: "gated_delta_rule_backward/float32/values/past-a-chunk",
    taps_reversed: "causal_conv1d/float16/values",
    short_input_drops_the_state: "causal_conv1d/float32/values",
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_planted_fault_is_caught(kernel):
    assert verdict(FAULTS[kernel], kernel) == "wrong"


def operands(time, width, heads=4, least_log_decay=-0.2):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 1, heads // 2, time, width))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    gates = (rng.uniform(*ends, (1, heads, time)) for ends in ((least_log_decay, 0), (0, 1)))
    return [x.astype(np.float32) for x in (q, k, rng.normal(size=(1, heads, time, width)), *gates)]


def in_parts(arrays, cuts, device):
    state, outs = None, []
    for start, stop in pairwise(cuts):
        part = (tp.asarray(x[:, :, start:stop], device=device) for x in arrays)
        out, state = tp.gated_delta_rule(*part, state)
        outs.append(out.numpy())
    return np.concatenate(outs, 2), state.numpy()


def test_a_text_may_be_cut_anywhere(device):
    arrays = operands(131, 37)
    whole, cut = (
        in_parts(arrays, (0, 131), device),
        in_parts(arrays, (0, 1, 1, 70, 71, 131), device),
    )

    for wanted, got in zip(CONTRACTS["gated_delta_rule"].reference(*arrays), cut, strict=True):
        assert wanted.measure(got, GROWTH["random"], False).ratio.max() <= 1
    if device.startswith("cpu"):
        assert all(map(np.array_equal, whole, cut))


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_at_a_models_width_the_error_is_far_below_the_bound(device):
    """The bound follows the lengths of whole columns, and so is wide for wide heads."""
    arrays = operands(200, 128, heads=2, least_log_decay=-0.01)
    tensors = [tp.asarray(x, device=device) for x in arrays]
    got = [*tp.gated_delta_rule(*tensors), *gated_delta_rule_backward(tensors[2], *tensors)]
    wanted = [
        *CONTRACTS["gated_delta_rule"].reference(*arrays),
        *CONTRACTS["gated_delta_rule_backward"].reference(arrays[2], *arrays),
    ]

    for ours, exact in zip(got, wanted, strict=True):
        assert np.std(ours.numpy() - exact.value) < 1e-6 * np.std(exact.value)


def test_gradients_pass_through_both_states_from_part_to_part(device):
    rng = np.random.default_rng(0)
    given = [rng.normal(size=shape) / 2 for shape in ((2, 9, 6), (6, 4), (2, 3, 6), (2, 1, 2, 2))]

    def loss(inputs, cuts):
        x, weight, recent, state = inputs
        total = 0
        for start, stop in pairwise(cuts):
            y, recent = tp.causal_conv1d(x[:, start:stop], weight, recent)
            gate = tp.sigmoid(y[:, None, :, 0])
            out, state = tp.gated_delta_rule(*tp.split(y[:, None], 3, -1), -gate, gate, state)
            # The results of the first tokens go unused.
            total = total + tp.sum(tp.sin(out[:, :, max(2 - start, 0) :])) if stop > 2 else total
        return total + tp.sum(state * state) + tp.sum(recent * recent)

    inputs = [tp.asarray(x, device=device) for x in given]
    whole, cut = (tp.value_and_grad(loss)(inputs, cuts)[1] for cuts in ((0, 9), (0, 2, 3, 9)))

    for wanted, got in zip(whole, cut, strict=True):
        assert np.abs(wanted.numpy()).mean() > 1e-4
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-9, atol=1e-13)


def test_the_body_takes_ops_by_the_chunk_and_not_by_the_token():
    counted = []
    with intercept(lambda plan, _, run: counted.append(plan) or run()):
        tp.gated_delta_rule(*(tp.asarray(x, device="numpy") for x in operands(2048, 2)))

    assert 32 < sum(not plan.is_view for plan in counted) < 2048 / 4


def test_the_gradient_holds_no_state_for_each_token():
    printed = output_of("""
        import resource
        import tensorproof as tp
        from tensorproof.kernels.ops.delta_rule import gated_delta_rule_backward

        def peak_bytes():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        tp.backends.set_threads(2)
        x, gate = tp.full((1, 1, 8192, 128), 0.05), tp.full((1, 1, 8192), 0.5)
        before = peak_bytes()
        gated_delta_rule_backward(x, x, x, x, -gate, gate)
        print(peak_bytes() - before)
    """)

    assert int(printed) < 8192 * 128 * 128 * 4 / 8


@pytest.mark.parametrize("reads_the_old", [False, True])
def test_a_replayed_step_updates_its_state_as_plain_calls_do(reads_the_old):
    arrays = operands(5, 70)
    state = tp.Variable(tp.zeros((1, 4, 70, 70)))

    @tp.capture
    def step(*token):
        out, new = tp.gated_delta_rule(*token, state)
        old = tp.sum(state) if reads_the_old else None
        state.assign(new)
        return out, old

    results = [step(*(tp.asarray(x[:, :, t : t + 1].copy()) for x in arrays)) for t in range(5)]

    out, last = in_parts(arrays, (0, 5), "cpu")
    assert np.array_equal(np.concatenate([x.numpy() for x, _ in results], 2), out)
    assert np.array_equal(state.numpy(), last)
    if reads_the_old:
        assert (
            results[-1][1].item() == tp.sum(tp.asarray(in_parts(arrays, (0, 4), "cpu")[1])).item()
        )
