"""`tensorproof conform`, as a user runs it."""

import json
import shlex
import subprocess
import sys

import pytest
from processes import interrupted_once_it_shows, run_here

from tensorproof.conformance import Report
from tensorproof.conformance.matrix.results import STATUSES, CellResult, Failure
from tensorproof.conformance.matrix.selection import select
from tensorproof.conformance.reports import terminal
from tensorproof.kernels.devices import why_unusable

# A device of a third party's, in which exp is 0.1% too large.
FLAWED_PACKAGE = """
from tensorproof import kernels
from tensorproof.backends.numpy import NumpyBackend

class Flawed(NumpyBackend):
    device = "flawed"

def load(variant):
    right = kernels.exp
    kernels.exp = lambda x: right(x) * 1.001
    return Flawed()
"""


def conform(*arguments, folder=None):
    command = [sys.executable, "-m", "tensorproof", "conform", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)


@pytest.fixture
def flawed_device(tmp_path):
    (tmp_path / "flawed.py").write_text(FLAWED_PACKAGE)
    metadata = tmp_path / "flawed-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: flawed\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tensorproof.backends]\nflawed = flawed:load\n")
    return tmp_path


def test_a_passing_run_prints_the_grid_and_writes_the_report(tmp_path):
    path = tmp_path / "report.json"
    filters = ("--op", "exp,index_select", "--op", "cast", "--dtype", "bf16", "--check", "special")

    done = conform("--device", "numpy", *filters, "--json", path)

    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.split()[:2] for line in done.stdout.splitlines()[:4]]
    assert rows == [["op", "bf16"], ["index_select", "ok"], ["cast", "ok"], ["exp", "ok"]]
    assert "numpy: 22 of 22 cells pass" in done.stdout
    report = json.loads(path.read_text())
    assert (report["format"], report["device"]) == (1, "numpy")
    assert report["environment"]["numpy"]
    assert report["summary"]["pass"] == report["summary"]["cells"] == len(report["cells"]) == 22
    cells = {cell["id"]: cell for cell in report["cells"]}
    wanted = {"op": "cast", "dtype": "bfloat16", "index_dtype": None, "to_dtype": "uint8"}
    assert cells["cast/bfloat16/to-uint8/special"].items() >= wanted.items()
    assert cells["index_select/bfloat16/by-uint64/special"]["index_dtype"] == "uint64"
    assert 0 < cells["exp/bfloat16/special"]["error_ratio"] <= 1
    assert all(cell["kernel"] and cell["status"] == "pass" for cell in cells.values())


def test_a_failure_shows_its_facts_and_a_command_that_repeats_it(flawed_device):
    filters = ("--op", "exp,log", "--dtype", "float32", "--check", "values")

    done = conform("--device", "flawed", *filters, folder=flawed_device)

    assert done.returncode == 1
    assert [line.split()[:2] for line in done.stdout.splitlines()[1:3]] == [
        ["exp", "X"],
        ["log", "ok"],
    ]
    facts = dict(line.split(maxsplit=1) for line in done.stdout.splitlines() if line[:2] == "  ")
    assert facts["input"].startswith("float32[2049], there ")
    assert float(facts["got"]) / float(facts["wanted"]) == pytest.approx(1.001)
    assert "exceeded" in facts["bound"]

    again = conform(*shlex.split(facts["rerun"])[2:], folder=flawed_device)

    assert again.returncode == 1
    assert facts["got"] in again.stdout
    assert "(1 case," in again.stdout


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["--op", "sofmax"], "did you mean softmax"),
        (["--op", ""], "unknown op"),
        (["--dtype", "float23"], "float32"),
        (["--check", "value"], "did you mean values"),
        (["--device", "nunpy"], "did you mean 'numpy'"),
        (["--case", "exp/float32/valeus/67"], "exp/float32/values"),
        (["--case", "exp/float32/values/larg"], "did you mean large"),
        (["--op", "exp", "--dtype", "int8"], "exp takes float16"),
        (["--op", "argmax", "--check", "gradient"], "argmax has no gradient check"),
    ],
)
def test_a_wrong_name_is_a_usage_error_of_one_line(arguments, hint):
    done = run_here("conform", *arguments)

    assert (done.returncode, done.stdout) == (2, "")
    assert hint in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.skipif(not why_unusable("cuda"), reason="needs a device that is absent")
def test_an_absent_device_fails_and_its_report_says_not_run(tmp_path):
    path = tmp_path / "report.json"

    done = conform("--device", "cuda", "--op", "exp", "--json", path)

    assert done.returncode == 1
    assert why_unusable("cuda") in done.stderr
    assert json.loads(path.read_text())["summary"]["not-run"] == 24


def test_a_terminal_shows_progress_and_ctrl_c_ends_the_run_quietly():
    progress = rb"Checking numpy.*[1-9]\d*/\d+"
    status, printed, shown = interrupted_once_it_shows(progress, "conform", "--device", "numpy")

    assert (status, printed) == (130, b"")
    assert b"Traceback" not in shown


def test_the_whole_grid_fits_80_columns_and_marks_each_status_in_text():
    results = [CellResult(job.cell, error_ratio=1234.5) for job in select()]
    first_of_each_op = {result.cell.op: result for result in reversed(results)}
    for result, status in zip(first_of_each_op.values(), STATUSES, strict=False):
        result.status = status

    lines = [line.plain for line in terminal.grid(Report("numpy", {}, results, 0).to_json())]

    assert max(len(row) for line in lines for row in line.splitlines()) <= 80
    marks = {mark for line in lines[1:-2] for mark in line.split()[1:14]}
    assert marks == {"ok", "X", "M", "C", "D", "?", "."}


def test_a_flood_of_failures_is_cut_short_without_hiding_an_op():
    results = [
        CellResult(job.cell, "wrong", 1, 1, failures=[Failure(job.cell.id, "flawed")])
        for job in select(["cast", "exp"])
    ]

    text = "\n".join(
        line.plain for line in terminal.failures(Report("x", {}, results, 0).to_json())
    )

    assert text.count("rerun") == 20
    assert "wrong exp/" in text
    assert f"{len(results) - 20} more cells failed" in text
