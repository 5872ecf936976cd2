"""Names for the parts of a model, so that what watches ops can say where one ran."""

from collections.abc import Callable
from contextvars import ContextVar

from tensorproof.kernels.scopes import Arguments, Scope, run_with

_path: ContextVar[tuple[str, ...]] = ContextVar("layer", default=())
running_module: ContextVar[tuple[str, ...]] = ContextVar("running_module", default=())
"""Its name, which serves where no layer has been named."""


def layer(name: str) -> Scope:
    """Name the ops that run inside, for `tp.checked`. Layers nest."""
    return Scope(_path, lambda path: (*path, name))


def current_layers() -> tuple[str, ...]:
    """The names around the running op, outermost first."""
    return _path.get() or running_module.get()


def has_named_layer() -> bool:
    return bool(_path.get())


def in_layers(
    path: tuple[str, ...], work: Callable[[*Arguments], None], *arguments: *Arguments
) -> None:
    """Run `work` as if inside these layers alone."""
    run_with(_path, path, work, *arguments)
