"""Whether one op's result holds a value that did not fit, and what that value was.

Nothing here knows an op's formula. It runs the op again on other inputs, or in float64.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorproof.kernels import dtypes
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.interchange import asarray, host_view
from tensorproof.kernels.op import OPS
from tensorproof.kernels.tensor import Tensor
from tensorproof.lazy import cached_property

_MOVES = {"copy", "contiguous", "reshape", "squeeze", "expand_dims", "concat", "slice_update"}
_MOVES |= {"full", "where", "index_select", "take_along_axis", "sort", "topk", "write"}
"""Ops that make no new value. Knowing them only saves time."""
_MAY_WRAP = {"add", "subtract", "multiply", "negative", "abs", "pow", "floor_divide"}
_MAY_WRAP |= {"sum", "prod", "cumsum", "matmul", "index_add"}
"""Shifts are not here: they work on bits, and dropping some is their job."""

Position = tuple[int, ...]


class Fault(NamedTuple):
    problem: str
    value: float
    at: Position | None
    is_intermediate: bool = False


@dataclass
class Run:
    """An op that has run."""

    call: Call
    arguments: Sequence[object]
    outputs: tuple[Tensor, ...]

    @cached_property
    def inputs(self) -> list[HostArray]:
        return [_read(x) for x in self.arguments if type(x) is Tensor]

    @property
    def is_elementwise(self) -> bool:
        op = OPS[self.call.op]
        return self.call.op == "cast" or set(op.names) <= {"x", "x1", "x2"}

    def with_floats(self, change: Callable[[HostArray], HostArray]) -> list[HostArray]:
        """The outputs, had each float operand been changed so."""

        def changed(x: object) -> object:
            if type(x) is not Tensor or not x.dtype.is_float:
                return x
            return asarray(change(_read(x)), x.dtype, x.device)

        return self._again([changed(x) for x in self.arguments])

    def in_float64(self, *, integers_too: bool = False) -> list[HostArray]:
        op = OPS[self.call.op]
        arguments = list(self.arguments)
        for position, (name, x) in enumerate(zip(op.names, arguments, strict=False)):
            if name in ("dtype", "out_dtype"):
                arguments[position] = dtypes.float64
            elif type(x) is Tensor:
                widens = x.dtype.is_float or (integers_too and name != op.index)
                arguments[position] = asarray(_read(x), dtypes.float64 if widens else None, "numpy")
        return self._again(arguments)

    def _again(self, arguments: list[object]) -> list[HostArray]:
        result = OPS[self.call.op].apply(arguments)
        return [_read(x) for x in (result if isinstance(result, tuple) else (result,))]


def _read(x: Tensor) -> HostArray:
    return host_view(x, "checked")


def _first(where: HostArray) -> Position:
    return tuple(map(int, np.unravel_index(np.argmax(where), np.shape(where))))


def spelled(value: float) -> str:
    is_plain = isinstance(value, int) and abs(value) < 10**24
    return f"{value:,}" if is_plain else f"{value:,.6g}"


def _at(position: Position) -> str:
    return f" at {list(position)}" if position else ""


def find_fault(run: Run) -> Fault | None:
    call = run.call
    if call.op in _MOVES:
        return None
    if call.output.dtype.is_integer and call.op == "cast":
        return _lost_in_cast(run)
    if call.output.dtype.is_integer and call.op in _MAY_WRAP:
        return _wrapped(run)
    for number, output in enumerate(run.outputs):
        if output.dtype.is_float and (fault := _not_finite(run, number)):
            return fault
    return None


def _not_finite(run: Run, number: int) -> Fault | None:
    dtype, got = run.outputs[number].dtype, _read(run.outputs[number])
    born = ~np.isfinite(got)
    if born.any() and not all(np.isfinite(x).all() for x in run.inputs):
        # An element is the op's own doing if it stays bad once the bad inputs are made harmless,
        # and if those inputs do not spoil it by themselves. So a mask of -inf or a dead entry in a
        # cache neither raises an alarm nor hides one.
        born &= ~np.isfinite(run.with_floats(lambda x: np.where(np.isfinite(x), x, 1))[number])
        if born.any():
            born &= np.isfinite(run.with_floats(lambda x: np.where(np.isfinite(x), 2, x))[number])
    if not born.any():
        return None

    wide, limit = run.in_float64()[number], dtypes.largest_finite(dtype)
    too_large = np.where(born & np.isfinite(wide), np.abs(wide), 0)
    at = _first(too_large if too_large.max() > limit else born)
    value = float(wide[at])
    if limit < abs(value) < math.inf:
        problem = f"{spelled(value)}{_at(at)} does not fit {dtype}, which ends at {spelled(limit)}"
        return Fault(problem, value, at)
    problem = f"finite inputs give {float(got[at])}{_at(at)}"
    if math.isfinite(value):
        problem += f", where float64 gives {spelled(value)}"
    return Fault(problem, value, at, is_intermediate=math.isfinite(value))


def _outside(dtype: DType, value: float, at: Position, verb: str, got: int) -> Fault:
    problem = f"{spelled(value)}{_at(at)} does not fit {dtype}, and {verb} {spelled(got)}"
    return Fault(problem, value, at)


def _lost_in_cast(run: Run) -> Fault | None:
    (x,), source, target = run.inputs, run.call.operands[0].dtype, run.call.output.dtype
    limits = dtypes.integer_range(target)
    if source.is_float:
        whole = np.trunc(x.astype(np.float64))
        fits = (whole >= float(limits.start)) & (whole < float(limits.stop))
    elif source.is_integer:
        fits = (x >= limits.start) & (x < limits.stop)
    else:
        return None
    if fits.all():
        return None
    at = _first(~fits)
    value = x[at].item()
    verb = "wraps to" if source.is_integer else "becomes" if math.isnan(value) else "saturates at"
    return _outside(target, value, at, verb, _read(run.outputs[0])[at].item())


def _wrapped(run: Run) -> Fault | None:
    """A wrapped result is off by a multiple of 2^bits, which dwarfs the rounding of float64."""
    op, dtype, got = run.call.op, run.call.output.dtype, _read(run.outputs[0])
    period = 1 << 8 * dtype.itemsize
    (true,) = run.in_float64(integers_too=True)
    wrapped = np.abs(true - got) >= period / 2
    if op in ("floor_divide", "pow"):  # A division by zero gives 0, and that is no wrapping.
        wrapped &= run.inputs[op == "floor_divide"] != 0
    if op == "matmul" and wrapped.any():  # Products near 2^128 can cancel.
        exact = np.matmul(*(x.astype(object) for x in run.inputs))
        wrapped = np.asarray(exact != got.astype(object))
    if not wrapped.any():
        return None
    at = _first(wrapped)
    value, kept = true[at].item(), got[at].item()
    if abs(value) < 2.0**100:
        value = kept + round((value - kept) / period) * period
    return _outside(dtype, value, at, "wraps to", kept)
