"""Changes to a call, with which a failure is shrunk and its trigger is sought."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import Array, is_float, name_of, wide
from tensorproof.conformance.contracts.common.layouts import LAYOUTS, Operand, lay_out
from tensorproof.conformance.matrix.judge import Trial

# Many times the step of the differences that give a gradient.
_NUDGE = 2.0**-10


def answer(op: str, arguments: Arguments) -> Array:
    """The contract's first result."""
    arrays = arguments.map(Operand, lambda operand: operand.values)
    with np.errstate(all="ignore"):
        results = CONTRACTS[op].reference(*arrays.args, **arrays.kwargs)
        return wide((results[0] if isinstance(results, tuple) else results).value)


def is_valid(op: str, arguments: Arguments) -> bool:
    """Whether the contract has an answer, so that no cut has left an index out of range."""
    try:
        answer(op, arguments)
    except (IndexError, ValueError, TypeError, ArithmeticError):
        return False
    return True


def is_smooth(trial: Trial) -> bool:
    """Whether the contract's gradients stay as they are when each element moves a little."""
    rng = np.random.default_rng(0)

    def moved(operand: Operand) -> Operand:
        if not is_float(values := operand.values):
            return operand
        steps = rng.uniform(_NUDGE / 2, _NUDGE, values.shape) * rng.choice((-1, 1), values.shape)
        return dense(wide(values) + steps)

    nearby = Trial(trial.cell, trial.case, trial.arguments.map(Operand, moved))
    nearby.cotangent = trial.cotangent
    pairs = zip(trial.expected[1:], nearby.expected[1:], strict=True)
    return all(np.allclose(here.value, there.value, 0.05, 0.02) for here, there in pairs)


def dense(values: Array) -> Operand:
    copy = np.array(values, order="C")
    return Operand(copy, (), copy, "dense")


def all_dense(arguments: Arguments) -> Arguments:
    return arguments.map(Operand, lambda operand: dense(operand.values))


def holding(operand: Operand, values: Array) -> Operand:
    """Other values, perhaps fewer, in the operand's layout if that is a named one."""
    if operand.layout not in LAYOUTS:
        return dense(values)
    return lay_out(
        values.shape,
        name_of(values),
        operand.layout,
        lambda stored: values[tuple(map(slice, stored))],
    )


def cut(arguments: Arguments, parts: Mapping[int, slice]) -> Arguments:
    """`parts` go by an axis's length. To cut equal axes alike keeps most calls valid."""

    def shorter(operand: Operand) -> Operand:
        if not parts.keys() & operand.values.shape:
            return operand
        where = tuple(parts.get(n, slice(None)) for n in operand.values.shape)
        return holding(operand, operand.values[where])

    return arguments.map(Operand, shorter)


def lengths(arguments: Arguments) -> list[int]:
    """Those of all the axes that can be cut, the longest first."""
    found = {n for operand in arguments.find(Operand) for n in operand.values.shape if n > 1}
    return sorted(found, reverse=True)


def without(arguments: Arguments, option: str) -> Arguments:
    return replace(arguments, kwargs={k: v for k, v in arguments.kwargs.items() if k != option})
