"""The one kind of state."""

from typing import Any

from tensorproof.kernels import rules
from tensorproof.kernels.autograd import refuse_if_traced
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.ops import layout
from tensorproof.kernels.recorder import current_recorder
from tensorproof.kernels.spec import Shape
from tensorproof.kernels.tensor import Lease, Tensor


class Variable:
    """A tensor that changes in place, such as a parameter or a KV cache.

    It starts as a copy of `x` and keeps that shape, dtype and device. A tensor read from `value`,
    or any view of one, raises RuntimeError if it is used after the next write.
    """

    __slots__ = ("_value",)

    def __init__(self, x: Tensor) -> None:
        with rules.errors_of("Variable"):
            rules.spec_of(x)
        refuse_if_traced(x, "Variable", "a Variable")
        if current_recorder.get() is not None:
            raise RuntimeError(
                "Variable: a captured function cannot make one, since its Python runs only once; "
                "make it before the first call"
            )
        contents = layout.copy(x)
        self._value = Tensor(contents._spec, contents._array, Lease())

    @property
    def value(self) -> Tensor:
        """The contents, without a copy."""
        if (recorder := current_recorder.get()) is not None:
            recorder.read(self, self._value)
        return self._value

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
        whole = self._write(self.value[None], x[None], 0, 0)
        self._replace(whole[0])

    def write(self, values: Tensor, at: int | Tensor, axis: int = 0) -> None:
        """Replace the entries from `at` on along `axis`, at the cost of those entries alone."""
        self._replace(self._write(self.value, values, at, axis))

    def _write(self, target: Tensor, values: Tensor, at: int | Tensor, axis: int) -> Tensor:
        if not isinstance(at, Tensor):
            with rules.errors_of("write"):
                at = layout.position_on(self.device, at)
        if isinstance(values, Tensor) and values._lease is self._value._lease:
            values = layout.copy(values)  # it may overlap the entries that it replaces
        return layout.write(target, values, at, axis)

    def _replace(self, contents: Tensor) -> None:
        if contents._array is None:  # `explain` only looks
            return
        self._renew(contents._array)
        if (recorder := current_recorder.get()) is not None:
            recorder.wrote(self, contents, self._value)

    def _renew(self, array: Any) -> None:
        assert self._value._lease is not None
        self._value._lease.expired = True
        self._value = Tensor(self._value._spec, array, Lease())

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        return Variable, (self._value,)

    def __repr__(self) -> str:
        return f"Variable({self._value!r})"
