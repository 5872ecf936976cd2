"""The distinct elements, in ascending order. Each NaN is distinct, and -0 is the same as +0.

A value is the element at its first occurrence, which also gets its gradient.
"""

from typing import NamedTuple

from tensorproof import kernels as tp
from tensorproof.array_api.algorithms.positions import true_positions
from tensorproof.kernels import Tensor, rules


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


class _Runs:
    """The runs of equal elements in a tensor's stable sort."""

    def __init__(self, user: str, x: Tensor) -> None:
        with rules.errors_of(user):
            self.shape = rules.spec_of(x).shape
        flat = x.flatten()
        self.order = tp.argsort(flat)
        ordered = tp.index_select(tp.stop_gradient(flat), self.order)
        first = tp.ones(min(flat.size, 1), "bool", flat.device)
        self.is_start = tp.concat([first, ordered[1:] != ordered[:-1]])
        self.starts = true_positions(user, self.is_start)
        self.indices = tp.index_select(self.order, self.starts)
        self.values = tp.index_select(flat, self.indices)

    def counts(self) -> Tensor:
        return tp.pad(self.starts, (0, 1), constant_values=self.order.size)[1:] - self.starts

    def inverse_indices(self) -> Tensor:
        runs = tp.index_add(tp.full_like(self.order, -1), self.order, tp.cumsum(self.is_start))
        return tp.reshape(runs, self.shape)


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct elements, as a vector."""
    return _Runs("unique_values", x).values


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The distinct elements, and how often each occurs."""
    runs = _Runs("unique_counts", x)
    return UniqueCounts(runs.values, runs.counts())


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The distinct elements, and in the shape of `x` each element's place among them."""
    runs = _Runs("unique_inverse", x)
    return UniqueInverse(runs.values, runs.inverse_indices())


def unique_all(x: Tensor, /) -> UniqueAll:
    """What the other three give, and the row-major position of each first occurrence."""
    runs = _Runs("unique_all", x)
    return UniqueAll(runs.values, runs.indices, runs.inverse_indices(), runs.counts())
