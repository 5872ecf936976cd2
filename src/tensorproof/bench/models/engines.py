"""Each inference engine, ours and the peers, and the process in which it runs a language model.

This file is run as a script and imports nothing of tensorproof at the top, so that an engine's
start-up time and memory are its own.
"""

import ctypes
import importlib
import inspect
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np

# Takes a prompt, or several of one length, and a count. It yields after that many greedy steps.
Decoder = Callable[[Any, int], Iterator[object]]
Prompts = Sequence[Sequence[int]]
Logits = np.ndarray[tuple[int, ...], np.dtype[np.floating]]


class Engine(Protocol):
    description: dict[str, str]

    def tokens(self, prompt: Sequence[int], count: int) -> Iterator[int]: ...

    def batch(self, prompts: Prompts, count: int) -> Iterator[list[int]]: ...

    def logits(self, parts: Sequence[Sequence[int]]) -> Iterator[Logits]:
        """The next token's logits after each part of one text, which goes through the cache."""


class Tensorproof:
    def __init__(
        self,
        model: str,
        threads: int,
        device: str,
        dtype: str | None,
        compute: str | None,
        plugins: Sequence[str] = (),
    ) -> None:
        from tensorproof.backends import set_threads
        from tensorproof.models import load
        from tensorproof.plugins import run_plugin

        for file in plugins:
            run_plugin(Path(file))
        set_threads(threads)
        self._model = load(model, device, dtype, compute)._model
        self.description: dict[str, str] = {}

    def tokens(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        from tensorproof.models.generation.loop import continue_tokens
        from tensorproof.models.generation.sampling import Sampler

        return continue_tokens(
            self._model, prompt, count, Sampler(self._model.device, temperature=0)
        )

    def batch(self, prompts: Prompts, count: int) -> Iterator[list[int]]:
        from tensorproof import kernels as tp
        from tensorproof.models.generation import decoder
        from tensorproof.models.generation.sampling import Sampler

        reader = decoder.Decoder(self._model, len(prompts[0]) + count, len(prompts))
        sampler = Sampler(self._model.device, temperature=0)
        ids = tp.asarray([list(prompt) for prompt in prompts], tp.int64, self._model.device)
        for _ in range(count):
            ids, tokens = sampler(reader.feed(ids))
            yield tokens

    def logits(self, parts: Sequence[Sequence[int]]) -> Iterator[Logits]:
        from tensorproof import kernels as tp
        from tensorproof.models.generation import decoder

        reader = decoder.Decoder(self._model, sum(map(len, parts)))
        for part in parts:
            yield reader.feed(tp.asarray([list(part)], device=self._model.device)).numpy()[0]


class Transformers:
    """The checkpoint in float32, in a bare loop: `generate` would add its own overhead."""

    def __init__(
        self, model: str, revision: str | None, threads: int, device: str, compiled: bool
    ) -> None:
        self._torch = torch = importlib.import_module("torch")
        transformers = importlib.import_module("transformers")
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision("highest")
        self._device = device
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            model, revision=revision, dtype=torch.float32, use_safetensors=True
        ).to(device)
        # transformers renamed this argument and result during version 5.
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        if compiled:
            self._model = torch.compile(self._model, dynamic=True)
        self.description = {"version": transformers.__version__, "torch": str(torch.__version__)}

    def _step(self, ids: object, cache: object) -> tuple[Any, object]:
        with self._torch.inference_mode():
            output = self._model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache})
        return output.logits, getattr(output, self._cache_name)

    def tokens(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        ids, cache = self._torch.tensor([prompt], device=self._device), None
        for _ in range(count):
            logits, cache = self._step(ids, cache)
            token = logits.argmax().item()
            ids = self._torch.tensor([[token]], device=self._device)
            yield token

    def batch(self, prompts: Prompts, count: int) -> Iterator[list[int]]:
        ids, cache = self._torch.tensor(prompts, device=self._device), None
        for _ in range(count):
            logits, cache = self._step(ids, cache)
            ids = logits.argmax(-1)
            yield ids[:, 0].tolist()

    def logits(self, parts: Sequence[Sequence[int]]) -> Iterator[Logits]:
        cache = None
        for part in parts:
            logits, cache = self._step(self._torch.tensor([part], device=self._device), cache)
            yield logits[0, 0].cpu().numpy()


class LlamaCpp:
    """Its C interface with its defaults, as llama-bench calls it."""

    def __init__(self, model: str, threads: int) -> None:
        self._llama = importlib.import_module("llama_cpp")
        llama = self._llama
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0
        self._model = loaded = llama.llama_model_load_from_file(os.fsencode(model), loading)
        if not loaded:
            raise ValueError("it cannot load this model")
        self._threads, self._context, self._room = threads, None, (0, 0)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))
        features = llama.llama_print_system_info().decode().partition(":")[2].split("|")
        built_for = [feature.split()[0] for feature in features if "= 1" in feature]
        self.description = {"version": llama.__version__, "built_for": " ".join(built_for)}

    def _begin(self, tokens: int, texts: int = 1) -> None:
        """An empty cache that is no larger than the work needs, as ours is."""
        llama = self._llama
        if self._room != (tokens, texts):
            if self._context:
                llama.llama_free(self._context)
            options = llama.llama_context_default_params()
            options.n_ctx = options.n_batch = tokens * texts
            options.n_seq_max = texts
            options.n_threads = options.n_threads_batch = self._threads
            self._context = llama.llama_init_from_model(self._model, options)
            self._room = tokens, texts
        if not self._context:
            raise ValueError("it cannot make a cache for this model")
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)

    def _decode(self, batch: object) -> None:
        if status := self._llama.llama_decode(self._context, batch):
            raise ValueError(f"llama_decode returned {status}")

    def _step(self, ids: Sequence[int]) -> Logits:
        llama, held = self._llama, (ctypes.c_int32 * len(ids))(*ids)
        self._decode(llama.llama_batch_get_one(held, len(ids)))
        logits = llama.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))

    def tokens(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        self._begin(len(prompt) + count)
        for _ in range(count):
            prompt = [int(self._step(prompt).argmax())]
            yield prompt[0]

    def batch(self, prompts: Prompts, count: int) -> Iterator[list[int]]:
        llama, texts, start = self._llama, len(prompts), 0
        self._begin(len(prompts[0]) + count, texts)
        batch = llama.llama_batch_init(texts * len(prompts[0]), 0, 1)
        try:
            for _ in range(count):
                length = len(prompts[0])
                batch.n_tokens = texts * length
                for at in range(batch.n_tokens):
                    text, place = divmod(at, length)
                    batch.token[at], batch.pos[at] = prompts[text][place], start + place
                    batch.n_seq_id[at], batch.seq_id[at][0] = 1, text
                    batch.logits[at] = place == length - 1
                self._decode(batch)
                logits = llama.llama_get_logits(self._context)
                best = np.ctypeslib.as_array(logits, (texts, self._vocabulary)).argmax(1)
                prompts, start = best[:, None].tolist(), start + length
                yield best.tolist()
        finally:
            llama.llama_batch_free(batch)

    def logits(self, parts: Sequence[Sequence[int]]) -> Iterator[Logits]:
        self._begin(sum(map(len, parts)))
        return (self._step(part).copy() for part in parts)


def timed(decoder: Decoder, prompt: Sequence[int] | Prompts, steps: int) -> tuple[float, float]:
    """Seconds for the prefill with its token, and for each step after it."""
    start = time.perf_counter()
    tokens = decoder(prompt, 1 + steps)
    next(tokens)
    prefilled = time.perf_counter()
    for _ in tokens:
        pass
    return prefilled - start, (time.perf_counter() - prefilled) / max(1, steps)


def peak_memory() -> int:
    """In bytes. Linux's `getrusage` would count the parent's peak as this process's."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def finish_loading() -> None:
    """Wait for our thread that copies mapped weights, which would slow whichever side is timed."""
    if native := sys.modules.get("tensorproof.backends.cpu._native"):
        native.finish_copying()


def serve(kind: str, settings: dict[str, object]) -> None:
    """Answer each line of standard input, a request and its arguments in JSON, with a line."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for whatever the library prints
    kinds: dict[str, Callable[..., Engine]] = {
        "tensorproof": Tensorproof,
        "transformers": Transformers,
        "llama.cpp": LlamaCpp,
    }
    engine = kinds[kind](**settings)

    def decode(prompts: Prompts, count: int) -> Iterator[object]:
        return (
            engine.batch(prompts, count) if len(prompts) > 1 else engine.tokens(prompts[0], count)
        )

    def save_logits(parts: Prompts, path: str) -> None:
        with open(path, "wb") as file:  # One at a time, so that they add nothing to the peak.
            for logits in engine.logits(parts):
                np.save(file, logits)

    requests: dict[str, Callable[..., object]] = {
        "finish": finish_loading,
        "describe": lambda: engine.description,
        "time": lambda prompts, steps: timed(decode, prompts, steps),
        "begin": lambda prompts, count, taken: list(islice(decode(prompts, count), taken)),
        "logits": save_logits,
        "memory": peak_memory,
    }
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        print(json.dumps(requests[request](*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
