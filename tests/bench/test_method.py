"""The rules of measurement, on made-up work and a made-up clock."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

from tensorproof import kernels as tp
from tensorproof.bench import timing
from tensorproof.bench.ceilings import Ceilings, Work, binding_ceiling, measure_ceilings
from tensorproof.bench.ops import inputs, workloads
from tensorproof.bench.ops.check import mismatch
from tensorproof.bench.ops.inputs import Inputs
from tensorproof.bench.ops.libraries import Ours, Torch
from tensorproof.bench.ops.measurement import Measurement, measure
from tensorproof.bench.ops.rows import OVERHEAD, Row
from tensorproof.bench.ops.runner import row_record
from tensorproof.bench.ops.slow_products import slow_products
from tensorproof.bench.ops.summary import summarize
from tensorproof.bench.ops.tables import render_ops
from tensorproof.bench.timing import Side, Timing, duration, time_sides, wait_until_idle

CEILINGS = {"float32_flops": 100.0, "read_bytes": 10.0, "cache_read_bytes": 40.0}


class Clock:
    """Stands in for the `time` module. Other threads spin until `busy_until`."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.events = []

    def perf_counter(self):
        return self.now

    def process_time(self):
        return min(self.now, self.busy_until)

    def sleep(self, seconds, event="pause"):
        self.now += seconds
        self.events.append(event)

    def side(self, name, seconds, first_after_pause=None):
        def call():
            is_cold = first_after_pause and self.events[-1] == "pause"
            self.sleep(first_after_pause if is_cold else seconds, name)

        return Side([call], synchronize=lambda: None)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr("tensorproof.kernels.profiling.ceilings.time", clock)
    return clock


def test_sides_alternate_after_a_pause_and_cold_calls_are_not_counted(clock):
    a, b = time_sides([clock.side("a", 1e-4, 1e-2), clock.side("b", 3e-2, 9e-2)])
    turns = [event for event, _ in groupby(clock.events)]
    assert turns == ["pause", "a", "pause", "b"] * timing.ROUNDS
    assert (a.median, b.median) == pytest.approx((1e-4, 3e-2))
    assert (a.spread, b.spread) == pytest.approx((0, 0), abs=1e-9)


def test_a_call_of_seconds_is_warmed_once_and_timed_once(clock):
    fast, slow = time_sides([clock.side("fast", 1e-3), clock.side("slow", 4.0)])
    assert clock.events.count("slow") == 2
    assert (slow.samples, slow.spread) == (1, None)
    assert fast.samples > 50


@pytest.mark.parametrize(("busy", "low", "high"), [(0, 0, 0.03), (0.2, 0.2, 0.24), (99, 0.4, 0.6)])
def test_the_pause_outlasts_spinning_threads_but_not_for_ever(clock, busy, low, high):
    clock.busy_until = busy
    wait_until_idle()
    assert low < clock.now < high


def test_an_outlier_moves_neither_median_nor_spread():
    assert Timing.of([1.0, 2.0, 4.0, 5.0, 1000.0]) == Timing(4.0, 0.75, 5)


def test_a_ceiling_is_the_best_rate_seen(clock):
    def probe():
        clock.sleep(0.01 if len(clock.events) == 5 else 0.05, "probe")
        return 1.0

    assert measure_ceilings({"read_bytes": probe}) == {"read_bytes": pytest.approx(100)}
    assert measure_ceilings({"read_bytes": probe}, {"read_bytes": 70}) == {"read_bytes": 70}


@pytest.mark.parametrize(
    ("work", "wanted"),
    [
        (Work(flops=1000, bytes=80, cold_bytes=0), ("compute", 10)),
        (Work(flops=100, bytes=80, cold_bytes=0), ("cache", 2)),
        (Work(flops=100, bytes=80, cold_bytes=70), ("memory", 7)),
    ],
)
def test_the_slowest_ceiling_binds(work, wanted):
    assert binding_ceiling(work, CEILINGS) == wanted


@pytest.mark.parametrize(
    ("dtype", "seconds"), [("float32", 10), ("float64", 20), ("float16", 10), ("bfloat16", 5)]
)
def test_each_dtype_has_its_own_rate_of_products(dtype, seconds):
    rates = CEILINGS | {"bfloat16_flops": 200.0}
    assert binding_ceiling(Work(1000, 0, 0), rates, dtype) == ("compute", seconds)


@pytest.mark.parametrize(
    ("work", "dtype", "raised"),
    [
        (Work(163, 0, 0), "bfloat16", {"bfloat16_flops": 163}),
        (Work(120, 0, 0), "float32", {"float32_flops": 120}),
        (Work(60, 0, 0), "float64", {"float64_flops": 60}),
        (Work(90, 13, 13), "float32", {"read_bytes": 13}),
        (Work(90, 80, 0), "float32", {}),
    ],
)
def test_a_beaten_ceiling_is_raised_or_does_not_apply(work, dtype, raised):
    ceilings = Ceilings({}, CEILINGS)
    ceilings.admit(work, 1.0, "a peer", dtype)
    assert ceilings.rates == CEILINGS | raised
    assert ceilings.record()["ceilings_raised"].keys() == raised.keys()
    assert ceilings.binding(work, 1.0, dtype)[1] == (1 if raised else 0.9)


