"""Softmax, the norms and the loss. Each computes in float32 or wider and rounds once."""

import math
from typing import Literal

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.elementwise import exp, log, maximum, where
from tensorproof.kernels.ops.indexing import take_along_axis
from tensorproof.kernels.ops.layout import copy, expand_dims, squeeze
from tensorproof.kernels.ops.scaling import standardised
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


@composite(_softmax_rule)
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    if x.size == 0:
        return copy(x)
    shifted = _shifted(x, axis)
    return cast(shifted - log(_total(exp(shifted), axis)), x.dtype)


def _layer_norm_rule(x: Spec, weight: Spec | None, bias: Spec | None, eps: float) -> Result:
    rules.require_dtype(x, dtypes.FLOATS)
    rules.as_axis(-1, x)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            rules.require_dtype(parameter, dtypes.FLOATS, name)
            rules.require_shape(parameter, x.shape[-1:], name)
    eps = rules.as_finite(eps, "eps", minimum=0)
    if eps > dtypes.largest_finite(dtypes.accumulator(x.dtype)):
        raise ValueError(f"`eps` is too large for {x}, got {eps:g}")
    return result(x.like(), eps=eps)


def _normalised(x: Tensor, weight: Tensor | None, eps: float, *, centred: bool) -> Tensor:
    unit, _, _ = standardised(x, eps, centred=centred)
    return unit if weight is None else unit * cast(weight, unit.dtype)


@composite(lambda x, weight, eps: _layer_norm_rule(x, weight, None, eps))
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Scale each row to unit root mean square, then by `weight`, which is of any float dtype."""
    return cast(_normalised(x, weight, eps, centred=False), x.dtype)


@composite(_layer_norm_rule)
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Bring each row to mean 0 and variance 1, then apply `weight` and `bias`."""
    scaled = _normalised(x, weight, eps, centred=True)
    return cast(scaled if bias is None else scaled + cast(bias, scaled.dtype), x.dtype)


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
