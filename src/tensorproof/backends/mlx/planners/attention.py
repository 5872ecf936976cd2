"""Attention on MLX's fused op, in float32: its 16-bit forms round scores or partial sums."""

from functools import partial

import mlx.core as mx

from tensorproof.backends.mlx.arrays import GPU_FLOATS, Array
from tensorproof.backends.mlx.planners.indexing import checker
from tensorproof.backends.mlx.table import Lowering, StreamContext, copies_as, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call, Decline
from tensorproof.kernels.ops.attention_blocks import blocks_pay
from tensorproof.kernels.spec import Spec

_DECODING_WIDTHS = (64, 96, 128, 256)


def has_decoding_kernel(q: Spec, v: Spec) -> bool:
    """Metal's kernel for a few queries reads no hidden key, and gives zeros if all are hidden."""
    (_, heads, queries, width), (_, key_heads, keys, value_width) = q.shape, v.shape
    is_few = queries <= min(8, keys) and queries * heads // key_heads <= 32
    return is_few and width == value_width and width in _DECODING_WIDTHS


def _visible(live: Array | int, queries: int, keys: int, causal: bool, window: int | None) -> Array:
    """Which keys each query may see, of the `live` first ones."""
    if causal and queries > 1:
        live = live + mx.arange(1 - queries, 1)[:, None]
    positions = mx.arange(keys)
    return (positions < live) & (positions >= live - window) if window else positions < live


def _in_range(sinks: Array) -> Array:
    """Metal takes logits to base 2, which must not overflow. No score comes near these ends."""
    sinks = sinks.astype(mx.float32)
    return mx.where(sinks < mx.inf, mx.maximum(mx.minimum(sinks, 2e38), -2e38), mx.nan)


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
    if 0 in (q.size, k.size, v.size):
        return Decline("MLX's fused attention needs elements")
    if "mask" in specs and specs["mask"].dtype.is_float:
        return Decline("Metal's fused attention rescales an additive mask, which may overflow")
    if call.attributes["softcap"]:
        return Decline("MLX's fused attention has no cap")

    queries, keys, window = q.shape[2], k.shape[2], call.attributes["window"]
    if blocks_pay(queries, keys, window):
        return Decline("MLX's fused attention has no window, so it gets a block at a time")
    causal, scale = call.attributes["causal"] and queries > 1, call.attributes["scale"]
    skips_hidden = context.is_gpu and has_decoding_kernel(q, v)
    checked = checker(call, context, keys + 1) if "key_length" in specs else None
    has_dead_keys = checked is not None or window is not None
    is_plain = not has_dead_keys and "mask" not in specs and (not causal or queries <= keys)
    once = context.pending.once
    if scale and not 2.0**-60 < abs(scale) < 2.0**60:
        return Decline(f"with a scale of {scale:g}, a score may overflow unseen on the way")
    # Twice what a term of a score can add up to, in base 2 as well.
    marked = context.fuse(partial(_marked, reach=4 * q.shape[3] * max(abs(scale), 1)))
    in_range = context.fuse(_in_range)

    def limits(key_length: Array | None) -> tuple[Array, Array, Array]:
        """The visible keys, the live values, and the queries that see any key."""
        live: Array | int = keys
        if checked is not None and key_length is not None:
            live = mx.reshape(checked(key_length).astype(mx.int32), (-1, 1, 1, 1))
        visible, positions = _visible(live, queries, keys, causal, window), mx.arange(keys)[:, None]
        if window is None:
            return visible, positions < live, visible[..., :1]
        is_live = (positions < live) & (positions > live - (queries + window))
        return visible, is_live, mx.any(visible, -1, keepdims=True)

    def compute(*operands: Array) -> Array:
        named = dict(zip(call.names, operands, strict=True))
        mask, lengths, sinks = map(named.get, ("mask", "key_length", "sinks"))
        q, k, v = (x.astype(mx.float32) for x in operands[:3])
        attend = partial(
            mx.fast.scaled_dot_product_attention,
            scale=scale,
            sinks=None if sinks is None else in_range(sinks),
            force_fused=skips_hidden,
        )
        # Then a query that sees any key sees the first, and one finite score is enough.
        sees_first = mask is None and window is None
        if sees_first:
            q = marked(q, k[:, :, :1])
        if is_plain:
            return attend(q, k, v, mask="causal" if causal else None).astype(operands[0].dtype)

        if lengths is None:
            visible, is_live, sees_any = limits(None)
        else:
            purpose = (queries, keys, causal, window)
            visible, is_live, sees_any = once(lengths, purpose, partial(limits, lengths))
        if has_dead_keys and not skips_hidden:
            # Elsewhere a hidden value is multiplied by zero, which would keep a NaN.
            v = mx.where(is_live, v, 0)
        if not sees_first:
            sizes = mx.where(is_live, mx.abs(k), 0) if has_dead_keys else mx.abs(k)
            q = marked(q, mx.max(sizes, 2, keepdims=True))
        if mask is not None:
            visible = visible & mask
            sees_any = mx.any(visible, -1, keepdims=True)
        mixed = attend(q, k, v, mask=visible)
        return (mixed if skips_hidden else mx.where(sees_any, mixed, 0)).astype(operands[0].dtype)

    copies = copies_as(dtypes.float32, q, k, v)
    if has_dead_keys and not skips_hidden:
        copies += (v.like(dtype=dtypes.float32),)
    if not (context.is_gpu and q.shape[3] == v.shape[3] in _DECODING_WIDTHS[:3]):
        copies += (q.like((*q.shape[:3], keys), dtypes.float32),)
    return Lowering(compute, "fast.attention", copies)
