"""`--profile` and its options, for the commands that run a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tensorproof import kernels as tp
from tensorproof.cli.common import UsageError, err, file_option, split_names, write_files
from tensorproof.kernels.profiling.profiler import Profile
from tensorproof.kernels.profiling.rows import GROUPINGS

PARAMETERS = ("profile", "profile_by", "profile_trace")

ProfileOption = Annotated[
    bool, typer.Option("--profile", help="Show on standard error where the time went.")
]
ProfileByOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAMES",
        help=f"Profile, with a table for each of these: {', '.join(GROUPINGS)}.",
        show_default="op",
    ),
]
ProfileTraceOption = Annotated[
    Path | None, file_option("--profile-trace", "Profile, and write a Chrome trace for Perfetto.")
]


class Profiling:
    """What a command's options ask for. They are checked here, before any work."""

    def __init__(self, call: typer.Context) -> None:
        is_asked, by, trace = (call.params[name] for name in PARAMETERS)
        self._groupings = split_names(by) or ["op"]
        if unknown := [name for name in self._groupings if name not in GROUPINGS]:
            raise UsageError(f"--profile-by takes {', '.join(GROUPINGS)}, and not {unknown[0]!r}")
        self._trace = None if trace is None else Path(trace)
        self._is_asked = bool(is_asked or by or self._trace)
        self._profile: Profile | None = None

    def start(self) -> None:
        """Only the first call counts."""
        if self._is_asked and self._profile is None:
            self._profile = tp.profile()
            self._profile.__enter__()

    def stop(self) -> None:
        if self._profile is not None:
            self._profile.__exit__(None, None, None)

    @contextmanager
    def reported(self) -> Iterator[None]:
        """A run that is cut short has a profile too, but one that fails has only its error."""
        try:
            yield
        except (KeyboardInterrupt, typer.Exit):
            self._report()
            raise
        else:
            self._report()
        finally:
            self.stop()

    def _report(self) -> None:
        self.stop()
        if (profile := self._profile) is None:
            return
        for by in dict.fromkeys(self._groupings):
            err.print(f"\n{profile.table(by)}", soft_wrap=True)
        if self._trace is not None:
            write_files({self._trace: profile.chrome_trace()})
            if dropped := profile.dropped_events:
                err.print(f"The trace was full before the last {dropped:,} events.")
