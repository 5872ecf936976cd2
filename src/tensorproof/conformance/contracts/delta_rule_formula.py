"""The gated delta rule in plain steps, a token at a time."""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from tensorproof.conformance.contracts.common import plain
from tensorproof.conformance.contracts.common.intervals import Interval, pulled_back


def _part(whole: Interval, start: int, stop: int) -> Interval:
    time = whole.shape[3]
    return whole.view(lambda x: x[:, :, :, start:stop], lambda g: _placed(g, start, time))


def _placed(part: Interval, start: int, time: int) -> Interval:
    stop = start + part.shape[3]
    margins = [(0, 0)] * 3 + [(start, time - stop), (0, 0)]
    return part.view(lambda x: np.pad(x, margins), lambda g: _part(g, start, stop))


def _tokens(x: Interval) -> list[Interval]:
    """By halves, so that the gradients of the tokens do not meet in one long sum."""
    if (time := x.shape[3]) < 2:
        return [x] * time
    return _tokens(_part(x, 0, time // 2)) + _tokens(_part(x, time // 2, time))


def _joined(tokens: Sequence[Interval]) -> Interval:
    if (time := len(tokens)) == 1:
        return tokens[0]
    first, second = _joined(tokens[: time // 2]), _joined(tokens[time // 2 :])
    return _placed(first, 0, time).joined(_placed(second, time // 2, time))


def _zero_state(k: Interval, v: Interval) -> Interval:
    return k.constant(np.zeros((*v.shape[:2], k.shape[3], v.shape[3])))


def plain_delta_rule(
    q: Interval,
    k: Interval,
    v: Interval,
    log_decay: Interval,
    beta: Interval,
    state: Interval | None = None,
    scale: float | None = None,
) -> list[Interval]:
    (batch, key_heads, time, width), state = k.shape, state or _zero_state(k, v)
    if not time:
        return [v, state]
    shared, heads = (batch, key_heads, 1), (batch, key_heads, v.shape[1] // key_heads)
    q = q * (1 / sqrt(max(width, 1)) if scale is None else scale)
    operands = [x.reshape((*shared, time, width)) for x in (q, k)]
    operands.append(v.reshape((*heads, time, v.shape[3])))
    operands += [x.reshape((*heads, time, 1)) for x in (plain.exp(log_decay), beta)]
    memory, outs = state.reshape((*heads, width, v.shape[3])), []
    for query, key, value, decay, rate in zip(*map(_tokens, operands), strict=True):
        memory = memory * decay
        memory = memory + key.swapaxes(3, 4) @ ((value - key @ memory) * rate)
        outs.append(query @ memory)
    return [_joined(outs).reshape(v.shape), memory.reshape(state.shape)]


def plain_delta_rule_backward(
    gradient: Interval,
    q: Interval,
    k: Interval,
    v: Interval,
    log_decay: Interval,
    beta: Interval,
    state: Interval | None = None,
    scale: float | None = None,
    state_gradient: Interval | None = None,
) -> list[Interval]:
    operands = (q, k, v, log_decay, beta, state or _zero_state(k, v))
    out, last = plain_delta_rule(*operands, scale)
    sources = [(out, lambda g: gradient)]
    if state_gradient is not None:
        sources.append((last, lambda g: state_gradient))
    both = gradient.through(*sources)
    return pulled_back(both, gradient, operands)
