"""A matrix of 4- or 8-bit codes, as one value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.ops.creation import arange
from tensorproof.kernels.ops.quantized import quantized_select
from tensorproof.kernels.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Quantized:
    """The operands of `tp.quantized_matmul`."""

    codes: Tensor
    scales: Tensor
    biases: Tensor | None
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 32 // self.bits

    @property
    def device(self) -> str:
        return self.codes.device

    @property
    def tensors(self) -> dict[str, Tensor]:
        biases = {} if self.biases is None else {"biases": self.biases}
        return {"codes": self.codes, "scales": self.scales, **biases}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        biases = None if self.biases is None else change(self.biases)
        return Quantized(change(self.codes), change(self.scales), biases, self.bits)

    def __getitem__(self, rows: slice) -> "Quantized":
        return self.map(lambda tensor: tensor[rows])

    def select(self, rows: Tensor, dtype: DType | None = None) -> Tensor:
        operands = (self.codes, self.scales, self.biases)
        return quantized_select(rows, *operands, bits=self.bits, out_dtype=dtype)


Weight: TypeAlias = Tensor | Quantized


def tensors_of(weight: Weight) -> list[Tensor]:
    return list(weight.tensors.values()) if isinstance(weight, Quantized) else [weight]


def bytes_of(weight: Weight) -> int:
    return sum(tensor._spec.nbytes for tensor in tensors_of(weight))


def dequantized(weight: Weight, dtype: DType | None = None) -> Tensor:
    """Codes give `dtype`, which is float32 by default. A tensor stays as it is."""
    if not isinstance(weight, Quantized):
        return weight
    return weight.select(arange(weight.shape[0], device=weight.device), dtype)
