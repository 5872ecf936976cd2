"""Prefill and greedy decoding of a checkpoint, beside transformers and llama.cpp."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.bench.models.engines import Decoder, timed
from tensorproof.bench.models.processes import EngineError, EngineProcess
from tensorproof.bench.ops.libraries import Ours, is_installed
from tensorproof.bench.ops.runner import first_ceilings, last_ceilings
from tensorproof.bench.ops.workloads import Array, log_softmax
from tensorproof.bench.report import FORMAT, Report
from tensorproof.bench.timing import ROUNDS, Timing
from tensorproof.kernels.quantized_matrix import Quantized, bytes_of
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.source import find_gguf, is_gguf, split_revision
from tensorproof.models.generation.loop import continue_tokens
from tensorproof.models.generation.sampling import Sampler
from tensorproof.models.language_model import LanguageModel
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder
from tensorproof.nn.cache import cached_layers

PROMPT_TOKENS = 256
DECODE_TOKENS = 64
LONG_CONTEXT = 2048
LONG_ROUNDS = 3
COLD_STARTS = 2
COLD_PROMPT_TOKENS = 16
# Wide enough for weights rounded to bfloat16, or to 4 bits. A broken model is far beyond them.
LARGEST_KL, LARGEST_QUANTIZED_KL = 0.1, 1.0

_LLAMA_TYPES = {
    "float64": ["F32"],
    "float32": ["F32"],
    "float16": ["F16"],
    "bfloat16": ["F16", "BF16"],  # Either can be the faster.
    "8-bit": ["Q8_0"],
    "4-bit": ["Q4_0"],
}

# Takes a prompt and a number of steps, and gives the seconds of the prefill and of a step.
Run = Callable[[Sequence[int], int], tuple[float, float]]


@dataclass(frozen=True)
class ModelJob:
    name: str
    threads: int
    dtype: tp.DType | None = None
    compute: tp.DType | None = None
    bits: int | None = None
    with_transformers: bool = False
    compiled: bool = False
    context: int = LONG_CONTEXT
    plugins: tuple[str, ...] = ()  # the files that register the user's families


def mean_kl(wanted_logits: Array, logits: Array) -> float:
    """The KL divergence of the second logits' distributions from the first's, over positions."""
    wanted, got = (log_softmax(x.astype(np.float64)) for x in (wanted_logits, logits))
    return float((np.exp(wanted) * (wanted - got)).sum(axis=-1).mean())


def bytes_per_step(model: LanguageModel, live_tokens: int) -> int:
    """What one decoding step must read: the live cache, and each weight that is not a look-up."""
    roles = model.roles
    looked_up = {table.weight for table in roles.tables} - {roles.output_weight}
    weights = sum(bytes_of(p._stored()) for p in model.module.parameters() if p not in looked_up)
    size = nn.CacheSize(1, live_tokens, model.dtype, model.device)
    with tp.default_device(model.device):
        states = (cast(Any, layer).new_cache(size) for layer in cached_layers(model.module))
        held = (x for state in states if not state.is_shared for x in vars(state).values())
        return weights + sum(x.size * x.dtype.itemsize for x in held if isinstance(x, tp.Variable))


def _weights_of(model: LanguageModel) -> str:
    """The form of the largest matrix but the head."""
    roles = model.roles
    weights = [layer.weight for layer in (*roles.inner_linears.values(), *roles.stacks.values())]
    stored = max(weights or model.module.parameters(), key=lambda weight: weight.size)._stored()
    return stored.kind if isinstance(stored, Quantized) else stored.dtype.name


def _interleaved(
    runs: Sequence[Run], prompt: Sequence[int], steps: int, rounds: int
) -> list[Report]:
    for run in runs:
        # A prompt's length is run, recorded and made ready for replay, in a call each.
        for _ in range(3 if rounds == ROUNDS else 1):
            run(prompt, steps)
    by_round = [[run(prompt, steps) for run in runs] for _ in range(rounds)]

    def record(seconds: Sequence[float], tokens: int) -> Report:
        timing = Timing.of(seconds)
        return asdict(timing) | {"tokens_per_second": tokens / timing.median}

    return [
        {
            "prefill": record([prefill for prefill, _ in seconds], len(prompt)),
            "decode": record([step for _, step in seconds], 1),
        }
        for seconds in zip(*by_round, strict=True)
    ]


def time_decoders(decoders: Sequence[Decoder], prompt: Sequence[int], steps: int) -> list[Report]:
    """For decoders in this process."""
    return _interleaved([partial(timed, decoder) for decoder in decoders], prompt, steps, ROUNDS)


def _peers(
    job: ModelJob, source: Checkpoint, weights: str, ours: Ours, folder: Path, notes: list[str]
) -> Iterator[EngineProcess]:
    is_plain = type(source) is FolderCheckpoint and source.family.architecture
    if job.with_transformers and is_plain:
        name, revision = split_revision(job.name)
        settings = {
            "model": name,
            "revision": revision,
            "threads": job.threads,
            "device": ours.torch_device,
        }
        yield EngineProcess("transformers", "transformers", **settings, compiled=False)
        if job.compiled:
            yield EngineProcess("torch.compile", "transformers", **settings, compiled=True)
    if ours.is_gpu or source.family.gguf is None:
        return
    if not is_installed("llama_cpp"):
        notes.append("Timed without llama.cpp. For the comparison: pip install llama-cpp-python")
        return
    from tensorproof.bench.models.llama_files import llama_file

    context = min(source.context, job.context)
    llama = partial(EngineProcess, kind="llama.cpp", threads=job.threads, context=context)
    if is_gguf(job.name):
        yield llama("llama.cpp", model=str(find_gguf(job.name)))
        return
    try:
        for kind in _LLAMA_TYPES[weights]:
            yield llama(f"llama.cpp {kind}", model=str(llama_file(job.name, folder, kind)))
    except (OSError, ValueError) as error:
        notes.append(f"Timed without llama.cpp: {error}")


def _rows(
    sides: Sequence[EngineProcess], prompt: Sequence[int], steps: int, *, is_long: bool
) -> list[Report]:
    rounds = LONG_ROUNDS if is_long else ROUNDS
    ours, *others = _interleaved([side.time for side in sides], prompt, steps, rounds)
    rows = []
    for phase, own in ours.items():
        peers = {
            side.name: other[phase] | {"ratio": other[phase]["median"] / own["median"]}
            for side, other in zip(sides[1:], others, strict=True)
        }
        first = peers.get("transformers")
        rows.append(
            {
                "phase": f"long {phase}" if is_long else phase,
                "prompt_tokens": len(prompt),
                "ours": own,
                "peers": peers,
                "peer": first,
                "ratio": first["ratio"] if first else None,
            }
        )
    return rows


def run_decoding(job: ModelJob, ours: Ours) -> Report:
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="tensorproof-")))
        source, path = open_checkpoint(job.name), job.name
        context = min(source.context, job.context)
        steps = min(DECODE_TOKENS, context // 4)
        if steps == 0:
            raise ValueError(f"a context of {context} tokens is too short to time")
        length, longest = min(PROMPT_TOKENS, context - steps - 1), context - steps - 1

        # The model's own writing, so that the sides' KL is that of text and not of noise.
        model = source.load(ours.device, job.dtype, None if job.bits else job.compute)
        prompt = list(continue_tokens(model, [0], length, Sampler(ours.device, seed=0)))
        if job.bits:
            path = str(folder / "quantized")
            write_folder(source, Path(path), bits=job.bits, dtype=job.dtype, device=ours.device)
            model = open_checkpoint(path).load(ours.device, job.dtype, job.compute)
        weights = _weights_of(model)
        step_bytes = [bytes_per_step(model, tokens + steps // 2) for tokens in (length, longest)]
        compute = model.compute.name
        del model

        notes: list[str] = []
        form = {"dtype": job.dtype and job.dtype.name, "compute": compute, "plugins": job.plugins}
        own = EngineProcess(
            "ours", "tensorproof", model=path, threads=job.threads, device=ours.device, **form
        )
        sides, facts = [], []
        for side in [own, *_peers(job, source, weights, ours, folder, notes)]:
            held.callback(side.stop)
            try:  # The first start may find its library's files on the disk and not in memory.
                seconds = [side.start(prompt[:COLD_PROMPT_TOKENS]) for _ in range(COLD_STARTS)]
            except EngineError as error:
                if side is own:
                    raise
                notes.append(f"Left out, since {error}")
                continue
            sides.append(side)
            facts.append({"name": side.name, "first_token": min(seconds)} | side.ask("describe"))
            side.time(prompt, steps)
            facts[-1]["peak_memory"] = side.ask("memory")

        reference = _compare(sides, facts, prompt, folder, is_quantized=weights.endswith("-bit"))
        before = first_ceilings(ours, None, None)
        rows = _rows(sides, prompt, steps, is_long=False)
        if longest >= 2 * length:
            rows += _rows(sides, np.resize(prompt, longest).tolist(), steps, is_long=True)
        ceilings = last_ceilings(ours, before)

    memory_rate = ceilings.get("read_bytes") or ceilings.get("copy_bytes")
    for row, nbytes in zip(rows[1::2], step_bytes, strict=False):
        row["bytes"] = nbytes
        row["ceiling_share"] = memory_rate and nbytes / row["ours"]["median"] / memory_rate
    return {
        "format": FORMAT,
        "kind": "model",
        "model": job.name,
        "dtype": weights,
        "compute": compute,
        "device": ours.device,
        "environment": ours.describe(),
        "peer": None if reference == 0 else facts[reference] | {"threads": job.threads},
        "sides": facts,
        "notes": notes,
        "ceilings": ceilings,
        "prompt_tokens": length,
        "decode_tokens": steps,
        "kl_from_peer": facts[0]["kl"],
        "decode_bytes_per_token": step_bytes[0],
        "decode_bandwidth_share": rows[1]["ceiling_share"],
        "rows": rows,
    }


def _compare(
    sides: Sequence[EngineProcess],
    facts: Sequence[Report],
    text: Sequence[int],
    folder: Path,
    *,
    is_quantized: bool,
) -> int:
    """Note each side's KL from the reference, transformers or else ours, and return its place.

    Half of the text is read at once and the rest token by token, so both paths are checked.
    """
    half = len(text) // 2
    parts = [text[:half], *([token] for token in text[half:])]
    reference = int(len(sides) > 1 and sides[1].name == "transformers")
    wanted = sides[reference].logits(parts, folder)
    for place, (side, known) in enumerate(zip(sides, facts, strict=True)):
        known["kl"] = kl = (
            None if place == reference else mean_kl(wanted, side.logits(parts, folder))
        )
        if kl is not None and not kl <= (LARGEST_QUANTIZED_KL if is_quantized else LARGEST_KL):
            raise ValueError(
                f"not timed: the logits of {side.name} differ from those of "
                f"{sides[reference].name} by a KL of {kl:.3g}"
            )
    return reference
