"""What `audit` writes, and that it loses neither a finished run nor a user's file."""

import json
import sys

import pytest
from processes import interrupted_once_it_shows, run_here, run_python

STALLS = ("-m", "tensorproof", "audit", "numpy", "--case", "cumsum/float16/values/ones")


def test_a_script_that_was_edited_is_kept(tmp_path):
    run_python(*STALLS, "--scripts", tmp_path)
    [script] = tmp_path.iterdir()
    original = script.read_text()
    script.write_text("# my notes")

    for _ in range(2):
        run_python(*STALLS, "--scripts", tmp_path)

    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {script.name: "# my notes", f"{script.stem}-2.py": original}


@pytest.mark.parametrize("other", ["--html", "--scripts"])
def test_two_outputs_of_one_name_are_refused_before_the_run(other, tmp_path):
    finished = run_here(*STALLS[2:], "--json", tmp_path / "out", other, tmp_path / "out")

    assert finished.returncode == 2
    assert "both name" in finished.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/full is Linux's")
def test_a_report_that_cannot_be_written_costs_no_other(tmp_path):
    finished = run_python(*STALLS, "--json", "/dev/full", "--html", tmp_path / "a.html")

    assert finished.returncode == 2
    assert "cannot write /dev/full" in finished.stderr
    assert "cumsum stalls" in finished.stdout
    assert "cumsum stalls" in (tmp_path / "a.html").read_text()


def test_ctrl_c_ends_the_fuzzing_and_keeps_its_report(tmp_path):
    options = ("--op", "negative", "--dtype", "int8", "--fuzz", "2m", "--json", tmp_path / "a.json")
    progress = rb"Fuzzing.*[1-9]\d+/\?"

    status, _, _ = interrupted_once_it_shows(progress, "audit", "numpy", *options)

    assert status == 130
    assert json.loads((tmp_path / "a.json").read_text())["summary"]["cases"] >= 10
