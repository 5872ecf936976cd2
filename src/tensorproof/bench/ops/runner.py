"""Measures the ceilings and the op rows, and gathers them into a report."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict

from tensorproof.bench.ceilings import Ceilings, Work, binding_ceiling
from tensorproof.bench.ops.libraries import Library, Ours
from tensorproof.bench.ops.measurement import Measurement, measure
from tensorproof.bench.ops.rows import GPU_CEILINGS, Row
from tensorproof.bench.ops.slow_products import slow_products
from tensorproof.bench.ops.summary import cuda_goals, summarize
from tensorproof.bench.report import FORMAT, Report


def row_record(measurement: Measurement, ceilings: Mapping[str, float]) -> Report:
    row, ours, peer, bare = measurement.row, measurement.ours, measurement.peer, measurement.bare
    bound = share = None
    fastest = min((side.median for side in (ours, peer, bare) if side), default=None)
    limit = binding_ceiling(measurement.work, ceilings, row.dtype, fastest)
    if ours and limit and row.shape_set != "overhead":
        bound, share = limit[0], limit[1] / ours.median
    return {
        "id": row.id,
        "op": row.workload.op,
        "shape": row.workload.shape,
        "dtype": row.dtype,
        "shapes": row.shape_set,
        "work": asdict(measurement.work),
        "ours": asdict(ours) if ours else None,
        "peer": asdict(peer) if peer else None,
        "bare": asdict(bare) if bare else None,
        "ratio": peer.median / ours.median if ours and peer else None,
        "bare_ratio": bare.median / ours.median if ours and bare else None,
        "ceiling": bound,
        "ceiling_share": share,
        "error": measurement.error,
        "peer_error": measurement.peer_error,
        "bare_error": measurement.bare_error,
    }


def first_ceilings(ours: Ours, peer: Library | None, bare: Library | None, *names: str) -> Ceilings:
    """The back end's own probes and, on a GPU, the best that any side makes of `GPU_CEILINGS`.

    The peers count, so that a slow kernel of ours cannot lower the ceiling that judges the rest.
    `names` limits it to those ceilings.
    """
    rates = {}
    for name, row in GPU_CEILINGS.items() if ours.is_gpu else ():
        if names and name not in names:
            continue
        found = measure(row, ours, peer, bare)
        if seconds := [side.median for side in (found.ours, found.peer, found.bare) if side]:
            rates[name] = (found.work.flops or found.work.bytes) / min(seconds)
    probes = {} if ours.backend.is_lost() else ours.backend.ceiling_probes()
    ceilings = Ceilings(probes, rates, ours.backend.is_lost)
    ceilings.measure(*names)
    return ceilings


def run_ops(
    rows: Iterable[Row],
    ours: Ours,
    peer: Library | None,
    bare: Library | None = None,
    deadline: float = math.inf,
) -> Report:
    """A row that would start after `deadline`, on `time.perf_counter`, is listed untimed."""
    report = {
        "format": FORMAT,
        "kind": "ops",
        "device": ours.device,
        "environment": ours.describe(),
        "peer": peer.describe() if peer else None,
        "bare": bare.describe() if bare else None,
    }
    ceilings = first_ceilings(ours, peer, bare)
    measurements, not_reached = [], []
    for row in rows:
        if time.perf_counter() < deadline and not ours.backend.is_lost():
            measurements.append(measure(row, ours, peer, bare))
        else:
            measurements.append(Measurement(row, Work(0, 0, 0)))
            not_reached.append(row.id)
    ceilings.measure()
    for found in measurements:
        for name, timing in (("ours", found.ours), ("torch", found.peer), ("mlx", found.bare)):
            if timing:
                who = f"{name} in {found.row.id}"
                ceilings.admit(found.work, timing.median, who, found.row.dtype)
    records = [row_record(measurement, ceilings.rates) for measurement in measurements]
    with_products = (found.row.dtype for found in measurements if found.work.flops and found.peer)
    slow = slow_products(ours, peer, ceilings, with_products)
    return report | {
        **ceilings.record(),
        "slow_peer_products": slow,
        "summary": summarize(records, slow_products=slow),
        "bare_summary": summarize(records, "bare_ratio"),
        "goals": cuda_goals(records) if ours.device.startswith("cuda") else [],
        "not_reached": not_reached,
        "rows": records,
    }
