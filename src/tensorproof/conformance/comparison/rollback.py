"""Putting back what a function changes, so that its next run starts from the same state."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensorproof.kernels.parameter import Parameter
from tensorproof.kernels.state import Attributes, latest_change
from tensorproof.kernels.variable import Variable
from tensorproof.kernels.watching import Watcher
from tensorproof.nn.init import seed_mark

_T = TypeVar("_T")


class Rollback(Watcher):
    """Variables, the attributes of modules and optimizers, and the global random generators.

    It keeps a variable's old memory and not a copy, so writes must go through a `Rerouter`.
    """

    def __init__(self) -> None:
        self._known: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = [
            seed_mark(),
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]

    def around(self, work: Callable[[], _T]) -> _T:
        try:
            return self.watch(work)
        finally:
            for undo in reversed(self._undo):
                undo()
            latest_change[0] = object()

    def before_variable_written(self, variable: object) -> None:
        self._keep(variable)

    def on_state_used(self, owner: object) -> None:
        self._keep(owner)

    def before_state_changed(self, owner: object) -> None:
        if isinstance(owner, Attributes) and not vars(owner) and id(owner) not in self._known:
            # It is being built, and must not be emptied, or it is a module with only a mode.
            self._known[id(owner)] = owner
            self._undo.append(partial(vars(owner).pop, "training", None))
        self._keep(owner)

    def _keep(self, owner: object) -> None:
        if id(owner) in self._known:
            return
        self._known[id(owner)] = owner
        if isinstance(owner, Variable) and hasattr(owner, "_value"):
            slots = ["_spec", "_value"]
            slots += ["_source", "_requires_grad"] * isinstance(owner, Parameter)
            self._undo.append(partial(_revive, owner, {s: getattr(owner, s) for s in slots}))
        elif isinstance(owner, Attributes):
            for container in (vars(owner), *vars(owner).values()):
                if type(container) in (list, dict):
                    self._undo.append(partial(_refill, container, container.copy()))


def _revive(variable: Variable, slots: dict[str, object]) -> None:
    for name, value in slots.items():
        setattr(variable, name, value)
    if (lease := variable._value._lease) is not None:
        lease.expired = False


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    for key in container.keys() - contents.keys():
        del container[key]
    container.update(contents)
