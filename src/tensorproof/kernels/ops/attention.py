"""Attention and rotary position embedding."""

import math

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.declare import composite
from tensorproof.kernels.op import Result, result
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.creation import arange, full
from tensorproof.kernels.ops.elementwise import where
from tensorproof.kernels.ops.indexing import index_select
from tensorproof.kernels.ops.layout import concat, reshape
from tensorproof.kernels.ops.linalg import matmul
from tensorproof.kernels.ops.scaling import nan_unless_finite, smallest_normal
from tensorproof.kernels.ops.softmax import softmax
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor


def _rope_rule(x: Spec, cos: Spec, sin: Spec, interleaved: bool) -> Result:
    rules.require_dtype(x, dtypes.FLOATS)
    rules.require_dtype(cos, dtypes.FLOATS, "cos")
    rules.require_same_dtype(cos, sin)
    rules.require_shape(sin, cos.shape, "sin")
    if x.ndim == 0 or cos.ndim == 0 or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(f"each angle turns two features, so {cos} does not fit {x}")
    rules.require_broadcasts_to(cos, x.shape[:-1] + cos.shape[-1:], "cos")
    return result(x.like(), interleaved=rules.as_flag(interleaved, "interleaved"))


@composite(_rope_rule)
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turn pairs of features by the angles whose cosines and sines are given.

    With `n` angles a row, feature `i` pairs with `i + n`, or `2i` with `2i + 1` if `interleaved`,
    and features from `2n` on pass through. The angles come as tables because a float32 product of
    position and frequency is too coarse for long contexts.
    """
    pairs = cos.shape[-1]
    wide = widen(x)
    cos, sin = cast(cos, wide.dtype), cast(sin, wide.dtype)
    if interleaved:
        a, b = wide[..., 0 : 2 * pairs : 2], wide[..., 1 : 2 * pairs : 2]
    else:
        a, b = wide[..., :pairs], wide[..., pairs : 2 * pairs]
    turned = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        woven = concat([half[..., None] for half in turned], -1)
        turned = [reshape(woven, (*x.shape[:-1], 2 * pairs))]
    return cast(concat([*turned, wide[..., 2 * pairs :]], -1), x.dtype)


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
