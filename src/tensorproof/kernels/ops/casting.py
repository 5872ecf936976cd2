"""Changing the dtype."""

from collections.abc import Callable

from tensorproof.kernels import dtypes
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    gradient_of,
    unchanged,
)
from tensorproof.kernels.declare import primitive
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.op import Result, Way, result
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _cast_rule(x: Spec, dtype: DTypeLike) -> Result:
    target = dtypes.as_dtype(dtype)
    return result(x, way=Way.UNCHANGED) if target is x.dtype else result(x.like(dtype=target))


@primitive(_cast_rule)
def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Convert each element.

    To a float: one rounding, to nearest even. From a float to an integer: toward zero, saturating,
    and NaN gives 0. Between integers: wrapping. To bool: not equal to zero.
    """
    raise NotImplementedError


@gradient_of("cast")
def _cast_gradient(forward: Forward, x: Tensor, dtype: DTypeLike) -> Pullbacks:
    return {"x": unchanged}


def widen(x: Tensor) -> Tensor:
    """A float tensor in the dtype that it computes in."""
    wide = dtypes.accumulator(x.dtype)
    return x if wide is x.dtype else cast(x, wide)


def unrounded_output(
    forward: Forward, x: Tensor, op: Callable[[Tensor], Tensor]
) -> Callable[[], Tensor]:
    """Gives `op(x)` later: the op's own output, unless rounding to 16 bits has spoilt it."""
    if dtypes.accumulator(x.dtype) is not x.dtype:
        return lambda: op(widen(x))
    output: Tensor = forward.output
    return lambda: output
