"""Known failures: reading the patterns that waive them, and applying those to a run's outcomes."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.lazy import cached_property
from tensorproof.text import printable, read_text

_MOST_CHARACTERS = 16 << 20
_CASES_NAMED = 8
_LINE = re.compile(r"(?P<patterns>[^\s#]+(?:(?<=,)\s+[^\s#]+)*)\s*[#:]?\s*(?P<reason>.*)")
_NO_PATTERN = re.compile(r'^\'|[\s"{}\\]')
_WILDCARD = re.compile(r"[*?[]")
# A case or cell that never ran has shown no failure, so there is none to waive.
_WAIVABLE = frozenset({"wrong", "missing", "crash", "fail"})


@dataclass(frozen=True)
class Waiver:
    """A glob over ids. It covers each id that it matches, and all that lies under one."""

    pattern: str
    reason: str | None = None

    @cached_property
    def start(self) -> str:
        """All before its first wildcard."""
        return _WILDCARD.split(self.pattern, maxsplit=1)[0]

    def covers(self, name: str) -> bool:
        if not name.startswith(self.start):
            return False
        globs = () if self.start == self.pattern else (self.pattern, f"{self.pattern}[/=]*")
        # The name of an input of `verify` may have brackets of its own.
        return is_under(name, self.pattern) or any(fnmatchcase(name, glob) for glob in globs)

    def may_cover_cases_of(self, cell_id: str) -> bool:
        is_open = self.start != self.pattern and cell_id.startswith(self.start)
        return is_open or self.start.startswith(f"{cell_id}/")

    def __str__(self) -> str:
        return self.reason or self.pattern


def is_under(name: str, parent: str) -> bool:
    """ "exp/float16" stands for each of its cells, and "size/n" for every size of `n`."""
    return name == parent or name.startswith((f"{parent}/", f"{parent}="))


_Source: TypeAlias = str | os.PathLike[str] | Mapping[str, str | None] | Waiver
Waive: TypeAlias = _Source | Iterable[_Source] | None
"""Patterns, as text or in a file, a mapping from patterns to reasons, or a list of those."""


def read_waivers(given: Waive) -> tuple[Waiver, ...]:
    """The waivers in their order, each pattern once. A bad pattern or file is a ValueError."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    sources: Iterable[object] = given if is_several else [] if given is None else [given]  # type: ignore[assignment]
    waivers: dict[str, Waiver] = {}
    for source in sources:
        for waiver in _from(source):
            waivers.setdefault(waiver.pattern, waiver)
    return tuple(waivers.values())


def _from(source: object) -> Iterable[Waiver]:
    match source:
        case Waiver():
            return [source]
        case Mapping():
            return [
                _waiver(pattern, reason)
                for key, reason in source.items()
                for pattern in (key.split(",") if isinstance(key, str) else [key])
            ]
        case str() if not _names_a_file(source):
            return _parsed(source)
        case str() | os.PathLike():
            return _parsed(_text_of(Path(source)), f"{source}, ")
    raise TypeError(
        f"a waiver is a pattern, a file, or a dict from patterns to reasons, not {source!r:.60}"
    )


def _names_a_file(text: str) -> bool:
    """A kernel's own program is often named after its op."""
    if os.path.exists(text) and not os.path.isdir(text):
        return text not in CONTRACTS
    return text.endswith(".txt") and not re.search(r"[\s#]", text)


def _text_of(path: Path) -> str:
    try:
        return read_text(path, most=_MOST_CHARACTERS)
    except OSError as error:
        raise ValueError(str(error)) from None


def _parsed(text: str, file: str = "") -> Iterator[Waiver]:
    for number, line in enumerate(text.splitlines(), 1):
        if parts := _LINE.match(line.strip()):
            patterns = parts["patterns"].removesuffix(":").removesuffix(",").split(",")
            for pattern in patterns:
                yield _waiver(pattern, parts["reason"], file and f"{file}line {number}: ")


def _waiver(pattern: object, reason: object, where: str = "") -> Waiver:
    if not isinstance(pattern, str) or not isinstance(reason, str | None):
        raise TypeError(f"a waiver's pattern and reason are text, not {(pattern, reason)!r:.80}")
    glob = pattern.strip().rstrip("/")
    if not glob or _NO_PATTERN.search(glob) or printable(glob) != glob:
        raise ValueError(
            f"{where}{pattern!r:.80} is no pattern to waive; write one like exp/float16 or "
            "*/bfloat16/special, with no quotes or braces"
        )
    return Waiver(glob, (reason or "").strip() or None)


