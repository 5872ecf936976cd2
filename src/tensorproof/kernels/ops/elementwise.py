"""The elementwise primitives, one row each, and the simplest composites.

Each gradient is computed in float32 or wider and rounded once.
"""

import math
from collections.abc import Callable

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullback,
    Pullbacks,
    gradient_of,
    unchanged,
)
from tensorproof.kernels.constants import as_scalar, constant, default_dtype
from tensorproof.kernels.declare import composite, primitive
from tensorproof.kernels.dtypes import ALL, BOOL, FLOATS, INTEGERS, NUMERIC, DType, bool_
from tensorproof.kernels.op import Result, Rule, Way, result
from tensorproof.kernels.ops import casting
from tensorproof.kernels.ops.casting import unrounded_output, widen
from tensorproof.kernels.repeats import repeatable
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Operand, Tensor

BITS = BOOL + INTEGERS


def elementwise_rule(allowed: tuple[DType, ...], out: DType | None = None) -> Rule:
    """For operands of one dtype that broadcast together."""

    def rule(*operands: Spec | None) -> Result:
        first, *others = (spec for spec in operands if spec is not None)
        rules.require_same_dtype(first, *others)
        rules.require_dtype(first, allowed)
        return result(first.like(rules.broadcast_shape(first, *others), out))

    return rule


def unary(
    name: str, allowed: tuple[DType, ...], doc: str, out: DType | None = None
) -> Callable[[Tensor], Tensor]:
    def signature(x: Tensor) -> Tensor:
        raise NotImplementedError

    signature.__name__, signature.__qualname__, signature.__doc__ = name, name, doc
    return primitive(elementwise_rule(allowed, out))(signature)


def _binary(
    name: str, allowed: tuple[DType, ...], doc: str, out: DType | None = None
) -> Callable[[Operand, Operand], Tensor]:
    def signature(x1: Operand, x2: Operand, /) -> Tensor:
        raise NotImplementedError

    signature.__name__, signature.__qualname__, signature.__doc__ = name, name, doc
    return primitive(elementwise_rule(allowed, out))(signature)


add = _binary("add", NUMERIC, "`x1 + x2`. Integers wrap.")
subtract = _binary("subtract", NUMERIC, "`x1 - x2`. Integers wrap.")
multiply = _binary("multiply", NUMERIC, "`x1 * x2`. Integers wrap.")
divide = _binary("divide", FLOATS, "`x1 / x2`, for floats.")
floor_divide = _binary("floor_divide", NUMERIC, "`x1 // x2`. An integer divided by 0 gives 0.")
remainder = _binary("remainder", NUMERIC, "`x1 % x2`, with the sign of `x2`. An integer % 0 is 0.")
pow = _binary("pow", NUMERIC, "`x1 ** x2`. Integers wrap, and a fractional result gives 0.")
maximum = _binary("maximum", ALL, "The greater of the two. NaN propagates.")
minimum = _binary("minimum", ALL, "The lesser of the two. NaN propagates.")


@gradient_of("add")
def _add_gradient(forward: Forward, x1: Tensor, x2: Tensor) -> Pullbacks:
    return {"x1": unchanged, "x2": unchanged}


@gradient_of("subtract")
def _subtract_gradient(forward: Forward, x1: Tensor, x2: Tensor) -> Pullbacks:
    return {"x1": unchanged, "x2": negative}


def _scaled(op: Callable[[Tensor, Tensor], Tensor], by: Tensor, target: Tensor) -> Pullback:
    shape = target.shape
    # Terms that are still to be summed must not be rounded first.
    return lambda g: op(g, by) if g.shape == shape else op(widen(g), widen(by))


@gradient_of("multiply")
def _multiply_gradient(forward: Forward, x1: Tensor, x2: Tensor) -> Pullbacks:
    return {"x1": _scaled(multiply, x2, x1), "x2": _scaled(multiply, x1, x2)}


@gradient_of("divide")
def _divide_gradient(forward: Forward, x1: Tensor, x2: Tensor) -> Pullbacks:
    def of_divisor(g: Tensor) -> Tensor:
        divisor = widen(x2)
        # A small divisor comes before the quotient and a large one after it, so that no step
        # between underflows unless the result does.
        is_large = abs(divisor) > 1
        first, last = where(is_large, -1, -divisor), where(is_large, divisor, 1)
        return widen(g) / first * (widen(x1) / divisor) / last

    return {"x1": _scaled(divide, x2, x1), "x2": of_divisor}


