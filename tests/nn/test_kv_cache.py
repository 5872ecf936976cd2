"""A window's ring and a cache of 16 bits give the results of the whole text."""

import gc
import weakref

import numpy as np
import pytest
from captures import counted
from modules import assert_close, noise

import tensorproof as tp
from tensorproof import nn


def attention(**options):
    nn.seed(0)
    layer = nn.Attention(16, 4, 2, 6, rotary=nn.RotaryEmbedding(6), **options)
    if layer.sinks is not None:
        nn.init.normal_(layer.sinks)
    return layer


def feed(layer, cache, x, **options):
    with cache.step(x.shape[1]) as step:
        return layer(x, step, **options)


def in_pieces(layer, cache, x, cuts):
    return tp.concat([feed(layer, cache, piece) for piece in tp.split(x, list(cuts), 1)], 1)


def held_bytes(layer, capacity):
    with nn.Cache(layer, capacity).step(1) as step:
        state = step[layer.attend]
        return state.keys.size * state.keys.dtype.itemsize * 2


@pytest.mark.parametrize("seed", range(8))
def test_any_pieces_of_padded_rows_give_what_each_row_gives_alone(seed, device):
    rng = np.random.default_rng(seed)
    window, length, pad = (1, 2, 5, 19)[seed % 4], 20, int(rng.integers(12)) * (seed > 1)
    layer = attention(window=window, softcap=(None, 0.3)[seed % 2], sinks=seed % 3 == 0)
    x, cuts = noise(2, length, 16, seed=seed), np.flatnonzero(rng.random(length - 1) < 0.4) + 1

    got = in_pieces(layer, nn.Cache(layer, length, 2, [0, pad]), x, cuts.tolist())

    assert_close([got[:1], got[1:, pad:]], [layer(x[:1]), layer(x[1:, pad:])], 5e-6)


def test_a_window_is_the_band_that_a_mask_would_make():
    x, places = noise(1, 9, 16), tp.arange(9)
    band = places > places[:, None] - 3

    assert_close(attention(window=3)(x), attention()(x, mask=band))


def test_a_mask_goes_by_position_and_not_by_slot():
    layer, x = attention(window=4), noise(1, 11, 16)
    cache, bias = nn.Cache(layer, 11), noise(11, 11, seed=1)

    spans = ((0, 3), (3, 4), (4, 9), (9, 10), (10, 11))
    got = [feed(layer, cache, x[:, a:b], mask=bias[a:b]) for a, b in spans]

    assert_close(tp.concat(got, 1), layer(x, mask=bias), 5e-6)


def test_one_recording_serves_every_turn_of_the_ring(device):
    layer, x = attention(window=3), noise(1, 10, 16)
    cache = nn.Cache(layer, 10)
    step, runs = counted(lambda piece: feed(layer, cache, piece))

    got = [step(piece.contiguous()) for piece in tp.split(x, 10, 1)]

    assert_close(tp.concat(got, 1), layer(x), 5e-6)
    assert len(runs) == 1


def test_a_windows_cache_does_not_grow_with_the_context():
    layer = attention(window=5)

    assert held_bytes(layer, 5) == held_bytes(layer, 5000) == 2 * 2 * 5 * 6 * 4
    nn.cache_precision(layer, "float16")
    assert held_bytes(layer, 5000) == 2 * 2 * 5 * 6 * 2


def test_a_snapshot_from_before_the_cache_became_a_ring_still_holds():
    layer, x = attention(window=5), noise(1, 14, 16)
    small, large = nn.Cache(layer, 4), nn.Cache(layer, 14)
    feed(layer, small, x[:, :2])
    snapshot = small.snapshot()
    feed(layer, small, x[:, 2:4])

    large.take_over(small)

    assert (small.can_rewind, large.can_rewind) == (True, False)
    assert_close(feed(layer, large, x[:, 4:]), layer(x)[:, 4:], 5e-6)
    large.restore(snapshot)
    assert_close(feed(layer, large, x[:, 2:]), layer(x)[:, 2:], 5e-6)
    small.restore(snapshot)
    assert_close(feed(layer, small, x[:, 2:4]), layer(x)[:, 2:4], 5e-6)


