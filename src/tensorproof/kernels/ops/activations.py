"""Activation functions."""

import math

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    gradient_of,
    rule_for_first,
)
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.elementwise import (
    clip,
    elementwise_rule,
    erf,
    exp,
    maximum,
    unary,
    where,
)
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


@composite(elementwise_rule(dtypes.NUMERIC))
def relu(x: Tensor) -> Tensor:
    """`maximum(x, 0)`."""
    return maximum(x, 0)


@gradient_of("relu")
def _relu_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    y = forward.output  # the next op keeps it anyway
    return {"x": lambda g: where(y <= 0, 0, g)}


@composite(elementwise_rule(dtypes.FLOATS))
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    wide = widen(x)
    # Never above 1, so neither tail overflows or cancels.
    decay = exp(-abs(wide))
    return cast(where(wide < 0, decay, 1) / (1 + decay), x.dtype)


@gradient_of("sigmoid")
def _sigmoid_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    # y * (1 - y) would cancel in the tails, as 1 - y * y would for tanh.
    return {"x": lambda g: widen(g) * _logistic_density(widen(x))}


def _logistic_density(x: Tensor) -> Tensor:
    return sigmoid(x) * sigmoid(-x)


tanh = unary("tanh", dtypes.FLOATS, "The hyperbolic tangent.")


@gradient_of("tanh")
def _tanh_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    return {"x": lambda g: widen(g) * (_logistic_density(widen(x) * 2) * 4)}


def _gated(wide: Tensor, gate: Tensor) -> Tensor:
    """`wide * gate`, with the limit 0 and not NaN where a closed gate meets -inf."""
    return maximum(wide, -dtypes.largest_finite(wide.dtype)) * gate


@composite(elementwise_rule(dtypes.FLOATS))
def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    wide = widen(x)
    return cast(_gated(wide, sigmoid(wide)), x.dtype)


@gradient_of("silu")
def _silu_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    return {"x": lambda g: silu_backward(g, x)}


_LEVEL_FROM = 800
"""Past this, each derivative is its limit even in float64, and no power of it overflows."""


def _gated_derivative(argument: Tensor, stretch: Tensor) -> Tensor:
    """Of `x * sigmoid(argument)`, where `stretch` is `x` times the argument's derivative."""
    return sigmoid(argument) * (stretch * sigmoid(-argument) + 1)


@composite(rule_for_first("silu"))
def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of `silu`."""
    wide = clip(widen(x), -_LEVEL_FROM, _LEVEL_FROM)
    return cast(widen(gradient) * _gated_derivative(wide, wide), x.dtype)


def _gelu_rule(x: Spec, approximate: bool) -> Result:
    rules.require_dtype(x, dtypes.FLOATS)
    return result(x.like(), approximate=rules.as_flag(approximate, "approximate"))


@composite(_gelu_rule)
def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or GPT-2's tanh form of it."""
    wide = widen(x)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        gate = sigmoid(wide * (wide * wide * 0.044715 + 1) * math.sqrt(8 / math.pi))
    else:
        gate = erf(wide * math.sqrt(0.5)) * 0.5 + 0.5
    return cast(_gated(wide, gate), x.dtype)


@gradient_of("gelu")
def _gelu_gradient(forward: Forward, x: Tensor, approximate: bool) -> Pullbacks:
    return {"x": lambda g: gelu_backward(g, x, approximate)}


@composite(rule_for_first("gelu"))
def gelu_backward(gradient: Tensor, x: Tensor, approximate: bool = False) -> Tensor:
    """The gradient of `gelu`."""
    wide = clip(widen(x), -_LEVEL_FROM, _LEVEL_FROM)
    square = wide * wide
    if approximate:
        linear = wide * math.sqrt(8 / math.pi)
        derivative = _gated_derivative(
            linear * (square * 0.044715 + 1), linear * (square * 0.134145 + 1)
        )
    else:
        density = exp(square * -0.5) * math.sqrt(0.5 / math.pi)
        derivative = erf(wide * math.sqrt(0.5)) * 0.5 + 0.5 + wide * density
    return cast(widen(gradient) * derivative, x.dtype)
