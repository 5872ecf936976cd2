"""The benchmark's rows under pytest. They are timed only with --benchmark-only."""

import pytest

from tensorproof.bench.ops.inputs import Inputs
from tensorproof.bench.ops.libraries import Ours, Torch
from tensorproof.bench.ops.measurement import side_of, verify
from tensorproof.bench.ops.rows import OPS, select_rows
from tensorproof.bench.timing import wait_until_idle
from tensorproof.kernels.devices import resolve_device

ROWS = select_rows("all")


@pytest.fixture(scope="module")
def libraries():
    return {"ours": Ours(resolve_device("auto")), "torch": Torch()}


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(
            row,
            id=row.id,
            marks=() if row.dtype == "float32" or row.workload.op == "cast" else pytest.mark.slow,
        )
        for row in ROWS
    ],
)
def test_both_sides_agree_with_float64(row, libraries):
    verdict = verify(Inputs(row), libraries["ours"], libraries["torch"])
    assert (verdict.error, verdict.peer_error) == (None, None)


@pytest.mark.parametrize("side", ["ours", "torch"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
def test_speed(row, side, libraries, benchmark):
    inputs, library = Inputs(row), libraries[side]
    verdict = verify(inputs, libraries["ours"], None)
    assert verdict.error is None
    calls = side_of(inputs, library, verdict.work)
    benchmark.group = row.id
    wait_until_idle()
    benchmark(calls.run)


def test_ids_are_unique():
    assert len({row.id for row in ROWS}) == len(ROWS)


def test_the_other_shapes_cover_every_op():
    assert {row.workload.op for row in ROWS if row.shape_set == "other"} == set(OPS)


def test_filters_combine():
    assert [row.id for row in select_rows("standard", ["add", "gelu"], ["float32"])] == [
        "add/2048x2048_+_2048/float32",
        "gelu/2048x2048/float32",
        "add/16_+_16/float32",
    ]
