"""The one kind of state."""

from typing import Any

from tensorproof.kernels import rules
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.ops import layout
from tensorproof.kernels.spec import Shape
from tensorproof.kernels.tensor import Lease, Tensor
from tensorproof.kernels.watching import announce, watchers, watchers_here

# What an op raises before it has written anything.
_REFUSALS = (TypeError, ValueError, IndexError, RuntimeError, MemoryError)


class Variable:
    """A tensor that changes in place, such as a parameter or a KV cache.

    It starts as a copy of `x` and keeps that shape, dtype and device. A tensor read from `value`,
    or any view of one, raises RuntimeError if it is used after the next write.
    """

    __slots__ = ("_value",)

    def __init__(self, x: Tensor) -> None:
        with rules.errors_of("Variable"):
            rules.spec_of(x)
        for watcher in reversed(watchers_here()):
            watcher.on_new_variable(x)
        contents = layout.copy(x)
        self._value = Tensor(contents._spec, contents._array, Lease())

    @property
    def value(self) -> Tensor:
        """The contents, without a copy."""
        contents = self._value
        if watchers:
            announce((self,), "Variable.value")
            for watcher in watchers_here():
                contents = watcher.on_variable_read(self, contents)
        return contents

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def device(self) -> str:
        return self._value.device

    def assign(self, x: Tensor) -> None:
        """Replace the whole contents."""
        with rules.errors_of("assign"):
            rules.require_same_dtype(self._value._spec, rules.spec_of(x))
            rules.require_shape(x._spec, self.shape, "x")
        # The added axis lets a 0-d variable take the same path.
        self._write(self.value[None], x[None], 0, 0)

    def write(self, values: Tensor, at: int | Tensor, axis: int = 0) -> None:
        """Replace the entries from `at` on along `axis`, at the cost of those entries alone."""
        self._write(self.value, values, at, axis)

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

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        return Variable, (self.value,)

    def __repr__(self) -> str:
        return f"Variable({self.value!r})"
