"""Gradients with respect to a module's parameters."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.autograd.tape import following_tapes
from tensorproof.kernels.autograd.transforms import require_function, value_in
from tensorproof.nn.module import Module

P = ParamSpec("P")
R = TypeVar("R")


def value_and_grad(
    model: Module, fn: Callable[P, R], has_aux: bool = False
) -> Callable[P, tuple[R, dict[str, tp.Tensor]]]:
    """A function that gives `fn`'s value, and the gradient of each parameter that is not frozen.

    The gradients are a dict by the names of `named_parameters`. With `has_aux`, `fn` returns the
    loss and anything else as a pair.
    """
    if not isinstance(model, Module):
        raise TypeError(f"value_and_grad: `model` must be a Module, got {type(model).__name__}")
    require_function("value_and_grad", fn)

    def connected(_: object, /, *args: P.args, **kwargs: P.kwargs) -> R:
        returned = fn(*args, **kwargs)
        with rules.errors_of("value_and_grad"):
            loss = value_in(returned, has_aux)
        if (tapes := following_tapes()) and tapes[-1].cotangent_of(loss) is None:
            raise ValueError(
                f"value_and_grad: the loss depends on no parameter of this {type(model).__name__} "
                "that is not frozen, so every gradient would be zero; does `fn` call another model?"
            )
        return returned

    of_parameters = tp.value_and_grad(connected, has_aux)

    @wraps(fn, updated=())
    def with_gradients(*args: P.args, **kwargs: P.kwargs) -> tuple[R, dict[str, tp.Tensor]]:
        if not (parameters := model.trainable_parameters()):
            raise ValueError("value_and_grad: the model has no parameter that is not frozen")
        return of_parameters(parameters, *args, **kwargs)

    return with_gradients
