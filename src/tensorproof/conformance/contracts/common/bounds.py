"""What a reference returns, and how a result is measured against it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorproof.conformance.contracts.common.dtypes import (
    FORMATS,
    Array,
    Mask,
    Values,
    accumulator,
    bits_of,
    flush_subnormals,
    is_float,
    name_of,
    wide,
)

# An op's k is the relative error, in units of u_acc, that it may add of its own. Each stands in its
# family, but for these, on which the bounds of other families build.
K = {"divide": 2, "mean": 2, "exp": 8, "log": 8, "var": 8}


@dataclass(frozen=True, slots=True)
class Growth:
    """c(n): how many roundings' worth of error a sum of n terms may gather."""

    roundings: Callable[[Values], Values]
    flushes: bool = False
    may_overflow: bool = False
    """Whether a value on the way is past the range, so that NaN or inf is an answer too."""

    def __call__(self, n: Values) -> Values:
        return self.roundings(n)

    def underflow(self, dtype: str) -> float:
        """The absolute error of one operation whose result is subnormal in the accumulator."""
        form = FORMATS[accumulator(dtype)]
        return form.smallest_normal if self.flushes else form.smallest


ErrorBound: TypeAlias = Callable[[Growth], Values]
"""E as a function of c."""

Data: TypeAlias = Literal["random", "any", "exact", "past-the-range"]

GROWTH: dict[Data, Growth] = {
    "random": Growth(lambda n: np.minimum(n, 4 * np.sqrt(n))),
    "any": Growth(lambda n: n),
    "exact": Growth(lambda n: 0 * n),
    "past-the-range": Growth(lambda n: n, may_overflow=True),
}


def unit(dtype: str) -> float:
    """u_acc. The reference is float64 too, so a float64 subject is allowed the error of both."""
    return 2.0**-52 if dtype == "float64" else 2.0**-24


class Measure(NamedTuple):
    """Error over bound for each element: never NaN, and inf for a plain mismatch."""

    ratio: Array
    bound: Array | None


@dataclass(frozen=True, slots=True)
class Exact:
    """One right answer, in the result's dtype.

    `match` is "bits" for data movement, "value" where any NaN stands for any other, and
    "number" where the sign of a zero is free as well.
    """

    value: Array
    match: Literal["bits", "value", "number"] = "value"
    alternative: Array | None = None
    dense: bool = False

    @property
    def dtype(self) -> str:
        return name_of(self.value)

    def measure(self, got: Array, growth: Growth, flushes: bool) -> Measure:
        same = self._same(got, self.value)
        if self.alternative is not None:
            same = same | self._same(got, self.alternative)
        if flushes and self.match != "bits":
            same = same | self._same(got, flush_subnormals(self.value))
        return Measure(np.where(same, 0.0, np.inf), None)

    def _same(self, got: Array, wanted: Array) -> Array:
        same: Array = bits_of(got) == bits_of(wanted)
        if self.match == "bits" or not is_float(wanted) or same.all():
            return same
        got, wanted = wide(got), wide(wanted)
        same = same | (np.isnan(got) & np.isnan(wanted))
        return same | (got == wanted) if self.match == "number" else same


@dataclass(frozen=True, slots=True)
class Bounded:
    """A float64 reference, the dtype of the result, and E as a function of c."""

    value: Array
    dtype: str
    error: ErrorBound
    at_risk: Mask = True
    """The elements that an overflow on the way can reach, in a case that has one."""

    def measure(self, got: Array, growth: Growth, flushes: bool) -> Measure:
        form = FORMATS[self.dtype]
        got, wanted = wide(got), self.value
        error = self.error(Growth(growth.roundings, flushes))
        reach = np.abs(wanted) + error
        rounding = unit("float64") if self.dtype == "float64" else form.unit
        floor = form.smallest_normal if flushes else form.smallest
        bound = np.asarray(error + rounding * np.minimum(reach, FORMATS["float64"].largest) + floor)
        ratio = np.asarray(np.abs(got - wanted) / bound)
        if np.isfinite(ratio).all():
            return Measure(ratio, bound)
        # The threshold lies half a step past the largest value; for float64 that is inf itself.
        threshold = form.largest + form.unit * 2.0**form.max_exponent
        overflows = np.isinf(got) & (np.sign(got) * wanted + error >= threshold)
        agree = (got == wanted) | (np.isnan(got) & np.isnan(wanted)) | overflows
        if growth.may_overflow:
            agree = agree | (self.at_risk & ~np.isfinite(got))
        return Measure(np.where(agree, 0.0, np.where(np.isnan(ratio), np.inf, ratio)), bound)


@dataclass(frozen=True, slots=True)
class Loosened(Bounded):
    """A result that may also be off by an allowance. Where that is inf, anything is right."""

    allowance: Values = 0.0
    strict: "Expected | None" = None

    def measure(self, got: Array, growth: Growth, flushes: bool) -> Measure:
        assert self.strict is not None
        ratio, bound = Bounded.measure(self, got, growth, flushes)
        as_before = self.strict.measure(got, growth, flushes).ratio
        ratio = np.where(self.allowance == 0, as_before, np.minimum(ratio, as_before))
        return Measure(np.where(np.isinf(self.allowance), 0.0, ratio), bound)


Expected: TypeAlias = Exact | Bounded


def loosened(strict: Expected, allowance: Array) -> Expected:
    if not allowance.any():
        return strict
    own = strict.error if isinstance(strict, Bounded) else lambda c: 0.0
    value = wide(strict.value)
    return Loosened(value, strict.dtype, lambda c: own(c) + allowance, False, allowance, strict)


def relative(value: Array, dtype: str, k: Values) -> Bounded:
    """A result within k * u_acc of `value`, relatively."""
    return Bounded(np.asarray(value), dtype, lambda c: k * unit(dtype) * np.abs(value))
