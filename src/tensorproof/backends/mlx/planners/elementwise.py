"""Elementwise ops and activations. Most are MLX's function of the same name."""

import math
from collections.abc import Callable
from functools import partial

import mlx.core as mx

from tensorproof.backends.mlx.arrays import MLX, Array
from tensorproof.backends.mlx.table import Lowering, StreamContext, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.dtypes import DType

_AS_IN_MLX = """
    add subtract multiply divide maximum minimum negative abs round isnan
    equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift where
"""
_APPROXIMATED_ON_THE_CPU = ("exp", "sin", "cos", "erf")
# MLX spells these without `precise::`, so mx.compile would give them Metal's fast versions.
INEXACT_IF_FUSED = ("remainder", "floor_divide", "pow", "log1p")


@planner(_AS_IN_MLX.split(), dtypes.ALL)
def as_in_mlx(call: Call, context: StreamContext) -> Lowering:
    return Lowering(getattr(mx, call.op))


@planner("bitwise_invert", dtypes.BOOL + dtypes.INTEGERS)
def invert(call: Call, context: StreamContext) -> Lowering:
    return Lowering(mx.logical_not if call.dtype is dtypes.bool_ else mx.bitwise_invert)


@planner("isfinite", dtypes.ALL)
def isfinite(call: Call, context: StreamContext) -> Lowering:
    if call.dtype.is_float:
        return Lowering(context.fuse(lambda x: mx.abs(x) < math.inf))
    return Lowering(lambda x: mx.ones(x.shape, mx.bool_))


def _computed_in(
    wide: DType, call: Call, context: StreamContext, function: Callable[..., Array]
) -> Lowering:
    working, result = MLX[wide], MLX[call.dtype]

    def compute(*operands: Array) -> Array:
        return function(*(x.astype(working) for x in operands)).astype(result)

    return Lowering(compute if call.op in INEXACT_IF_FUSED else context.fuse(compute))


@planner([*_APPROXIMATED_ON_THE_CPU, "log", "log1p", "sqrt", "rsqrt", "tanh"], dtypes.FLOATS)
def function(call: Call, context: StreamContext) -> Lowering:
    widen = context.accurate if call.op in _APPROXIMATED_ON_THE_CPU else dtypes.accumulator
    wide = widen(call.dtype)
    if wide is call.dtype:
        return Lowering(getattr(mx, call.op))
    return _computed_in(wide, call, context, getattr(mx, call.op))


def _float_power(base: Array, exponent: Array) -> Array:
    """C's pow may give NaN at these two for a signalling NaN."""
    return mx.where((base == 1) | (exponent == 0), 1, mx.power(base, exponent))


@planner("pow", dtypes.FLOATS)
def float_power(call: Call, context: StreamContext) -> Lowering:
    return _computed_in(dtypes.accumulator(call.dtype), call, context, _float_power)


@planner(["sigmoid", "silu", "gelu"], dtypes.FLOATS)
def activation(call: Call, context: StreamContext) -> Lowering:
    wide = dtypes.accumulator(call.dtype)
    lowest, linear = -dtypes.largest_finite(wide), math.sqrt(8 / math.pi)

    def gate(x: Array) -> Array:
        if call.op == "silu":
            return mx.sigmoid(x)
        if call.attributes["approximate"]:
            return mx.sigmoid(x * (x * x * (linear * 0.044715) + linear))
        return mx.erf(x * math.sqrt(0.5)) * 0.5 + 0.5

    def gated(x: Array) -> Array:
        # A closed gate times -inf would be NaN, and the limit is 0.
        return mx.maximum(x, lowest) * gate(x)

    return _computed_in(
        wide, call, context, (lambda x: mx.sigmoid(x)) if call.op == "sigmoid" else gated
    )


def _is_negative(x: Array) -> Array:
    """True for -0 too."""
    return (x < 0) | (1 / x < 0)


def _float_remainder(a: Array, b: Array) -> Array:
    """MLX gives a remainder of zero the sign of `a`."""
    rest = mx.abs(mx.remainder(a, b))
    return mx.where(b < 0, -rest, rest)


def _float_floor_divide(a: Array, b: Array) -> Array:
    """`floor(a / b)` is one too many where the quotient rounds up to a whole number."""
    quotient, top, bottom = a / b, mx.abs(a), mx.abs(b)
    rest = mx.remainder(top, bottom)
    whole = mx.round((top - rest) / bottom)
    floored = mx.where(_is_negative(quotient), -mx.where(rest > 0, whole + 1, whole), whole)
    return mx.where(b == 0, quotient, floored)


@planner(["floor_divide", "remainder"], dtypes.FLOATS)
def float_division(call: Call, context: StreamContext) -> Lowering:
    divide = _float_remainder if call.op == "remainder" else _float_floor_divide
    return _computed_in(dtypes.accumulator(call.dtype), call, context, divide)


def _integer_division(a: Array, b: Array, *, is_signed: bool, wants_remainder: bool) -> Array:
    # Dividing by 0, or the least integer by -1, ends the process on x86 and is undefined on Metal.
    is_unsafe = (b == 0) | (b == -1) if is_signed else b == 0
    divisor = mx.where(is_unsafe, 1, b)
    if wants_remainder:
        return mx.remainder(a, divisor)
    return mx.where(is_unsafe, a * b, mx.divmod(a, divisor)[0])


@planner(["floor_divide", "remainder"], dtypes.INTEGERS)
def integer_division(call: Call, context: StreamContext) -> Lowering:
    is_signed, wants_remainder = call.dtype in dtypes.SIGNED, call.op == "remainder"
    divide = partial(_integer_division, is_signed=is_signed, wants_remainder=wants_remainder)
    return Lowering(context.fuse(divide))


def _signed_power(base: Array, exponent: Array) -> Array:
    """Of the negative powers, only those of 1 and -1 are whole."""
    is_negative = exponent < 0
    power = mx.power(base, mx.where(is_negative, exponent & 1, exponent))
    return mx.where(is_negative & (mx.abs(base) != 1), 0, power)


@planner("pow", dtypes.INTEGERS)
def integer_power(call: Call, context: StreamContext) -> Lowering:
    return Lowering(context.fuse(_signed_power) if call.dtype in dtypes.SIGNED else mx.power)
