"""The device's measured limits, and the least time that they allow a piece of work."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tensorproof.bench.report import Report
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


def _product_rate(ceilings: Mapping[str, float], dtype: str) -> float | None:
    own, single = ceilings.get(f"{dtype}_flops"), ceilings.get("float32_flops")
    if dtype == "float64":  # A vector holds half as many.
        return own or (single and single / 2)
    if dtype == "bfloat16" and "copy_bytes" in ceilings:  # A GPU's matrix units take both kinds.
        own = own or ceilings.get("float16_flops")
    return max(filter(None, (own, single)), default=None)


def _limits(
    work: Work, ceilings: Mapping[str, float], dtype: str
) -> Iterator[tuple[str, str, int, float]]:
    """Each ceiling that applies: its name and key, the amount that it limits, and its rate."""
    for name, key, amount, rate in (
        ("compute", f"{dtype}_flops", work.flops, _product_rate(ceilings, dtype)),
        ("memory", "read_bytes", work.cold_bytes, ceilings.get("read_bytes")),
        ("cache", "cache_read_bytes", work.bytes, ceilings.get("cache_read_bytes")),
        ("copy", "copy_bytes", work.bytes, ceilings.get("copy_bytes")),
    ):
        if amount and rate:
            yield name, key, amount, rate


def _is_escaped(name: str, work: Work) -> bool:
    """Whether a side that beats this ceiling has only found its data in a nearer cache."""
    return name == "cache" or (name == "copy" and not work.cold_bytes)


def binding_ceiling(
    work: Work, ceilings: Mapping[str, float], dtype: str = "float32", fastest: float | None = None
) -> tuple[str, float] | None:
    """Which of the measured limits takes longest over `work`, and the seconds that it takes.

    Data that a cache may hold is held to the cache's rate: memory's would flatter the row. That
    does not apply where the `fastest` side's seconds show that a nearer cache served it.
    """
    seconds = [
        (name, amount / rate)
        for name, _, amount, rate in _limits(work, ceilings, dtype)
        if not (fastest and fastest < amount / rate and _is_escaped(name, work))
    ]
    return max(seconds, key=lambda item: item[1], default=None)


class Ceilings:
    """The best rates seen so far, by a probe or by any side."""

    def __init__(
        self,
        probes: Mapping[str, Callable[[], float]],
        rates: Mapping[str, float] | None = None,
        is_lost: Callable[[], bool] = lambda: False,
    ) -> None:
        self.rates = dict(rates or {})
        self._probes, self._is_lost = probes, is_lost
        self._raised: dict[str, Report] = {}

    def measure(self, *names: str) -> None:
        """Run these probes, or all of them."""
        chosen = {name: probe for name, probe in self._probes.items() if not names or name in names}
        self.rates = measure_ceilings({} if self._is_lost() else chosen, self.rates)

    def admit(self, work: Work, seconds: float, who: str, dtype: str = "float32") -> None:
        """Raise each ceiling that a side has beaten: it has proved that the probe fell short."""
        for name, key, amount, rate in list(_limits(work, self.rates, dtype)):
            if amount / seconds > rate and not _is_escaped(name, work):
                self._raised[key] = self._raised.get(key, {"from": rate}) | {"by": who}
                self.rates[key] = amount / seconds

    def binding(
        self, work: Work, fastest: float, dtype: str = "float32"
    ) -> tuple[str, float] | None:
        return binding_ceiling(work, self.rates, dtype, fastest)

    def record(self) -> Report:
        return {"ceilings": self.rates, "ceilings_raised": self._raised}
