"""Gradients of the ops that have backward ops, which a back end can fuse."""

from typing import Any

from tensorproof.kernels.autograd.rule import Pullbacks, Step, gradient_of
from tensorproof.kernels.ops import backward
from tensorproof.kernels.ops.backward_attention import (
    attention_backward,
    weights_and_score_gradient,
)
from tensorproof.kernels.tensor import Tensor


@gradient_of("index_select")
def _index_select(step: Step, x: Tensor, index: Tensor, axis: int) -> Pullbacks:
    length = x.shape[axis]
    return {"x": lambda g: backward.index_select_backward(g, index, length, axis)}


@gradient_of("silu")
def _silu(step: Step, x: Tensor) -> Pullbacks:
    return {"x": lambda g: backward.silu_backward(g, x)}


@gradient_of("gelu")
def _gelu(step: Step, x: Tensor, approximate: bool) -> Pullbacks:
    return {"x": lambda g: backward.gelu_backward(g, x, approximate)}


@gradient_of("rms_norm")
def _rms_norm(step: Step, x: Tensor, weight: Tensor | None, eps: float) -> Pullbacks:
    return {("x", "weight"): lambda g: backward.rms_norm_backward(g, x, weight, eps)}


@gradient_of("layer_norm")
def _layer_norm(
    step: Step, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Pullbacks:
    return {("x", "weight", "bias"): lambda g: backward.layer_norm_backward(g, x, weight, eps)}


@gradient_of("cross_entropy")
def _cross_entropy(
    step: Step, logits: Tensor, targets: Tensor, ignore_index: int, reduction: Any
) -> Pullbacks:
    return {
        "logits": lambda g: backward.cross_entropy_backward(
            g, logits, targets, ignore_index, reduction=reduction
        )
    }


@gradient_of("attention")
def _attention(step: Step, *arguments: Any) -> Pullbacks:
    return {
        ("q", "k", "v"): lambda g: attention_backward(g, *arguments),
        "mask": lambda g: weights_and_score_gradient(g, *arguments)[1],
    }
