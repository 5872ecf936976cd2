"""Checks of the sizes and rates that layers and optimizers are given."""

import math

from tensorproof.kernels import rules


def size(user: str, name: str, value: object, least: int = 1) -> int:
    with rules.errors_of(user):
        if (number := rules.as_integer(value, name)) < least:
            raise ValueError(f"`{name}` must be at least {least}, got {number}")
    return number


def number(user: str, name: str, value: object, most: float = math.inf) -> float:
    """Finite, and from 0 to `most`."""
    with rules.errors_of(user):
        if (checked := rules.as_finite(value, name, minimum=0)) > most:
            raise ValueError(f"`{name}` must be from 0 to {most:g}, got {value!r}")
    return checked
