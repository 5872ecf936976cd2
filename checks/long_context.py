"""What a cache of 16 bits costs, and what a window saves. docs/bench/measurements.md has figures.

python checks/long_context.py kl TEXT_FILE [--models NAME...] [--tokens N]
python checks/long_context.py steps [--device D]
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.bench.models.decoding import mean_kl
from tensorproof.models import load
from tensorproof.text import read_text

MODELS = (
    "openai-community/gpt2",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
WIDTH, HEADS, KEY_HEADS, PIECE = 1024, 16, 8, 256


def fed(module: nn.Module, cache: nn.Cache, x: tp.Tensor) -> tp.Tensor:
    with cache.step(x.shape[1]) as step:
        y: tp.Tensor = module(x, step)
    return y


def divergences(name: str, text: str, tokens: int, device: str) -> None:
    """From the same weights under float64 activations."""
    exact = load(name, device, "float64")
    ids = tp.asarray([exact.encode(text)[:tokens]], device=device)
    wanted = exact(ids).numpy()
    module, found = load(name, device).module, []
    for dtype in ("float32", "float16", "bfloat16"):
        nn.cache_precision(module, dtype)
        logits = fed(module, nn.Cache(module, ids.shape[1]), ids).numpy()
        found.append(f"{dtype} {mean_kl(wanted, logits):.1e}")
    print(f"{name}, {ids.shape[1]} tokens: {', '.join(found)}")


def step_cost(context: int, window: int | None, dtype: str) -> None:
    """Of one attention layer, replayed, after `context` tokens."""
    steps = 200
    rotary = nn.RotaryEmbedding(WIDTH // HEADS)
    layer = nn.Attention(WIDTH, HEADS, KEY_HEADS, rotary=rotary, window=window).eval()
    nn.cache_precision(layer, dtype)
    cache = nn.Cache(layer, context + steps)
    x = tp.random.normal(tp.random.key(0), (1, PIECE, WIDTH))
    for _ in range(context // PIECE):
        start = time.perf_counter()
        fed(layer, cache, x).numpy()
        piece = time.perf_counter() - start
    token, step, seconds = x[:, :1].contiguous(), tp.capture(fed), []
    for _ in range(steps):
        start = time.perf_counter()
        step(layer, cache, token).numpy()
        seconds.append(time.perf_counter() - start)
    keys = cache._layers[id(layer.attend)].keys
    print(
        f"context {context}, window {window}, {dtype}: {np.median(seconds) * 1e6:.0f} us a token, "
        f"{piece * 1e3:.1f} ms for the last {PIECE}, "
        f"{2 * keys.size * keys.dtype.itemsize / 2**20:.1f} MiB of cache"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kl", "steps"])
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.what == "steps":
        with tp.default_device(options.device):
            for setting in product((2048, 32768), (None, 1024), ("float32", "float16")):
                step_cost(*setting)
    elif options.text is None:
        parser.error("kl needs a text file")
    else:
        text = read_text(options.text)[: 16 * options.tokens]
        for name in options.models:
            divergences(name, text, options.tokens, options.device)


if __name__ == "__main__":
    main()
