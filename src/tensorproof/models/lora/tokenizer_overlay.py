"""An adapter's own tokenizer files and chat templates, laid over its base's."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.folder import FolderCheckpoint
from tensorproof.models.formats.source import CONFIG_FILE, Folder, Source
from tensorproof.models.formats.tokenizer_files import (
    OLD_TEMPLATE_FILE,
    TEMPLATE_FILE,
    TEMPLATES_FOLDER,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    read_templates,
    read_tokenizer,
    with_special_tokens,
)
from tensorproof.models.text.chat_template import ChatTemplate

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class _Adapted:
    """A base's tokenizer files, as an adapter's replace them."""

    def __init__(self, adapter: Source, base: Source) -> None:
        self.name = adapter.name
        self._adapter, self._base = adapter, base
        # The base's added tokens and settings need not fit another vocabulary.
        self._is_complete = any(map(adapter.find, VOCABULARY_FILES))

    def find(self, filename: str) -> Path | None:
        if filename not in TOKENIZER_FILES:
            return self._base.find(filename)
        path = self._adapter.find(filename)
        return path if path or self._is_complete else self._base.find(filename)

    def templates(self) -> dict[str, str]:
        return read_templates(self._adapter) or read_templates(self._base)


def _has_tokenizer_files(adapter: Source) -> bool:
    return any(map(adapter.find, TOKENIZER_FILES))


@contextmanager
def _adapted(adapter: Source, base: Checkpoint) -> Iterator[_Adapted]:
    if isinstance(base, FolderCheckpoint):
        yield _Adapted(adapter, base.source)
        return
    # Any other has none to replace, until they are written as `merge` writes them.
    with tempfile.TemporaryDirectory() as name:
        base.write_companions(Path(name))
        model_type = base.family.model_type
        Path(name, CONFIG_FILE).write_text(json.dumps({"model_type": model_type}))
        yield _Adapted(adapter, Folder(Path(name)))


def adapter_tokenizer(adapter: Source, base: Checkpoint) -> "Tokenizer | None":
    """The tokenizer that the adapter was saved with, or else the base's."""
    if not _has_tokenizer_files(adapter):
        return base.tokenizer()
    with _adapted(adapter, base) as files:
        return read_tokenizer(files)


def adapter_template(adapter: Source, base: Checkpoint) -> ChatTemplate | None:
    """The chat template that the adapter was saved with, or else the base's."""
    if not (_has_tokenizer_files(adapter) or read_templates(adapter)):
        return base.chat_template()
    with _adapted(adapter, base) as files:
        return with_special_tokens(files, files.templates(), usual=True)


def copy_adapter_companions(adapter: Source, base: Checkpoint, folder: Path) -> None:
    """Put an adapter's tokenizer and templates in place of its base's, which `folder` holds."""
    if not (_has_tokenizer_files(adapter) or read_templates(adapter)):
        return
    with _adapted(adapter, base) as files:
        for name in TOKENIZER_FILES:
            if path := files.find(name):
                shutil.copyfile(path, folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        templates = files.templates()
    for name in (TEMPLATE_FILE, OLD_TEMPLATE_FILE):
        (folder / name).unlink(missing_ok=True)
    if (folder / TEMPLATES_FOLDER).is_dir():
        shutil.rmtree(folder / TEMPLATES_FOLDER)
    # As files, they also win over any that tokenizer_config.json holds.
    for name, text in templates.items():
        if not re.fullmatch(r"[\w. -]+", name):
            raise ValueError(f"{adapter.name}: no file can hold a chat template named {name!r}")
        path = folder / (TEMPLATE_FILE if name == "default" else f"{TEMPLATES_FOLDER}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
