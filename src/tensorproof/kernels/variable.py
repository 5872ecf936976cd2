"""The one kind of state."""

from typing import TYPE_CHECKING, Any, Self

from tensorproof.kernels import rules
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.ops import layout
from tensorproof.kernels.tensor import Lease, Operand, Tensor, as_tensor
from tensorproof.kernels.watching import announce, watchers, watchers_here

# What an op raises before it has written anything.
_REFUSALS = (TypeError, ValueError, IndexError, RuntimeError, MemoryError)


# A type checker is to take a variable wherever it takes a tensor. The ops tell the two apart.
if TYPE_CHECKING:
    _TensorLike = Tensor
else:
    _TensorLike = Operators


class Variable(_TensorLike):
    """A tensor that changes in place, such as a parameter or a KV cache.

    It starts as a copy of `x` and keeps that shape, dtype and device. Ops, operators and methods
    read its present value. That value, or any view of it, raises RuntimeError if it is used after
    the next write.
    """

    __slots__ = ("__weakref__", "_spec", "_value")
    __hash__ = object.__hash__

    def __init__(self, x: Tensor) -> None:
        contents = layout.copy(initial_value(x, "Variable"))
        self._spec = contents._spec
        self._value = Tensor(contents._spec, contents._array, Lease())

    def _read(self) -> Tensor:
        return self.value

    @property
    def value(self) -> Tensor:
        """The contents, without a copy."""
        contents = self._value
        if watchers:
            announce((self,), "Variable.value")
            for watcher in watchers_here():
                contents = watcher.on_variable_read(self, contents)
        return contents

    def assign(self, x: Tensor) -> None:
        """Replace the whole contents."""
        with rules.errors_of("assign"):
            rules.require_same_dtype(self._spec, rules.spec_of(x))
            rules.require_shape(x._spec, self.shape, "x")
        self._before_write()
        # The added axis lets a 0-d variable take the same path.
        self._write(self.value[None], x[None], 0, 0)

    def write(self, values: Tensor, at: int | Tensor, axis: int = 0) -> None:
        """Replace the entries from `at` on along `axis`, at the cost of those entries alone."""
        self._before_write()
        self._write(self.value, as_tensor(values), as_tensor(at), axis)

    # Without these, `p -= step` in a loop over parameters would bind a name and change nothing.
    def __iadd__(self, other: Operand) -> Self:
        return self._assigned(self + other)

    def __isub__(self, other: Operand) -> Self:
        return self._assigned(self - other)

    def __imul__(self, other: Operand) -> Self:
        return self._assigned(self * other)

    def __itruediv__(self, other: Operand) -> Self:
        return self._assigned(self / other)

    def __ifloordiv__(self, other: Operand) -> Self:
        return self._assigned(self // other)

    def __imod__(self, other: Operand) -> Self:
        return self._assigned(self % other)

    def __ipow__(self, other: Operand) -> Self:
        return self._assigned(self**other)

    def __imatmul__(self, other: Tensor) -> Self:
        return self._assigned(self @ other)

    def __iand__(self, other: Operand) -> Self:
        return self._assigned(self & other)

    def __ior__(self, other: Operand) -> Self:
        return self._assigned(self | other)

    def __ixor__(self, other: Operand) -> Self:
        return self._assigned(self ^ other)

    def __ilshift__(self, other: Operand) -> Self:
        return self._assigned(self << other)

    def __irshift__(self, other: Operand) -> Self:
        return self._assigned(self >> other)

    def _assigned(self, x: Tensor) -> Self:
        self.assign(x)
        return self

    def _before_write(self) -> None:
        for watcher in watchers_here() if watchers else ():
            watcher.before_variable_written(self)

    def _make_writable(self) -> None:
        """From here on, `value` is one tensor with memory of its own until the next write."""

    def _write(self, target: Tensor, values: Tensor, at: int | Tensor, axis: int) -> None:
        if not isinstance(at, Tensor):
            with rules.errors_of("write"):
                at = layout.position_on(self.device, at)
        if isinstance(values, Tensor) and values._lease is self._value._lease:
            values = layout.copy(values)  # it may overlap the entries that it replaces
        try:
            written = layout.write(target, values, at, axis)
            self._replace(written if written.ndim == self._value.ndim else written[0])
        except _REFUSALS:
            raise
        except BaseException:  # After Ctrl-C, the memory may hold the new value already.
            self._renew(self._value._array)
            raise

    def _replace(self, contents: Tensor) -> None:
        if contents._array is None:  # `explain` only looks
            return
        self._renew(contents._array)
        for watcher in watchers_here() if watchers else ():
            watcher.on_variable_written(self, contents)

    def _renew(self, array: Any) -> None:
        value, lease = Tensor(self._value._spec, array, Lease()), self._value._lease
        assert lease is not None
        # With no call between these two, no signal is handled between them either.
        lease.expired = True
        self._value = value

    def __reduce__(self) -> tuple[object, ...]:
        return Variable, (self.value,)

    def __repr__(self) -> str:
        return f"Variable({self.value!r})"


def initial_value(x: Tensor, user: str) -> Tensor:
    """`x`, if it may become a variable's contents here: not under a gradient or a capture."""
    with rules.errors_of(user):
        rules.spec_of(x)
    for watcher in reversed(watchers_here()):
        watcher.on_new_variable(as_tensor(x))
    return as_tensor(x)


def final_value(variable: Variable) -> Tensor:
    """The contents as an ordinary tensor, without a copy. Nothing may write the variable again."""
    return Tensor(variable._spec, variable._value._array)
