"""Tapes and recorders intercept one thread's ops. Here they learn what other threads do."""

import os
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from threading import get_ident
from typing import TypeVar

from tensorproof.kernels.detours import detours
from tensorproof.kernels.plan import Outputs, Plan, intercept
from tensorproof.kernels.scopes import Scope
from tensorproof.kernels.tensor import Box, Tensor

T = TypeVar("T")

watchers: dict["Watcher", None] = {}
"""Those of all threads. While there is none, an op need tell nobody."""

_around: ContextVar[tuple["Watcher", ...]] = ContextVar("watchers", default=())


class Watcher:
    """An interceptor that follows tensors through one call of a function."""

    thread: int | None = None
    """While it watches. A copy of the context can carry it to another thread, or outlive it."""

    def watch(self, work: Callable[[], T]) -> T:
        try:
            self.thread = get_ident()
            watchers[self] = detours[self] = None
            with Scope(_around, lambda outer: (*outer, self)), intercept(self):
                return work()
        finally:
            self.thread = None
            try:
                watchers.pop(self, None)
            finally:
                detours.pop(self, None)

    def __call__(
        self, plan: Plan, arguments: Sequence[object], proceed: Callable[[], Outputs]
    ) -> Outputs:
        return proceed()

    def on_read(self, tensor: Tensor, user: str) -> None:
        """The function takes a value out of the ops."""

    def on_use_elsewhere(self, used: Sequence[object], user: str) -> None:
        """Another thread is about to use the tensors and variables among these."""

    def on_results_elsewhere(self, results: Sequence[Tensor]) -> None:
        """Another thread has computed these."""

    def on_new_variable(self, contents: Tensor) -> None:
        """The function makes a variable."""

    def on_variable_read(self, variable: object, contents: Tensor) -> Tensor:
        """The tensor that the function is to get for a variable's contents."""
        return contents

    def before_variable_written(self, variable: object) -> None:
        """The function is about to change a variable."""

    def on_box_read(self, box: Box) -> None:
        """The function takes the contents of an array that can be assigned to."""

    def on_state_used(self, owner: object) -> None:
        """The function uses a module, a parameter, an optimizer, or a function that we hold."""

    def before_state_changed(self, owner: object) -> None:
        """The function is about to set an attribute of a module, a parameter or an optimizer."""

    def on_variable_written(self, variable: object, result: Tensor) -> None:
        """The op that gave `result` has changed a variable."""


def watchers_here() -> list[Watcher]:
    thread = get_ident()
    return [watcher for watcher in _around.get() if watcher.thread == thread]


def announce(used: Sequence[object], user: str) -> Sequence[Watcher]:
    """Tell the watchers that do not intercept this call, and return them."""
    around, thread = _around.get(), get_ident()
    others = []
    for watcher in tuple(watchers):
        if watcher.thread != thread or watcher not in around:
            watcher.on_use_elsewhere(used, user)
            others.append(watcher)
    return others


def announce_use(owner: object) -> None:
    """For the ways to an object that no name in the user's code shows."""
    for watcher in watchers_here() if watchers else ():
        watcher.on_state_used(owner)


def announce_change(owner: object) -> None:
    for watcher in watchers_here() if watchers else ():
        watcher.before_state_changed(owner)


def unwatched(work: Callable[[], T]) -> T:
    """Run `work` as another thread would, so that it can make the state that a step finds missing.

    A function that is being recorded is then recorded again on its next call.
    """
    return Context().run(work)


def _forget_other_threads() -> None:
    for watcher in tuple(watchers):
        if watcher.thread != get_ident():
            del watchers[watcher]
    for key in detours.keys() - {*watchers, get_ident()}:
        del detours[key]


os.register_at_fork(after_in_child=_forget_other_threads)
