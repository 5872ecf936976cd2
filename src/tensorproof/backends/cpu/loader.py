"""Loads the `cpu` back end, or says why its compiled module cannot run here."""

from importlib import import_module

from tensorproof.kernels.backend import Backend
from tensorproof.kernels.errors import DeviceError


def load(variant: str | None) -> Backend:
    try:
        native = import_module("tensorproof.backends.cpu._native")
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError)
        cause = "are not built" if missing else f"do not load ({error})"
        raise DeviceError(
            f"the native kernels {cause}; run `pip install .` in the checkout, with a C++ compiler"
        ) from None
    if not native.instruction_sets():
        raise DeviceError(
            "the native kernels are for another processor; run `pip install .` in the checkout"
        )
    from tensorproof.backends.cpu.backend import backend_for_variant

    return backend_for_variant(variant)
