"""The gradients of the activations, the norms, the loss and the embedding, as ops of their own.

Each takes the gradient of the forward op's result, then that op's arguments. It needs nothing else
from the forward pass, computes in float32 or wider, and rounds once.
"""

import math
from typing import Literal

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import OPS, Result, Rule, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.activations import sigmoid
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.creation import arange, zeros
from tensorproof.kernels.ops.elementwise import clip, erf, exp, maximum, where
from tensorproof.kernels.ops.indexing import index_add, index_select
from tensorproof.kernels.ops.scaling import smallest_normal, standardised
from tensorproof.kernels.ops.softmax import softmax
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor

_LEVEL_FROM = 800
"""Past this, each activation's slope is its limit even in float64, and no power of it overflows."""


def check_forward(op: str, gradient: Spec, *arguments: object) -> Result:
    """The verdict of `op` on its own arguments, once `gradient` is seen to match its result."""
    verdict = OPS[op].rule(*arguments)
    rules.require_same_dtype(verdict.outputs[0], gradient)
    rules.require_shape(gradient, verdict.outputs[0].shape, "gradient")
    return verdict


def _rule_for_first(op: str) -> Rule:
    def rule(gradient: Spec, x: Spec, *others: object) -> Result:
        return result(x.like(), **check_forward(op, gradient, x, *others).attributes)

    return rule


def _gated_slope(argument: Tensor, stretch: Tensor) -> Tensor:
    """The slope of `x * sigmoid(argument)`, where `stretch` is `x` times the argument's slope."""
    return sigmoid(argument) * (stretch * sigmoid(-argument) + 1)


@composite(_rule_for_first("silu"))
def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of `silu`."""
    wide = clip(widen(x), -_LEVEL_FROM, _LEVEL_FROM)
    return cast(widen(gradient) * _gated_slope(wide, wide), x.dtype)


@composite(_rule_for_first("gelu"))
def gelu_backward(gradient: Tensor, x: Tensor, approximate: bool = False) -> Tensor:
    """The gradient of `gelu`."""
    wide = clip(widen(x), -_LEVEL_FROM, _LEVEL_FROM)
    square = wide * wide
    if approximate:
        linear = wide * math.sqrt(8 / math.pi)
        slope = _gated_slope(linear * (square * 0.044715 + 1), linear * (square * 0.134145 + 1))
    else:
        density = exp(square * -0.5) * math.sqrt(0.5 / math.pi)
        slope = erf(wide * math.sqrt(0.5)) * 0.5 + 0.5 + wide * density
    return cast(widen(gradient) * slope, x.dtype)


def _norm_rule(parameters: int) -> Rule:
    def rule(gradient: Spec, x: Spec, weight: Spec | None, eps: float) -> Result:
        verdict = check_forward("rms_norm", gradient, x, weight, eps)
        row = x.like(x.shape[-1:], dtypes.accumulator(x.dtype))
        return result(x.like(), *[row] * parameters, **verdict.attributes)

    return rule


def _row_mean(x: Tensor) -> Tensor:
    return reductions.mean(x, -1, keepdims=True)


def _over_rows(x: Tensor) -> Tensor:
    return reductions.sum(x, tuple(range(x.ndim - 1)))


def _through_norm(
    gradient: Tensor, x: Tensor, weight: Tensor | None, eps: float, *, centred: bool
) -> tuple[Tensor, Tensor]:
    unit, scale, divisor = standardised(x, eps, centred=centred)
    scale = scale / divisor
    # A device that flushes subnormals would turn the whole row to 0.
    scale = where(scale < smallest_normal(scale.dtype), math.nan, scale)
    pull = gradient if weight is None else gradient * cast(weight, unit.dtype)
    across = pull - unit * _row_mean(pull * unit)
    if centred:
        across = across - _row_mean(pull)
    return cast(across * scale, x.dtype), _over_rows(gradient * unit)


@composite(_norm_rule(1))
def rms_norm_backward(
    gradient: Tensor, x: Tensor, weight: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The gradients of `rms_norm` for `x`, and for the weight in the dtype that `x` computes in."""
    return _through_norm(widen(gradient), x, weight, eps, centred=False)


@composite(_norm_rule(2))
def layer_norm_backward(
    gradient: Tensor, x: Tensor, weight: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """As `rms_norm_backward`, and then the gradient for the bias."""
    wide = widen(gradient)
    return *_through_norm(wide, x, weight, eps, centred=True), _over_rows(wide)


@composite(_rule_for_first("cross_entropy"), index="targets")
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


def _table_shape(
    gradient: tuple[int, ...], index_rank: int, length: int, axis: int
) -> tuple[int, ...]:
    return (*gradient[:axis], length, *gradient[axis + index_rank :])


def _index_select_backward_rule(gradient: Spec, index: Spec, length: int, axis: int) -> Result:
    rules.require_dtype(gradient, dtypes.FLOATS, "gradient")
    axis = rules.as_axis(axis, gradient, rank=max(gradient.ndim - index.ndim + 1, 0))
    table = gradient.like(rules.as_shape(_table_shape(gradient.shape, index.ndim, length, axis)))
    return result(table, **check_forward("index_select", gradient, table, index, axis).attributes)


@composite(_index_select_backward_rule, index="index")
def index_select_backward(gradient: Tensor, index: Tensor, length: int, axis: int = 0) -> Tensor:
    """The gradient of `index_select` from `length` entries. Repeats add in the order of `index`."""
    axis %= gradient.ndim - index.ndim + 1
    shape = _table_shape(gradient.shape, index.ndim, length, axis)
    return index_add(zeros(shape, gradient.dtype, gradient.device), index, gradient, axis)
