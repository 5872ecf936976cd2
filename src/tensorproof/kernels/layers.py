"""Names for the parts of a model, so that what watches ops can say where one ran."""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TypeVar

from tensorproof.kernels.scopes import Arguments, Scope, run_with

T = TypeVar("T")

_path: ContextVar[tuple[str, ...]] = ContextVar("layer", default=())
running_module: ContextVar[tuple[str, ...]] = ContextVar("running_module", default=())
"""Its name, which serves where no layer has been named."""
module_names: ContextVar[Mapping[int, str]] = ContextVar("module_names", default={})  # noqa: B039
"""By their ids, the submodules of the modules that are running."""
GRADIENT_OF = "gradient of "
"""Begins the name that the backward pass adds to the layers of the op which it is pulling back."""


def layer(name: str) -> Scope:
    """Name the ops that run inside, for `tp.checked` and `tp.profile`. Layers nest."""
    return Scope(_path, lambda path: (*(path or _gradients_of(running_module.get())), str(name)))


def in_module(name: str) -> Scope:
    return Scope(running_module, lambda outer: (name, *_gradients_of(outer)) if name else outer)


def _gradients_of(names: tuple[str, ...]) -> tuple[str, ...]:
    """What is run again for a gradient stays a part of the backward pass, whatever its name."""
    return names and tuple(name for name in names if name.startswith(GRADIENT_OF))


def current_layers() -> tuple[str, ...]:
    """The names around the running op, outermost first."""
    return _path.get() or running_module.get()


def levels_of(name: str) -> list[str]:
    """A module named "layers.0.mlp.up" lies inside "layers.0.mlp", and that inside "layers.0"."""
    return re.split(r"\.(?=[^\W\d])", name)


def has_named_layer() -> bool:
    return bool(_path.get())


def in_modules(names: Mapping[int, str], work: Callable[[], T]) -> T:
    """Run forward `work` in a backward pass, whose layers would hide its modules' `names`."""
    path = _path.get()
    with Scope(module_names, lambda _: names), Scope(running_module, lambda _: path):
        return run_with(_path, (), work)


def in_layers(
    path: tuple[str, ...], work: Callable[[*Arguments], None], *arguments: *Arguments
) -> None:
    """Run `work` as if inside these layers alone."""
    run_with(_path, path, work, *arguments)
