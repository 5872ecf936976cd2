"""Where `tp.checked` does not look."""

from contextvars import ContextVar

from tensorproof.kernels.scopes import Scope

is_unchecked: ContextVar[bool] = ContextVar("is_unchecked", default=False)


def unchecked() -> Scope:
    """For arithmetic that is meant to wrap or overflow, and whose result is judged as a whole."""
    return Scope(is_unchecked, lambda _: True)
