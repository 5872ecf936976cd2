"""RMSNorm and LayerNorm. Each computes in float32 or wider and rounds once."""

import math

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    check_forward,
    gradient_of,
)
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, Rule, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.elementwise import clip, rsqrt, where
from tensorproof.kernels.ops.scaling import last_exponent, smallest_normal
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _standardised(x: Tensor, eps: float, *, centred: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A norm's rows before its weight, and their inverse sigma as a numerator and a divisor.

    Each row is divided by what brings its squares into range. For an ordinary row that is 1.
    """
    rows = widen(x)
    if centred:
        rows = rows - reductions.mean(rows, -1, keepdims=True)
    level = 2.0 ** (last_exponent(rows.dtype) // 3)
    peak = (reductions.max if rows.size else reductions.sum)(abs(rows), -1, keepdims=True)
    # Beside any ordinary eps, the squares that underflow do not count.
    least = 1.0 if eps >= level**-2 else max(math.sqrt(eps), smallest_normal(rows.dtype))
    # An infinite element leaves the others 0, but an infinite deviation has overflowed.
    most = None if centred else dtypes.largest_finite(rows.dtype) / level
    divisor = clip(peak * (1 / level), least, most)
    rows, shrink = rows / divisor, least / divisor
    squares = reductions.mean(rows * rows, -1, keepdims=True)
    scale = rsqrt(squares + shrink * (eps / least / least) * shrink)
    return rows * scale, scale, divisor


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
    unit, _, _ = _standardised(x, eps, centred=centred)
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


@gradient_of("rms_norm")
def _rms_norm_gradient(forward: Forward, x: Tensor, weight: Tensor | None, eps: float) -> Pullbacks:
    return {("x", "weight"): lambda g: rms_norm_backward(g, x, weight, eps)}


@gradient_of("layer_norm")
def _layer_norm_gradient(
    forward: Forward, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Pullbacks:
    return {("x", "weight", "bias"): lambda g: layer_norm_backward(g, x, weight, eps)}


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
    unit, scale, divisor = _standardised(x, eps, centred=centred)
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
