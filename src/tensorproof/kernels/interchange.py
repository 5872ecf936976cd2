"""Data into and out of tensors: lists, NumPy arrays and DLPack."""

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from tensorproof.kernels import dlpack, dtypes, rules
from tensorproof.kernels.convert import HostArray, TensorLike, cast_array, scalar_array
from tensorproof.kernels.detours import TO_DEVICE, TO_HOST, detours, timed_as
from tensorproof.kernels.devices import backend_for, resolve_device
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.op import LARGE_BYTES
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.ops import casting, layout
from tensorproof.kernels.plan import interceptor
from tensorproof.kernels.spec import MAX_RANK, Shape, dense, strided
from tensorproof.kernels.tensor import BORROWED, Tensor, as_tensor
from tensorproof.kernels.views import is_unwatched
from tensorproof.kernels.watching import announce, watchers, watchers_here


def asarray(
    data: TensorLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor from numbers, nested lists, a NumPy array, a DLPack producer or a tensor.

    Python floats become float32 and ints int64 unless `dtype` is given, and a number that does not
    fit is refused. Arrays keep their dtype, or are converted as by `cast`. The result is a dense
    copy. With `copy=False` it shares the memory and strides of `data`, which must then not change
    while an op reads it.
    """
    if (copy is None or copy is True) and dtype is None is device and is_unwatched(data):
        return layout.copy(data)
    data = as_tensor(data)
    with rules.errors_of("asarray"):
        wanted = None if dtype is None else dtypes.as_dtype(dtype)
        shares = copy is not None and not rules.as_flag(copy, "copy")
        if not shares and _is_list_of_tensors(data):
            _require_even(data)
            data = layout.concat([layout.expand_dims(row) for row in data])
        if not isinstance(data, Tensor) and (gpu := dlpack.gpu_of(data)):
            data = Tensor(*backend_for(gpu).from_producer(data), BORROWED)
        given = data if isinstance(data, Tensor) else None
        device = given.device if given is not None and device is None else resolve_device(device)
        if shares:
            return _share(data, wanted, device)
        if given is not None:
            tensor = given
        elif detours:
            tensor = timed_as(TO_DEVICE, _upload, data, wanted, device)
        else:
            tensor = _upload(data, wanted, device)
    converted = casting.cast(tensor.to(device), wanted or tensor.dtype)
    is_shared = given is not None and converted._array is given._array
    return layout.copy(converted) if is_shared else converted


def _is_list_of_tensors(data: object) -> TypeGuard[Sequence[Tensor]]:
    if not isinstance(data, list | tuple) or not data:
        return False
    return all(isinstance(row, Operators) for row in data)


def _require_even(data: object, path: str = "", depth: int = 0) -> Shape:
    """The shape of nested lists, or an error that names the first row which departs from it."""
    if not isinstance(data, list | tuple):
        return tuple(getattr(data, "shape", ()))
    if depth > MAX_RANK:
        raise ValueError(f"the lists nest more than {MAX_RANK} deep")
    first: Shape = ()
    for place, row in enumerate(data):
        shape = _require_even(row, f"{path}[{place}]", depth + 1)
        if place and shape != first:
            raise ValueError(
                f"rows must be of one length, but {path}[0] is {_described(first)} and "
                f"{path}[{place}] is {_described(shape)}"
            )
        first = shape
    return (len(data), *first)


def _described(shape: Shape) -> str:
    return f"{' by '.join(map(str, shape))} long" if shape else "a number"


def nested_array(data: object) -> HostArray:
    try:
        return np.asarray(data)
    except ValueError:
        _require_even(data)
        raise


def _has_odd_bools(array: HostArray) -> bool:
    """NumPy reads any byte but 0 as True, as in a view of a 0/255 mask. Kernels rely on 0 and 1."""
    return array.dtype == np.bool_ and bool(array.view(np.uint8).max(initial=0) > 1)


def _is_array(data: object) -> bool:
    return isinstance(data, np.generic) or hasattr(data, "__dlpack__") or hasattr(data, "__array__")


def _host_array(data: object, wanted: DType | None, must_share: bool = False) -> HostArray:
    # Only a subclass can be masked, and `np.ma` takes 20 ms to import.
    is_subclass = isinstance(data, np.ndarray) and type(data) is not np.ndarray
    if is_subclass and isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass .filled(value)")
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        return dlpack.from_producer(data, must_share)
    return np.asarray(data) if _is_array(data) else _from_python(data, wanted)


def _from_python(data: object, wanted: DType | None) -> HostArray:
    array = nested_array(data)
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


def _default_dtype(data: object, array: HostArray) -> DType:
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


def _all_whole(data: object) -> bool:
    return all(map(_all_whole, data)) if isinstance(data, list | tuple) else isinstance(data, int)


def _upload(data: object, wanted: DType | None, device: str) -> Tensor:
    array = _host_array(data, wanted)
    spec = dense(array.shape, dtypes.as_dtype(array.dtype), device)
    backend = backend_for(device)
    if spec.nbytes >= LARGE_BYTES:
        backend.require_memory(spec.nbytes)
    if _has_odd_bools(array):
        array = array.view(np.uint8) != 0
    return Tensor(spec, backend.from_numpy(array.astype(spec.dtype.numpy, copy=False)))


def _share(data: object, wanted: DType | None, device: str) -> Tensor:
    if isinstance(data, Tensor):
        if data.device == device and wanted in (None, data.dtype):
            return data
        raise ValueError("another dtype or device needs a copy; leave out copy=False")
    if not hasattr(data, "__dlpack__"):
        raise ValueError(f"{type(data).__name__} has no memory to share; leave out copy=False")
    array = _host_array(data, wanted, must_share=True)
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
    return Tensor(strided(array.shape, strides, dtype, device), shared, BORROWED)


def require_readable(x: Tensor, user: str) -> None:
    """For every way by which a value leaves the ops."""
    if x._lease is not None:
        x._lease.check(user)
    if x._array is None:
        raise RuntimeError(f"{user}: nothing runs inside tp.explain, so there is no value")
    if watchers:
        announce((x,), user)
        if interceptor.get() is not None and user != "checked":
            for watcher in watchers_here():
                watcher.on_read(x, user)


def host_view(x: Tensor, user: str) -> HostArray:
    require_readable(x, user)
    if detours:
        return timed_as(TO_HOST, backend_for(x.device).to_numpy, x._array)
    return backend_for(x.device).to_numpy(x._array)


def to_device(x: Tensor, device: str) -> Tensor:
    return x if resolve_device(device) == x.device else asarray(host_view(x, "to"), device=device)


def to_numpy(x: Tensor, user: str) -> HostArray:
    return (
        timed_as(TO_HOST, _host_copy, x, user) if detours else _dense_copy(host_view(x, user), user)
    )


def _host_copy(x: Tensor, user: str) -> HostArray:
    return _dense_copy(host_view(x, user), user)


def to_text(x: Tensor, name: str = "Tensor") -> str:
    if x._lease is not None and x._lease.expired:
        return f"{name}(<{x._spec}, read before its Variable was written>)"
    host = host_view(x, "repr")
    if x.dtype is dtypes.bfloat16:
        host = _widened_for_printing(host)
    is_cut = x.size > np.get_printoptions()["threshold"]
    values = np.array2string(
        host, separator=", ", prefix=f"{name}(", threshold=0 if is_cut else None
    )
    shape = f"shape={x.shape}, " if is_cut or x.size == 0 else ""
    return f"{name}({values}, {shape}dtype={x.dtype}, device={x.device!r})"


def _widened_for_printing(array: HostArray) -> HostArray:
    """NumPy's printer does not know bfloat16. Only what it will show is converted."""
    options = np.get_printoptions()
    if array.size <= options["threshold"]:
        return array.astype(np.float32)
    edge = options["edgeitems"]
    shown = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.arange(n) for n in array.shape]
    return array[np.ix_(*shown)].astype(np.float32)


