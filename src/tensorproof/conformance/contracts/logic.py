"""Comparisons, tests of a number, logic and bitwise ops."""

import operator
from collections.abc import Callable

import numpy as np

from tensorproof.conformance.contracts.common.bounds import (
    Exact,
)
from tensorproof.conformance.contracts.common.data import (
    any_bits,
    integers,
    noise,
    specials,
    sprinkled,
)
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    INTEGERS,
    Array,
    Mask,
    Shape,
    bit_width,
    comparable,
    name_of,
)
from tensorproof.conformance.contracts.common.elementwise import (
    Reference,
    elementwise_contract,
    on_integers,
    operands_of,
)


def _predicate(test: Callable[..., Mask]) -> Reference:
    return lambda *values: Exact(np.asarray(test(*map(comparable, operands_of(*values)))))


def _bitwise(rule: Callable[[int, int], int]) -> Reference:
    return lambda *values: on_integers(rule, *operands_of(*values))


def _invert(x: Array) -> Exact:
    return on_integers(operator.not_ if x.dtype == np.bool_ else operator.invert, x)


def _shift(shift: Callable[[int, int], int]) -> Reference:
    def reference(*values: Array | float) -> Exact:
        a, b = operands_of(*values)
        bits = bit_width(name_of(a))
        return on_integers(lambda x, count: shift(x, count if 0 <= count < bits else bits), a, b)

    return reference


def _shift_counts(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    return integers(0, bit_width(dtype) - 1)(rng, shape, dtype)


def _some_not_finite(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    return sprinkled(noise, specials(dtype), 0.7)(rng, shape, dtype)


_WITH_TIES = sprinkled(noise, (0, 1), 0.4)

_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}

_BIT_RULES = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}

_BITS = ("bool", *INTEGERS)

CONTRACTS = (
    *(
        elementwise_contract(op, ALL, _predicate(test), _WITH_TIES, _WITH_TIES)
        for op, test in _COMPARISONS.items()
    ),
    elementwise_contract("isnan", ALL, _predicate(np.isnan), _some_not_finite),
    elementwise_contract("isinf", ALL, _predicate(np.isinf), _some_not_finite),
    elementwise_contract("isfinite", ALL, _predicate(np.isfinite), _some_not_finite),
    *(
        elementwise_contract(f"logical_{name}", ("bool",), _predicate(rule), noise, noise)
        for name, rule in _BIT_RULES.items()
    ),
    elementwise_contract("logical_not", ("bool",), _invert, noise),
    *(
        elementwise_contract(f"bitwise_{name}", _BITS, _bitwise(rule), any_bits, any_bits)
        for name, rule in _BIT_RULES.items()
    ),
    elementwise_contract("bitwise_invert", _BITS, _invert, any_bits),
    elementwise_contract(
        "bitwise_left_shift", INTEGERS, _shift(operator.lshift), any_bits, _shift_counts
    ),
    elementwise_contract(
        "bitwise_right_shift", INTEGERS, _shift(operator.rshift), any_bits, _shift_counts
    ),
)
