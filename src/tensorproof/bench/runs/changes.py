"""What changed between two saved runs."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from numbers import Real

from tensorproof.bench.report import FORMAT, NOTICEABLE_CORES, Report
from tensorproof.bench.runs.saved import KINDS, SavedRow, SavedRun, Source, read_run
from tensorproof.bench.timing import Timing
from tensorproof.text import printable

THRESHOLD = 0.1
# In the order in which they are listed.
_HEADINGS = {
    "wrong": "No longer right",
    "disagrees": "No longer agrees with the peer",
    "missing": "No longer timed",
    "slower": "Slower",
    "noisy": "Past the threshold, but within the runs' spread",
    "faster": "Faster",
    "still wrong": "Wrong in both",
    "mended": "Right again",
    "new": "New",
    "same": "The same",
}


@dataclass(frozen=True)
class Change:
    id: str
    status: str
    is_regression: bool
    old: Timing | None
    new: Timing | None
    change: float | None
    """Of our time: 0.25 is a quarter longer."""
    peer_change: float | None
    reason: str | None

    def __str__(self) -> str:
        if self.reason or not (self.old and self.new):
            return f"{self.id}: {self.reason}" if self.reason else self.id
        peer = "" if self.peer_change is None else f"; the peer {self.peer_change:+.0%}"
        return f"{self.id}: {self.old} -> {self.new} ({self.change:+.0%}{peer})"


@dataclass(frozen=True, repr=False)
class RunDiff:
    """Every row of either run, and `notes` on what else differs between them."""

    changes: tuple[Change, ...]
    notes: tuple[str, ...]
    threshold: float
    old: dict[str, object]
    new: dict[str, object]

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.is_regression]

    @property
    def ok(self) -> bool:
        return not self.regressions

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> Report:
        counts = Counter(change.status for change in self.changes)
        return {
            "format": FORMAT,
            "kind": "bench diff",
            "old": self.old,
            "new": self.new,
            "threshold": self.threshold,
            "notes": list(self.notes),
            "summary": {"regressions": len(self.regressions), **counts},
            "changes": [asdict(change) for change in self.changes],
        }

    def lines(self, *, show_all: bool = False) -> Iterator[str]:
        yield from self.notes
        for status, heading in _HEADINGS.items():
            if members := [change for change in self.changes if change.status == status]:
                is_listed = show_all or status not in ("same", "new")
                yield f"{heading}: {_count(len(members), 'row')}"
                yield from (f"  {change}" for change in members if is_listed)
        found = _count(len(self.regressions), "regression") if self.regressions else "No regression"
        yield f"{found}, at a threshold of {self.threshold * 100:g}%."

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines()))


def diff(
    old: Source, new: Source, *, threshold: float = THRESHOLD, allow_lost_coverage: bool = False
) -> RunDiff:
    """Compare two runs of `tensorproof bench --json`, each a path or its parsed JSON.

    A row regresses if it is slower by more than `threshold`, 0.1 for 10%, and by more than the
    runs' own spread; if its result has gone wrong or no longer agrees with the peer's; or, unless
    `allow_lost_coverage`, if it is no longer timed. Runs that cannot be compared are a ValueError.
    """
    if not isinstance(threshold, Real) or not 0 <= threshold < math.inf:
        raise ValueError(f"`threshold` is a share such as 0.1 for 10%, got {threshold!r}")
    if isinstance(threshold, int) and threshold >= 1:
        raise ValueError(
            f"`threshold` is a share: write {threshold / 100:g} for {threshold}%, "
            f"or {threshold}.0 if you mean {threshold * 100}%"
        )
    before, after = read_run(old, "old"), read_run(new, "new")
    if before.kind != after.kind:
        raise ValueError(
            f"the old run timed {KINDS[before.kind]} and the new one {KINDS[after.kind]}, "
            "so they cannot be compared"
        )
    if not before.rows.keys() & after.rows.keys():
        raise ValueError("the two runs have no row in common; run both with the same options")
    changes = tuple(
        _change(name, before.rows.get(name), after.rows.get(name), threshold, allow_lost_coverage)
        for name in before.rows | after.rows
    )
    notes = tuple(_notes(before, after))
    return RunDiff(changes, notes, float(threshold), before.facts, after.facts)


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _growth(old: Timing | None, new: Timing | None) -> float | None:
    return new.median / old.median - 1 if old and new else None


def _change(
    name: str, old: SavedRow | None, new: SavedRow | None, threshold: float, may_lack: bool
) -> Change:
    absent = SavedRow(None, None, None, None)
    before, after, reason = old or absent, new or absent, None
    if after.error:
        status, reason = "still wrong" if before.error else "wrong", after.error
    elif after.peer_error and before.peer:
        status, reason = "disagrees", after.peer_error
    elif not after.ours:
        status = "missing" if before.ours or before.error else "same"
        reason = "the new run did not reach it" if new else "the new run lacks it"
    elif not before.ours:
        status = "mended" if before.error else "new"
    else:
        status = _by_time(before.ours, after.ours, threshold)
    regressed = status in ("wrong", "disagrees", "slower") or (status == "missing" and not may_lack)
    growths = _growth(before.ours, after.ours), _growth(before.peer, after.peer)
    return Change(name, status, regressed, before.ours, after.ours, *growths, reason)


def _by_time(old: Timing, new: Timing, threshold: float) -> str:
    shorter, longer = sorted((old.median, new.median))
    if longer <= shorter * (1 + threshold):
        return "same"
    # A report keeps only the distance between the quartiles, so each side gets half of it. As a
    # factor, since times stray upwards: subtracted, a wide spread would excuse any slowdown.
    if longer <= shorter * math.prod(1 + (timing.spread or 0) / 2 for timing in (old, new)):
        return "noisy"
    return "slower" if new.median > old.median else "faster"


def _notes(old: SavedRun, new: SavedRun) -> Iterator[str]:
    if differences := [
        f"{name.replace('_', ' ')} {value} -> {new.facts[name]}"
        for name, value in old.facts.items()
        if new.facts.get(name, value) != value
    ]:
        yield f"The runs were made differently, which can move any time: {'; '.join(differences)}."
    for name, run in (("old", old), ("new", new)):
        if run.busy_cores > NOTICEABLE_CORES:
            yield f"Other processes kept {run.busy_cores:.1f} cores busy during the {name} run."
