"""Every op beside its counterpart, at a user's shapes."""

import inspect
import json
from dataclasses import replace

import pytest
from processes import run_here

import tensorproof as tp
from tensorproof.bench import timing
from tensorproof.bench.ops import check
from tensorproof.bench.ops.catalog import CATALOG, NO_COUNTERPART
from tensorproof.bench.ops.inputs import Inputs
from tensorproof.bench.ops.libraries import Ours, Torch
from tensorproof.bench.ops.measurement import verify
from tensorproof.bench.ops.rows import select_rows
from tensorproof.bench.ops.selection import select
from tensorproof.bench.ops.shapes import parse

NOT_OPS = {
    "transforms of functions": "capture checkpoint custom_gradient value_and_grad vjp",
    "ways to watch ops": "checked explain layer profile",
    "settings, limits and files": "default_device finfo iinfo load save",
}


@pytest.fixture(scope="module")
def sides():
    return Ours("cpu"), Torch(1)


def rows_of(text, *dtypes):
    return select([], dtypes, parse(text)).rows


def test_every_public_op_has_a_counterpart_or_a_reason():
    public = {name for name in tp.__all__ if inspect.isroutine(getattr(tp, name))}
    public |= {f"random.{name}" for name in tp.random.__all__}

    assert public - set(" ".join(NOT_OPS.values()).split()) == {*CATALOG, *NO_COUNTERPART}
    assert not CATALOG.keys() & NO_COUNTERPART.keys()


@pytest.mark.parametrize("op", CATALOG)
def test_the_sides_agree_on_an_odd_shape(op, sides):
    dtype = CATALOG[op].dtypes[0].name
    for row in select([op], [dtype], parse(op), shapes="other").rows:
        verdict = verify(Inputs(row), *sides)
        assert (verdict.error, verdict.peer_error) == (None, None)


def is_beyond_torch(row, error):
    lacks_dtype = row.dtype in ("uint16", "uint32", "uint64", "bool")
    return lacks_dtype and ("implemented" in error or "not support bool" in error)


@pytest.mark.slow
@pytest.mark.parametrize("op", CATALOG)
def test_the_sides_agree_and_make_as_many_bytes_in_every_dtype(op, sides):
    dtypes = [dtype.name for dtype in CATALOG[op].dtypes]
    for row in select([op], dtypes, parse(op), shapes="other").rows:
        inputs = Inputs(row)
        verdict = verify(inputs, *sides)
        assert verdict.error is None, row.id
        if verdict.peer_error:
            assert is_beyond_torch(row, verdict.peer_error), (row.id, verdict.peer_error)
            continue
        results = (check.results(row.workload, inputs.arrays, side) for side in sides)
        ours, theirs = ([part.nbytes for part in parts] for parts in results)
        assert ours == theirs, row.id


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        *["1", "5", "1x1", "2x2", "1x1x1", "3x1x2", "2x3x4x6", "2x2x3x4x2", "37x1001"],
        *(f"3x4x6 axis={axis}" for axis in ("0", "1", "-3", "0,2", "all")),
    ],
)
def test_the_sides_agree_at_any_rank_and_axis(shape, sides):
    rows = select(["every"], ["float32", "bfloat16", "float16", "int32"], parse(shape)).rows
    verdicts = (verify(Inputs(row), *sides) for row in rows)

    assert len(rows) > 15
    assert [(v.row.id, v.error, v.peer_error) for v in verdicts if v.error or v.peer_error] == []


