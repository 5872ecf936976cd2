"""Prefill and greedy decoding of a checkpoint, beside transformers."""

import importlib
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.libraries import Ours, Torch
from tensorproof.bench.runner import FORMAT, first_ceilings, last_ceilings
from tensorproof.bench.summary import Report
from tensorproof.bench.timing import ROUNDS, Timing, wait_until_idle
from tensorproof.bench.workloads import Array, log_softmax
from tensorproof.models.generation import continue_tokens
from tensorproof.models.gpt import GPT
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.sampling import Sampler
from tensorproof.models.weights import bytes_of, tensors_of

PROMPT_TOKENS = 256
DECODE_TOKENS = 64
# Wide enough for weights rounded to bfloat16 on our side only. A broken model is far beyond it.
LARGEST_KL = 0.1

# Takes a prompt and a count, and yields that many greedy tokens.
Decoder = Callable[[Sequence[int], int], Iterator[int]]


class Transformers:
    """The checkpoint in float32, in a bare loop: `generate` would add its own overhead."""

    def __init__(self, name: str, peer: Torch) -> None:
        transformers = importlib.import_module("transformers")
        transformers.logging.disable_progress_bar()
        self.torch = peer.torch
        self._device = peer.device
        self.description = peer.describe() | {
            "name": "transformers",
            "version": transformers.__version__,
            "torch": str(self.torch.__version__),
        }
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=self.torch.float32, use_safetensors=True
        ).to(self._device)
        # transformers renamed this argument and result during version 5.
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"

    def _step(self, ids: Any, cache: Any) -> Any:
        with self.torch.inference_mode():
            return self.model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache})

    def last_logits(self, prompt: Sequence[int]) -> Array:
        ids = self.torch.tensor([prompt], device=self._device)
        logits: Array = self._step(ids, None).logits.cpu().numpy()
        return logits

    def tokens(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        ids, cache = self.torch.tensor([prompt], device=self._device), None
        for _ in range(count):
            output = self._step(ids, cache)
            ids, cache = output.logits.argmax(-1), getattr(output, self._cache_name)
            yield ids.item()


def mean_kl(wanted_logits: Array, logits: Array) -> float:
    """The KL divergence of the second logits' distributions from the first's, over positions."""
    wanted, got = (log_softmax(x.astype(np.float64)) for x in (wanted_logits, logits))
    return float((np.exp(wanted) * (wanted - got)).sum(axis=-1).mean())


def divergence(gpt: GPT, peer: Transformers, prompt: Sequence[int]) -> float:
    """KL of our next-token distribution from the peer's, after a prefill and one cached step."""
    ids = tp.asarray([list(prompt)], device=gpt.device)
    cache = gpt.new_cache(len(prompt))
    gpt(ids[:, :-1], cache, last_only=True)
    return mean_kl(peer.last_logits(prompt), gpt(ids[:, -1:], cache).numpy())


def bytes_per_step(gpt: GPT, live_tokens: int) -> int:
    """What one decoding step must read: the live cache, and each weight that is not a look-up."""
    looked_up = {"positions.weight"} | (set() if gpt.config.tied_head else {"tokens.weight"})
    weights = sum(bytes_of(p) for n, p in gpt.parameters.items() if n not in looked_up)
    return (
        weights + 2 * gpt.config.layers * live_tokens * gpt.config.qkv_rows[1] * gpt.dtype.itemsize
    )


def _run(decoder: Decoder, prompt: Sequence[int], steps: int) -> tuple[float, float]:
    """Seconds for the prefill with its token, and for each step after it."""
    start = time.perf_counter()
    tokens = decoder(prompt, 1 + steps)
    next(tokens)
    prefilled = time.perf_counter()
    for _ in tokens:
        pass
    return prefilled - start, (time.perf_counter() - prefilled) / steps


def time_decoders(decoders: Sequence[Decoder], prompt: Sequence[int], steps: int) -> list[Report]:
    runs: list[list[tuple[float, float]]] = [[] for _ in decoders]
    for _ in range(ROUNDS):
        for decoder, seconds in zip(decoders, runs, strict=True):
            wait_until_idle()
            _run(decoder, prompt, steps=1)
            seconds.append(_run(decoder, prompt, steps))

    def record(seconds: Sequence[float], tokens: int) -> Report:
        timing = Timing.of(seconds)
        return asdict(timing) | {"tokens_per_second": tokens / timing.median}

    return [
        {
            "prefill": record([prefill for prefill, _ in seconds], len(prompt)),
            "decode": record([step for _, step in seconds], 1),
        }
        for seconds in runs
    ]


def run_decoding(name: str, dtype: tp.DType | None, ours: Ours, torch: Torch | None) -> Report:
    gpt = open_checkpoint(name).load(ours.device, dtype, compute=None)
    context = gpt.config.context
    steps = min(DECODE_TOKENS, context // 4)
    if steps == 0:
        raise ValueError(f"a context of {context} tokens is too short to time")
    length = min(PROMPT_TOKENS, context - steps - 1)
    prompt = np.random.default_rng(0).integers(gpt.config.vocab_size, size=length).tolist()

    greedy = Sampler(ours.device, temperature=0)
    decoders: list[Decoder] = [partial(continue_tokens, gpt, sampler=greedy)]
    peer = Transformers(name, torch) if torch else None
    kl = None
    if peer:
        kl = divergence(gpt, peer, prompt)
        if not kl <= LARGEST_KL:
            raise ValueError(f"not timed: our logits differ from transformers' by a KL of {kl:.3g}")
        decoders.append(peer.tokens)

    before = first_ceilings(ours, torch, None)
    ours_record, *peer_records = time_decoders(decoders, prompt, steps)
    ceilings = last_ceilings(ours, before)
    memory_rate = ceilings.get("read_bytes") or ceilings.get("copy_bytes")
    step_bytes = bytes_per_step(gpt, live_tokens=length + steps // 2)
    read_rate = step_bytes * ours_record["decode"]["tokens_per_second"]
    return {
        "format": FORMAT,
        "kind": "model",
        "model": name,
        "dtype": tensors_of(gpt.parameters["tokens.weight"])[0].dtype.name,
        "device": ours.device,
        "environment": ours.describe(),
        "peer": peer.description if peer else None,
        "ceilings": ceilings,
        "prompt_tokens": length,
        "decode_tokens": steps,
        "kl_from_peer": kl,
        "decode_bytes_per_token": step_bytes,
        "decode_bandwidth_share": read_rate / memory_rate if memory_rate else None,
        "rows": [
            {
                "phase": phase,
                "ours": timing,
                "peer": peer_records[0][phase] if peer else None,
                "ratio": peer_records[0][phase]["median"] / timing["median"] if peer else None,
            }
            for phase, timing in ours_record.items()
        ],
    }
