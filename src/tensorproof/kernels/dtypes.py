"""The 13 element types. Each exists once, so `is` compares them."""

import builtins
from contextlib import suppress
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np


class DType:
    """An element type, such as `tp.float32`. It equals each of its spellings."""

    __slots__ = ("is_float", "is_integer", "itemsize", "name", "numpy")
    numpy: np.dtype[Any]
    name: str
    itemsize: int
    is_float: builtins.bool
    is_integer: builtins.bool

    def __new__(cls, spelling: "DTypeLike") -> "DType":
        return as_dtype(spelling)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a dtype cannot be changed")

    def __eq__(self, other: object) -> builtins.bool:
        try:
            return isinstance(other, (DType, str, np.dtype, type)) and self is as_dtype(other)
        except TypeError:
            return False

    __hash__ = object.__hash__

    @property
    def dtype(self) -> np.dtype[Any]:
        """What lets NumPy take this as a dtype."""
        return self.numpy

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return as_dtype, (self.name,)


DTypeLike: TypeAlias = DType | str | np.dtype[Any] | type


def _define(scalar_type: type) -> DType:
    dtype, numpy = object.__new__(DType), np.dtype(scalar_type)
    facts = {"is_float": "float" in numpy.name, "is_integer": numpy.kind in "iu", "numpy": numpy}
    for name, value in (facts | {"name": numpy.name, "itemsize": numpy.itemsize}).items():
        object.__setattr__(dtype, name, value)
    return dtype


bool_ = _define(np.bool_)
uint8, uint16, uint32, uint64 = map(_define, (np.uint8, np.uint16, np.uint32, np.uint64))
int8, int16, int32, int64 = map(_define, (np.int8, np.int16, np.int32, np.int64))
float16, float32, float64 = map(_define, (np.float16, np.float32, np.float64))
bfloat16 = _define(ml_dtypes.bfloat16)

BOOL = (bool_,)
UNSIGNED = (uint8, uint16, uint32, uint64)
SIGNED = (int8, int16, int32, int64)
INTEGERS = UNSIGNED + SIGNED
FLOATS = (float16, bfloat16, float32, float64)
NUMERIC = INTEGERS + FLOATS
ALL = BOOL + NUMERIC


def _short_name(dtype: DType) -> str:
    return dtype.name.replace("uint", "u").replace("int", "i").replace("float", "f")


_BY_NAME = {name: dtype for dtype in ALL for name in (dtype.name, _short_name(dtype))}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL}


def as_dtype(dtype: object) -> DType:
    """The dtype that `tp.float32`, `"float32"`, `"f32"` or a NumPy dtype names."""
    found: DType | None = None
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str):
        # Never through NumPy, to which "i8" means eight bytes.
        found = _BY_NAME.get(dtype.lower())
    elif isinstance(dtype, np.dtype | type):
        with suppress(TypeError):  # An abstract type is no dtype, and some have no byte order.
            found = _BY_NUMPY.get(np.dtype(dtype).newbyteorder("="))
    if found is None:
        name = dtype.name if isinstance(dtype, np.dtype) else getattr(dtype, "__name__", dtype)
        raise TypeError(f"unknown dtype {name!r}; use one of {', '.join(d.name for d in ALL)}")
    return found


def accumulator(dtype: DType) -> DType:
    """The dtype in which sums of `dtype` are kept."""
    if dtype.is_float:
        return float64 if dtype is float64 else float32
    return uint64 if dtype in UNSIGNED else int64


def total_dtype(dtype: DType) -> DType:
    """The dtype of a sum or product: floats keep theirs, the rest widen to 64 bits."""
    return dtype if dtype.is_float else accumulator(dtype)


def integer_range(dtype: DType) -> range:
    """Every value of an integer dtype, or of bool."""
    bits = 1 if dtype is bool_ else 8 * dtype.itemsize
    return range(-(1 << bits - 1), 1 << bits - 1) if dtype in SIGNED else range(1 << bits)


def largest_finite(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
