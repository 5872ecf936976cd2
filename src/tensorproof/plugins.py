"""Runs a Python file that the user names, so that it can register its families."""

import sys
import traceback
from itertools import count
from pathlib import Path
from types import ModuleType


def run_plugin(file: Path) -> None:
    """As a module of its own, so its `if __name__ == "__main__"` part stays out."""
    path = file.expanduser().resolve()
    source = path.read_bytes()
    name = next(name for n in count() if (name := f"tensorproof_plugin_{n}") not in sys.modules)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:  # Last, so that its neighbours hide no library.
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f" in line {lines[-1]}" if lines else ""
        raise ValueError(
            f"the plugin {file} failed{place}: {type(error).__name__}: {error}"
        ) from error
