"""Setting a context variable for a while, so that Ctrl-C at no instant leaves it set.

Python handles a signal on entering a function, after a call into C, and at the end of a loop's
turn. So a `set` belongs inside the `try` that undoes it, and no Python function may do the undoing.
"""

import io
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, TypeVarTuple

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")
Arguments = TypeVarTuple("Arguments")


def run_with(
    variable: ContextVar[T], value: T, work: Callable[[*Arguments], R], *arguments: *Arguments
) -> R:
    previous = variable.get()
    try:
        variable.set(value)
        return work(*arguments)
    finally:
        variable.set(previous)


class Scope(io.IOBase):
    """A context manager and decorator, inside which `variable` is `change` of its value outside.

    It is a file only to inherit an `__exit__` that is written in C, and that calls `close`.
    """

    closed = True  # or the collector would call it too

    def __init__(self, variable: ContextVar[T], change: Callable[[T], T]) -> None:
        self._variable: ContextVar[Any] = variable
        self._change: Callable[[Any], Any] = change

    def __enter__(self) -> None:  # type: ignore[override]
        variable = self._variable
        previous = variable.get()
        try:
            token = variable.set(self._change(previous))
            self.close = partial(variable.reset, token)  # type: ignore[method-assign]
        except BaseException:
            variable.set(previous)
            raise

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def inside(*args: P.args, **kwargs: P.kwargs) -> R:
            with Scope(self._variable, self._change):
                return function(*args, **kwargs)

        return inside
