"""Group the failed cells of an audit by cause."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tensorproof.conformance.audit.crashes import crash_finding
from tensorproof.conformance.audit.symptoms import coarse_total, stall
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.matrix.results import CellResult, Finding
from tensorproof.conformance.matrix.selection import find_case

# An example reads best in the dtypes that everyone uses.
_EVERYDAY = (None, "float32", "int32", "int64")


def group(results: Sequence[CellResult]) -> list[Finding]:
    """One finding for each cause. The results' failures are made to name theirs."""
    for result in results:
        if result.status == "crash":
            _name_crash(result)
    titles = {finding.cause for result in results for finding in result.findings}
    cells: dict[str, dict[str, None]] = defaultdict(dict)
    examples: dict[str, list[tuple[Cell, Finding]]] = defaultdict(list)
    for result in results:
        roots = _roots(result.cell, titles)
        result.failures = [replace(f, cause=roots.get(f.cause, f.cause)) for f in result.failures]
        for finding in result.findings:
            title = roots.get(finding.cause, finding.cause)
            cells[title][result.cell.id] = None
            if title == finding.cause:
                examples[title].append((result.cell, finding))
    return [
        replace(min(found, key=lambda pair: _oddness(pair[0]))[1], cells=tuple(cells[title]))
        for title, found in examples.items()
    ]


def _name_crash(result: CellResult) -> None:
    failure = result.failures[0]
    case = None if failure.case == result.cell.id else find_case(failure.case)[1]
    finding = crash_finding(result.cell, case, failure)
    result.failures[0] = finding.example
    result.findings.insert(0, finding)


def _roots(cell: Cell, titles: set[str]) -> dict[str | None, str]:
    """Where a total stalls, that is also why it is inaccurate on other inputs."""
    root = stall(cell.op, cell.dtype).title
    return {coarse_total(cell.op, cell.dtype).title: root} if root in titles else {}


def _oddness(cell: Cell) -> tuple[bool, int]:
    dtypes = (cell.dtype, cell.index_dtype, cell.with_dtype, cell.to_dtype)
    return cell.check not in ("values", "overflow", "special"), sum(
        d not in _EVERYDAY for d in dtypes
    )