def dlpack_device(device: str) -> tuple[int, int]:
    return backend_for(device).dlpack_device


def _dense_copy(array: HostArray, user: str) -> HostArray:
    if array.nbytes >= LARGE_BYTES:
        with rules.errors_of(user):
            backend_for("numpy").require_memory(array.nbytes)
    return np.array(array, order="C")


def export_dlpack(
    x: Tensor,
    stream: object,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
    needs_flag: bool = True,
) -> object:
    with rules.errors_of("dlpack"):
        copy = None if copy is None else rules.as_flag(copy, "copy")
        major = 0 if max_version is None else rules.as_integers(max_version, "max_version")[0]
    lacks_flag = needs_flag and major < 1
    backend = backend_for(x.device)
    target = backend.dlpack_device if dl_device is None else tuple(dl_device)
    if target == dlpack.HOST_DEVICE:
        if stream is not None:
            raise ValueError(f"dlpack: host memory has no streams, and `stream` is {stream!r}")
        array = host_view(x, "dlpack")
        is_moved = target != backend.dlpack_device
        reason = (
            "the way to the host" if is_moved else _why_copied(x, array.strides, lacks_flag, copy)
        )
        is_copy = _decide_copy(reason, copy)
        capsule = dlpack.to_capsule(_dense_copy(array, "dlpack") if is_copy else array, max_version)
    elif target == backend.dlpack_device:
        require_readable(x, "dlpack")
        is_copy = _decide_copy(_why_copied(x, x._spec.strides, lacks_flag, copy), copy)
        producer = backend.to_producer((layout.copy(x) if is_copy else x)._array)
        capsule = producer.__dlpack__(stream=stream, max_version=max_version)
    else:
        raise BufferError(f"dlpack: a tensor on {x.device} cannot go to the device {dl_device}")
    return dlpack.flagged(capsule, is_copy)


def _why_copied(x: Tensor, strides: Shape, lacks_flag: bool, copy: bool | None) -> str | None:
    """What keeps the memory of `x` from being shared."""
    if x._lease is not None and x._lease is not BORROWED:
        return "a Variable's value, which will change,"
    if lacks_flag:
        return "a capsule without a version, which cannot be marked read-only,"
    # PyTorch ends the process on a negative stride.
    if any(step < 0 for step in strides):
        return "a reversed view"
    # It also writes to what is marked read-only. That must not reach a mapped file, nor one element
    # that stands for many, or for a Python number in every op that has it.
    if x.size and copy is None:
        is_repeated = any(n > 1 and not step for n, step in zip(x.shape, strides, strict=True))
        is_locked = isinstance(x._array, np.ndarray) and not x._array.flags.writeable
        if is_repeated or is_locked or x.size == 1:
            return "memory that other values rely on"
    return None


def _decide_copy(reason: str | None, copy: bool | None) -> bool:
    if reason and copy is False:
        raise BufferError(f"dlpack: {reason} needs a copy")
    return bool(reason or copy)
