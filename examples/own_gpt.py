"""A GPT of one's own: train it on a text file, save it, load it, and let it write."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tensorproof as tp
from tensorproof import nn, optim


class TokenShift(nn.Module):
    """Mixes each token's features with those of the token before it."""

    def __init__(self, width: int) -> None:
        self.mix = nn.Parameter(tp.full(width, 0.5))

    def new_cache(self, size: nn.CacheSize) -> nn.LayerCache:
        return nn.LayerCache(last=tp.zeros((size.batch, 1, self.mix.size), size.dtype))

    def forward(self, x: tp.Tensor, cache: nn.CacheStep | None = None) -> tp.Tensor:
        state = None if cache is None else cache[self]
        first = tp.zeros_like(x[:, :1]) if state is None else state.last
        before = tp.concat([first, x[:, :-1]], axis=1)
        if state is not None:
            state.last = x[:, -1:]
        return x + self.mix * (before - x)


class Block(nn.Module):
    """Gated attention and a squared-ReLU MLP, side by side on one shifted input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        self.norm, self.shift, self.drop = nn.RMSNorm(width), TokenShift(width), nn.Dropout(dropout)
        self.attention = nn.Attention(width, heads, rotary=nn.RotaryEmbedding(width // heads))
        self.gate = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: tp.Tensor, cache: nn.CacheStep | None = None) -> tp.Tensor:
        h = self.shift(self.norm(x), cache)
        attended = self.gate(h).sigmoid() * self.attention(h, cache)
        return x + self.drop(attended + self.down(tp.relu(self.up(h)).square()))


class GPT(nn.Module):
    def __init__(self, vocab_size=256, context=64, width=64, layers=2, heads=4, dropout=0.1):
        self.context = context
        self.embed = nn.Embedding(vocab_size, width)
        self.blocks = [Block(width, heads, dropout) for _ in range(layers)]
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocab_size, bias=False)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.05)  # tied

    def forward(self, ids: tp.Tensor, cache: nn.CacheStep | None = None) -> tp.Tensor:
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, cache)
        return self.head(self.norm(x))


def batches(text: bytes, context: int, size: int = 16) -> Iterator[tp.Tensor]:
    """Random runs of `context + 1` bytes. Each byte is a token."""
    tokens, random = np.frombuffer(text, np.uint8), np.random.default_rng(0)
    if len(tokens) <= context:
        raise ValueError(f"the text needs more than {context} bytes")
    while True:
        starts = random.integers(len(tokens) - context, size=(size, 1))
        yield tp.asarray(tokens[starts + np.arange(context + 1)], tp.int64)


def train(model: GPT, text: bytes, steps: int) -> Iterator[float]:
    rate = optim.cosine_schedule(1e-2, steps, warmup=steps // 10)
    optimizer = optim.AdamW(model.train(), lr=rate, weight_decay=0.1)
    loss_and_grads = nn.value_and_grad(model, lambda x, y: tp.cross_entropy(model(x), y))

    @tp.capture
    def step(ids: tp.Tensor) -> tp.Tensor:
        loss, grads = loss_and_grads(ids[:, :-1], ids[:, 1:])
        grads, _ = optim.clip_grad_norm(grads, 1.0)
        optimizer.update(grads)
        return loss

    for _, ids in zip(range(steps), batches(text, model.context), strict=False):
        yield step(ids).item()


def write(model: GPT, prompt: bytes, temperature: float = 0.8) -> bytes:
    """The prompt, continued to the end of the context."""
    cache, tokens = nn.Cache(model.eval(), capacity=model.context), list(prompt)

    @tp.capture
    def next_token(ids: tp.Tensor, key: tp.Tensor) -> tp.Tensor:
        with cache.step(ids.shape[1]) as step:
            return tp.random.categorical(key, model(ids, step)[:, -1:] / temperature)

    ids = tp.asarray([tokens])
    for key in tp.random.split(tp.random.key(0), model.context - len(tokens)):
        ids = next_token(ids, key)
        tokens.append(ids.item())
    return bytes(tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", default="own_gpt.safetensors")
    options = parser.parse_args()
    with tp.default_device(options.device):
        nn.seed(0)
        model, loaded, text = GPT(), GPT(), options.text.read_bytes()
        for count, loss in enumerate(train(model, text, options.steps), 1):
            if count % 50 == 0 or count == options.steps:
                print(f"step {count}: loss {loss:.3f}")
        tp.save(options.out, model.state_dict())
        loaded.load_state_dict(tp.load(options.out))
        print(write(loaded, text[:8]).decode(errors="replace"))
