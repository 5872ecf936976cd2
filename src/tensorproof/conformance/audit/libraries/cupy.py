"""CuPy: NumPy's calls, and those of `cupyx`."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tensorproof.conformance.audit import conventions
from tensorproof.conformance.audit.adapter import Adapter, Name, Spelling, keywords, unary
from tensorproof.conformance.audit.libraries.numpy import NETWORK_OPS, dtype_in, numpy_calls
from tensorproof.conformance.contracts.common.dtypes import Array, Shape
from tensorproof.conformance.matrix.arrays import Arrays
from tensorproof.kernels.errors import DeviceError


class _CuPy(Arrays):
    name = "cupy"
    requirement = "tensorproof[cuda12]"

    def choose(self, device: str | None) -> str:
        kind, colon, number = (device or "cuda").partition(":")
        if kind != "cuda" or (colon and not number.isdecimal()):
            raise self._unknown(str(device), "cuda, cuda:N")
        self._number, runtime = int(number or 0), self.module.cuda.runtime
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise DeviceError(f"cupy finds no usable GPU here: {error}") from None
        if self._number >= count:
            raise DeviceError(f"cupy finds {count} GPU{'s' * (count != 1)}, so no {device}")
        return device or "cuda"

    def load(self, array: Array) -> object:
        with self.active():
            return self.module.array(array)

    def read(self, tensor: Any) -> Array:
        self._require(tensor)
        # Making a strided array dense runs a kernel, which would flush subnormal floats.
        bits = tensor.view(f"u{tensor.dtype.itemsize}")
        values: Array = np.asarray(bits.get()).view(tensor.dtype)
        return values

    def active(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self.module.cuda.Device(self._number)
        return device

    def describe(self) -> dict[str, str | int]:
        gpu = self.module.cuda.runtime.getDeviceProperties(self._number)["name"].decode()
        return super().describe() | {"gpu": gpu}


def _unstack(x: Name, axis: int = 0) -> str:
    return f"tuple(cp.moveaxis({x!r}, {axis}, 0))"


def _logsumexp(x: Name, axis: int | Shape | None = None, keepdims: bool = False) -> str:
    return f"special.logsumexp({x}{keywords(axis=axis, keepdims=keepdims)})"


def _special(name: str) -> Spelling:
    return lambda x, axis=-1: f"special.{name}({x}, axis={axis})"


ADAPTER = Adapter(
    _CuPy,
    "CuPy",
    imports={
        "cp": "import cupy as cp",
        "cupyx": "import cupyx",
        "ml_dtypes": "import ml_dtypes",
        "special": "from cupyx.scipy import special",
    },
    choose_device=lambda device: f"cp.cuda.Device({device[5:]}).use()" if ":" in device else "",
    array=lambda values, dtype: f"cp.array({values}, {dtype_in('cp', dtype)})",
    calls={
        **numpy_calls("cp"),
        "unstack": _unstack,
        **unary("cupyx", "rsqrt"),
        **unary("special", "erf", sigmoid="expit"),
        **{op: _special(op) for op in ("softmax", "log_softmax")},
        "logsumexp": _logsumexp,
    },
    lacks=NETWORK_OPS,
    conventions=conventions.COMMON,
)
