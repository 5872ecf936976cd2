"""One result of a failed case beside its reference, element by element."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    Exact,
    Expected,
    Growth,
    Measure,
)
from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    FORMATS,
    NUMPY,
    Array,
    Mask,
    comparable,
    convert,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.layouts import Operand
from tensorproof.conformance.matrix.judge import Trial
from tensorproof.lazy import cached_property


class Evidence:
    """A result may have another dtype than the contract's. Its values are judged all the same."""

    def __init__(self, trial: Trial, outputs: Sequence[Array], number: int) -> None:
        self.trial, self.outputs, self.number = trial, outputs, number
        self.output = output = outputs[number]
        self.op, self.dtype = trial.cell.op, trial.cell.dtype
        self.arguments = trial.arguments.map(Operand, lambda operand: operand.values)
        self.expected = trial.expected[number]
        self.has_shape = output.shape == self.expected.value.shape
        self.is_gradient = bool(trial.varied) and number > 0
        self.growth = trial.case.growth(trial.cell)

    @cached_property
    def measure(self) -> Measure:
        return self.against(self.expected)

    @cached_property
    def got(self) -> Array:
        return comparable(self.output)

    @cached_property
    def wanted(self) -> Array:
        return comparable(self.expected.value)

    @property
    def x(self) -> Array:
        """The first operand, whole."""
        return comparable(self.arguments.find(np.ndarray)[0])

    def operand(self, position: int) -> Array:
        """An operand of an elementwise op, in the shape of the result."""
        value = comparable(np.asarray(self.arguments.args[position]))
        return np.broadcast_to(value, self.output.shape)

    def option(self, name: str, default: object = None) -> Any:
        return self.arguments.kwargs.get(name, default)

    def against(
        self, expected: Expected, growth: Growth | None = None, flushes: bool = False
    ) -> Measure:
        if self.output.shape != expected.value.shape:
            return Measure(np.asarray(np.inf), None)
        output, dtype = self.output, name_of(self.output)
        if dtype != expected.dtype:
            output, expected = _in_common(output, expected)
        return expected.measure(output, growth or self.growth, flushes)

    def meets(self, expected: Expected, growth: Growth | None = None) -> Mask:
        """Where the result is within the bound of another reference."""
        return self.against(expected, growth).ratio <= 1

    def reference(self, arguments: Arguments) -> Expected:
        """The contract's answer to other arguments, in the dtype of this result."""
        expected = CONTRACTS[self.op].reference(*arguments.args, **arguments.kwargs)
        return expected[self.number] if isinstance(expected, tuple) else expected

    def if_inputs(self, change: Callable[[Array], Array]) -> Expected:
        return self.reference(self.arguments.map(np.ndarray, change))

    def within(self, factor: float, growth: Growth | None = None) -> Mask:
        """Where the result would pass if its arithmetic were `factor` times as coarse."""
        expected = self.expected
        if not isinstance(expected, Bounded):
            return False
        rounding = 2.0**-53 if self.dtype == "float64" else 2.0**-24
        slack = rounding * np.abs(self.wanted)
        coarser = replace(expected, error=lambda c: factor * (expected.error(c) + slack))
        return self.meets(coarser, growth)

    def within_16_bit_steps(self) -> Mask:
        """Where a few roundings to the operands' 16 bits account for the error.

        With c = 1, a long chain of them, as in a running product, does not count as a few.
        """
        if self.dtype not in ("float16", "bfloat16"):
            return False
        # A backward pass rounds what the forward pass saved, and then its own steps and sums.
        steps = 2 if self.is_gradient else 1 / 2
        return self.within(steps * FORMATS[self.dtype].unit / 2**-24, growth=Growth(lambda n: 1))


def _in_common(output: Array, expected: Expected) -> tuple[Array, Expected]:
    """Judge at the coarser of two float dtypes, and modulo the width of an integer result."""
    dtype = name_of(output)
    if dtype not in NUMPY:
        return output.real.astype(NUMPY[expected.dtype]), expected
    if dtype in FLOATS and expected.dtype in FLOATS:
        dtype = min(dtype, expected.dtype, key=lambda name: FORMATS[name].precision)
    if isinstance(expected, Bounded):
        return wide(output), replace(expected, dtype=dtype) if dtype in FLOATS else expected
    return convert(output, dtype), Exact(convert(expected.value, dtype), "number")
