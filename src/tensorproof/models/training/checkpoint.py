"""The file from which a run resumes: its weights, AdamW's moments, and a checksum over all."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from tensorproof import kernels as tp
from tensorproof.models.training.format_1 import by_module_names
from tensorproof.models.training.hyperparameters import Hyperparameters, require_within
from tensorproof.models.training.trainer import Trainer
from tensorproof.nn.state import converted, refuse_faults
from tensorproof.serialization.reader import DTYPES, FLOAT_DTYPES, metadata_of, tensors_in
from tensorproof.serialization.writer import Entry, write_safetensors

FORMAT = 2
_METADATA_KEY = "tensorproof.training"
_CHECKSUM_KEY = "tensorproof.sha256"
_BLANK = "0" * 64
_CHECKSUM_WITHIN = 256  # bytes from the file's start


@dataclass(frozen=True)
class Saved:
    """What a checkpoint says of its run."""

    step: int
    loss_scale: float | None  # only under float16
    hyper: Hyperparameters
    data: str  # the corpus's fingerprint
    settings: dict[str, Any]  # whatever else its command needs to build the same model again
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each that was exported
    format: int = FORMAT


def _fields(saved: Saved) -> dict[str, object]:
    return {("recipe" if key == "hyper" else key): value for key, value in asdict(saved).items()}


def write_checkpoint(path: Path, trainer: Trainer, saved: Saved) -> None:
    metadata = {_CHECKSUM_KEY: _BLANK, _METADATA_KEY: json.dumps(_fields(saved))}
    entries = [Entry.of(name, variable.value) for name, variable in trainer.state().items()]
    write_safetensors(path, entries, metadata)
    with path.open("r+b") as file:
        _, checksum = _checksums(file)
        file.seek(0)
        file.seek(file.read(_CHECKSUM_WITHIN).index(_BLANK.encode()))
        file.write(checksum)


def _checksums(file: BinaryIO) -> tuple[bytes, bytes]:
    """The one that the file states, and that of its bytes with zeros in its place. Or two empty."""
    before, key, after = file.read(_CHECKSUM_WITHIN).partition(f'"{_CHECKSUM_KEY}":"'.encode())
    if not key:
        return b"", b""
    digest = hashlib.sha256(before + key + _BLANK.encode() + after[len(_BLANK) :])
    while block := file.read(2**20):
        digest.update(block)
    return after[: len(_BLANK)], digest.hexdigest().encode()


def damaged(path: Path, sign: str) -> ValueError:
    return ValueError(f"{path} is damaged, and cannot be resumed: {sign}. Nothing was changed")


def verified(path: Path) -> Saved:
    """As `read_saved`, once the whole file has been read and found to meet its checksum."""
    with path.open("rb") as file:
        stated, found = _checksums(file)
    if stated != found:
        raise damaged(path, "its checksum does not match")
    saved = read_saved(path)
    if saved.format > 1 and not stated:
        raise damaged(path, "it has lost its checksum")
    return saved


def read_saved(path: Path) -> Saved:
    try:
        fields = json.loads(metadata_of(path)[_METADATA_KEY])
        if (version := fields["format"]) in (1, FORMAT):
            saved = Saved(hyper=Hyperparameters(**fields.pop("recipe")), **fields)
            require_within("step", saved.step, 0)
            require_within("loss scale", saved.loss_scale or 1, 1.0)
            return saved
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a checkpoint of tensorproof's, or is damaged") from error
    raise ValueError(
        f"{path} has the checkpoint format {version}, and this version reads only 1 and {FORMAT}; "
        "upgrade tensorproof"
    )


def restore(path: Path, trainer: Trainer, saved: Saved) -> None:
    state = trainer.state()
    stored = {tensor.name: tensor for tensor in tensors_in(path)}
    if saved.format == 1:
        stored = by_module_names(stored, {name: variable.shape for name, variable in state.items()})
    faults = {
        "missing": [name for name in state if name not in stored],
        "unexpected": [name for name in stored if name not in state],
        "of another shape or no floats": [
            name
            for name, variable in state.items()
            if (tensor := stored.get(name))
            and (
                tensor.shape != variable.shape
                or tensor.dtype_code not in (FLOAT_DTYPES if variable.dtype.is_float else DTYPES)
            )
        ],
    }
    refuse_faults(f"the tensors of {path} do not fit the model", faults)
    for name, variable in state.items():
        if not variable.ndim:
            variable.assign(converted(stored[name].read(variable.device), variable.dtype, name))
        for start, chunk in stored[name].chunks() if variable.ndim else ():
            rows = tp.asarray(chunk, device=variable.device)
            variable.write(converted(rows, variable.dtype, name), start)
    if saved.format == 1:
        _require_possible(path, trainer, saved.hyper)
    trainer.resume_after(saved.step)
    if trainer.is_scaled and saved.loss_scale:
        trainer.loss_scale = saved.loss_scale


def _require_possible(path: Path, trainer: Trainer, hyper: Hyperparameters) -> None:
    """For want of a checksum: the state is finite, and AdamW can have led to it.

    The moments average the same gradients, so by Cauchy-Schwarz the second bounds the first.
    """
    state = {name: variable.value for name, variable in trainer.state().items()}
    for name, tensor in state.items():
        if not tp.all(tp.isfinite(tensor)):
            raise damaged(path, f"{name} holds NaN or inf")
    if hyper.beta1**2 >= hyper.beta2:
        return
    ratio = (1 - hyper.beta1) / math.sqrt((1 - hyper.beta2) * (1 - hyper.beta1**2 / hyper.beta2))
    for name in trainer.parameters():
        # With room for rounding, and for squares that underflowed.
        most = 1.01 * ratio * tp.sqrt(state[f"second/{name}"]) + 1e-15
        if not tp.all(tp.abs(state[f"first/{name}"]) <= most):
            raise damaged(path, f"no gradients give the moments that it has for {name}")
