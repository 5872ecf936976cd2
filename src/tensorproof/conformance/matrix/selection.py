"""Choose cells by op, dtype and check, or by id."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import CHECKS, GRADIENT, Case, Cell
from tensorproof.conformance.matrix import exhaustive, fuzzing, huge
from tensorproof.kernels.dtypes import as_dtype

_DEEP = {fuzzing.CHECK: fuzzing, exhaustive.CHECK: exhaustive, **dict.fromkeys(huge.CHECKS, huge)}
DEEP_CHECKS = tuple(_DEEP)


class Job(NamedTuple):
    """A cell to judge: all its cases, or those named. A fuzz cell has only those named."""

    cell: Cell
    only: tuple[str, ...] = ()

    @property
    def is_open_ended(self) -> bool:
        return self.cell.check == fuzzing.CHECK and not self.only


def select(
    ops: Iterable[str] = (),
    dtypes: Iterable[str] = (),
    checks: Iterable[str] = (),
    ids: Iterable[str] = (),
    deep: Sequence[str] = (),
) -> list[Job]:
    """The jobs that match every filter given. An unknown name, or no match, is a ValueError.

    The `deep` checks take the place of the fixed ones, except for those that `checks` names.
    """
    wanted_ops = {_known("op", op, CONTRACTS) for op in ops}
    wanted_checks = {*(_known("check", check, CHECKS) for check in checks), *deep}
    wanted_dtypes = {_dtype_name(dtype) for dtype in dtypes}
    everything = (Job(cell) for op in CONTRACTS for cell in _cells(op, deep))
    jobs = [
        job
        for job in _by_id(ids) or everything
        if (not wanted_ops or job.cell.op in wanted_ops)
        and (not wanted_dtypes or job.cell.dtype in wanted_dtypes)
        and (not wanted_checks or job.cell.check in wanted_checks)
    ]
    if not jobs:
        defined = (_what_there_is(op, wanted_checks, deep) for op in sorted(wanted_ops))
        raise ValueError("; ".join(("no cell matches all the filters", *list(defined)[:1])))
    return jobs


def cases_of(job: Job) -> Iterable[Case]:
    cell, only = job
    if cell.check == fuzzing.CHECK:
        return (fuzzing.case_named(cell, name) for name in only)
    cases = _DEEP.get(cell.check, CONTRACTS[cell.op]).cases(cell)
    return (case for case in cases if not only or case.name in only)


def find_case(case_id: str) -> tuple[Cell, Case]:
    """The case that a failure names, of a fixed or a deep cell."""
    (job,) = _by_id([case_id])
    return job.cell, next(iter(cases_of(job)))


def _cells(op: str, deep: Iterable[str]) -> Iterator[Cell]:
    yield from CONTRACTS[op].cells()
    for check in deep:
        yield from _DEEP[check].cells(op, check)


def _what_there_is(op: str, checks: Collection[str], deep: Sequence[str]) -> str:
    if GRADIENT in checks and len(checks) == 1:
        has_one = CONTRACTS[op].gradient is not None
        return (
            f"{op} has a gradient check only in floats"
            if has_one
            else f"{op} has no gradient check"
        )
    if not deep:
        return f"{op} takes {', '.join(CONTRACTS[op].dtypes)}"
    dtypes = dict.fromkeys(cell.dtype for cell in _cells(op, deep) if cell.check in deep)
    return f"in this run {op} takes {', '.join(dtypes)}" if dtypes else f"this run leaves out {op}"


def _known(kind: str, name: str, names: Collection[str]) -> str:
    if name in names:
        return name
    close = difflib.get_close_matches(name, names, n=3 if kind == "op" else 1)
    hint = f"did you mean {' or '.join(close)}?" if close else f"choose from {', '.join(names)}"
    raise ValueError(f"unknown {kind} {name!r}; {hint}")


def _dtype_name(dtype: str) -> str:
    try:
        return as_dtype(dtype).name
    except TypeError as error:
        raise ValueError(str(error)) from None


def _by_id(ids: Iterable[str]) -> list[Job]:
    """An id names a whole cell, or one case of it."""
    names: dict[Cell, list[str]] = {}
    for text in ids:
        op = _known("op", text.partition("/")[0], CONTRACTS)
        cells = {cell.id: cell for cell in _cells(op, _DEEP)}
        head, _, name = text.rpartition("/")
        if text in cells or head not in cells:
            close = [text] if text in cells else difflib.get_close_matches(text, cells, 1, 0)
            cell = cells[_known("cell", text, close)]
            chosen = [case.name for case in cases_of(Job(cell))]
        elif (cell := cells[head]).check == fuzzing.CHECK:
            chosen = [fuzzing.case_named(cell, name).name]
        else:
            chosen = [_known("case", name, [case.name for case in cases_of(Job(cell))])]
        names.setdefault(cell, []).extend(chosen)
    return [Job(cell, tuple(dict.fromkeys(chosen))) for cell, chosen in names.items()]
