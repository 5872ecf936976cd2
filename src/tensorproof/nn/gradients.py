"""Gradients with respect to a module's parameters."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from tensorproof import kernels as tp
from tensorproof.kernels.autograd.transforms import require_function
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
    of_parameters = tp.value_and_grad(lambda _, /, *args, **kwargs: fn(*args, **kwargs), has_aux)

    @wraps(fn, updated=())
    def with_gradients(*args: P.args, **kwargs: P.kwargs) -> tuple[R, dict[str, tp.Tensor]]:
        if not (parameters := model.trainable_parameters()):
            raise ValueError("value_and_grad: the model has no parameter that is not frozen")
        return of_parameters(parameters, *args, **kwargs)

    return with_gradients
