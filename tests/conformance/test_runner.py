"""Workers: a crash or a hang costs one cell, and none outlives its parent."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from conformance.subjects import Mishap, judge_in_workers

from tensorproof import conformance
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.conformance.matrix.selection import select
from tensorproof.kernels.devices import why_unusable

HANGING_RUN = """
import sys
from functools import partial
sys.path.insert(0, sys.argv[1])
from conformance.subjects import Mishap, judge_in_workers
from tensorproof.conformance.matrix.selection import select
judge_in_workers(select(["exp"], ["float32"]), partial(Mishap, sys.argv[2], sys.argv[3]), 1)
"""
USER_SCRIPT = """
from tensorproof import conformance
print("started")
print(conformance.run("numpy", ops="abs", dtypes="f32"))
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    """A zombie that no init process has collected yet is not running."""
    stat = Path(f"/proc/{pid}/stat")
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or stat.read_text().rpartition(") ")[2][0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("segfault", f"signal {signal.SIGSEGV.value}"),
        ("exit", "status 3"),
        ("sleep", "hung"),
        ("hold_the_interpreter_lock", "hung"),
    ],
)
def test_a_dead_worker_costs_one_cell(how, cause):
    jobs = select(["exp", "log"], checks=["values", "errors"])

    results = judge_in_workers(jobs, partial(Mishap, how), workers=1, case_seconds=3)

    assert [result.cell for result in results] == [job.cell for job in jobs]
    (crashed,) = (result for result in results if result.status != "pass")
    assert crashed.status == "crash"
    assert crashed.failures[0].case == "exp/float32/values/129"
    assert crashed.failures[0].inputs[0].startswith("float32[129]")
    assert cause in crashed.failures[0].reason


@pytest.mark.parametrize(
    ("ending", "how"),
    [
        (signal.SIGINT, "hold_the_interpreter_lock"),
        (signal.SIGTERM, "sleep"),
        (signal.SIGKILL, "sleep"),
    ],
)
def test_no_worker_outlives_its_parent(ending, how, tmp_path):
    tests = str(Path(__file__).parents[1])
    with subprocess.Popen(
        [sys.executable, "-c", HANGING_RUN, tests, how, str(tmp_path)],
        stderr=subprocess.DEVNULL,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        try:
            eventually(lambda: any(tmp_path.iterdir()))
            worker = int(next(tmp_path.iterdir()).name)
            assert is_running(worker)
        finally:
            parent.send_signal(ending)

    eventually(lambda: not is_running(worker))


def test_a_subject_that_cannot_start_is_an_error_and_not_a_crash_of_every_cell():
    with pytest.raises(ChildProcessError, match="unknown device 'nowhere'"):
        judge_in_workers(select(["exp"]), partial(DeviceSubject, "nowhere"), workers=2)


@pytest.mark.parametrize("from_a_file", [True, False])
def test_a_script_needs_no_main_guard(from_a_file, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(USER_SCRIPT)
    arguments = [str(script)] if from_a_file else ["-c", USER_SCRIPT]

    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)

    assert done.stdout == "started\nnumpy: 6 of 6 cells pass\n"
    assert done.stderr == ""


def test_two_runs_give_the_same_cells():
    first, second = (conformance.run("numpy", ops=["rope"], dtypes="bf16") for _ in range(2))

    assert first.ok
    assert first.to_json()["cells"] == second.to_json()["cells"]


@pytest.mark.skipif(not why_unusable("cuda"), reason="needs a device that is absent")
def test_an_absent_device_is_never_a_pass():
    report = conformance.run("cuda", ops="exp")
    data = json.loads(json.dumps(report.to_json(), allow_nan=False))

    assert not report.ok
    assert {cell["status"] for cell in data["cells"]} == {"not-run"}
    assert data["summary"]["pass"] == 0
    assert data["environment"]["unavailable"] == why_unusable("cuda")


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="unknown device"):
        conformance.run("abacus", ops="exp")
