"""The way in. The profiler loads on its first use, and not with `import tensorproof`."""

from typing import TYPE_CHECKING

from tensorproof.lazy import importing

if TYPE_CHECKING:
    from tensorproof.kernels.profiling.profiler import Profile


def profile(*, max_events: int = 200_000) -> "Profile":
    """A context manager that times this thread's ops, those in captured replays too.

    It gives their time, calls, bytes and share of the device's ceiling by op, shape, layer or
    kernel: print it, or use its `table`, `rows` and `export_chrome_trace`. That trace keeps the
    first `max_events`.
    """
    with importing:
        from tensorproof.kernels.profiling.profiler import Profile

    return Profile(max_events)
