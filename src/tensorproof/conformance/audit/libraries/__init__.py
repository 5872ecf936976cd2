"""One module for each library that can be audited, with its `ADAPTER`. None imports its library."""

from importlib import import_module
from pkgutil import iter_modules

from tensorproof.conformance.audit.adapter import Adapter
from tensorproof.conformance.matrix.arrays import Arrays

ADAPTERS: dict[str, Adapter] = {
    module.name: import_module(f"{__name__}.{module.name}").ADAPTER
    for module in iter_modules(__path__)
}


def arrays_of(library: str, device: str | None = None) -> Arrays:
    """An unknown name is a ValueError, and an absent library or device a DeviceError."""
    if library not in ADAPTERS:
        raise ValueError(f"unknown library {library!r}; choose from {', '.join(ADAPTERS)}")
    return ADAPTERS[library].arrays(device)
