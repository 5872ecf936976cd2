"""The gated delta rule in matrix products, a chunk of tokens at a time, for its op's body.

Token `i` adds `outer(k_i, d_i)` to the state. Within a chunk its correction `d_i` depends on the
earlier ones through a unit triangular system, and only the state passes from chunk to chunk.
"""

from typing import NamedTuple

from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import arange, zeros, zeros_like
from tensorproof.kernels.ops.elementwise import exp, where
from tensorproof.kernels.ops.layout import concat, contiguous, reshape
from tensorproof.kernels.tensor import Tensor

CHUNK = 64


class Operands(NamedTuple):
    """All in the accumulator. Their gradients have the same form."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor
    state: Tensor


class _Chunks:
    """What does not depend on the state, as [batch, key heads, group, chunks, tokens, ...]."""

    def __init__(self, x: Operands) -> None:
        batch, self._key_heads, self._time, _ = x.k.shape
        self.count = -(-self._time // CHUNK)
        self.length = -(-self._time // self.count)
        self.q, self.k, self.v = map(self.cut, (x.q, x.k, x.v))
        log_decay, self.beta = self.cut(x.log_decay[..., None]), self.cut(x.beta[..., None])
        self.state_shape = (batch, *self.v.shape[1:3], *x.state.shape[2:])

        self.columns = arange(self.length, device=x.k.device)
        self.rows = self.columns[:, None]
        is_earlier = self.columns < self.rows
        # Each span is summed by itself. A difference of two running sums would lose a small
        # log-decay after a large one, and be NaN after -inf.
        spans = reductions.cumsum(where(is_earlier, log_decay, 0), -2)
        self.between = where(self.columns <= self.rows, exp(spans), 0)
        self.before = where(is_earlier, self.between, 0)
        self.since_start = exp(reductions.cumsum(log_decay, -2))
        self.until_end = self.between[..., -1, :, None]
        self.across = self.since_start[..., -1:, :]

        self.scores = (self.q @ self.k.mT) * self.between
        self.overlaps = (self.k @ self.k.mT) * self.before
        self.solver = self._inverse(self.beta * self.overlaps)

    def cut(self, x: Tensor) -> Tensor:
        """From [batch, heads, time, width]. A token of zeros leaves the state as it is."""
        batch, heads, time, width = x.shape
        if spare := self.count * self.length - time:
            x = concat([x, zeros((batch, heads, spare, width), x.dtype, x.device)], 2)
        group = heads // self._key_heads
        return reshape(x, (batch, self._key_heads, group, self.count, self.length, width))

    def joined(self, x: Tensor) -> Tensor:
        batch, key_heads, group, count, length, width = x.shape
        whole = reshape(x, (batch, key_heads * group, count * length, width))
        return contiguous(whole[:, :, : self._time])

    def _inverse(self, lower: Tensor) -> Tensor:
        """Of the identity plus `lower`, from diagonal blocks that double in size.

        A series in the powers of `lower` would cancel ruinously where keys repeat.
        """
        apart = self.rows ^ self.columns
        inverse = cast(apart == 0, lower.dtype) - where(apart == 1, lower, 0)
        for level in range(1, (self.length - 1).bit_length()):
            inverse = inverse - inverse @ where(apart >> level == 1, lower, 0) @ inverse
        return inverse

    def scan(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state before each chunk, each token's correction, and the last state."""
        state, written = reshape(state, self.state_shape), (self.k * self.until_end).mT
        states, corrections = [], []
        for n in range(self.count):
            at = (..., n, slice(None), slice(None))
            missed = self.v[at] - self.since_start[at] * (self.k[at] @ state)
            states.append(state)
            corrections.append(self.solver[at] @ (self.beta[at] * missed))
            state = self.across[at] * state + written[at] @ corrections[-1]
        return _stacked(states), _stacked(corrections), state


def _stacked(parts: list[Tensor]) -> Tensor:
    chunks = [part[..., None, :, :] for part in parts]
    return chunks[0] if len(chunks) == 1 else concat(chunks, -3)


def _row_sums(x: Tensor) -> Tensor:
    return reductions.sum(x, -1, keepdims=True)


