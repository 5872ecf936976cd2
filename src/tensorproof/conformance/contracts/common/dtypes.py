"""The 13 dtypes by name, their limits, and exact conversion between them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]
Values: TypeAlias = Array | float
"""A value for each element, or one number for all of them."""
Mask: TypeAlias = Array | np.bool_ | bool
"""Which elements are meant: those that are true, or all, or none."""
Shape: TypeAlias = tuple[int, ...]
PadWidth: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]]

UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
SIGNED = ("int8", "int16", "int32", "int64")
INTEGERS = UNSIGNED + SIGNED
FLOATS = ("float16", "bfloat16", "float32", "float64")
# These can overflow their accumulator, in sums and products that a float64 reference still holds.
WIDE_RANGE = ("bfloat16", "float32")
NUMERIC = INTEGERS + FLOATS
ALL = ("bool", *NUMERIC)

NUMPY: dict[str, np.dtype[np.generic]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in ALL
}
_NAMES = {dtype: name for name, dtype in NUMPY.items()}


class FloatFormat(NamedTuple):
    """A binary floating-point format."""

    precision: int
    max_exponent: int

    @property
    def unit(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.precision

    @property
    def largest(self) -> float:
        return (2 - 2 * self.unit) * 2.0**self.max_exponent

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.max_exponent)

    @property
    def smallest(self) -> float:
        return self.smallest_normal * 2 * self.unit


FORMATS = {
    "float16": FloatFormat(11, 15),
    "bfloat16": FloatFormat(8, 127),
    "float32": FloatFormat(24, 127),
    "float64": FloatFormat(53, 1023),
}


def name_of(array: Array) -> str:
    return _NAMES.get(array.dtype) or str(array.dtype)


def is_float(array: Array) -> bool:
    return name_of(array) in FORMATS


def bit_width(dtype: str) -> int:
    return 8 * NUMPY[dtype].itemsize


@cache
def limits(dtype: str) -> tuple[int, int]:
    """The least and greatest value of an integer dtype or of bool."""
    if dtype == "bool":
        return 0, 1
    bits = bit_width(dtype)
    return (0, 2**bits - 1) if dtype in UNSIGNED else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def accumulator(dtype: str) -> str:
    """The dtype in which values of `dtype` are summed and multiplied."""
    if dtype in FLOATS:
        return "float64" if dtype == "float64" else "float32"
    return "uint64" if dtype in UNSIGNED else "int64"


def wide(array: ArrayLike) -> Array:
    """Floats as float64, which holds every one of them exactly."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.asarray(array, np.float64)


def each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, np.ravel(x).tolist()), np.float64).reshape(np.shape(x))


def summed_to(terms: Values, shape: Shape) -> Array:
    """Undo broadcasting."""
    total = np.sum(terms, tuple(range(np.ndim(terms) - len(shape))))
    return np.asarray(np.sum(total, tuple(a for a, n in enumerate(shape) if n == 1), keepdims=True))


def comparable(array: Array) -> Array:
    """The same values in a dtype whose comparisons NumPy implements itself."""
    return wide(array) if is_float(array) else array


def bits_of(array: Array) -> Array:
    return array.view(f"u{array.dtype.itemsize}")


def python_integers(array: Array) -> Array:
    """An object array of Python integers, whose arithmetic never wraps."""
    return array.astype(object)


def wrap(integers: ArrayLike, dtype: str) -> Array:
    """Python integers reduced modulo 2^bits into `dtype`."""
    residues = np.asarray(np.asarray(integers, object) & (2**64 - 1), np.uint64)
    return residues.astype(NUMPY[dtype])


def round_to(values: ArrayLike, dtype: str) -> Array:
    """Round float64 values to a float dtype once, to nearest even.

    ml_dtypes goes through float32 and so rounds twice. Here the value is rounded on the target's
    own grid while still in float64, which leaves the last conversion nothing to round.
    """
    if dtype == "float64":
        return wide(values)
    values = wide(values)
    form = FORMATS[dtype]
    spacing = np.maximum(np.frexp(values)[1], 2 - form.max_exponent) - form.precision
    with np.errstate(over="ignore", invalid="ignore"):
        rounded: Array = np.asarray(np.ldexp(np.rint(np.ldexp(values, -spacing)), spacing))
        return rounded.astype(NUMPY[dtype])


def convert(array: Array, dtype: str) -> Array:
    """The contract's cast."""
    if dtype == "bool":
        return np.asarray(comparable(array) != 0)
    if dtype in FLOATS:
        return round_to(array, dtype) if is_float(array) else _integers_to_float(array, dtype)
    if not is_float(array):
        return wrap(python_integers(array), dtype)
    least, greatest = limits(dtype)
    # Python compares a float with an integer exactly, and int() truncates toward zero.
    floats = wide(array).ravel().tolist()
    saturated = [int(min(max(x, least), greatest)) if x == x else 0 for x in floats]
    return np.array(saturated, NUMPY[dtype]).reshape(array.shape)


def _integers_to_float(array: Array, dtype: str) -> Array:
    if array.dtype.itemsize < 8:
        return round_to(array, dtype)
    keep = float if dtype == "float64" else _round_to_odd
    return round_to([keep(n) for n in array.ravel().tolist()], dtype).reshape(array.shape)


def _round_to_odd(integer: int) -> float:
    """Cut to 53 bits and set the last if any was lost, so a later rounding sees no false tie."""
    magnitude = abs(integer)
    lost = max(magnitude.bit_length() - 53, 0)
    kept = (magnitude >> lost | (magnitude % (1 << lost) != 0)) << lost
    return float(kept if integer >= 0 else -kept)


def as_operand(value: Array | float, dtype: str) -> Array:
    """An array as it is, or a Python scalar in the dtype of the tensor that it meets."""
    if isinstance(value, np.ndarray):
        return value
    if dtype not in FLOATS:
        return np.array(value, NUMPY[dtype])
    if isinstance(value, int) and dtype != "float64":
        value = _round_to_odd(value)
    return round_to(value, dtype)


def has_subnormals(array: Array) -> bool:
    if not is_float(array):
        return False
    sizes = np.abs(wide(array))
    return bool(((sizes > 0) & (sizes < FORMATS[name_of(array)].smallest_normal)).any())


def flush_subnormals(array: Array) -> Array:
    if not is_float(array):
        return array
    values = wide(array)
    tiny = np.abs(values) < FORMATS[name_of(array)].smallest_normal
    return np.where(tiny, np.copysign(0.0, values), values).astype(array.dtype)
