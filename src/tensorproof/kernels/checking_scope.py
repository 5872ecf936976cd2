"""Where `tp.checked` does not look."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_unchecked: ContextVar[bool] = ContextVar("is_unchecked", default=False)


@contextmanager
def unchecked() -> Iterator[None]:
    """For arithmetic that is meant to wrap or overflow, and whose result is judged as a whole."""
    token = is_unchecked.set(True)
    try:
        yield
    finally:
        is_unchecked.reset(token)
