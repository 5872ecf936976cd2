"""The gated delta rule and its gradients, token by token in float64, and their bounds.

Each column of a head's state evolves by itself: a token multiplies it by the matrix
`decay * (I - beta k k^T)`, and adds `beta v k`. That matrix does the same to the column's error,
whose length it multiplies by at most its own norm. So the bounds follow lengths. Bounds on the
elements would double with each token, even where the errors shrink.

The gradient of the state goes back through the same matrices, and is bounded in the same way.
"""

from collections.abc import Callable, Iterator
from functools import cache
from math import isqrt, sqrt

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Bounded, Growth, unit
from tensorproof.conformance.contracts.common.dtypes import Array, accumulator, name_of, wide
from tensorproof.lazy import cached_property

# `exp`, and the products and sums of one token.
_K = 16
# A kernel may expand the state over this many tokens, whose terms then cancel.
CHUNK = 64


def _length(x: Array, axis: int) -> Array:
    peak = np.abs(x).max(axis, keepdims=True, initial=0)
    scaled = x / np.where(peak > 0, peak, 1)
    return np.asarray(peak * np.sqrt((scaled * scaled).sum(axis, keepdims=True)))


def _dot(a: Array, b: Array) -> Array:
    return np.asarray((a * b).sum(-1, keepdims=True))


def _shifted(first: Array, rest: Array) -> Array:
    """For each token, the entry of the one before."""
    return np.concatenate([np.broadcast_to(first, (1, *rest.shape[1:])), rest])[:-1]


def _expanded(first: Array, lengths: Array, decay: Array, added: Array) -> Array:
    """The sum of the lengths of a recurrence's terms, written out over the last CHUNK tokens."""
    for _ in range(min(CHUNK, len(lengths))):
        lengths = decay * _shifted(first, lengths) + added
    return lengths


def _carried(fresh: Array, gain: Array, c: Growth) -> Array:
    """What is left at each token of the errors so far, which gather as the terms of a sum do."""
    totals, roots = fresh.copy(), fresh.copy()
    for t in range(1, len(fresh)):
        totals[t] += gain[t] * totals[t - 1]
        roots[t] = np.hypot(roots[t], gain[t] * roots[t - 1])
    terms = np.where(np.isfinite(totals) & (roots > 0), totals / roots, 1) ** 2
    return np.asarray(totals * (c(terms) / terms))


class _Forward:
    """Every array has time first: [time, batch, heads of v, rows, columns]."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        log_decay: Array,
        beta: Array,
        state: Array | None,
        scale: float | None,
    ) -> None:
        self.dtype, self.group = name_of(q), v.shape[1] // k.shape[1]
        self.time, self.width = k.shape[2:]
        self.scale = 1 / sqrt(max(self.width, 1)) if scale is None else scale
        self.q, self.k = (_by_time(x.repeat(self.group, 1)) for x in (q, k))
        self.v = _by_time(v)
        self.log_decay, self.beta = (_by_time(x[..., None]) for x in (log_decay, beta))
        self.decay = np.exp(self.log_decay)
        shape = (*v.shape[:2], self.width, v.shape[3])
        self.first = self.last = np.zeros(shape) if state is None else wide(state)

        # Tokens from one kept state to the next.
        self.stride = isqrt(self.time) + 1
        self.kept = [self.first]
        self.out, self.missed, self.lengths = (np.empty(self.v.shape) for _ in range(3))
        for t, _, after in self.run(0, self.time, self.first):
            self.last = after
            self.out[t] = self.scale * (self.q[t] @ self.last)
            self.lengths[t] = _length(self.last, -2)
            if (t + 1) % self.stride == 0:
                self.kept.append(self.last)
        self.q_length, self.k_length = abs(self.scale) * _length(self.q, -1), _length(self.k, -1)
        self.errors = cache(self._errors)

    def run(self, start: int, stop: int, state: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each token's number, and the state after its decay and after its correction."""
        for t in range(start, stop):
            decayed = self.decay[t] * state
            self.missed[t] = self.v[t] - self.k[t] @ decayed
            state = decayed + self.k[t].swapaxes(-1, -2) * (self.beta[t] * self.missed[t])
            yield t, decayed, state

    @cached_property
    def size(self) -> Array:
        added = self.k_length * np.abs(self.beta * self.missed)
        return _expanded(_length(self.first, -2), self.lengths, self.decay, added)

    @cached_property
    def decayed_size(self) -> Array:
        return np.asarray(self.decay * _shifted(_length(self.first, -2), self.size))

    @cached_property
    def overlap(self) -> Array:
        return np.asarray(self.beta * self.k_length**2)

    @cached_property
    def gain(self) -> Array:
        return np.asarray(self.decay * np.maximum(np.abs(1 - self.overlap), 1))

    def rounding(self, c: Growth, terms: int = 0) -> float:
        """The relative error of a sum over the key's features, a chunk, and `terms` more."""
        return float((c(self.width + min(self.time, CHUNK) + terms) + _K) * unit(self.dtype))

    def decay_rounding(self, c: Growth) -> Array:
        """The absolute error of a sum of log-decays is the relative error of its exponential."""
        sizes = np.minimum(np.abs(self.log_decay), 1000)
        return np.asarray(self.rounding(c) + c(min(self.time, CHUNK)) * unit(self.dtype) * sizes)

    def underflow(self, c: Growth, *others: Array) -> Array:
        """For each head. Any factor may multiply what a step lost."""
        lost = np.full(
            (*self.first.shape[:2], 1, 1), c.underflow(self.dtype) * (self.width + CHUNK)
        )
        of_state = np.abs(self.missed) + self.size + _length(self.first, -2)
        for factor in (self.k_length, self.k_length, self.beta, of_state, *others):
            lost = lost * (1 + np.abs(factor).max((0, -1), initial=0)[..., None])
        return lost

    def _errors(self, c: Growth) -> tuple[Array, Array]:
        """Of the state's columns, after each token's decay and after its correction."""
        rounding = self.rounding(c)
        of_decay = self.decay_rounding(c) * self.decayed_size + self.underflow(c)
        of_value = rounding * np.abs(self.beta * self.k_length * self.v)
        carried = _carried(of_decay * (1 + np.abs(self.overlap)) + of_value, self.gain, c)
        before = self.decay * _shifted(np.zeros(()), carried) + of_decay
        return before, carried + rounding * self.size


