"""The memory that a replay needs anew in each call: an arena between its steps, and its results."""

import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tensorproof.backends.cpu import _native
from tensorproof.kernels.convert import HostArray

# Up to here the allocator keeps a freed block by itself.
MOST_KEPT_BYTES = 2**28
_BYTE = np.dtype(np.uint8)
# The one large arena that waits for a next call. A list's steps need no lock.
_spare: list[HostArray] = []
_result_sizes: list[int] = []


def _allow_for_results(change: Callable[[int], None], nbytes: int) -> None:
    change(nbytes)
    _native.keep_extra_bytes(max(_result_sizes, default=0))


def release_spare() -> None:
    _spare.clear()


class Arena:
    """Fresh pages can cost a third of a training step, so large replays share a lasting arena.

    It is freed as soon as any of them is, and made again by the next call of another. While a
    replay with large results lives, such as a model's gradients, the allocator keeps their blocks.
    """

    def __init__(self, nbytes: int, result_bytes: int) -> None:
        self._nbytes, self._is_large = nbytes, nbytes > MOST_KEPT_BYTES
        if self._is_large:
            weakref.finalize(self, release_spare)
        if result_bytes > MOST_KEPT_BYTES // 2:
            _allow_for_results(_result_sizes.append, result_bytes)
            weakref.finalize(self, _allow_for_results, _result_sizes.remove, result_bytes)

    def take(self) -> HostArray:
        if self._is_large:
            with suppress(IndexError):
                if (memory := _spare.pop()).nbytes >= self._nbytes:
                    return memory
                del memory  # before a larger one is made
        return _native.empty((self._nbytes,), _BYTE)

    def give_back(self, memory: HostArray) -> None:
        if self._is_large:
            _spare[:] = [memory]
