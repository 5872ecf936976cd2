"""Arithmetic, comparisons, logic and selection, element by element."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Exact, Expected, K, relative
from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Contract,
    Input,
    case,
    checks,
    given,
    in_fast_layouts,
    in_layouts,
    neighbour,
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
    integers,
    noise,
    normal,
    specials,
    sprinkled,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import (
    ALL,
    FLOATS,
    INTEGERS,
    NUMERIC,
    NUMPY,
    Array,
    Shape,
    as_operand,
    bit_width,
    comparable,
    is_float,
    limits,
    name_of,
    python_integers,
    wide,
    wrap,
)

Reference = Callable[..., Expected]


def _operands(*values: Array | float) -> list[Array]:
    dtype = next(name_of(value) for value in values if isinstance(value, np.ndarray))
    return [as_operand(value, dtype) for value in values]


def _on_integers(rule: Callable[..., int], *operands: Array) -> Exact:
    each = np.frompyfunc(rule, len(operands), 1)
    return Exact(wrap(each(*map(python_integers, operands)), name_of(operands[0])))


def _arithmetic(op: str, on_floats: Callable[..., Any], on_ints: Callable[..., int]) -> Reference:
    def reference(*values: Array | float) -> Expected:
        a, b = _operands(*values)
        if not is_float(a):
            return _on_integers(on_ints, a, b)
        return relative(on_floats(wide(a), wide(b)), name_of(a), K[op])

    return reference


def _divide(*values: Array | float) -> Expected:
    a, b = _operands(*values)
    return relative(wide(a) / wide(b), name_of(a), K["divide"])


def _integer_pow(base: int, exponent: int) -> int:
    if exponent >= 0:
        return pow(base, exponent, 2**64)
    return pow(base, exponent % 2, 2**64) if abs(base) == 1 else 0


def _pow(*values: Array | float) -> Expected:
    a, b = _operands(*values)
    if not is_float(a):
        return _on_integers(_integer_pow, a, b)
    # NumPy takes a square root for a scalar exponent of 0.5, which is not C's pow at -inf.
    base, exponent = (np.array(x, ndmin=1) for x in np.broadcast_arrays(wide(a), wide(b)))
    # Whether a NaN is still a signalling one here depends on the processor that widened it.
    value = np.where((base == 1) | (exponent == 0), 1.0, np.power(base, exponent))
    value = value.reshape(np.broadcast_shapes(a.shape, b.shape))
    sensitivity = np.nan_to_num(np.abs(np.log(np.abs(value))), posinf=0)
    return relative(value, name_of(a), K["pow"] + sensitivity)


def _signed(on_floats: Callable[..., Any], on_ints: Callable[[int], int]) -> Reference:
    def reference(x: Array) -> Exact:
        if is_float(x):
            return Exact(np.asarray(on_floats(wide(x))).astype(x.dtype))
        return _on_integers(on_ints, x)

    return reference


def _pick(prefer: Callable[..., Any], a: Array, b: Array) -> Array:
    left, right = comparable(a), comparable(b)
    return np.where(prefer(left, right) | (left != left), a, b)


def _extreme(prefer: Callable[..., Any]) -> Reference:
    return lambda *values: Exact(_pick(prefer, *_operands(*values)), "number")


def _clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Exact:
    for prefer, limit in ((operator.gt, min), (operator.lt, max)):
        if limit is not None:
            x = _pick(prefer, *_operands(x, limit))
    return Exact(x, "number")


def _predicate(test: Callable[..., Any]) -> Reference:
    return lambda *values: Exact(np.asarray(test(*map(comparable, _operands(*values)))))


def _bitwise(rule: Callable[[int, int], int]) -> Reference:
    return lambda *values: _on_integers(rule, *_operands(*values))


def _invert(x: Array) -> Exact:
    return _on_integers(operator.not_ if x.dtype == np.bool_ else operator.invert, x)


def _shift(shift: Callable[[int, int], int]) -> Reference:
    def reference(*values: Array | float) -> Exact:
        a, b = _operands(*values)
        bits = bit_width(name_of(a))
        return _on_integers(lambda x, count: shift(x, count if 0 <= count < bits else bits), a, b)

    return reference


def _where(condition: Array, a: Array | float, b: Array | float) -> Exact:
    return Exact(np.where(condition, *_operands(a, b)), "bits")


def _by_kind(floats: Fill, others: Fill) -> Fill:
    return lambda rng, shape, dtype: (floats if dtype in FLOATS else others)(rng, shape, dtype)


def _shift_counts(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    return integers(0, bit_width(dtype) - 1)(rng, shape, dtype)


def _some_not_finite(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    return sprinkled(noise, specials(dtype), 0.7)(rng, shape, dtype)


_WITH_TIES = sprinkled(noise, (0, 1), 0.4)


@dataclass(frozen=True)
class _Pointwise:
    """The cases of an op with one operand of the cell's dtype for each of `fills`."""

    dtypes: Sequence[str]
    fills: tuple[Fill, ...]

    def call(self, cell: Cell, name: object, *operands: Any) -> Case:
        """`where` takes a condition before the operands that all these ops share."""
        if cell.op != "where":
            return case(name, *operands)
        shape = next((x.shape for x in operands if isinstance(x, Input)), ())
        layout = "scrambled" if shape == RANK_5 else "dense"
        return case(name, Input("bool", shape, layout=layout), *operands)

    def inputs(self, cell: Cell, *shapes: Shape, layout: str = "dense") -> list[Input]:
        """One input for each operand; the last shape serves for any that remain."""
        return [
            Input(cell.dtype, shapes[min(n, len(shapes) - 1)], fill, layout)
            for n, fill in enumerate(self.fills)
        ]

    def values(self, cell: Cell) -> Cases:
        for size in SIZES:
            yield self.call(cell, size, *self.inputs(cell, (size,)))
        if cell.dtype == ("float32" if "float32" in self.dtypes else self.dtypes[0]):
            yield self.call(cell, "large", *self.inputs(cell, LARGE))
        if len(self.fills) == 1:
            return
        yield self.call(cell, "row", *self.inputs(cell, (5, 67), (67,)))
        yield self.call(cell, "column", *self.inputs(cell, (5, 67), (5, 1)))
        yield self.call(cell, "outer", *self.inputs(cell, (3, 1, 1), (1, 2, 19)))
        yield self.call(cell, "0d-right", *self.inputs(cell, (67,), ()))
        yield self.call(cell, "0d-left", *self.inputs(cell, (), (67,)))
        x = self.inputs(cell, (67,))[0]
        scalars = (True,) if cell.dtype == "bool" else (3, 0.1) if cell.dtype in FLOATS else (3,)
        for scalar in scalars:
            if cell.op == "clip":
                yield case(f"min-{scalar}", x, min=scalar)
                yield case(f"max-{scalar}", x, max=scalar)
            else:
                yield self.call(cell, f"scalar-right-{scalar}", x, scalar)
                yield self.call(cell, f"scalar-left-{scalar}", scalar, x)
        if cell.op == "add" and cell.dtype in FLOATS:
            yield case("large-row", *self.inputs(cell, LARGE, LARGE[1:]))

    def contiguity(self, cell: Cell) -> Cases:
        yield from in_layouts(self.call(cell, "5x19", *self.inputs(cell, (5, 19))))
        yield self.call(cell, "rank-5", *self.inputs(cell, RANK_5, layout="scrambled"))
        if cell.dtype in FLOATS or cell.op == "add":
            yield from in_fast_layouts(self.call(cell, "vector", *self.inputs(cell, (1024,))))
        if cell.op in ("add", "negative", "where") and cell.dtype == "float32":
            first, *others = self.inputs(cell, LARGE)
            yield self.call(cell, "large-transposed", first.laid("transposed"), *others)

    def combinations(self, cell: Cell, name: str, values: Sequence[float]) -> Cases:
        """Every pair of `values`; triples are sampled."""
        if len(self.fills) <= 2:
            columns = zip(*product(values, repeat=len(self.fills)), strict=True)
            yield self.call(cell, name, *(given(cell.dtype, column) for column in columns))
        anywhere = [Input(cell.dtype, (9, 67), among(values))] * len(self.fills)
        yield self.call(cell, f"{name}-anywhere", *anywhere)

    def overflow(self, cell: Cell) -> Cases:
        edges = extremes(cell.dtype)
        if "shift" in cell.op:
            bits = bit_width(cell.dtype)
            edges = (*edges, bits - 1, bits, bits + 1, 32, 64, 65)
        yield from self.combinations(cell, "extremes", edges)
        yield self.call(cell, "any-bits", *[Input(cell.dtype, (257,), any_bits)] * len(self.fills))
        if len(self.fills) == 2 and cell.dtype in INTEGERS:
            # A scalar that travels as a double loses the low bits of a 64-bit integer.
            yield self.call(cell, "scalar", given(cell.dtype, edges), limits(cell.dtype)[1] - 1)

    def special(self, cell: Cell) -> Cases:
        values = specials(cell.dtype)
        yield from self.combinations(cell, "specials", values)
        yield self.call(cell, "0d", *self.inputs(cell, ()))
        yield self.call(cell, "empty", *self.inputs(cell, (3, 0, 2), (1, 2)))
        if len(self.fills) == 2 and cell.dtype in FLOATS:
            # 0.0 and -0.0 are equal as keys of a cache, and not as operands.
            for scalar in (0.0, -0.0, 0.5, float("inf"), float("nan")):
                yield self.call(cell, f"scalar_{scalar}", given(cell.dtype, values), scalar)

    def errors(self, cell: Cell) -> Cases:
        dtype, count = cell.dtype, len(self.fills)
        x, *others = self.inputs(cell, (3, 4))
        yield self.call(cell, "not-a-tensor", "text", *others).raises(TypeError)
        for refused in other_dtypes(cell, self.dtypes):
            yield self.call(cell, refused, *[Input(refused, (3,))] * count).raises(TypeError)
        if count == 1:
            return
        mixed = [Input(neighbour(dtype), (3, 4))] * (count - 1)
        yield self.call(cell, "mixed", x, *mixed).raises(TypeError, "cast")
        yield self.call(cell, "mismatch", *self.inputs(cell, (3, 4), (3,))).raises(ValueError)
        if dtype not in FLOATS:
            least, greatest = limits(dtype)
            for scalar in (0.5, least - 1, greatest + 1):
                yield self.call(cell, f"scalar_{scalar}", x, scalar).raises(TypeError)
        if cell.op == "where":
            yield case("uint8-condition", Input("uint8", (3, 4)), x, x).raises(TypeError)


