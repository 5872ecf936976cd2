"""Gradients of the matrix product and of rotations."""

import math
from typing import Any

from tensorproof.kernels.autograd.rule import Pullbacks, Step, gradient_of
from tensorproof.kernels.ops.attention import rope
from tensorproof.kernels.ops.layout import permute, reshape
from tensorproof.kernels.ops.linalg import matmul
from tensorproof.kernels.spec import Shape, Spec
from tensorproof.kernels.tensor import Tensor


@gradient_of("matmul")
def _matmul(step: Step, a: Tensor, b: Tensor, out_dtype: Any) -> Pullbacks:
    a_spec, b_spec = a._spec, b._spec
    a_shape = a.shape if a.ndim > 1 else (1, *a.shape)
    b_shape = b.shape if b.ndim > 1 else (*b.shape, 1)
    batch = step.call.output.shape[: max(a.ndim, b.ndim, 2) - 2]
    out_shape = (*batch, a_shape[-2], b_shape[-1])

    def of_a(g: Tensor) -> Tensor:
        return _product(_shaped(g, out_shape), _shaped(b, b_shape).mT, a_spec, a_shape)

    def of_b(g: Tensor) -> Tensor:
        return _product(_shaped(a, a_shape).mT, _shaped(g, out_shape), b_spec, b_shape)

    return {"a": of_a, "b": of_b}


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else reshape(x, shape)


def _product(left: Tensor, right: Tensor, operand: Spec, shape: Shape) -> Tensor:
    """`left @ right` as the cotangent of `operand`, which has `shape` as a stack of matrices.

    The batch axes over which it was broadcast join the inner one, so one product sums them all.
    """
    rank = max(left.ndim, right.ndim)
    padded = (1,) * (rank - len(shape)) + shape
    sides = [(1,) * (rank - side.ndim) + side.shape for side in (left, right)]
    summed = [axis for axis in range(rank - 2) if padded[axis] == 1 != sides[0][axis]]
    if summed:
        left = _folded(_shaped(left, sides[0]).mT, summed).mT
        right = _folded(_shaped(right, sides[1]), summed)
    # The cotangent of a transposed matrix is made transposed, and so is dense once turned back.
    if operand.ndim > 1 and 0 < abs(operand.strides[-2]) < abs(operand.strides[-1]):
        return _shaped(matmul(right.mT, left.mT, operand.dtype).mT, operand.shape)
    return _shaped(matmul(left, right, operand.dtype), operand.shape)


def _folded(x: Tensor, axes: list[int]) -> Tensor:
    """`x` with these batch axes merged into its rows."""
    kept = [axis for axis in range(x.ndim - 2) if axis not in axes]
    rows = math.prod(x.shape[axis] for axis in (*axes, -2))
    shape = (*(x.shape[axis] for axis in kept), rows, x.shape[-1])
    return reshape(permute(x, (*kept, *axes, -2, -1)) if kept else x, shape)


@gradient_of("rope")
def _rope(step: Step, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Pullbacks | None:
    if step.needs("cos", "sin"):
        return None
    return {"x": lambda g: rope(g, cos, -sin, interleaved=interleaved)}
