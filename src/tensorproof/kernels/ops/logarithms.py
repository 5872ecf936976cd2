"""Exponentials and logarithms that stay accurate where their plain formulas do not."""

import math

from tensorproof.kernels import dtypes
from tensorproof.kernels.autograd.rule import Forward, Pullback, Pullbacks, gradient_of
from tensorproof.kernels.declare import composite
from tensorproof.kernels.ops.activations import sigmoid, tanh
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.elementwise import (
    elementwise_rule,
    exp,
    isfinite,
    log,
    log1p,
    maximum,
    round,
    where,
)
from tensorproof.kernels.ops.scaling import join_exponent
from tensorproof.kernels.tensor import Operand, Tensor

_of_floats = elementwise_rule(dtypes.FLOATS)


@composite(_of_floats)
def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    wide = widen(x)
    # This product is the same function, and nothing in it cancels. Halving would round a subnormal.
    return cast(where(abs(wide) < 2.0**-60, wide, tanh(wide * 0.5) * (exp(wide) + 1)), x.dtype)


@gradient_of("expm1")
def _expm1_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    # The result plus 1 would cancel for negative x.
    return {"x": lambda g: widen(g) * exp(widen(x))}


@composite(_of_floats)
def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2, exact at the powers of two."""
    wide = widen(x)
    whole = round(log(wide) * math.log2(math.e))
    whole = where(isfinite(whole), whole, 0)
    near_one = join_exponent(wide, cast(-whole, dtypes.int32))
    return cast(whole + log(near_one) * math.log2(math.e), x.dtype)


@gradient_of("log2")
def _log2_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    return {"x": lambda g: widen(g) / widen(x) * math.log2(math.e)}


def _lead(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, and 0 for equal infinities too."""
    return where(a == b, 0, a - b)


@composite(_of_floats)
def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    # The dispatcher has made a tensor of any number.
    assert isinstance(x1, Tensor)
    assert isinstance(x2, Tensor)
    a, b = widen(x1), widen(x2)
    return cast(maximum(a, b) + log1p(exp(-abs(_lead(a, b)))), x1.dtype)


@gradient_of("logaddexp")
def _logaddexp_gradient(forward: Forward, x1: Tensor, x2: Tensor) -> Pullbacks:
    def share(own: Tensor, other: Tensor) -> Pullback:
        return lambda g: widen(g) * sigmoid(_lead(widen(own), widen(other)))

    return {"x1": share(x1, x2), "x2": share(x2, x1)}


@composite(_of_floats)
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    wide = widen(x)
    return cast(maximum(wide, 0) + log1p(exp(-abs(wide))), x.dtype)


@gradient_of("softplus")
def _softplus_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    return {"x": lambda g: widen(g) * sigmoid(widen(x))}
