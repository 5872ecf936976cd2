"""Scaled dot-product attention. Its gradient computes the weights again, and does not keep them."""

import math
from typing import Any

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    check_forward,
    gradient_of,
)
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import arange, full
from tensorproof.kernels.ops.elementwise import where
from tensorproof.kernels.ops.indexing import index_select
from tensorproof.kernels.ops.layout import reshape
from tensorproof.kernels.ops.linalg import matmul
from tensorproof.kernels.ops.scaling import nan_unless_finite, smallest_normal
from tensorproof.kernels.ops.softmax import softmax
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _score_scale(scale: float | None, width: int) -> float:
    return 1 / math.sqrt(max(width, 1)) if scale is None else rules.as_finite(scale, "scale")


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """A score that overflowed to -inf would pass for a hidden key, so it becomes NaN."""
    if mask is None:
        return nan_unless_finite(scores)
    if not mask.dtype.is_float:
        return where(mask, nan_unless_finite(scores), -math.inf)
    bias = cast(mask, scores.dtype)
    hides = bias == -math.inf
    return nan_unless_finite(scores + where(hides, 0, bias)) + where(hides, bias, 0)


def _attention_rule(
    q: Spec,
    k: Spec,
    v: Spec,
    causal: bool,
    mask: Spec | None,
    scale: float | None,
    key_length: Spec | None,
) -> Result:
    rules.require_same_dtype(q, k, v)
    rules.require_dtype(q, dtypes.FLOATS, "q")
    got = f"got {q}, {k} and {v}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"q, k and v must be [batch, heads, time, width], {got}")
    batch, heads, queries, width = q.shape
    if k.shape[:3] != v.shape[:3] or k.shape[0] != batch or k.shape[3] != width:
        raise ValueError(f"k must match q in batch and width, and v in all but width; {got}")
    if k.shape[1] == 0 or heads % k.shape[1]:
        raise ValueError(f"the heads of q must be a multiple of those of k and v, {got}")
    if mask is not None:
        rules.require_dtype(mask, dtypes.BOOL + dtypes.FLOATS, "mask")
        rules.require_broadcasts_to(mask, (batch, heads, queries, k.shape[2]), "mask")
    if key_length is not None:
        rules.require_dtype(key_length, dtypes.INTEGERS, "key_length")
        rules.require_shape(key_length, (batch,), "key_length")
    scale = _score_scale(scale, width)
    wide = dtypes.accumulator(q.dtype)
    if abs(scale) > dtypes.largest_finite(wide):
        raise ValueError(f"`scale` is too large for the scores of {q}, got {scale:g}")
    if 0 < abs(scale) < smallest_normal(wide):
        raise ValueError(f"`scale` is too small for the scores of {q}, got {scale:g}")
    return result(
        q.like((batch, heads, queries, v.shape[3])),
        causal=rules.as_flag(causal, "causal"),
        scale=scale,
    )


@composite(_attention_rule, index="key_length")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    key_length: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT + mask) @ v` on `[batch, heads, time, width]`.

    `k` and `v` may have fewer heads, each shared by a group of `q`'s. A bool `mask` is True where
    a query may look. `key_length` holds the number of live keys in each batch row, and nothing
    past it matters. `causal` aligns the last query with the last live key. A query that sees no
    key gives zeros. `scale` defaults to `1 / sqrt(width)`.
    """
    batch, heads, queries, width = q.shape
    _, key_heads, keys, value_width = v.shape
    grouped = (batch, key_heads, heads // key_heads * queries)
    wide = dtypes.accumulator(q.dtype)
    products = matmul(reshape(q, (*grouped, width)), k.mT, wide)
    scores = reshape(products, (batch, heads, queries, keys)) * _score_scale(scale, width)
    scores = _masked(scores, mask)

    positions = arange(keys, device=q.device)
    if key_length is None:
        live = full((), keys, device=q.device)
    else:
        # Selecting, unlike casting, refuses a length that is out of range.
        live = index_select(arange(keys + 1, device=q.device), key_length)[:, None, None, None]
        v = where(positions[:, None] < live, v, 0)
    if causal:
        live = live + arange(1 - queries, 1, device=q.device)[:, None]
    if causal or key_length is not None:
        scores = where(positions < live, scores, -math.inf)

    mixed = matmul(reshape(softmax(scores), (*grouped, keys)), v, q.dtype)
    return reshape(mixed, (batch, heads, queries, value_width))


@gradient_of("attention")
def _attention_gradient(forward: Forward, *arguments: Any) -> Pullbacks:
    return {
        ("q", "k", "v"): lambda g: attention_backward(g, *arguments),
        "mask": lambda g: _weights_and_score_gradient(g, *arguments)[1],
    }


def _by_key_head(x: Tensor, k: Tensor) -> Tensor:
    """The queries of all the heads that share a head of `k`, end to end."""
    batch, heads, queries, width = x.shape
    return reshape(x, (batch, k.shape[1], heads // k.shape[1] * queries, width))


def _products(rows: Tensor, columns: Tensor) -> Tensor:
    """`rows @ columns.mT` as `[batch, heads, queries, keys]`, in the accumulator's dtype."""
    grouped = matmul(_by_key_head(rows, columns), columns.mT, dtypes.accumulator(rows.dtype))
    return reshape(grouped, (*rows.shape[:3], columns.shape[2]))


def _live_keys(k: Tensor, key_length: Tensor | None) -> Tensor:
    if key_length is None:
        return full((), k.shape[2], device=k.device)
    return index_select(arange(k.shape[2] + 1, device=k.device), key_length)[:, None, None, None]


def _without_dead_keys(x: Tensor, key_length: Tensor | None) -> Tensor:
    if key_length is None:
        return x
    return where(arange(x.shape[2], device=x.device)[:, None] < _live_keys(x, key_length), x, 0)


def _weights_and_score_gradient(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
    key_length: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Both are `[batch, heads, queries, keys]`. The second is also a float mask's gradient."""
    scores = _masked(_products(q, k) * _score_scale(scale, q.shape[3]), mask)
    if causal or key_length is not None:
        horizon = _live_keys(k, key_length)
        if causal:
            horizon = horizon - arange(q.shape[2], device=q.device)[::-1, None]
        scores = where(arange(k.shape[2], device=q.device) < horizon, scores, -math.inf)
    weights = softmax(scores)
    pull = _products(gradient, _without_dead_keys(v, key_length))
    return weights, weights * (pull - reductions.sum(weights * pull, -1, keepdims=True))


def _attention_backward_rule(gradient: Spec, q: Spec, k: Spec, v: Spec, *others: object) -> Result:
    verdict = check_forward("attention", gradient, q, k, v, *others)
    return result(q.like(), k.like(), v.like(), **verdict.attributes)


@composite(_attention_backward_rule, index="key_length")
def attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    key_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `attention` for `q`, `k` and `v`. Keys past `key_length` get zeros."""
    weights, of_scores = _weights_and_score_gradient(
        gradient, q, k, v, causal, mask, scale, key_length
    )
    of_products = _by_key_head(of_scores * _score_scale(scale, q.shape[3]), k)
    of_q = matmul(of_products, _without_dead_keys(k, key_length), q.dtype)
    of_k = matmul(of_products.mT, _by_key_head(q, k), q.dtype)
    of_v = matmul(_by_key_head(weights, k).mT, _by_key_head(gradient, k), q.dtype)
    return (
        reshape(of_q, q.shape),
        _without_dead_keys(of_k, key_length),
        _without_dead_keys(of_v, key_length),
    )
