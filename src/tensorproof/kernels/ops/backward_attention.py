"""The gradient of attention, as an op of its own. The weights are computed again, not kept."""

import math

from tensorproof.kernels import dtypes
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.attention import _masked, _score_scale
from tensorproof.kernels.ops.backward import check_forward
from tensorproof.kernels.ops.creation import arange, full
from tensorproof.kernels.ops.elementwise import where
from tensorproof.kernels.ops.indexing import index_select
from tensorproof.kernels.ops.layout import reshape
from tensorproof.kernels.ops.linalg import matmul
from tensorproof.kernels.ops.softmax import softmax
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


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


def weights_and_score_gradient(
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
    weights, of_scores = weights_and_score_gradient(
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
