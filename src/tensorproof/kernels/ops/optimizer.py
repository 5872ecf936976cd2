"""The optimizer's step."""

import math
from collections.abc import Sequence

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.constants import as_scalar, constant
from tensorproof.kernels.declare import composite
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops.activations import tanh
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.elementwise import sqrt
from tensorproof.kernels.ops.scaling import nan_unless_finite
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Operand, Tensor, as_tensor


def _as_betas(betas: object) -> tuple[float, float]:
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise TypeError(f"`betas` must be two numbers, got {betas!r}")
    first, second = (rules.as_finite(beta, "betas", minimum=0) for beta in betas)
    if max(first, second) >= 1:
        raise ValueError(f"`betas` must be below 1, got {betas!r}")
    return first, second


def _adamw_rule(
    parameter: Spec,
    gradient: Spec,
    first: Spec,
    second: Spec,
    rate: Spec,
    step: Spec,
    gradient_scale: Spec | None,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> Result:
    rules.require_dtype(parameter, dtypes.FLOATS, "parameter")
    rules.require_same_dtype(parameter, gradient)
    rules.require_same_dtype(first, second)
    wide = dtypes.accumulator(parameter.dtype)
    if first.dtype is not wide:
        rules.require_same_dtype(parameter, first)
    for name, spec in (("gradient", gradient), ("first", first), ("second", second)):
        rules.require_shape(spec, parameter.shape, name)
    for name, scalar in (("rate", rate), ("step", step), ("gradient_scale", gradient_scale)):
        if scalar is not None:
            rules.require_dtype(scalar, dtypes.NUMERIC if name == "step" else dtypes.FLOATS, name)
            rules.require_shape(scalar, (), name)
    eps, decay = rules.as_finite(eps, "eps", minimum=0), rules.as_finite(decay, "decay", minimum=0)
    if max(eps, decay) > dtypes.largest_finite(wide):
        raise ValueError(f"`eps` or `decay` is too large for {parameter}, got {max(eps, decay):g}")
    outputs = (parameter.like(), first.like(), second.like())
    return result(*outputs, betas=_as_betas(betas), eps=eps, decay=decay)


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """`1 - beta ** step`, by way of tanh because the difference cancels in the first steps."""
    half = tanh(step * (-math.log(beta) / 2 if beta else math.inf))
    return 2 * half / (1 + half)


@composite(_adamw_rule)
def _adamw(
    parameter: Tensor,
    gradient: Tensor,
    first: Tensor,
    second: Tensor,
    rate: Tensor,
    step: Tensor,
    gradient_scale: Tensor | None,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = widen(gradient)
    rate, step = cast(rate, wide.dtype), cast(step, wide.dtype)
    if gradient_scale is not None:
        wide = wide * cast(gradient_scale, wide.dtype)
    beta1, beta2 = map(float, betas)
    mean = widen(first) * beta1 + wide * (1 - beta1)
    square = widen(second) * beta2 + wide * (1 - beta2) * wide
    spread = sqrt(nan_unless_finite(square)) / sqrt(_bias_correction(beta2, step)) + eps
    move = mean / spread * (rate / _bias_correction(beta1, step))
    moved = widen(parameter) * (1 - rate * decay) - move
    return cast(moved, parameter.dtype), cast(mean, first.dtype), cast(square, second.dtype)


def _as_tensor(value: Operand, name: str, dtype: DType, device: str) -> Tensor:
    if isinstance(value := as_tensor(value), Tensor):
        return value
    if as_scalar(value) is None:
        raise rules.not_a_tensor(value, name)
    least = {"rate": 0, "step": 1}.get(name, -math.inf)
    return constant(rules.as_finite(value, name, minimum=least), dtype, device)


def adamw(
    parameter: Tensor,
    gradient: Tensor,
    first: Tensor,
    second: Tensor,
    rate: Operand,
    step: Operand,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    decay: float = 0.0,
    gradient_scale: Operand | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of Adam with decoupled weight decay: the new parameter and its two moments.

    The moments `first` and `second` start as zeros, and may be float32 for a 16-bit parameter.
    `step` counts from 1. `gradient_scale` multiplies the gradient first, to clip it or to undo
    loss scaling. Give these two and `rate` as 0-d tensors, and one capture serves every step.
    """
    with rules.errors_of("adamw"):
        spec = rules.spec_of(parameter, "parameter")
        rules.require_dtype(spec, dtypes.FLOATS, "parameter")
        # Not the parameter's own dtype: bfloat16 cannot count past 256.
        place = (dtypes.accumulator(spec.dtype), spec.device)
        rate, step = _as_tensor(rate, "rate", *place), _as_tensor(step, "step", *place)
        if gradient_scale is not None:
            gradient_scale = _as_tensor(gradient_scale, "gradient_scale", *place)
    return _adamw(parameter, gradient, first, second, rate, step, gradient_scale, betas, eps, decay)
