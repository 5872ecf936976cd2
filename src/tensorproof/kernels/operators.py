"""The attributes, methods and operators of a tensor, each a call of an op."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from types import EllipsisType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from tensorproof.kernels.convert import HostArray, Scalar, TensorLike
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.hints import add_hints
from tensorproof.kernels.spec import MAX_RANK, Shape, Spec
from tensorproof.lazy import importing

if TYPE_CHECKING:
    from tensorproof.kernels.tensor import Operand, Tensor

_REVERSED_AXES = [tuple(reversed(range(rank))) for rank in range(MAX_RANK + 1)]
_LAST_TWO_SWAPPED = [(*range(rank - 2), -1, -2) for rank in range(MAX_RANK + 1)]


_Axes: TypeAlias = int | Sequence[int] | None
Index: TypeAlias = slice | EllipsisType | TensorLike | None
_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class _Ops:
    """The ops are written in terms of Tensor, so they come by `bind` and not by an import."""

    host_view: Callable[[Tensor, str], HostArray]
    to_numpy: Callable[[Tensor, str], HostArray]
    to_text: Callable[[Tensor], str]
    call_on_copies: Callable[..., object]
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

    def astype(self, dtype: DTypeLike) -> Tensor:
        return ops.cast(self, dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The sizes come as one sequence, or one by one."""
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        """The axes come as one sequence, or one by one."""
        return ops.permute(self, axes[0] if len(axes) == 1 else axes)

    def flatten(self) -> Tensor:
        return ops.reshape(self, (self.size,))

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return ops.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: _Axes = None) -> Tensor:
        return ops.squeeze(self, axis)

    def contiguous(self) -> Tensor:
        return ops.contiguous(self)

    def sum(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.sum(self, axis, keepdims)

    def prod(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.prod(self, axis, keepdims)

    def mean(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.mean(self, axis, keepdims)

    def max(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.max(self, axis, keepdims)

    def min(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.min(self, axis, keepdims)

    def argmax(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.argmax(self, axis, keepdims)

    def argmin(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.argmin(self, axis, keepdims)

    def any(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.any(self, axis, keepdims)

    def all(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.all(self, axis, keepdims)

    def logsumexp(self, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return ops.logsumexp(self, axis, keepdims)

    def var(self, axis: _Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
        return ops.var(self, axis, keepdims, correction=correction)

    def std(self, axis: _Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
        return ops.std(self, axis, keepdims, correction=correction)

    def cumsum(self, axis: int = -1) -> Tensor:
        return ops.cumsum(self, axis)

    def softmax(self, axis: int = -1) -> Tensor:
        return ops.softmax(self, axis)

    def log_softmax(self, axis: int = -1) -> Tensor:
        return ops.log_softmax(self, axis)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        return ops.clip(self, min, max)

    def abs(self) -> Tensor:
        return ops.abs(self)

    def round(self) -> Tensor:
        return ops.round(self)

    def exp(self) -> Tensor:
        return ops.exp(self)

    def log(self) -> Tensor:
        return ops.log(self)

    def sqrt(self) -> Tensor:
        return ops.sqrt(self)

    def rsqrt(self) -> Tensor:
        return ops.rsqrt(self)

    def square(self) -> Tensor:
        return ops.square(self)

    def tanh(self) -> Tensor:
        return ops.tanh(self)

    def sigmoid(self) -> Tensor:
        return ops.sigmoid(self)

    def to(self, device: str) -> Tensor:
        """This tensor on `device`: itself if it is there already."""
        return ops.to_device(self._read(), device)

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """`to`, under the array API standard's name."""
        if stream is not None:
            raise ValueError(f"to_device: takes no stream, got {stream!r}")
        return self.to(device)

    def numpy(self) -> HostArray:
        """A dense NumPy copy."""
        return ops.to_numpy(self._read(), "x.numpy()")

    def item(self) -> Any:
        """The only element, as a Python bool, int or float."""
        return self._number("item")

    def _number(self, user: str) -> Any:
        if self.size != 1:
            raise ValueError(f"{user}: needs exactly one element, got {self._spec}")
        return ops.host_view(self._read(), user).item()

    def tolist(self) -> Any:
        """The elements as nested Python lists."""
        return ops.to_numpy(self._read(), "tolist").tolist()

    def __array__(self, dtype: np.dtype[Any] | None = None, copy: bool | None = None) -> HostArray:
        if copy is not False:
            return np.asarray(ops.to_numpy(self._read(), "np.asarray"), dtype)
        view = np.asarray(ops.host_view(self._read(), "np.asarray"), dtype, copy=False).view()
        view.flags.writeable = False
        return view

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        return ops.call_on_copies(function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """`tensorproof.array_api`, which is written on the ops and so loads on its first use."""
        with importing:
            namespace = import_module("tensorproof.array_api")
        if api_version is not None and api_version not in _API_VERSIONS:
            raise ValueError(
                f"`api_version` is one of {', '.join(_API_VERSIONS)}; got {api_version!r}"
            )
        return namespace

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return ops.export_dlpack(self._read(), stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return ops.dlpack_device(self.device)

    def __format__(self, style: str) -> str:
        return format(self._number("format"), style) if style else repr(self)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len: a 0-d tensor has no length; read it with .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        return ops.subscript(self._read(), key)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TypeError(
            "tensors do not change; use tp.slice_update, a tp.Variable, or tp.array_api.asarray(x)"
        )

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"the truth of {self._spec} is ambiguous; use tp.any or tp.all")
        return bool(self._number("bool"))

    def __int__(self) -> int:
        return int(self._number("int"))

    def __index__(self) -> int:
        if self.ndim or not self.dtype.is_integer:
            raise TypeError(f"only a 0-d integer tensor is an index, and this is {self._spec}")
        return int(self)

    def __contains__(self, value: Operand) -> bool:
        return bool(ops.any(ops.equal(self, value)))

    def __float__(self) -> float:
        return float(self._number("float"))

    def __complex__(self) -> complex:
        value = float(self._number("complex"))
        return complex(value, value if math.isnan(value) else 0)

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

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return ops.equal(self, other) if is_array_like(other) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return ops.not_equal(self, other) if is_array_like(other) else NotImplemented

    def __lt__(self, other: Operand) -> Tensor:
        return ops.less(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return ops.less_equal(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return ops.greater(self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return ops.greater_equal(self, other)


add_hints(
    Operators,
    {
        "backward grad": "nn.value_and_grad and tp.value_and_grad give the gradients",
        "detach": "use tp.stop_gradient(x)",
        "view": "use x.reshape(shape)",
        "transpose": "use x.swapaxes(a, b) or x.permute(axes)",
        "unsqueeze": "use tp.expand_dims(x, axis)",
        "expand": "use tp.broadcast_to(x, shape)",
        "split chunk": "use tp.split",
        "masked_fill": "use tp.where(mask, value, x)",
        "float half long type_as": "use x.astype(dtype)",
        "cuda cpu": "use x.to(device)",
        "clone": "a tensor never changes, and tp.asarray(v) copies a variable",
        "numel": "use x.size",
        "dim": "use x.ndim",
        "clamp": "use x.clip(min, max)",
        "pow": "use x ** p",
        "t": "use x.T",
        "ravel": "use x.flatten()",
        "repeat repeat_interleave": "use tp.tile for the whole, or tp.repeat for each entry",
        "gather": "use tp.take_along_axis",
        "topk sort argsort tril triu flip roll take": "use the function of that name in tp",
        "data copy_ zero_ fill_ normal_": "change a parameter with .assign(x), or with nn.init",
    },
)


def is_array_like(value: object) -> bool:
    """Whether `==` compares by element. With a foreign array it fails, and is not just False."""
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return is_array or isinstance(value, int | float | list | tuple)
