"""The files that options name: what they may replace, and how they are written.

An output replaces nothing that its command reads, and no file but an earlier output of its kind.
That is checked before the work, and again at the write.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any

from tensorproof.cli.earlier_outputs import is_earlier_output
from tensorproof.cli.errors import UsageError
from tensorproof.cli.streams import was_closed, write_all
from tensorproof.files import replacing, require_absent, require_vacant

# The commands' parameters by name. Any other whose value is a Path names an input.
FILE_OUTPUTS = ("json", "html", "junit", "plot", "script", "profile_trace")
FOLDER_OUTPUTS = ("out", "scripts")
GGUF_WRITERS = ("convert", "merge")
NAMED_INPUTS = (
    "model",
    "adapter",
    "init",
    "tokenizer",
    "json_schema",
    "messages",
    "tools",
    "chat_template_kwargs",
    "reference_file",
    "kernel_file",
)

_MODEL_FILE = re.compile(
    r"((adapter|generation|tokenizer)_)?config\.json|tokenizer\.(json|model)|merges\.txt"
    r"|(added_tokens|special_tokens_map|vocab|meta|weights)\.json|log\.jsonl|loss\.png"
    r"|.*\.(jinja|safetensors|safetensors\.index\.json)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Output:
    path: Path
    command: str
    option: str
    inputs: tuple[Path, ...]
    model_folders: tuple[Path, ...]

    @property
    def flag(self) -> str:
        return _flag(self.option)

    def objection(self) -> str | None:
        """Why writing it would harm another file."""
        path = self.path
        for place in (path, _real(path)):
            is_inside = any(_real(place.parent) == _real(folder) for folder in self.model_folders)
            if is_inside and _MODEL_FILE.fullmatch(place.name):
                return f"{path} is one of the model's own files"
        if not path.exists() or path.is_char_device() or path.is_socket():
            return None
        status = path.stat()
        if any(file.exists() and os.path.samestat(status, file.stat()) for file in self.inputs):
            return f"{path} is a file that the command reads"
        if os.path.samestat(status, os.fstat(0)):
            return f"{path} is the command's standard input"
        if path.is_fifo() or _descriptor_of(path) is not None:
            return None
        if path.is_file() and (
            not status.st_size or is_earlier_output(path, self.command, self.option)
        ):
            return None
        return f"{path} exists, and is no earlier output of `{self.command} {self.flag}`"

    def obstacle(self) -> str | None:
        """Why it cannot be written."""
        path, name = self.path, self.flag
        if str(path) == "-":
            return f"{name} needs a file; for standard output use /dev/stdout"
        if path.is_dir():
            return f"{name} needs a file, and {path} is a folder"
        if (descriptor := _descriptor_of(path)) is not None:
            is_open = path.exists() and not was_closed(descriptor)
            return None if is_open else f"{name}: {path} is closed"
        folder = _real(path).parent if path.is_symlink() else path.parent
        if path.exists() and not os.access(path, os.W_OK):
            return f"{name}: no permission to write {path}"
        if path.exists() and not path.is_file():
            return None
        if not folder.is_dir():
            return f"{name}: the folder {folder} does not exist"
        if not os.access(folder, os.W_OK):  # where the draft goes
            return f"{name}: no permission to write in {folder}"
        return None


_claimed: dict[Path, _Output] = {}


def _flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Have a command refuse its unsafe outputs before it begins."""

    @wraps(command)
    def run(**options: Any) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        _refuse_shared_names(given)
        if "out" in given:
            _refuse_file_name(command.__name__, given["out"], given.get("resume", False))
        outputs = list(_outputs(command.__name__, given))
        for output in outputs:
            if obstacle := output.obstacle():
                raise UsageError(obstacle)
            if objection := output.objection():
                raise UsageError(f"{output.flag}: {objection}; choose another name")
        _claimed.update((output.path, output) for output in outputs)
        try:
            command(**options)
        finally:
            _claimed.clear()

    return run


