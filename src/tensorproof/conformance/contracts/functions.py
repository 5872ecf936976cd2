"""Functions of one float: E = u_acc * (k * |f(x)| + |x * f'(x)|), plus any absolute term."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorproof.conformance.contracts.common import plain
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    K,
    relative,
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
    other_dtypes,
)
from tensorproof.conformance.contracts.common.contract import (
    Cancellation,
    Contract,
    ExtraErrors,
    Formula,
    Fuzzer,
    Gradient,
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    LARGE,
    RANK_5,
    SIZES,
    Fill,
    among,
    any_bits,
    extremes,
    normal,
    specials,
    stored,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    Array,
    Shape,
    Values,
    each,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.pointwise import (
    GRADIENT_K,
    POSITIVE,
    fuzz_unary,
    unary_gradient_cases,
)


def within(
    k: Values, x: Array, value: Array, sensitivity: Values, absolute: Values = 0.0
) -> Bounded:
    """`sensitivity` is u_acc * x * f'(x). Where that is 0 * inf the function is flat."""
    dtype = name_of(x)
    moved = np.nan_to_num(np.abs(sensitivity), posinf=0)
    error = k * unit(dtype) * np.abs(value) + moved + absolute
    return Bounded(np.asarray(value), dtype, lambda c: error)


def nudge(x: Array) -> Array:
    """u_acc * x: one rounding of the argument. Scaling first keeps float64 from overflowing."""
    return unit(name_of(x)) * wide(x)


def _smooth(
    k: int, function: Callable[[Array], Array], derivative: Callable[[Array, Array], Values]
) -> Callable[[Array], Bounded]:
    def reference(x: Array) -> Bounded:
        value = function(wide(x))
        return within(k, x, value, nudge(x) * derivative(wide(x), value))

    return reference


def _wave(
    k: int, function: Callable[[Array], Array], derivative: Callable[[Array], Values]
) -> Callable[[Array], Bounded]:
    # However large the argument, the result lies in [-1, 1].
    return lambda x: within(k, x, function(wide(x)), np.clip(nudge(x) * derivative(wide(x)), -2, 2))


def _log2(x: Array) -> Bounded:
    value = np.log2(wide(x))
    inexact = np.frexp(wide(x))[0] != 0.5
    return within(K["log"] * inexact, x, value, inexact * unit(name_of(x)) / math.log(2))


