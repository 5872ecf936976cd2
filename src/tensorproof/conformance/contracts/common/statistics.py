"""Two computations along the last axis that several families share, each with its error."""

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Growth, K, unit
from tensorproof.conformance.contracts.common.dtypes import Array, Values, name_of, wide


def row_sums(terms: Array) -> Array:
    return np.asarray(np.sum(terms, -1, keepdims=True))


def into_range(rows: Array, eps: float) -> tuple[Array, Array]:
    """For a norm: a power of two for each row that brings its squares into range, and eps with it.

    So a float64 reference does not overflow, and no bound excuses a square that underflowed.
    """
    peak = np.max(np.abs(wide(rows)), -1, keepdims=True, initial=np.sqrt(eps))
    exponent = np.frexp(peak)[1]
    power = np.clip(exponent, -30, 30) - exponent
    # A constant row has no other spread, so eps must not vanish.
    return power, np.maximum(np.ldexp(eps, 2 * power), min(eps, 2.0**-1000))


class Moments:
    """The mean and the variance of each row."""

    def __init__(self, rows: Array, power: Array | int = 0) -> None:
        """They are those of the rows times 2^power."""
        self._dtype, self._count = name_of(rows), rows.shape[-1]
        values = np.ldexp(wide(rows), power)
        self._size = row_sums(np.abs(values)) / self._count
        self.mean = row_sums(values) / self._count
        self.deviation = values - self.mean
        self.variance = row_sums(self.deviation**2) / self._count

    def mean_error(self, c: Growth) -> Array:
        return np.asarray((c(self._count) + K["mean"]) * unit(self._dtype) * self._size)

    def error(self, c: Growth) -> Array:
        """The variance's error, by two passes or by Welford's update.

        A wrong mean adds its square. A running mean also moves each deviation by roundings of the
        mean's size. The mean of squares minus the squared mean errs by u * mean^2, and fails.
        """
        u, growth = unit(self._dtype), c(self._count)
        drift = 2 * growth * u * np.abs(self.mean) * np.sqrt(self.variance)
        own = (growth + K["var"]) * u * self.variance + 2 * c.underflow(self._dtype)
        return np.asarray(own + drift + self.mean_error(c) ** 2)


class Exponentials:
    """exp(x - max) over each row of float64 `scores`, normalised."""

    def __init__(self, scores: Array, dtype: str) -> None:
        self._unit, self._count = unit(dtype), scores.shape[-1]
        self.top = np.asarray(np.max(scores, -1, keepdims=True, initial=-np.inf))
        self.masked = self.top == -np.inf
        self.shifted = scores - np.where(self.masked, 0.0, self.top)
        terms = np.exp(self.shifted)
        total = row_sums(terms)
        self.log_total = np.log(total)
        self.weights = terms / np.where(self.masked, 1.0, total)
        # Each term's relative error: exp's own, the subtraction's, and exp's sensitivity to it.
        # Below -800 the term is zero in any dtype.
        self.term_error = self._unit * (K["exp"] - 2 * np.maximum(self.shifted, -800))

    def total_error(self, c: Growth) -> Values:
        """The relative error of the row's total."""
        return row_sums(self.weights * self.term_error) + c(self._count) * self._unit

    def log_error(self, c: Growth) -> Array:
        """The absolute error of max + log(total)."""
        own = (K["log"] + 1) * np.abs(self.log_total) + np.abs(self.top)
        return np.asarray(self.total_error(c) + self._unit * own)