@pytest.mark.parametrize(("share", "wanted"), [(0.33, {"float32": 0.33}), (0.8, {})])
def test_slow_products_are_known_by_measurement(monkeypatch, share, wanted):
    monkeypatch.setattr(Side, "run", lambda _: 1 / share)
    ours, ceilings = Ours("numpy"), Ceilings({}, {"float32_flops": 2 * 1024**3})
    assert slow_products(ours, ours, ceilings, ["float32", "bfloat16"]) == pytest.approx(wanted)


def test_only_cold_operands_are_rotated(monkeypatch):
    monkeypatch.setattr(inputs, "ROTATION_BYTES", 10 * 32 * 16 * 4)

    def distinct_operands(workload):
        calls = Inputs(Row(workload, "float32", "other")).rotating_calls(Ours("numpy"))
        return [len({id(call.args[i]) for call in calls}) for i in range(2)]

    assert distinct_operands(workloads.linear(1, 32, 16)) == [1, 10]
    assert distinct_operands(workloads.linear(64, 32, 16)) == [1, 1]


def test_index_select_reads_other_rows_on_each_call(monkeypatch):
    monkeypatch.setattr(inputs, "ROTATION_BYTES", 10_000)
    row = Row(workloads.index_select(10, 1000, 8, "int32"), "float32", "other")
    calls = Inputs(row).rotating_calls(Ours("numpy"))
    assert len({call().numpy().tobytes() for call in calls}) == len(calls) > 20


@pytest.mark.parametrize(
    "got", [[1, 2.001, 3], [1, np.nan, 3], [1, np.inf, 3], [[1, 2, 3]]], ids=str
)
def test_the_check_refuses_a_wrong_result(got):
    want = np.array([1.0, 2.0, 3.0])
    assert mismatch(want.astype(np.float32), want, exact=False) is None
    assert "expected" in mismatch(np.array(got, np.float32), want, exact=False)


def test_a_wrong_side_is_reported_and_not_timed():
    softmax = workloads.softmax(8, 8)
    ours_wrong = replace(softmax, ours=lambda x: tp.softmax(x, axis=0))
    peer_wrong = replace(softmax, peer=lambda torch, x: torch.softmax(x, 0))
    first, second = (
        row_record(measure(Row(workload, "float32", "other"), Ours("numpy"), Torch()), {})
        for workload in (ours_wrong, peer_wrong)
    )
    assert "expected" in first["error"]
    assert (first["ours"], first["ratio"]) == (None, None)
    assert "expected" in second["peer_error"]
    assert (second["error"], second["peer"], second["ratio"]) == (None, None, None)


def record(workload, dtype, ratio, shape_set="standard"):
    timings = Timing(4.0, 0.1, 9), Timing(4.0 * ratio, None, 1)
    measurement = Measurement(Row(workload, dtype, shape_set), Work(0, 80, 0), *timings)
    return row_record(measurement, CEILINGS)


def test_means_keep_16_bit_matmul_and_the_tiny_add_apart_and_lost_rows_show():
    matmul, gelu = workloads.linear(1, 1, 1), workloads.gelu(1)
    records = [
        record(matmul, "float32", 8),
        record(gelu, "float32", 0.5),
        record(matmul, "float16", 32),
        record(gelu, "bfloat16", 2),
        record(OVERHEAD, "float32", 0.01, "overhead"),
    ]
    summary = summarize(records)
    means = {group["group"]: group["geometric_mean"] for group in summary}
    assert means == pytest.approx({"float32": 2, "16-bit": 8, "16-bit without matmul": 2})
    assert (records[0]["ceiling"], records[0]["ceiling_share"]) == ("cache", 0.5)

    heading = {"device": "cpu", "environment": {}, "peer": None, "ceilings": CEILINGS}
    lines = map(str, render_ops(heading | {"rows": records, "summary": summary}))
    assert [line for line in lines if line.startswith("Lost")] == ["Lost gelu 1: float32 0.50x"]


def test_a_mean_that_slow_products_flatter_is_given_without_them():
    product = record(workloads.linear(1, 1, 1), "float32", 8)
    records = [product | {"work": {"flops": 2}}, record(workloads.gelu(1), "float32", 0.5)]
    summary = summarize(records, slow_products=["float32"])
    means = {group["group"]: group["geometric_mean"] for group in summary}
    assert means == pytest.approx({"float32": 2, "float32 without products": 0.5})

    report = {"device": "cpu", "environment": {}, "ceilings": {}, "rows": records}
    lines = map(str, render_ops(report | {"slow_peer_products": {"float32": 0.33}}))
    assert any("float32 products reach only 33%" in line for line in lines)


@pytest.mark.parametrize(
    ("seconds", "text"), [(2.5, "2.5 s"), (0.9999e-3, "1 ms"), (123e-6, "123 us"), (8e-7, "800 ns")]
)
def test_durations_read_well(seconds, text):
    assert duration(seconds) == text
