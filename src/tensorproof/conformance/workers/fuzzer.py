"""Judge random cases for a given time, and shrink those that fail."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from math import inf
from random import Random

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.matrix import fuzzing
from tensorproof.conformance.matrix.merge import merge
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import Job
from tensorproof.conformance.matrix.shrink import shrink
from tensorproof.conformance.workers.in_process import InProcess
from tensorproof.conformance.workers.pool import OnResult, Pool

_CASES_IN_A_JOB = 4
_JOBS_IN_A_ROUND = 32
# Ops that are not elementwise have more paths, so they get more turns.
_TURNS = {"matmul": 12, "attention": 12, "cast": 6}
_SHRINK_SECONDS = 30.0
_WORTH_SHRINKING = ("wrong", "crash")


def fuzz(
    pool: Pool | InProcess,
    cells: Sequence[Cell],
    seed: int,
    seconds: float,
    on_result: OnResult = None,
    deadline: float = inf,
    rounds: int | None = None,
    has_had_enough: Callable[[], bool] = bool,
) -> list[CellResult]:
    """A result for each cell that had a turn. The time only decides how far the seed's cases go.

    A cell that fails is shrunk and gets no more turns. `deadline` cuts even a case short.
    """
    results: dict[Cell, CellResult] = {}
    failed: set[Cell] = set()
    end = min(time.monotonic() + seconds, deadline)
    turns = _turns(cells, Random(seed))
    for _ in islice(cycle([None]), rounds):
        if len(failed) == len(cells):
            break
        jobs = [job for job in islice(turns, _JOBS_IN_A_ROUND) if job.cell not in failed]
        # However many fail, the last round's shrinking ends within one allowance of the time.
        last_call = min(end + _SHRINK_SECONDS, deadline)
        for result in pool.judge(jobs, on_result, deadline):
            cell = result.cell
            if cell in failed:
                continue
            if result.status in _WORTH_SHRINKING:
                failed.add(cell)
                result = _shrunk(pool, result, min(time.monotonic() + _SHRINK_SECONDS, last_call))
            results[cell] = merge(results[cell], result) if cell in results else result
        if time.monotonic() >= end or has_had_enough():
            break
    return list(results.values())


def _turns(cells: Sequence[Cell], rng: Random) -> Iterator[Job]:
    """Endless jobs, in which every op, and every cell of each, comes round in a shuffled order."""
    by_op: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        by_op[cell.op].append(cell)
    queues = {op: cycle(rng.sample(own, len(own))) for op, own in by_op.items()}
    ops = [op for op in by_op for _ in range(_TURNS.get(op, 1 if CONTRACTS[op].pointwise else 2))]
    for op in cycle(rng.sample(ops, len(ops))):
        cell = next(queues[op])
        yield Job(cell, tuple(fuzzing.random_name(cell, rng) for _ in range(_CASES_IN_A_JOB)))


def _shrunk(pool: Pool | InProcess, found: CellResult, deadline: float) -> CellResult:
    """`found`, with the smallest case that ends the same way as its first failure."""
    cell, smallest = found.cell, found
    head, _, name = found.failures[0].case.rpartition("/")
    if head != cell.id:  # the process died before its first case
        return found

    def fails(name: str) -> bool:
        nonlocal smallest
        (result,) = pool.judge([Job(cell, (name,))], deadline=deadline)
        if result.status == found.status and result.failures[0].cause == found.failures[0].cause:
            smallest = result
        return smallest is result

    shrink(cell, name, fails)
    merged = merge(smallest, found, keep_first=True)
    return replace(merged, cases=found.cases, failed_cases=found.failed_cases)
