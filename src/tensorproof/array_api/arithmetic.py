"""The operators whose results the standard gives otherwise than the contract, on plain tensors."""

from tensorproof import kernels as tp
from tensorproof.array_api.promotion import converted
from tensorproof.kernels.tensor import Tensor


def floor_divide(x1: Tensor, x2: Tensor) -> Tensor:
    """`x1 // x2`. With an infinite operand it is `floor(x1 / x2)`, unlike Python's."""
    quotient = tp.floor_divide(x1, x2)
    if not quotient.dtype.is_float:
        return quotient
    return tp.where(tp.isinf(x1) | tp.isinf(x2), tp.floor(x1 / x2), quotient)


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    """The matrix product. Integers keep their dtype, and wrap."""
    return converted(tp.matmul(x1, x2), x1.dtype)
