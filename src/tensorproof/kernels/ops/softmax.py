"""Softmax and the loss. Each computes in float32 or wider and rounds once."""

import math
from typing import Literal

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    gradient_of,
    rule_for_first,
)
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.casting import cast, unrounded_output, widen
from tensorproof.kernels.ops.creation import arange
from tensorproof.kernels.ops.elementwise import exp, log, maximum, where
from tensorproof.kernels.ops.indexing import index_select, take_along_axis
from tensorproof.kernels.ops.layout import copy, expand_dims, squeeze
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _softmax_rule(x: Spec, axis: int) -> Result:
    rules.require_dtype(x, dtypes.FLOATS)
    return result(x.like(), axis=rules.as_axis(axis, x))


def _shifted(x: Tensor, axis: int) -> Tensor:
    wide = widen(x)
    peak = reductions.max(wide, axis, keepdims=True)
    return wide - where(peak == -math.inf, 0, peak)


def _total(weights: Tensor, axis: int) -> Tensor:
    # The peak alone weighs 1, so only a row of -inf is raised, and 0 / 1 is the zero it needs.
    return maximum(reductions.sum(weights, axis, keepdims=True), 1)


@composite(_softmax_rule)
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)` scaled to sum to 1 along `axis`. A row of all -inf gives zeros."""
    if x.size == 0:
        return copy(x)
    weights = exp(_shifted(x, axis))
    return cast(weights / _total(weights, axis), x.dtype)


@gradient_of("softmax")
def _softmax_gradient(forward: Forward, x: Tensor, axis: int) -> Pullbacks:
    output = unrounded_output(forward, x, lambda values: softmax(values, axis))

    def of_x(g: Tensor) -> Tensor:
        g, y = widen(g), output()
        return y * (g - reductions.sum(g * y, axis, keepdims=True))

    return {"x": of_x}


@composite(_softmax_rule)
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    if x.size == 0:
        return copy(x)
    shifted = _shifted(x, axis)
    return cast(shifted - log(_total(exp(shifted), axis)), x.dtype)


@gradient_of("log_softmax")
def _log_softmax_gradient(forward: Forward, x: Tensor, axis: int) -> Pullbacks:
    def of_x(g: Tensor) -> Tensor:
        g = widen(g)
        return g - softmax(widen(x), axis) * reductions.sum(g, axis, keepdims=True)

    return {"x": of_x}


def _cross_entropy_rule(logits: Spec, targets: Spec, ignore_index: int, reduction: str) -> Result:
    rules.require_dtype(logits, dtypes.FLOATS, "logits")
    rules.require_dtype(targets, dtypes.INTEGERS, "targets")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"`logits` needs a last axis of one class or more, got {logits}")
    rules.require_shape(targets, logits.shape[:-1], "targets")
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(f"`reduction` is 'mean', 'sum' or 'none', got {reduction!r}")
    ignored = rules.as_integer(ignore_index, "ignore_index")
    return result(
        logits.like(targets.shape if reduction == "none" else ()),
        ignore_index=ignored if ignored in dtypes.integer_range(targets.dtype) else None,
        reduction=reduction,
    )


@composite(_cross_entropy_rule, index="targets")
def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """`-log_softmax(logits)` at each target, with the classes along the last axis.

    A target equal to `ignore_index` has no loss and does not count in the mean. With none left,
    the mean is 0.
    """
    can_ignore = int(ignore_index) in dtypes.integer_range(targets.dtype)
    counts = targets != ignore_index if can_ignore else targets == targets
    chosen = expand_dims(where(counts, targets, 0), -1)
    likelihood = squeeze(take_along_axis(log_softmax(widen(logits)), chosen), -1)
    loss = where(counts, 0 - likelihood, 0)
    if reduction != "none":
        loss = reductions.sum(loss)
    if reduction == "mean":
        loss = loss / cast(maximum(reductions.sum(counts), 1), loss.dtype)
    return cast(loss, logits.dtype)


@gradient_of("cross_entropy")
def _cross_entropy_gradient(
    forward: Forward,
    logits: Tensor,
    targets: Tensor,
    ignore_index: int,
    reduction: Literal["mean", "sum", "none"],
) -> Pullbacks:
    return {
        "logits": lambda g: cross_entropy_backward(
            g, logits, targets, ignore_index, reduction=reduction
        )
    }


@composite(rule_for_first("cross_entropy"), index="targets")
def cross_entropy_backward(
    gradient: Tensor,
    logits: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """The gradient of `cross_entropy`. An ignored row gets zeros, whatever it holds."""
    is_representable = int(ignore_index) in dtypes.integer_range(targets.dtype)
    counts = targets != ignore_index if is_representable else targets == targets
    classes = arange(logits.shape[-1], device=logits.device)
    # Selecting, unlike casting, refuses a target that is out of range.
    is_target = index_select(classes, where(counts, targets, 0))[..., None] == classes
    share = widen(gradient)
    if reduction == "mean":
        share = share / cast(maximum(reductions.sum(counts), 1), share.dtype)
    excess = softmax(widen(logits)) - cast(is_target, share.dtype)
    return cast(where(counts[..., None], excess * share[..., None], 0), logits.dtype)
