"""Searching, sorting and sets. The shapes of `nonzero` and `unique_*` depend on the values."""

from typing import Literal, TypeVar

from tensorproof import kernels as tp
from tensorproof.array_api import algorithms
from tensorproof.array_api.algorithms.unique import UniqueAll, UniqueCounts, UniqueInverse
from tensorproof.array_api.array import Array
from tensorproof.array_api.promotion import plain, promoted
from tensorproof.array_api.subscripts import from_either_end
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.rules import Axes
from tensorproof.kernels.tensor import Operand, Tensor

Parts = TypeVar("Parts", UniqueAll, UniqueCounts, UniqueInverse)


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return Array(tp.argmax(x, axis, keepdims))


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return Array(tp.argmin(x, axis, keepdims))


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return Array(algorithms.count_nonzero(x, axis=axis, keepdims=keepdims))


def nonzero(x: Tensor, /) -> tuple[Array, ...]:
    return tuple(map(Array, algorithms.nonzero(plain("nonzero", x))))


def where(condition: Tensor, x1: Operand, x2: Operand, /) -> Array:
    if isinstance(x1, Operators) or isinstance(x2, Operators):
        x1, x2 = promoted("where", (x1, x2))
    return Array(tp.where(condition, x1, x2))


def searchsorted(
    x1: Tensor,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Tensor | None = None,
) -> Array:
    table, values = promoted("searchsorted", (x1, x2))
    if sorter is not None:
        sorter = from_either_end(plain("searchsorted", sorter, "sorter"), table.size)
    return Array(algorithms.searchsorted(table, values, side=side, sorter=sorter))


def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Array:
    """It is stable in any case."""
    return Array(tp.argsort(x, axis, descending))


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """It is stable in any case."""
    return Array(tp.sort(x, axis, descending))


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Array:
    return Array(algorithms.isin(*promoted("isin", (x1, x2)), invert=invert))


def _as_arrays(parts: Parts) -> Parts:
    return type(parts)(*map(Array, parts))


def unique_all(x: Tensor, /) -> UniqueAll:
    return _as_arrays(algorithms.unique_all(plain("unique_all", x)))


def unique_counts(x: Tensor, /) -> UniqueCounts:
    return _as_arrays(algorithms.unique_counts(plain("unique_counts", x)))


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    return _as_arrays(algorithms.unique_inverse(plain("unique_inverse", x)))


def unique_values(x: Tensor, /) -> Array:
    return Array(algorithms.unique_values(plain("unique_values", x)))
