"""Gathering by indices, which may count from the end."""

from tensorproof import kernels as tp
from tensorproof.array_api.array import Array
from tensorproof.array_api.promotion import plain
from tensorproof.array_api.subscripts import from_either_end
from tensorproof.kernels import rules
from tensorproof.kernels.tensor import Tensor


def _positions(user: str, x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    with rules.errors_of(user):
        spec = rules.spec_of(x)
        length = spec.size if axis is None else spec.shape[rules.as_axis(axis, spec)]
    return from_either_end(plain(user, indices, "indices"), length)


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Array:
    """The entries of `axis` at `indices`. With no axis they count all of `x`, row-major."""
    return Array(tp.take(x, _positions("take", x, indices, axis), axis))


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Array:
    """For each element of `indices`, the element of `x` at that place along `axis`."""
    return Array(tp.take_along_axis(x, _positions("take_along_axis", x, indices, axis), axis))
