"""DLPack for host memory.

NumPy makes and takes the capsules. It has no bfloat16, so that dtype crosses as uint16 and is
relabelled inside the capsule, where the flags are set too.
"""

import ctypes
from typing import Any

import numpy as np

from tensorproof.kernels import dtypes
from tensorproof.kernels.convert import HostArray, SupportsDLPack

HOST_DEVICE = (1, 0)
CUDA = 2

# Plain, pinned by CUDA or ROCm, and managed by CUDA.
_READABLE_ON_HOST = (1, 3, 11, 13)
_UINT, _BFLOAT = 1, 4
_READ_ONLY, _IS_COPIED = 1, 2


class _DLTensor(ctypes.Structure):
    """Its leading fields. A legacy capsule begins with one."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _inside(capsule: object) -> tuple[_DLTensor | None, _Versioned | None]:
    """A capsule's tensor and its header, as far as it has them in a layout that we know."""
    if _is_capsule(capsule, b"dltensor"):
        return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), None
    if _is_capsule(capsule, b"dltensor_versioned"):
        header = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        if header.major == 1:
            return header.tensor, header
    return None, None


def _device_of(data: object) -> tuple[int, int]:
    return data.__dlpack_device__() if hasattr(data, "__dlpack_device__") else HOST_DEVICE


def gpu_of(data: object) -> str | None:
    """Our name for the GPU on which another library's array lies, if it lies on one."""
    kind, ordinal = _device_of(data)
    return f"cuda:{ordinal}" if kind == CUDA else None


def flagged(capsule: object, is_copy: bool) -> object:
    """A copy is the consumer's own. All else is a tensor's memory, which nobody may change."""
    if header := _inside(capsule)[1]:
        header.flags = _IS_COPIED if is_copy else _READ_ONLY
    return capsule


def to_capsule(array: HostArray, max_version: tuple[int, int] | None) -> object:
    is_bfloat16 = array.dtype == dtypes.bfloat16.numpy
    capsule = (array.view(np.uint16) if is_bfloat16 else array).__dlpack__(max_version=max_version)
    tensor, _ = _inside(capsule)
    assert tensor is not None
    if is_bfloat16:
        tensor.code = _BFLOAT
    if array.size == 0:
        tensor.data = None
    return capsule


class _Relabelling:
    """Stands between a producer and NumPy."""

    def __init__(self, producer: SupportsDLPack, must_share: bool) -> None:
        self._producer, self._must_share = producer, must_share
        self.relabelled: _DLTensor | None = None

    def __dlpack__(self, **request: object) -> Any:
        if request:  # NumPy asks again with none if the producer is too old to know them.
            if self._must_share:
                request["copy"] = False
            if _device_of(self._producer)[0] not in _READABLE_ON_HOST:
                request["dl_device"] = HOST_DEVICE
        capsule = self._producer.__dlpack__(**request)
        tensor, header = _inside(capsule)
        if self._must_share and header and header.flags & _IS_COPIED:
            raise BufferError("it gave a copy; leave out copy=False")
        if tensor and (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.relabelled = _UINT, tensor
        return capsule


def from_producer(producer: SupportsDLPack, must_share: bool = False) -> HostArray:
    """A NumPy view of another library's array, or of the copy that it makes for the host."""
    source = _Relabelling(producer, must_share)
    try:
        array = np.from_dlpack(source)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"cannot read this {type(producer).__name__}: {error}") from None
    if source.relabelled is None:
        return array
    # The array keeps it alive, and the producer may hand the same one out again.
    source.relabelled.code = _BFLOAT
    return array.view(dtypes.bfloat16.numpy)
