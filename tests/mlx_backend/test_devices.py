"""Loading the two devices, their limits, and their agreement with `cpu`."""

import sys

import mlx.core as mx
import numpy as np
import pytest
from processes import run_python

import tensorproof as tp
from tensorproof.backends import mlx as loaders
from tensorproof.kernels import dtypes


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac may have Metal")
def test_metal_elsewhere_says_what_it_needs_in_one_line():
    finished = run_python("-m", "tensorproof", "conform", "--device", "metal")

    (line,) = finished.stderr.splitlines()
    assert finished.returncode != 0
    assert "Apple silicon" in line
    assert "mlx-cpu" in line


def test_an_old_mlx_is_refused(monkeypatch):
    monkeypatch.setattr(mx, "__version__", "0.32.1.dev20260101")

    with pytest.raises(tp.DeviceError, match=r"needs MLX 0\.32\.5, not 0\.32\.1.*pip install"):
        loaders.load_cpu.__wrapped__(None)


def test_a_missing_mlx_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", None)

    with pytest.raises(tp.DeviceError, match=r"pip install .*\[mlx\]"):
        loaders.load_cpu.__wrapped__(None)


def test_a_mac_without_a_gpu_is_sent_to_mlx_cpu(metal, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mx.metal, "is_available", lambda: False)

        with pytest.raises(tp.DeviceError, match="no Metal GPU; mlx-cpu"):
            tp.zeros(1, device=metal)


@pytest.mark.parametrize("device", ["metal:0", "mlx-cpu:avx2"])
def test_there_are_no_variants(device):
    with pytest.raises(ValueError, match="has no variants"):
        tp.zeros(1, device=device)


def test_an_axis_too_long_for_mlx_is_refused(either):
    one = tp.ones((), "u8", either)

    with pytest.raises(MemoryError, match=r"^broadcast_to: .* at most 2,147,483,647$"):
        tp.broadcast_to(one, (2**31,))
    with pytest.raises(MemoryError, match=r"^argmax: .* at most 2,147,483,647$"):
        tp.argmax(tp.broadcast_to(one, (2**16, 2**16)))


@pytest.mark.parametrize(
    ("draw", "dtype"),
    [("bits", dtype) for dtype in dtypes.UNSIGNED] + [("uniform", d) for d in dtypes.FLOATS],
    ids=str,
)
def test_one_key_gives_the_bits_of_cpu(draw, dtype, either):
    def drawn(device):
        key = tp.random.split(tp.random.key(2**63 + 12345, device), 3)[2]
        return getattr(tp.random, draw)(key, (33, 65), dtype).numpy().tobytes()

    assert drawn(either) == drawn("cpu")


@pytest.mark.parametrize("dtype", [tp.int32, tp.int64, tp.uint32, tp.uint64], ids=str)
def test_integers_beside_every_tie_round_once_to_bfloat16(dtype, either):
    limits = dtypes.integer_range(dtype)
    ties = [(0x101 + 2 * odd) << shift for shift in range(56) for odd in (0, 1)]
    near = [sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    values = np.array([n for n in near if n in limits], dtype.numpy)

    got, wanted = (tp.cast(tp.asarray(values, device=d), "bf16") for d in (either, "numpy"))

    assert got.tolist() == wanted.tolist()


@pytest.mark.parametrize("width", [64, 48])
@pytest.mark.parametrize("queries", [1, 3, 9])
def test_nothing_past_the_live_keys_matters(queries, width, either):
    """Only one of Metal's attention kernels skips hidden keys, and the shapes choose it."""
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.normal(size=(3, heads, time, width)).astype(np.float32)
        for heads, time in ((4, queries), (2, 12), (2, 12))
    )
    lengths = [0, 2, 11]
    for row, length in enumerate(lengths):
        k[row, :, length:] = v[row, :, length:] = np.nan

    def attended(device):
        *operands, live = (tp.asarray(x, device=device) for x in (q, k, v, lengths))
        return tp.attention(*operands, causal=True, key_length=live).numpy()

    np.testing.assert_allclose(attended(either), attended("numpy"), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("window", [3, 9])
@pytest.mark.parametrize("queries", [1, 3, 9])
def test_a_window_with_sinks_ignores_the_keys_before_it(queries, window, either):
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.normal(size=(2, heads, time, 64)).astype(np.float32)
        for heads, time in ((4, queries), (2, 12), (2, 12))
    )
    passed = max(12 - queries - window + 1, 0)
    k[1, :, :passed] = v[1, :, :passed] = np.nan

    def attended(device):
        given = (q, k, v, [2, 12], [1.0, -np.inf, 3.0, -2.0])
        *operands, live, sinks = (tp.asarray(x, device=device) for x in given)
        options = {"key_length": live, "window": window, "sinks": sinks}
        return tp.attention(*operands, causal=True, **options).numpy()

    np.testing.assert_allclose(attended(either), attended("numpy"), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("shape", [(1,), (0,), (1, 3), (3, 1), (2, 0)])
def test_an_array_that_is_reversed_along_a_short_axis_is_uploaded(shape):
    x = np.flip(np.arange(np.prod(shape)).reshape(shape), int(np.argmin(shape)))

    assert tp.asarray(x, device="mlx-cpu").tolist() == x.tolist()