@pytest.mark.parametrize("time", [1, 4])
def test_a_ring_is_freed_without_a_collection(time):
    layer = attention(window=3)
    cache = nn.Cache(layer, 10, 2, [0, 1])
    alive = weakref.ref(cache)
    gc.disable()
    try:
        feed(layer, cache, noise(2, time, 16))
        del cache
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("window", [None, 3])
def test_later_layers_can_attend_to_the_same_keys(window):
    attend = nn.DotProductAttention(2, 6, rotary=nn.RotaryEmbedding(6), window=window)
    first, second, k, v = (noise(1, 2, 9, 6, seed=seed) for seed in range(4))
    cache, got = nn.Cache(attend, 9), []

    for span in (slice(0, 5), slice(5, 6), slice(6, 9)):
        with cache.step(span.stop - span.start) as step:
            keys = attend.extend(k[:, :, span], v[:, :, span], step)
            got.append([attend.over(q[:, :, span], keys, step) for q in (first, second)])

    for q, parts in zip((first, second), zip(*got, strict=True), strict=True):
        assert_close(tp.concat(parts, 1), attend(q, k, v), 5e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("options", [{}, {"window": 4}, {"softcap": 0.5}, {"sinks": True}])
def test_16_bits_cost_only_their_rounding(dtype, tolerance, options, device):
    layer, x = attention(**options), noise(2, 12, 16)
    nn.cache_precision(layer, dtype)

    got = in_pieces(layer, nn.Cache(layer, 12, 2, [0, 4]), x, [3, 6, 7, 8])

    assert_close([got[:1], got[1:, 4:]], [layer(x[:1]), layer(x[1:, 4:])], tolerance)


@pytest.mark.parametrize("pad", [0, 3])
def test_keys_with_a_large_part_in_common_keep_their_digits_in_float16(pad, device):
    """As Pythia's do, whose products pass 65,504."""
    attend = nn.DotProductAttention(1, 8)
    q, k, v = (noise(1, 1, 9, 8, seed=seed) for seed in range(3))
    is_token = (tp.arange(9) >= pad)[:, None]
    shifted = tp.where(is_token, k + 2.0**16, -(2.0**16))
    nn.cache_precision(attend, "float16")
    cache, got = nn.Cache(attend, 9, padding=[pad]), []

    for span in (slice(0, 2), slice(2, 8), slice(8, 9)):
        with cache.step(span.stop - span.start) as step:
            got.append(attend(q[:, :, span], shifted[:, :, span], v[:, :, span], step))

    wanted = attend(q[:, :, pad:], shifted[:, :, pad:] - 2.0**16, v[:, :, pad:])
    assert_close(tp.concat(got, 1)[:, pad:], wanted, 2e-3)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="`window` needs `causal`"):
        attention(window=2, causal=False)
    with pytest.raises(ValueError, match="window"):
        attention(window=0)
    with pytest.raises(ValueError, match="`softcap` must be above 0"):
        attention(softcap=0)
    with pytest.raises(TypeError, match="float16, bfloat16 or float32, not int8"):
        nn.cache_precision(attention(), "int8")
    with pytest.raises(ValueError, match="Linear has no attention"):
        nn.cache_precision(nn.Linear(2, 2), "float16")


@pytest.mark.parametrize("window", [None, 11])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_trial_on_cpu_has_the_bits_of_single_steps_and_can_be_undone(window, dtype):
    layer = nn.DotProductAttention(2, 16, rotary=nn.RotaryEmbedding(16), window=window)
    nn.cache_precision(layer, dtype)
    with tp.default_device("cpu"):
        q, k, v, wrong = tp.unstack(tp.random.normal(tp.random.key(0), (4, 1, 2, 90, 16)))
        plain, tried = nn.Cache(layer, 90), nn.Cache(layer, 90)

    def attend(cache, start, right, time):
        given = [
            tp.concat([x[:, :, start : start + right], wrong[:, :, : time - right]], axis=2)
            for x in (q, k, v)
        ]
        with cache.step(time) as step:
            step._is_trial = time > 1
            keys = layer.extend(*given[1:], step)
            first, again = (layer.over(given[0], keys, step).numpy() for _ in range(2))
        np.testing.assert_array_equal(first, again)
        return first[:, :right]

    wanted = np.concatenate([attend(plain, start, 1, 1) for start in range(90)], axis=1)
    attend(tried, 0, 1, 1)
    for right in [8, 3, 1, 5, 2, 7] * 3:
        start, trial = tried.length, tried._before_trial(8)
        found = attend(tried, start, right, 8)
        np.testing.assert_array_equal(found, wanted[:, start : start + right])
        tried._undo(trial, start + right)
