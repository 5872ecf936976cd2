"""The tensor: an immutable value on a device."""

from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from tensorproof.kernels.convert import Scalar
from tensorproof.kernels.operators import Operators, ops
from tensorproof.kernels.spec import Spec

T = TypeVar("T")


class Lease:
    """Shared by a variable's current value and all views of it. The next write ends it."""

    __slots__ = ("expired",)

    def __init__(self) -> None:
        self.expired = False

    def check(self, user: str) -> None:
        if self.expired:
            raise RuntimeError(
                f"{user}: this tensor was read from a Variable that has been written since; "
                "read .value again, or keep a copy with tp.asarray"
            )


BORROWED = Lease()
"""That of memory which belongs to another library's array, and so may change between two ops."""


class Tensor(Operators):
    """An n-dimensional array that never changes. Make one with `tp.asarray`."""

    __slots__ = ("__weakref__", "_array", "_lease", "_spec")

    def __init__(self, _spec: Spec, _array: Any, _lease: Lease | None = None) -> None:
        self._spec = _spec
        self._array = _array
        self._lease = _lease

    def _read(self) -> "Tensor":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return ops.asarray, (self.numpy(), None, self.device)

    def __repr__(self) -> str:
        return ops.to_text(self)


class Box(Tensor):
    """A tensor with other operators around a plain one, which is all that ops and tapes see.

    It can be given another to hold, so whatever keeps a box for later must look inside.
    """

    __slots__ = ("_held",)

    def __init__(self, x: Tensor) -> None:
        if not isinstance(x, Operators):
            raise TypeError(f"{type(self).__name__}: cannot hold a {type(x).__name__}; use asarray")
        self._held = x._read()

    def _read(self) -> Tensor:
        return self._held

    if not TYPE_CHECKING:
        _spec = property(attrgetter("_held._spec"))
        _array = property(attrgetter("_held._array"))
        _lease = property(attrgetter("_held._lease"))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._read(),)


Operand: TypeAlias = Tensor | Scalar


def as_tensor(x: T) -> T:
    """The plain tensor that a variable or a box holds now, and anything else as it is."""
    return x._read() if isinstance(x, Operators) else x  # type: ignore[return-value]


def boxed_like(model: object, x: Tensor) -> Tensor:
    """`x`, with the operators that `model` has."""
    return type(model)(x) if isinstance(model, Box) else x
