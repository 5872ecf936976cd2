"""Cells as a user's own tests, in runs of pytest as the user starts them."""

import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from processes import run_python

from tensorproof.conformance.testing import cell_tests, matrix_tests

CONFTEST = """
import ctypes

import numpy as np

import tensorproof as tp
from tensorproof.backends import Kernel, KernelTable, register_device
from tensorproof.backends.numpy import NumpyBackend

TABLE = KernelTable()
RUNS = {
    "abs": lambda x: np.array(x, order="C"),
    "negative": lambda x: {}["axis"],
    "bitwise_invert": lambda x: ctypes.string_at(0),
    "sqrt": lambda x: breakpoint(),
    "log": lambda x: ctypes.string_at(0) if x.size == 128 else np.log(x) + (x.size == 1),
}
TABLE.register(RUNS, [tp.int8, tp.float16])(lambda call: Kernel("mine", RUNS[call.op]))

class Mine(NumpyBackend):
    device = "mine"
    table = TABLE.then(NumpyBackend.table)

def absent(variant):
    raise tp.DeviceError("it is unplugged")

register_device("mine", lambda variant: Mine())
register_device("absent", absent)
"""
TESTS = """
from tensorproof.conformance import check
from tensorproof.conformance.testing import cell_tests, matrix_tests

test_matrix = matrix_tests(
    "mine",
    ops=["abs", "negative", "bitwise_invert", "square"],
    dtypes="int8",
    checks="values",
    waivers={"abs": "no sign yet", "square/int8/values": "mended", "sqare": None},
)
test_absent = matrix_tests("absent", cases="exp/float32/values", waivers="*")
waivers = ["abs/int8", "abs/uint8/values"]
result = check("abs", lambda x: +x, ["int8", "uint8", "int16"], "values", waivers=waivers)
test_check = cell_tests(result)
"""
PAST_A_CRASH = """
from tensorproof.conformance.testing import matrix_tests

cases = [f"log/float16/values/{size}" for size in (1, 128, 129)]

class TestLog:
    test_crash_waived = matrix_tests("mine", cases=cases, waivers=cases[1])
    test_both_waived = matrix_tests("mine", cases=cases, waivers=cases[:2])
"""
OUTCOMES = {
    "test_matrix[abs/int8/values]": "skipped",
    "test_matrix[negative/int8/values]": "failure",
    "test_matrix[bitwise_invert/int8/values]": "failure",
    "test_matrix[square/int8/values]": "passed",
    "test_absent[exp/float32/values]": "failure",
    "test_check[abs/int8/values]": "skipped",
    "test_check[abs/int16/values]": "failure",
    "test_check[abs/uint8/values]": "passed",
}
PLUGIN = ("-p", "pytest_tensorproof")


def run_pytest(folder, *options, tests=TESTS, conftest=CONFTEST, **others):
    (folder / "conftest.py").write_text(conftest)
    (folder / "test_mine.py").write_text(tests)
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    arguments = ("-m", "pytest", "--junitxml=r.xml", "-rxX", *options)
    finished = run_python(*arguments, cwd=folder, env=env, **others)
    cases = ElementTree.parse(folder / "r.xml").iter("testcase")
    return finished, {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param((), id="plain"),
        pytest.param(("-p", "xdist", "-n", "2"), id="xdist", marks=pytest.mark.slow),
        pytest.param(("--import-mode=importlib",), id="importlib", marks=pytest.mark.slow),
    ],
)
def test_each_cell_is_a_test(tmp_path, options):
    finished, outcomes = run_pytest(tmp_path, *PLUGIN, *options)

    assert outcomes == OUTCOMES, finished.stdout
    for text in (
        "4 failed, 2 xfailed, 2 xpassed",
        "waived: no sign yet",
        '"negative": lambda x: {}["axis"]',
        "Segmentation fault",
        "test_mine.py::test_matrix --tensorproof-device=mine --tensorproof-case=negative/",
        "it is unplugged",
        "mine: waiver square/int8/values is no longer needed",
        "waiver sqare matches nothing",
        "waiver abs/uint8/values is no longer needed",
    ):
        assert text in finished.stdout
    assert "entries are hidden" not in finished.stdout
    assert "waiver abs is" not in finished.stdout


