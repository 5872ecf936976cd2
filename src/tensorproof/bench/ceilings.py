"""The device's measured limits, and the least time that they allow a piece of work."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tensorproof.bench.timing import wait_until_idle
from tensorproof.kernels.profiling.ceilings import best_rate

PROBE_SECONDS = 0.25


@dataclass(frozen=True)
class Work:
    """What one call must do at the least."""

    flops: int
    bytes: int  # read and written
    cold_bytes: int  # of those, the ones that no cache can hold from the call before


def measure_ceilings(
    probes: Mapping[str, Callable[[], float]], at_least: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Each probe's best rate a second, here or in the earlier measurement `at_least`.

    Noise only lowers a rate, and a low ceiling would raise every share of it. So a run measures
    both before and after its rows, and keeps the best.
    """
    rates = dict.fromkeys(probes, 0.0) | dict(at_least or {})
    for name, probe in probes.items():
        wait_until_idle()
        rates[name] = max(rates[name], best_rate(probe, PROBE_SECONDS))
    return rates


def binding_ceiling(
    work: Work, ceilings: Mapping[str, float], dtype: str = "float32"
) -> tuple[str, float] | None:
    """Which of the measured limits takes longest over `work`, and the seconds that it takes.

    Data that a cache may hold is held to the cache's rate: memory's would flatter the row.
    """
    has_matrix_units = dtype != "float32" and "float16_flops" in ceilings
    limits = (
        ("compute", work.flops, "float16_flops" if has_matrix_units else "float32_flops"),
        ("memory", work.cold_bytes, "read_bytes"),
        ("cache", work.bytes, "cache_read_bytes"),
        ("copy", work.bytes, "copy_bytes"),
    )
    seconds = [(name, amount / ceilings[key]) for name, amount, key in limits if key in ceilings]
    return max((item for item in seconds if item[1]), key=lambda item: item[1], default=None)
