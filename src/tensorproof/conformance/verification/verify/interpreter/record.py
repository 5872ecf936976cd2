"""What the interpreter has met, in one call of a kernel and over all of them."""

from dataclasses import dataclass, field

from tensorproof.conformance.verification.verify.interpreter.errors import CannotRun

# A call with this many loads and stores takes about half a second, and there are dozens of calls.
_MANY_ACCESSES = 1000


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
class Call:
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
