"""The steps of plain formulas, each with the derivative that an eager library takes for it."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorproof.conformance.contracts.common.dtypes import Array, Shape, each
from tensorproof.conformance.contracts.common.intervals import Interval, at_corners

Axes: TypeAlias = int | Shape | None


def _function(
    function: Callable[[Array], Array], pull: Callable[[Interval, Interval, Interval], Interval]
) -> Callable[[Interval], Interval]:
    """`function` is monotonic, or meets only inputs. `pull` takes g, x and the result."""

    def step(x: Interval) -> Interval:
        result = at_corners(function, x)
        return result.through((x, lambda g: pull(g, x, result)))

    return step


def _root(x: Array) -> Array:
    """The lower end of a sum of squares may have been widened past zero."""
    return np.asarray(np.sqrt(np.maximum(x, 0)))


exp = _function(np.exp, lambda g, x, y: g * y)
expm1 = _function(np.expm1, lambda g, x, y: g * (y + 1))
log = _function(np.log, lambda g, x, y: g / x)
log2 = _function(np.log2, lambda g, x, y: g / (x * math.log(2)))
log1p = _function(np.log1p, lambda g, x, y: g / (x + 1))
sqrt = _function(_root, lambda g, x, y: g / (2 * y))
rsqrt = _function(lambda x: 1 / _root(x), lambda g, x, y: -0.5 * g * (square(y) * y))
reciprocal = _function(lambda x: 1 / x, lambda g, x, y: -g * square(y))
sin = _function(np.sin, lambda g, x, y: g * cos(x))
cos: Callable[[Interval], Interval] = _function(np.cos, lambda g, x, y: -g * sin(x))
tanh = _function(np.tanh, lambda g, x, y: g * (1 - square(y)))
erf = _function(
    lambda x: each(math.erf, x), lambda g, x, y: 2 / math.sqrt(math.pi) * exp(-square(x)) * g
)
sigmoid = _function(lambda x: 1 / (1 + np.exp(-x)), lambda g, x, y: g * (1 - y) * y)
relu = _function(lambda x: np.maximum(x, 0), lambda g, x, y: g * np.heaviside(x.value, 0.5))
absolute = _function(np.abs, lambda g, x, y: g * np.sign(x.value))
again = _function(lambda x: x, lambda g, x, y: g)
"""One more rounding, where another spelling of a formula has one."""


def square(x: Interval) -> Interval:
    result, (low, high) = at_corners(np.square, x), x.as_result
    if low is not high:
        result.ends = np.where((low < 0) & (high > 0), 0.0, result.ends[0]), result.ends[1]
    return result.through((x, lambda g: g * (2 * x)))


def power(x: Interval, exponent: Interval) -> Interval:
    result = at_corners(np.power, x, exponent)
    return result.through(
        (x, lambda g: g * (exponent * power(x, _less_one(exponent))).where(exponent.value != 0)),
        (exponent, lambda g: g * (result * log(x))),
    )


def _less_one(exponent: Interval) -> Interval:
    """A whole exponent stays whole, as a negative base needs."""
    return exponent.constant(exponent.value - 1)


def count(x: Interval, axis: Axes) -> int:
    return math.prod(x.shape if axis is None else (x.shape[a] for a in np.atleast_1d(axis)))


def mean(x: Interval, axis: Axes = -1) -> Interval:
    return x.sum(axis) / count(x, axis)


def peak(x: Interval, axis: Axes = -1) -> Interval:
    """The maximum, or 0 where that is infinite. Ties share its gradient."""

    def greatest(values: Array) -> Array:
        top = np.max(values, axis, keepdims=True, initial=-np.inf)
        return np.where(np.isinf(top), 0.0, top)

    def back(g: Interval) -> Interval:
        is_top = x.value == greatest(x.value)
        ties: Array = np.maximum(is_top.sum(axis, keepdims=True), 1)
        return (g / ties).where(is_top)

    return x.view(greatest, back)


def logsumexp(x: Interval, axis: Axes = -1) -> Interval:
    top = peak(x, axis)
    return log(exp(x - top).sum(axis)) + top


def fused_logsumexp(x: Interval, axis: Axes = -1) -> Interval:
    """The weights of its gradient are taken from its rounded result."""
    result = logsumexp(x, axis)
    return result.through((x, lambda g: g * exp(x - result)))
