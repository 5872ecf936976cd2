"""`tp.random`: keys, and draws that depend on nothing but their key."""

from tensorproof.kernels.ops.random import (
    bernoulli,
    bits,
    categorical,
    key,
    normal,
    randint,
    split,
    uniform,
)

__all__ = ["bernoulli", "bits", "categorical", "key", "normal", "randint", "split", "uniform"]
