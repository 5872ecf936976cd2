"""A finding's title: its symptom, and the conditions that hold in all of its cells."""

from collections.abc import Sequence
from operator import attrgetter

from tensorproof.conformance.audit.triggers import EXTREME, LARGE, OUTER_AXIS, Trigger
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.contracts.common.dtypes import ALL, FLOATS, INTEGERS, SIGNED, UNSIGNED
from tensorproof.conformance.matrix.findings import listed

ONLY_COMPILED = ", only when compiled"
"""Ends the title of a finding whose cases do not fail in that way in eager mode."""

# A longer list of alternatives says no more than none.
_MOST_NAMED = 3
_NEEDS = tuple(attrgetter(name) for name in ("inputs", "options", "is_long"))
_FAMILIES = {"integers": INTEGERS, "signed integers": SIGNED, "unsigned integers": UNSIGNED}


def title(symptom: str, cells: Sequence[Cell], triggers: Sequence[Trigger]) -> str:
    """`triggers` were found by experiment in the `cells`, which are those that fail."""
    if (mix := triggers[0].mix) and all(trigger.mix == mix for trigger in triggers):
        return f"{symptom} with {mix}"
    if dtypes := _dtypes(symptom, cells):
        symptom += f" {'from' if cells[0].op == 'cast' else 'in'} {dtypes}"
    if conditions := _conditions(cells, triggers):
        return f"{symptom} {conditions}"
    # Near its threshold an error has no clear cure. A few such cells must not hide the rest.
    most = max(([*filter(needs, triggers)] for needs in _NEEDS), key=len)
    if 2 * len(most) > len(triggers) and (conditions := _conditions(cells, most)):
        return f"{symptom}, mostly {conditions}"
    return symptom


def _conditions(cells: Sequence[Cell], triggers: Sequence[Trigger]) -> str:
    options = [words for words in triggers[0].options if all(words in t.options for t in triggers)]
    is_long, is_outer = all(trigger.is_long for trigger in triggers), OUTER_AXIS in options
    axis = f"{'a long' if is_long else 'an'} axis{' other than the last' * is_outer}"
    options = [*_indices(cells, triggers), *(words for words in options if words != OUTER_AXIS)]
    clauses = {
        "with": listed(options, "and"),
        "for": _inputs(triggers, is_long),
        "on": axis * (is_long or is_outer),
    }
    return " ".join(f"{word} {text}" for word, text in clauses.items() if text)


def _inputs(triggers: Sequence[Trigger], are_all_long: bool) -> str:
    """A cell that fails on ordinary inputs shows that no special kind is needed."""
    if all(trigger.is_strided for trigger in triggers):
        return "strided inputs"
    needs = [t.inputs or ("a long axis",) * (t.is_long and not are_all_long) for t in triggers]
    kinds = dict.fromkeys(words for need in needs for words in need)
    if LARGE in kinds:
        kinds.pop(EXTREME, None)
    return listed([*kinds], "or") if all(needs) and len(kinds) <= _MOST_NAMED else ""


def _dtypes(symptom: str, cells: Sequence[Cell]) -> str:
    failing, taken = {cell.dtype for cell in cells}, CONTRACTS[cells[0].op].dtypes
    if failing >= {*taken} or failing >= {*FLOATS} or failing == {symptom.split()[-1]}:
        return ""
    if len(failing) <= _MOST_NAMED:
        return listed([dtype for dtype in ALL if dtype in failing], "and")
    return next((name for name, dtypes in _FAMILIES.items() if failing == {*dtypes}), "")


def _indices(cells: Sequence[Cell], triggers: Sequence[Trigger]) -> list[str]:
    failing = [dtype for dtype in INTEGERS if any(cell.index_dtype == dtype for cell in cells)]
    is_needed = all(trigger.by_index_dtype for trigger in triggers)
    return [f"{listed(failing, 'or')} indices"] * is_needed
