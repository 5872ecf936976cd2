"""The standard streams, in whatever state a command finds them: closed, full or non-blocking.

Printing never raises. A command whose reader has left still ends its work and writes its reports.
"""

import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_failures: dict[int, OSError] = {}


def write_all(descriptor: int, data: "ReadableBuffer") -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


class _Output(io.FileIO):
    """Notes its first failure, and drops all that follows."""

    def write(self, data: "ReadableBuffer") -> int:
        if self.fileno() not in _failures:
            try:
                write_all(self.fileno(), data)
            except OSError as error:
                _failures[self.fileno()] = error
        return len(memoryview(data))


def stdout_failure() -> OSError | None:
    return _failures.get(1)


def was_closed(descriptor: int) -> bool:
    """Whether the process began without this standard stream."""
    return descriptor < 3 and (sys.__stdin__, sys.__stdout__, sys.__stderr__)[descriptor] is None


def _text_output(descriptor: int, original: TextIO | None) -> TextIO:
    buffer = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
    encoding = original.encoding if original else "utf-8"
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)


@contextmanager
def standard_streams() -> Iterator[None]:
    """Streams that a caller in this process has put in their place are left as they are."""
    _failures.clear()
    # Otherwise the next file to be opened would take the number, and receive what is printed.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < 3:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or io.StringIO()
    with ExitStack() as stack:
        if not os.get_blocking(0):  # A pause in the input would read as its end.
            os.set_blocking(0, True)
            stack.callback(os.set_blocking, 0, False)
        if sys.stdout is sys.__stdout__:
            stack.callback(stack.enter_context(redirect_stdout(_text_output(1, sys.stdout))).flush)
        if sys.stderr is sys.__stderr__:
            stack.callback(stack.enter_context(redirect_stderr(_text_output(2, sys.stderr))).flush)
        yield
