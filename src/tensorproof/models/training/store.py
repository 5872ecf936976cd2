"""A run's folder: its checkpoint, its log and its result. A file is replaced whole, or not."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorproof.files import is_draft, replacing, replacing_in, sync
from tensorproof.models.formats.source import CONFIG_FILE
from tensorproof.models.training import checkpoint
from tensorproof.models.training.checkpoint import Saved
from tensorproof.models.training.exports import digest_of, holds_weights, replaceable
from tensorproof.models.training.trainer import Trainer

CHECKPOINT_FILE = "checkpoint.safetensors"
LOG_FILE = "log.jsonl"
# While the result is a checkpoint behind, this lists the digests by which it is known as the run's.
_BEHIND_FILE = ".tensorproof-behind"
_FORMAT_1_DRAFTS = ".tensorproof-drafts"

Record = dict[str, Any]


class Store:
    """Making one changes nothing, and refuses a folder that holds anything but a run to resume."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        self.resume = resume
        self.saved = self._inspect(checkpoint.verified)
        self._exported: dict[str, str] | None = None  # the digests of the run's own files

    def _inspect(self, read: Callable[[Path], Saved]) -> Saved | None:
        if (self.path / CHECKPOINT_FILE).is_file():
            if self.resume:
                return read(self.path / CHECKPOINT_FILE)
            raise FileExistsError(
                f"{self.path} already holds a run; continue it with `resume=True`, "
                "or choose another place"
            )
        # A run that was killed before its first checkpoint leaves nothing but drafts.
        if self.path.exists() and not (
            self.path.is_dir()
            and all(is_draft(name) or name == _FORMAT_1_DRAFTS for name in os.listdir(self.path))
        ):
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
                _lock(folder)
                is_ours = self._inspect(checkpoint.read_saved) == self.saved
            except (BlockingIOError, FileExistsError):
                is_ours = False
            if not is_ours:
                raise FileExistsError(f"another run is writing to {self.path}")
            shutil.rmtree(self.path / _FORMAT_1_DRAFTS, ignore_errors=True)
            yield
        finally:
            os.close(folder)

    def save(self, trainer: Trainer, saved: Saved, export: Callable[[Path], object]) -> None:
        """Renew the checkpoint, and then the result, which `export` writes into a folder.

        Of the result, only the weights change during a run, so a reader finds no two that clash.
        """
        with self._writing():
            if (self.path / LOG_FILE).exists():
                sync(self.path / LOG_FILE)
            with replacing_in(self.path, last=CONFIG_FILE) as drafts:
                export(drafts)
                files = {f.name: digest_of(f) for f in sorted(drafts.iterdir()) if f.is_file()}
                old = self._to_replace(drafts)
                for draft in list(drafts.iterdir()):
                    if draft.name not in old and (self.path / draft.name).exists():
                        (shutil.rmtree if draft.is_dir() else os.unlink)(draft)
                saved = replace(saved, files=files)
                # The checkpoint comes first: it is what marks the folder as a run's.
                with replacing_in(self.path, last=CHECKPOINT_FILE) as first:
                    checkpoint.write_checkpoint(first / CHECKPOINT_FILE, trainer, saved)
                    if old:
                        (first / _BEHIND_FILE).write_text("\n".join(old.values()))
                self.saved = saved
            self._exported = files
            (self.path / _BEHIND_FILE).unlink(missing_ok=True)

    def _to_replace(self, drafts: Path) -> dict[str, str]:
        if self._exported is not None:
            return {name: d for name, d in self._exported.items() if holds_weights(drafts / name)}
        if self.saved is None:
            return {}
        written = list(self.saved.files.values())
        with suppress(FileNotFoundError):
            written += (self.path / _BEHIND_FILE).read_text().split()
        return replaceable(self.path, drafts, written, self.saved.format == 1)

    def restore(self, trainer: Trainer) -> None:
        assert self.saved is not None
        path, log = self.path / CHECKPOINT_FILE, self.path / LOG_FILE
        with suppress(FileNotFoundError), log.open("rb") as file:
            if (line := file.readline()).endswith(b"\n") and _record_in(line) is None:
                raise FileExistsError(
                    f"{log} is not this run's log, and going on would replace it; move it away"
                )
        if self.saved.format == 1:  # whose log reached the disk before it did
            last = max((record["step"] for record in self.records()), default=self.saved.step)
            if last != self.saved.step:
                raise checkpoint.damaged(path, f"{log} has no step {self.saved.step}")
        checkpoint.restore(path, trainer, self.saved)

    def log(self, record: Record) -> None:
        with self._writing(), (self.path / LOG_FILE).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def records(self) -> Iterator[Record]:
        """The log as far as the checkpoint. A killed run has written more, and perhaps in part."""
        with suppress(FileNotFoundError), (self.path / LOG_FILE).open("rb") as file:
            for record in filter(None, map(_record_in, file)):
                if self.saved and record["step"] <= self.saved.step:
                    yield record

    def rewind_log(self) -> None:
        with self._writing(), replacing(self.path / LOG_FILE) as draft:
            draft.write_text("".join(json.dumps(record) + "\n" for record in self.records()))


def _record_in(line: bytes) -> Record | None:
    with suppress(ValueError, KeyError, TypeError):
        record: Record = json.loads(line)
        if isinstance(record["step"], int):
            return record
    return None


def _lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:  # a network file system that has no locks
        pass
