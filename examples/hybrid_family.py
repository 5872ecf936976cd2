"""A family of one's own: recurrent blocks, and sliding-window attention in every second one.

Neither layer's cache grows with the text. Import this file, or name it to any command:

    tensorproof --plugin hybrid_family.py train input.txt --out model --family hybrid
    tensorproof --plugin hybrid_family.py generate model --prompt "ROMEO:"
"""

from collections.abc import Sequence

import tensorproof as tp
from tensorproof import models, nn


class FixedState(nn.LayerCache):
    """A cache of one size. Both layers ignore padding, so prompts of any lengths share a batch."""

    skips_padding = True


class SlidingWindowAttention(nn.Module):
    """Each token attends to itself and to the `window - 1` before it."""

    def __init__(self, width: int, heads: int, window: int) -> None:
        self.heads, self.head_dim, self.window = heads, width // heads, window
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.rotary = nn.RotaryEmbedding(self.head_dim)

    def new_cache(self, size: nn.CacheSize) -> nn.LayerCache:
        empty = tp.zeros((size.batch, self.heads, self.window, self.head_dim), size.dtype)
        return FixedState(keys=empty, values=empty)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        q, k, v = (nn.split_heads(part, self.heads) for part in tp.split(self.qkv(x), 3, axis=-1))
        q, k = self.rotary(q, cache), self.rotary(k, cache)
        if (state := cache[self]) is not None:  # None for a whole text, as in training
            k, v = tp.concat([state.keys, k], axis=2), tp.concat([state.values, v], axis=2)
            state.keys, state.values = k[:, :, -self.window :], v[:, :, -self.window :]
        slots = tp.arange(k.shape[2], device=x.device)
        distance = slots[-x.shape[1] :, None] - slots
        # A token at position p has p before it. Whatever lies further back is empty or padding.
        reach = tp.minimum(cache.positions, self.window - 1)[..., None, :, None]
        mask = (distance >= 0) & (distance <= reach)
        return self.out(nn.merge_heads(tp.attention(q, k, v, mask=mask)))


class Recurrence(nn.Module):
    """A gated linear recurrence: `h[t] = decay[t] * h[t - 1] + (1 - decay[t]) * value[t]`."""

    def __init__(self, width: int) -> None:
        self.gate, self.value = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def new_cache(self, size: nn.CacheSize) -> nn.LayerCache:
        return FixedState(hidden=tp.zeros((size.batch, 1, self.out.in_features), size.dtype))

    def forward(self, x: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        decay = tp.sigmoid(self.gate(x))
        h = (1 - decay) * self.value(x)
        if cache.is_token is not None:  # Padding comes first, and must leave the state at zero.
            h = tp.where(cache.is_token[..., None], h, 0)
        # A parallel scan: each pass doubles the span `n` of tokens that h and decay cover.
        n = 1
        while n < x.shape[1]:
            h = tp.concat([h[:, :n], h[:, n:] + decay[:, n:] * h[:, :-n]], axis=1)
            decay = tp.concat([decay[:, :n], decay[:, n:] * decay[:, :-n]], axis=1)
            n *= 2
        if (state := cache[self]) is not None:
            h = h + decay * state.hidden
            state.hidden = h[:, -1:]
        return self.out(h)


class Block(nn.Module):
    def __init__(self, mixer: nn.Module, width: int, mlp_width: int) -> None:
        self.mixer_norm, self.mixer = nn.RMSNorm(width), mixer
        self.mlp_norm, self.mlp = nn.RMSNorm(width), nn.GatedMLP(width, mlp_width)
        self.dropout = nn.Dropout(0)  # `train` sets its rate

    def forward(self, x: tp.Tensor, cache: nn.CacheStep, last_only: bool = False) -> tp.Tensor:
        x = x + self.dropout(self.mixer(self.mixer_norm(x), cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Hybrid(models.Transformer):
    def __init__(self, config: models.Config) -> None:
        vocab_size, width = config.size("vocab_size"), config.size("hidden_size")
        heads = config.divisor("num_attention_heads", 4, "the width", width)
        window, mlp_width = config.size("sliding_window"), config.size("intermediate_size")
        self.tokens = nn.Embedding(vocab_size, width)
        mixers = [
            SlidingWindowAttention(width, heads, window) if number % 2 else Recurrence(width)
            for number in range(config.size("num_hidden_layers", at_most=1000))
        ]
        self.layers = [Block(mixer, width, mlp_width) for mixer in mixers]
        self.norm, self.lm_head = nn.RMSNorm(width), nn.Linear(width, vocab_size, bias=False)

    def embed(self, ids: tp.Tensor, cache: nn.CacheStep) -> tp.Tensor:
        return self.tokens(ids)

    def blocks(self) -> Sequence[nn.Module]:
        return self.layers

    def head(self, hidden: tp.Tensor) -> tp.Tensor:
        return self.lm_head(self.norm(hidden))


def new_config(sizes: models.Sizes) -> dict[str, int]:
    """The config.json of a new model."""
    sizes.require_plain_heads("hybrid")
    sizes.require_head_multiple("hybrid", 2)  # Rotary positions turn pairs.
    return {
        "vocab_size": sizes.vocab_size,
        "max_position_embeddings": sizes.context,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width or 3 * sizes.width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "sliding_window": 16,
    }


HYBRID = models.Family("hybrid", Hybrid, new_config)
models.register(HYBRID)
