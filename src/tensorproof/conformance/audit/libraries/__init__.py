"""One module for each library that can be audited, with its `ADAPTER`. None imports its library.

A module's name is the library's on the command line, with an underscore for a dot.
"""

import os
from collections.abc import Collection
from importlib import import_module
from pkgutil import iter_modules

from tensorproof.conformance.audit.adapter import Adapter
from tensorproof.conformance.matrix.arrays import Arrays

ADAPTERS: dict[str, Adapter] = {
    adapter.arrays.name: adapter
    for adapter in (import_module(f"{__name__}.{m.name}").ADAPTER for m in iter_modules(__path__))
}


def arrays_of(library: str, device: str | None = None) -> Arrays:
    """An unknown name is a ValueError, and an absent library or device a DeviceError."""
    # A compiler has no arrays of its own, and its name would promise a compilation.
    eager = [name for name, adapter in ADAPTERS.items() if adapter.compiler is None]
    return adapter_of(library, eager).arrays(device)


def adapter_of(library: str, among: Collection[str] = ADAPTERS) -> Adapter:
    if library not in among:
        raise ValueError(f"unknown library {library!r}; choose from {', '.join(among)}")
    return ADAPTERS[library]


def ready_to_audit(library: str, device: str | None = None) -> Arrays:
    """As `arrays_of`, once the environment is set for the workers and a compiler has been tried."""
    adapter = adapter_of(library)
    for name, value in adapter.environment.items():
        os.environ.setdefault(name, value)
    arrays = adapter.arrays(device)
    if adapter.compiler:
        adapter.compiler.probe(arrays)
    return arrays
