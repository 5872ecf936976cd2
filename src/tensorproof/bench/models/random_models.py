"""GGUF files of random weights, by which a model of a real size is timed with no download.

Speed does not depend on the weights' values, so the blocks are drawn as they are stored, and
nothing is quantized.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, product
from pathlib import Path

import numpy as np

from tensorproof import kernels as tp
from tensorproof.files import replacing
from tensorproof.models.formats.gguf.types import BY_NAME, Bytes
from tensorproof.models.formats.gguf.writer import Entry, Runs, write_file
from tensorproof.models.formats.sentencepiece import CONTROL, NORMAL

PREFIX = "random:"
FORMATS = ("BF16", "Q8_0", "Q4_0", "Q4_K_M")
CONTEXT = 8192
DEVIATION = 0.02
_POOL_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class Size:
    """A Llama or, with experts, a Qwen3-MoE. The head is the embedding."""

    width: int
    mlp_width: int  # of each expert, where there are any
    layers: int
    heads: int
    key_heads: int
    vocabulary: int = 49152
    experts: int = 0
    experts_used: int = 0


SIZES = {
    "tiny": Size(256, 512, 2, 4, 2, vocabulary=512),
    "tiny-moe": Size(256, 256, 2, 4, 2, vocabulary=512, experts=8, experts_used=2),
    "1b": Size(2048, 8192, 16, 32, 8),
    "3b": Size(3072, 8192, 28, 24, 8),
    "7b": Size(4096, 14336, 32, 32, 8),
    "1b-moe": Size(2048, 768, 6, 32, 8, experts=32, experts_used=4),
}


def parse(name: str) -> tuple[Size, str] | None:
    """The size and the format of `random:SIZE[:FORMAT]`. None for any other model's name."""
    if not name.startswith(PREFIX):
        return None
    size, _, form = name.removeprefix(PREFIX).partition(":")
    if size.lower() not in SIZES:
        raise ValueError(f"a random model's size is one of {', '.join(SIZES)}, not {size!r:.40}")
    if form and form.upper() not in FORMATS:
        raise ValueError(
            f"a random model's format is one of {', '.join(FORMATS)}, not {form!r:.40}"
        )
    return SIZES[size.lower()], form.upper() or FORMATS[0]


def _blocks(type_name: str) -> Bytes:
    """Weights with a mean of 0 and about `DEVIATION`, a block in each row."""
    kind, rng = BY_NAME[type_name], np.random.default_rng(0)
    count = _POOL_WEIGHTS // kind.block_weights
    if kind.dtype:
        floats = rng.standard_normal((count, 1), np.float32) * DEVIATION
        return floats.astype(kind.dtype.numpy).view(np.uint8)
    blocks = rng.integers(256, size=(count, kind.block_bytes), dtype=np.uint8)
    signs = rng.choice([-1.0, 1.0], (count, 1))

    def put_half(at: int, values: object) -> None:
        blocks[:, at : at + 2] = np.full((count, 1), values, np.float16).view(np.uint8)

    # Each divisor is the root mean square of what uniform bytes make of the scale's factors.
    if type_name == "Q8_0":
        blocks[blocks == 128] = 0  # No quantizer writes -128, and some kernels cannot negate it.
        put_half(0, signs * DEVIATION / 73)
    elif type_name == "Q4_0":
        put_half(0, signs * DEVIATION / 4.6)
    elif type_name == "Q6_K":
        put_half(208, signs * DEVIATION / 1367)
    else:  # In Q4_K, each group's minimum is made its scale times the middle code.
        put_half(0, DEVIATION / 168)
        put_half(2, 7.5 * DEVIATION / 168)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return blocks


def _tensors(size: Size, form: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Names, shapes and types. As in llama.cpp's files, 4-bit formats keep some in Q6_K."""
    usual = form.removesuffix("_M")
    width, head = size.width, size.width // size.heads
    stack = (size.experts,) if size.experts else ()
    ending = "_exps" if size.experts else ""
    yield "token_embd", (size.vocabulary, width), "Q6_K" if form.startswith("Q4") else usual
    yield "output_norm", (width,), "F32"
    for layer in range(size.layers):
        first, last = size.layers // 8, 7 * size.layers // 8
        is_finer = form == "Q4_K_M" and (not first <= layer < last or (layer - first) % 3 == 2)
        finer = "Q6_K" if is_finer else usual
        tensors: dict[str, tuple[tuple[int, ...], str]] = {
            "attn_norm": ((width,), "F32"),
            "attn_q": ((width, width), usual),
            "attn_k": ((size.key_heads * head, width), usual),
            "attn_v": ((size.key_heads * head, width), finer),
            "attn_output": ((width, width), usual),
            "ffn_norm": ((width,), "F32"),
            f"ffn_gate{ending}": ((*stack, size.mlp_width, width), usual),
            f"ffn_up{ending}": ((*stack, size.mlp_width, width), usual),
            f"ffn_down{ending}": ((*stack, width, size.mlp_width), finer),
        }
        if size.experts:
            tensors["attn_q_norm"] = tensors["attn_k_norm"] = (head,), "F32"
            tensors["ffn_gate_inp"] = (size.experts, width), "F32"
        yield from ((f"blk.{layer}.{name}", *rest) for name, rest in tensors.items())


def _tokenizer_keys(count: int) -> dict[str, object]:
    """Bytes and pairs of them, so that loading has a vocabulary of the real size to build."""
    from tokenizers.pre_tokenizers import ByteLevel

    marks, letters = ["<s>", "</s>"], sorted(ByteLevel.alphabet())
    pairs = list(islice(product(letters, repeat=2), count - len(marks) - len(letters)))
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*marks, *letters, *map("".join, pairs)],
        "token_type": [CONTROL] * len(marks) + [NORMAL] * (count - len(marks)),
        "merges": list(map(" ".join, pairs)),
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _metadata(size: Size) -> dict[str, object]:
    architecture = "qwen3moe" if size.experts else "llama"
    keys = {
        "context_length": CONTEXT,
        "embedding_length": size.width,
        "block_count": size.layers,
        "feed_forward_length": size.mlp_width,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.key_heads,
        "attention.key_length": size.width // size.heads,
        "attention.value_length": size.width // size.heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
    }
    if size.experts:
        keys["expert_count"], keys["expert_used_count"] = size.experts, size.experts_used
        keys["expert_feed_forward_length"] = size.mlp_width
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        **_tokenizer_keys(size.vocabulary),
    }


def write_random(size: Size, form: str, path: Path) -> Path:
    """The same file every time. It is on the disk at the end, so no writing disturbs a timing."""
    rng, pool_of = np.random.default_rng(0), cache(_blocks)

    def runs(shape: tuple[int, ...], type_name: str) -> Runs:
        kind = BY_NAME[type_name]
        if len(shape) == 1:
            yield kind, np.ones(shape, tp.float32.numpy).view(np.uint8)
            return
        pool, left = pool_of(type_name), math.prod(shape) // kind.block_weights
        while left:
            run = pool[rng.integers(len(pool)) :][:left]
            left -= len(run)
            yield kind, run

    entries = [
        Entry(f"{name}.weight", shape, partial(runs, shape, type_name))
        for name, shape, type_name in _tensors(size, form)
    ]
    with replacing(path) as draft:
        write_file(draft, _metadata(size), entries)
    return path
