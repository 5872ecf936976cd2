"""The contract of attention's window, cap, sinks and 16-bit keys: sound steps pass, faults fail."""

from functools import partial

import numpy as np
import pytest
from conformance.plain_kernels import attention_with_options
from conformance.subjects import ArrayKernel, sound

from tensorproof.conformance import check
from tensorproof.conformance.contracts import attention_option_cases as cases
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.conformance.matrix.selection import select


def in_numpy(
    q, k, v, causal=False, mask=None, scale=None, key_length=None, *, flaw=None, **options
):
    window, cap, sinks = map(options.get, ("window", "softcap", "sinks"))
    (_, heads, queries, width), keys, dtype = q.shape, k.shape[2], q.dtype
    if flaw == "queries_rounded_like_the_keys":
        q = q.astype(k.dtype)
    group, scale = heads // k.shape[1], np.float32(width**-0.5 if scale is None else scale)
    q, k, v = q.astype("f4"), k.astype("f4").repeat(group, 1), v.astype("f4").repeat(group, 1)
    live = keys if key_length is None else key_length.astype(int).reshape(-1, 1, 1, 1)
    key, own = np.arange(keys), live - 1 - causal * np.arange(queries)[::-1, None]
    seen, is_read = key <= own, key[:, None] < live
    if window:
        edge = {
            "window_one_too_long": own - window - 1,
            "window_one_too_short": own - max(window - 1, 1),
            "window_from_the_end_of_the_cache": own - live + keys - window,
            "window_of_the_last_query": live - 1 - window,
            "window_in_whole_tiles": (own - window + 1) // 16 * 16 - 1,
            "window_ignored_in_decoding": own - window if queries > 1 else -1,
        }.get(flaw, own - window)
        seen = seen & (key > edge)
        if flaw != "passed_values_times_zero":
            is_read = seen.any(-2)[..., None]

    def capped(x):
        x = (x + x * 0) / np.float32(cap)
        return (
            cap
            * {
                "tanh_loses_small_scores": lambda: 1 - 2 / (np.exp(2 * x) + 1),
                "tanh_as_a_ratio": lambda: np.expm1(2 * x) / (np.expm1(2 * x) + 2),
                "cap_is_a_clip": lambda: np.clip(x, -1, 1),
            }.get(flaw, lambda: np.tanh(x))()
        )

    scores = q @ k.swapaxes(2, 3)
    if cap and flaw == "cap_before_the_scale":
        scores = capped(scores) * scale
    elif cap and flaw == "cap_after_the_mask":
        scores = (
            cap * np.tanh((scores * scale + mask) / cap)
            if mask is not None
            else capped(scores * scale)
        )
        mask = None
    else:
        scores = capped(scores * scale) if cap else scores * scale
    if mask is not None:
        scores = (
            np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype("f4")
        )
    scores = np.where(seen, scores, -np.inf)

    sink = np.full(heads, -np.inf, "f4") if sinks is None else sinks.astype("f4")
    if sinks is not None:
        sink = {
            "sink_is_scaled": sink * scale,
            "sink_is_capped": capped(sink) if cap else sink,
            "sink_of_the_key_head": sink[np.arange(heads) // group],
            "sink_in_every_split": sink + np.log(max(-(-keys // 512), 1), dtype="f4"),
        }.get(flaw, sink)
    sink = sink[:, None, None]
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    peak = np.maximum(peak, 0 if flaw == "peak_starts_at_zero" else sink)
    peak = np.where(peak == -np.inf, 0, peak)
    terms, of_sink = np.exp(scores - peak), np.exp(sink - peak)
    total = terms.sum(-1, keepdims=True) + of_sink
    mixed = terms @ np.where(is_read, v, 0)
    return np.where(total == 0, 0, mixed / total).astype(dtype)


FLAWS = {
    "window_one_too_long": "bfloat16/values",
    "window_one_too_short": "bfloat16/values",
    "window_from_the_end_of_the_cache": "float16/by-uint8/values",
    "window_of_the_last_query": "float32/values",
    "window_in_whole_tiles": "float32/values",
    "window_ignored_in_decoding": "bfloat16/values",
    "passed_values_times_zero": "float32/special",
    "tanh_loses_small_scores": "float32/values",
    "tanh_as_a_ratio": "float32/overflow",
    "cap_is_a_clip": "bfloat16/values",
    "cap_before_the_scale": "bfloat16/values",
    "cap_after_the_mask": "float32/with-float32/special",
    "sink_is_scaled": "bfloat16/values",
    "sink_is_capped": "float16/values",
    "sink_of_the_key_head": "bfloat16/values",
    "sink_in_every_split": "bfloat16/values",
    "peak_starts_at_zero": "float32/overflow",
    "queries_rounded_like_the_keys": "float32/with-float16/values",
}


def verdicts(cell_id, kernel):
    (job,) = select(ids=[cell_id])
    makers = cases.BACKWARD if "backward" in cell_id else cases.FORWARD
    for case in makers[job.cell.check](job.cell):
        with np.errstate(all="ignore"):
            yield Trial(job.cell, case).judge(ArrayKernel(kernel))


def is_caught(cell_id, kernel):
    return any(
        verdict.status == "wrong" and not verdict.error for verdict in verdicts(cell_id, kernel)
    )


@pytest.mark.parametrize("cell", sorted(set(FLAWS.values())))
def test_plain_float32_steps_pass(cell):
    assert [str(v.failure) for v in verdicts(f"attention/{cell}", in_numpy) if v.failure] == []


@pytest.mark.parametrize(("flaw", "cell"), FLAWS.items(), ids=FLAWS)
def test_a_planted_fault_is_caught(flaw, cell):
    assert is_caught(f"attention/{cell}", partial(in_numpy, flaw=flaw))


right = sound("attention_backward")


def cap_has_a_slope_of_one(gradient, q, k, v, softcap=None, **options):
    return *right(gradient, q, k, v, **options)[:2], *right(
        gradient, q, k, v, softcap=softcap, **options
    )[2:]


def weights_leave_out_the_sinks(*operands, sinks=None, **options):
    return *right(*operands, **options), *right(*operands, sinks=sinks, **options)[3:]


def sinks_miss_the_last_block(gradient, *operands, **options):
    shortened = gradient.copy()
    shortened[:, :, 128:] = 0
    return *right(gradient, *operands, **options)[:3], *right(shortened, *operands, **options)[3:]


def sinks_a_thousandth_off(*operands, **options):
    of_q, of_k, of_v, *of_sinks = right(*operands, **options)
    return of_q, of_k, of_v, *(x * np.float32(1.001) for x in of_sinks)


def keys_miss_the_last_query_in_the_window(*operands, window=None, **options):
    shorter = right(*operands, window=window and max(window - 1, 1), **options)
    of_q, _, *rest = right(*operands, window=window, **options)
    return of_q, shorter[1], *rest


@pytest.mark.parametrize(
    "kernel",
    [
        cap_has_a_slope_of_one,
        weights_leave_out_the_sinks,
        sinks_miss_the_last_block,
        sinks_a_thousandth_off,
        keys_miss_the_last_query_in_the_window,
    ],
)
def test_a_planted_fault_in_the_gradient_is_caught(kernel):
    assert is_caught("attention_backward/float32/values", kernel)


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float64", "strict"), ("float32", "strict"), ("bfloat16", "eager")]
)
def test_check_passes_the_steps_that_transformers_takes(dtype, precision):
    names = ["values/all-options-prefill", "values/window-17-tiled", "values/cap-50-decode"]
    names += [f"gradient/{name}" for name in ("window", "cap", "sinks", "all-options-tiled")]
    ids = [f"attention/{dtype}/{name}" for name in names]

    result = check(
        "attention", attention_with_options, cases=ids, arrays="torch", precision=precision
    )

    result.raise_if_failed()
    assert result.to_json()["left_out"] == {}
    assert (result.precision == "strict") == (precision == "strict")


def test_check_leaves_out_the_options_that_a_kernel_does_not_name():
    def without_options(q, k, v, causal, scale):
        return in_numpy(q, k, v, causal, scale=scale)

    result = check("attention", without_options, "float32", "contiguity")

    result.raise_if_failed()
    assert "fn does not take `window`" in result.to_json()["left_out"]
