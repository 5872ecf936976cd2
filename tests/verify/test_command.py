"""`tensorproof verify` with its worker: verdicts, crashes, hangs, signals and scripts."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest
from processes import interrupted_once_it_shows, run_here, run_python

from tensorproof.conformance.verification.command import reports
from tensorproof.conformance.verification.command.request import Request
from tensorproof.conformance.verification.command.stage import Stage

REFERENCE = """
import torch
batch_size, dim = 4096, 1 << 20
class Model(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(dim))
    def forward(self, x):
        return x * self.weight
def get_inputs():
    return [torch.rand(batch_size, dim)]
def get_init_inputs():
    return [dim]
"""
KERNEL = """
import ctypes, os, subprocess, sys, time, torch
from reference import Model
crash = lambda: ctypes.string_at(0)
class ModelNew(Model):
    def forward(self, x):
        y = self.weight * x
{}
        return y
"""
# The child has a process group of its own, as a compiler under ninja has. Both hold the pipe.
LINGERING = """
subprocess.Popen(["sleep", "600"], stdout=(pipe := open("pipe", "w")), process_group=0)
print("started", file=pipe, flush=True)
print("waiting")
libc, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
libc.pthread_mutex_init(lock, None), libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)
"""
SMALL = ("reference.py", "kernel.py", "--max-elements", "1024", "--device", "cpu")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reference.py").write_text(REFERENCE)


def write_kernel(lines):
    Path("kernel.py").write_text(KERNEL.format(textwrap.indent(textwrap.dedent(lines), " " * 8)))


def verified(lines, *options):
    write_kernel(lines)
    finished = run_here("verify", *SMALL, "--json", "r.json", *options)
    assert finished.returncode != 2, finished.stderr
    return finished, json.loads(Path("r.json").read_text())


def junit():
    cases = ElementTree.parse("r.xml").iter("testcase")
    return {case.get("name"): [part.tag for part in case] for case in cases}


@pytest.fixture
def pipe():
    """It reads as ended only when every process that holds it has gone."""
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as stream:
        os.set_blocking(stream.fileno(), True)
        yield stream


def test_a_pass_shows_the_kernels_prints_and_a_crash_on_a_smaller_batch_only_warns():
    finished, report = verified(
        """
        print('{"result": {"verdict": "fail"}}\\x1b[2J')
        os.write(1, b"\\xff raw")
        ctypes.CDLL(None).puts(b" from C")
        if len(x) == 1:
            crash()
        """,
        *("--case", "example,batch", "--junit", "r.xml", "--script", "s.py"),
    )

    assert (finished.returncode, report["verdict"]) == (0, "pass")
    assert finished.stdout.startswith("ModelNew: passed 1 case")
    assert "warning: on a smaller batch than the example's, it crashes with SIG" in finished.stdout
    assert '{"result": {"verdict": "fail"}}\\x1b[2J\n\\xff raw from C\n' in finished.stderr
    assert (junit(), Path("s.py").exists()) == ({"example": []}, False)


def test_the_script_of_a_failure_fails_until_the_kernel_is_mended():
    options = ("--script", "s.py", "--junit", "r.xml", "--dtype", "float64", "--seed", "5")
    finished, report = verified("y[:, -1] = 0", *options)
    script = Path("s.py").resolve()

    failing = run_python(script, cwd="/")
    write_kernel("")
    mended = run_python(script, cwd="/")

    assert (finished.returncode, junit()) == (1, {"example": ["failure"]})
    assert report["failure"]["small"]["reason"] in failing.stderr.partition("AssertionError")[2]
    assert (failing.returncode, mended.returncode) == (1, 0), mended.stderr
    script.write_text(script.read_text().replace("import torch", "import torch  # mine"))
    assert "is no earlier output" in run_here("verify", *SMALL, "--script", script).stderr


@pytest.mark.slow
def test_a_crash_names_its_case_its_signal_and_its_line_and_its_script_repeats_it():
    options = ("--case", "example,layout", "--script", "s.py")
    finished, report = verified("if not x.is_contiguous():\n    crash()", *options)

    again = run_python(Path("s.py").resolve(), cwd="/")

    failure = report["failure"]
    assert (finished.returncode, failure["check"], report["precision"]) == (1, "crash", None)
    assert "case layout/transposed/x: it crashes with SIGSEGV" in finished.stdout
    assert 'kernel.py", line 9 in forward' in failure["traceback"]
    assert report["command"]["rerun"].endswith("--case layout/transposed/x")
    assert [case["status"] for case in report["cases"]] == ["pass", "fail"]
    assert (again.returncode, "SIGSEGV" in again.stdout) == (1, True)


def test_a_hang_that_holds_the_interpreters_lock_fails_and_leaves_no_process(pipe):
    finished, report = verified(LINGERING, "--timeout", "2")

    assert (finished.returncode, report["failure"]["check"]) == (1, "hang")
    assert "case example: it does not return within 2 s" in finished.stdout
    assert "line 13 in forward" in finished.stdout
    assert pipe.read() == "started\n"


@pytest.mark.slow
def test_leaving_the_process_with_status_0_while_it_is_imported_is_no_pass():
    Path("kernel.py").write_text("import os\nos._exit(0)")

    finished = run_here("verify", *SMALL)

    assert finished.returncode == 1
    assert "while importing kernel.py, it ends the process with status 0" in finished.stdout


@pytest.mark.slow
def test_a_crash_in_the_reference_is_no_verdict():
    aborting = "return __import__('os').abort() if x.is_cpu else x"
    Path("reference.py").write_text(REFERENCE.replace("return x * self.weight", aborting))

    finished, report = verified("", "--junit", "r.xml")

    assert (finished.returncode, report["failure"], junit()) == (3, None, {"verdict": ["error"]})
    assert "NO VERDICT" in finished.stdout
    assert "the reference crashes with SIGABRT" in report["reason"]
    assert "reference.py" in report["traceback"]


def test_a_crash_in_our_own_code_is_no_verdict():
    blank = reports.blank(Request("a.py", "b.py"))

    report = reports.ended(blank, Stage("ours", "judging repeat", "repeat"), "crash", "crashes", "")

    assert (report["verdict"], report["failure"]) == ("none", None)
    assert report["reason"].startswith("while judging repeat, the worker crashes")


@pytest.mark.slow
def test_a_crash_during_the_diagnosis_keeps_the_failure():
    finished, report = verified("y = y + 1\nif len(x) == 1:\n    crash()")

    failure = report["failure"]
    assert (finished.returncode, failure["case"], failure["check"]) == (1, "example", "values")
    assert report["picture"]["ratios"][0][0] > 1
    assert "was cut short: the kernel crashes with SIGSEGV" in finished.stdout
    assert "'--case', 'example'" in failure["script"]


@pytest.mark.slow
def test_a_terminal_shows_progress_and_ctrl_c_leaves_no_process(pipe):
    write_kernel(LINGERING)

    status, printed, shown = interrupted_once_it_shows(
        rb"(?s)waiting.*running example", "verify", *SMALL
    )

    assert (status, printed, b"Traceback" in shown) == (130, b"", False)
    assert pipe.read() == "started\n"


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 143), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_signal_leaves_no_process(number, status, pipe):
    write_kernel(LINGERING)
    command = [sys.executable, "-m", "tensorproof", "verify", *SMALL]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "waiting\n" in process.stderr
        process.send_signal(number)

    assert (process.returncode, pipe.read()) == (status, "started\n")


def test_a_triton_kernel_that_asks_for_cuda_runs_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    text = """
        import torch, triton, triton.language as tl
        from reference import Model

        @triton.jit
        def scale(x, weight, y, n, BLOCK: tl.constexpr):
            at = tl.arange(0, BLOCK)
            row, inside = tl.program_id(0) * n + at, at < n
            tl.store(y + row, tl.load(x + row, inside) * tl.load(weight + at, inside), inside)

        class ModelNew(Model):
            def forward(self, x):
                assert x.is_cuda and self.weight.is_cuda
                y, n = torch.empty(x.shape, device="cuda"), x.shape[1]
                scale[(len(x),)](x.contiguous(), self.weight, y, n, triton.next_power_of_2(n))
                return y
    """
    Path("kernel.py").write_bytes(textwrap.dedent(text).replace("\n", "\r\n").encode("utf-8-sig"))

    finished = run_here("verify", *SMALL, "--case", "example,layout")

    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "Triton's interpreter ran the kernel" in finished.stdout


@pytest.mark.slow
def test_a_waived_crash_costs_only_its_case():
    Path("known.txt").write_text("layout/transposed  # reads past the end\nlayout/stepped\n")
    lines = "if x.stride(0) == 1: crash()\nif x.stride(1) == 2: y = -y"
    options = ("--case", "example,layout", "--waive", "known.txt", "--junit", "r.xml")

    finished, report = verified(lines, *options, "--html", "r.html")

    assert (finished.returncode, report["verdict"]) == (0, "waived")
    assert {c["name"]: c["waived"] for c in report["cases"] if c["status"] == "fail"} == {
        "layout/transposed/x": "reads past the end",
        "layout/stepped/x": "layout/stepped",
    }
    assert "SIGSEGV" in finished.stdout
    assert ElementTree.parse("r.xml").getroot().get("failures") == "0"
    assert "waived: reads past the end" in Path("r.html").read_text()


@pytest.mark.slow
def test_a_kernel_that_needs_a_gpu_is_not_waived_into_a_pass():
    finished, report = verified("assert x.is_cuda, 'needs CUDA'", "--waive", "*")

    assert (finished.returncode, report["verdict"]) == (3, "none")


def test_a_bad_waiver_is_bad_usage():
    write_kernel("")

    finished = run_here("verify", *SMALL, "--waive", "absent.txt")

    assert finished.returncode == 2
    assert "--waive: cannot read absent.txt" in finished.stderr
