"""The tensor: an immutable value on a device."""

from typing import Any, TypeAlias, TypeVar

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


Operand: TypeAlias = Tensor | Scalar


def as_tensor(x: T) -> T:
    """A variable's present value, and anything else as it is."""
    return x._read() if isinstance(x, Operators) else x  # type: ignore[return-value]
