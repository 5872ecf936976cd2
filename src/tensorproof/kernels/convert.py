"""The cast contract on host arrays, for data on its way in and for the NumPy back end."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from tensorproof.kernels import dtypes
from tensorproof.kernels.dtypes import DType

HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Scalar: TypeAlias = bool | int | float


class SupportsArray(Protocol):
    def __array__(self) -> HostArray: ...


class SupportsDLPack(Protocol):
    """Libraries differ in the keywords that they take."""

    @property
    def __dlpack__(self) -> Callable[..., object]: ...


TensorLike: TypeAlias = Scalar | SupportsArray | SupportsDLPack | Sequence["TensorLike"]
"""What `tp.asarray` takes."""


def cast_array(array: HostArray, target: DType) -> HostArray:
    """`array` in `target`: one rounding to a float, saturation from a float to an integer."""
    source = dtypes.as_dtype(array.dtype)
    if source is target:
        return array
    # Flat, so that no step turns a 0-d array into a scalar.
    flat = array.reshape(-1)
    with np.errstate(all="ignore"):
        if source in (dtypes.float16, dtypes.bfloat16):
            flat = flat.astype(np.float32)
        if target is dtypes.bool_:
            flat = flat != 0
        elif source.is_float and target.is_integer:
            flat = _saturate(flat, target)
        elif target.is_float and target.itemsize == 2 and flat.dtype != np.float32:
            flat = _float32_rounded_to_odd(flat)
        return flat.astype(target.numpy, copy=False).reshape(array.shape)


def _saturate(values: HostArray, target: DType) -> HostArray:
    limits = dtypes.integer_range(target)
    too_high, too_low = values >= float(limits.stop), values <= float(limits.start)
    result = np.where(too_high | too_low | np.isnan(values), 0, values).astype(target.numpy)
    result[too_high] = limits.stop - 1
    result[too_low] = limits.start
    return result


def _float32_rounded_to_odd(values: HostArray) -> HostArray:
    """Truncate, and set the last bit if anything was lost.

    That bit keeps an inexact value off the ties of a narrower format, so rounding this result to
    16 bits equals rounding the original once.
    """
    if values.dtype.kind in "iu" and values.itemsize == 8:
        magnitude = np.abs(values).view(np.uint64)
        lost = magnitude & 0x7FF
        folded = magnitude - lost | (lost != 0).astype(np.uint64) << 11
        values = np.where(magnitude >> 53, folded, magnitude) * np.where(values < 0, -1.0, 1.0)
    exact = values.astype(np.float64, copy=False)
    nearest = exact.astype(np.float32)
    bits = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))
    rounded: HostArray = (bits | (nearest != exact)).view(np.float32)
    return rounded


def scalar_array(value: Scalar, dtype: DType) -> HostArray:
    """A Python number as a 0-d array of `dtype`. One that does not fit is a TypeError."""
    if dtype.is_float:
        if isinstance(value, float) or abs(value) <= dtypes.largest_finite(dtypes.float64):
            whole = isinstance(value, int) and -(1 << 63) <= value < 1 << 64
            array = cast_array(np.array(value if whole else float(value)), dtype)
            if math.isfinite(array.item()) or not math.isfinite(value):
                return array
    elif (isinstance(value, int) or value.is_integer()) and (
        int(value) in dtypes.integer_range(dtype)
    ):
        return np.array(int(value), dtype.numpy)
    raise TypeError(f"{value!r} does not fit {dtype}; cast the tensor with tp.cast")
