"""Sending a kernel's Triton launches to the interpreter, for as long as it is being called."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.util import find_spec

from tensorproof.conformance.verification.verify.interpreter.errors import CannotRun, summary
from tensorproof.conformance.verification.verify.interpreter.record import Call

# Triton's classes belong to the whole process.
_PATCHING = threading.RLock()


def is_asked_for() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class Session(Call):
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
