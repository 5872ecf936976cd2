"""Where a checkpoint's files come from: a folder, or a repository on the Hugging Face Hub."""

import glob
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from tensorproof.models.config import Config
from tensorproof.models.formats.hub import HubRepository
from tensorproof.serialization.pinned import PinnedFile, changed, refuse_lfs_pointer, version_of

CONFIG_FILE = "config.json"
GGUF_MAGIC = b"GGUF"
NO_PICKLES = (
    "Pickled weights (pytorch_model.bin) can run code and are never read. If you trust them, "
    "convert them with transformers: AutoModelForCausalLM.from_pretrained(OLD).save_pretrained(NEW)"
)
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
WEIGHTS = ("*.safetensors", "weights.json")
_TOKENIZERS = ("tokenizer.json", "vocab.json", "tokenizer.model")

Name: TypeAlias = str | os.PathLike[str]


class Source(Protocol):
    name: str
    is_fixed: bool
    """Whether its files can never change."""

    def find(self, filename: str) -> Path | None:
        """The local path of one of the checkpoint's files, or None if it has no such file."""

    def names(self, folder: str) -> list[str]:
        """Of the files directly in a subfolder, in order."""

    def hold(self, filenames: Iterable[str]) -> None:
        """Settle these small files now, for a command that finds them later."""

    def confirm(self) -> None:
        """Raise unless the small files that were found are still what they were."""

    def require_known(self, filename: str) -> None:
        """Raise if `find` could only assume that this file is absent."""


class Folder:
    """A small file may be opened by its path several times, so each is watched for changes.

    Weights are not: their reader opens them once.
    """

    is_fixed = False

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._seen: dict[str, tuple[object, int] | None] = {}  # each one's version and checksum

    def find(self, filename: str) -> Path | None:
        path = self._path / filename
        if not any(map(path.match, WEIGHTS)):
            self._watch(filename)
        if path.is_file():
            refuse_lfs_pointer(path)
            return path
        if path.is_symlink():
            raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is no file")
        return None

    def names(self, folder: str) -> list[str]:
        return sorted(path.name for path in (self._path / folder).glob("*") if not path.is_dir())

    def hold(self, filenames: Iterable[str]) -> None:
        for filename in filenames:
            self._watch(filename)

    def confirm(self) -> None:
        self.hold(list(self._seen))

    def require_known(self, filename: str) -> None:
        pass

    def _watch(self, filename: str) -> None:
        path, now = self._path / filename, None
        before = self._seen.get(filename)
        if path.is_file():
            version = version_of(path.stat())
            # A trainer saves the same config and tokenizer again with each checkpoint.
            now = before if before and before[0] == version else (version, _checksum(path))
        if filename in self._seen and (before and before[1]) != (now and now[1]):
            raise changed(path)
        self._seen[filename] = now


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**16):
            checksum = zlib.crc32(block, checksum)
    return checksum


def split_revision(name: str) -> tuple[str, str | None]:
    """NAME@REVISION as its two parts. A path that exists is whole, whatever it holds."""
    bare, at, revision = name.partition("@")
    is_on_hub = at and HUB_NAME.fullmatch("/".join(bare.split("/")[:2]))
    return (bare, revision) if is_on_hub and not os.path.exists(name) else (name, None)


def with_revision(name: Name, revision: str | None) -> Name:
    if revision is None:
        return name
    if not isinstance(revision, str):
        raise TypeError(f"revision must be a str, not {type(revision).__name__}")
    if isinstance(name, str) and (named := split_revision(name)[1]) is not None:
        if named != revision:
            raise ValueError(f"{name} names another revision than {revision!r}; give only one")
        return name
    if not isinstance(name, str) or Path(name).expanduser().exists():
        raise ValueError(f"{name} is a path, and only a name on the Hub can have a revision")
    return f"{name}@{revision}"


def open_source(name_or_folder: Name, sought: Collection[str] = _TOKENIZERS) -> Source:
    """A commit in the Hub's cache serves if it has a file that one of the globs `sought` fits."""
    path = Path(name_or_folder).expanduser()
    if name_or_folder == "":
        raise ValueError("the model's name is empty; give a folder or a Hugging Face Hub name")
    if path.is_dir():
        return Folder(path)
    if path.suffix in (".bin", ".pt", ".pth", ".ckpt") and path.exists():
        raise ValueError(f"{path} is not a GGUF file. {NO_PICKLES}")
    if path.is_file():
        refuse_lfs_pointer(path)
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds {CONFIG_FILE}")
    if isinstance(name_or_folder, str):
        repository, revision = split_revision(name_or_folder)
        if HUB_NAME.fullmatch(repository):
            return HubRepository(repository, revision, sought, CONFIG_FILE)
    raise FileNotFoundError(f"the model folder {path} does not exist")


def names_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def is_gguf(name: Name) -> bool:
    """By its name or else by its first bytes, since some programs store one under its hash."""
    path = Path(split_revision(name)[0] if isinstance(name, str) else name).expanduser()
    if names_gguf(path):
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def _on_hub(name: Name) -> tuple[HubRepository, str]:
    path = Path(name).expanduser()
    bare, revision = split_revision(os.fspath(path))
    parts = Path(bare).parts
    repository, filename = "/".join(parts[:2]), "/".join(parts[2:])
    looks_remote = isinstance(name, str) and filename and HUB_NAME.fullmatch(repository)
    if not looks_remote or ".." in parts or Path(parts[0]).exists():
        raise FileNotFoundError(f"the file {path} does not exist")
    return HubRepository(repository, revision, [glob.escape(filename)], filename), filename


def find_gguf(name: Name) -> Path:
    """A GGUF file, by its path or as OWNER/REPOSITORY/FILE on the Hub."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    source, filename = _on_hub(name)
    if found := source.find(filename):
        return found
    raise FileNotFoundError(f"the file {filename} does not exist in {source.name} on the Hub")


def gguf_finder(name: Name) -> Callable[[str], Path | None]:
    """Finds the files beside a GGUF file, which on the Hub are of the same commit."""
    path = Path(name).expanduser()
    if path.is_file():
        return lambda other: path.with_name(other) if path.with_name(other).is_file() else None
    source, filename = _on_hub(name)
    return lambda other: source.find(Path(filename).with_name(other).as_posix())


def are_same(first: Name, second: Name) -> bool:
    paths = [Path(name).expanduser() for name in (first, second)]
    return paths[0].samefile(paths[1]) if all(map(Path.exists, paths)) else first == second


def read_json_object(path: Path) -> dict[str, Any]:
    file = PinnedFile(path)
    text = file.read(0, file.size)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(data).__name__}")
    return data


def read_config(path: Path) -> Config:
    return Config(path, read_json_object(path))
