"""New arrays. The default dtypes are float32 and int64, and the default device is `tp`'s."""

import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, TypeGuard

import numpy as np

from tensorproof import kernels as tp
from tensorproof.array_api.array import Array
from tensorproof.array_api.promotion import number_as, plain, promoted
from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.constants import default_dtype
from tensorproof.kernels.convert import SupportsDLPack, TensorLike
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.rules import ShapeLike
from tensorproof.kernels.spec import MAX_RANK
from tensorproof.kernels.tensor import Operand, Tensor


def _holds_tensors(data: object, depth: int = 0) -> TypeGuard[Sequence[TensorLike]]:
    if not isinstance(data, list | tuple) or depth > MAX_RANK:
        return False
    others = (row for row in data if not isinstance(row, int | float))
    return any(isinstance(row, Operators) or _holds_tensors(row, depth + 1) for row in others)


def _stacked(rows: Sequence[TensorLike], dtype: DTypeLike | None, device: str | None) -> Tensor:
    """By ops, so that the tensors among the rows keep their gradients and stay on their device."""
    device = device or next(x.device for x in tp.tree.leaves(rows) if isinstance(x, Operators))
    parts = [
        row
        if dtype is None and isinstance(row, int | float)
        else asarray(row, dtype=dtype, device=device)
        for row in rows
    ]
    tensors = promoted("asarray", parts)
    with rules.errors_of("asarray"):
        if uneven := [x for x in tensors if x.shape != tensors[0].shape]:
            raise ValueError(f"rows differ in shape, {tensors[0]._spec} and {uneven[0]._spec}")
    return tp.stack(tensors)


def asarray(
    obj: TensorLike,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    copy: bool | None = None,
) -> Array:
    """As `tp.asarray`, but a tensor is copied only if it must be, or with `copy=True`."""
    if isinstance(obj, Operators) and not copy:
        with rules.errors_of("asarray"):
            is_alike = dtype is None or dtypes.as_dtype(dtype) is obj.dtype
            is_there = device is None or resolve_device(device) == obj.device
        if is_alike and is_there:
            return obj if isinstance(obj, Array) else Array(obj._read())
    if isinstance(obj, array.array | memoryview | bytes | bytearray):
        obj = np.asarray(memoryview(obj))
    elif copy is not False and _holds_tensors(obj):
        return Array(_stacked(obj, dtype, device))
    try:
        return Array(tp.asarray(obj, dtype, device, copy))
    except TypeError:
        # Of what `tp` refuses, a float that is too large becomes inf here, as a result would.
        if not isinstance(obj, float | list | tuple) or np.asarray(obj).dtype != np.float64:
            raise
        if not (dtype is None or dtype in dtypes.FLOATS):
            raise
    return Array(tp.asarray(np.asarray(obj), tp.float32 if dtype is None else dtype, device, copy))


def from_dlpack(
    x: SupportsDLPack, /, *, device: str | None = None, copy: bool | None = None
) -> Array:
    """Another library's array. Its memory is shared if it can be, unless `copy` is True."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: {type(x).__name__} has no `__dlpack__`; use asarray")
    if copy is None:
        with suppress(ValueError):
            return asarray(x, device=device, copy=False)
    return asarray(x, device=device, copy=copy)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Array:
    return Array(tp.arange(start, stop, step, dtype, device))


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    return Array(tp.linspace(start, stop, num, dtype, device, endpoint))


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Array:
    return Array(tp.eye(n_rows, n_cols, k, dtype, device))


def full(
    shape: ShapeLike,
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Array:
    """Beyond the standard, and as SciPy needs, `fill_value` may be a 0-d array."""
    with rules.errors_of("full"):
        shape = rules.as_shape(shape)
        if isinstance(fill_value, Operators):
            rules.require_shape(fill_value._spec, (), "fill_value")
        else:
            number = rules.as_number(fill_value, "fill_value")
            chosen = rules.choose_dtype(dtype, default_dtype(number))
            fill_value = number_as(number, chosen, resolve_device(device))
    value = asarray(fill_value, dtype=dtype, device=device)
    return Array(tp.asarray(tp.broadcast_to(value, shape)))


def zeros(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    return Array(tp.zeros(shape, dtype, device))


def ones(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    return Array(tp.ones(shape, dtype, device))


def empty(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    """Zeros, since no op gives memory that it has not written."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Tensor, /, fill_value: Operand, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    x = plain("full_like", x)
    return full(
        x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device or x.device
    )


def zeros_like(x: Tensor, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    return Array(tp.zeros_like(x, dtype, device))


def ones_like(x: Tensor, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    return Array(tp.ones_like(x, dtype, device))


def empty_like(x: Tensor, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    return zeros_like(x, dtype=dtype, device=device)


def tril(x: Tensor, /, *, k: int = 0) -> Array:
    return Array(tp.tril(x, k))


def triu(x: Tensor, /, *, k: int = 0) -> Array:
    return Array(tp.triu(x, k))


def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Array, ...]:
    """Views that repeat each vector along the axes of the others. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: `indexing` is 'xy' or 'ij', got {indexing!r}")
    vectors = [plain("meshgrid", x, "arrays") for x in arrays]
    if others := [x for x in vectors if x.ndim != 1]:
        raise ValueError(f"meshgrid: needs vectors, got {others[0]._spec}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        Array(tp.broadcast_to(tp.reshape(x, [x.size if a == own else 1 for a in axes]), shape))
        for own, x in enumerate(vectors)
    )
