"""Steps that keep a body's intermediate values in range, or show that they left it."""

import math

import ml_dtypes

from tensorproof.kernels import dtypes
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.elementwise import clip, isfinite, log, where
from tensorproof.kernels.ops.layout import bitcast
from tensorproof.kernels.tensor import Tensor


def last_exponent(dtype: DType) -> int:
    """Up to here, both a power of two and its inverse are normal numbers."""
    return -int(ml_dtypes.finfo(dtype.numpy).minexp)  # type: ignore[no-untyped-call]


def smallest_normal(dtype: DType) -> float:
    return 2.0 ** -last_exponent(dtype)


def nan_unless_finite(x: Tensor) -> Tensor:
    """For a value whose overflow a later step would hide, as a division or `exp` does."""
    return x + x * 0


def power_of_two(exponent: Tensor, dtype: DType) -> Tensor:
    word, fraction_bits = (dtypes.int64, 52) if dtype is dtypes.float64 else (dtypes.int32, 23)
    return bitcast(cast(exponent + (last_exponent(dtype) + 1), word) << fraction_bits, dtype)


def split_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    """A fraction near 1 in size, and the int64 power of two that makes it `x`.

    The power comes from a logarithm, since a gradient cannot pass through the bits of `x`.
    """
    size = where(isfinite(x) & (x != 0), abs(x), 1)
    last = last_exponent(x.dtype)
    exponent = clip(cast(log(size) * (1 / math.log(2)), dtypes.int64), -last, last)
    return x * power_of_two(-exponent, x.dtype), exponent


def join_exponent(fraction: Tensor, exponent: Tensor) -> Tensor:
    """`fraction * 2 ** exponent`. Three factors span the range from any normal fraction."""
    last = last_exponent(fraction.dtype)
    for _ in range(3):
        part = clip(exponent, -last, last)
        fraction, exponent = fraction * power_of_two(part, fraction.dtype), exponent - part
    return fraction
