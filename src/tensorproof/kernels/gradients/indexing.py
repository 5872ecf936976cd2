"""Gradients of gathering, scattering and sorting."""

from tensorproof.kernels import dtypes
from tensorproof.kernels.autograd.cotangent import zeros_view
from tensorproof.kernels.autograd.rule import Pullbacks, Step, gradient_of, unchanged
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import arange
from tensorproof.kernels.ops.indexing import index_add, index_select
from tensorproof.kernels.ops.layout import reshape
from tensorproof.kernels.ops.order import argsort
from tensorproof.kernels.spec import Spec, dense_strides
from tensorproof.kernels.tensor import Tensor


@gradient_of("index_add")
def _index_add(step: Step, x: Tensor, index: Tensor, values: Tensor, axis: int) -> Pullbacks:
    return {"x": unchanged, "values": lambda g: index_select(g, index, axis)}


def _put_along_axis(g: Tensor, indices: Tensor, axis: int, spec: Spec) -> Tensor | None:
    """Zeros of `spec`, with each element of `g` added where `take_along_axis` found it."""
    if g.size == 0:
        return None
    strides = dense_strides(spec.shape)
    places = cast(indices, dtypes.int64) * strides[axis]
    for other, (n, stride) in enumerate(zip(spec.shape, strides, strict=True)):
        if other != axis and n > 1:
            along = arange(0, n * stride, stride, device=spec.device)
            places = places + reshape(along, (n,) + (1,) * (spec.ndim - 1 - other))
    return reshape(index_add(zeros_view(spec, (spec.size,)), places, g), spec.shape)


@gradient_of("take_along_axis")
def _take_along_axis(step: Step, x: Tensor, indices: Tensor, _: int) -> Pullbacks:
    axis, spec = step.call.attributes["axis"], x._spec
    return {"x": lambda g: _put_along_axis(g, indices, axis, spec)}


@gradient_of("sort")
def _sort(step: Step, x: Tensor, _: int, descending: bool) -> Pullbacks:
    axis = step.call.attributes["axis"]
    return {"x": lambda g: _put_along_axis(g, argsort(x, axis, descending), axis, x._spec)}


@gradient_of("topk")
def _topk(step: Step, x: Tensor, k: int, _: int) -> Pullbacks:
    axis, spec, positions = step.call.attributes["axis"], x._spec, step.output[1]
    return {"x": lambda g: _put_along_axis(g, positions, axis, spec)}
