"""Gradients past a quantized matrix. The matrix itself has none."""

from typing import Any

from tensorproof.kernels.autograd.rule import Pullbacks, Step, gradient_of
from tensorproof.kernels.ops import layout
from tensorproof.kernels.ops.creation import arange
from tensorproof.kernels.ops.linalg import matmul
from tensorproof.kernels.ops.quantized import quantized_select
from tensorproof.kernels.tensor import Tensor

_WEIGHTS_AT_ONCE = 1 << 21


@gradient_of("quantized_matmul")
def _quantized_matmul(
    step: Step, x: Tensor, codes: Tensor, scales: Tensor, biases: Tensor | None, *options: Any
) -> Pullbacks:
    """Rounding to `activation_bits` counts as exact: its own slope is zero almost everywhere."""
    bits, dtype = step.call.attributes["bits"], step.call.attributes["accumulator"]
    count, rows_at_once = codes.shape[0], max(_WEIGHTS_AT_ONCE // max(x.shape[-1], 1), 1)

    def of_x(g: Tensor) -> Tensor | None:
        total = None
        rows = arange(count, device=g.device)
        for start in range(0, count, rows_at_once):
            stop = start + rows_at_once
            block = quantized_select(
                layout.slice(rows, start, stop), codes, scales, biases, bits=bits, out_dtype=dtype
            )
            share = matmul(layout.slice(g, start, stop, axis=-1), block)
            total = share if total is None else total + share
        return total

    return {"x": of_x}


@gradient_of("quantized_select")
def _quantized_select(step: Step, *arguments: Any) -> Pullbacks:
    return {}