def is_report_due() -> bool:
    """Whether the running command has a file to write when its work is done."""
    return bool(_claimed)


def vacant_folder(out: Path) -> Path:
    """The place for a new model, which is refused now and not after a download."""
    out = out.expanduser()
    try:
        (require_absent if _names_gguf(out) else require_vacant)(out)
    except FileExistsError as error:
        raise UsageError(str(error)) from error
    nearest = next(path for path in (_real(out), *_real(out).parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UsageError(f"--out: {nearest} is no folder")
    if not os.access(nearest, os.W_OK):
        raise UsageError(f"--out: no permission to write in {nearest}")
    return out


def _outputs(command: str, given: Mapping[str, Any]) -> Iterator[_Output]:
    named = {
        name: Path(os.path.expanduser(value))
        for name, value in given.items()
        if name in NAMED_INPUTS or (isinstance(value, Path) and name not in FILE_OUTPUTS)
    }
    # Not Path.is_file, which raises for a name as long as a schema that is given inline.
    inputs = tuple(path for path in named.values() if os.path.exists(path))
    folders = tuple(path for name, path in named.items() if name != "scripts" and path in inputs)
    for option in FILE_OUTPUTS:
        if option in given:
            yield _Output(given[option], command, option, inputs, folders)


def _refuse_shared_names(given: Mapping[str, Any]) -> None:
    first: dict[Path, str] = {}
    for name in (*FILE_OUTPUTS, *FOLDER_OUTPUTS):
        path = given.get(name)
        if path and not path.is_char_device() and first.setdefault(_real(path), name) != name:
            raise UsageError(f"{_flag(first[_real(path)])} and {_flag(name)} both name {path}")


def _names_gguf(out: Path) -> bool:
    return out.suffix.lower() == ".gguf"


def _refuse_file_name(command: str, out: Path, resume: bool) -> None:
    if resume and out.expanduser().is_dir():
        return
    if _names_gguf(out) and command not in GGUF_WRITERS:
        raise UsageError(
            f"--out names a folder, and {out} is the name of a GGUF file, which {command} does "
            "not write; `tensorproof convert` or `merge` makes one from the folder"
        )
    if str(out) == "-":
        raise UsageError("--out names a folder, which cannot go to standard output")


def write_files(files: Mapping[Path, str | bytes]) -> None:
    """Try each, so that one that fails does not cost a long run its other results."""
    problems = []
    for path, content in files.items():
        data = content.encode() if isinstance(content, str) else content
        try:
            if path in _claimed and (objection := _claimed[path].objection()):
                _write(spare := _spare_beside(path), data)
                problems.append(f"{objection}, so the output is in {spare}")
            else:
                _write(path, data)
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")
    if problems:
        raise UsageError("; ".join(problems))


def _write(path: Path, data: bytes) -> None:
    if (descriptor := _descriptor_of(path)) is not None:
        write_all(descriptor, data)
    elif path.exists() and not path.is_file():  # A pipe or a device is written to, never replaced.
        path.write_bytes(data)
    else:
        with replacing(path) as draft:
            draft.write_bytes(data)


def _spare_beside(path: Path) -> Path:
    for number in count(2):
        with suppress(FileExistsError):
            (spare := path.with_stem(f"{path.stem}-{number}")).touch(exist_ok=False)
            break
    return spare


def _descriptor_of(path: Path) -> int | None:
    """The open stream that `path` names. Replacing the file behind one would lose what it holds."""
    if str(path) in ("/dev/stdout", "/dev/stderr"):
        return 1 if path.name == "stdout" else 2
    if str(path.parent) in ("/dev/fd", "/proc/self/fd") and path.name.isdecimal():
        return int(path.name)
    if path.exists() and not stat.S_ISCHR((status := path.stat()).st_mode):
        return next((n for n in (1, 2) if os.path.samestat(status, os.fstat(n))), None)
    return None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError in a loop of links.
