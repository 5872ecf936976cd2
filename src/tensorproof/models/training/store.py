"""A run's folder: its checkpoint, its log and its result. A file is replaced whole, or not."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tensorproof import kernels as tp
from tensorproof.models.checkpoint import converted, refuse_faults
from tensorproof.models.saving import Entry, write_safetensors
from tensorproof.models.tensor_files import FLOAT_DTYPES, metadata_of, tensors_in
from tensorproof.models.training.recipe import Recipe, require_within
from tensorproof.models.training.step import Trainer

FORMAT = 1
CHECKPOINT_FILE = "checkpoint.safetensors"
LOG_FILE = "log.jsonl"
DRAFTS = ".tensorproof-drafts"
_METADATA_KEY = "tensorproof.training"

Record = dict[str, Any]


@dataclass(frozen=True)
class Saved:
    """What a checkpoint says of its run."""

    step: int
    loss_scale: float | None  # only under float16
    recipe: Recipe
    data: str  # the corpus's fingerprint
    settings: dict[str, Any]  # whatever else its command needs to build the same model again


def _read_saved(path: Path) -> Saved:
    try:
        fields = json.loads(metadata_of(path)[_METADATA_KEY])
        version = fields.pop("format")
        if version == FORMAT:
            saved = Saved(**fields | {"recipe": Recipe(**fields["recipe"])})
            require_within("step", saved.step, 0)
            require_within("loss_scale", saved.loss_scale or 1, 1.0)
            return saved
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a checkpoint of tensorproof's, or is damaged") from error
    raise ValueError(
        f"{path} has the checkpoint format {version}, and this version reads only {FORMAT}; "
        "upgrade tensorproof"
    )


class Store:
    """Making one changes nothing, and refuses a folder that holds anything but a run to resume."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        self.resume = resume
        self.saved = self._inspect()

    def _inspect(self) -> Saved | None:
        checkpoint = self.path / CHECKPOINT_FILE
        if checkpoint.is_file():
            if self.resume:
                return _read_saved(checkpoint)
            raise FileExistsError(
                f"{self.path} already holds a run; continue it with --resume, "
                "or choose another place"
            )
        # A run that was killed before its first checkpoint leaves nothing but drafts.
        if self.path.exists() and (not self.path.is_dir() or set(os.listdir(self.path)) - {DRAFTS}):
            lack = ", and no checkpoint to resume" if self.resume else ""
            raise FileExistsError(
                f"{self.path} already holds something{lack}; choose another place, or remove it"
            )
        return None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(f"cannot write to {self.path}: {error.strerror}") from error

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out of the folder. The lock ends with the process, however that ends."""
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = self._inspect() == self.saved
            except (BlockingIOError, FileExistsError):
                is_ours = False
            except OSError:  # a network file system that has no locks
                is_ours = True
            if not is_ours:
                raise FileExistsError(f"another run is writing to {self.path}")
            yield
        finally:
            os.close(folder)

    def publish(self, write: Callable[[Path], object]) -> None:
        """Let `write` fill a folder of drafts, and then move each file into its place."""
        drafts = self.path / DRAFTS
        try:
            with self._writing():
                shutil.rmtree(drafts, ignore_errors=True)
                drafts.mkdir()
                write(drafts)
                files = sorted(drafts.iterdir())
                for file in files:
                    _sync(file)
                for file in files:
                    file.replace(self.path / file.name)
                with suppress(OSError):  # Not every file system syncs a folder.
                    _sync(self.path)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

    def save(self, trainer: Trainer, saved: Saved) -> None:
        metadata = {_METADATA_KEY: json.dumps({"format": FORMAT} | asdict(saved))}
        entries = [Entry.of(name, variable.value) for name, variable in trainer.state().items()]
        if (self.path / LOG_FILE).exists():
            with self._writing():
                _sync(self.path / LOG_FILE)
        self.publish(lambda drafts: write_safetensors(drafts / CHECKPOINT_FILE, entries, metadata))

    def restore(self, trainer: Trainer) -> None:
        assert self.saved is not None
        path, state = self.path / CHECKPOINT_FILE, trainer.state()
        stored = {tensor.name: tensor for tensor in tensors_in(path)}
        faults = {
            "missing": [name for name in state if name not in stored],
            "unexpected": [name for name in stored if name not in state],
            "of another shape or no floats": [
                name
                for name, variable in state.items()
                if (tensor := stored.get(name))
                and (tensor.shape != variable.shape or tensor.dtype_code not in FLOAT_DTYPES)
            ],
        }
        refuse_faults(f"the tensors of {path} do not fit the model", faults)
        for name, variable in state.items():
            for start, chunk in stored[name].chunks():
                rows = tp.asarray(chunk, device=variable.device)
                variable.write(converted(rows, variable.dtype, name), start)
        trainer.steps_taken = self.saved.step
        if trainer.is_scaled and self.saved.loss_scale:
            trainer.loss_scale = self.saved.loss_scale

    def log(self, record: Record) -> None:
        with self._writing(), (self.path / LOG_FILE).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def records(self) -> Iterator[Record]:
        """The log as far as the checkpoint. A killed run has written more, and perhaps in part."""
        with suppress(FileNotFoundError), (self.path / LOG_FILE).open("rb") as file:
            for line in file:
                with suppress(ValueError, KeyError, TypeError):
                    record = json.loads(line)
                    if self.saved and record["step"] <= self.saved.step:
                        yield record

    def rewind_log(self) -> None:
        lines = "".join(json.dumps(record) + "\n" for record in self.records())
        self.publish(lambda drafts: (drafts / LOG_FILE).write_text(lines))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
