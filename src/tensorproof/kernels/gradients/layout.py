"""Gradients of views, copies and casts."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from tensorproof.kernels import dtypes
from tensorproof.kernels.autograd.cotangent import Part, inverse, zeros_view
from tensorproof.kernels.autograd.rule import Pullbacks, Step, gradient_of, unchanged
from tensorproof.kernels.autograd.tape import no_gradient
from tensorproof.kernels.ops import layout
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import arange
from tensorproof.kernels.ops.indexing import index_add, index_select
from tensorproof.kernels.tensor import Tensor


@gradient_of("cast", "copy", "contiguous", "broadcast_to")
def _identity(step: Step, x: Tensor, *attributes: Any) -> Pullbacks:
    return {"x": unchanged}


@gradient_of("bitcast")
def _bitcast(step: Step, x: Tensor, dtype: Any) -> Pullbacks:
    if step.call.output.dtype is not x.dtype:
        raise no_gradient("bitcast", "the bits of a float")
    return {"x": unchanged}


@gradient_of("write")
def _write(step: Step, *arguments: Any) -> Pullbacks:
    raise no_gradient("write", "a Variable")


@gradient_of("reshape", "squeeze", "expand_dims")
def _reshape(step: Step, x: Tensor, how: Any) -> Pullbacks:
    return {"x": partial(layout.reshape, shape=x.shape)}


@gradient_of("permute")
def _permute(step: Step, x: Tensor, axes: Sequence[int]) -> Pullbacks:
    back = inverse(step.call.attributes["axes"])
    return {"x": lambda g: layout.permute(g, back)}


@gradient_of("slice")
def _slice(step: Step, x: Tensor, start: int, length: int, stride: int, axis: int) -> Pullbacks:
    spec = x._spec

    def of_x(g: Tensor) -> Tensor | Part | None:
        if length == 0:
            return None
        if stride == 1:
            return Part(axis, start, g)
        if stride == -1:
            return Part(axis, start - length + 1, layout.slice(g, step=-1, axis=axis))
        taken = arange(start, start + length * stride, stride, device=spec.device)
        return index_add(zeros_view(spec, spec.shape), taken, g, axis)

    return {"x": of_x}


@gradient_of("concat")
def _concat(step: Step, _: int, *tensors: Tensor) -> Pullbacks:
    axis = step.call.attributes["axis"]
    edges = [0, *accumulate(tensor.shape[axis] for tensor in tensors)]
    return {
        position: partial(layout.slice, start=edges[position - 1], stop=edges[position], axis=axis)
        for position in range(1, len(edges))
    }


@gradient_of("slice_update")
def _slice_update(step: Step, x: Tensor, values: Tensor, at: Tensor, _: int) -> Pullbacks:
    axis, spec = step.call.attributes["axis"], values._spec

    def of_values(g: Tensor) -> Tensor:
        written = arange(spec.shape[axis], device=spec.device) + cast(at, dtypes.int64)
        return index_select(g, written, axis)

    return {
        "x": lambda g: layout.slice_update(g, zeros_view(spec, spec.shape), at, axis),
        "values": of_values,
    }
