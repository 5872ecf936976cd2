"""A linear layer's product in bfloat16, with a gradient whose products are in bfloat16 too."""

import math

from tensorproof import kernels as tp
from tensorproof.kernels.autograd.tape import following_tapes


def _rounded(x: tp.Tensor) -> tp.Tensor:
    return x if x.dtype is tp.bfloat16 else tp.cast(x, tp.bfloat16)


def _rows(x: tp.Tensor) -> tp.Tensor:
    return tp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def narrow_product(x: tp.Tensor, weight: tp.Tensor) -> tp.Tensor:
    """`x @ weight.T` of the rounded operands, in the dtype of `x`.

    The cotangent is rounded as well, since a product with one wide operand runs at float32's rate.
    The gradients are made in the operands' own dtypes, which saves a pass to widen each.
    """
    left, right = _rounded(x), _rounded(weight)
    x_dtype, weight_dtype = x.dtype, weight.dtype
    if not (tapes := following_tapes()):
        return tp.matmul(left, right.T, x_dtype)
    y = tp.matmul(tp.stop_gradient(left), tp.stop_gradient(right).T, x_dtype)
    # Each is kept only for the other's gradient.
    for_x = right if any(tape.cotangent_of(x) for tape in tapes) else None
    for_weight = left if any(tape.cotangent_of(weight) for tape in tapes) else None

    def pullback(shares: list[tp.Tensor | None]) -> list[tp.Tensor | None]:
        (share,) = shares
        assert share is not None, "a node whose one output is unused is passed over"
        g = _rounded(share)
        return [
            None if for_x is None else tp.matmul(g, for_x, x_dtype),
            None if for_weight is None else tp.matmul(_rows(g).T, _rows(for_weight), weight_dtype),
        ]

    for tape in tapes:
        tape.follow("matmul", [x, weight], [y], pullback)
    return y
