"""Objects whose attributes a captured function depends on, as a module's mode and its parts."""

from collections.abc import Sequence
from operator import is_
from typing import ClassVar

from tensorproof.kernels.watching import announce_change, announce_use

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

    _announce_use = announce_use


def _are_alike(old: object, new: object) -> bool:
    """A loop that sets a number on every step may well compute the same one anew."""
    is_plain = type(old) is type(new) and type(old) in (int, float, str)
    return old is new or (is_plain and repr(old) == repr(new))


class Attributes(Stateful):
    """Its state is its `__dict__`."""

    def _state(self) -> Sequence[object]:
        return (*vars(self), *vars(self).values())

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(getattr(type(self), name, None), property):
            return object.__setattr__(self, name, value)
        if name in vars(self) and _are_alike(vars(self)[name], value):
            return
        announce_change(self)
        # Before for Ctrl-C, and after for a replay in another thread.
        latest_change[0] = object()
        object.__setattr__(self, name, value)
        latest_change[0] = object()

    def __delattr__(self, name: str) -> None:
        announce_change(self)
        latest_change[0] = object()
        object.__delattr__(self, name)
        latest_change[0] = object()
