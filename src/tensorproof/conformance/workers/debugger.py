"""The two ways into pdb. Each raises BdbQuit if its user quits."""

import pdb
from bdb import BdbQuit
from collections.abc import Callable

from tensorproof.conformance.matrix import tracebacks
from tensorproof.text import printable

_SKIPPED = ("tensorproof.kernels.*", "tensorproof.conformance.*", "contextlib")


def post_mortem(error: BaseException) -> None:
    print(printable(tracebacks.of_error(error)))
    debugger = _Debugger()
    debugger.reset()
    debugger.interaction(None, error.__traceback__)
    debugger.end()


def step_into(replay: Callable[[], object]) -> None:
    """Stop at the first line of a back end that `replay` reaches."""
    debugger = _Debugger(skip=_SKIPPED)
    debugger.runcall(replay)
    debugger.end()


class _Debugger(pdb.Pdb):
    """Tells `quit` from `continue`, which `runcall` does not."""

    _was_quit = False

    def set_quit(self) -> None:
        self._was_quit = True
        super().set_quit()

    def end(self) -> None:
        if self._was_quit:
            raise BdbQuit
