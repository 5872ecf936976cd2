"""Atomic writes: a file or a folder is filled as a draft, and then renamed into its place.

A draft lies in a hidden folder on its target's file system, and its writer holds a lock there. The
kernel drops a lock when its holder dies, which tells a killed run's draft from a live one's.
"""

import fcntl
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".tensorproof-draft-"
_LOCK, _CONTENTS, _JOURNAL = "lock", "contents", "journal.json"
CACHE_VARIABLE = "TENSORPROOF_CACHE_DIR"


def cache_root() -> Path:
    """The user's folder for what can be made again."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensorproof")
    return Path(os.path.expanduser(os.environ.get(CACHE_VARIABLE) or usual)).absolute()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which replaces `path` in one step if nothing fails.

    It has the name of the file that it replaces, and gets its mode. A symbolic link is followed.
    """
    target = Path(os.path.realpath(path))
    with replacing_in(target.parent) as drafts:
        yield drafts / target.name


@contextmanager
def replacing_in(folder: Path, last: str | None = None) -> Iterator[Path]:
    """An empty folder to fill. If nothing fails, each file replaces its namesake in `folder`.

    All are on the disk before the first moves, and the one named `last` moves last.
    """
    with _draft_in(folder) as drafts:
        yield drafts
        _sync_all(drafts)
        _move_all(drafts, folder, last)


@contextmanager
def new_folder(path: Path, last: str | None = None) -> Iterator[Path]:
    """An empty folder to fill, which becomes `path` if nothing fails.

    An empty folder that is there already may be a mount point or a shell's working directory, so
    it is filled and not replaced. Name as `last` the file by which readers know the whole.
    """
    require_vacant(path)
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with _draft_in(target if target.is_dir() else target.parent) as draft:
        yield draft
        _sync_all(draft)
        if not target.exists():
            draft.rename(target)
            _sync_folder(target.parent)
            return
        _require_empty(path, but_for=draft.parent.name)
        journal = {file.name: _stamp(file) for file in draft.iterdir()}
        (draft.parent / _JOURNAL).write_text(json.dumps(journal))
        _move_all(draft, target, last)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A path to write, which becomes `path` if nothing fails and nothing else has come there."""
    require_absent(path)
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with _draft_in(target.parent) as drafts:
        yield (draft := drafts / target.name)
        sync(draft)
        try:
            os.link(draft, target)  # which, unlike a rename, replaces nothing
        except OSError:  # Something is there, or the file system has no links.
            require_absent(path)
            draft.rename(target)
        _sync_folder(target.parent)


def require_absent(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"{path} already exists; choose another name, or remove it")


def require_vacant(path: Path) -> None:
    """Refuse a place that holds something. Ask before the work, and not only after it."""
    for folder in (path, Path(os.path.realpath(path)).parent):
        clear_drafts(folder)
    _require_empty(path)


def is_draft(name: str) -> bool:
    """Whether this entry of a folder holds drafts, of a live run or of a killed one."""
    return name.startswith(_PREFIX)


def clear_drafts(folder: Path) -> None:
    """Remove what killed runs left in `folder`. Every write does so where it puts its own draft."""
    with suppress(OSError):
        for name in filter(is_draft, os.listdir(folder)):
            hidden = folder / name
            with suppress(OSError):  # It is a live run's or another user's, or there are no locks.
                if not hidden.is_symlink():
                    _discard(hidden, _lock(hidden))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _require_empty(path: Path, but_for: str | None = None) -> None:
    if not path.exists():
        return
    names = set(os.listdir(path)) - {but_for} if path.is_dir() else {path.name}
    if names and all(map(is_draft, names)):
        raise FileExistsError(f"another run is writing to {path}, in its folder {min(names)}")
    if names:
        raise FileExistsError(f"{path} already holds something; choose another place, or remove it")


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    clear_drafts(folder)
    while True:
        hidden = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
        try:
            lock = _lock(hidden)
        except (BlockingIOError, FileNotFoundError):
            continue  # Another run came between the two steps, and took it for a killed run's.
        except OSError:  # Where there are no locks, no run clears another's draft.
            lock = None
        break
    try:
        (hidden / _CONTENTS).mkdir()  # with the user's usual permissions, unlike `hidden`
        yield hidden / _CONTENTS
    finally:
        _discard(hidden, lock)


def _lock(hidden: Path) -> int:
    # NFS locks only what is open for writing, and so no folder.
    descriptor = os.open(hidden / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), os.stat(hidden / _LOCK)):
            raise FileNotFoundError(f"{hidden} was cleared")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _discard(hidden: Path, lock: int | None) -> None:
    try:
        with suppress(OSError, ValueError):
            _take_back(hidden)
        shutil.rmtree(hidden, ignore_errors=True)
    finally:
        if lock is not None:
            os.close(lock)
    with suppress(OSError):
        hidden.rmdir()  # NFS keeps an open file's folder.


def _take_back(hidden: Path) -> None:
    """Empty a folder that was filled only in part, of the files that nobody has changed since."""
    if any((hidden / _CONTENTS).iterdir()):
        journal = json.loads((hidden / _JOURNAL).read_bytes())
        for file in hidden.parent.iterdir():
            if file.name in journal and journal[file.name] == _stamp(file):
                file.rename(hidden / _CONTENTS / file.name)


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _move_all(drafts: Path, folder: Path, last: str | None) -> None:
    for draft in sorted(drafts.iterdir(), key=lambda file: (file.name == last, file.name)):
        target = folder / draft.name
        with suppress(OSError):  # There is no such file, or its file system has no modes.
            old = target.stat()
            draft.chmod(stat.S_IMODE(old.st_mode))
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)  # which only root may
        draft.replace(target)
    _sync_folder(folder)


def _sync_all(folder: Path) -> None:
    for path in folder.iterdir():
        (_sync_all if path.is_dir() else sync)(path)
    _sync_folder(folder)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can.
        sync(folder)
