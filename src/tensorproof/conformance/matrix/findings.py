"""Group failed cells by cause: a back end's, and what an audit's grouping shares with that."""

import re
import signal
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.matrix.actual_references import contract_name
from tensorproof.conformance.matrix.results import CellResult, Failure, Finding
from tensorproof.kernels.op import OPS

GRADIENT_OF = "the gradient of "
# An example reads best in the dtypes that everyone uses.
_EVERYDAY = (None, "float32", "int32", "int64")
_SIGNAL = re.compile(r"died of signal (\d+)")
_ENDS = {"it hung": "hangs", "unusable": "leaves the device unusable"}
_MOST_OPS_NAMED = 4


@dataclass(frozen=True, kw_only=True)
class Sighting(Finding):
    """One fault of a back end, as seen in one cell. Its `cause` is the same in every such cell."""

    op: str
    """The op at fault, which may have run inside the cell's own."""
    symptom: str

    def outranks(self, earlier: Finding) -> bool:
        return self.example.error_ratio > earlier.example.error_ratio


def findings_of(results: Sequence[CellResult]) -> list[Finding]:
    """One finding for each cause, the most widespread first. Each failure then names its own."""
    members: dict[str, list[tuple[CellResult, Sighting]]] = defaultdict(list)
    for result in results:
        for sighting in result.findings:
            if isinstance(sighting, Sighting):
                members[sighting.cause].append((result, sighting))
    findings: dict[str, Finding] = {}
    taken: Counter[str] = Counter()
    for cause, found in sorted(members.items(), key=lambda item: -len(item[1])):
        example = _clearest(found)
        title = _title([*dict.fromkeys(sighting.op for _, sighting in found)], example.symptom)
        taken[title] += 1
        title += f" ({taken[title]})" * (taken[title] > 1)
        others = [result for result, sighting in found if not _is_own(result.cell, sighting)]
        findings[cause] = replace(
            retitled(example, title, [result.cell.id for result, _ in found]),
            through=tuple(result.cell.id for result in others if len(result.findings) == 1),
            partly_through=tuple(result.cell.id for result in others if len(result.findings) > 1),
        )
    rename_causes(
        results,
        {(r.cell, cause): findings[cause].cause for cause in members for r, _ in members[cause]},
    )
    return [*findings.values()]


def _is_own(cell: Cell, sighting: Sighting) -> bool:
    return sighting.op.removeprefix(GRADIENT_OF) == cell.op


def _clearest(found: Sequence[tuple[CellResult, Sighting]]) -> Sighting:
    """A cell of the faulty op itself, if one ran."""
    ranks = [(not _is_own(r.cell, sighting), oddness(r.cell)) for r, sighting in found]
    return found[ranks.index(min(ranks))][1]


def _title(ops: Sequence[str], symptom: str) -> str:
    if len(ops) == 1:
        return f"{ops[0]} {symptom}"
    if len(ops) > _MOST_OPS_NAMED:
        ops = [*ops[: _MOST_OPS_NAMED - 1], f"{len(ops) - _MOST_OPS_NAMED + 1} more ops"]
    verb, space, rest = symptom.partition(" ")
    return f"{listed(ops, 'and')} {verb.removesuffix('s')}{space}{rest}"


def kernel_name(op: str) -> str:
    """A primitive as a back end registers it, and any other op as the matrix names it."""
    return contract_name(op) if op in OPS and OPS[op].body else op


def as_crash(result: CellResult, op: str | None) -> CellResult:
    """A crashed cell with its cause. `op` is the one that was running, if that is known."""
    failure, *others = result.failures
    symptom = ending(failure)
    # Outside any op, as in from_numpy, only the line can tell one cause from another.
    place = re.findall(r'^  File ".*', failure.traceback or "", re.MULTILINE)[-1:]
    op = op and kernel_name(op)
    cause = f"{op or ''.join(place) or result.cell.op} {symptom}"
    fatal = replace(failure, cause=cause)
    sighting = Sighting(
        "crash", cause, fatal.reason, fatal, op=op or result.cell.op, symptom=symptom
    )
    kept = [finding for finding in result.findings if finding.example.case != failure.case]
    return replace(result, failures=[fatal, *others], findings=[sighting, *kept])


def ending(failure: Failure) -> str:
    """How a crash ended its process, as the rest of a sentence about an op."""
    if number := signal_in(failure):
        # Which of the two a stray address raises depends on the address alone.
        if number in (signal.SIGSEGV, signal.SIGBUS):
            return "ends the process with a memory fault"
        names = {known.value: known.name for known in signal.Signals}
        return f"ends the process with {names.get(number, f'signal {number}')}"
    return next((words for part, words in _ENDS.items() if part in failure.reason), "exits")


def signal_in(failure: Failure) -> int | None:
    match = _SIGNAL.search(failure.reason)
    return int(match[1]) if match else None


def rename_causes(
    results: Sequence[CellResult], titles: Mapping[tuple[Cell, str | None], str]
) -> None:
    """Make each failure name its finding. `titles` is by cell, and by the cause that it gave."""
    for result in results:
        result.failures = [
            replace(failure, cause=titles.get((result.cell, failure.cause), failure.cause))
            for failure in result.failures
        ]


def retitled(finding: Finding, cause: str, cells: Sequence[str]) -> Finding:
    example = replace(finding.example, cause=cause)
    return Finding(finding.status, cause, finding.reason, example, finding.script, tuple(cells))


def oddness(cell: Cell) -> tuple[bool, int]:
    dtypes = (cell.dtype, cell.index_dtype, cell.with_dtype, cell.to_dtype)
    is_roundabout = cell.check not in ("values", "overflow", "special")
    return is_roundabout, sum(dtype not in _EVERYDAY for dtype in dtypes)


def listed(names: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
