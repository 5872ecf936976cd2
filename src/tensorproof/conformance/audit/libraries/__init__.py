"""One module for each library that can be audited, with its `ADAPTER`. None imports its library.

A module's name is the library's on the command line, with an underscore for a dot.
"""

import os
from collections.abc import Collection
from importlib import import_module
from pkgutil import iter_modules

from tensorproof.conformance.audit import installed
from tensorproof.conformance.audit.adapter import Adapter
from tensorproof.conformance.matrix.arrays import Arrays
from tensorproof.kernels.errors import DeviceError

ADAPTERS: dict[str, Adapter] = {
    adapter.arrays.name: adapter
    for adapter in (import_module(f"{__name__}.{m.name}").ADAPTER for m in iter_modules(__path__))
}


def library_names() -> list[str]:
    """Ours, and those that other packages add."""
    return sorted({*ADAPTERS, *installed.entry_points()})


def arrays_of(library: str, device: str | None = None) -> Arrays:
    """An unknown name is a ValueError, and an absent library or device a DeviceError."""
    # A compiler has no arrays of its own, and its name would promise a compilation.
    compilers = [name for name, adapter in ADAPTERS.items() if adapter.compiler]
    return _started(adapter_of(library, but=compilers), device)


def adapter_of(library: str, but: Collection[str] = ()) -> Adapter:
    """An unknown name is a ValueError, and another package's broken adapter a DeviceError."""
    if library in ADAPTERS and library not in but:
        return ADAPTERS[library]
    if library not in (names := [name for name in library_names() if name not in but]):
        raise ValueError(f"unknown library {library!r}; choose from {', '.join(names)}")
    return installed.load(library)


def _started(adapter: Adapter, device: str | None) -> Arrays:
    is_ours = adapter.arrays.name in ADAPTERS
    return adapter.arrays(device) if is_ours else installed.started(adapter, device)


def ready_to_audit(library: str, device: str | None = None) -> Arrays:
    """As `arrays_of`, once the environment is set for the workers and a compiler has been tried."""
    adapter = adapter_of(library)
    if library in ADAPTERS and (rivals := installed.entry_points().get(library)):
        # Either report could be taken for the other's.
        raise DeviceError(
            f"{installed.origin(rivals[0])} takes the name of the built-in library {library}; "
            "rename its entry point, or uninstall it"
        )
    for name, value in adapter.environment.items():
        os.environ.setdefault(name, value)
    arrays = _started(adapter, device)
    if adapter.compiler:
        adapter.compiler.probe(arrays)
    return arrays
