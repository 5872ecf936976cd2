"""Self-attention, with grouped-query heads, rotary positions and a KV cache."""

from tensorproof import kernels as tp
from tensorproof.nn import arguments
from tensorproof.nn.cache import CacheSize, CacheStep, LayerCache, step_for
from tensorproof.nn.linear import Linear, joined_linear
from tensorproof.nn.module import Module
from tensorproof.nn.norms import RMSNorm
from tensorproof.nn.rotary import RotaryEmbedding


def split_heads(x: tp.Tensor, heads: int) -> tp.Tensor:
    """[batch, time, features] as a view of [batch, heads, time, features / heads]."""
    if x.ndim != 3 or x.shape[2] % heads:
        raise ValueError(
            f"split_heads: needs [batch, time, {heads} x features], got {list(x.shape)}"
        )
    batch, time, features = x.shape
    if time == 1:  # An axis of one moves for free, which saves an op on every decoding step.
        return tp.reshape(x, (batch, heads, 1, features // heads))
    return tp.permute(tp.reshape(x, (batch, time, heads, features // heads)), (0, 2, 1, 3))


def merge_heads(x: tp.Tensor) -> tp.Tensor:
    """[batch, heads, time, features] as [batch, time, heads x features]."""
    batch, heads, time, features = x.shape
    if time != 1:
        x = tp.permute(x, (0, 2, 1, 3))
    return tp.reshape(x, (batch, time, heads * features))


class KVCache(LayerCache):
    """`keys` and `values`, each [batch, heads, capacity, head_dim]."""

    can_rewind = skips_padding = True

    def __init__(self, size: CacheSize, heads: int, head_dim: int) -> None:
        zero = tp.zeros((), size.dtype, size.device)
        empty = tp.broadcast_to(zero, (size.batch, heads, size.capacity, head_dim))
        super().__init__(keys=empty, values=empty)

    def extend(self, k: tp.Tensor, v: tp.Tensor, step: CacheStep) -> tuple[tp.Tensor, tp.Tensor]:
        """Write the new tokens' keys and values, and give the whole buffers."""
        step._require_time(k.shape[2])
        if k.shape[0] != self.keys.shape[0]:
            raise ValueError(f"the cache is for a batch of {len(self.keys)}, and got {len(k)}")
        self.keys.write(k, step.start, axis=2)
        self.values.write(v, step.start, axis=2)
        return self.keys.value, self.values.value


class DotProductAttention(Module):
    """The part of attention between its projections, for a layer that has projections of its own.

    It turns `q` and `k` by `rotary`, extends the KV cache, attends, and merges the heads.
    """

    def __init__(
        self,
        num_kv_heads: int,
        head_dim: int,
        *,
        rotary: RotaryEmbedding | None = None,
        scale: float | None = None,
        causal: bool = True,
    ) -> None:
        self.num_kv_heads = arguments.size("attention", "num_kv_heads", num_kv_heads)
        self.head_dim = arguments.size("attention", "head_dim", head_dim)
        if rotary is not None and rotary.dim > head_dim:
            raise ValueError(
                f"attention: `rotary` turns {rotary.dim} features of a head's {head_dim}"
            )
        self.rotary, self.causal = rotary, causal
        self.scale: float = head_dim**-0.5 if scale is None else scale

    def new_cache(self, size: CacheSize) -> LayerCache:
        if not self.causal:
            raise ValueError("attention that is not causal cannot have a KV cache")
        return KVCache(size, self.num_kv_heads, self.head_dim)

    def forward(
        self,
        q: tp.Tensor,
        k: tp.Tensor,
        v: tp.Tensor,
        cache: CacheStep | None = None,
        *,
        mask: tp.Tensor | None = None,
        last_only: bool = False,
    ) -> tp.Tensor:
        """From [batch, heads, time, head_dim] to [batch, time, features], or its last token."""
        step = step_for(cache, k.shape[2], k.device)
        if self.rotary is not None:
            q, k = self.rotary(q, step), self.rotary(k, step)
        key_length = None
        if (kv := step[self]) is not None:
            (k, v), key_length = kv.extend(k, v, step), step.key_length
            mask = _both(mask, step.mask)
        q = q[:, :, -1:] if last_only else q
        if last_only and mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
            mask = mask[..., -1:, :]
        return merge_heads(tp.attention(q, k, v, self.causal, mask, self.scale, key_length))

    def extra_repr(self) -> str:
        text = f"num_kv_heads={self.num_kv_heads}, head_dim={self.head_dim}"
        return text if self.causal else f"{text}, causal=False"


def _both(mask: tp.Tensor | None, padding: tp.Tensor | None) -> tp.Tensor | None:
    if mask is None or padding is None:
        return padding if mask is None else mask
    return tp.where(padding, mask, -float("inf")) if mask.dtype.is_float else mask & padding


class Attention(Module):
    """Causal self-attention on [batch, time, embed_dim], with the names that Llama has.

    `num_kv_heads` below `num_heads` makes it grouped-query attention. `out_bias` is `bias` unless
    it is given. `qk_norm_eps` adds an RMSNorm with that epsilon to each head of `q` and of `k`.
    """

    joined = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        bias: bool = False,
        out_bias: bool | None = None,
        rotary: RotaryEmbedding | None = None,
        qk_norm_eps: float | None = None,
        scale: float | None = None,
        causal: bool = True,
    ) -> None:
        self.num_heads = heads = arguments.size("Attention", "num_heads", num_heads)
        if head_dim is None and arguments.size("Attention", "embed_dim", embed_dim) % heads:
            raise ValueError(f"Attention: {heads} heads do not divide the embed_dim {embed_dim}")
        head_dim = embed_dim // heads if head_dim is None else head_dim
        kv_heads = heads if num_kv_heads is None else num_kv_heads
        attend = DotProductAttention(kv_heads, head_dim, rotary=rotary, scale=scale, causal=causal)
        if heads % kv_heads:
            raise ValueError(f"Attention: {kv_heads} KV heads do not divide the {heads} heads")
        self.q_proj = Linear(embed_dim, heads * head_dim, bias)
        self.k_proj = Linear(embed_dim, kv_heads * head_dim, bias)
        self.v_proj = Linear(embed_dim, kv_heads * head_dim, bias)
        self.o_proj = Linear(heads * head_dim, embed_dim, bias if out_bias is None else out_bias)
        self.q_norm = None if qk_norm_eps is None else RMSNorm(head_dim, qk_norm_eps)
        self.k_norm = None if qk_norm_eps is None else RMSNorm(head_dim, qk_norm_eps)
        self.attend = attend

    def forward(
        self,
        x: tp.Tensor,
        cache: CacheStep | None = None,
        *,
        mask: tp.Tensor | None = None,
        last_only: bool = False,
    ) -> tp.Tensor:
        """`mask` is as in `tp.attention`. `last_only` keeps the last token's result alone."""
        q, k, v = joined_linear(x, (self.q_proj, self.k_proj, self.v_proj))
        q = split_heads(q, self.num_heads)
        k, v = (split_heads(part, self.attend.num_kv_heads) for part in (k, v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        y: tp.Tensor = self.o_proj(self.attend(q, k, v, cache, mask=mask, last_only=last_only))
        return y
