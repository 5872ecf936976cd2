"""Names for the parts of a model, so that what watches ops can say where one ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