@gradient_of("remainder")
def _remainder_gradient(forward: Forward, x1: Tensor, x2: Tensor) -> Pullbacks:
    return {"x1": unchanged, "x2": lambda g: -widen(g) * (widen(x1) // widen(x2))}


@gradient_of("pow")
def _pow_gradient(forward: Forward, x1: Tensor, x2: Tensor) -> Pullbacks:
    def of_base(g: Tensor) -> Tensor:
        base, power = widen(x1), widen(x2)
        # 0 ** -1 would turn the derivative of the constant x ** 0 into NaN.
        base, falls = where((power == 0) & (base == 0), 1, base), power < 0
        # One less than a negative power may leave the range where the op and its gradient do not.
        return widen(g) * power * base ** where(falls, power, power - 1) / where(falls, base, 1)

    def of_power(g: Tensor) -> Tensor:
        base = widen(x1)
        return widen(g) * base ** widen(x2) * log(where(base == 0, 1, base))

    return {"x1": of_base, "x2": of_power}


@gradient_of("maximum", "minimum")
def _extreme_gradient(forward: Forward, x1: Tensor, x2: Tensor) -> Pullbacks:
    loses = less if forward.call.op == "maximum" else greater

    def share(own: Tensor, other: Tensor) -> Pullback:
        return lambda g: where(loses(own, other), 0, where(own == other, g * 0.5, g))

    return {"x1": share(x1, x2), "x2": share(x2, x1)}


equal = _binary("equal", ALL, "`x1 == x2`.", bool_)
not_equal = _binary("not_equal", ALL, "`x1 != x2`.", bool_)
less = _binary("less", ALL, "`x1 < x2`.", bool_)
less_equal = _binary("less_equal", ALL, "`x1 <= x2`.", bool_)
greater = _binary("greater", ALL, "`x1 > x2`.", bool_)
greater_equal = _binary("greater_equal", ALL, "`x1 >= x2`.", bool_)

logical_and = _binary("logical_and", BOOL, "True where both are.")
logical_or = _binary("logical_or", BOOL, "True where either is.")
logical_xor = _binary("logical_xor", BOOL, "True where exactly one is.")
logical_not = unary("logical_not", BOOL, "True where `x` is False.")
bitwise_and = _binary("bitwise_and", BITS, "`x1 & x2`.")
bitwise_or = _binary("bitwise_or", BITS, "`x1 | x2`.")
bitwise_xor = _binary("bitwise_xor", BITS, "`x1 ^ x2`.")
bitwise_invert = unary("bitwise_invert", BITS, "`~x`.")
bitwise_left_shift = _binary(
    "bitwise_left_shift", INTEGERS, "`x1 << x2`. A count outside [0, bits) shifts every bit out."
)
bitwise_right_shift = _binary(
    "bitwise_right_shift", INTEGERS, "`x1 >> x2`. A count outside [0, bits) shifts every bit out."
)

negative = unary("negative", NUMERIC, "`-x`. Integers wrap.")
abs = unary("abs", NUMERIC, "The magnitude. The least signed integer wraps to itself.")
round = unary("round", NUMERIC, "The nearest whole number; a half goes to the even one.")


@gradient_of("negative")
def _negative_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    return {"x": negative}


@gradient_of("abs")
def _abs_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    return {"x": lambda g: where(x == 0, 0, where(x < 0, -g, g))}


@gradient_of("round", "floor", "ceil", "sign", "floor_divide")
def _steps_gradient(forward: Forward, *operands: Tensor) -> Pullbacks:
    return dict.fromkeys(range(len(operands)), lambda g: None)


isnan = unary("isnan", ALL, "True where `x` is NaN.", bool_)
isfinite = unary("isfinite", ALL, "True where `x` is neither NaN nor infinite.", bool_)
exp = unary("exp", FLOATS, "e to the power of `x`.")
log = unary("log", FLOATS, "The natural logarithm.")
log1p = unary("log1p", FLOATS, "`log(1 + x)`, accurate near 0.")
sqrt = unary("sqrt", FLOATS, "The square root.")
sin = unary("sin", FLOATS, "The sine, of radians.")
cos = unary("cos", FLOATS, "The cosine, of radians.")
erf = unary("erf", FLOATS, "The error function.")


def _where_rule(condition: Spec, a: Spec, b: Spec) -> Result:
    rules.require_dtype(condition, dtypes.BOOL, "condition")
    rules.require_same_dtype(a, b)
    return result(a.like(rules.broadcast_shape(condition, a, b)))


@primitive(_where_rule, keyed_by="a")
def _where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    raise NotImplementedError


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` holds and `b` elsewhere. Two numbers get the dtype `full` gives."""
    first, second = as_scalar(a), as_scalar(b)
    if first is not None and second is not None:
        with rules.errors_of("where"):
            device = rules.spec_of(condition, "condition").device
            a = constant(first, default_dtype(first, second), device)
    return _where(condition, a, b)


@gradient_of("where")
def _where_gradient(forward: Forward, condition: Tensor, a: Tensor, b: Tensor) -> Pullbacks:
    return {"a": lambda g: where(condition, g, 0), "b": lambda g: where(condition, 0, g)}


@repeatable
@composite(elementwise_rule(ALL))
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` raised to `min`, then lowered to `max`. NaN propagates."""
    raised = maximum(x, x if min is None else min)
    return raised if max is None else minimum(raised, max)


@gradient_of("clip")
def _clip_gradient(
    forward: Forward, x: Tensor, low: Tensor | None, high: Tensor | None
) -> Pullbacks:
    def is_lowered() -> Tensor:
        assert high is not None
        return (x if low is None else maximum(x, low)) > high

    def of_raised(g: Tensor) -> Tensor:
        return g if high is None else where(is_lowered(), 0, g)

    return {
        "x": lambda g: of_raised(g) if low is None else where(x < low, 0, of_raised(g)),
        "min": lambda g: None if low is None else where(x < low, of_raised(g), 0),
        "max": lambda g: where(is_lowered(), g, 0),
    }


@composite(elementwise_rule(FLOATS))
def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return casting.cast(1 / sqrt(casting.widen(x)), x.dtype)


def _rounding_rule(x: Spec) -> Result:
    rules.require_dtype(x, NUMERIC)
    return result(x.like()) if x.dtype.is_float else result(x, way=Way.UNCHANGED)


@composite(_rounding_rule)
def floor(x: Tensor) -> Tensor:
    """The greatest whole number that is not above `x`."""
    nearest = round(x)
    return where(nearest > x, nearest - 1, nearest)


@composite(_rounding_rule)
def ceil(x: Tensor) -> Tensor:
    """The least whole number that is not below `x`. Between -1 and 0 that is -0."""
    return -floor(-x)


@composite(elementwise_rule(NUMERIC))
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1. NaN stays NaN, and both zeros give +0."""
    if x.dtype in dtypes.UNSIGNED:
        return minimum(x, 1)
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


@composite(elementwise_rule(ALL, bool_))
def isinf(x: Tensor) -> Tensor:
    """True where `x` is infinite, of either sign."""
    return abs(x) == math.inf if x.dtype.is_float else isnan(x)


def square(x: Tensor) -> Tensor:
    """`x * x`. Integers wrap."""
    if type(x) is not Tensor or x._spec.dtype is bool_:
        with rules.errors_of("square"):
            rules.require_dtype(rules.spec_of(x), NUMERIC)
    return multiply(x, x)


@repeatable
def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`, for floats."""
    with rules.errors_of("reciprocal"):
        spec = rules.spec_of(x)
        rules.require_dtype(spec, FLOATS)
    return divide(constant(1, spec.dtype, spec.device), x)


# From the cotangent and the input.
_BY_INPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "log": lambda g, x: g / x,
    "log1p": lambda g, x: g / (x + 1),
    "sin": lambda g, x: g * cos(x),
    "cos": lambda g, x: -g * sin(x),
    "erf": lambda g, x: g * (exp(-x * x) * (2 / math.sqrt(math.pi))),
}


@gradient_of(*_BY_INPUT)
def _by_input_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    formula = _BY_INPUT[forward.call.op]
    return {"x": lambda g: formula(widen(g), widen(x))}


# From the cotangent and the output.
_BY_OUTPUT: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "exp": (exp, lambda g, y: g * y),
    "sqrt": (sqrt, lambda g, y: g / (y * 2)),
    "rsqrt": (rsqrt, lambda g, y: g * (y * -0.5) * y * y),
}


@gradient_of(*_BY_OUTPUT)
def _by_output_gradient(forward: Forward, x: Tensor) -> Pullbacks:
    op, formula = _BY_OUTPUT[forward.call.op]
    output = unrounded_output(forward, x, op)
    return {"x": lambda g: formula(widen(g), output())}
