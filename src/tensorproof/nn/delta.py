"""Gated DeltaNet: a layer that mixes tokens through a state of a fixed size."""

import math
from collections.abc import Callable
from functools import partial

from tensorproof import kernels as tp
from tensorproof.kernels.dtypes import accumulator
from tensorproof.nn import arguments, init
from tensorproof.nn.attention import merge_heads, split_heads
from tensorproof.nn.cache import CacheSize, CacheStep, LayerCache, step_for
from tensorproof.nn.linear import Linear, as_dtype_of, joined_linear
from tensorproof.nn.module import Module
from tensorproof.nn.norms import RMSNorm
from tensorproof.nn.state import fill

# Added to the squared length of a query or a key, whatever the model's own epsilon.
_LENGTH_EPS = 1e-6
# Rates from 1 to 16, times steps from 0.001 to 0.1, where softplus is nearly `exp`. So a new head
# remembers up to 1,000 tokens.
_LOG_RATES, _STEP_BIASES = (0.0, math.log(16)), (math.log(0.001), math.log(0.1))


class CausalConv1d(Module):
    """`tp.causal_conv1d`. The weight is [channels, 1, kernel_size], as a depthwise one's is."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        self.channels = arguments.size("CausalConv1d", "channels", channels)
        self.kernel_size = arguments.size("CausalConv1d", "kernel_size", kernel_size)
        uniform = partial(init.uniform_, a=-(kernel_size**-0.5), b=kernel_size**-0.5)
        self.weight = init.new_parameter((channels, 1, kernel_size), None, None, uniform)

    def forward(self, x: tp.Tensor, state: tp.Tensor | None = None) -> tuple[tp.Tensor, tp.Tensor]:
        return tp.causal_conv1d(x, tp.squeeze(self.weight.value, 1), state)

    def extra_repr(self) -> str:
        return f"channels={self.channels}, kernel_size={self.kernel_size}"


class DeltaCache(LayerCache):
    """`recent`, the convolution's last inputs, and `state`, the delta rule's."""

    # Padding comes first, and as zeros it leaves both at zero.
    skips_padding = True


class GatedDeltaNet(Module):
    """The gated delta rule on [batch, time, embed_dim], with the names that Qwen3.5 has.

    `num_key_heads` below `num_heads` shares each head of `q` and `k` among a group of `v`'s.
    `activation` follows the convolution, and must take 0 to 0.
    """

    joined = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_key_heads: int | None = None,
        key_dim: int = 128,
        value_dim: int = 128,
        *,
        kernel_size: int = 4,
        eps: float = 1e-6,
        activation: Callable[[tp.Tensor], tp.Tensor] = tp.silu,
    ) -> None:
        size = partial(arguments.size, "GatedDeltaNet")
        self.num_heads = heads = size("num_heads", num_heads)
        key_heads = heads if num_key_heads is None else size("num_key_heads", num_key_heads)
        if heads % key_heads:
            raise ValueError(f"GatedDeltaNet: {key_heads} key heads do not divide {heads} heads")
        self.num_key_heads, self.activation = key_heads, activation
        self.key_dim, self.value_dim = size("key_dim", key_dim), size("value_dim", value_dim)
        channels = 2 * key_heads * key_dim + heads * value_dim
        self.in_proj_qkv = Linear(size("embed_dim", embed_dim), channels, bias=False)
        self.in_proj_z = Linear(embed_dim, heads * value_dim, bias=False)
        self.in_proj_b = Linear(embed_dim, heads, bias=False)
        self.in_proj_a = Linear(embed_dim, heads, bias=False)
        self.conv1d = CausalConv1d(channels, size("kernel_size", kernel_size))
        self.A_log, self.dt_bias = (
            init.new_parameter(heads, None, None, partial(init.uniform_, a=low, b=high))
            for low, high in (_LOG_RATES, _STEP_BIASES)
        )
        self.norm = RMSNorm(value_dim, eps)
        self.out_proj = Linear(heads * value_dim, embed_dim, bias=False)

    def new_cache(self, size: CacheSize) -> LayerCache:
        recent = (size.batch, self.conv1d.kernel_size - 1, self.conv1d.channels)
        state = (size.batch, self.num_heads, self.key_dim, self.value_dim)
        return DeltaCache(
            recent=tp.zeros(recent, size.dtype, size.device),
            state=tp.zeros(state, accumulator(size.dtype), size.device),
        )

    def forward(
        self, x: tp.Tensor, cache: CacheStep | None = None, *, last_only: bool = False
    ) -> tp.Tensor:
        """`last_only` keeps the last token's result alone."""
        if x.ndim != 3:
            raise ValueError(f"GatedDeltaNet: needs [batch, time, features], got {list(x.shape)}")
        step = step_for(cache, x.shape[1], x.device)
        if (is_token := step.is_token) is not None:
            x = tp.where(is_token[..., None], x, 0)
        qkv, z, b, a = joined_linear(x, [getattr(self, name) for name in self.joined])
        kept = step[self]
        qkv, recent = self.conv1d(qkv, kept and kept.recent.value)
        q, k, v = self._heads(self.activation(qkv))
        y, state = tp.gated_delta_rule(
            q, k, v, self._log_decay(a).mT, tp.sigmoid(b).mT, kept and kept.state.value
        )
        if kept is not None:
            kept.state = state  # at once, so that a replay can make it where the old one lies
            kept.recent = recent
        if last_only:
            y, z = y[:, :, -1:], z[:, -1:]
        out: tp.Tensor = self.out_proj(merge_heads(self.norm(y)) * tp.silu(z))
        return out

    def _heads(self, qkv: tp.Tensor) -> tuple[tp.Tensor, tp.Tensor, tp.Tensor]:
        """`q` and `k` get a length of 1, under which no token can make the state grow."""
        heads, width = self.num_key_heads, self.key_dim
        qk = split_heads(qkv[..., : 2 * heads * width], 2 * heads)
        qk = tp.rms_norm(qk, None, _LENGTH_EPS / width) * width**-0.5
        v = split_heads(qkv[..., 2 * heads * width :], self.num_heads)
        return qk[:, :heads], qk[:, heads:], v

    def _log_decay(self, a: tp.Tensor) -> tp.Tensor:
        wide = accumulator(a.dtype)
        rate, bias = as_dtype_of(self.A_log.value, wide), as_dtype_of(self.dt_bias.value, wide)
        return -tp.exp(rate) * tp.softplus(as_dtype_of(a, wide) + bias)

    def extra_repr(self) -> str:
        heads = f"num_heads={self.num_heads}, num_key_heads={self.num_key_heads}"
        return f"{heads}, key_dim={self.key_dim}, value_dim={self.value_dim}"


def draw_decays(layer: GatedDeltaNet, key: tp.Tensor) -> None:
    """Give `A_log` and `dt_bias` first values as a new layer's are, from a key."""
    ranges = ((layer.A_log, _LOG_RATES), (layer.dt_bias, _STEP_BIASES))
    for (parameter, (low, high)), own in zip(ranges, tp.random.split(key, 2), strict=True):
        drawn = tp.random.uniform(own, parameter.shape) * (high - low) + low
        fill(parameter, tp.cast(drawn, parameter.dtype))
