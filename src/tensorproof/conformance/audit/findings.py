"""Group the failed cells of an audit by cause."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorproof.conformance.audit.crashes import crash_finding
from tensorproof.conformance.audit.symptoms import coarse_total, stall
from tensorproof.conformance.audit.titles import ONLY_COMPILED, title
from tensorproof.conformance.audit.triggers import Trigger
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.matrix.findings import oddness, rename_causes, retitled
from tensorproof.conformance.matrix.results import CellResult, Finding
from tensorproof.conformance.matrix.selection import find_case


@dataclass(frozen=True)
class Sighting(Finding):
    """What a worker saw in one cell. Its `cause` is the bare symptom."""

    trigger: Trigger = field(default_factory=Trigger)


class Group(NamedTuple):
    finding: Finding
    symptom: str
    """The cause that a worker gives for the finding's example."""
    members: Sequence[tuple[Cell, str]]
    """Each cell, with its symptom."""


class _Key(NamedTuple):
    """What the sightings of one finding share."""

    symptom: str
    mix: str | None = None
    is_strided: bool = False


def group(results: Sequence[CellResult]) -> list[Group]:
    """One finding for each cause."""
    for result in results:
        if result.status == "crash":
            _name_crash(result)
    symptoms = {finding.cause for result in results for finding in result.findings}
    members: dict[_Key, list[tuple[Cell, Finding]]] = defaultdict(list)
    for result in results:
        for finding in result.findings:
            members[_key(result.cell, finding, symptoms)].append((result.cell, finding))
    return [_group(key, found) for key, found in members.items()]


def name_causes(results: Sequence[CellResult], groups: Sequence[Group]) -> None:
    """Make each failure name its finding, in place of its symptom."""
    titles: dict[tuple[Cell, str | None], str] = {
        member: group.finding.cause for group in groups for member in group.members
    }
    rename_causes(results, titles)


def _key(cell: Cell, finding: Finding, symptoms: Collection[str]) -> _Key:
    # Where a total stalls, that is also why it is inaccurate on other inputs.
    root = stall(cell.op, cell.dtype).title
    if root in symptoms and finding.cause in (root, coarse_total(cell.op, cell.dtype).title):
        return _Key(root)
    trigger = _trigger(finding)
    if trigger.mix:
        # Whatever goes wrong only with that operand is one fault, however it shows.
        return _Key(cell.op + ONLY_COMPILED * finding.cause.endswith(ONLY_COMPILED), trigger.mix)
    return _Key(finding.cause, is_strided=trigger.is_strided)


def _group(key: _Key, found: Sequence[tuple[Cell, Finding]]) -> Group:
    telling = [pair for pair in found if key.mix or pair[1].cause == key.symptom]
    example = min(telling, key=lambda pair: oddness(pair[0]))[1]
    cause, cells = example.cause, [*dict.fromkeys(cell for cell, _ in found)]
    if example.status == "wrong":
        symptom = cause.removesuffix(ONLY_COMPILED)
        triggers = [_trigger(finding) for _, finding in telling]
        cause = title(symptom, cells, triggers) + cause.removeprefix(symptom)
    members = [(cell, finding.cause) for cell, finding in found]
    return Group(retitled(example, cause, [cell.id for cell in cells]), example.cause, members)


def _trigger(finding: Finding) -> Trigger:
    return finding.trigger if isinstance(finding, Sighting) else Trigger()


def _name_crash(result: CellResult) -> None:
    failure = result.failures[0]
    case = None if failure.case == result.cell.id else find_case(failure.case)[1]
    finding = crash_finding(result.cell, case, failure)
    result.failures[0] = finding.example
    result.findings.insert(0, finding)
