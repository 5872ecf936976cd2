"""What a loader needs of a back end that can compute on a file's own pages."""

from typing import Protocol

from tensorproof.kernels.convert import HostArray


class Mappable(Protocol):
    """Memory for one weight. Whatever becomes of a file, what was mapped from it stays the same."""

    def array(self) -> HostArray:
        """Its bytes, to fill where they are not mapped, and then to give to `share_numpy`."""

    def map(self, start: int, stop: int, descriptor: int, offset: int, /) -> tuple[int, int]:
        """Have the file from `offset` on in as many of these bytes as may be, and give which."""

    def prefetch(self, seconds: float, /) -> None:
        """After the last `map`, begin to make its pages ready, and in `seconds` to copy them."""

    def fetch(self, start: int, stop: int, /) -> bool:
        """Wait for some mapped bytes. False if they cannot be read."""