@pytest.mark.parametrize(
    ("text", "operands"),
    [
        ("matmul 5x7x3", [(5, 7), (3, 7)]),
        ("matmul 5x7x3 [K,N]", [(5, 7), (7, 3)]),
        ("matmul 2x5x7x3 layout=kn", [(2, 5, 7), (2, 7, 3)]),
        ("matmul M=5 N=3 K=7", [(5, 7), (3, 7)]),
        ("attention 4x9x8 kv_heads=2 causal=false", [(1, 4, 9, 8), (1, 2, 9, 8), (1, 2, 9, 8)]),
        ("attention 2x4x1x9x8", [(2, 4, 1, 8), (2, 4, 9, 8), (2, 4, 9, 8)]),
        ("attention 2x9x8 sinks=1 window=4", [(1, 2, 9, 8), (1, 2, 9, 8), (1, 2, 9, 8), (2,)]),
        ("divide 5x1 + 7", [(5, 1), (7,)]),
        ("mean 2x3x4 axis=0,2", [(2, 3, 4)]),
        ("index_add 5x7 axis=1 count=20", [(5, 7), (20,), (5, 20)]),
        ("topk 9x4 k=7 axis 0", [(9, 4)]),
        ("gelu 9 approximate=true", [(9,)]),
        ("cast 9 to=uint8", [(9,)]),
        ("cast 9 to=fp16", [(9,)]),
    ],
)
def test_a_shape_and_its_settings_give_the_operands(text, operands, sides):
    [row] = rows_of(text, "float32")
    inputs = Inputs(row)
    verdict = verify(inputs, *sides)

    assert [array.shape for array in inputs.arrays] == operands
    assert (verdict.error, verdict.peer_error) == (None, None)


