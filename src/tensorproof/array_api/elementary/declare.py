"""Turning a formula into a function with checked operands and a gradient.

A formula is never differentiated, so it may read bits and choose among branches freely.
"""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

from tensorproof import kernels as tp
from tensorproof.kernels import Tensor, dtypes, rules
from tensorproof.kernels.constants import constant
from tensorproof.kernels.ops.casting import widen
from tensorproof.kernels.ops.elementwise import elementwise_rule
from tensorproof.kernels.spec import Shape

F = TypeVar("F", bound=Callable[..., Tensor])

_of_floats = elementwise_rule(dtypes.FLOATS)


def checked_shape(name: str, *operands: Tensor) -> Shape:
    """The shape to which float tensors of one dtype and device broadcast."""
    with rules.errors_of(name):
        names = ("x",) if len(operands) == 1 else ("x1", "x2")
        specs = list(map(rules.spec_of, operands, names))
        rules.require_same_device(*specs)
        return _of_floats(*specs).outputs[0].shape


def elementary(backward: Callable[..., object], *, widens: bool = True) -> Callable[[F], F]:
    """The formula and `backward(cotangent, output, *operands)` get operands of one shape.

    With `widens`, both compute 16-bit floats in float32, and their results are rounded once.
    """

    def decorate(formula: F) -> F:
        differentiable = tp.custom_gradient(backward)(formula)

        @wraps(formula)
        def function(*operands: Tensor) -> Tensor:
            shape = checked_shape(formula.__name__, *operands)
            wide = map(widen, operands) if widens else operands
            y = differentiable(
                *(x if x.shape == shape else tp.broadcast_to(x, shape) for x in wide)
            )
            return y if y.dtype is operands[0].dtype else tp.cast(y, operands[0].dtype)

        return cast(F, function)

    return decorate


def either(condition: Tensor, a: float, b: float, like: Tensor) -> Tensor:
    """`where` for two numbers, which it would round to float32, in the dtype of `like`."""
    return tp.where(condition, constant(a, like.dtype, like.device), b)
