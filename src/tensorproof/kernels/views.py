"""A short cut for functions that only take views, which is to do again what they did before.

A view moves no data, so its whole cost is Python's. Whatever watches ops sees them as ever.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias, TypeGuard, TypeVar, cast

from tensorproof.kernels.detours import detours
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.op import PLANS_PER_OP
from tensorproof.kernels.plan import Outputs, interceptor
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Outputs])

KnownView: TypeAlias = tuple[Spec, Callable[..., Any]]
"""Its spec, and the back end's function from the source's array to its own."""

# Equal values of these mean the same, which 1, 1.0 and True do not.
PLAIN = frozenset({int, type(None), str, DType})
_MOST_PARTS = 64
_current_interceptor = interceptor.get


def is_unwatched(x: object) -> TypeGuard[Tensor]:
    """Whether `x` is a valid plain tensor, and nothing would notice an op on it."""
    return (
        type(x) is Tensor
        and not detours
        and _current_interceptor() is None
        and (x._lease is None or not x._lease.expired)
    )


def known_view(x: Tensor, view: Tensor) -> KnownView | None:
    repeat = backend_for(x._spec.device).view_repeater(x._array, view._array)
    return None if repeat is None else (view._spec, repeat)


def remember(known: dict[Any, Any], key: object, value: object) -> None:
    if len(known) >= PLANS_PER_OP:
        known.clear()
    known[key] = value


def repeatable_view(function: F) -> F:
    """Decorate a function whose views of its first argument follow from the spec and the rest."""
    known: dict[object, KnownView | list[KnownView] | None] = {}
    # By spec, an argument and its view. If the very object comes again, no key need be made.
    firsts: dict[Spec, tuple[object, Spec, Callable[..., Any]]] = {}

    def learn(key: object, x: Tensor, made: Outputs) -> None:
        if isinstance(made, Tensor):
            remember(known, key, known_view(x, made))
        elif len(made) <= _MOST_PARTS:
            parts = [known_view(x, part) for part in made]
            remember(known, key, parts if all(parts) else None)

    @wraps(function)
    def short_cut(*args: Any, **kwargs: Any) -> Outputs:
        # `is_unwatched` and the key are spelt out, since each call would add a tenth to the time.
        if not args or type(x := args[0]) is not Tensor or detours or _current_interceptor():
            return function(*args, **kwargs)
        if (lease := x._lease) is not None and lease.expired:
            return function(*args, **kwargs)
        is_simple = len(args) == 2 and not kwargs
        if is_simple and (first := firsts.get(x._spec)) and first[0] is args[1]:
            return Tensor(first[1], first[2](x._array), lease)
        parts = [x._spec, dict, len(kwargs), *kwargs] if kwargs else [x._spec]
        for argument in (*args[1:], *kwargs.values()) if kwargs else args[1:]:
            if (kind := type(argument)) is tuple or kind is list:
                for part in argument:
                    if type(part) is not int:
                        return function(*args, **kwargs)
                argument = tuple(argument)
            elif kind not in PLAIN:
                return function(*args, **kwargs)
            parts.append(argument)
        key = tuple(parts)
        view = known.get(key)
        if type(view) is tuple:
            if is_simple and not first and type(args[1]) is not list:
                remember(firsts, x._spec, (args[1], *view))
            return Tensor(view[0], view[1](x._array), lease)
        if type(view) is list:
            return tuple([Tensor(spec, repeat(x._array), lease) for spec, repeat in view])
        made = function(*args, **kwargs)
        if key not in known:
            learn(key, x, made)
        return made

    return cast(F, short_cut)