def _contract(op: str, dtypes: Sequence[str], reference: Reference, *fills: Fill) -> Contract:
    cases = _Pointwise(dtypes, fills)
    all_checks = checks(cases.values, cases.contiguity, cases.overflow, cases.special, cases.errors)
    return Contract(op, dtypes, reference, all_checks, pointwise=True)


def _relu(x: Array) -> Exact:
    return Exact(_pick(operator.gt, x, np.zeros((), NUMPY[name_of(x)])), "number")


_ARITHMETIC: dict[str, tuple[Callable[..., Any], Callable[..., int]]] = {
    "add": (np.add, operator.add),
    "subtract": (np.subtract, operator.sub),
    "multiply": (np.multiply, operator.mul),
    "floor_divide": (np.floor_divide, lambda a, b: a // b if b else 0),
    "remainder": (np.remainder, lambda a, b: a % b if b else 0),
}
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
        _contract(op, NUMERIC, _arithmetic(op, *rules), noise, noise)
        for op, rules in _ARITHMETIC.items()
    ),
    _contract("divide", FLOATS, _divide, noise, noise),
    _contract(
        "pow",
        NUMERIC,
        _pow,
        _by_kind(uniform(0.05, 4), integers(-9, 9)),
        _by_kind(normal(2), integers(-2, 9)),
    ),
    _contract("negative", NUMERIC, _signed(np.negative, operator.neg), noise),
    _contract("abs", NUMERIC, _signed(np.abs, abs), noise),
    _contract("round", NUMERIC, _signed(np.rint, int), _by_kind(normal(20), noise)),
    _contract("relu", NUMERIC, _relu, noise),
    _contract("maximum", ALL, _extreme(operator.gt), noise, noise),
    _contract("minimum", ALL, _extreme(operator.lt), noise, noise),
    _contract("clip", ALL, _clip, noise, noise, noise),
    *(
        _contract(op, ALL, _predicate(test), _WITH_TIES, _WITH_TIES)
        for op, test in _COMPARISONS.items()
    ),
    _contract("isnan", ALL, _predicate(np.isnan), _some_not_finite),
    _contract("isfinite", ALL, _predicate(np.isfinite), _some_not_finite),
    *(
        _contract(f"logical_{name}", ("bool",), _predicate(rule), noise, noise)
        for name, rule in _BIT_RULES.items()
    ),
    _contract("logical_not", ("bool",), _invert, noise),
    *(
        _contract(f"bitwise_{name}", _BITS, _bitwise(rule), any_bits, any_bits)
        for name, rule in _BIT_RULES.items()
    ),
    _contract("bitwise_invert", _BITS, _invert, any_bits),
    _contract("bitwise_left_shift", INTEGERS, _shift(operator.lshift), any_bits, _shift_counts),
    _contract("bitwise_right_shift", INTEGERS, _shift(operator.rshift), any_bits, _shift_counts),
    _contract("where", ALL, _where, any_bits, any_bits),
)
