"""Small reports with known contents."""

from tensorproof.conformance import Report
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.matrix.results import CellResult, Failure, Finding

MARKUP = "</script><img src=x onerror=alert(1)><!-- ]]> &amp; \"' [bold red]x[/] $data"
# Terminal escapes, a null, a reversal of direction, and half of a surrogate pair.
HOSTILE = f"{MARKUP}\x1b[2J\x9b\x00\r\u202e\ud800\uffff"
SHOWN = MARKUP + r"\x1b[2J\x9b\x00\r\u202e\ud800\uffff"


def result(cell, status="pass", ratio=0.0, reason="1 of 4 elements are wrong", cause=None):
    failure = Failure(f"{cell.id}/67", reason, ("float32[4]",), "1.5", "1.25", "1e-07", cause)
    failures = [] if status in ("pass", "not-run") else [failure]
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


def hostile(audit=True):
    """A report with HOSTILE wherever a subject has a say."""
    cell = Cell("exp", "float32", "values")
    failure = Failure(f"{cell.id}/1", HOSTILE, (HOSTILE,), *[HOSTILE] * 4)
    results = [CellResult(cell, "wrong", 1, 1, 2.0, kernel=HOSTILE, failures=[failure])]
    findings = [Finding("wrong", HOSTILE, HOSTILE, failure, HOSTILE, (cell.id,))] * audit
    return Report(HOSTILE, {HOSTILE: HOSTILE}, results, 0, findings=findings).to_json()
