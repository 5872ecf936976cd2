"""The ids of the whole matrix, against which a waiver is checked whatever a run's filters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from tensorproof.conformance.contracts.common.cases import CHECKS, Cell
from tensorproof.conformance.matrix import exhaustive, fuzzing, huge
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import Job, cases_of, select
from tensorproof.conformance.matrix.waivers import Outcome, Review, Waiver, apply_waivers


@cache
def _cells_by_op() -> dict[str, dict[str, Cell]]:
    cells: dict[str, dict[str, Cell]] = defaultdict(dict)
    for cell, _ in select(checks=CHECKS, deep=(fuzzing.CHECK, exhaustive.CHECK, *huge.CHECKS)):
        cells[cell.op][cell.id] = cell
    return cells


@cache
def _case_ids(cell: Cell) -> tuple[str, ...]:
    return tuple(case.id(cell) for case in cases_of(Job(cell)))


@dataclass(frozen=True)
class MatrixCatalog:
    is_usual: Callable[[Cell], bool] = lambda cell: True
    """Whether a run with no filter has this fixed cell."""

    def reach(self, waiver: Waiver) -> Iterator[tuple[str, bool]]:
        start = waiver.start.partition("/")[0]
        for cells in (cells for op, cells in _cells_by_op().items() if op.startswith(start)):
            for name, cell in cells.items():
                if reaches(waiver, name, cell):
                    yield name, cell.check in CHECKS and self.is_usual(cell)


def reaches(waiver: Waiver, name: str, cell: Cell) -> bool:
    """Whether the waiver covers the cell of this name, or one of its cases."""
    if not waiver.may_cover_cases_of(name):
        return waiver.covers(name)
    if waiver.covers(name):
        return True
    if cell.check == fuzzing.CHECK:  # Its cases have no end, so any name may be one.
        head = waiver.pattern.rpartition("/")[0]
        return head.endswith(f"/{fuzzing.CHECK}") and Waiver(head).covers(name)
    return any(map(waiver.covers, _case_ids(cell)))


def outcome_of(result: CellResult, job: Job | None = None) -> Outcome:
    """`job` is what the cell was asked to run, if that may be only some of its cases."""
    cell = result.cell
    only = job.only if job else ()
    is_whole = not only or (cell.check != fuzzing.CHECK and len(only) == len(_case_ids(cell)))
    failed = [*dict.fromkeys([*result.failed_ids, *(failure.case for failure in result.failures)])]
    # Cases can be waived by name only if every failure of the cell is known by name.
    is_known = len(failed) >= result.failed_cases and not result.unjudged
    differing = set(result.differing_ids)
    faults = [name for name in failed if is_known and name not in differing]
    return Outcome(cell.id, result.status, faults, is_whole)


def review_results(
    waivers: Sequence[Waiver],
    results: Iterable[CellResult],
    jobs: Iterable[Job],
    is_usual: Callable[[Cell], bool] = lambda cell: True,
) -> Review:
    """`apply_waivers` for the results of these jobs."""
    asked = {job.cell: job for job in jobs} if waivers else {}
    outcomes = (outcome_of(result, asked.get(result.cell)) for result in results if waivers)
    return apply_waivers(waivers, outcomes, MatrixCatalog(is_usual))