def _by_time(x: Array) -> Array:
    return np.moveaxis(wide(x), 2, 0)[..., None, :]


def _by_head(x: Array) -> Array:
    return np.moveaxis(x[..., 0, :], 0, 2)


def _bounded(f: _Forward, value: Array, dtype: str, error: Callable[[Growth], Array]) -> Bounded:
    """Under large gains even float64 overflows, and then nothing is known of the result."""
    is_lost = ~np.isfinite(value)
    if is_lost.any():
        is_lost &= all(np.isfinite(x).all() for x in (f.q, f.k, f.v, f.beta, f.first))
        is_lost &= not np.isnan(f.log_decay).any()

    def or_anything(c: Growth) -> Array:
        found = error(c)
        return np.where(is_lost | np.isnan(found), np.inf, found)

    return Bounded(np.where(is_lost, 0.0, value), dtype, or_anything)


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    state: Array | None = None,
    scale: float | None = None,
) -> tuple[Bounded, Bounded]:
    f = _Forward(q, k, v, log_decay, beta, state, scale)

    def of_out(c: Growth) -> Array:
        lost = f.underflow(c, f.q, np.full_like(f.beta, f.scale))
        return _by_head(f.q_length * f.errors(c)[1] + lost)

    def of_last(c: Growth) -> Array:
        return np.asarray(f.errors(c)[1][-1]) if f.time else np.zeros(())

    out = _bounded(f, _by_head(f.out), f.dtype, of_out)
    return out, _bounded(f, f.last, accumulator(f.dtype), of_last)


