"""Telling a kernel that declines an input from one that trips over it."""

import linecache
import traceback

import torch

_DECLINING = (AssertionError, ValueError, NotImplementedError)
# No library reports a layout that it lacks with one of these.
_ACCIDENTS = (torch.AcceleratorError, NameError, AttributeError, IndexError, ZeroDivisionError)


def refuses_size(error: BaseException | None) -> bool:
    """A ValueError may also come from Python itself, as in unpacking a shape."""
    if isinstance(error, ValueError) and (statement := raising_statement(error)):
        return "raise" in statement
    return isinstance(error, _DECLINING)


def refuses_layout(error: BaseException | None) -> bool:
    """A RuntimeError counts, since `view` and C++'s checks raise those."""
    return not isinstance(error, _ACCIDENTS)


def raising_statement(error: BaseException) -> str:
    """On one line. It is empty if its source cannot be found."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    lines = linecache.getlines(frame.filename)[(frame.lineno or 1) - 1 : frame.end_lineno]
    return " ".join(line.strip() for line in lines)
