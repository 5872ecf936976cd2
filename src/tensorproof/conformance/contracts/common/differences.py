"""An op's gradients, from float64 differences of its reference.

With the Jacobian J and the cotangent g, an element's gradient is the sum of n terms `g_j J_ji`:

    E = u_acc * sum_j |g_j| ((k + c(n - 1)) |J_ji| + |x_i dJ_ji/dx_i|) + D

D is the error of the differences themselves. An op whose derivatives cancel adds its own term.

Each element costs up to four runs, so a large case takes the derivative of the op's plain formula
instead, or finds which element each result copies. A test holds both to the differences.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorproof.conformance.contracts.common.bounds import (
    GROWTH,
    Bounded,
    ErrorBound,
    Expected,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    Arguments,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    Array,
    Values,
    is_float,
    name_of,
    summed_to,
    wide,
)
from tensorproof.conformance.contracts.common.formulas import exact_gradients

# For operands near 1 in size. Truncation and rounding then each cost about 1e-10.
STEP = 2.0**-16
# Far above float64's rounding of an operand, and too small to change the order of any two.
_LABEL_STEP = 2.0**-36


class _Jacobian(NamedTuple):
    """How each result depends on each element that was moved."""

    derivative: Array
    uncertainty: Values
    """The most by which `derivative` may be off."""
    curvature: Values
    """|x * the second derivative|."""


def gradients(
    contract: Contract,
    arrays: Arguments,
    varied: Sequence[int],
    cotangent: Array,
    is_large: bool = False,
) -> tuple[Bounded, ...]:
    """The gradient of `sum(cotangent * first result)` for the operands at these positions."""
    assert contract.gradient is not None
    operands: list[Array] = arrays.find(np.ndarray)
    own = [*contract.gradient.cancellation(cotangent, *arrays.args, **arrays.kwargs)]
    computes_in = name_of(next(filter(is_float, operands)))
    exact = arrays.map(np.ndarray, lambda x: wide(x) if is_float(x) else x)
    exact = exact.map(str, lambda text: "float64" if text in FLOATS else text)
    g, k = wide(cotangent), contract.gradient.k
    at_once = _at_once(contract, exact, varied, g) if is_large and not contract.pointwise else []

    def pulled_back(position: int, u: float) -> tuple[Array, ErrorBound]:
        if not at_once:
            return _by_differences(contract, exact, position, g, u)
        value, size, additions = at_once[varied.index(position)]
        return value, lambda c: (k + c(additions)) * u * size

    def gradient(position: int) -> Bounded:
        x = operands[position]
        value, error = pulled_back(position, max(unit(computes_in), unit(name_of(x))))
        more = [term for operand, term in own if operand is x]
        return Bounded(
            value, name_of(x), lambda c: error(c) + sum(summed_to(t(c), x.shape) for t in more)
        )

    return tuple(map(gradient, varied))


def _at_once(
    contract: Contract, exact: Arguments, varied: Sequence[int], g: Array
) -> list[tuple[Array, Array, Values]]:
    """For a large case: each gradient, the sum of its terms' magnitudes, and its additions."""
    if not contract.formulas:
        return [_of_copies(contract, exact, position, g) for position in varied]
    longest = max((n for x in (g, *exact.find(np.ndarray)) for n in x.shape), default=0)
    return [(*found, longest) for found in exact_gradients(contract, exact, varied, g)]


def _of_copies(
    contract: Contract, exact: Arguments, position: int, g: Array
) -> tuple[Array, Array, Array]:
    """Each element moves by a step of its own, so a result's move names the one that it copies."""
    x = exact.find(np.ndarray)[position]
    labels = np.arange(1, x.size + 1).reshape(x.shape)
    moved = exact.substitute(np.ndarray, {position: x + labels * _LABEL_STEP})
    moves = _first_result(contract, moved).value - _first_result(contract, exact).value
    sources = np.rint(moves / _LABEL_STEP).astype(np.int64).ravel()

    def total(terms: Array) -> Array:
        return np.bincount(sources, terms.ravel(), x.size + 1)[1:].reshape(x.shape)

    return total(g), total(np.abs(g)), np.maximum(total(np.ones(g.shape)) - 1, 0)


def _first_result(contract: Contract, call: Arguments) -> Expected:
    results = contract.reference(*call.args, **call.kwargs)
    return results[0] if isinstance(results, tuple) else results


def _by_differences(
    contract: Contract, exact: Arguments, position: int, g: Array, u: float
) -> tuple[Array, ErrorBound]:
    assert contract.gradient is not None
    x, k = exact.find(np.ndarray)[position], contract.gradient.k
    moved = np.array(np.broadcast_to(x, g.shape) if contract.pointwise else x, order="C")
    call = exact.substitute(np.ndarray, {position: moved})

    def results_at(there: Array) -> Array:
        """With each element in turn at its place in `there`; all at once if none meets another."""
        found = np.empty(g.shape if contract.pointwise else (*x.shape, *g.shape))
        for place in [...] if contract.pointwise else np.ndindex(x.shape):
            moved[place] = there[place]
            found[place] = _first_result(contract, call).value
            moved[place] = start[place]
        return found

    def total(terms: Values) -> Array:
        if contract.pointwise:
            return summed_to(terms, x.shape)
        return np.asarray(np.sum(terms, tuple(range(x.ndim, x.ndim + g.ndim))))

    start = moved.copy()
    derivative, uncertainty, curvature = _differences(
        start, results_at, _first_result(contract, call), contract.gradient.is_linear
    )
    size, additions = total(np.abs(g * derivative)), np.maximum(total(derivative != 0) - 1, 0)
    fixed = total(np.abs(g) * (u * curvature + uncertainty))
    return total(g * derivative), lambda c: (k + c(additions)) * u * size + fixed


def _differences(
    x: Array, results_at: Callable[[Array], Array], at_x: Expected, is_linear: bool
) -> _Jacobian:
    middle = np.array(at_x.value)
    own_error = at_x.error(GROWTH["any"]) if isinstance(at_x, Bounded) else 0.0

    def per_element(values: Array) -> Array:
        return np.reshape(values, x.shape + (1,) * (above.ndim - x.ndim))

    def quotient(upper: Array, lower: Array, high: Array, low: Array) -> Array:
        # By the step as it was really taken. An infinite element, as in a mask, does not move.
        return np.asarray((upper - lower) / per_element(np.where(np.isinf(x), 1, high - low)))

    def rounding(step: float) -> Values:
        if not isinstance(at_x, Bounded):
            return np.zeros(above.shape)
        return np.asarray(
            (own_error + unit("float64") * (np.abs(middle) + np.abs(above))) * 2 / step
        )

    if is_linear:
        above = results_at(x + 1)
        derivative = quotient(above, middle, x + 1, x)
        # A result that did not move at all does not depend on the element.
        return _Jacobian(derivative, np.where(derivative == 0, 0, 2 * rounding(1)), 0.0)
    points = [x + steps * STEP for steps in (1, -1, 2, -2)]
    above, below, far_above, far_below = map(results_at, points)
    near, far = quotient(above, below, *points[:2]), quotient(far_above, far_below, *points[2:])
    curvature = per_element(np.nan_to_num(x, posinf=0, neginf=0)) * (above - 2 * middle + below)
    # Richardson's step cancels the leading error, a third of the gap. The whole gap is allowed.
    uncertainty = np.abs(near - far) + rounding(STEP)
    return _Jacobian(near + (near - far) / 3, uncertainty, np.abs(curvature) / STEP**2)
