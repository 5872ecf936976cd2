"""The processes that train one model together. Each holds all of it, and reads a part of a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tensorproof import kernels as tp

T = TypeVar("T")
Tensors = dict[str, tp.Tensor]


class Ranks:
    """One process by itself. `MpiRanks` is the same for several."""

    index = 0
    count = 1
    index_on_machine = 0
    sharing_cores = 1  # the ranks that run on the same cores, this one included

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that writes and prints."""
        return self.index == 0

    def share(self, work: Sequence[T]) -> Sequence[T]:
        return work[self.index :: self.count]

    def add_numbers(self, number: float) -> float:
        return number

    def add_tensors(self, tensors: Tensors) -> Tensors:
        return tensors

    def agree(self, digest: bytes) -> bool:
        """Whether every rank has this digest."""
        return True

    @contextmanager
    def together(self) -> Iterator[None]:
        """Work that may fail on some ranks only. If it fails on one, it raises on all."""
        yield
