"""Gradients."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from tensorproof.kernels import rules
from tensorproof.kernels.autograd.cotangent import Cotangent
from tensorproof.kernels.autograd.tape import Tape, is_stopped
from tensorproof.kernels.constants import constant
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.layout import contiguous, zeros_view
from tensorproof.kernels.scopes import run_with
from tensorproof.kernels.tensor import Tensor
from tensorproof.kernels.trees import map_leaves


def value_and_grad(fn: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives `fn`'s value and its gradient with respect to the first argument.

    That argument is a float tensor, or any nesting of dicts, lists and tuples of them, and the
    gradient has the same form. `fn` returns a 0-d float tensor. With `has_aux` it returns that and
    anything else as a pair, and the result is `((value, aux), gradient)`.
    """
    with rules.errors_of("value_and_grad"):
        if not callable(fn):
            raise TypeError(f"`fn` must be a function, got {type(fn).__name__}")
        has_aux = rules.as_flag(has_aux, "has_aux")

    @wraps(fn)
    def with_gradient(inputs: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        tape = Tape()
        with rules.errors_of("value_and_grad"):
            # Each leaf gets an identity of its own, since `fn` may reach it in other ways too.
            inputs = map_leaves(lambda leaf, path: _alias(_float_tensor(leaf, path)), inputs)
        cotangents = map_leaves(lambda leaf, _: tape.trace(leaf), inputs)
        returned = tape.watch(partial(fn, inputs, *args, **kwargs))
        if tape.refusal is not None:  # A thread's error need not have reached `fn`.
            raise tape.refusal
        with rules.errors_of("value_and_grad"):
            value = _value_in(returned, has_aux)
        if seed := tape.cotangent_of(value):
            seed.add(constant(1.0, value.dtype, value.device))
        tape.run_backward()
        return returned, map_leaves(lambda cotangent, _: _gradient(cotangent), cotangents)

    return with_gradient


def stop_gradient(x: Tensor) -> Tensor:
    """`x` as a constant to `value_and_grad`. Nothing is copied."""
    with rules.errors_of("stop_gradient"):
        rules.spec_of(x)
    constant_alias: Tensor = run_with(is_stopped, True, _alias, x)
    return constant_alias


def _alias(x: Tensor) -> Tensor:
    """By an op, so that the interceptors further out know the two for the same."""
    return cast(x, x.dtype)


def _float_tensor(leaf: object, path: str) -> Tensor:
    name = f"first argument{path}"
    if type(leaf) is not Tensor:
        raise rules.not_a_tensor(leaf, name)
    if not leaf.dtype.is_float:
        raise TypeError(
            f"`{name}` is {leaf._spec}, and only floats have gradients; pass it in another argument"
        )
    return leaf


def _value_in(returned: Any, has_aux: bool) -> Tensor:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if has_aux and not is_pair:
        raise TypeError("with `has_aux`, the function must return a pair, (value, aux)")
    value = returned[0] if has_aux else returned
    needs = "the function must return a 0-d float tensor"
    if type(value) is not Tensor:
        remedy = "; to return more, pass has_aux=True" if is_pair and not has_aux else ""
        raise TypeError(f"{needs}, got {type(value).__name__}{remedy}")
    if not value.dtype.is_float:
        raise TypeError(f"{needs}, got {value._spec}")
    if value.ndim:
        raise ValueError(f"{needs}, got {value._spec}; reduce it with tp.sum or tp.mean")
    return value


def _gradient(cotangent: Cotangent) -> Tensor:
    total = cotangent.take()
    if total is None:
        total = zeros_view(cotangent.spec, cotangent.spec.shape)
    return total if total.is_contiguous else contiguous(total)
