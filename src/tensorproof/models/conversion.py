"""`convert` and `merge`: a model, written again to a new folder or GGUF file."""

from collections.abc import Callable

from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.models.formats.source import Name
from tensorproof.models.loading import conversion_options
from tensorproof.models.lora.checkpoint import AdaptedCheckpoint
from tensorproof.models.lora.merging import MergeReport, write_merged
from tensorproof.models.model import Model, as_checkpoint
from tensorproof.models.quantization.output import write_model


def convert(
    model: Name | Model,
    out: Name,
    *,
    bits: int | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write a model to the new folder `out`, or to a GGUF file by that name, a tensor at a time.

    `bits` quantizes its matrices to 4 or 8 bits, and `dtype` converts all else. `progress` gets the
    count of the tensors that are written, and of all.
    """
    path, floats = conversion_options(out, bits, dtype)
    device, checkpoint = resolve_device(device), as_checkpoint(model)
    write_model(checkpoint, path, bits=bits, dtype=floats, device=device, progress=progress)


def merge(
    model: Name | Model,
    adapter: Name,
    out: Name,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> MergeReport:
    """Write a model to the new folder or GGUF file `out`, with a LoRA adapter in its weights.

    Without `dtype`, the weights keep their own if it holds the update, and are widened if not. The
    result says what rounding left of the update.
    """
    path, floats = conversion_options(out, None, dtype)
    device, adapted = resolve_device(device), as_checkpoint(model, adapter)
    assert isinstance(adapted, AdaptedCheckpoint)
    return write_merged(adapted, path, floats, device)
