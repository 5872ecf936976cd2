"""Functions of one float: E = u_acc * (k * |f(x)| + |x * f'(x)|), plus any absolute term."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Bounded, K, unit
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Contract,
    Input,
    case,
    checks,
    given,
    in_layouts,
    other_dtypes,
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
    accumulator,
    name_of,
    wide,
)

_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def _bounded(op: str, x: Array, value: Any, sensitivity: Any, absolute: Any = 0.0) -> Bounded:
    """`sensitivity` is u_acc * x * f'(x). Where that is 0 * inf the function is flat."""
    dtype = name_of(x)
    moved = np.nan_to_num(np.abs(sensitivity), posinf=0)
    error = K[op] * unit(dtype) * np.abs(value) + moved + absolute
    return Bounded(np.asarray(value), dtype, lambda c: error)


def _nudge(x: Array) -> Array:
    """u_acc * x: one rounding of the argument. Scaling first keeps float64 from overflowing."""
    return unit(name_of(x)) * wide(x)


def _plain(
    op: str, function: Callable[[Array], Any], slope: Callable[[Array, Array], Any]
) -> Callable[[Array], Bounded]:
    def reference(x: Array) -> Bounded:
        value = function(wide(x))
        return _bounded(op, x, value, _nudge(x) * slope(wide(x), value))

    return reference


def _wave(
    op: str, function: Callable[[Array], Any], slope: Callable[[Array], Any]
) -> Callable[[Array], Bounded]:
    # However large the argument, the result lies in [-1, 1].
    return lambda x: _bounded(op, x, function(wide(x)), np.clip(_nudge(x) * slope(wide(x)), -2, 2))


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, np.ravel(x).tolist()), np.float64).reshape(np.shape(x))


def _logistic(x: Any) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x >= 0, 1, small) / (1 + small))


def _tail(x: Array) -> float:
    """Below this, 1 / (1 + exp(-x)) may be zero, since exp(-x) leaves the accumulator's range."""
    return FORMATS[accumulator(name_of(x))].smallest_normal


def _gated(x: Array, gate: Array) -> Array:
    return np.where(x == -np.inf, 0.0, x * gate)


def _sigmoid(x: Array) -> Bounded:
    gate = _logistic(wide(x))
    return _bounded("sigmoid", x, gate, _nudge(x) * gate * _logistic(-wide(x)), _tail(x))


def _silu(x: Array) -> Bounded:
    z = wide(x)
    gate = _logistic(z)
    slope = gate * (1 + z * _logistic(-z))
    return _bounded("silu", x, _gated(z, gate), _nudge(x) * slope, np.clip(-z, 0, 800) * _tail(x))


def _gelu(x: Array, approximate: bool = False) -> Bounded:
    z = wide(x)
    if approximate:
        gate = _logistic(2 * _TANH_SCALE * (z + _TANH_CUBIC * z * z * z))
        density = gate * (1 - gate) * 2 * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * z * z)
    else:
        gate = _each(math.erfc, -z / math.sqrt(2)) / 2
        density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    # For negative x, 1 + erf cancels and leaves the error of a value near 1, until erf is -1.
    cancellation = K["gelu"] * unit(name_of(x)) * np.clip(-z, 0, 10) / 2
    return _bounded("gelu", x, _gated(z, gate), _nudge(x) * (gate + z * density), cancellation)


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


def _contract(op: str, reference: Callable[..., Bounded], fill: Fill) -> Contract:
    cases = _Function(fill)
    all_checks = checks(cases.values, cases.contiguity, cases.overflow, cases.special, cases.errors)
    return Contract(op, FLOATS, reference, all_checks, pointwise=True)


def _erf_slope(x: Array, value: Array) -> Any:
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


CONTRACTS = (
    _contract("exp", _plain("exp", np.exp, lambda x, f: f), normal(2)),
    _contract("log", _plain("log", np.log, lambda x, f: 1 / x), _positive),
    _contract("log1p", _plain("log1p", np.log1p, lambda x, f: 1 / (1 + x)), uniform(-0.99, 4)),
    _contract("sqrt", _plain("sqrt", np.sqrt, lambda x, f: 0.5 / f), _positive),
    _contract(
        "rsqrt", _plain("rsqrt", lambda x: 1 / np.sqrt(x), lambda x, f: 0.5 * f / x), _positive
    ),
    _contract("sin", _wave("sin", np.sin, np.cos), normal(3)),
    _contract("cos", _wave("cos", np.cos, np.sin), normal(3)),
    _contract("tanh", _plain("tanh", np.tanh, lambda x, f: 1 - f * f), normal(2)),
    _contract("erf", _plain("erf", lambda x: _each(math.erf, x), _erf_slope), normal(1.5)),
    _contract("sigmoid", _sigmoid, normal(3)),
    _contract("silu", _silu, normal(3)),
    _contract("gelu", _gelu, normal(2)),
)
