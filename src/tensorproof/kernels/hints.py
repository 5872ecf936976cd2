"""Errors that say what to write in place of a name of PyTorch's which does not exist here."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import NoReturn

_KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "is_causal": "causal", "attn_mask": "mask"}


class _Absent:
    """A class with a `__getattr__` would read each of its real attributes more slowly."""

    def __init__(self, name: str, remedy: str) -> None:
        self._name, self._remedy = name, remedy

    def __get__(self, instance: object, kind: type) -> NoReturn:
        raise AttributeError(f"{kind.__name__} has no `{self._name}`; {self._remedy}")


def _by_name(remedies: Mapping[str, str]) -> dict[str, str]:
    return {name: remedy for names, remedy in remedies.items() for name in names.split()}


def add_hints(kind: type, remedies: Mapping[str, str]) -> None:
    """Each key holds one name or several. A subclass or an instance may still define them."""
    for name, remedy in _by_name(remedies).items():
        setattr(kind, name, _Absent(name, remedy))


def module_hints(module: str, remedies: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module."""

    def refuse(name: str) -> NoReturn:
        remedy = _by_name(remedies).get(name)
        raise AttributeError(
            f"module {module!r} has no attribute {name!r}" + (f"; {remedy}" if remedy else "")
        )

    return refuse


def refuse_foreign_keywords(given: Iterable[str], known: Container[str]) -> None:
    for name in given:
        if name not in known and (ours := _KEYWORDS.get(name, "")) in known:
            raise TypeError(f"got an unexpected keyword argument {name!r}; use `{ours}=`")
