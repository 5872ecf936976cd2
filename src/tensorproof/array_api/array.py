"""The namespace's array: a tensor whose operators promote, and that takes every kind of index."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeAlias

from tensorproof import kernels as tp
from tensorproof.array_api import arithmetic, subscripts
from tensorproof.array_api.promotion import promoted
from tensorproof.kernels import interchange
from tensorproof.kernels.operators import Operators, is_array_like
from tensorproof.kernels.tensor import Box, Operand, Tensor
from tensorproof.kernels.watching import watchers, watchers_here

P = ParamSpec("P")
_Operator: TypeAlias = Callable[["Array", Operand], "Array"]


def _in_three_forms(
    op: Callable[[Tensor, Tensor], Tensor], *, to_float: bool = False
) -> tuple[_Operator, _Operator, _Operator]:
    """`x + y`, `y + x` and `x += y`."""
    name = op.__name__

    def direct(self: "Array", other: Operand, /) -> "Array":
        return Array(op(*promoted(name, (self, other), to_float=to_float)))

    def reflected(self: "Array", other: Operand, /) -> "Array":
        return Array(op(*promoted(name, (other, self), to_float=to_float)))

    # It binds the name anew, as a tensor's does. Code that is written for tensors relies on that.
    def augmented(self: "Array", other: Operand, /) -> "Array":
        result = direct(self, other)
        if result.dtype is not self.dtype or result.shape != self.shape:
            error = ValueError if result.dtype is self.dtype else TypeError
            raise error(
                f"{name}: an augmented assignment cannot turn {self._spec} into {result._spec}; "
                "write the operator out"
            )
        return result

    return direct, reflected, augmented


def _operator(op: Callable[[Tensor, Tensor], Tensor]) -> _Operator:
    return _in_three_forms(op)[0]


def _equality(op: Callable[[Tensor, Tensor], Tensor]) -> Callable[["Array", object], "Array"]:
    compare = _operator(op)

    def operator(self: "Array", other: Any, /) -> Any:
        return compare(self, other) if is_array_like(other) else NotImplemented

    return operator


def _giving_an_array(
    method: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate["Array", P], "Array"]:
    @wraps(method)
    def of_array(self: "Array", /, *args: P.args, **kwargs: P.kwargs) -> "Array":
        return Array(method(self._read(), *args, **kwargs))

    return of_array


class Array(Box):
    """What the functions of `tensorproof.array_api` return. Every op takes it as a tensor.

    `x[key] = value` gives this array new contents. No other array or tensor changes with it, not
    even a view of it.
    """

    __slots__ = ()

    def _read(self) -> Tensor:
        for watcher in watchers_here() if watchers else ():
            watcher.on_box_read(self)
        return self._held

    __add__, __radd__, __iadd__ = _in_three_forms(tp.add)
    __sub__, __rsub__, __isub__ = _in_three_forms(tp.subtract)
    __mul__, __rmul__, __imul__ = _in_three_forms(tp.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _in_three_forms(tp.divide, to_float=True)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _in_three_forms(arithmetic.floor_divide)
    __mod__, __rmod__, __imod__ = _in_three_forms(tp.remainder)
    __pow__, __rpow__, __ipow__ = _in_three_forms(tp.pow)
    __matmul__, __rmatmul__, __imatmul__ = _in_three_forms(arithmetic.matmul)
    __and__, __rand__, __iand__ = _in_three_forms(tp.bitwise_and)
    __or__, __ror__, __ior__ = _in_three_forms(tp.bitwise_or)
    __xor__, __rxor__, __ixor__ = _in_three_forms(tp.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _in_three_forms(tp.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _in_three_forms(tp.bitwise_right_shift)

    __eq__, __ne__ = _equality(tp.equal), _equality(tp.not_equal)  # type: ignore[assignment]
    __lt__, __le__ = _operator(tp.less), _operator(tp.less_equal)
    __gt__, __ge__ = _operator(tp.greater), _operator(tp.greater_equal)

    __neg__ = _giving_an_array(Tensor.__neg__)
    __pos__ = _giving_an_array(Tensor.__pos__)
    __abs__ = _giving_an_array(Tensor.__abs__)
    __invert__ = _giving_an_array(Tensor.__invert__)

    @property
    def T(self) -> "Array":
        return Array(self._read().T)

    @property
    def mT(self) -> "Array":
        return Array(self._read().mT)

    def __getitem__(self, key: object, /) -> "Array":
        return Array(subscripts.selected(self._read(), key))

    def __setitem__(self, key: object, value: object, /) -> None:  # type: ignore[override]
        self._held = subscripts.replaced(self._read(), key, value)

    def __contains__(self, value: Operand) -> bool:
        return bool(tp.any(self == value))

    def __dlpack__(
        self,
        /,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """As a tensor's, but `copy=False` also serves a consumer that knows no read-only flag."""
        request = stream, max_version, dl_device, copy
        return interchange.export_dlpack(self._held, *request, needs_flag=copy is not False)

    def __repr__(self) -> str:
        return interchange.to_text(self._held, "Array")


for _name, _method in vars(Operators).items():
    if _name[0] != "_" and getattr(_method, "__annotations__", {}).get("return") == "Tensor":
        setattr(Array, _name, _giving_an_array(_method))
