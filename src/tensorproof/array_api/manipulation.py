"""Rearranging, joining and repeating."""

from collections.abc import Sequence

from tensorproof import kernels as tp
from tensorproof.array_api import algorithms
from tensorproof.array_api.array import Array
from tensorproof.array_api.promotion import plain, promoted
from tensorproof.kernels import rules
from tensorproof.kernels.errors import AxisError
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.rules import Axes, ShapeLike
from tensorproof.kernels.spec import Shape
from tensorproof.kernels.tensor import Tensor


def _common_shape(user: str, shapes: Sequence[ShapeLike]) -> Shape:
    with rules.errors_of(user):
        shape = rules.broadcast_shapes((), *map(rules.as_shape, shapes))
        if shape is None:
            raise ValueError(f"shapes do not broadcast, {' and '.join(map(str, shapes))}")
    return shape


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    return _common_shape("broadcast_shapes", shapes)


def broadcast_arrays(*arrays: Tensor) -> tuple[Array, ...]:
    tensors = [plain("broadcast_arrays", x, "arrays") for x in arrays]
    shape = _common_shape("broadcast_arrays", [x.shape for x in tensors])
    return tuple(broadcast_to(x, shape) for x in tensors)


def broadcast_to(x: Tensor, /, shape: ShapeLike) -> Array:
    return Array(tp.broadcast_to(x, shape))


def _alike(user: str, arrays: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(arrays, Sequence):
        raise TypeError(f"{user}: needs a list of arrays, got {type(arrays).__name__}")
    return promoted(user, [plain(user, x, "arrays") for x in arrays])


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Array:
    """Join along an axis, or with None all the elements in row-major order."""
    tensors = _alike("concat", arrays)
    if axis is None:
        return Array(tp.concat([x.flatten() for x in tensors]))
    return Array(tp.concat(tensors, axis))


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Array:
    return Array(tp.stack(_alike("stack", arrays), axis))


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(map(Array, tp.unstack(x, axis)))


def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Array:
    """A view with an axis of size 1 at each given place of the result."""
    with rules.errors_of("expand_dims"):
        spec, named = rules.spec_of(x), rules.as_integers(axis, "axis")
        rank = spec.ndim + len(named)
        places = {rules.as_axis(place, spec, rank) for place in named}
    if len(places) < len(named):
        raise AxisError(f"expand_dims: an axis is repeated in {axis!r}")
    sizes = iter(spec.shape)
    return Array(tp.reshape(x, tuple(1 if a in places else next(sizes) for a in range(rank))))


def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Array:
    return Array(tp.squeeze(x, axis))


def reshape(x: Tensor, /, shape: ShapeLike, *, copy: bool | None = None) -> Array:
    """A view where strides allow. `copy=False` refuses anything else."""
    result = tp.reshape(x, shape)
    is_view = x._spec.reshaped(result.shape) is not None
    if copy is False and not is_view:
        raise ValueError(f"reshape: these strides of {x._spec} need a copy; leave out copy=False")
    return Array(tp.asarray(result) if copy and is_view else result)


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Array:
    return Array(tp.permute(x, axes))


def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    return Array(tp.moveaxis(x, source, destination))


def flip(x: Tensor, /, *, axis: Axes = None) -> Array:
    return Array(tp.flip(x, axis))


def roll(x: Tensor, /, shift: int | Sequence[int], *, axis: Axes = None) -> Array:
    return Array(tp.roll(x, shift, axis))


def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Array:
    """Each entry so many times in a row. With an array of counts, the shape depends on them."""
    if isinstance(repeats, Operators):
        return Array(algorithms.repeat(plain("repeat", x), repeats._read(), axis=axis))
    return Array(tp.repeat(x, repeats, axis))


def tile(x: Tensor, repetitions: ShapeLike, /) -> Array:
    return Array(tp.tile(x, repetitions))
