"""Make a failing call as small and as plain as it can be while it fails in the same way."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import Array
from tensorproof.conformance.contracts.common.layouts import Operand

_MOST_ATTEMPTS = 200


def shrink(arguments: Arguments, still_fails: Callable[[Arguments], bool]) -> Arguments:
    """Take the first simpler call that still fails, until none does."""
    attempts = count(1)
    while True:
        for candidate in _simpler(arguments):
            if next(attempts) > _MOST_ATTEMPTS:
                return arguments
            if still_fails(candidate):
                arguments = candidate
                break
        else:
            return arguments


def is_valid(op: str, arguments: Arguments) -> bool:
    """Whether the contract has an answer, so that no cut has left an index out of range."""
    arrays = arguments.map(Operand, lambda operand: operand.values)
    try:
        with np.errstate(all="ignore"):
            CONTRACTS[op].reference(*arrays.args, **arrays.kwargs)
    except (IndexError, ValueError, ArithmeticError):
        return False
    return True


def _simpler(arguments: Arguments) -> Iterator[Arguments]:
    operands: list[Operand] = arguments.find(Operand)
    if any(operand.steps for operand in operands):
        # The other changes all make dense operands, so a fault of layout stays as it is.
        yield arguments.map(Operand, lambda operand: _dense(operand.values))
        return
    # Axes of one length are cut alike, which keeps most calls valid whatever the op.
    for size in sorted({n for x in operands for n in x.values.shape if n > 1}, reverse=True):
        half = (size + 1) // 2
        for part in (slice(half), slice(-half, None)):
            yield arguments.map(Operand, partial(_cut, size=size, part=part))
    for operand in operands:
        values = operand.values
        if values.size > 1 and not (values == 0).all() and not (values == 1).all():
            for constant in (np.ones_like(values), np.zeros_like(values)):
                yield arguments.map(Operand, partial(_swap, old=operand, new=constant))


def _dense(values: Array) -> Operand:
    copy = np.array(values, order="C")
    return Operand(copy, (), copy, "dense")


def _cut(operand: Operand, size: int, part: slice) -> Operand:
    where = tuple(part if n == size else slice(None) for n in operand.values.shape)
    return _dense(operand.values[where])


def _swap(operand: Operand, old: Operand, new: Array) -> Operand:
    return _dense(new) if operand is old else operand
