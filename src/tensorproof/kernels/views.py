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


def _as_key(arguments: tuple[object, ...]) -> tuple[object, ...] | None:
    """The arguments with a tuple for each list, unless one could pass for another."""
    for argument in arguments:
        if (kind := type(argument)) in PLAIN:
            continue
        if kind is list:
            return _as_key(tuple([tuple(a) if type(a) is list else a for a in arguments]))
        if kind is not tuple:
            return None
        for part in argument:  # type: ignore[attr-defined]
            if type(part) is not int:
                return None
    return arguments


def repeatable_view(function: F) -> F:
    """Decorate a function whose views of its first argument follow from the spec and the rest."""
    known: dict[object, KnownView | list[KnownView] | None] = {}

    def learn(key: object, x: Tensor, made: Outputs) -> None:
        if isinstance(made, Tensor):
            remember(known, key, known_view(x, made))
        elif len(made) <= _MOST_PARTS:
            parts = [known_view(x, part) for part in made]
            remember(known, key, parts if all(parts) else None)

    @wraps(function)
    def short_cut(*args: Any, **kwargs: Any) -> Outputs:
        if not (args and is_unwatched(x := args[0])):
            return function(*args, **kwargs)
        rest = _as_key(args[1:] + tuple(kwargs.values()) if kwargs else args[1:])
        if rest is None:
            return function(*args, **kwargs)
        key = (x._spec, rest, *kwargs) if kwargs else (x._spec, rest)
        view = known.get(key)
        if type(view) is tuple:
            return Tensor(view[0], view[1](x._array), x._lease)
        if type(view) is list:
            return tuple([Tensor(spec, repeat(x._array), x._lease) for spec, repeat in view])
        made = function(*args, **kwargs)
        if key not in known:
            learn(key, x, made)
        return made

    return cast(F, short_cut)
