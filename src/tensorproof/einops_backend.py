"""Our tensors for `einops.rearrange` and its kin, which know a library only by such a class."""

from collections.abc import Mapping, Sequence
from types import ModuleType

from tensorproof import kernels as tp
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.tensor import Tensor, boxed_like


class _Backend:
    """Each result is an array of `tensorproof.array_api` if the first operand is."""

    framework_name = "tensorproof"

    def is_appropriate_type(self, x: object) -> bool:
        return isinstance(x, Operators)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.is_float

    def to_numpy(self, x: Tensor) -> HostArray:
        return x.numpy()

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(axes)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: Mapping[int, int]) -> Tensor:
        sizes = iter(x.shape)
        single = [1 if axis in pos2len else next(sizes) for axis in range(n_axes)]
        many = [pos2len.get(axis, n) for axis, n in enumerate(single)]
        return boxed_like(x, tp.broadcast_to(tp.reshape(x, single), many))

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return boxed_like(tensors[0], tp.stack(tensors))

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return boxed_like(tensors[0], tp.concat(tensors, axis))

    def einsum(self, pattern: str, *operands: Tensor) -> Tensor:
        return boxed_like(operands[0], tp.einsum(pattern, *operands))


_registered: list[type] = []
"""einops looks among the subclasses of its base class, which only refers to them weakly."""


def register(backends: ModuleType) -> None:
    """`backends` is private to einops. One that has changed must not make its import fail."""
    if base := getattr(backends, "AbstractBackend", None):
        _registered.append(type("TensorproofBackend", (_Backend, base), {}))
