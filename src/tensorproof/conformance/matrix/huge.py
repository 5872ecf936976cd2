"""Cases on tensors of more than 2^31 and 2^32 elements, where a 32-bit offset wraps."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from math import prod
from typing import Any

from tensorproof.conformance.contracts.common.cases import Case, Cell, Input, case
from tensorproof.conformance.contracts.common.data import Fill, integers, noise, planted
from tensorproof.conformance.contracts.common.dtypes import NUMPY, Shape
from tensorproof.conformance.matrix.judge import Trial, judge_cases
from tensorproof.conformance.matrix.merge import merge
from tensorproof.conformance.matrix.results import CellResult, Failure
from tensorproof.conformance.matrix.spread import Spread, Spreading, Windows
from tensorproof.conformance.matrix.subject import Subject

CHECKS = ("huge31", "huge32")
# Odd, so that a power of two falls inside a row.
_ROW = 1021
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|allocate|bad_alloc", re.IGNORECASE)

_Entry = tuple[Cell, Spreading]


def _byte_cases(power: int, check: str) -> Iterator[_Entry]:
    """Elements of one byte, which take the least memory."""
    flat, rows = Windows.past(power, 1, 134), Windows.past(power, _ROW, 6)
    vector, matrix = (flat.kept,), (rows.kept, _ROW)

    def cell(op: str, index: str | None = None, to: str | None = None) -> Cell:
        return Cell(op, "int8", check, index, None, to)

    def data(shape: Shape, fill: Fill = noise) -> Input:
        return Input("int8", shape, fill)

    def picks(dtype: str, windows: Windows, *shape: int) -> Input:
        return Input(dtype, shape, integers(0, windows.kept - 1))

    yield cell("full"), Spreading(case("flat", vector, 7, dtype="int8"), flat)
    yield cell("negative"), Spreading(case("flat", data(vector)), flat)
    yield cell("add"), Spreading(case("row", data(matrix), data((_ROW,))), rows)
    yield cell("less"), Spreading(case("scalar", data(vector), 3), flat)
    yield cell("cast", to="uint8"), Spreading(case("flat", data(vector), "uint8"), flat)
    yield cell("contiguous"), Spreading(case("transposed", data(matrix)), rows, transposed=True)
    at = Input("int64", (), integers(flat.kept - 50, flat.kept - 50))
    update = case("flat", data(vector), data((37,)), at)
    yield cell("slice_update", "int64"), Spreading(update, flat, index=2)
    for op in ("index_select", "take_along_axis"):
        gather = case("flat", data(vector), picks("int64", flat, 259), axis=0)
        yield cell(op, "int64"), Spreading(gather, flat, result_axis=None, index=1)
    gather = case("rows", data(matrix), picks("int32", rows, 67), axis=0)
    yield cell("index_select", "int32"), Spreading(gather, rows, result_axis=None, index=1)
    gather = case("every-row", data(matrix), Input("int32", (_ROW,), integers(0, _ROW - 1)), axis=1)
    yield cell("index_select", "int32"), Spreading(gather, rows)
    scatter = case("rows", data(matrix), picks("int32", rows, 67), data((67, _ROW)), axis=0)
    yield cell("index_add", "int32"), Spreading(scatter, rows, index=1)
    for op, peak in {"sum": 1, "max": 127, "argmax": 127, "argmin": -128}.items():
        located = op.startswith("arg")
        late = case("flat", data(vector, planted(noise, -7, peak)), axis=0)
        yield cell(op), Spreading(late, flat, result_axis=None, locates=located)
        yield cell(op), Spreading(case("rows", data(matrix), axis=1), rows)
    yield cell("sum"), Spreading(case("columns", data(matrix), axis=0), rows, result_axis=None)


def _float_cases(power: int, check: str) -> Iterator[_Entry]:
    flat, rows = Windows.past(power, 1, 134), Windows.past(power, _ROW, 6)
    dtype, whole = "float16", integers(-3, 3)
    x = Input(dtype, (rows.kept, _ROW))

    def cell(op: str, index: str | None = None) -> Cell:
        return Cell(op, dtype, check, index)

    yield cell("exp"), Spreading(case("flat", Input(dtype, (flat.kept,))), flat)
    terms = Input(dtype, (flat.kept,), whole)
    yield cell("sum"), Spreading(case("flat", terms, axis=0).exact(), flat, result_axis=None)
    yield cell("cumsum"), Spreading(case("flat", terms, axis=0).exact(), flat)
    for op in ("softmax", "logsumexp", "var"):
        yield cell(op), Spreading(case("rows", x, axis=1), rows)
    for op in ("rms_norm", "layer_norm"):
        yield cell(op), Spreading(case("rows", x), rows)
    table = Input(dtype, (_ROW // 2,))
    yield cell("rope"), Spreading(case("rows", x, table, table), rows)
    targets = Input("int32", (rows.kept,), integers(0, _ROW - 1))
    losses = case("rows", x, targets, reduction="none")
    yield cell("cross_entropy", "int32"), Spreading(losses, rows, {0: 0, 1: 0})
    yield cell("matmul"), Spreading(case("tall", x, Input(dtype, (_ROW, 3))), rows)
    weight = case("weight", Input(dtype, (2, _ROW)), Input(dtype, (_ROW, rows.kept)))
    yield cell("matmul"), Spreading(weight, rows, {1: 1}, result_axis=1, transposed=True)
    product = case("result", Input(dtype, (rows.kept, 3)), Input(dtype, (3, _ROW)))
    yield cell("matmul"), Spreading(product, rows)
    keys, width = 67, 128
    batches = Windows.past(power, keys * width, 2)
    q, k, v = (Input(dtype, (batches.kept, 1, *s)) for s in ((1, 2), (keys, 2), (keys, width)))
    yield cell("attention"), Spreading(case("cache", q, k, v), batches, {0: 0, 1: 0, 2: 0})


@cache
def _spreadings() -> dict[Cell, dict[str, Spreading]]:
    table: dict[Cell, dict[str, Spreading]] = {}
    for power, check in zip((31, 32), CHECKS, strict=True):
        for cell, spreading in (*_byte_cases(power, check), *_float_cases(power, check)):
            table.setdefault(cell, {})[spreading.case.name] = spreading
    return table


def cells(op: str, check: str) -> Iterator[Cell]:
    return (cell for cell in _spreadings() if (cell.op, cell.check) == (op, check))


def cases(cell: Cell) -> Iterator[Case]:
    return (spreading.case for spreading in _spreadings()[cell].values())


def bytes_needed(cell: Cell, small: Case) -> int:
    """The large operands, and the result or else the host's array from which one is copied."""
    spreading = _spreadings()[cell][small.name]

    def size(shape: Shape, dtype: str, axis: int | None) -> int:
        large = () if axis is None else spreading.windows.stretched(shape, axis)
        return prod(large) * NUMPY[dtype].itemsize

    operands = [
        size(x.shape, x.dtype, spreading.long_axes.get(n))
        for n, x in enumerate(small.inputs.args)
        if isinstance(x, Input)
    ]
    (result,) = Trial(cell, small).expected
    return sum(operands) + max(
        [*operands, size(result.value.shape, result.dtype, spreading.result_axis)]
    )


def not_run(cell: Cell, small: Case, reason: str) -> CellResult:
    failure = Failure(small.id(cell), f"not run: {reason}", status="not-run")
    return CellResult(cell, "not-run", failures=[failure])


def judge(
    cell: Cell, chosen: Iterable[Case], subject: Subject, announce: Callable[[str], None]
) -> CellResult:
    results = []
    for small in chosen:
        spread = Spread(subject, _spreadings()[cell][small.name])
        (result,) = judge_cases(cell, [small], [spread], announce)
        if result.failures and _OUT_OF_MEMORY.search(reason := result.failures[0].reason):
            result = not_run(cell, small, reason)
        results.append(result)
    return merge(*results)


def lacked_memory(cell: Mapping[str, Any]) -> bool:
    """Whether a report's cell was left out for its size, and not for want of time or a device."""
    return cell["check"] in CHECKS and cell["status"] == "not-run" and bool(cell["failures"])
