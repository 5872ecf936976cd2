"""Tracebacks that show a back end's frames, and none of those that only led to it."""

import contextlib
import importlib
import os
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary, StackSummary, TracebackException

from tensorproof.kernels.errors import BrokenBackendError
from tensorproof.text import abridged

_PACKAGE = Path(__file__).parents[2]
_BACK_ENDS = f"{_PACKAGE / 'backends'}{os.sep}"
_PLUMBING = (f"{_PACKAGE}{os.sep}", contextlib.__file__, importlib.__file__, "<frozen ")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OWN_FRAMES_SHOWN = 3
_LONGEST = 8000


def of_error(error: BaseException) -> str:
    """With its chained causes. Our last frames stand in only where there are no others."""
    whole = TracebackException.from_exception(error)
    waiting = [whole]
    while waiting:
        trace = waiting.pop()
        linked = (trace.__cause__, trace.__context__, *(trace.exceptions or ()))
        waiting += filter(None, linked)
        frames = _theirs(trace.stack)
        says_enough = frames or any(linked) or hasattr(trace, "lineno")  # as a SyntaxError does
        trace.stack[:] = frames if says_enough else trace.stack[-_OWN_FRAMES_SHOWN:]
    return abridged("".join(whole.format()).rstrip(), _LONGEST)


def as_raised(error: Exception) -> Exception:
    """The back end's own error, where we raised another in its place to put an op's name first."""
    hidden = error.__context__ if error.__suppress_context__ and not error.__cause__ else None
    if isinstance(hidden, Exception) and not _has_their_frames(error):
        earlier = as_raised(hidden)
        return earlier if _has_their_frames(earlier) else error
    return error


def of_loading(error: Exception) -> str | None:
    """For a back end that failed to start. One that says why it cannot work here has none."""
    cause = error.__cause__ if isinstance(error, BrokenBackendError) else None
    return None if cause is None else of_error(cause)


def of_dump(dump: str) -> str | None:
    """Where a process died, from the stack that `faulthandler` wrote, innermost frame first."""
    frames = []
    for file, line, name in _DUMPED_FRAME.findall(dump):
        frames.append(FrameSummary(file.encode().decode("unicode_escape"), int(line), name))
        if frames[-1].filename.startswith(str(_PACKAGE / "conformance/workers")):
            break  # What lies outside is the worker's start.
    lines = StackSummary.from_list(_theirs(reversed(frames))).format()
    text = "".join(("Traceback (most recent call last):\n", *lines)).rstrip()
    return abridged(text, _LONGEST) if lines else None


def origin(error: BaseException, module: str) -> str | None:
    """The last line that ran in the package of `module`, or else in any code but ours."""
    package = module.partition(".")[0]
    places = [
        (frame.f_globals.get("__name__", ""), f"{frame.f_code.co_filename}:{line}")
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _is_theirs(frame.f_code.co_filename)
    ]
    inside = [place for place in places if place[0].partition(".")[0] == package]
    return (inside or places)[-1][1] if places else None


def _has_their_frames(error: BaseException) -> bool:
    return bool(_theirs(traceback.extract_tb(error.__traceback__)))


def _theirs(frames: Iterable[FrameSummary]) -> list[FrameSummary]:
    return [frame for frame in frames if _is_theirs(frame.filename)]


def _is_theirs(file: str) -> bool:
    return file.startswith(_BACK_ENDS) or not file.startswith(_PLUMBING)
