"""Where in the user's program an op ran."""

import linecache
import sysconfig
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tensorproof.conformance.matrix.actual import inspect

_PACKAGE = Path(__file__).parents[2]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Source(NamedTuple):
    """A line of a program."""

    file: str
    line: int
    function: str

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}" + f": {self.code}" * bool(self.code)


@lru_cache(maxsize=1024)
def _owner(file: str) -> str:
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        folder = path.relative_to(_PACKAGE).parts[0]
        return "layers" if folder in ("nn", "optim", "models") else "machinery"
    is_standard = path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts
    return "machinery" if is_standard else "user"


def source_of(frames: Iterable[Source]) -> Source | None:
    """Of a stack from the inside out, the user's innermost line, or else that of one of our layers.

    The frames outside the inspected function do not count.
    """
    found = None
    for frame in frames:
        owner = _owner(frame.file)
        if owner == "user":
            return frame
        if owner == "layers" and found is None:
            found = frame
        if frame.function == inspect.__name__ and owner == "machinery":
            break
    return found
