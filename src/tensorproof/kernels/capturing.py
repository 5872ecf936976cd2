"""Recording a step once, and replaying it."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def capture(fn: F) -> F:
    return fn
