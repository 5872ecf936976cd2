"""An op's gradients, from float64 differences of its reference. No derivative is written down.

With the Jacobian J and the cotangent g, an element's gradient is the sum of n terms `g_j J_ji`:

    E = u_acc * sum_j |g_j| ((k + c(n - 1)) |J_ji| + |x_i dJ_ji/dx_i|) + D

D is the error of the differences themselves. An op whose derivatives cancel adds its own term.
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
    Shape,
    Values,
    is_float,
    name_of,
    wide,
)

# For operands near 1 in size. Truncation and rounding then each cost about 1e-10.
STEP = 2.0**-16


class _Jacobian(NamedTuple):
    """How each result depends on each element that was moved."""

    derivative: Array
    uncertainty: Values
    """The most by which `derivative` may be off."""
    curvature: Values
    """|x * the second derivative|."""


def gradients(
    contract: Contract, arrays: Arguments, varied: Sequence[int], cotangent: Array
) -> tuple[Bounded, ...]:
    """The gradient of `sum(cotangent * first result)` for the operands at these positions."""
    assert contract.gradient is not None
    operands: list[Array] = arrays.find(np.ndarray)
    own = [*contract.gradient.cancellation(cotangent, *arrays.args, **arrays.kwargs)]
    computes_in = name_of(next(filter(is_float, operands)))
    exact = arrays.map(np.ndarray, lambda x: wide(x) if is_float(x) else x)
    exact = exact.map(str, lambda text: "float64" if text in FLOATS else text)

    def gradient(position: int) -> Bounded:
        x = operands[position]
        u = max(unit(computes_in), unit(name_of(x)))
        value, error = _pulled_back(contract, exact, position, wide(cotangent), u)
        more = [term for operand, term in own if operand is x]
        return Bounded(
            value, name_of(x), lambda c: error(c) + sum(summed_to(t(c), x.shape) for t in more)
        )

    return tuple(map(gradient, varied))


def summed_to(terms: Values, shape: Shape) -> Array:
    """Undo broadcasting."""
    total = np.sum(terms, tuple(range(np.ndim(terms) - len(shape))))
    return np.asarray(np.sum(total, tuple(a for a, n in enumerate(shape) if n == 1), keepdims=True))


def _pulled_back(
    contract: Contract, exact: Arguments, position: int, g: Array, u: float
) -> tuple[Array, ErrorBound]:
    assert contract.gradient is not None
    x, k = exact.find(np.ndarray)[position], contract.gradient.k
    moved = np.array(np.broadcast_to(x, g.shape) if contract.pointwise else x, order="C")
    call = exact.substitute(np.ndarray, {position: moved})

    def result() -> Expected:
        results = contract.reference(*call.args, **call.kwargs)
        return results[0] if isinstance(results, tuple) else results

    def results_at(there: Array) -> Array:
        """With each element in turn at its place in `there`; all at once if none meets another."""
        found = np.empty(g.shape if contract.pointwise else (*x.shape, *g.shape))
        for place in [...] if contract.pointwise else np.ndindex(x.shape):
            moved[place] = there[place]
            found[place] = result().value
            moved[place] = start[place]
        return found

    def total(terms: Values) -> Array:
        if contract.pointwise:
            return summed_to(terms, x.shape)
        return np.asarray(np.sum(terms, tuple(range(x.ndim, x.ndim + g.ndim))))

    start = moved.copy()
    derivative, uncertainty, curvature = _differences(
        start, results_at, result(), contract.gradient.is_linear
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
