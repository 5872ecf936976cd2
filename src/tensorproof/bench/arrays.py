"""Any library's array as NumPy's. No library is imported here: whoever made the array has."""

import sys
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorproof import kernels as tp

Owner: TypeAlias = Literal["tensorproof", "numpy", "torch", "mlx", "jax", "cupy", "other"]

_FOREIGN: dict[Owner, tuple[str, str]] = {
    "torch": ("torch", "Tensor"),
    "mlx": ("mlx.core", "array"),
    "jax": ("jax", "Array"),
    "cupy": ("cupy", "ndarray"),
}


def owner_of(value: object) -> Owner | None:
    """None for what is not an array."""
    if isinstance(value, tp.Tensor | tp.Variable):
        return "tensorproof"
    if isinstance(value, np.ndarray | np.generic):
        return "numpy"
    for owner, (module, name) in _FOREIGN.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return owner
    return "other" if hasattr(type(value), "__array__") else None


def host_array(value: Any) -> NDArray[Any]:
    """It may share the value's memory."""
    owner = owner_of(value)
    if owner == "tensorproof":
        return np.asarray(value.numpy())
    if owner == "cupy":
        return np.asarray(value.get())
    if owner == "torch":
        value = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
    # NumPy has these dtypes from ml_dtypes, which neither library knows: they cross as bits.
    name = str(value.dtype).rpartition(".")[2] if owner in ("torch", "mlx") else ""
    if name.startswith(("bfloat", "float8")):
        library = sys.modules["torch" if owner == "torch" else "mlx.core"]
        bits = value.view(library.int16 if name == "bfloat16" else library.int8)
        return np.asarray(bits).view(name)
    return np.asarray(value)
