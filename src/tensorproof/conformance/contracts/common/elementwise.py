"""The cases of an op that works element by element, on operands of one dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tensorproof.conformance.contracts.common.bounds import (
    Exact,
    Expected,
)
from tensorproof.conformance.contracts.common.cases import (
    ALIKE,
    MANY,
    Case,
    Cases,
    Cell,
    Input,
    case,
    given,
    in_fast_layouts,
    in_layouts,
    neighbour,
    other_dtypes,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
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
    specials,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    INTEGERS,
    Array,
    Shape,
    as_operand,
    bit_width,
    limits,
    name_of,
    python_integers,
    wrap,
)
from tensorproof.conformance.contracts.common.pointwise import (
    fuzz_binary,
    fuzz_unary,
)

Reference = Callable[..., Expected]


def operands_of(*values: Array | float) -> list[Array]:
    dtype = next(name_of(value) for value in values if isinstance(value, np.ndarray))
    return [as_operand(value, dtype) for value in values]


def on_integers(rule: Callable[..., int], *operands: Array) -> Exact:
    each = np.frompyfunc(rule, len(operands), 1)
    return Exact(wrap(each(*map(python_integers, operands)), name_of(operands[0])))


@dataclass(frozen=True)
class _Pointwise:
    """The cases of an op with one operand of the cell's dtype for each of `fills`."""

    dtypes: Sequence[str]
    fills: tuple[Fill, ...]

    def call(self, cell: Cell, name: object, *operands: object) -> Case:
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


def broadcast_gradient_cases(*fills: Fill) -> Callable[[Cell], Cases]:
    def cases(cell: Cell) -> Cases:
        shapes: dict[str, tuple[Shape, Shape]] = {
            "67": ((67,), (67,)),
            "outer": ((3, 1, 5), (MANY, 1)),
            "long-rows": ((3, 1, 259), (2, 259)),
            "many-rows": ((147, 5), (147, 1)),
        }
        if cell.dtype == "float32":
            shapes |= {"0d-left": ((), (19,)), "empty": ((3, 0), (3, 1))}
        for name, (first, other) in shapes.items():
            operands = [Input(cell.dtype, other if n else first, f) for n, f in enumerate(fills)]
            condition = [Input("bool", other)] * (cell.op == "where")
            yield case(name, *condition, *operands)
        if cell.op in ("multiply", "divide", "pow", "logaddexp"):
            rows = Input(cell.dtype, (MANY, 3), uniform(2, 2.1))
            yield case("alike-rows", rows, Input(cell.dtype, (3,), ALIKE)).leaning()
        x = Input(cell.dtype, (19,), fills[0])
        if cell.op == "clip":
            yield case("only-min", x, min=Input(cell.dtype, (19,), fills[1]))
            yield case("only-max", x, max=0.5)
        elif cell.op == "pow":
            whole = Input(cell.dtype, (19,), among((-1.5, 0, 2.25)))
            yield from (case(f"to-the-{power}", whole, power) for power in (0, 1, 2, 3))
        elif cell.op != "where":
            yield case("scalar", x, 1.5)

    return cases


def elementwise_contract(
    op: str,
    dtypes: Sequence[str],
    reference: Reference,
    *fills: Fill,
    gradient: Gradient | None = None,
    fuzz: Fuzzer | None = None,
    formulas: Sequence[Formula] = (),
) -> Contract:
    """The op has an operand for each of `fills`, which draw its everyday values."""
    cases = _Pointwise(dtypes, fills)
    all_checks = checks(cases.values, cases.contiguity, cases.overflow, cases.special, cases.errors)
    fuzz = fuzz or {1: fuzz_unary, 2: fuzz_binary}[len(fills)]
    return Contract(
        op,
        dtypes,
        reference,
        all_checks,
        fuzz=fuzz,
        gradient=gradient,
        formulas=formulas,
        pointwise=True,
    )