def _one_step(x: Operands) -> tuple[Tensor, Tensor]:
    (batch, key_heads, _, width), value_width = x.k.shape, x.v.shape[3]
    heads = (batch, key_heads, x.v.shape[1] // key_heads)
    q, k = x.q[:, :, None], x.k[:, :, None]
    log_decay, beta = (reshape(gate, (*heads, 1, 1)) for gate in (x.log_decay, x.beta))
    state = reshape(x.state, (*heads, width, value_width)) * exp(log_decay)
    state = state + k.mT * (beta * (reshape(x.v, (*heads, 1, value_width)) - k @ state))
    return reshape(q @ state, x.v.shape), reshape(state, x.state.shape)


def forward(x: Operands) -> tuple[Tensor, Tensor]:
    """The result before its scale, and the last state."""
    if not (x.v.size and x.k.size):
        return zeros_like(x.v), contiguous(x.state)
    if x.v.shape[2] == 1:
        return _one_step(x)
    c = _Chunks(x)
    states, corrections, final = c.scan(x.state)
    out = c.since_start * (c.q @ states) + c.scores @ corrections
    return c.joined(out), reshape(final, x.state.shape)


def _scan_back(c: _Chunks, of_out: Tensor, of_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients for the state after each chunk, each correction, and the first state."""
    of_state, written = reshape(of_state, c.state_shape), c.k * c.until_end
    from_scores, from_reads = c.scores.mT @ of_out, c.since_start * of_out
    of_states, of_corrections = [], []
    for n in reversed(range(c.count)):
        at = (..., n, slice(None), slice(None))
        of_states.append(of_state)
        of_corrections.append(c.solver[at].mT @ (from_scores[at] + written[at] @ of_state))
        of_missed = c.since_start[at] * (c.beta[at] * of_corrections[-1])
        of_state = c.across[at] * of_state + c.q[at].mT @ from_reads[at] - c.k[at].mT @ of_missed
    return _stacked(of_states[::-1]), _stacked(of_corrections[::-1]), of_state


def backward(x: Operands, of_out: Tensor, of_final: Tensor) -> Operands:
    """`of_out` is the gradient of the result before its scale."""
    if not (x.v.size and x.k.size):
        return Operands(*map(zeros_like, x))._replace(state=contiguous(of_final))
    c = _Chunks(x)
    of_out = c.cut(of_out)
    states, corrections, _ = c.scan(x.state)
    of_states, of_corrections, of_first = _scan_back(c, of_out, of_final)
    of_v = c.beta * of_corrections
    missed = c.v - c.since_start * (c.k @ states) - c.overlaps @ corrections

    of_scores, of_overlaps = of_out @ corrections.mT, -(of_v @ corrections.mT)
    of_qk, of_kk = of_scores * c.between, of_overlaps * c.before
    q_by_start = c.since_start * (of_out @ states.mT)
    k_by_start = c.since_start * (of_v @ states.mT)
    k_by_end = c.until_end * (corrections @ of_states.mT)
    of_q = q_by_start + of_qk @ c.k
    of_k = of_qk.mT @ c.q + (of_kk + of_kk.mT) @ c.k - k_by_start + k_by_end

    # A token's log-decay gets each term that passes through it: from the start or an earlier
    # token, to the end or a token that is not earlier. So nothing is added to be taken out again.
    earlier = cast(c.rows < c.columns, of_v.dtype)
    into_tokens = (of_scores * c.scores + of_overlaps * c.overlaps) @ earlier
    into_tokens = into_tokens + _row_sums(c.q * q_by_start - c.k * k_by_start)
    into_end = _row_sums(c.k * k_by_end).mT @ earlier
    into_end = into_end + c.across * reductions.sum(
        _row_sums(states * of_states), -2, keepdims=True
    )
    of_log_decay = _row_sums(where(c.columns <= c.rows, into_tokens, 0).mT) + into_end.mT

    return Operands(
        c.joined(reductions.sum(of_q, 2, keepdims=True)),
        c.joined(reductions.sum(of_k, 2, keepdims=True)),
        c.joined(of_v),
        c.joined(of_log_decay)[..., 0],
        c.joined(_row_sums(of_corrections * missed))[..., 0],
        reshape(of_first, x.state.shape),
    )
