"""The waivers that a run of pytest has outdated, from notes that can cross between processes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorproof.conformance.matrix.catalog import MatrixCatalog
from tensorproof.conformance.matrix.waivers import (
    Outcome,
    Review,
    Waiver,
    apply_waivers,
    waiver_notes,
)
from tensorproof.conformance.reports.display import Json


def note(device: str, waivers: Sequence[Waiver], outcome: Outcome) -> dict[str, Any]:
    """For the report of a test whose cell these waivers reach."""
    return {"device": device, "patterns": [w.pattern for w in waivers], "outcome": [*outcome]}


def outdated_waivers(notes: Iterable[Json]) -> Iterator[str]:
    by_device: dict[str, list[Json]] = defaultdict(list)
    for each in notes:
        by_device[each["device"]].append(each)
    for device, own in sorted(by_device.items()):
        patterns = sorted({pattern for each in own for pattern in each["patterns"]})
        # Where two tests judge one cell, the one that failed speaks for it.
        outcomes = sorted((Outcome(*e["outcome"]) for e in own), key=lambda o: o.status != "pass")
        review = apply_waivers([*map(Waiver, patterns)], outcomes, MatrixCatalog())
        outdated = Review({}, review.stale).to_json()
        yield from (f"{device}: {line}" for line in waiver_notes(outdated))
