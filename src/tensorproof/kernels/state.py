"""Objects whose attributes a captured function depends on, as a module's mode and its parts."""

from collections.abc import Sequence
from operator import is_
from typing import ClassVar

from tensorproof.kernels.watching import watchers, watchers_here

latest_change = [object()]
"""Replaced whenever any such object changes. Until then, a replay need compare none of them."""


class Stateful:
    """A recording that has used one is made again once any of its attributes is another object."""

    __slots__ = ()
    _entry_points: ClassVar[tuple[str, ...]] = ()
    """The methods that the library calls and that users override."""

    def _state(self) -> Sequence[object]:
        raise NotImplementedError

    def _has_state(self, state: Sequence[object]) -> bool:
        now = self._state()
        return len(now) == len(state) and all(map(is_, now, state))

    def _announce_use(self) -> None:
        """For the ways to an object that no name in the user's code shows."""
        for watcher in watchers_here() if watchers else ():
            watcher.on_state_used(self)


class Attributes(Stateful):
    """Its state is its `__dict__`."""

    def _state(self) -> Sequence[object]:
        return (*vars(self), *vars(self).values())

    def __setattr__(self, name: str, value: object) -> None:
        is_same = name in vars(self) and vars(self)[name] is value
        if is_same or isinstance(getattr(type(self), name, None), property):
            return object.__setattr__(self, name, value)
        # Before for Ctrl-C, and after for a replay in another thread.
        latest_change[0] = object()
        object.__setattr__(self, name, value)
        latest_change[0] = object()

    def __delattr__(self, name: str) -> None:
        latest_change[0] = object()
        object.__delattr__(self, name)
        latest_change[0] = object()
