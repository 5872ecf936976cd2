"""A function with a gradient that its author gives."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

from tensorproof.kernels import tree
from tensorproof.kernels.autograd.boxes import Boxes
from tensorproof.kernels.autograd.rule import no_gradient
from tensorproof.kernels.autograd.tape import Tape, following_tapes
from tensorproof.kernels.autograd.transforms import (
    matching_cotangents,
    require_function,
    stop_gradient,
    tensors_in,
)
from tensorproof.kernels.ops.layout import zeros_view
from tensorproof.kernels.tensor import Box, Tensor, as_tensor, boxed_like
from tensorproof.kernels.watching import announce_use

F = TypeVar("F", bound=Callable[..., object])


def _is_float(leaf: object) -> bool:
    return type(leaf) is Tensor and leaf.dtype.is_float


def _follows(tapes: Sequence[Tape], tensors: object) -> bool:
    return any(tape.cotangent_of(leaf) for leaf in tree.leaves(tensors) for tape in tapes)


def custom_gradient(backward: Callable[..., object]) -> Callable[[F], F]:
    """A decorator that gives a function's arguments the gradient `backward`.

    `backward(cotangent, output, *args, **kwargs)` gets the result's cotangent and the result, each
    in the result's form. It returns a tuple with a gradient or None for each positional argument,
    or the gradient alone if there is one argument. What the function closes over, such as a
    module's parameters, gets its gradient through the function's own ops.
    """
    require_function("custom_gradient", backward, "backward")

    def decorate(fn: F) -> F:
        require_function("custom_gradient", fn)
        name = getattr(fn, "__name__", "custom_gradient")

        @wraps(fn)
        def with_gradient(*args: object, **kwargs: object) -> object:
            if not (tapes := following_tapes()):
                return fn(*args, **kwargs)
            announce_use(backward)
            for keyword, value in kwargs.items():
                if _follows(tapes, tree.map(as_tensor, value)):
                    raise no_gradient(name, f"`{keyword}` unless it is passed by position")
            by_keyword = Boxes()
            for leaf in tree.leaves(kwargs):
                if isinstance(leaf, Box):
                    by_keyword.note(leaf)
            passed, args = args, tree.map(as_tensor, args)
            boxed = tree.map(boxed_like, passed, args)
            held = tree.map(lambda leaf: stop_gradient(leaf) if _is_float(leaf) else leaf, args)
            plain = fn(*tree.map(boxed_like, passed, held), **kwargs)
            inner = [y for y in tensors_in(plain, name) if _is_float(y)]
            # The gradient of what it closes over is computed from `held`, which no tape follows.
            for place in range(1, len(tapes)):
                if _follows(tapes[:place], args) and _follows(tapes[place:], inner):
                    raise TypeError(
                        f"{name}: for a second derivative, pass the parameters that it uses as "
                        "arguments, and give their gradients too"
                    )
            output = tree.map(stop_gradient, plain)
            floats = list(filter(_is_float, tree.leaves(output)))

            def pullback(shares: list[Tensor | None]) -> list[Tensor | None]:
                known = {id(y): g for y, g in zip(floats, shares, strict=True) if g is not None}

                def cotangent_of(y: Tensor) -> Tensor | None:
                    if id(y) in known or not _is_float(y):
                        return known.get(id(y))
                    return zeros_view(y._spec, y.shape)

                cotangent = tree.map(cotangent_of, output)
                given = by_keyword.again(partial(backward, cotangent, output, *boxed, **kwargs))
                given = _for_each(name, args, given)
                return [*matching_cotangents(name, "gradient", args, given), *shares]

            for tape in tapes:
                tape.follow(name, [*tree.leaves(args), *inner], floats, pullback)
            return tree.map(boxed_like, plain, output)

        return cast(F, with_gradient)

    return decorate


def _for_each(name: str, args: tuple[object, ...], given: Any) -> object:
    is_sequence = isinstance(given, tuple | list)
    if len(args) == 1 and (isinstance(args[0], tuple | list) or not is_sequence):
        return (given,)
    if not is_sequence or len(given) != len(args):
        got = f"{len(given)}" if is_sequence else f"a {type(given).__name__}"
        raise TypeError(
            f"{name}: its backward function must return a gradient or None for each of the "
            f"{len(args)} positional arguments, and returned {got}"
        )
    return given
