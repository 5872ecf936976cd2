"""Names for the parts of a model, so that what watches ops can say where one ran."""

import re
from collections.abc import Callable
from contextvars import ContextVar

from tensorproof.kernels.scopes import Arguments, Scope, run_with

_path: ContextVar[tuple[str, ...]] = ContextVar("layer", default=())
running_module: ContextVar[tuple[str, ...]] = ContextVar("running_module", default=())
"""Its name, which serves where no layer has been named."""
GRADIENT_OF = "gradient of "
"""Begins the name that the backward pass adds to the layers of the op which it is pulling back."""


def layer(name: str) -> Scope:
    """Name the ops that run inside, for `tp.checked` and `tp.profile`. Layers nest."""
    return Scope(_path, lambda path: (*path, name))


def current_layers() -> tuple[str, ...]:
    """The names around the running op, outermost first."""
    return _path.get() or running_module.get()


def levels_of(name: str) -> list[str]:
    """A module named "layers.0.mlp.up" lies inside "layers.0.mlp", and that inside "layers.0"."""
    return re.split(r"\.(?=[^\W\d])", name)


def has_named_layer() -> bool:
    return bool(_path.get())


def in_layers(
    path: tuple[str, ...], work: Callable[[*Arguments], None], *arguments: *Arguments
) -> None:
    """Run `work` as if inside these layers alone."""
    run_with(_path, path, work, *arguments)