def test_a_waived_crash_hides_no_other_case_of_its_cell(tmp_path):
    finished, outcomes = run_pytest(tmp_path, *PLUGIN, tests=PAST_A_CRASH)

    assert outcomes == {
        "test_crash_waived[log/float16/values]": "failure",
        "test_both_waived[log/float16/values]": "skipped",
    }, finished.stdout
    assert "\nwrong log/float16/values/1\n" in finished.stdout
    assert "log/float16/values also fails in cases that are not waived: 1\n" in finished.stdout


def test_options_choose_devices_and_cells_and_add_waivers(tmp_path):
    (tmp_path / "known.txt").write_text("negative/int8\r\n")
    options = ["--tensorproof-device=mine,numpy", "--tensorproof-op=negative,abs,exp"]
    options += ["--tensorproof-waive=known.txt", "--tensorproof-in-process"]

    finished, outcomes = run_pytest(tmp_path, *PLUGIN, *options, "-k", "negative/int8")

    assert finished.returncode == 0, finished.stdout
    assert outcomes == {
        "test_matrix[mine-negative/int8/values]": "skipped",
        "test_matrix[numpy-negative/int8/values]": "passed",
    }


def test_the_plugin_imports_nothing_for_other_projects(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (module,) = project["entry-points"]["pytest11"].values()
    conftest = """
import sys
def pytest_unconfigure(config):
    assert config.getoption("tensorproof_device") == []
    print("loaded:", {"numpy", "torch", "tensorproof"} & set(sys.modules))
"""
    finished, _ = run_pytest(tmp_path, "-p", module, tests="def test(): pass", conftest=conftest)

    assert (finished.returncode, "loaded: set()" in finished.stdout) == (0, True)


def test_other_projects_can_treat_warnings_as_errors(tmp_path):
    """With the plugin found as it is installed, which for us is by an editable install."""
    (tmp_path / "test_theirs.py").write_text("def test(): pass")

    finished = run_python("-m", "pytest", "-W", "error", cwd=tmp_path)

    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "typed", "shown"),
    [
        ("negative/int8/values", "p x.dtype\nq\n", "dtype('int8')"),
        ("abs/int8/values", "p replay()\nq\n", "(Pdb) Tensor([-"),
        ("sqrt/float16/values", "p x.dtype\nq\n", "dtype('float16')"),
    ],
)
def test_the_debugger_reaches_the_kernel(tmp_path, case, typed, shown):
    tests = f"from {matrix_tests.__module__} import *\ntest = matrix_tests('mine', cases='{case}')"

    finished, _ = run_pytest(tmp_path, *PLUGIN, "--pdb", tests=tests, input=typed)

    assert shown in finished.stdout
    assert finished.stdout.count("(Pdb)") == 2
    assert finished.returncode == pytest.ExitCode.INTERRUPTED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "add -p pytest_tensorproof"),
        ((*PLUGIN, "--tensorproof-device=mnie"), "did you mean 'mine'?"),
        ((*PLUGIN, "--tensorproof-op=abss"), "unknown op 'abss'"),
        ((*PLUGIN, "--tensorproof-waive=none.txt"), "cannot read none.txt"),
    ],
)
def test_wrong_use_is_named(tmp_path, options, message):
    finished, _ = run_pytest(tmp_path, *options)

    assert finished.returncode != 0
    assert message in finished.stdout


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="unknown op 'epx'"):
        matrix_tests(ops="epx")
    with pytest.raises(ValueError, match="a device's name or several"):
        matrix_tests([])
    with pytest.raises(ValueError, match="has no cases of its own"):
        matrix_tests(cases="exp/float32/fuzz")
    with pytest.raises(TypeError, match="what check, verify or run returns"):
        cell_tests(sys)