class Outcome(NamedTuple):
    """A cell of a run, as far as waivers go."""

    id: str
    status: str
    failed: Sequence[str] = ()
    """The id of each of its cases that failed."""
    is_whole: bool = True
    """False if a filter left out some of its cases."""


class Catalog(Protocol):
    """All that a pattern could mean, whatever the filters of one run."""

    def reach(self, waiver: Waiver) -> Iterable[tuple[str, bool]]:
        """Each cell that it covers, or covers a case of, and whether a plain run has that cell."""


@dataclass(frozen=True)
class Review:
    """What the waivers made of a run."""

    waived: Mapping[str, Waiver]
    """For each cell that failed only where it may, the first waiver that says so."""
    stale: tuple[Waiver, ...] = ()
    """All that each of these covers has run, and has passed."""
    unmatched: tuple[Waiver, ...] = ()
    """These cover nothing that exists."""
    uncovered: tuple[str, ...] = ()
    """The failed cases that no waiver covers, in cells where one covers another."""

    def to_json(self) -> dict[str, list[str]]:
        return {
            "stale": [waiver.pattern for waiver in self.stale],
            "unmatched": [waiver.pattern for waiver in self.unmatched],
        } | ({"uncovered": [*self.uncovered]} if self.uncovered else {})


def waiver_notes(review: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """A line for each waiver that should go or that falls short, from the JSON of a Review."""
    for pattern in review["stale"]:
        yield f"waiver {pattern} is no longer needed: all that it covers now passes"
    for pattern in review["unmatched"]:
        yield f"waiver {pattern} matches nothing; is it misspelled?"
    for cell_id, group in groupby(review.get("uncovered", ()), lambda c: c.rpartition("/")[0]):
        names = [case.rpartition("/")[2] for case in group]
        more = f" and {len(names) - _CASES_NAMED:,} more" * (len(names) > _CASES_NAMED)
        shown = ", ".join(names[:_CASES_NAMED])
        yield f"{cell_id} also fails in cases that are not waived: {shown}{more}"


def covering(waivers: Sequence[Waiver], name: str) -> Waiver | None:
    return next((waiver for waiver in waivers if waiver.covers(name)), None)


def waiver_for(waivers: Sequence[Waiver], outcome: Outcome) -> Waiver | None:
    """A failed cell is waived if it is covered itself, or if each of its failed cases is."""
    if outcome.status not in _WAIVABLE:
        return None
    if whole := covering(waivers, outcome.id):
        return whole
    found = [covering(waivers, case) for case in outcome.failed]
    return found[0] if found and all(found) else None


def uncovered_cases(waivers: Sequence[Waiver], outcome: Outcome) -> tuple[str, ...]:
    """Why a cell fails though some of its failures are waived, as its example may be."""
    others = tuple(case for case in outcome.failed if not covering(waivers, case))
    return others if len(others) < len(outcome.failed) else ()


def apply_waivers(
    waivers: Sequence[Waiver], outcomes: Iterable[Outcome], catalog: Catalog
) -> Review:
    """Which cells are waived, and which waivers should go. No status changes."""
    by_id = {outcome.id: outcome for outcome in outcomes}
    waived = {name: w for name, outcome in by_id.items() if (w := waiver_for(waivers, outcome))}
    in_use = set(waived.values())
    stale, unmatched = [], []
    for waiver in (waiver for waiver in waivers if waiver not in in_use):
        reach = list(catalog.reach(waiver))
        relevant = [by_id.get(name) for name, is_usual in reach if is_usual or name in by_id]
        if not reach:
            unmatched.append(waiver)
        elif relevant and all(outcome and _clears(outcome, waiver) for outcome in relevant):
            stale.append(waiver)
    uncovered = (case for outcome in by_id.values() for case in uncovered_cases(waivers, outcome))
    return Review(waived, tuple(stale), tuple(unmatched), tuple(uncovered))


def _clears(outcome: Outcome, waiver: Waiver) -> bool:
    """Whether all that the waiver covers in this cell is known to pass."""
    if not outcome.is_whole:
        return False
    if outcome.status in ("pass", "differs"):
        return True
    # A crash leaves the cell's later cases unjudged.
    has_run = outcome.status in ("wrong", "missing") and bool(outcome.failed)
    return has_run and not any(map(waiver.covers, (outcome.id, *outcome.failed)))
