"""Data into and out of tensors: lists, NumPy arrays and DLPack."""

from typing import Any

import numpy as np

from tensorproof.kernels import dlpack, dtypes, rules
from tensorproof.kernels.convert import HostArray, cast_array, scalar_array
from tensorproof.kernels.devices import backend_for, resolve_device
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.op import LARGE_BYTES
from tensorproof.kernels.ops import casting, layout
from tensorproof.kernels.spec import Shape, dense, strided
from tensorproof.kernels.tensor import Tensor


def asarray(
    data: Any,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor from numbers, nested lists, a NumPy array, a DLPack producer or a tensor.

    Python floats become float32 and ints int64 unless `dtype` is given, and a number that does not
    fit is refused. Arrays keep their dtype, or are converted as by `cast`. The result is a dense
    copy. With `copy=False` it shares the memory and strides of `data`, which must then not change.
    """
    with rules.errors_of("asarray"):
        wanted = None if dtype is None else dtypes.as_dtype(dtype)
        shares = copy is not None and not rules.as_flag(copy, "copy")
        if not shares and _is_list_of_tensors(data):
            data = layout.concat([layout.expand_dims(row) for row in data])
        if not isinstance(data, Tensor) and (gpu := dlpack.gpu_of(data)):
            data = Tensor(*backend_for(gpu).from_producer(data))
        is_tensor = isinstance(data, Tensor)
        device = data.device if is_tensor and device is None else resolve_device(device)
        if shares:
            return _share(data, wanted, device)
        tensor: Tensor = data if is_tensor else _upload(_host_array(data, wanted), device)
    converted = casting.cast(tensor.to(device), wanted or tensor.dtype)
    return layout.copy(converted) if is_tensor and converted._array is data._array else converted


def _is_list_of_tensors(data: object) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(type(x) is Tensor for x in data)


def _has_odd_bools(array: HostArray) -> bool:
    """NumPy reads any byte but 0 as True, as in a view of a 0/255 mask. Kernels rely on 0 and 1."""
    return array.dtype == np.bool_ and bool(array.view(np.uint8).max(initial=0) > 1)


def _is_array(data: object) -> bool:
    return isinstance(data, np.generic) or hasattr(data, "__dlpack__") or hasattr(data, "__array__")


def _host_array(data: Any, wanted: DType | None) -> HostArray:
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass .filled(value)")
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        return dlpack.from_producer(data)
    return np.asarray(data) if _is_array(data) else _from_python(data, wanted)


def _from_python(data: Any, wanted: DType | None) -> HostArray:
    array = np.asarray(data)
    if array.dtype.kind not in "biufO" and array.dtype != dtypes.bfloat16.numpy:
        raise TypeError(f"needs real numbers, got {type(data).__name__} of {array.dtype}")
    if wanted is None:
        wanted = _default_dtype(data, array)
    # NumPy stores whole numbers past 2^53 as objects or, beside others, rounds them to float64.
    if array.dtype.kind == "O" or (array.dtype == np.float64 and _may_have_rounded(array)):
        numbers = np.asarray(data, dtype=object).reshape(-1).tolist()
        if not all(isinstance(n, int | float | np.number) for n in numbers):
            raise TypeError(f"needs numbers or nested lists of them, got {type(data).__name__}")
        exact = [scalar_array(n.item() if isinstance(n, np.number) else n, wanted) for n in numbers]
        return np.array(exact, wanted.numpy).reshape(array.shape)
    converted = cast_array(array, wanted)
    with np.errstate(invalid="ignore"):
        if wanted.is_float:
            lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            lost = converted != array
    if lost.any():
        raise TypeError(f"{array[lost][0].item()!r} does not fit {wanted}; choose another dtype")
    return converted


def _may_have_rounded(array: HostArray) -> bool:
    magnitude = np.abs(array)
    return bool(((magnitude >= 2.0**53) & (magnitude <= 2.0**64)).any())


def _default_dtype(data: Any, array: HostArray) -> DType:
    """The dtype of the arrays in a list, or else the default for its Python numbers."""
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if array.dtype.kind != "O" and _is_array(first):
        return dtypes.as_dtype(array.dtype)
    if array.dtype.kind == "b":
        return dtypes.bool_
    if array.dtype.kind in "fO" and not (array.size and _all_whole(data)):
        return dtypes.float32
    return dtypes.int64


def _all_whole(data: Any) -> bool:
    return all(map(_all_whole, data)) if isinstance(data, list | tuple) else isinstance(data, int)


def _upload(array: HostArray, device: str) -> Tensor:
    spec = dense(array.shape, dtypes.as_dtype(array.dtype), device)
    backend = backend_for(device)
    if spec.nbytes >= LARGE_BYTES:
        backend.require_memory(spec.nbytes)
    if _has_odd_bools(array):
        array = array.view(np.uint8) != 0
    return Tensor(spec, backend.from_numpy(array.astype(spec.dtype.numpy, copy=False)))


def _share(data: Any, wanted: DType | None, device: str) -> Tensor:
    if isinstance(data, Tensor):
        if data.device == device and wanted in (None, data.dtype):
            return data
        raise ValueError("another dtype or device needs a copy; leave out copy=False")
    if not hasattr(data, "__dlpack__"):
        raise ValueError(f"{type(data).__name__} has no memory to share; leave out copy=False")
    array = _host_array(data, wanted)
    dtype = dtypes.as_dtype(array.dtype)
    if wanted not in (None, dtype):
        raise ValueError(f"going from {dtype} to {wanted} needs a copy; leave out copy=False")
    if not (array.flags.aligned and array.dtype.isnative):
        raise ValueError("misaligned or byte-swapped data needs a copy; leave out copy=False")
    if _has_odd_bools(array):
        raise ValueError("bools that are not the bytes 0 and 1 need a copy; leave out copy=False")
    strides = [step // dtype.itemsize for step in array.strides]
    # A view of our own, because the caller can still change the shape of theirs in place.
    shared = backend_for(device).share_numpy(array.view())
    return Tensor(strided(array.shape, strides, dtype, device), shared)


def dense_copy(array: HostArray) -> HostArray:
    if array.nbytes >= LARGE_BYTES:
        with rules.errors_of("numpy"):
            backend_for("numpy").require_memory(array.nbytes)
    return np.array(array, order="C")


def export_dlpack(x: Tensor, copy: bool | None, request: dict[str, Any]) -> object:
    backend = backend_for(x.device)
    if backend.dlpack_device != dlpack.HOST_DEVICE:
        if request.get("dl_device") != dlpack.HOST_DEVICE:
            x._require_readable("dlpack")
            spec = x._spec
            repeats = any(n > 1 and not s for n, s in zip(spec.shape, spec.strides, strict=True))
            source = layout.copy(x) if _must_copy(x, spec.strides, repeats, copy) else x
            return backend.to_producer(source._array).__dlpack__(**request)
        if copy is False:
            raise BufferError(f"going from {x.device} to the host needs a copy")
    array = x._host_view("dlpack")
    if _must_copy(x, array.strides, not array.flags.writeable, copy):
        return dlpack.to_capsule(dense_copy(array), request)
    shared = array.view()
    # Only the protocol's first versioned form can say so.
    shared.flags.writeable = (request.get("max_version") or (0,)) < (1,)
    return dlpack.to_capsule(shared, request)


def _must_copy(x: Tensor, strides: Shape, is_read_only: bool, copy: bool | None) -> bool:
    # PyTorch ends the process on a negative stride, a Variable's memory will change, and
    # read-only memory (a broadcast) cannot be marked so for an older consumer.
    unsafe = any(s < 0 for s in strides) or x._lease is not None or is_read_only
    if unsafe and copy is False:
        raise BufferError("a reversed or broadcast view, or a Variable's value, needs a copy")
    return unsafe or bool(copy)
