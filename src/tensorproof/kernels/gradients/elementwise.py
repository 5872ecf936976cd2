"""Gradients of the elementwise ops. Each is computed in float32 or wider and rounded once."""

import math
from collections.abc import Callable

from tensorproof.kernels.autograd.rule import (
    Pullback,
    Pullbacks,
    Step,
    gradient_of,
    unchanged,
    unrounded_output,
    wide,
)
from tensorproof.kernels.ops import elementwise as ops
from tensorproof.kernels.ops.activations import sigmoid
from tensorproof.kernels.ops.elementwise import where
from tensorproof.kernels.tensor import Tensor

# From the cotangent and the input.
_BY_INPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "log": lambda g, x: g / x,
    "log1p": lambda g, x: g / (x + 1),
    "sin": lambda g, x: g * ops.cos(x),
    "cos": lambda g, x: -g * ops.sin(x),
    "erf": lambda g, x: g * (ops.exp(-x * x) * (2 / math.sqrt(math.pi))),
    # y * (1 - y) and 1 - y * y would cancel in the tails.
    "sigmoid": lambda g, x: g * (sigmoid(x) * sigmoid(-x)),
    "tanh": lambda g, x: g * (sigmoid(x * 2) * sigmoid(x * -2) * 4),
}


@gradient_of(*_BY_INPUT)
def _by_input(step: Step, x: Tensor) -> Pullbacks:
    formula = _BY_INPUT[step.call.op]
    return {"x": lambda g: formula(wide(g), wide(x))}


# From the cotangent and the output.
_BY_OUTPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "exp": lambda g, y: g * y,
    "sqrt": lambda g, y: g / (y * 2),
    "rsqrt": lambda g, y: g * (y * -0.5) * y * y,
}


@gradient_of(*_BY_OUTPUT)
def _by_output(step: Step, x: Tensor) -> Pullbacks:
    formula = _BY_OUTPUT[step.call.op]
    output = unrounded_output(step, x, getattr(ops, step.call.op))
    return {"x": lambda g: formula(wide(g), output())}


@gradient_of("round", "floor_divide")
def _steps(step: Step, *operands: Tensor) -> Pullbacks:
    return dict.fromkeys(range(len(operands)), lambda g: None)


@gradient_of("negative")
def _negative(step: Step, x: Tensor) -> Pullbacks:
    return {"x": ops.negative}


@gradient_of("abs")
def _abs(step: Step, x: Tensor) -> Pullbacks:
    return {"x": lambda g: where(x == 0, 0, where(x < 0, -g, g))}


@gradient_of("relu")
def _relu(step: Step, x: Tensor) -> Pullbacks:
    y = step.output  # the next op keeps it anyway
    return {"x": lambda g: where(y <= 0, 0, g)}


@gradient_of("add")
def _add(step: Step, x1: Tensor, x2: Tensor) -> Pullbacks:
    return {"x1": unchanged, "x2": unchanged}


@gradient_of("subtract")
def _subtract(step: Step, x1: Tensor, x2: Tensor) -> Pullbacks:
    return {"x1": unchanged, "x2": ops.negative}


def _scaled(op: Callable[[Tensor, Tensor], Tensor], by: Tensor, target: Tensor) -> Pullback:
    shape = target.shape
    # Terms that are still to be summed must not be rounded first.
    return lambda g: op(g, by) if g.shape == shape else op(wide(g), wide(by))


@gradient_of("multiply")
def _multiply(step: Step, x1: Tensor, x2: Tensor) -> Pullbacks:
    return {"x1": _scaled(ops.multiply, x2, x1), "x2": _scaled(ops.multiply, x1, x2)}


@gradient_of("divide")
def _divide(step: Step, x1: Tensor, x2: Tensor) -> Pullbacks:
    def of_divisor(g: Tensor) -> Tensor:
        divisor = wide(x2)
        # A small divisor comes before the quotient and a large one after it, so that no step
        # between underflows unless the result does.
        is_large = abs(divisor) > 1
        first, last = where(is_large, -1, -divisor), where(is_large, divisor, 1)
        return wide(g) / first * (wide(x1) / divisor) / last

    return {"x1": _scaled(ops.divide, x2, x1), "x2": of_divisor}


@gradient_of("remainder")
def _remainder(step: Step, x1: Tensor, x2: Tensor) -> Pullbacks:
    return {"x1": unchanged, "x2": lambda g: -wide(g) * (wide(x1) // wide(x2))}


@gradient_of("pow")
def _pow(step: Step, x1: Tensor, x2: Tensor) -> Pullbacks:
    def of_base(g: Tensor) -> Tensor:
        base, power = wide(x1), wide(x2)
        # 0 ** -1 would turn the slope of the constant x ** 0 into NaN.
        base, falls = where((power == 0) & (base == 0), 1, base), power < 0
        # One less than a negative power may leave the range where the op and its gradient do not.
        return wide(g) * power * base ** where(falls, power, power - 1) / where(falls, base, 1)

    def of_power(g: Tensor) -> Tensor:
        base = wide(x1)
        return wide(g) * base ** wide(x2) * ops.log(where(base == 0, 1, base))

    return {"x1": of_base, "x2": of_power}


@gradient_of("maximum", "minimum")
def _extreme(step: Step, x1: Tensor, x2: Tensor) -> Pullbacks:
    loses = ops.less if step.call.op == "maximum" else ops.greater

    def share(own: Tensor, other: Tensor) -> Pullback:
        return lambda g: where(loses(own, other), 0, where(own == other, g * 0.5, g))

    return {"x1": share(x1, x2), "x2": share(x2, x1)}


@gradient_of("clip")
def _clip(step: Step, x: Tensor, low: Tensor | None, high: Tensor | None) -> Pullbacks:
    def is_lowered() -> Tensor:
        assert high is not None
        return (x if low is None else ops.maximum(x, low)) > high

    def of_raised(g: Tensor) -> Tensor:
        return g if high is None else where(is_lowered(), 0, g)

    return {
        "x": lambda g: of_raised(g) if low is None else where(x < low, 0, of_raised(g)),
        "min": lambda g: None if low is None else where(x < low, of_raised(g), 0),
        "max": lambda g: where(is_lowered(), g, 0),
    }


@gradient_of("where")
def _where(step: Step, condition: Tensor, a: Tensor, b: Tensor) -> Pullbacks:
    return {"a": lambda g: where(condition, g, 0), "b": lambda g: where(condition, 0, g)}
