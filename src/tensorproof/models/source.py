"""Where a checkpoint's files come from: a folder, or a repository on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any, Protocol, TypeAlias

CONFIG_FILE = "config.json"
GGUF_MAGIC = b"GGUF"
NO_PICKLES = (
    "Pickled weights (pytorch_model.bin) can run code and are never read. If you trust them, "
    "convert them with transformers: AutoModelForCausalLM.from_pretrained(OLD).save_pretrained(NEW)"
)
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

Name: TypeAlias = str | os.PathLike[str]


class Source(Protocol):
    name: str

    def find(self, filename: str) -> Path | None:
        """The local path of one of the checkpoint's files, or None if it has no such file."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path

    def find(self, filename: str) -> Path | None:
        path = self._path / filename
        return path if path.is_file() else None


class HubRepository:
    """Downloads each file when it is asked for. Offline, the Hub's cache answers."""

    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, filename: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename))
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated: accept its terms on the Hugging Face Hub, and log in"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub"
            ) from error
        except errors.EntryNotFoundError as error:
            # Offline, a file that is not cached looks like one that the repository lacks.
            if isinstance(error, errors.LocalEntryNotFoundError) and filename == CONFIG_FILE:
                raise FileNotFoundError(
                    f"{self.name} is neither a folder nor a cached model, "
                    "and the Hugging Face Hub did not supply it"
                ) from error
            return None


def open_source(name_or_folder: Name) -> Source:
    path = Path(name_or_folder).expanduser()
    if name_or_folder == "":
        raise ValueError("the model's name is empty; give a folder or a Hugging Face Hub name")
    if path.is_dir():
        return Folder(path)
    if path.suffix in (".bin", ".pt", ".pth", ".ckpt") and path.exists():
        raise ValueError(f"{path} is not a GGUF file. {NO_PICKLES}")
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds {CONFIG_FILE}")
    if isinstance(name_or_folder, str) and HUB_NAME.fullmatch(name_or_folder):
        return HubRepository(name_or_folder)
    raise FileNotFoundError(f"the model folder {path} does not exist")


def is_gguf(name: Name) -> bool:
    """By its name or else by its first bytes, since some programs store one under its hash."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def find_gguf(name: Name) -> Path:
    """A GGUF file, by its path or as OWNER/REPOSITORY/FILE on the Hub."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    repository, filename = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    looks_remote = isinstance(name, str) and filename and HUB_NAME.fullmatch(repository)
    on_hub = looks_remote and not Path(path.parts[0]).exists()
    if on_hub and (found := HubRepository(repository).find(filename)):
        return found
    raise FileNotFoundError(f"the file {path} does not exist")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(data).__name__}")
    return data
