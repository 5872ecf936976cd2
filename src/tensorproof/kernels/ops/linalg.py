"""Matrix products."""

import math

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    gradient_of,
)
from tensorproof.kernels.declare import primitive
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops.layout import permute, reshape
from tensorproof.kernels.spec import Shape, Spec
from tensorproof.kernels.tensor import Tensor


def _product_dtype(a: Spec, b: Spec, out_dtype: DTypeLike | None) -> DType:
    if a.dtype.is_float and b.dtype.is_float:
        wider = dtypes.float64 if dtypes.float64 in (a.dtype, b.dtype) else dtypes.float32
        return rules.choose_dtype(
            out_dtype, a.dtype if a.dtype is b.dtype else wider, dtypes.FLOATS
        )
    rules.require_same_dtype(a, b)
    rules.require_dtype(a, dtypes.NUMERIC, "a")
    wide = dtypes.accumulator(a.dtype)
    if rules.choose_dtype(out_dtype, wide) is not wide:
        raise TypeError(f"a product of {a.dtype} is {wide}; cast the result with tp.cast")
    return wide


def _matmul_rule(a: Spec, b: Spec, out_dtype: DTypeLike | None) -> Result:
    dtype = _product_dtype(a, b, out_dtype)
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"each operand needs an axis, got {a} and {b}; to scale, use *")
    inner = b.shape[-2] if b.ndim > 1 else b.shape[0]
    if a.shape[-1] != inner:
        raise ValueError(f"inner sizes differ, {a.shape[-1]} in {a} and {inner} in {b}")
    batch = rules.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise ValueError(f"batch axes do not broadcast, {a} and {b}")
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    in_float64 = dtypes.float64 in (a.dtype, b.dtype)
    accumulator = dtypes.float64 if in_float64 else dtypes.accumulator(dtype)
    return result(a.like(shape, dtype), accumulator=accumulator)


@primitive(_matmul_rule)
def matmul(a: Tensor, b: Tensor, out_dtype: DTypeLike | None = None) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and batch axes.

    Any two floats may meet: the result is the wider, float32 for the two 16-bit types, or
    `out_dtype`. Integers of one dtype widen as in `sum`.
    """
    raise NotImplementedError


@gradient_of("matmul")
def _matmul_gradient(forward: Forward, a: Tensor, b: Tensor, out_dtype: object) -> Pullbacks:
    a_spec, b_spec = a._spec, b._spec
    a_shape = a.shape if a.ndim > 1 else (1, *a.shape)
    b_shape = b.shape if b.ndim > 1 else (*b.shape, 1)
    batch = forward.call.output.shape[: max(a.ndim, b.ndim, 2) - 2]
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