def _small(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    """Magnitudes from 1e-12 to 1, where a formula that cancels loses everything."""
    return stored(rng.choice((-1, 1), shape) * 10 ** rng.uniform(-12, 0, shape), dtype)


def _positive(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    return stored(np.exp(rng.normal(0, 2, shape)), dtype)


@dataclass(frozen=True)
class _Function:
    """The cases of a function whose everyday arguments come from `fill`."""

    fill: Fill

    def calls(self, cell: Cell, name: object, x: Input) -> list[Case]:
        tanh_form = [case(f"{name}-tanh", x, approximate=True)] if cell.op == "gelu" else []
        return [case(name, x), *tanh_form]

    def values(self, cell: Cell) -> Cases:
        for size in SIZES:
            yield from self.calls(cell, size, Input(cell.dtype, (size,), self.fill))
        fills = {"small": _small, "near-one": normal(0.01, 1), "to-12": uniform(-12, 12)}
        for name, fill in fills.items():
            yield from self.calls(cell, name, Input(cell.dtype, (2049,), fill))
        if cell.dtype == "float32" or cell.op == "exp":
            yield from self.calls(cell, "large", Input(cell.dtype, LARGE, self.fill))

    def contiguity(self, cell: Cell) -> Cases:
        for dense in self.calls(cell, "5x37", Input(cell.dtype, (5, 37), self.fill)):
            yield from in_layouts(dense)
        yield from self.calls(cell, "rank-5", Input(cell.dtype, RANK_5, self.fill, "scrambled"))
        yield from self.calls(cell, "unaligned", Input(cell.dtype, (1024,), self.fill, "offset"))

    def overflow(self, cell: Cell) -> Cases:
        form = FORMATS[cell.dtype]
        top, bottom = math.log(form.largest), math.log(form.smallest)
        fills = {
            "any-bits": any_bits,
            "exp-overflows": uniform(top - 2, top + 1),
            "exp-underflows": uniform(bottom - 2, math.log(form.smallest_normal) + 2),
            "to-120": uniform(-120, 120),
            "to-60000": uniform(-60000, 60000),
        }
        if cell.op == "log2":
            exponents = range(2 - form.max_exponent - form.precision, form.max_exponent + 1)
            yield case("powers-of-two", given(cell.dtype, [2.0**n for n in exponents]))
        yield from self.calls(cell, "extremes", given(cell.dtype, extremes(cell.dtype)))
        for name, fill in fills.items():
            yield from self.calls(cell, name, Input(cell.dtype, (1025,), fill))

    def special(self, cell: Cell) -> Cases:
        dtype, values = cell.dtype, specials(cell.dtype)
        yield from self.calls(cell, "specials", given(dtype, values))
        yield from self.calls(cell, "specials-anywhere", Input(dtype, (9, 67), among(values)))
        yield from self.calls(cell, "0d", Input(dtype, (), self.fill))
        yield from self.calls(cell, "empty", Input(dtype, (3, 0)))

    def errors(self, cell: Cell) -> Cases:
        yield case("not-a-tensor", "text").raises(TypeError)
        for refused in other_dtypes(cell, FLOATS):
            yield case(refused, Input(refused, (3,))).raises(TypeError)


def function_contract(
    op: str,
    reference: Callable[..., Bounded],
    fill: Fill,
    gradient: Gradient,
    fuzz: Fuzzer = fuzz_unary,
    formulas: Sequence[Formula] = (),
) -> Contract:
    cases = _Function(fill)
    all_checks = checks(cases.values, cases.contiguity, cases.overflow, cases.special, cases.errors)
    return Contract(
        op,
        FLOATS,
        reference,
        all_checks,
        fuzz=fuzz,
        gradient=gradient,
        formulas=formulas,
        pointwise=True,
    )


def _erf_derivative(x: Array, value: Array) -> Array:
    return np.asarray(2 / math.sqrt(math.pi) * np.exp(-x * x))


def from_the_result(result: Callable[[Array], Values]) -> Cancellation:
    """A derivative may be taken as 1 - y * y or y - y * y, which leave the error of y * y."""

    def cancellation(g: Array, x: Array) -> ExtraErrors:
        return [
            (x, lambda c: GRADIENT_K * unit(name_of(x)) * np.abs(wide(g)) * result(wide(x)) ** 2)
        ]

    return cancellation


def function_gradient(fill: Fill, cancellation: Cancellation = lambda g, x: ()) -> Gradient:
    return Gradient(unary_gradient_cases(fill), GRADIENT_K, cancellation=cancellation)


_EVERYWHERE, _ABOVE_ZERO = function_gradient(normal(1.5)), function_gradient(POSITIVE)


CONTRACTS = (
    function_contract(
        "exp",
        _smooth(K["exp"], np.exp, lambda x, f: f),
        normal(2),
        _EVERYWHERE,
        formulas=[plain.exp],
    ),
    function_contract(
        "log",
        _smooth(K["log"], np.log, lambda x, f: 1 / x),
        _positive,
        _ABOVE_ZERO,
        formulas=[plain.log],
    ),
    function_contract(
        "expm1",
        _smooth(16, np.expm1, lambda x, f: f + 1),
        normal(2),
        _EVERYWHERE,
        formulas=[plain.expm1],
    ),
    function_contract("log2", _log2, _positive, _ABOVE_ZERO, formulas=[plain.log2]),
    function_contract(
        "reciprocal",
        lambda x: relative(1 / wide(x), name_of(x), K["divide"]),
        normal(2),
        Gradient(unary_gradient_cases(POSITIVE), 6),
        formulas=[plain.reciprocal],
    ),
    function_contract(
        "log1p",
        _smooth(8, np.log1p, lambda x, f: 1 / (1 + x)),
        uniform(-0.99, 4),
        function_gradient(uniform(-0.75, 4)),
        formulas=[plain.log1p],
    ),
    function_contract(
        "sqrt",
        _smooth(2, np.sqrt, lambda x, f: 0.5 / f),
        _positive,
        _ABOVE_ZERO,
        formulas=[plain.sqrt],
    ),
    function_contract(
        "rsqrt",
        _smooth(4, lambda x: 1 / np.sqrt(x), lambda x, f: 0.5 * f / x),
        _positive,
        _ABOVE_ZERO,
        formulas=[plain.rsqrt, lambda x: 1 / plain.sqrt(x)],
    ),
    function_contract(
        "sin", _wave(8, np.sin, np.cos), normal(3), _EVERYWHERE, formulas=[plain.sin]
    ),
    function_contract(
        "cos", _wave(8, np.cos, np.sin), normal(3), _EVERYWHERE, formulas=[plain.cos]
    ),
    function_contract(
        "tanh",
        _smooth(8, np.tanh, lambda x, f: 1 - f * f),
        normal(2),
        function_gradient(normal(2), from_the_result(np.tanh)),
        formulas=[plain.tanh],
    ),
    function_contract(
        "erf",
        _smooth(8, lambda x: each(math.erf, x), _erf_derivative),
        normal(1.5),
        _EVERYWHERE,
        formulas=[plain.erf],
    ),
)