@pytest.mark.parametrize(
    ("text", "peer"),
    [
        ("exp 9x9", lambda torch, x: torch.expm1(x)),
        ("less 9x9 int8", lambda torch, a, b: a > b),
        ("prod 9x99", lambda torch, x: x[:, 1:].prod(1)),
        ("any 9x9", lambda torch, x: x[:, 1:].any(1) | True),
        ("isnan 9x99", lambda torch, x: torch.isinf(x)),
        ("split 4x4", lambda torch, x: (x[:2], x[:2])),
        ("split 4x4", lambda torch, x: (x[:2],)),
        ("adamw 9x9", lambda torch, weight, gradient, *moments: (weight, *moments[:2])),
        ("random.normal 9999", lambda torch, key: torch.randn(9999) * 1.5),
        ("random.uniform 99", lambda torch, key: torch.rand(99) + 0.5),
        ("random.bernoulli 9999", lambda torch, key: torch.rand(9999) < 0.4),
        ("random.categorical 999x9", lambda torch, key, logits: torch.randint(9, (999,))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_peer_that_does_other_work_is_caught(text, peer, sides):
    row = rows_of(text)[0]
    verdict = verify(Inputs(replace(row, workload=replace(row.workload, peer=peer))), *sides)

    assert verdict.error is None
    assert verdict.peer_error
    assert "raised" not in verdict.peer_error


@pytest.mark.parametrize(("shape", "moved"), [("1x300", 0), ("300x1", 0), ("2x150", 2400)])
def test_a_transpose_that_is_dense_already_moves_no_bytes(shape, moved, sides):
    [row] = rows_of(f"contiguous {shape} float32")

    assert verify(Inputs(row), *sides).work.bytes == moved


def test_each_name_selects_its_own_op_alone():
    for op in CATALOG:
        assert {row.workload.op for row in select([op]).rows} == {op}
    assert {row.workload.op for row in select(["every"]).rows} == set(CATALOG)


def test_a_small_product_is_not_copied_millions_of_times():
    [row] = rows_of("matmul 1x4x4 float32")

    assert len(Inputs(row).rotating_calls(Ours("numpy"))) == 1


def test_the_fixed_rows_stay_and_the_rest_have_default_shapes():
    def ids(*arguments):
        return [row.id for row in select(*arguments).rows]

    assert select().rows == select_rows(None)
    assert ids(["max", "tp.Exp"], ["int8", "fp32"]) == [
        *("max/2048x2048/int8", "max/16x4096/int8", "max/16x50257/float32"),
        *("exp/2048x2048/float32", "exp/16x4096/float32"),
    ]
    assert ids(["sum", "exp"], ["f32"], parse("3x4, 3x4"), ["0", "all"]) == [
        *("sum/3x4_axis_0/float32", "sum/3x4_axis_all/float32", "exp/3x4/float32")
    ]


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)
    monkeypatch.setattr("tensorproof.bench.ceilings.measure_ceilings", lambda *_: {})
    for name in ("WARM_SECONDS", "ROUND_SECONDS"):
        monkeypatch.setattr(timing, name, 1e-4)


def test_the_command_times_shapes_from_a_flag_and_a_file(brief, tmp_path):
    (tmp_path / "shapes.txt").write_text("reshape 3x4 int8\nnegative 5 uint32\n")
    ops = "--op", "matmul,reshape,negative", "--device", "cpu"
    shapes = "--shape", "matmul 10X30X7 f32", "--shape-file", "shapes.txt"
    finished = run_here("bench", *ops, *shapes, "--json", "run.json", cwd=tmp_path)

    assert finished.returncode == 0, finished.stderr
    product, view, lacking = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert (product["id"], product["work"]["flops"]) == ("matmul/10x30x7/float32", 4200)
    assert product["ratio"] == product["peer"]["median"] / product["ours"]["median"]
    assert (view["work"]["bytes"], view["ratio"] > 0, lacking["ratio"]) == (0, True, None)
    assert "PyTorch cannot run it, so not timed there: negative 5, uint32" in finished.stdout
    assert run_here("diff", "run.json", "run.json", cwd=tmp_path).returncode == 0


def test_the_listing_explains_every_op():
    whole, one = run_here("bench", "--list"), run_here("bench", "--list", "--op", "matmul")

    headings = [line for line in whole.stdout.splitlines() if not line.startswith(" ")]
    assert sorted(", ".join(headings).split(", ")) == sorted([*CATALOG, *NO_COUNTERPART])
    assert one.stdout.startswith("matmul\n  shape     MxKxN or BxMxKxN: an MxK matrix times")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op matmul --shape 100x300", "100x300 has 2 sizes, and matmul takes MxKxN or BxMxKxN"),
        ("--op exp --shape 0x3", "bad shape '0x3': a size must be at least 1, got 0"),
        ("--op exp --shape 999999x999999", "is too large: with both sides' copies"),
        ("--op matmul --shape 999999x1x999999", "is too large"),
        ("--op attention --shape 1x999999x2", "is too large"),
        ("--op add --shape 999999x1+999999", "is too large"),
        ("--op eye --shape 999999", "is too large"),
        ("--op add --shape 3x4+5", "3x4 and 5 do not broadcast"),
        ("--op exp --shape 3x4+4", "takes one shape"),
        ("--op rope --shape 3x5", "must be even"),
        ("--op arange --shape 300 --dtype int8", "int8 cannot count to 299"),
        ("--op topk --shape 3x4,k=5", "k must be a whole number from 1 to 4"),
        ("--op exp --shape 3,k=5", "exp has no setting 'k'"),
        ("--op attention --shape 1x2x3x4x8,causal=1", "causal needs as many queries as keys"),
        ("--op attention --shape 1x2x3x4x8,window=2", "a window needs one query"),
        ("--op sum --shape 3x4 --axis 2", "an axis must be from -2 to 1"),
        ("--op softmax --axis 0,1", "it takes one axis"),
        ("--op exp --axis 0", "exp takes no axis"),
        ("--op exp --dtype int8", "exp has no benchmark in int8, only in float32"),
        ("--op matmul --dtype int8", "PyTorch wraps a product"),
        ("--op quantized_matmul --shape 1x64x64", "has no counterpart to be timed beside"),
        ("--op capture", "capture is not an op"),
        ("--op flip --shape 300x1", "only PyTorch would copy"),
        ("--op roll --shape 300x1", "only PyTorch would copy"),
        ("--op floor --dtype int32", "ours returns integers as they are"),
        ("--op mul", "did you mean multiply?"),
        ("--op cat", "did you mean concat?"),
        ("--shape 3x4", "needs an op"),
        ("--op exp --shapes 3x4", "use --shape or --shape-file"),
        ("--op exp --shape 3 --shapes all", "does not go with shapes of your own"),
        (f"--op exp --shape {__file__}", "for a file, use --shape-file"),
        ("--op exp --shape-file absent.txt", "absent.txt: No such file"),
        ("--train --shape 3", "do not go with --model or --train"),
    ],
    ids=lambda value: value.partition("/")[0][:40],
)
def test_what_cannot_be_timed_gets_one_line_and_no_ratio(arguments, message):
    finished = run_here("bench", "--device", "cpu", *arguments.split(" ", 5))

    assert (finished.returncode, finished.stdout) == (2, "")
    [line] = finished.stderr.splitlines()
    assert message in line
