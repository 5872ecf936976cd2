"""The vocabulary of an audit's explanations."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from tensorproof.conformance.audit.evidence import Evidence
from tensorproof.conformance.contracts.common.dtypes import Mask
from tensorproof.conformance.matrix.results import Status


class Cause(NamedTuple):
    """Why cases fail. Those with one title form one finding."""

    status: Status
    title: str
    reason: str


class Convention(NamedTuple):
    """Where a library documents another answer than the contract's, or promises none.

    `covers` says which elements of a result that accounts for. It excuses no others, so a fault
    that stands beside them is still found.
    """

    title: str
    reason: str
    ops: Collection[str]
    covers: Callable[[Evidence], Mask]
    any_shape: bool = False
    """Whether it may also account for a result of another shape."""

    @property
    def cause(self) -> Cause:
        return Cause("differs", self.title, self.reason)


def missing(title: str, reason: str) -> Cause:
    return Cause("missing", title, reason)
