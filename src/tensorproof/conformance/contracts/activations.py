"""Activations, their backward ops, and logaddexp. The bounds are those of `functions`."""

import math
from math import inf, nan

import numpy as np

from tensorproof.conformance.contracts.common import plain
from tensorproof.conformance.contracts.common.backward import (
    as_in_backward,
    backward_of,
    fuzz_backward,
    unfit_gradients,
)
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Input,
    case,
    given,
    in_layouts,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    Gradient,
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    any_bits,
    extremes,
    noise,
    normal,
    specials,
    uniform,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    Array,
    Shape,
    Values,
    accumulator,
    each,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.elementwise import (
    broadcast_gradient_cases,
    elementwise_contract,
    operands_of,
)
from tensorproof.conformance.contracts.common.intervals import Interval
from tensorproof.conformance.contracts.common.pointwise import (
    GRADIENT_K,
    unary_gradient_cases,
)
from tensorproof.conformance.contracts.functions import (
    from_the_result,
    function_contract,
    function_gradient,
    nudge,
    within,
)

_TANH_SCALE = math.sqrt(2 / math.pi)

_TANH_CUBIC = 0.044715

_K = 16


def _logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x >= 0, 1, small) / (1 + small))


def _tail(x: Array) -> float:
    """Below this, 1 / (1 + exp(-x)) may be zero, since exp(-x) leaves the accumulator's range."""
    return FORMATS[accumulator(name_of(x))].smallest_normal


def _gated(x: Array, gate: Array) -> Array:
    return np.where(x == -np.inf, 0.0, x * gate)


def _sigmoid(x: Array) -> Bounded:
    gate = _logistic(wide(x))
    return within(_K, x, gate, nudge(x) * gate * _logistic(-wide(x)), _tail(x))


def _silu(x: Array) -> Bounded:
    z = wide(x)
    gate = _logistic(z)
    derivative = gate * (1 + z * _logistic(-z))
    return within(_K, x, _gated(z, gate), nudge(x) * derivative, np.clip(-z, 0, 800) * _tail(x))


def _gelu(x: Array, approximate: bool = False) -> Bounded:
    z = wide(x)
    if approximate:
        gate = _logistic(2 * _TANH_SCALE * (z + _TANH_CUBIC * z * z * z))
        density = gate * (1 - gate) * 2 * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * z * z)
    else:
        gate = each(math.erfc, -z / math.sqrt(2)) / 2
        density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    # For negative x, 1 + erf cancels and leaves the error of a value near 1, until erf is -1.
    cancellation = _K * unit(name_of(x)) * np.clip(-z, 0, 10) / 2
    return within(_K, x, _gated(z, gate), nudge(x) * (gate + z * density), cancellation)


def _softplus(x: Array) -> Bounded:
    z = wide(x)
    value = np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))
    return within(_K, x, value, nudge(x) * np.exp(z - value))


def _logaddexp(*operands: Array | float) -> Bounded:
    x1, x2 = operands_of(*operands)
    dtype, a, b = name_of(x1), wide(x1), wide(x2)
    # Past 800 the smaller term is nothing in any dtype.
    gap = np.minimum(np.where(a == b, 0, np.abs(a - b)), 800)
    rest = np.log1p(np.exp(-gap))
    value = np.asarray(np.maximum(a, b) + rest)
    # The rest may cancel a negative maximum, and has the error of the rounded gap.
    error = unit(dtype) * np.abs(value) + unit(dtype) * (_K + 2 * gap) * rest
    return Bounded(value, dtype, lambda c: error + 2 * c.underflow(dtype))


def _spelt_sigmoid(x: Interval) -> Interval:
    return 1 / (1 + plain.exp(-x))


def _plain_gelu(x: Interval, approximate: bool = False) -> Interval:
    if approximate:
        return 0.5 * x * (1 + plain.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x)))
    return 0.5 * x * (1 + plain.erf(x / math.sqrt(2)))


def _plain_softplus(x: Interval) -> Interval:
    """The form that cannot overflow."""
    return plain.relu(x) + plain.log1p(plain.exp(-plain.absolute(x)))


def _plain_logaddexp(a: Interval, b: Interval) -> Interval:
    """Its gradients are taken from its rounded result."""
    first_wins = a.value >= b.value
    gap = (b - a) * np.where(first_wins, 1.0, -1.0)
    result = a.constant(np.maximum(a.value, b.value)) + plain.log1p(plain.exp(gap))
    return result.through(
        (a, lambda g: g * plain.exp(a - result)), (b, lambda g: g * plain.exp(b - result))
    )


def _spelt_logaddexp(a: Interval, b: Interval) -> Interval:
    first_wins = a.value >= b.value
    top, other = (
        a.where(first_wins).joined(b.where(~first_wins)),
        b.where(first_wins).joined(a.where(~first_wins)),
    )
    return top + plain.log1p(plain.exp(other - top))


_SILU = (lambda x: x * plain.sigmoid(x), lambda x: x * _spelt_sigmoid(x))


def _logaddexp_gradient_cases(cell: Cell) -> Cases:
    yield from broadcast_gradient_cases(normal(2), normal(2))(cell)
    yield case("ties", *[given(cell.dtype, [0, 1.5, -3])] * 2)


def _softplus_gradient_cases(cell: Cell) -> Cases:
    yield from unary_gradient_cases(normal(3))(cell)
    yield case("zero-and-tails", given(cell.dtype, [0, -0.0, -9, 9, -40, 40]))


