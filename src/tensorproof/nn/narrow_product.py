"""A product of two bfloat16 operands with a wider result, whose gradient is as fast as itself."""

import math

from tensorproof import kernels as tp
from tensorproof.kernels.autograd.tape import following_tapes


def _backward(
    gradient: tp.Tensor,
    _: tp.Tensor,
    x: tp.Tensor,
    weight: tp.Tensor,
    *,
    dtype: tp.DType,
    needed: tuple[bool, ...],
) -> tuple[tp.Tensor | None, tp.Tensor | None]:
    # With one wide operand, the products would run at float32's rate.
    rounded = tp.cast(gradient, weight.dtype)
    of_x = tp.matmul(rounded, weight) if needed[0] else None
    if not needed[1]:
        return of_x, None
    rows = math.prod(x.shape[:-1])
    left, right = (tp.reshape(side, (rows, side.shape[-1])) for side in (rounded, x))
    return of_x, tp.matmul(left.T, right)


@tp.custom_gradient(_backward)
def _linear(
    x: tp.Tensor, weight: tp.Tensor, *, dtype: tp.DType, needed: tuple[bool, ...]
) -> tp.Tensor:
    return tp.matmul(x, weight.T, out_dtype=dtype)


def narrow_product(x: tp.Tensor, weight: tp.Tensor, dtype: tp.DType) -> tp.Tensor:
    """`x @ weight.T` in `dtype`. On the way back, the cotangent is rounded as the operands are."""
    tapes = following_tapes()
    needed = tuple(any(tape.cotangent_of(side) for tape in tapes) for side in (x, weight))
    return _linear(x, weight, dtype=dtype, needed=needed)
