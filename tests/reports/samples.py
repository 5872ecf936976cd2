"""Small reports with known contents."""

from dataclasses import replace
from math import inf

from tensorproof.conformance import Report
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.matrix.results import CellResult, Failure, Finding

MARKUP = "</script><img src=x onerror=alert(1)><!-- ]]> &amp; \"' [bold red]x[/] $data"
# Terminal escapes, a null, a reversal of direction, and half of a surrogate pair.
HOSTILE = f"{MARKUP}\x1b[2J\x9b\x00\r\u202e\ud800\uffff"
SHOWN = MARKUP + r"\x1b[2J\x9b\x00\r\u202e\ud800\uffff"
TRACEBACK = "Traceback:\n  File \"mine.py\", line 7, in <lambda>\nKeyError: 'axis'"


def result(cell, status="pass", ratio=0.0, reason="1 of 4 elements are wrong", cause=None):
    failure = Failure(f"{cell.id}/67", reason, ("float32[4]",), "1.5", "1.25", "1e-07", cause)
    failures = [] if status in ("pass", "not-run") else [replace(failure, status=status)]
    return CellResult(cell, status, 5, len(failures), ratio, None, "fast.kernel", failures)


def mixed():
    """An audit with every status."""
    stalled = result(Cell("sum", "float16", "values"), "wrong", 12.5, cause="sum stalls")
    results = [
        result(Cell("exp", "float16", "values"), ratio=0.75),
        result(Cell("exp", "float32", "values"), ratio=0.25),
        result(Cell("exp", "float32", "special"), "differs"),
        result(Cell("sum", "int8", "values"), "not-run"),
        stalled,
        result(Cell("sum", "float16", "special")),
        result(Cell("index_select", "float32", "values", "uint8"), "missing", reason="no uint8"),
        result(Cell("index_select", "float32", "values", "int32")),
        result(Cell("index_select", "float32", "errors", "int64"), "crash", reason="SIGSEGV"),
    ]
    script = "import lib\nif 1 < 2:\n    print(lib.sum())\n"
    finding = Finding(
        "wrong", "sum stalls", "It stops growing.", stalled.failures[0], script, (stalled.cell.id,)
    )
    return Report("cpu", {"lib": "2.0"}, results, 1.5, library="lib", findings=[finding]).to_json()


def casts():
    """An audit in which one finding has the casts of two dtypes to bfloat16."""
    results = [
        result(Cell("cast", dtype, "values", to_dtype=to), status, ratio)
        for dtype in ("int32", "uint64")
        for to, status, ratio in (("bfloat16", "wrong", inf), ("float32", "pass", 0))
    ]
    cells = tuple(one.cell.id for one in results if one.failures)
    finding = Finding("wrong", "it rounds twice", "Why.", results[0].failures[0], "int32\n", cells)
    return Report("cpu", {}, results, 0, library="lib", findings=[finding]).to_json()


def back_end():
    """A device whose exp raises, and so its softmax, whose erf is waived, and whose log prints."""
    exp, softmax, erf, log = results = [
        result(Cell(op, "float32", "values"), "wrong" if ratio > 1 else "pass", ratio)
        for op, ratio in {"exp": inf, "softmax": inf, "erf": 3, "log": 0.5}.items()
    ]
    erf.waived, log.output = "too slow", "hi\n"
    raised = replace(exp.failures[0], traceback=TRACEBACK, output="about to fail\n")
    ids = (exp.cell.id, softmax.cell.id)
    findings = [
        Finding("wrong", "erf gives wrong values", "Why.", erf.failures[0], None, (erf.cell.id,)),
        Finding("wrong", "exp raises KeyError", "Why.", raised, None, ids, through=ids[1:]),
    ]
    return Report("mine", {}, results, 0, findings=findings).to_json()


def hostile(audit=True):
    """A report with HOSTILE wherever a subject has a say."""
    cell = Cell("exp", "float32", "values")
    failure = Failure(f"{cell.id}/1", HOSTILE, (HOSTILE,), *[HOSTILE] * 6)
    results = [CellResult(cell, "wrong", 1, 1, 2.0, kernel=HOSTILE, failures=[failure])]
    findings = [Finding("wrong", HOSTILE, HOSTILE, failure, HOSTILE, (cell.id,))] * audit
    return Report(HOSTILE, {HOSTILE: HOSTILE}, results, 0, findings=findings).to_json()
