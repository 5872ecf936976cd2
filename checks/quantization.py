"""Holds `convert` against llama.cpp's quantizer, by perplexity and by size.

python checks/quantization.py FOLDER TEXT... [--model NAME] [--tokens N] [--window N]

It needs llama-cpp-python. FOLDER keeps the converted models, for one MODEL, between runs.
"""

import argparse
import importlib
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from tensorproof.bench.models.llama_files import llama_file
from tensorproof.models import load
from tensorproof.models.generation.perplexity import score
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder
from tensorproof.text import read_text

MOST_LOSS_AT_8_BITS, MOST_SIZE = 1.01, 1.05


def our_folder(model: str, folder: Path, bits: int) -> Path:
    path = folder / str(bits)
    if not path.exists():
        start = time.perf_counter()
        write_folder(open_checkpoint(model), path, bits=bits, device="cpu")
        print(f"converted to {bits} bits in {time.perf_counter() - start:.1f} s")
    return path


def on_ours(model: str | Path, texts: list[list[list[int]]]) -> list[float]:
    gpt = load(model, "cpu")._model
    return [score(gpt, windows).perplexity for windows in texts]


def on_llama_cpp(path: Path, texts: list[list[list[int]]], window: int) -> list[float]:
    llama_cpp: Any = importlib.import_module("llama_cpp")
    llama = llama_cpp.Llama(str(path), n_ctx=window, logits_all=True, verbose=False)

    def losses(ids: list[int]) -> Any:
        llama.reset()
        llama.eval(ids[:-1])
        logits = llama.scores[: len(ids) - 1]
        logits = logits - logits.max(-1, keepdims=True)
        return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), ids[1:]]

    return [math.exp(np.concatenate([*map(losses, windows)]).mean()) for windows in texts]


def main(folder: Path, files: list[Path], model: str, tokens: int, window: int) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = open_checkpoint(model).tokenizer()
    assert tokenizer is not None
    texts = []
    for file in files:
        ids = tokenizer.encode(read_text(file)[: 20 * tokens]).ids[: tokens + 1]
        texts.append([ids[at : at + window + 1] for at in range(0, len(ids) - 1, window)])
    eight, four = (our_folder(model, folder, bits) for bits in (8, 4))
    theirs = llama_file(model, folder, "Q4_0")
    rows = {
        "float32": on_ours(model, texts),
        "8 bits": on_ours(eight, texts),
        "4 bits": on_ours(four, texts),
        "Q4_0 on llama.cpp": on_llama_cpp(theirs, texts, window),
        # llama.cpp rounds the activations too, so this row shows what its weights alone cost.
        "Q4_0 on tensorproof": on_ours(theirs, texts),
    }
    print(f"{'':20}", *(f"{file.name[:20]:>20}" for file in files))
    for name, row in rows.items():
        print(f"{name:20}", *(f"{value:20.3f}" for value in row))
    size, their_size = sum(file.stat().st_size for file in four.iterdir()), theirs.stat().st_size
    print(f"4 bits: {size:,} bytes with the tokenizer, {size / their_size:.3f} of {their_size:,}")
    return size <= MOST_SIZE * their_size and all(
        at_8 <= MOST_LOSS_AT_8_BITS * exact and at_4 <= min(peers)
        for exact, at_8, at_4, *peers in zip(*rows.values(), strict=True)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", type=Path, nargs="+", metavar="text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="from the start of each text")
    parser.add_argument("--window", type=int, default=512)
    sys.exit(0 if main(**vars(parser.parse_args())) else "A target was missed.")
