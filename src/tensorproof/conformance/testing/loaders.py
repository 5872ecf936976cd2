"""Carrying a back end that was registered in pytest's process, as by a conftest.py, to a worker."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import NamedTuple

from tensorproof.conformance.matrix.subject import Subject
from tensorproof.kernels.devices import device_names, register_device


class Place(NamedTuple):
    """Where a function is defined. pytest imports files under names that Python cannot find."""

    module: str
    file: str
    name: str

    @classmethod
    def of(cls, function: object) -> "Place | None":
        """None unless it stands at the top of a file, which can then be imported again."""
        module, name = (getattr(function, part, "") for part in ("__module__", "__qualname__"))
        file = getattr(sys.modules.get(module), "__file__", None)
        is_plain = name and "." not in name and module != "__main__"
        return cls(module, file, name) if file and is_plain else None

    def imported(self) -> ModuleType:
        with suppress(ImportError, ValueError):
            if (found := find_spec(self.module)) and found.origin == self.file:
                return import_module(self.module)
        spec = spec_from_file_location(self.module, self.file)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[self.module] = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def once_registered(family: str, loader: str | Place, make: Callable[[], Subject]) -> Subject:
    """Runs in the worker. A file that defines a loader may register it too, or leave that to us."""
    if isinstance(loader, Place):
        module = loader.imported()
        if family not in device_names() and hasattr(module, loader.name):
            register_device(family, getattr(module, loader.name))
    else:
        register_device(family, loader)
    return make()
