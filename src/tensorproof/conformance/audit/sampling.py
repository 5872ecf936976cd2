"""Choose the cases to run in a library that compiles each of them."""

from collections.abc import Sequence
from math import prod

from tensorproof.conformance.audit.adapter import Adapter, Sample, UnspelledError
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import CHECKS, Case, Cell, Input
from tensorproof.conformance.matrix.selection import Job, cases_of

# A larger case has more of the same, and its reference and its shrinking are slow.
_MOST_ELEMENTS = 2**17


def sampled(
    adapter: Adapter, jobs: Sequence[Job], any_dtype: bool = False, any_check: bool = False
) -> list[Job]:
    """A few cases of some of the cells. Jobs that name their cases, and deep ones, stay whole.

    `any_dtype` and `any_check` say that the user has chosen those already.
    """
    if (sample := adapter.sample) is None:
        return [*jobs]

    def is_in(cell: Cell) -> bool:
        return (
            (any_check or cell.check in sample.dtypes)
            and (any_dtype or cell.dtype in _dtypes(cell, sample))
            and _is_everyday(cell, sample)
        )

    kept = []
    for job in jobs:
        if job.only or job.cell.check not in CHECKS:
            kept.append(job)
        elif is_in(job.cell):
            kept.append(Job(job.cell, _spread(adapter, job, sample.cases.get(job.cell.check, 1))))
    if kept:
        return kept
    raise ValueError(f"the sample for {adapter.arrays.name} has none of these cells; add --all")


def coverage(sample: Sequence[Job], jobs: Sequence[Job]) -> str | None:
    """How much of `jobs` the sample holds, in words. None if that is all."""
    listed = [[job for job in side if job.cell.check in CHECKS] for side in (sample, jobs)]
    some, every = (sum(len(j.only or [*cases_of(j)]) for j in side) for side in listed)
    cells = f"{len(listed[0]):,} of {len(listed[1]):,} cells"
    return f"{some:,} of {every:,} cases, in {cells}" if some < every else None


def _dtypes(cell: Cell, sample: Sample) -> Sequence[str]:
    """An op that takes none of the sample's dtypes is still run, in one of its own."""
    taken = CONTRACTS[cell.op].dtypes
    wanted = [dtype for dtype in sample.dtypes.get(cell.check, ("float32",)) if dtype in taken]
    return taken[-1:] if cell.check == "values" and not wanted else wanted


def _is_everyday(cell: Cell, sample: Sample) -> bool:
    """Indices are int64 and floats are not mixed. Only an op that needs a target has one."""
    needs_target = all(v.to_dtype for v in CONTRACTS[cell.op].variants(cell.dtype))
    targets = {dtype for dtypes in sample.dtypes.values() for dtype in dtypes if needs_target}
    return (
        cell.index_dtype in (None, "int64")
        and cell.with_dtype in (None, "bool", cell.dtype)
        and cell.to_dtype in (None, *targets)
    )


def _spread(adapter: Adapter, job: Job, most: int) -> tuple[str, ...]:
    """The largest case that the library can spell, and others at even steps down in size."""
    cases = [*cases_of(job)]
    fitting = [c for c in cases if _size(c) <= _MOST_ELEMENTS and _is_spelled(adapter, job.cell, c)]
    ranked = sorted(fitting or cases[:1], key=_size, reverse=True)
    count = min(most, len(ranked))
    return tuple(ranked[n * len(ranked) // count].name for n in range(count))


def _size(case: Case) -> int:
    return sum(prod(x.shape) for x in case.inputs.find(Input))


def _is_spelled(adapter: Adapter, cell: Cell, case: Case) -> bool:
    if case.refusal:
        return True
    try:
        adapter.spell(cell.op, case.inputs, Input, lambda x: (x.dtype, x.shape))
    except UnspelledError:
        return False
    return True
