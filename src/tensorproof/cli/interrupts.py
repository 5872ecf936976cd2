"""How Ctrl-C and SIGTERM end a command: without a traceback, and with its drafts removed."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """Within this, Ctrl-C raises KeyboardInterrupt. The package's `__init__` has it kill before."""
    kills, hook = signal.getsignal(signal.SIGINT) is signal.SIG_DFL, sys.unraisablehook

    def raise_again(unraisable: "sys.UnraisableHookArgs") -> None:
        """Python prints and drops what a finalizer raises, and every import runs one."""
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()
        else:
            hook(unraisable)

    try:
        sys.unraisablehook = raise_again
        if kills:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    except BaseException as error:
        if _is_interrupt(error):
            sys.exit(128 + signal.SIGINT)
        raise
    finally:
        if kills:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.unraisablehook = hook


def _is_interrupt(error: BaseException | None) -> bool:
    """A library that is interrupted while it is imported may raise an error of its own."""
    while isinstance(error, Exception):
        error = error.__context__ or error.__cause__
    return isinstance(error, KeyboardInterrupt)


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Have SIGTERM run the `finally` clauses, so that a draft of gigabytes goes at once."""
    before = signal.getsignal(signal.SIGTERM)
    if before is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
