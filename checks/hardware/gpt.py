"""A GPT of GPT-2's size with random weights, on one device and on the processor.

Usage: python -m hardware.gpt DEVICE REPORT [quantized]
"""

import math
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.decoding import mean_kl, time_decoders
from tensorproof.bench.workloads import Array
from tensorproof.cli.common import write_json
from tensorproof.kernels.devices import resolve_device, why_unusable
from tensorproof.models.config import Config, parameter_shapes
from tensorproof.models.generation.loop import continue_tokens
from tensorproof.models.generation.sampling import Sampler
from tensorproof.models.gpt import GPT
from tensorproof.models.weights import Quantized, Weight

FORMAT = 1
LARGEST_KL = 1e-6
GPT2 = Config(vocab_size=50257, context=1024, width=768, layers=12, heads=12, mlp_width=3072)
PROMPT_TOKENS = 96
DECODE_TOKENS = 16
# GPT-2's own initial weights give nearly uniform predictions, whose KL would hide a product in
# TF32. These are about as sharp as a trained model's.
LOGIT_SPREAD = 4.0
# Bits, group and whether there are biases, for the matrices that are not Q4_0.
_FORMS = {"tokens": (8, 32, False), "qkv": (4, 32, True), "mlp_out": (8, 16, False)}


def reference_device(device: str) -> str | None:
    """A device on the processor that shares no kernel with `device`."""
    others = (name for name in ("cpu", "numpy") if name != device.partition(":")[0])
    return next((name for name in others if not why_unusable(name)), None)


def random_weights(config: Config) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in parameter_shapes(config).items():
        values = rng.standard_normal(shape, dtype=np.float32)
        if len(shape) == 1:
            values /= 10
            values += name.endswith("norm.weight")
        else:
            values *= (1 if name.startswith("blocks.") else LOGIT_SPREAD) / math.sqrt(shape[1])
        weights[name] = values
    return weights


def in_codes(name: str, values: Array, device: str) -> Quantized:
    """Random codes with the spread of `values`, in the forms that a GGUF file mixes."""
    bits, group, has_biases = _FORMS.get(name.split(".")[-2], (4, 32, False))
    rng, (count, width) = np.random.default_rng(zlib.crc32(name.encode())), values.shape
    codes = rng.integers(2**32, size=(count, width * bits // 32), dtype=np.uint32)
    step = float(values[0].std()) * math.sqrt(12) / 2**bits
    scales = step * rng.uniform(0.5, 1.5, (count, width // group))
    scales *= rng.choice((-1, 1), scales.shape)
    on_device = partial(tp.asarray, dtype=tp.float16, device=device)
    biases = on_device(scales * -(2**bits - 1) / 2) if has_biases else None
    return Quantized(tp.asarray(codes, device=device), on_device(scales), biases, bits)


def build(
    config: Config, weights: Mapping[str, Array], device: str, quantized: bool = False
) -> GPT:
    parameters: dict[str, Weight] = {
        name: in_codes(name, values, device)
        if quantized and values.ndim == 2
        else tp.asarray(values, device=device)
        for name, values in weights.items()
    }
    return GPT(config, parameters, dtype=tp.float32, compute=tp.float32)


def random_ids(config: Config, *shape: int) -> Array:
    return np.random.default_rng(1).integers(config.vocab_size, size=shape)


def finite(figure: float) -> float | None:
    """JSON has no NaN."""
    return figure if math.isfinite(figure) else None


def decoded_logits(gpt: GPT, ids: Array) -> Array:
    """A prefill and then single cached steps, because the two run different kernels."""
    cache = gpt.new_cache(ids.shape[1])
    pieces = np.split(ids, range(PROMPT_TOKENS, ids.shape[1]), axis=1)
    logits = [gpt(tp.asarray(piece, device=gpt.device), cache).numpy() for piece in pieces]
    return np.concatenate(logits, axis=1)


def compare(device: str, path: Path, config: Config = GPT2, quantized: bool = False) -> None:
    device, reference = resolve_device(device), reference_device(device)
    weights = random_weights(config)
    ids = random_ids(config, 1, PROMPT_TOKENS + DECODE_TOKENS)
    wanted = build(config, weights, str(reference), quantized)(tp.asarray(ids, device=reference))
    gpt = build(config, weights, device, quantized)
    with np.errstate(invalid="ignore"):
        kl = mean_kl(wanted.numpy(), decoded_logits(gpt, ids))
    report: dict[str, Any] = {
        "format": FORMAT,
        "device": device,
        "reference": reference,
        "parameters": sum(values.size for values in weights.values()),
        "prompt_tokens": PROMPT_TOKENS,
        "decode_tokens": DECODE_TOKENS,
        "mean_kl": finite(kl),
    }
    write_json(path, report)
    if kl <= LARGEST_KL:
        decoder = partial(continue_tokens, gpt, sampler=Sampler(device, temperature=0))
        [speed] = time_decoders([decoder], ids[0, :PROMPT_TOKENS].tolist(), DECODE_TOKENS)
        write_json(path, report | {"speed": speed})


def run_as_program(check: Callable[[str, Path], None]) -> None:
    try:
        check(sys.argv[1], Path(sys.argv[2]))
    except (tp.DeviceError, ValueError, MemoryError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    run_as_program(partial(compare, quantized=sys.argv[3:] == ["quantized"]))
