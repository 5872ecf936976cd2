"""Products with, and rows of, matrices that are stored as 4- or 8-bit codes."""

from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.tensor import Tensor


def quantized_matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    biases: Tensor | None = None,
    *,
    bits: int,
    out_dtype: DTypeLike | None = None,
    activation_bits: int | None = None,
) -> Tensor:
    raise NotImplementedError


def quantized_select(
    index: Tensor,
    codes: Tensor,
    scales: Tensor,
    biases: Tensor | None = None,
    *,
    bits: int,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    raise NotImplementedError
