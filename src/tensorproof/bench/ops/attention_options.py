"""The benchmark's attention with a window, a cap or sinks."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.ops.workloads import Array, Operand, Workload, log_softmax


def with_options(
    plain: Workload,
    *,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
) -> Workload:
    """`plain` is an attention. If `causal`, it has one query, or as many as keys.

    PyTorch's fused call takes a window as a mask, or for one query as a slice. It has no cap and no
    sinks, so those run in plain steps, as they do in transformers.
    """
    query, keys, _ = plain.operands
    (batch, heads, queries, width), (_, kv_heads, length, _) = query.shape, keys.shape
    reach, scale = min(window or length, length), width**-0.5
    first = length - reach if queries == 1 else 0
    is_masked = causal and queries > 1

    @cache
    def seen() -> Array:
        return np.asarray(np.tri(length, dtype=bool) & ~np.tri(length, k=-reach, dtype=bool))

    @cache
    def mask_of(library: Any, **place: object) -> Any:
        return library.asarray(seen(), **place) if is_masked else None

    def ours(
        q: tp.Tensor, k: tp.Tensor, v: tp.Tensor, logits: tp.Tensor | None = None
    ) -> tp.Tensor:
        return tp.attention(q, k, v, causal, window=window, softcap=softcap, sinks=logits)

    def peer(torch: Any, q: Any, k: Any, v: Any, logits: Any = None) -> Any:
        k, v, mask = k[:, :, first:], v[:, :, first:], mask_of(torch, device=q.device)
        if not softcap and not sinks:
            fused = torch.nn.functional.scaled_dot_product_attention
            return fused(q, k, v, mask, enable_gqa=heads > kv_heads)
        scores = ((q * scale).reshape(batch, kv_heads, -1, width) @ k.mT).view(*q.shape[:3], -1)
        if softcap:
            scores = scores.div_(softcap).tanh_().mul_(softcap)
        if is_masked:
            scores = torch.where(mask, scores, -math.inf)
        if sinks:
            scores = torch.cat([scores, logits[:, None, None].expand(*q.shape[:3], 1)], -1)
        weights = scores.softmax(-1).view(batch, kv_heads, -1, scores.shape[3])
        return (weights[..., : k.shape[2]] @ v).view(q.shape)

    def bare(mlx: Any, q: Any, k: Any, v: Any, logits: Any = None) -> Any:
        mask = mask_of(mlx.core) if window else "causal" if is_masked else None
        return mlx.core.fast.scaled_dot_product_attention(
            q, k[:, :, first:], v[:, :, first:], scale=scale, mask=mask, sinks=logits
        )

    def reference(q: Array, k: Array, v: Array, logits: Array | None = None) -> Array:
        result = np.empty_like(q)
        for row, head in np.ndindex(q.shape[:2]):
            own = row, head * kv_heads // heads, slice(first, None)
            scores = q[row, head] @ k[own].T * scale
            scores = softcap * np.tanh(scores / softcap) if softcap else scores
            scores = np.where(seen(), scores, -np.inf) if is_masked else scores
            sink = np.full((queries, 1), -np.inf if logits is None else logits[head])
            result[row, head] = np.exp(log_softmax(np.hstack([scores, sink])))[:, :-1] @ v[own]
        return result

    keys = replace(keys, share_read=1 - first / length)
    pairs = reach * length - reach * (reach - 1) // 2 if is_masked else queries * reach
    named = {f" window {window}": window, f" cap {softcap or 0:g}": softcap, " sinks": sinks}
    return replace(
        plain,
        shape=plain.shape + "".join(text for text, is_on in named.items() if is_on),
        operands=(query, keys, keys, *[Operand((heads,))] * sinks),
        ours=ours,
        peer=peer,
        bare=None if softcap else bare,
        reference=reference,
        flops=4 * batch * heads * pairs * width,
    )
