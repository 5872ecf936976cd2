"""`tensorproof bench --model` and `--train`: from their options to a job, and its report."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorproof.backends import host
from tensorproof.cli.bench_sides import ours_on, torch_beside
from tensorproof.cli.common import UsageError, err
from tensorproof.cli.interrupts import unwinding_on_sigterm
from tensorproof.cli.model_options import usage_errors

if TYPE_CHECKING:
    from tensorproof.bench.report import Report
    from tensorproof.kernels.dtypes import DType


@dataclass(frozen=True)
class Options:
    """Those that both kinds take."""

    device: str
    threads: int | None
    dtypes: list[str]
    rows: list[str]
    without: list[str]
    rounds: int | None
    compiled: bool


def _one_dtype(dtypes: list[str], beside: str) -> "DType | None":
    from tensorproof.models.loading import float_dtype

    if len(dtypes) > 1:
        raise UsageError(f"{beside} takes one --dtype")
    with usage_errors():
        return float_dtype("--dtype", dtypes[0] if dtypes else None)


def _among(names: list[str], known: Collection[str], option: str) -> tuple[str, ...]:
    for name in names:
        if name.lower() not in known:
            raise UsageError(f"{option} takes {', '.join(known)}, not {name!r:.40}")
    return tuple(dict.fromkeys(map(str.lower, names)))


@unwinding_on_sigterm()  # It keeps copies of the model in a temporary folder.
def bench_model(
    options: Options,
    model: str,
    compute: str | None,
    bits: int | None,
    context: int | None,
    programs: list[str],
    plugins: tuple[str, ...],
) -> "Report":
    from tensorproof.bench.models import random_models
    from tensorproof.bench.models.decoding import run_decoding
    from tensorproof.bench.models.llama_bench import Program
    from tensorproof.bench.models.passages import LONG_CONTEXT, ROWS
    from tensorproof.bench.models.sides import OPTIONAL_SIDES, ModelJob
    from tensorproof.models.formats.source import is_gguf
    from tensorproof.models.precision import compute_setting

    dtype = _one_dtype(options.dtypes, "--model")
    if bits not in (None, 4, 8):
        raise UsageError(f"--bits is 4 or 8, not {bits}; for 16 bits use --dtype")
    rows = _among(options.rows, ROWS, "with --model, --row") or ROWS
    without = _among(options.without, OPTIONAL_SIDES, "with --model, --without")
    with usage_errors():
        entering, is_random = compute_setting(compute), random_models.parse(model) is not None
    if is_random and (bits or dtype):
        raise UsageError("a random model has its format in its name, as in random:1b:Q4_0")
    try:
        named = tuple(map(Program.named, programs))
    except ValueError as error:
        raise UsageError(f"--llama-bench: {error}") from None
    ours = ours_on(options.device, options.threads)
    wants_torch = not (is_random or is_gguf(model) or "transformers" in without)
    if not (wants_torch and torch_beside(ours, options.threads, "torch", "transformers")):
        without += ("transformers",)
    err.print(f"Timing {model}")
    job = ModelJob(
        name=model,
        threads=options.threads or host.usable_cores(),
        dtype=dtype,
        compute=entering,
        bits=bits,
        compiled=options.compiled,
        context=context or LONG_CONTEXT,
        plugins=plugins,
        programs=named,
        rows=rows,
        without=without,
        rounds=options.rounds,
    )
    return run_decoding(job, ours)


def bench_training(options: Options, shapes: str | None) -> "Report":
    from tensorproof.bench.models.training import RECIPES, TrainingJob, run_training
    from tensorproof.kernels.dtypes import float32, float64

    compute = _one_dtype(options.dtypes, "--train") or float32
    if compute is float64 or shapes not in (None, "standard", "gpu"):
        raise UsageError("--train takes float32 or a 16-bit --dtype, and standard or gpu --shapes")
    if shapes and options.rows:
        raise UsageError("with --train, give --row or --shapes, not both")
    names = _among(options.rows, RECIPES, "with --train, --row")
    eager = not _among(options.without, ["eager"], "with --train, --without")
    ours = ours_on(options.device, options.threads)
    is_large = ours.is_gpu if shapes is None else shapes == "gpu"
    recipes = [RECIPES[name] for name in names or ["gpt2-gpu" if is_large else "nanogpt"]]
    peer = torch_beside(ours, options.threads, "torch") if eager or options.compiled else None
    job = TrainingJob(recipes, compute, eager, options.compiled, options.rounds)
    return run_training(job, ours, peer)
