"""A module's weight: a variable that costs no more than a tensor until it is trained."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.ops import layout
from tensorproof.kernels.quantized_matrix import Quantized, Weight, dequantized, tensors_of
from tensorproof.kernels.rules import ShapeLike
from tensorproof.kernels.spec import Shape, Spec, dense
from tensorproof.kernels.state import Stateful, latest_change
from tensorproof.kernels.tensor import Lease, Tensor
from tensorproof.kernels.variable import Variable, initial_value
from tensorproof.kernels.watching import announce_change, unwatched, watchers


class Block(NamedTuple):
    """The weight of which a parameter is some rows, from `start` on."""

    whole: Weight
    start: int


class _Fixed(NamedTuple):
    """Contents that nothing writes to, and that may therefore be shared."""

    weight: Weight
    block: Block | None = None


_Source: TypeAlias = _Fixed | Callable[[], Weight] | None
"""A function reads the weight on each use. None is for a parameter with memory of its own."""


def _no_weights() -> Weight:
    raise RuntimeError("this parameter was made without weights; give it some by load_state_dict")


class Parameter(Variable, Stateful):
    """A Variable that a module lists among its parameters. It reads as a tensor.

    It holds `x` itself until its first write or gradient, and a copy from then on. So loading a
    model copies nothing, and a captured function takes the weights of one as constants.
    """

    __slots__ = ("_requires_grad", "_source")
    _source: _Source

    def __init__(self, x: Tensor, requires_grad: bool = True) -> None:
        self._source, self._requires_grad = _no_weights, False
        self._hold(_owned(initial_value(x, "Parameter")))
        self.requires_grad = requires_grad

    @classmethod
    def empty(
        cls, shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None
    ) -> "Parameter":
        """One that takes no memory until `load_state_dict` fills it."""
        with rules.errors_of("Parameter"):
            chosen = rules.choose_dtype(dtype, dtypes.float32)
            spec = dense(rules.as_shape(shape), chosen, resolve_device(device))
        return _restored(cls, spec, _no_weights, chosen.is_float)

    @property
    def requires_grad(self) -> bool:
        """Whether it is trained. Set it to False to freeze it."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        if flag := rules.as_flag(flag, "requires_grad"):
            if self.is_quantized:
                raise ValueError("a quantized parameter cannot be trained; train a LoRA adapter")
            if not self.dtype.is_float:
                raise TypeError(
                    f"only floats have gradients; give {self._spec} requires_grad=False"
                )
        announce_change(self)
        latest_change[0] = object()
        self._requires_grad = flag
        latest_change[0] = object()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_quantized(self) -> bool:
        return isinstance(self._source, _Fixed) and isinstance(self._source.weight, Quantized)

    @property
    def value(self) -> Tensor:
        """The contents. Quantized ones are expanded each time."""
        contents = dequantized(self._stored(), self.dtype)
        return contents if contents.ndim == self.ndim else layout.reshape(contents, self.shape)

    def _stored(self) -> Weight:
        """The contents as they are kept."""
        if watchers:
            self._announce_use()
        source = self._source
        if source is None:
            return super().value
        return source.weight if isinstance(source, _Fixed) else source()

    @property
    def _block(self) -> Block | None:
        if watchers:
            self._announce_use()
        return self._source.block if isinstance(self._source, _Fixed) else None

    @property
    def _is_empty(self) -> bool:
        return self._source is _no_weights

    @property
    def _is_writable(self) -> bool:
        return self._source is None

    def _snapshot(self) -> Weight:
        """The contents as they are kept, which no later write changes."""
        return layout.copy(self.value) if self._source is None else self._stored()

    def _hold(self, weight: Weight, block: Block | None = None, dtype: DType | None = None) -> None:
        """Take tensors that nothing writes to, of any dtype and device. Codes read as `dtype`.

        The codes of a stack of matrices are those of one matrix, with all their rows.
        """
        if isinstance(weight, Quantized):
            self.requires_grad = False
            shape = self.shape if as_matrix(self.shape) == weight.shape else weight.shape
            spec = dense(shape, dtype or dtypes.accumulator(self.dtype), weight.device)
        else:
            spec = weight._spec
        self._become(spec, _Fixed(weight, block))

    def _defer(self, read: Callable[[], Weight], device: str) -> None:
        """Keep nothing, and call `read` on each use."""
        self._become(dense(self.shape, self.dtype, device), read)

    def _drop(self, dtype: DType, device: str) -> None:
        self._become(dense(self.shape, dtype, device), _no_weights)

    def _become(self, spec: Spec, source: _Source, contents: Tensor | None = None) -> None:
        announce_change(self)
        latest_change[0] = object()
        if self._source is None and self._value._lease is not None:
            self._value._lease.expired = True
        value = Tensor(spec, None if contents is None else contents._array, Lease())
        self._spec, self._value, self._source = spec, value, source
        latest_change[0] = object()

    def _make_writable(self) -> None:
        if self.is_quantized:
            raise ValueError("a quantized parameter cannot be changed; train a LoRA adapter")
        if self._source is not None:
            contents = unwatched(lambda: layout.copy(self.value))
            self._become(contents._spec, None, contents)

    def _before_write(self) -> None:
        self._make_writable()
        super()._before_write()

    def _state(self) -> Sequence[object]:
        return self._spec, self._source, self._requires_grad

    def __copy__(self) -> "Parameter":
        source = self._source or _Fixed(self._snapshot())
        return _restored(type(self), self._spec, source, self._requires_grad)

    def __deepcopy__(self, memo: object) -> "Parameter":
        return self.__copy__()

    def __reduce__(self) -> tuple[object, ...]:
        weight = None if self._is_empty else self._stored()
        place = (self.shape, self.dtype, self.device)
        return _unpickled, (type(self), *place, weight, self._requires_grad)

    def __repr__(self) -> str:
        kind = type(self).__name__
        if callable(self._source):
            return f"{kind}(<{self._spec}, without weights>)"
        if isinstance(stored := self._stored(), Quantized):
            return f"{kind}(<{list(self.shape)} in {stored.kind} codes on {self.device}>)"
        return f"{kind}({stored!r}{'' if self._requires_grad else ', requires_grad=False'})"


def as_matrix(shape: Shape) -> Shape:
    """The shape of a stack's matrices, one below the other."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape


def _owned(x: Tensor) -> Tensor:
    return x if x._lease is None and x.is_contiguous else layout.copy(x)


def owned(weight: Weight) -> Weight:
    """`weight`, or a copy of it if it is strided or can change."""
    for tensor in tensors_of(weight):
        initial_value(tensor, "Parameter")
    return weight.map(_owned) if isinstance(weight, Quantized) else _owned(weight._read())


def _restored(kind: type[Parameter], spec: Spec, source: _Source, trained: bool) -> Parameter:
    parameter = kind.__new__(kind)
    parameter._spec, parameter._source, parameter._requires_grad = spec, source, trained
    parameter._value = Tensor(spec, None, Lease())
    return parameter


def _unpickled(
    kind: type[Parameter],
    shape: ShapeLike,
    dtype: DType,
    device: str,
    weight: Weight | None,
    requires_grad: bool,
) -> Parameter:
    parameter = kind.empty(shape, dtype, device)
    if weight is not None:
        parameter._hold(weight, dtype=dtype)
    parameter.requires_grad = requires_grad
    return parameter
