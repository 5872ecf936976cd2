"""One commit of a repository on the Hugging Face Hub, through the cache that transformers uses.

The cache has a commit's files in snapshots/COMMIT, a mark in .no_exist/COMMIT for each that the Hub
said is absent, and a branch's last known commit in refs/BRANCH. A file in neither place is unknown.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorproof.files import replacing
from tensorproof.serialization.pinned import refuse_lfs_pointer

# For a question that a cached model can do without.
BRIEF_SECONDS = 2.0

_COMMIT = re.compile("[0-9a-f]{40}")
_REVISION = re.compile(r"(?!.*\.\.)\w[\w.+=@-]*(/\w[\w.+=@-]*)*")
# Whatever loads a model asks for these, so a cache in which one is unknown is incomplete.
_ALWAYS_ASKED = ("config.json", "generation_config.json", "tokenizer.json")
_WEIGHTS = (".safetensors", ".safetensors.index.json", ".gguf")
# Where the cache has lists of a commit's files: ours, by who began the commit, and the library's.
_OURS, _INHERITED, _OF_LIBRARY = "tensorproof", "tensorproof/inherited", "trees"


class HubRepository:
    """A cached commit that has one of the globs `sought` is used, and the Hub is not asked for a
    newer. Otherwise the Hub's answer for the file `first` tells the commit.
    """

    is_fixed = True

    def __init__(
        self, repository: str, revision: str | None, sought: Collection[str], first: str
    ) -> None:
        from huggingface_hub import constants

        self.name = repository if revision is None else f"{repository}@{revision}"
        revision = "main" if revision is None else revision
        if not _REVISION.fullmatch(revision):
            raise ValueError(f"{self.name}: a revision is a branch, a tag or a commit's hash")
        if "--" in repository:  # which would name another repository's cache
            raise self._no_such_model()
        self._repository = repository
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        self._has_asked = False
        self._failure: str | None = None
        self._assumed_absent: set[str] = set()

        self.commit = revision
        with suppress(OSError):
            self.commit = (self._cache / "refs" / revision).read_text().strip()
        self._was_cached = any(any(self._snapshot.glob(pattern)) for pattern in sought)
        if not (self._was_cached and _COMMIT.fullmatch(self.commit)):
            self._begin(revision, first)
        self._is_inherited = self._was_cached and not self._listing_path(_OURS).exists()
        """Whether another program chose which files to cache."""
        self._files = self._cached_listing()

    @property
    def _snapshot(self) -> Path:
        return self._cache / "snapshots" / self.commit

    def _listing_path(self, folder: str) -> Path:
        return self._cache / folder / f"{self.commit}.json"

    def _cached_listing(self) -> Collection[str] | None:
        for folder in (_OURS, _INHERITED, _OF_LIBRARY):
            with suppress(OSError, ValueError, KeyError, TypeError):
                return frozenset(json.loads(self._listing_path(folder).read_bytes())["files"])
        return None

    def _begin(self, revision: str, first: str) -> None:
        self._has_asked = True
        with self._asking(first):
            commit, _ = self._look_up(first, revision)
            listed_commit, files = self._list(commit or revision)
        self.commit = commit or listed_commit or ""
        if not _COMMIT.fullmatch(self.commit):
            raise self._no_such_model()
        _remember(self._listing_path(_OURS), json.dumps({"files": files}))
        if revision != self.commit:
            _remember(self._cache / "refs" / revision, self.commit)

    def _look_up(
        self, filename: str, revision: str, brief: bool = False
    ) -> tuple[str | None, bool | None]:
        """The commit, and whether it has the file. A download would retry this for two minutes.

        Neither is known from a 404 that gives no reason, as some mirrors' do.
        """
        from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._repository, filename, revision=revision)
        seconds = BRIEF_SECONDS if brief else constants.HF_HUB_ETAG_TIMEOUT
        try:
            return get_hf_file_metadata(url, timeout=seconds).commit_hash, True
        except errors.EntryNotFoundError as error:
            response: Any = getattr(error, "response")  # noqa: B009
            return response.headers.get("X-Repo-Commit"), False
        except errors.HfHubHTTPError as error:
            if type(error) is errors.HfHubHTTPError and error.response.status_code == 404:
                return None, None
            raise

    def _list(self, revision: str, brief: bool = False) -> tuple[str | None, list[str] | None]:
        """The commit and its files, or None for both from a mirror that serves only files."""
        from huggingface_hub import HfApi, constants, errors

        seconds = BRIEF_SECONDS if brief else constants.HF_HUB_ETAG_TIMEOUT
        try:
            info = HfApi().model_info(self._repository, revision=revision, timeout=seconds)
        except errors.HfHubHTTPError as error:
            if error.response.status_code in (400, 403, 404, 405, 501):
                return None, None
            raise
        return info.sha, [file.rfilename for file in info.siblings or ()] or None

    @contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated: accept its terms on the Hugging Face Hub, and log in"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise self._no_such_model() from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name}: the Hugging Face Hub knows no such branch, tag or commit"
            ) from error
        except Exception as error:  # Its versions use three HTTP clients, each with its own errors.
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"status {status}" if status else " ".join(str(error).split())
            if isinstance(error, errors.OfflineModeIsEnabled):
                cause = "HF_HUB_OFFLINE is set"
            raise ConnectionError(
                f"{what} of {self.name} is not cached, and the Hugging Face Hub did not supply it "
                f"({cause or type(error).__name__})"
            ) from error

    def _no_such_model(self) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self.name} is neither a folder nor a model on the Hugging Face Hub"
        )

    def find(self, filename: str) -> Path | None:
        path = self._snapshot / filename
        if not path.is_file() and not self._is_absent(filename):
            exists = self._is_briefly_found if self._can_do_without(filename) else self._exists
            if exists(filename):
                self._download(filename)
        if not path.is_file():
            return None
        refuse_lfs_pointer(path)
        return path

    def _is_absent(self, filename: str) -> bool:
        is_unlisted = self._files is not None and filename not in self._files
        return is_unlisted or (self._cache / ".no_exist" / self.commit / filename).is_file()

    def _exists(self, filename: str, brief: bool = False) -> bool:
        self._has_asked = True
        with self._asking(filename):
            _, exists = self._look_up(filename, self.commit, brief)
        if exists is None and self._files is None and self._is_inherited:
            self._ask_for_listing()
        # A bare 404 is believed only from a server that has shown that it knows this commit.
        if exists is None and (self._is_inherited or self._files) and not self._is_absent(filename):
            raise ConnectionError(f"the Hub did not supply {filename} of {self.name} (status 404)")
        if not exists:
            _remember(self._cache / ".no_exist" / self.commit / filename, "")
        return bool(exists)

    def _ask_for_listing(self) -> None:
        with self._asking("the list of files"):
            _, self._files = self._list(self.commit, brief=True)
        if self._files:
            _remember(self._listing_path(_INHERITED), json.dumps({"files": self._files}))

    def _is_briefly_found(self, filename: str) -> bool:
        with self._doing_without(filename):
            if self._failure is None:
                if not os.access(self._snapshot, os.W_OK):
                    raise PermissionError(f"{self._cache} lacks {filename}, and is read-only")
                return self._exists(filename, brief=True)
        return False

    def _download(self, filename: str) -> None:
        from huggingface_hub import hf_hub_download

        with self._asking(filename):
            hf_hub_download(self._repository, filename, revision=self.commit)
        if not (self._snapshot / filename).is_file():
            raise OSError(f"the Hub gave {self.name}'s {filename} from another commit than asked")

    def _can_do_without(self, filename: str) -> bool:
        """Whether the program that cached this model may never have needed to ask for the file."""
        from huggingface_hub import constants

        if not self._is_inherited or self._files is not None:  # A listed file is known to exist.
            return False
        if filename == "model.safetensors":
            return (self._snapshot / f"{filename}.index.json").is_file()
        if filename == "generation_config.json" and constants.HF_HUB_OFFLINE:
            return True  # as in transformers. Many models have none, and a mirror leaves no mark.
        is_model = any(self._snapshot.glob("model*.safetensors"))
        is_needed = filename.endswith(_WEIGHTS) or (is_model and filename in _ALWAYS_ASKED)
        return not is_needed or self._looks_whole()

    def _looks_whole(self) -> bool:
        """Only a download of the whole repository takes this file, and it marks none as absent."""
        return (self._snapshot / ".gitattributes").is_file()

    @contextmanager
    def _doing_without(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            import logging

            self._failure = str(error)
            logging.getLogger(__name__).warning(
                f"Warning: going on with the cached files alone, since {error}"
            )
        if self._failure is not None:
            self._assumed_absent.add(name)

    def require_known(self, filename: str) -> None:
        if filename in self._assumed_absent and not self._looks_whole():
            raise ConnectionError(
                f"the cache does not tell whether {self.name} has a {filename}, and the Hugging "
                f"Face Hub did not answer; fetch it with `hf download {self._repository} "
                f"{filename} --revision {self.commit}`"
            )

    def names(self, folder: str) -> list[str]:
        # A program that asked for every other file has asked for these too.
        if self._files is None and self._is_inherited and self._has_asked and not self._failure:
            with self._doing_without(folder):
                self._ask_for_listing()
        paths = (self._snapshot / folder).glob("*")
        files = self._files or [f"{folder}/{path.name}" for path in paths if path.is_file()]
        return sorted(Path(file).name for file in files if Path(file).parent == Path(folder))

    def hold(self, filenames: Iterable[str]) -> None:
        """They come with the weights, so that every command then works without the Hub."""
        if self._has_asked and self._failure is None:
            with suppress(OSError, ValueError):  # It fails again if it is needed.
                for filename in filenames:
                    self.find(filename)

    def confirm(self) -> None:
        """A commit never changes."""


def _remember(path: Path, text: str) -> None:
    with suppress(OSError):  # The cache may be shared, and read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(text)
