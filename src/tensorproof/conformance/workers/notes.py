"""The files in which a worker leaves what its parent must know, even after a crash."""

import faulthandler
import fcntl
import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from tensorproof.kernels.dispatch import Call, KernelTable
from tensorproof.kernels.plan import Outputs, Plan, intercept
from tensorproof.text import abridged

_T = TypeVar("_T")

LONGEST_OUTPUT = 8000
_CASE_BYTES, _OP_BYTES = 2048, 64
_FLOOD_BYTES = 1 << 24


class Notes(NamedTuple):
    """Descriptors, which have the same numbers in the parent and in its worker."""

    marker: int
    """The case that is running, and then the op."""
    output: int
    stack: int
    """Where Python was when a signal ended it."""

    @classmethod
    def open(cls) -> "Notes":
        descriptors = []
        for name in cls._fields:
            with tempfile.TemporaryFile() as file:
                descriptors.append(os.dup(file.fileno()))
            if name != "marker":  # Then a write after the file was emptied leaves no hole.
                fcntl.fcntl(descriptors[-1], fcntl.F_SETFL, os.O_APPEND)
        return cls(*descriptors)

    def close(self) -> None:
        for descriptor in self:
            os.close(descriptor)

    def note_case(self, case_id: str) -> None:
        os.pwrite(self.marker, case_id.encode().ljust(_CASE_BYTES + _OP_BYTES), 0)

    @contextmanager
    def noting_ops(self) -> Iterator[None]:
        """Inside, the marker names the op whose builder or kernel is running."""
        build = KernelTable.build

        def noted_build(table: KernelTable, call: Call) -> object:
            return self._as(call.op, partial(build, table, call))

        def noted_run(plan: Plan, _: Sequence[object], proceed: Callable[[], Outputs]) -> Outputs:
            return self._as(plan.call.op, proceed) if plan.kernel else proceed()

        # A builder runs before there is a plan to intercept.
        KernelTable.build = noted_build  # type: ignore[assignment,method-assign]
        try:
            with intercept(noted_run):
                yield
        finally:
            KernelTable.build = build  # type: ignore[method-assign]

    def _as(self, op: str, work: Callable[[], _T]) -> _T:
        outer = os.pread(self.marker, _OP_BYTES, _CASE_BYTES)
        os.pwrite(self.marker, op.encode().ljust(_OP_BYTES), _CASE_BYTES)
        # What is no Exception, such as SystemExit, ends the process, and then the op stays named.
        try:
            result = work()
        except Exception:
            os.pwrite(self.marker, outer, _CASE_BYTES)
            raise
        os.pwrite(self.marker, outer, _CASE_BYTES)
        return result

    def note_fatal_signals(self) -> None:
        faulthandler.enable(self.stack, all_threads=False)
        faulthandler.register(signal.SIGALRM, self.stack, all_threads=False, chain=True)

    def last_case(self) -> str:
        return os.pread(self.marker, _CASE_BYTES, 0).decode().strip()

    def last_op(self) -> str | None:
        return os.pread(self.marker, _OP_BYTES, _CASE_BYTES).decode().strip() or None

    def take_stack(self) -> str:
        dump = os.pread(self.stack, os.fstat(self.stack).st_size, 0)
        os.ftruncate(self.stack, 0)
        return dump.decode(errors="replace")

    def take_output(self) -> str | None:
        """What was printed since the last call, less the middle if it is long."""
        if not (size := os.lseek(self.output, 0, os.SEEK_END)):
            return None
        # Each part is longer than all that is kept, so the joint between them is cut out.
        part = 4 * LONGEST_OUTPUT
        data = os.pread(self.output, part, 0) + os.pread(self.output, part, max(size - part, part))
        os.ftruncate(self.output, 0)
        return abridged(data.decode(errors="backslashreplace").rstrip(), LONGEST_OUTPUT) or None

    def stem_a_flood(self) -> None:
        """A kernel that prints in an endless loop must not fill the disk."""
        if (size := os.fstat(self.output).st_size) > _FLOOD_BYTES:
            end = os.pread(self.output, 4 * LONGEST_OUTPUT, size - 4 * LONGEST_OUTPUT)
            os.ftruncate(self.output, 4 * LONGEST_OUTPUT)
            os.write(self.output, end)
