"""Writes a checkpoint in the format that the output's name asks for."""

from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.source import names_gguf
from tensorproof.models.quantization.conversion import Progress, write_folder


def write_model(
    checkpoint: Checkpoint,
    path: Path,
    *,
    bits: int | None,
    dtype: tp.DType | None,
    device: str,
    progress: Progress | None = None,
) -> None:
    if names_gguf(path):
        from tensorproof.models.quantization.gguf_conversion import write_gguf

        write_gguf(checkpoint, path, bits=bits, dtype=dtype, device=device, progress=progress)
    else:
        write_folder(checkpoint, path, bits=bits, dtype=dtype, device=device, progress=progress)
