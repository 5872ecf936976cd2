"""The attributes, methods and operators of a tensor, each a call of an op."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensorproof.kernels.convert import HostArray, Scalar
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.spec import MAX_RANK, Shape, Spec

if TYPE_CHECKING:
    from tensorproof.kernels.tensor import Operand, Tensor

_REVERSED_AXES = [tuple(reversed(range(rank))) for rank in range(MAX_RANK + 1)]
_LAST_TWO_SWAPPED = [(*range(rank - 2), -1, -2) for rank in range(MAX_RANK + 1)]


class _Ops:
    """The ops are written in terms of Tensor, so they come by `bind` and not by an import."""

    host_view: Callable[[Tensor, str], HostArray]
    to_numpy: Callable[[Tensor], HostArray]
    to_text: Callable[[Tensor], str]
    export_dlpack: Callable[..., object]
    dlpack_device: Callable[[str], tuple[int, int]]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Tensor]: ...


ops = _Ops()


def bind(public: Mapping[str, object], *helpers: ModuleType) -> None:
    for names in (*map(vars, helpers), public):
        vars(ops).update({name: f for name, f in names.items() if not name.startswith("_")})


class Operators:
    """Shared by Tensor and by Variable, which stands for its present value."""

    __slots__ = ()
    _spec: Spec

    # NumPy must leave `array + tensor` to us, or it would promote behind the contract's back.
    __array_ufunc__ = None

    def _read(self) -> Tensor:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def device(self) -> str:
        return self._spec.device

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie densely in row-major order."""
        return self._spec.is_dense

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return ops.permute(self, _REVERSED_AXES[self._spec.ndim])

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT: needs two axes or more, got {self._spec}")
        return ops.permute(self, _LAST_TWO_SWAPPED[self._spec.ndim])

    def to(self, device: str) -> Tensor:
        """This tensor on `device`: itself if it is there already."""
        return ops.to_device(self._read(), device)

    def numpy(self) -> HostArray:
        """A dense NumPy copy."""
        return ops.to_numpy(self._read())

    def item(self) -> Any:
        """The only element, as a Python bool, int or float."""
        if self.size != 1:
            raise ValueError(f"item: needs exactly one element, got {self._spec}")
        return ops.host_view(self._read(), "item").item()

    def tolist(self) -> Any:
        """The elements as nested Python lists."""
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is not False:
            return np.asarray(self.numpy(), dtype)
        view = np.asarray(ops.host_view(self._read(), "asarray"), dtype, copy=False).view()
        view.flags.writeable = False
        return view

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return ops.export_dlpack(self._read(), stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return ops.dlpack_device(self.device)

    def __format__(self, style: str) -> str:
        return format(self.item(), style) if style else repr(self)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len: a 0-d tensor has no length; read it with .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return ops.subscript(self._read(), key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("tensors do not change; use tp.slice_update, or a tp.Variable")

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"the truth of {self._spec} is ambiguous; use tp.any or tp.all")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or not self.dtype.is_integer:
            raise TypeError(f"only a 0-d integer tensor is an index, and this is {self._spec}")
        return int(self)

    def __contains__(self, value: Operand) -> bool:
        return bool(ops.any(ops.equal(self, value)))

    def __float__(self) -> float:
        return float(self.item())

    def __add__(self, other: Operand) -> Tensor:
        return ops.add(self, other)

    def __radd__(self, other: Scalar) -> Tensor:
        return ops.add(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return ops.subtract(self, other)

    def __rsub__(self, other: Scalar) -> Tensor:
        return ops.subtract(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return ops.multiply(self, other)

    def __rmul__(self, other: Scalar) -> Tensor:
        return ops.multiply(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return ops.divide(self, other)

    def __rtruediv__(self, other: Scalar) -> Tensor:
        return ops.divide(other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return ops.floor_divide(self, other)

    def __rfloordiv__(self, other: Scalar) -> Tensor:
        return ops.floor_divide(other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return ops.remainder(self, other)

    def __rmod__(self, other: Scalar) -> Tensor:
        return ops.remainder(other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return ops.pow(self, other)

    def __rpow__(self, other: Scalar) -> Tensor:
        return ops.pow(other, self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return ops.matmul(self, other)

    def __neg__(self) -> Tensor:
        return ops.negative(self)

    def __pos__(self) -> Tensor:
        return self._read()

    def __abs__(self) -> Tensor:
        return ops.abs(self)

    def __invert__(self) -> Tensor:
        return ops.bitwise_invert(self)

    def __and__(self, other: Operand) -> Tensor:
        return ops.bitwise_and(self, other)

    def __or__(self, other: Operand) -> Tensor:
        return ops.bitwise_or(self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return ops.bitwise_xor(self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Operand) -> Tensor:
        return ops.bitwise_left_shift(self, other)

    def __rlshift__(self, other: Scalar) -> Tensor:
        return ops.bitwise_left_shift(other, self)

    def __rshift__(self, other: Operand) -> Tensor:
        return ops.bitwise_right_shift(self, other)

    def __rrshift__(self, other: Scalar) -> Tensor:
        return ops.bitwise_right_shift(other, self)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return ops.equal(self, other) if _is_array_like(other) else NotImplemented

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return ops.not_equal(self, other) if _is_array_like(other) else NotImplemented

    def __lt__(self, other: Operand) -> Tensor:
        return ops.less(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return ops.less_equal(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return ops.greater(self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return ops.greater_equal(self, other)


def _is_array_like(value: object) -> bool:
    """Whether `==` compares by element. With a foreign array it fails, and is not just False."""
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return is_array or isinstance(value, int | float | list | tuple)
