"""The products on `cpu`, at the sizes where a kernel changes its way."""

import numpy as np
import pytest

import tensorproof as tp
from tensorproof.backends.cpu import _native

# M, K, N: each count of vectors of rows, ragged ends, and several blocks of every side.
SHAPES = [
    (9, 193, 197),
    (16, 4131, 521),
    (23, 513, 512),
    (29, 512, 2051),
    (37, 515, 517),
    (47, 2050, 529),
    (64, 545, 533),
    (601, 520, 13),
    (67, 1602, 1091),
    (791, 34, 49),
    (103, 1601, 131),
]


def stored(values, dtype, transposed):
    x = tp.cast(tp.asarray(values.T.copy() if transposed else values, device="cpu"), dtype)
    return x.T if transposed else x


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_whole_numbers_multiply_exactly_in_every_layout(m, k, n, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    exact = tp.asarray(a @ b, device="cpu")
    for turns_a, turns_b in np.ndindex(2, 2):
        for out in ("float32", "bfloat16"):
            found = tp.matmul(stored(a, dtype, turns_a), stored(b, dtype, turns_b), out)
            assert tp.all(found == tp.cast(exact, out)), (turns_a, turns_b, out)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_batches_of_wide_rows_meet_any_weights(dtype):
    rng = np.random.default_rng(2)
    a = rng.integers(-999, 1000, (2, 19, 2 * 531)).astype(np.float32)
    b = rng.integers(-9, 10, (2, 515, 531)).astype(np.float32)
    a[1, -1, -2] = b[0, -1, -1] = np.inf
    x, weights = tp.asarray(a, device="cpu")[..., ::2], stored(b, dtype, False).mT
    with np.errstate(invalid="ignore"):
        exact = np.einsum("bmk,bnk->bmn", a[..., ::2], b)
    np.testing.assert_array_equal(tp.matmul(x, weights).numpy(), exact)


@pytest.mark.parametrize("m", [13, 40, 70])
@pytest.mark.parametrize(
    ("left", "right"), [(-130, 20), (20, -130), (-60, -70), (-100, -12), (-3, -109)]
)
def test_one_small_term_is_not_flushed(m, left, right):
    """Its product is subnormal, or has a subnormal factor, or is the least that pairs may take."""
    k, n = 2083, 203
    for row, term, column in ((0, 0, 0), (m - 1, k - 1, n - 1), (7, 2049, 100)):
        a, b = np.zeros((m, k), np.float32), np.zeros((k, n), np.float32)
        a[row, term], b[term, column] = 1.5 * 2.0**left, -1.5 * 2.0**right
        for turns_a, turns_b in np.ndindex(2, 2):
            operands = stored(a, "bfloat16", turns_a), stored(b, "bfloat16", turns_b)
            found = tp.matmul(*operands, "float32").numpy()
            assert found[row, column] == -2.25 * 2.0 ** (left + right)
            assert np.count_nonzero(found) == 1


@pytest.mark.parametrize("m", [16, 50, 130])
def test_a_small_weight_changes_the_same_bits_with_any_threads(m, threads):
    rng = np.random.default_rng(1)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((m, 512), (512, 1000)))
    b[5, 333] = 1e-37
    operands = stored(a, "bfloat16", False), stored(b, "bfloat16", True)
    results = set()
    for count in (1, 2, 5):
        threads(count)
        results.add(tp.matmul(*operands, "float32").numpy().tobytes())
    assert len(results) == 1


@pytest.mark.skipif(not _native.has_fast_bfloat16_pairs(), reason="needs AMD's bfloat16 pairs")
@pytest.mark.parametrize(
    ("m", "turns_a", "kernel"),
    [
        (16, False, "streamed_pairs"),
        (16, True, "streamed"),
        (65, False, "bfloat16_pairs"),
        (65, True, "bfloat16_pairs"),
    ],
)
def test_the_rows_choose_the_kernel(m, turns_a, kernel):
    a = stored(np.ones((m, 512), np.float32), "bfloat16", turns_a)
    b = stored(np.ones((512, 512), np.float32), "bfloat16", True)
    before = _native.kernel_usage()[f"matmul_{kernel}"]
    tp.matmul(a, b)
    assert _native.kernel_usage()[f"matmul_{kernel}"] != before
