"""Sending a kernel's Triton launches to the interpreter, for as long as it is being called."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec

from tensorproof.conformance.verification.verify.interpreter.errors import CannotRun, summary

# Triton's classes belong to the whole process.
_PATCHING = threading.RLock()
# A call with this many loads and stores takes about half a second, and there are dozens of calls.
_MANY_ACCESSES = 1000


def is_asked_for() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@dataclass
class Record:
    """What the interpreter has met, over all of a kernel's calls."""

    # Triton's, once a launch has been interpreted.
    version: str | None = None
    warnings: list[str] = field(default_factory=list)
    calls: int = 0

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


@dataclass
class Session:
    """One call of the kernel, forward and backward."""

    record: Record
    # The byte that a load finds outside the launch's tensors.
    fill: int
    # Where a store fell outside them.
    overrun: str | None = None
    # Kept, since a kernel may catch it and fall back on other code.
    obstacle: CannotRun | None = None
    accesses: int = 0

    def __post_init__(self) -> None:
        self.record.calls += 1

    def note_launch(self, accesses: int, overrun: str | None) -> None:
        self.accesses, self.overrun = self.accesses + accesses, self.overrun or overrun
        if self.record.calls == 1 and self.accesses > _MANY_ACCESSES:
            self.record.warn(
                "the example is large for Triton's interpreter: fewer rows or tiles are quicker, "
                "and axes still tries other sizes"
            )

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            if sys.modules.get("triton") or (is_asked_for() and find_spec("triton")):
                stack.enter_context(_PATCHING)
                stack.enter_context(self._launches())
            try:
                yield
            finally:
                if self.obstacle is not None:
                    raise self.obstacle

    def _launches(self) -> AbstractContextManager[None]:
        try:
            from tensorproof.conformance.verification.verify.interpreter import routing
        except ImportError as error:
            if is_asked_for():
                raise CannotRun(f"this Triton has no interpreter: {summary(error)}") from error
            return nullcontext()
        return routing.routed(self)
