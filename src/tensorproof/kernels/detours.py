"""What takes calls off their short cuts, and how the rest of the core reports to a profile."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import get_ident
from typing import Any, Protocol, TypeVar

from tensorproof.kernels.capturing.recording import Recording, Replay
from tensorproof.kernels.plan import Outputs, Plan
from tensorproof.kernels.scopes import Arguments

T = TypeVar("T")

TO_DEVICE, TO_HOST = "to device", "to host"


class Recorded(Protocol):
    @property
    def recording(self) -> Recording: ...

    @property
    def replay(self) -> Replay: ...


class Timer(Protocol):
    """One thread's clock, while a profile is on. `profiling/timer.py` has the only kind."""

    def call(
        self, op: str, args: Sequence[object], kwargs: Mapping[str, object], start: int
    ) -> Outputs: ...

    def timed(self, plan: Plan) -> Plan: ...

    def span(self, name: str, work: Callable[[], T]) -> T: ...

    def unseen(self, work: Callable[[], T]) -> T: ...

    def replay(
        self, captured: Recorded, inputs: Sequence[Any]
    ) -> tuple[Sequence[Any], Sequence[Any]]: ...


detours: dict[object, Timer | None] = {}
"""Each watcher as a key, and each profiled thread's timer by that thread's id.

They share one dict so that an op, which must look for watchers anyway, pays nothing for profiles.
"""


def timer_here() -> Timer | None:
    return detours.get(get_ident())


def timed_as(name: str, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run `work`. A profile gives its time, but for that of its ops, to the row `name`."""
    if detours and (timer := timer_here()):
        return timer.span(name, partial(work, *arguments))
    return work(*arguments)