def _through_gate(gradient: Array, gate: Array, opening: Array, slack: Values) -> Bounded:
    """The derivative of `x * gate(x)` has two terms, which cancel where the function is least."""
    dtype, pull = name_of(gradient), wide(gradient)
    error = _K * unit(dtype) * (gate + np.abs(opening)) + slack
    return Bounded(
        np.asarray(pull * (gate + opening)),
        dtype,
        lambda c: np.abs(pull) * error + c.underflow(dtype),
    )


def _level(x: Array) -> Array:
    """Past 800 each derivative is its limit, even in float64."""
    return np.asarray(np.clip(wide(x), -800, 800))


def _silu_backward(gradient: Array, x: Array) -> Bounded:
    z = _level(x)
    gate = _logistic(z)
    opening = z * gate * _logistic(-z)
    # As in silu: one rounding of the argument, and a gate that leaves the accumulator's range.
    moved = unit(name_of(x)) * np.abs(z * opening)
    return _through_gate(gradient, gate, opening, moved + (1 + abs(z)) * _tail(x))


def _gelu_backward(gradient: Array, x: Array, approximate: bool = False) -> Bounded:
    z, u = _level(x), unit(name_of(x))
    # For negative x, 1 + erf cancels and leaves the error of a value near 1.
    slack = _K * u / 2 * (z < 0)
    if approximate:
        linear, cubic = 2 * _TANH_SCALE * z, _TANH_CUBIC * z * z
        gate, stretch = _logistic(linear * (1 + cubic)), linear * (1 + 3 * cubic)
        opening = gate * _logistic(-linear * (1 + cubic)) * stretch
        # So does 1 - tanh^2, on both sides, until tanh is 1.
        slack = slack + 2 * u * np.abs(stretch) * (np.abs(z) < 8)
    else:
        gate = each(math.erfc, -z / math.sqrt(2)) / 2
        opening = z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return _through_gate(gradient, gate, opening, slack)


def _backward_calls(
    cell: Cell, name: object, shape: Shape, fill: Fill = noise, pull: Fill = noise
) -> list[Case]:
    operands = Input(cell.dtype, shape, pull), Input(cell.dtype, shape, fill)
    tanh_form = [case(f"{name}-tanh", *operands, approximate=True)] * (cell.op == "gelu_backward")
    return [case(name, *operands), *tanh_form]


def _backward_values(cell: Cell) -> Cases:
    for size in (1, 67, 4097):
        yield from _backward_calls(cell, size, (size,), normal(2))
    yield from _backward_calls(cell, "to-12", (2049,), uniform(-12, 12))


def _backward_contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_backward_calls(cell, "5x37", (5, 37))[0])


def _backward_overflow(cell: Cell) -> Cases:
    fills = {"extremes": among(extremes(cell.dtype)), "any": any_bits, "to-120": uniform(-120, 120)}
    for name, fill in fills.items():
        yield from _backward_calls(cell, name, (259,), fill)
    yield from _backward_calls(cell, "past-65504", (67,), pull=uniform(55000, 65000))


def _backward_special(cell: Cell) -> Cases:
    yield from _backward_calls(cell, "specials", (3, 67), among(specials(cell.dtype)))
    yield from _backward_calls(
        cell, "bad-gradients", (67,), uniform(0, 3), among((nan, inf, -inf, 0.0))
    )
    yield from _backward_calls(cell, "0d", ())
    yield from _backward_calls(cell, "empty", (3, 0))


def _backward_errors(cell: Cell) -> Cases:
    yield from unfit_gradients(_backward_calls(cell, "sound", (3,))[0])
    yield case("integers", *[Input("int32", (3,))] * 2).raises(TypeError)


_BACKWARD_CHECKS = checks(
    _backward_values, _backward_contiguity, _backward_overflow, _backward_special, _backward_errors
)


def _fuzz(draft: Draft) -> Case:
    shape, _ = draft.shape()
    tanh_form = draft.cell.op.startswith("gelu") and draft.choose.flag("tanh", 0.5)
    return case("", draft.tensor("x", shape), **({"approximate": True} if tanh_form else {}))


def _fuzz_backward(draft: Draft) -> Case:
    forward = _fuzz(draft)
    return fuzz_backward(draft, forward, forward.inputs.args[0].shape)


CONTRACTS = (
    function_contract(
        "sigmoid",
        _sigmoid,
        normal(3),
        function_gradient(normal(3), from_the_result(lambda x: 1 / (1 + np.exp(-x)))),
        formulas=[plain.sigmoid, _spelt_sigmoid],
    ),
    function_contract(
        "silu",
        _silu,
        normal(3),
        Gradient(unary_gradient_cases(normal(2)), cancellation=as_in_backward(_silu_backward)),
        formulas=_SILU,
    ),
    function_contract(
        "gelu",
        _gelu,
        normal(2),
        Gradient(
            unary_gradient_cases(normal(2), tanh={"approximate": True}),
            cancellation=as_in_backward(_gelu_backward),
        ),
        _fuzz,
        formulas=[_plain_gelu],
    ),
    function_contract(
        "softplus",
        _softplus,
        normal(3),
        Gradient(_softplus_gradient_cases, GRADIENT_K),
        formulas=[_plain_softplus],
    ),
    elementwise_contract(
        "logaddexp",
        FLOATS,
        _logaddexp,
        normal(3),
        normal(3),
        gradient=Gradient(_logaddexp_gradient_cases, GRADIENT_K),
        formulas=[_plain_logaddexp, _spelt_logaddexp],
    ),
    *(
        Contract(
            op,
            FLOATS,
            reference,
            _BACKWARD_CHECKS,
            fuzz=_fuzz_backward,
            formulas=backward_of(formulas),
            audited=False,
        )
        for op, reference, formulas in (
            ("silu_backward", _silu_backward, _SILU),
            ("gelu_backward", _gelu_backward, [_plain_gelu]),
        )
    ),
)
