"""The short causal convolution that stands before a recurrent layer."""

from functools import reduce
from operator import add

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import Forward, Pullbacks, check_forward, gradient_of
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.creation import zeros, zeros_like
from tensorproof.kernels.ops.layout import concat, contiguous
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _rule(x: Spec, weight: Spec, state: Spec | None) -> Result:
    rules.require_dtype(x, dtypes.FLOATS)
    rules.require_dtype(weight, dtypes.FLOATS, "weight")
    if x.ndim != 3:
        raise ValueError(f"x must be [batch, time, channels], got {x}")
    batch, _, channels = x.shape
    if weight.ndim != 2 or weight.shape[0] != channels or weight.shape[1] == 0:
        raise ValueError(f"`weight` must be [{channels}, taps], with a tap or more, got {weight}")
    kept = x.like((batch, weight.shape[1] - 1, channels))
    if state is not None:
        rules.require_same_dtype(x, state)
        rules.require_shape(state, kept.shape, "state")
    return result(x.like(), kept)


def _after_state(x: Tensor, taps: int, state: Tensor | None) -> Tensor:
    if state is None:
        state = zeros((x.shape[0], taps - 1, x.shape[2]), x.dtype, x.device)
    return concat([state, x], 1)


@composite(_rule)
def causal_conv1d(x: Tensor, weight: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Convolve each channel of `x [batch, time, channels]` with its row of `weight`, over time.

    `weight` is `[channels, taps]`, of any float dtype, and its last tap meets the present token.
    `state` holds the `taps - 1` tokens before `x`, which are zeros by default. Returns the result,
    and the state for the tokens that follow.
    """
    time, taps = x.shape[1], weight.shape[1]
    tokens = _after_state(x, taps, state)
    wide = widen(tokens)
    weight = contiguous(cast(weight, wide.dtype).T)
    y = reduce(add, (wide[:, tap : tap + time] * weight[tap] for tap in range(taps)))
    return cast(y, x.dtype), contiguous(tokens[:, time:])


@gradient_of("causal_conv1d")
def _gradient(forward: Forward, x: Tensor, weight: Tensor, state: Tensor | None) -> Pullbacks:
    def pullback(cotangents: list[Tensor | None]) -> tuple[Tensor, Tensor, Tensor]:
        of_y, of_kept = cotangents
        of_x, of_weight, of_state = causal_conv1d_backward(
            zeros_like(x) if of_y is None else of_y, x, weight, state
        )
        if of_kept is None:
            return of_x, of_weight, of_state
        copied, before = concat([zeros_like(x), of_kept], 1), of_state.shape[1]
        return of_x + copied[:, before:], of_weight, of_state + copied[:, :before]

    return {("x", "weight", "state"): pullback}


def _backward_rule(gradient: Spec, x: Spec, weight: Spec, state: Spec | None) -> Result:
    _, kept = check_forward("causal_conv1d", gradient, x, weight, state).outputs
    return result(x.like(), weight.like(dtype=dtypes.accumulator(x.dtype)), kept)


@composite(_backward_rule)
def causal_conv1d_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `causal_conv1d` for `x`, the weight in the accumulator, and the state."""
    (batch, time, channels), taps = x.shape, weight.shape[1]
    gradient, tokens = widen(gradient), widen(_after_state(x, taps, state))
    weight = contiguous(cast(weight, gradient.dtype).T)
    margin = zeros((batch, taps - 1, channels), gradient.dtype, x.device)
    padded, length = concat([margin, gradient, margin], 1), tokens.shape[1]
    shares = (padded[:, n : n + length] * weight[taps - 1 - n] for n in range(taps))
    of_tokens = cast(reduce(add, shares), x.dtype)
    of_taps = [
        reductions.sum(gradient * tokens[:, tap : tap + time], (0, 1))[:, None]
        for tap in range(taps)
    ]
    of_x, of_state = of_tokens[:, taps - 1 :], of_tokens[:, : taps - 1]
    return contiguous(of_x), concat(of_taps, 1), contiguous(of_state)
