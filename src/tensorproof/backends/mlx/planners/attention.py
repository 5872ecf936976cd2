"""Attention on MLX's fused op, in float32: its 16-bit forms round scores or partial sums."""

from functools import partial

import mlx.core as mx

from tensorproof.backends.mlx.arrays import GPU_FLOATS, Array
from tensorproof.backends.mlx.planners.indexing import checker
from tensorproof.backends.mlx.table import Lowering, StreamContext, copies_as, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call, Decline
from tensorproof.kernels.spec import Spec

_DECODING_WIDTHS = (64, 96, 128, 256)


def has_decoding_kernel(q: Spec, v: Spec) -> bool:
    """Metal's kernel for a few queries reads no hidden key, and gives zeros if all are hidden."""
    (_, heads, queries, width), (_, key_heads, keys, value_width) = q.shape, v.shape
    is_few = queries <= min(8, keys) and queries * heads // key_heads <= 32
    return is_few and width == value_width and width in _DECODING_WIDTHS


def _visible(live: Array | int, queries: int, keys: int, causal: bool) -> Array:
    """Which keys each query may see, of the `live` first ones."""
    if causal and queries > 1:
        live = live + mx.arange(1 - queries, 1)[:, None]
    return mx.arange(keys) < live


def _marked(q: Array, key: Array, reach: float) -> Array:
    """The queries, with NaN in those whose score against `key`, one for each head, may overflow.

    MLX takes a score of -inf for a hidden key, so a query with no other would give zeros.
    """
    grouped = mx.reshape(q, (*key.shape[:2], -1, q.shape[3]))
    terms = grouped * reach * key
    return mx.reshape(grouped + (terms - terms), q.shape)


@planner("attention", GPU_FLOATS)
def attention(call: Call, context: StreamContext) -> Lowering | Decline:
    specs = dict(zip(call.names, call.operands, strict=True))
    q, k, v = call.operands[:3]
    if call.attributes["window"] or call.attributes["softcap"] or "sinks" in call.names:
        return Decline("the kernels take no window, cap or sinks")
    if call.operands[2].dtype is not call.dtype:
        return Decline("the kernels take keys of the queries' dtype")
    if 0 in (q.size, k.size, v.size):
        return Decline("MLX's fused attention needs elements")
    if "mask" in specs and specs["mask"].dtype.is_float:
        return Decline("Metal's fused attention rescales an additive mask, which may overflow")

    queries, keys = q.shape[2], k.shape[2]
    causal, scale = call.attributes["causal"] and queries > 1, call.attributes["scale"]
    skips_hidden = context.is_gpu and has_decoding_kernel(q, v)
    is_plain = len(specs) == 3 and (not causal or queries <= keys)
    checked = checker(call, context, keys + 1) if "key_length" in specs else None
    once = context.pending.once
    if scale and not 2.0**-60 < abs(scale) < 2.0**60:
        return Decline(f"with a scale of {scale:g}, a score may overflow unseen on the way")
    # Twice what a term of a score can add up to, in base 2 as well.
    marked = context.fuse(partial(_marked, reach=4 * q.shape[3] * max(abs(scale), 1)))

    def limits(key_length: Array) -> tuple[Array, Array, Array]:
        """The visible keys, the live values, and the queries that see any key."""
        assert checked is not None
        live = mx.reshape(checked(key_length).astype(mx.int32), (-1, 1, 1, 1))
        visible = _visible(live, queries, keys, causal)
        return visible, mx.arange(keys)[:, None] < live, visible[..., :1]

    def compute(*operands: Array) -> Array:
        q, k, v = (x.astype(mx.float32) for x in operands[:3])
        attend = partial(
            mx.fast.scaled_dot_product_attention, scale=scale, force_fused=skips_hidden
        )
        if "mask" not in specs:
            # A query that sees any key sees the first, and one finite score is enough.
            q = marked(q, k[:, :, :1])
        if is_plain:
            return attend(q, k, v, mask="causal" if causal else None).astype(operands[0].dtype)

        if checked is None:
            visible = _visible(keys, queries, keys, causal)
            sees_any = visible[..., :1]
        else:
            lengths = operands[-1]
            purpose = (queries, keys, causal)
            visible, is_live, sees_any = once(lengths, purpose, partial(limits, lengths))
            # Elsewhere a hidden value is multiplied by zero, which would keep a NaN.
            v = v if skips_hidden else mx.where(is_live, v, 0)
        if "mask" in specs:
            sizes = mx.abs(k) if checked is None else mx.where(is_live, mx.abs(k), 0)
            q = marked(q, mx.max(sizes, 2, keepdims=True))
            visible = visible & operands[3]
            sees_any = mx.any(visible, -1, keepdims=True)
        mixed = attend(q, k, v, mask=visible)
        return (mixed if skips_hidden else mx.where(sees_any, mixed, 0)).astype(operands[0].dtype)

    copies = copies_as(dtypes.float32, q, k, v)
    if checked is not None and not skips_hidden:
        copies += (v.like(dtype=dtypes.float32),)
    if not (context.is_gpu and q.shape[3] == v.shape[3] in _DECODING_WIDTHS[:3]):
        copies += (q.like((*q.shape[:3], keys), dtypes.float32),)
    return Lowering(compute, "fast.attention", copies)
