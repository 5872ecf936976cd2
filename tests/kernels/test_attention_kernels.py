"""The paths of `cpu`'s attention that the matrix's sizes leave out."""

import numpy as np
import pytest

import tensorproof as tp


def normal(*shape, dtype="float32", seed=0):
    return tp.asarray(np.random.default_rng(seed).normal(size=shape), dtype, "cpu")


def in_float64(q, k, v, **options):
    wide = (tp.asarray(x.numpy().astype(np.float64), device="numpy") for x in (q, k, v))
    return tp.attention(*wide, **options).numpy()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("live", [9, 67, 260, 1027])
def test_a_decoded_query_has_the_bits_that_it_has_alone(live, dtype):
    q = normal(1, 6, 8, 40)
    k, v = (normal(1, 2, 1100, 40, dtype=dtype, seed=seed) for seed in (1, 2))

    def attend(queries, keys):
        return tp.attention(queries, k, v, True, key_length=tp.asarray([keys], device="cpu"))

    alone = [attend(q[:, :, i : i + 1], live - 7 + i) for i in range(8)]
    np.testing.assert_array_equal(attend(q, live).numpy(), tp.concat(alone, axis=2).numpy())


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(("heads", "queries"), [(32, 300), (10, 19)])
def test_many_queries_a_task_and_many_rows_a_group(heads, queries, window):
    q, k, v = normal(1, heads, queries, 8), normal(1, 2, 333, 8, seed=1), normal(1, 2, 333, 5)
    options = {"causal": True, "window": window}

    found = tp.attention(q, k, v, **options).numpy()

    np.testing.assert_allclose(found, in_float64(q, k, v, **options), rtol=0, atol=3e-6)


@pytest.mark.parametrize("tiny_one", ["q", "k"])
def test_a_subnormal_bfloat16_counts_beside_a_large_one(tiny_one):
    q_size, k_size = (2.0**-127, 2.0**125) if tiny_one == "q" else (2.0**125, 2.0**-127)
    q = tp.asarray(np.full((1, 1, 40, 2), q_size), "bfloat16", "cpu")
    k = tp.asarray(np.array([[[[k_size, k_size], [0, 0]]]]), "bfloat16", "cpu")
    v = tp.asarray([[[[1.0], [0.0]]]], "bfloat16", "cpu")

    found = tp.attention(q, k, v, scale=1.0).numpy().astype(np.float64)

    np.testing.assert_allclose(found, 1 / (1 + np.exp(-0.5)), rtol=2**-8)
