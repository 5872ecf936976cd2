"""The benchmark's rows under pytest. They are timed only with --benchmark-only."""

from dataclasses import replace

import pytest

from tensorproof.bench.ops.inputs import Inputs
from tensorproof.bench.ops.libraries import Ours, Torch
from tensorproof.bench.ops.measurement import side_of, verify
from tensorproof.bench.ops.rows import OPS, SPECIAL_SETS, select_rows
from tensorproof.bench.ops.selection import matching, select
from tensorproof.bench.timing import wait_until_idle
from tensorproof.kernels.devices import resolve_device

ROWS = select_rows("all")


@pytest.fixture(scope="module")
def libraries():
    return {"ours": Ours(resolve_device("auto")), "torch": Torch()}


def is_quick(row):
    if row.shape_set in SPECIAL_SETS:
        return row.shape_set == "awkward" and row.workload.op not in ("matmul", "mean")
    return row.dtype == "float32" or row.workload.op == "cast"


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(
            row,
            id=row.id,
            marks=() if is_quick(row) else pytest.mark.slow,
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


@pytest.mark.parametrize("row", select_rows("chains"), ids=lambda row: row.id)
def test_a_replayed_chain_agrees_with_eager_torch(row, libraries):
    operands = tuple(replace(x, shape=(5, 33)[-len(x.shape) :]) for x in row.workload.operands)
    small = replace(row.workload, operands=operands)
    replayed, eager = (replace(row, workload=replace(small, is_chain=x)) for x in (True, False))
    assert verify(Inputs(replayed), libraries["ours"], None).error is None
    assert verify(Inputs(eager), *libraries.values()).peer_error is None


def test_the_default_rows_need_no_compiler():
    assert not any(row.workload.is_chain for row in select().rows)


def test_a_special_set_is_narrowed_by_op_dtype_and_id():
    def ids(rows):
        return [row.id for row in rows]

    assert select(dtypes=["f64"]).rows == select_rows("float64")
    assert ids(select(["subscript"], ["bf16"], shapes="awkward").rows) == [
        "subscript/8x16_[2]/bfloat16"
    ]
    assert ids(matching(select_rows("chains"), ["huber"])) == ["chain/huber_1536x2048/float32"]
    with pytest.raises(ValueError, match="no row's id holds 'hubris'"):
        matching(select_rows("chains"), ["huber", "hubris"])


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
