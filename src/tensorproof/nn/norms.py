"""LayerNorm and RMSNorm."""

import math
from collections.abc import Sequence

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.dtypes import DTypeLike, accumulator
from tensorproof.kernels.parameter import Parameter
from tensorproof.nn import arguments, init
from tensorproof.nn.linear import as_dtype_of
from tensorproof.nn.module import Module


class _Norm(Module):
    """It works on rows, so several normalized axes are taken as one."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None,
        elementwise_affine: bool,
        device: str | None,
        dtype: DTypeLike | None,
    ) -> None:
        user = type(self).__name__
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = shape = tuple(
            arguments.size(user, "normalized_shape", size) for size in sizes or [0]
        )
        self.eps = None if eps is None else arguments.number(user, "eps", eps)
        self.weight = (
            init.new_parameter(shape, dtype, device, init.ones_) if elementwise_affine else None
        )

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        shape, rank = self.normalized_shape, len(self.normalized_shape)
        if type(x) is not tp.Tensor or x.shape[-rank:] != shape:
            with rules.errors_of(type(self).__name__):
                if (spec := rules.spec_of(x)).shape[-rank:] != shape:
                    raise ValueError(f"the last axes must be {list(shape)}, got {spec}")
        eps = float(np.finfo(accumulator(x.dtype).numpy).eps) if self.eps is None else self.eps
        if rank == 1:
            return self._of_rows(x, eps)
        rows = tp.reshape(x, (*x.shape[:-rank], math.prod(shape)))
        return tp.reshape(self._of_rows(rows, eps), x.shape)

    def _of_rows(self, x: tp.Tensor, eps: float) -> tp.Tensor:
        raise NotImplementedError

    def extra_repr(self) -> str:
        plain = "" if self.weight is not None else ", elementwise_affine=False"
        return f"{self.normalized_shape}, eps={self.eps}{plain}"


def _row(parameter: Parameter | None) -> tp.Tensor | None:
    if parameter is None:
        return None
    return parameter.value if parameter.ndim == 1 else parameter.flatten()


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        shape, has_bias = self.normalized_shape, elementwise_affine and bias
        self.bias = init.new_parameter(shape, dtype, device, init.zeros_) if has_bias else None

    def _of_rows(self, x: tp.Tensor, eps: float) -> tp.Tensor:
        return tp.layer_norm(x, _row(self.weight), _row(self.bias), eps)


class RMSNorm(_Norm):
    """Without `eps` it takes the epsilon of float32, or of float64, as PyTorch does.

    If `zero_centered`, its gain is `1 + weight`, summed in float32 or wider, as Gemma's is.
    """

    zero_centered = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        zero_centered: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        if zero_centered and elementwise_affine:
            self.zero_centered = True
            self.weight = init.new_parameter(self.normalized_shape, dtype, device, init.zeros_)

    def _of_rows(self, x: tp.Tensor, eps: float) -> tp.Tensor:
        gain = _row(self.weight)
        if self.zero_centered and gain is not None:
            gain = as_dtype_of(gain, accumulator(gain.dtype)) + 1
        return tp.rms_norm(x, gain, eps)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", zero_centered=True" * self.zero_centered
