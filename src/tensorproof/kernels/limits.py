"""The ranges and precisions of the dtypes."""

from typing import NamedTuple

import ml_dtypes

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.tensor import Tensor


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    """The gap between 1 and the next number above it."""
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(op: str, kind: DTypeLike | Tensor, allowed: tuple[DType, ...]) -> DType:
    with rules.errors_of(op):
        own = getattr(kind, "dtype", None)
        dtype = own if isinstance(own, DType) else dtypes.as_dtype(kind)
        return rules.choose_dtype(dtype, dtype, allowed)


def finfo(type: DTypeLike | Tensor, /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's, as Python numbers."""
    dtype = _dtype_of("finfo", type, dtypes.FLOATS)
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    eps, greatest, least, smallest_normal = limits
    return FloatInfo(8 * dtype.itemsize, eps, greatest, least, smallest_normal, dtype)


def iinfo(type: DTypeLike | Tensor, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's, as Python numbers."""
    dtype = _dtype_of("iinfo", type, dtypes.INTEGERS)
    values = dtypes.integer_range(dtype)
    return IntegerInfo(8 * dtype.itemsize, values[-1], values[0], dtype)