class _Backward:
    def __init__(self, f: _Forward, gradient: Array, of_last: Array | None) -> None:
        self.f, self.g = f, _by_time(gradient)
        self.of_last = pull = np.zeros(f.first.shape) if of_last is None else wide(of_last)
        self.of_q, self.of_k = np.empty(f.q.shape), np.empty(f.k.shape)
        self.of_correction, self.lengths = np.empty(f.v.shape), np.empty(f.v.shape)
        self.of_log_decay = np.empty(f.beta.shape)
        for start in reversed(range(0, f.time, f.stride)):
            steps = f.run(start, min(start + f.stride, f.time), f.kept[start // f.stride])
            for t, decayed, state in reversed(list(steps)):
                pull = pull + f.scale * f.q[t].swapaxes(-1, -2) * self.g[t]
                self.lengths[t], self.of_correction[t] = _length(pull, -2), f.k[t] @ pull
                of_v, correction = f.beta[t] * self.of_correction[t], f.beta[t] * f.missed[t]
                self.of_q[t] = f.scale * self.g[t] @ state.swapaxes(-1, -2)
                self.of_k[t] = correction @ pull.swapaxes(-1, -2) - of_v @ decayed.swapaxes(-1, -2)
                pull = pull - f.k[t].swapaxes(-1, -2) * of_v
                self.of_log_decay[t] = (pull * decayed).sum((-1, -2), keepdims=True)
                pull = f.decay[t] * pull
        self.of_first, self.of_v = pull, f.beta * self.of_correction
        self.errors = cache(self._errors)

    def _of_pull(self, c: Growth, lost: Array) -> tuple[Array, Array]:
        """The size and the error of the columns of the state's gradient, at each token."""
        f, first = self.f, _length(self.of_last, -2)

        def of_next(x: Array, at_the_end: float) -> Array:
            """In the order of the backward pass, for each token the entry of the one after."""
            return _shifted(np.asarray(at_the_end), x[::-1])

        decay, taken = of_next(f.decay, 1), of_next(f.k_length * np.abs(self.of_v), 0)
        added = decay * taken + (f.q_length * np.abs(self.g))[::-1]
        size = _expanded(first, self.lengths[::-1], decay, added)
        through = of_next(f.decay * f.decay_rounding(c) * (1 + np.abs(f.overlap)), 0)
        fresh = through * _shifted(first, size) + f.rounding(c) * size + lost
        return size[::-1], _carried(fresh, of_next(f.gain, 1), c)[::-1]

    def _errors(self, c: Growth) -> tuple[Array, ...]:
        f, g = self.f, np.abs(self.g)
        of_pull = self.lengths + np.abs(self.of_correction) + _length(self.of_last, -2)
        lost = f.underflow(c, f.q, np.full_like(f.beta, f.scale), g + of_pull)
        pull_size, of_pull = self._of_pull(c, lost)
        of_decayed, of_state = f.errors(c)
        # Each sum below runs over the value's features, and those for q and k over a group too.
        summing = f.rounding(c, f.v.shape[-1] * f.group)
        of_pull, of_decayed = of_pull + summing * pull_size, of_decayed + summing * f.decayed_size
        missed, correction = np.abs(f.missed), np.abs(self.of_correction)
        of_missed = f.k_length * of_decayed + summing * np.abs(f.v)
        of_correction = f.k_length * of_pull + lost

        of_q = abs(f.scale) * _dot(g, of_state + summing * f.size)
        of_k = np.abs(f.beta) * (
            _dot(of_pull, missed + of_missed)
            + _dot(pull_size, of_missed)
            + _dot(of_decayed, correction + of_correction)
            + _dot(f.decayed_size, of_correction)
        )
        of_beta = _dot(of_correction, missed + of_missed) + _dot(correction, of_missed)
        left = pull_size + f.k_length * np.abs(self.of_v)
        of_left = of_pull * (1 + np.abs(f.overlap))
        of_log_decay = _dot(of_left, f.decayed_size + of_decayed) + _dot(left, of_decayed)
        of_first = (f.decay * (of_left + f.decay_rounding(c) * left) + lost)[:1].sum(0)
        lost = lost * (1 + f.v.shape[-1])
        found = [self.by_key_head(x + lost) for x in (of_q, of_k)]
        found.append(_by_head(np.abs(f.beta) * of_correction + lost))
        found += [_by_head(x + lost)[..., 0] for x in (of_log_decay, of_beta)]
        return (*found, of_first)

    def by_key_head(self, x: Array) -> Array:
        (batch, heads, *rest), group = (x := _by_head(x)).shape, self.f.group
        return np.asarray(x.reshape(batch, heads // group, group, *rest).sum(2))


def delta_rule_backward(
    gradient: Array,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    state: Array | None = None,
    scale: float | None = None,
    state_gradient: Array | None = None,
) -> tuple[Bounded, ...]:
    f = _Forward(q, k, v, log_decay, beta, state, scale)
    b = _Backward(f, gradient, state_gradient)
    of_gates = (_by_head(x)[..., 0] for x in (b.of_log_decay, _dot(b.of_correction, f.missed)))
    found = (*map(b.by_key_head, (b.of_q, b.of_k)), _by_head(b.of_v), *of_gates, b.of_first)

    def bounded(n: int) -> Bounded:
        dtype = f.dtype if n < 3 else accumulator(f.dtype)
        return _bounded(f, found[n], dtype, lambda c: b.errors(c)[n])

    return tuple(map(bounded, range(len(found))))
