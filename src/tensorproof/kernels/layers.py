"""Names for the parts of a model, so that what watches ops can say where one ran."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_path: ContextVar[tuple[str, ...]] = ContextVar("layer", default=())


@contextmanager
def layer(name: str) -> Iterator[None]:
    """Name the ops that run inside, for `tp.checked`. Layers nest."""
    token = _path.set((*_path.get(), name))
    try:
        yield
    finally:
        _path.reset(token)


def current_layers() -> tuple[str, ...]:
    """The names around the running op, outermost first."""
    return _path.get()


def in_layers(path: tuple[str, ...], work: Callable[..., None], *arguments: Any) -> None:
    """Run `work` as if inside these layers alone."""
    token = _path.set(path)
    try:
        work(*arguments)
    finally:
        _path.reset(token)
