"""What the audits find in the real libraries, and that each script shows it without us.

torch is pinned. If a later NumPy or MLX mends one of these, take it out here and in
docs/prove/audits.
"""

import json
import re

import pytest
from processes import run_here, run_python

from tensorproof.conformance.audit.libraries import arrays_of
from tensorproof.conformance.audit.run import audit
from tensorproof.conformance.matrix.selection import select
from tensorproof.conformance.workers.runner import Depth

KNOWN = {
    "torch": {
        "index_select/float32/by-uint32/values": (
            "missing index_select takes 2 of 8 index dtypes: int32 and int64"
        ),
        "cast/float64/to-float16/values": "wrong cast to float16 rounds twice from float64",
        "index_add/bfloat16/by-int64/values": "wrong index_add stalls in bfloat16 on a long axis",
        "rms_norm/float32/overflow": (
            "wrong rms_norm hides an overflow or underflow in float32 for large inputs"
        ),
        "topk/int32/overflow": "differs topk breaks ties in any order",
        "attention/float32/values": "differs a causal mask starts at the top left",
        "sum/float32/special": "differs an empty list of axes reduces them all",
        "var/float32/special": "differs a variance with no degrees of freedom is undefined",
    },
    "mlx": {
        "cumsum/float16/values": "wrong cumsum stalls in float16 on a long axis",
        "log2/float64/gradient": (
            "wrong the gradient of log2 is only as accurate as float32 in float64"
        ),
        "take/bfloat16/by-int64/gradient": (
            "wrong the gradient of take stalls in bfloat16 on a long axis"
        ),
        "std/float32/gradient": "differs the gradient of std is NaN where all values are equal",
        "rms_norm/float64/values": "wrong rms_norm is only as accurate as float32 in float64",
        "layer_norm/float64/values": "wrong layer_norm is only as accurate as float32 in float64",
        "index_select/float32/by-int32/errors": (
            "crash index_select ends the process on an index out of range"
        ),
        "floor_divide/float32/overflow": (
            "differs floor_divide of floats is the floor of the rounded quotient"
        ),
    },
    "numpy": {
        "sum/float16/values": "wrong sum stalls in float16 on a long axis other than the last",
        "sum/bfloat16/values": "wrong sum stalls in bfloat16 on a long axis",
        "mean/bfloat16/values": "wrong mean stalls in bfloat16 on a long axis",
        "pow/float32/special": "differs -inf to a fractional power is NaN",
        "arange/float32/values": "differs a range of floats gathers rounding error",
    },
}
MATMUL = "matmul/float32/values"
libraries = pytest.mark.parametrize("library", KNOWN)


def audited(library, ids=()):
    return audit(arrays_of(library, "cpu"), select(ids=ids), Depth(workers=1)).to_json()


def confirm_each_script(report, folder):
    for finding in report["findings"]:
        if finding["status"] == "differs" or finding["script"] is None:
            assert finding["status"] != "wrong", finding["cause"]
            continue
        (folder / "finding.py").write_text(finding["script"])
        finished = run_python(folder / "finding.py")
        context = f"{finding['script']}\n{finished.stdout}\n{finished.stderr}"
        assert "tensorproof" not in finding["script"]
        if finding["status"] == "wrong":
            assert finished.stderr.endswith("AssertionError\n"), context
            assert len(finding["script"]) < 4000, context
            if shown := re.match(r"got (\S+) wanted", finished.stdout):
                got = float(finding["example"]["got"])
                assert float(shown[1]) == pytest.approx(got, 1e-8, 0, nan_ok=True), context
        elif finding["status"] == "crash":
            assert finished.returncode < 0, context
        else:
            assert finished.returncode == 1, context
            assert not re.search("NameError|SyntaxError", finished.stderr), context


@libraries
def test_known_findings_are_found_with_their_status_and_their_scripts_show_them(library, tmp_path):
    report = audited(library, [*KNOWN[library], MATMUL])

    statuses = {cell["id"]: cell["status"] for cell in report["cells"]}
    found = {
        (cell, f"{finding['status']} {finding['cause']}")
        for finding in report["findings"]
        for cell in finding["cells"]
    }
    assert KNOWN[library].items() - found == set()
    assert statuses == {MATMUL: "pass"} | {c: f.split()[0] for c, f in KNOWN[library].items()}
    confirm_each_script(report, tmp_path)


@pytest.mark.slow
@libraries
def test_every_script_of_a_whole_audit_shows_its_finding(library, tmp_path):
    confirm_each_script(audited(library), tmp_path)


def test_torch_takes_two_index_dtypes_in_index_select():
    ids = [job.cell.id for job in select(["index_select"], ["float32"], ["values"])]

    cells = audited("torch", ids)["cells"]

    assert len(cells) == 8
    assert [cell["index_dtype"] for cell in cells if cell["status"] == "pass"] == ["int32", "int64"]


def test_a_stray_write_costs_no_other_cell():
    ids = [job.cell.id for job in select(["slice_update"], ["int32"], ["errors", "values"])]

    cells = audited("mlx", ids)["cells"]

    assert {cell["status"] for cell in cells if cell["check"] == "values"} == {"pass"}
    assert {cell["status"] for cell in cells if cell["check"] == "errors"} <= {"differs", "crash"}


def test_the_command_writes_a_script_for_each_finding_and_exits_with_1(tmp_path):
    finished = run_python(
        *("-m", "tensorproof", "audit", "numpy", "--op", "cumsum", "--dtype", "f16"),
        *("--scripts", tmp_path / "new", "--json", tmp_path / "report.json"),
    )

    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    script = (tmp_path / "new/numpy-wrong-cumsum-stalls-in-float16-on-a-long-axis.py").read_text()
    assert finished.returncode == 1
    assert "cumsum stalls in float16 on a long axis" in finished.stdout
    assert script in [finding["script"] for finding in findings]
    assert len(script.splitlines()) < 10


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("abacus", 2, "choose from cupy, jax, mlx, numpy, torch, torch.compile"),
        ("numpy --op matmull", 2, "did you mean matmul"),
        ("numpy --check gradient", 2, "leaves out the gradient check"),
        ("numpy --device cuda", 2, "no device 'cuda'"),
        ("torch --device cuda:99", 1, "cannot use cuda:99"),
    ],
)
def test_bad_input_gets_one_line(arguments, status, cause):
    finished = run_here("audit", *arguments.split())

    assert finished.returncode == status
    assert cause in finished.stderr
    assert finished.stderr.count("\n") == 1
