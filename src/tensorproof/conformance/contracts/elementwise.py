"""Arithmetic, extremes and selection, element by element."""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorproof.conformance.contracts.common import plain
from tensorproof.conformance.contracts.common.bounds import (
    Exact,
    Expected,
    K,
    relative,
)
from tensorproof.conformance.contracts.common.cases import (
    Case,
    case,
)
from tensorproof.conformance.contracts.common.contract import (
    Gradient,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    any_bits,
    integers,
    noise,
    normal,
    uniform,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    FLOATS,
    NUMERIC,
    NUMPY,
    Array,
    comparable,
    is_float,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.elementwise import (
    Reference,
    broadcast_gradient_cases,
    elementwise_contract,
    on_integers,
    operands_of,
)
from tensorproof.conformance.contracts.common.intervals import Interval, at_corners
from tensorproof.conformance.contracts.common.pointwise import (
    GRADIENT_K,
    POSITIVE,
    fuzz_operands,
    unary_gradient_cases,
)


def _arithmetic(
    k: int, on_floats: Callable[[Array, Array], Array], on_ints: Callable[..., int]
) -> Reference:
    def reference(*values: Array | float) -> Expected:
        a, b = operands_of(*values)
        if not is_float(a):
            return on_integers(on_ints, a, b)
        return relative(on_floats(wide(a), wide(b)), name_of(a), k)

    return reference


def _divide(*values: Array | float) -> Expected:
    a, b = operands_of(*values)
    return relative(wide(a) / wide(b), name_of(a), K["divide"])


def _plain_remainder(a: Interval, b: Interval) -> Interval:
    result = at_corners(np.remainder, a, b)
    return result.through((a, lambda g: g), (b, lambda g: -g * np.floor_divide(a.value, b.value)))


def _integer_pow(base: int, exponent: int) -> int:
    if exponent >= 0:
        return pow(base, exponent, 2**64)
    return pow(base, exponent % 2, 2**64) if abs(base) == 1 else 0


def _pow(*values: Array | float) -> Expected:
    a, b = operands_of(*values)
    if not is_float(a):
        return on_integers(_integer_pow, a, b)
    # NumPy takes a square root for a scalar exponent of 0.5, which is not C's pow at -inf.
    base, exponent = (np.array(x, ndmin=1) for x in np.broadcast_arrays(wide(a), wide(b)))
    # Whether a NaN is still a signalling one here depends on the processor that widened it.
    value = np.where((base == 1) | (exponent == 0), 1.0, np.power(base, exponent))
    value = value.reshape(np.broadcast_shapes(a.shape, b.shape))
    sensitivity = np.nan_to_num(np.abs(np.log(np.abs(value))), posinf=0)
    return relative(value, name_of(a), 8 + sensitivity)


def _signed(on_floats: Callable[[Array], Array], on_ints: Callable[[int], int]) -> Reference:
    def reference(x: Array) -> Exact:
        if is_float(x):
            return Exact(np.asarray(on_floats(wide(x))).astype(x.dtype))
        return on_integers(on_ints, x)

    return reference


def _square(x: Array) -> Expected:
    return _arithmetic(0, np.multiply, operator.mul)(x, x)


def _float_sign(x: Array) -> Array:
    return np.where(np.isnan(x), x, (x > 0) * 1.0 - (x < 0))


def _pick(prefer: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    left, right = comparable(a), comparable(b)
    return np.where(prefer(left, right) | (left != left), a, b)


def _extreme(prefer: Callable[[Array, Array], Array]) -> Reference:
    return lambda *values: Exact(_pick(prefer, *operands_of(*values)), "number")


def _clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Exact:
    for prefer, limit in ((operator.gt, min), (operator.lt, max)):
        if limit is not None:
            x = _pick(prefer, *operands_of(x, limit))
    return Exact(x, "number")


def _where(condition: Array, a: Array | float, b: Array | float) -> Exact:
    return Exact(np.where(condition, *operands_of(a, b)), "bits")


def _by_kind(floats: Fill, others: Fill) -> Fill:
    return lambda rng, shape, dtype: (floats if dtype in FLOATS else others)(rng, shape, dtype)


def _relu(x: Array) -> Exact:
    return Exact(_pick(operator.gt, x, np.zeros((), NUMPY[name_of(x)])), "number")


def _grid(offset: float) -> Fill:
    """Values that are exact in every dtype. Grids of other offsets never meet at a kink."""
    return among([n / 4 + offset for n in range(-12, 12)])


_FIRST, _SECOND, _THIRD = _grid(1 / 16), _grid(2 / 16), _grid(3 / 16)

# No quotient of a value of `_FIRST` and one of these is whole.
_HALVES = among((-2.5, -1, -0.5, 0.5, 1.5, 2))


def _fuzz_clip(draft: Draft) -> Case:
    return case("", *fuzz_operands(draft, draft.shape()[0], "xyz", "yz"))


def _fuzz_where(draft: Draft) -> Case:
    shape, _ = draft.shape()
    operands = fuzz_operands(draft, shape, "xy", "xy")
    return case("", draft.tensor("if", draft.narrowed("if", shape), dtype="bool"), *operands)


_PASSED_ON = Gradient(broadcast_gradient_cases(noise, noise), is_linear=True)
_BETWEEN_KINKS = Gradient(unary_gradient_cases(_FIRST))
_BETWEEN_QUOTIENTS = Gradient(broadcast_gradient_cases(_FIRST, _HALVES), 1)
_WITHOUT_TIES = Gradient(broadcast_gradient_cases(_FIRST, _SECOND))


CONTRACTS = (
    elementwise_contract(
        "add", NUMERIC, _arithmetic(0, np.add, operator.add), noise, noise, gradient=_PASSED_ON
    ),
    elementwise_contract(
        "subtract",
        NUMERIC,
        _arithmetic(0, np.subtract, operator.sub),
        noise,
        noise,
        gradient=_PASSED_ON,
    ),
    elementwise_contract(
        "multiply",
        NUMERIC,
        _arithmetic(0, np.multiply, operator.mul),
        noise,
        noise,
        gradient=replace(_PASSED_ON, k=1),
        formulas=[operator.mul],
    ),
    elementwise_contract(
        "floor_divide",
        NUMERIC,
        _arithmetic(4, np.floor_divide, lambda a, b: a // b if b else 0),
        noise,
        noise,
        gradient=_BETWEEN_QUOTIENTS,
    ),
    elementwise_contract(
        "remainder",
        NUMERIC,
        _arithmetic(1, np.remainder, lambda a, b: a % b if b else 0),
        noise,
        noise,
        formulas=[_plain_remainder],
        gradient=_BETWEEN_QUOTIENTS,
    ),
    elementwise_contract(
        "divide",
        FLOATS,
        _divide,
        noise,
        noise,
        gradient=Gradient(broadcast_gradient_cases(noise, POSITIVE), 6),
        formulas=[operator.truediv],
    ),
    elementwise_contract(
        "pow",
        NUMERIC,
        _pow,
        _by_kind(uniform(0.05, 4), integers(-9, 9)),
        _by_kind(normal(2), integers(-2, 9)),
        # A power and a logarithm, and the power's sensitivity to its rounded exponent.
        gradient=Gradient(broadcast_gradient_cases(POSITIVE, uniform(-2, 2)), GRADIENT_K + 8),
        formulas=[plain.power],
    ),
    elementwise_contract(
        "negative",
        NUMERIC,
        _signed(np.negative, operator.neg),
        noise,
        gradient=Gradient(unary_gradient_cases(noise), is_linear=True),
    ),
    elementwise_contract("abs", NUMERIC, _signed(np.abs, abs), noise, gradient=_BETWEEN_KINKS),
    elementwise_contract(
        "round",
        NUMERIC,
        _signed(np.rint, int),
        _by_kind(normal(20), noise),
        gradient=_BETWEEN_KINKS,
    ),
    elementwise_contract(
        "floor",
        NUMERIC,
        _signed(np.floor, int),
        _by_kind(normal(20), noise),
        gradient=_BETWEEN_KINKS,
    ),
    elementwise_contract(
        "ceil", NUMERIC, _signed(np.ceil, int), _by_kind(normal(20), noise), gradient=_BETWEEN_KINKS
    ),
    elementwise_contract(
        "sign",
        NUMERIC,
        _signed(_float_sign, lambda n: (n > 0) - (n < 0)),
        noise,
        gradient=_BETWEEN_KINKS,
    ),
    elementwise_contract(
        "square",
        NUMERIC,
        _square,
        noise,
        gradient=Gradient(unary_gradient_cases(noise), 1),
        formulas=[plain.square],
    ),
    elementwise_contract("relu", NUMERIC, _relu, noise, gradient=_BETWEEN_KINKS),
    elementwise_contract(
        "maximum", ALL, _extreme(operator.gt), noise, noise, gradient=_WITHOUT_TIES
    ),
    elementwise_contract(
        "minimum", ALL, _extreme(operator.lt), noise, noise, gradient=_WITHOUT_TIES
    ),
    elementwise_contract(
        "clip",
        ALL,
        _clip,
        noise,
        noise,
        noise,
        gradient=Gradient(broadcast_gradient_cases(_FIRST, _SECOND, _THIRD)),
        fuzz=_fuzz_clip,
    ),
    elementwise_contract(
        "where", ALL, _where, any_bits, any_bits, gradient=_PASSED_ON, fuzz=_fuzz_where
    ),
)
