"""What a model's benchmark is asked for, and the sides that then take part."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.bench.models.llama_bench import LlamaBench, Program
from tensorproof.bench.models.llama_files import llama_file
from tensorproof.bench.models.passages import LONG_CONTEXT, ROWS
from tensorproof.bench.models.processes import EngineProcess
from tensorproof.bench.ops.libraries import Ours, is_installed
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.source import find_gguf, is_gguf, split_revision
from tensorproof.models.precision import Compute

OPTIONAL_SIDES = ("transformers", "llama.cpp", "exact")
EXACT = "ours, exact"

_LLAMA_TYPES = {
    "float64": ["F32"],
    "float32": ["F32"],
    "float16": ["F16"],
    "bfloat16": ["F16", "BF16"],  # Either can be the faster.
    "8-bit": ["Q8_0"],
    "4-bit": ["Q4_0"],
}


@dataclass(frozen=True)
class ModelJob:
    name: str
    threads: int
    dtype: tp.DType | None = None
    compute: Compute = None
    bits: int | None = None
    compiled: bool = False
    context: int = LONG_CONTEXT
    plugins: tuple[str, ...] = ()  # the files that register the user's families
    programs: tuple[Program, ...] = ()
    rows: tuple[str, ...] = ROWS
    without: tuple[str, ...] = ()  # of `OPTIONAL_SIDES`
    rounds: int | None = None


def own_side(name: str, job: ModelJob, path: str, ours: Ours, compute: str | None) -> EngineProcess:
    form = {"dtype": job.dtype and job.dtype.name, "compute": compute, "plugins": job.plugins}
    return EngineProcess(
        name, "tensorproof", model=path, threads=job.threads, device=ours.device, **form
    )


def transformers_sides(job: ModelJob, source: Checkpoint, ours: Ours) -> Iterator[EngineProcess]:
    is_plain = type(source) is FolderCheckpoint and source.family.architecture
    if is_plain and "transformers" not in job.without:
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


def _gguf_files(job: ModelJob, source: Checkpoint, weights: str, folder: Path) -> dict[str, Path]:
    """By what a side's name says of each."""
    if is_gguf(job.name):
        return {"": find_gguf(job.name)}
    if source.family.gguf is None:
        raise ValueError(f"the family {source.family.model_type} has no GGUF form")
    if weights not in _LLAMA_TYPES:
        raise ValueError(f"we make no GGUF file of {weights} weights")
    if weights.endswith("-bit") and not is_installed("llama_cpp"):
        raise ValueError("its file is made by its own quantizer: pip install llama-cpp-python")
    return {f" {kind}": llama_file(job.name, folder, kind) for kind in _LLAMA_TYPES[weights]}


def llama_sides(
    job: ModelJob, source: Checkpoint, weights: str, ours: Ours, folder: Path, notes: list[str]
) -> tuple[list[EngineProcess], list[LlamaBench]]:
    """Those through llama.cpp's C interface, and the user's programs."""
    has_library = not (ours.is_gpu or source.family.gguf is None or "llama.cpp" in job.without)
    if has_library and not is_installed("llama_cpp"):
        has_library = False
        if not job.programs:
            notes.append(
                "Timed without llama.cpp. For the comparison: pip install llama-cpp-python, "
                "or name a program with --llama-bench"
            )
    if not has_library and not job.programs:
        return [], []
    try:
        files = _gguf_files(job, source, weights, folder)
    except (OSError, ValueError) as error:
        if job.programs:
            raise ValueError(f"--llama-bench has no file to run: {error}") from None
        notes.append(f"Timed without llama.cpp: {error}")
        return [], []
    engines = [
        EngineProcess(f"llama.cpp{kind}", "llama.cpp", model=str(file), threads=job.threads)
        for kind, file in files.items()
        if has_library
    ]
    names = [program.name for program in job.programs]
    programs = []
    for place, (name, program) in enumerate(zip(names, job.programs, strict=True), 1):
        number = f" ({place})" if names.count(name) > 1 else ""
        programs += [
            LlamaBench(name + number + kind, program, file, job.threads, on_gpu=ours.is_gpu)
            for kind, file in files.items()
        ]
    return engines, programs
