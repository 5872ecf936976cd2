"""Attributes and imports that wait for their first use, and do not hang a forked child."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")

# Held around a late import. A child that is forked in the middle of another thread's import would
# wait for that module for ever, so the fork waits instead.
importing = threading.RLock()
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Around work that makes many objects and no garbage, as imports and vocabularies do."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # This moves them to the oldest generation, unsearched.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


class cached_property(Generic[_Value]):
    """As functools' from Python 3.12 on.

    That of 3.11 holds one lock for all instances, and a child that is forked while another thread
    has it waits for ever.
    """

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _Value = vars(instance).setdefault(self._name, self._compute(instance))
        return value


class _ImportListener:
    """A finder that leaves the finding to the others, and hears when the module has run."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._is_asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another hook may ask all the finders too, or have wrapped this one.
        if name != self._name or self._is_asking:
            return None
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        try:
            self._is_asking = True
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _ReportingLoader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _ReportingLoader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # Whoever inspects or copies the module is to find its real loader.
        if module.__spec__ is not None:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with a module once someone else has imported it, which may be now."""
    if (module := sys.modules.get(name)) is not None:
        callback(module)
    else:
        sys.meta_path.insert(0, _ImportListener(name, callback))
