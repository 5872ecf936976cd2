"""The gated delta rule: linear attention whose state is corrected, and not only added to."""

import math
from typing import Any

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import Forward, Pullbacks, check_forward, gradient_of
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import delta_chunks
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.creation import zeros, zeros_like
from tensorproof.kernels.ops.scaling import smallest_normal
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _scale(scale: float | None, width: int) -> float:
    return 1 / math.sqrt(max(width, 1)) if scale is None else rules.as_finite(scale, "scale")


def _require_state(given: Spec | None, wanted: Spec, name: str) -> None:
    if given is not None:
        if given.dtype is not wanted.dtype:
            raise TypeError(f"`{name}` must be {wanted.dtype}, the accumulator, got {given}")
        rules.require_shape(given, wanted.shape, name)


def _rule(
    q: Spec, k: Spec, v: Spec, log_decay: Spec, beta: Spec, state: Spec | None, scale: float | None
) -> Result:
    rules.require_same_dtype(q, k, v)
    rules.require_dtype(q, dtypes.FLOATS, "q")
    got = f"got {q}, {k} and {v}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"q, k and v must be [batch, heads, time, width], {got}")
    batch, key_heads, time, width = k.shape
    if q.shape != k.shape or (v.shape[0], v.shape[2]) != (batch, time):
        raise ValueError(f"k must have the shape of q, and v their batch and time; {got}")
    if key_heads == 0 or v.shape[1] % key_heads:
        raise ValueError(f"the heads of v must be a multiple of those of q and k, {got}")
    for name, gate in (("log_decay", log_decay), ("beta", beta)):
        rules.require_dtype(gate, dtypes.FLOATS, name)
        rules.require_shape(gate, v.shape[:3], name)
    wide = dtypes.accumulator(q.dtype)
    final = v.like((batch, v.shape[1], width, v.shape[3]), wide)
    _require_state(state, final, "state")
    scale = _scale(scale, width)
    if scale and not smallest_normal(wide) <= abs(scale) <= dtypes.largest_finite(wide):
        raise ValueError(f"`scale` is outside the normal range of {wide}, got {scale:g}")
    return result(v.like(), final, scale=scale)


def _widened(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> delta_chunks.Operands:
    wide = dtypes.accumulator(q.dtype)
    if state is None:
        state = zeros((*v.shape[:2], k.shape[3], v.shape[3]), wide, q.device)
    return delta_chunks.Operands(*(cast(x, wide) for x in (q, k, v, log_decay, beta, state)))


@composite(_rule)
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Linear attention on `[batch, heads, time, width]`. Returns the result and the last state.

    For each token in turn, a head's state `S [key width, value width]` is multiplied by
    `exp(log_decay)` and gains `outer(k, beta * (v - k @ S))`, and the result is `scale * q @ S`.
    `q` and `k` may have fewer heads, each shared by a group of `v`'s. `log_decay` and `beta` are
    `[batch, heads, time]`, of any float dtype. `state` is float32, or float64 under float64, and
    zeros by default. `scale` defaults to `1 / sqrt(key width)`.
    """
    out, final = delta_chunks.forward(_widened(q, k, v, log_decay, beta, state))
    return cast(out * _scale(scale, q.shape[3]), q.dtype), final


@gradient_of("gated_delta_rule")
def _gradient(forward: Forward, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Pullbacks:
    def pullback(cotangents: list[Tensor | None]) -> tuple[Tensor, ...]:
        of_out, of_final = cotangents
        of_out = zeros_like(v) if of_out is None else of_out
        return gated_delta_rule_backward(of_out, q, k, v, *others, state_gradient=of_final)

    return {("q", "k", "v", "log_decay", "beta", "state"): pullback}


def _backward_rule(gradient: Spec, q: Spec, k: Spec, v: Spec, *others: Any) -> Result:
    *arguments, state_gradient = others
    verdict = check_forward("gated_delta_rule", gradient, q, k, v, *arguments)
    state = verdict.outputs[1]
    _require_state(state_gradient, state, "state_gradient")
    gate = state.like(v.shape[:3])
    return result(q.like(), k.like(), v.like(), gate, gate, state, **verdict.attributes)


@composite(_backward_rule)
def gated_delta_rule_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    *,
    state_gradient: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of `gated_delta_rule` for its six operands, the last three in the accumulator.

    `state_gradient` is that of the last state. The states are computed again, and only one in each
    chunk of tokens is kept.
    """
    operands = _widened(q, k, v, log_decay, beta, state)
    of_final = zeros_like(operands.state) if state_gradient is None else state_gradient
    found = delta_chunks.backward(operands, widen(gradient) * _scale(scale, q.shape[3]), of_final)
    return *(cast(x, q.dtype) for x in found[:3]), *found[3:]
