"""What the author of a back end sees of a kernel: its output, its crashes and a debugger."""

import json
import os
import pty
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from conformance.own_kernels import EXP, LOG, SIGMOID, after, uneven
from processes import output_of, run_here

from tensorproof import conformance
from tensorproof.conformance.workers import runner
from tensorproof.conformance.workers.notes import LONGEST_OUTPUT, Notes

pytestmark = pytest.mark.usefixtures("own_record")


@pytest.fixture(scope="module")
def in_workers(noisy):
    ops = ("sigmoid", "exp", "abs", "log", "sin", "cos", "tanh", "gelu", "reciprocal")
    cases = ",".join(f"{op}/float32/values/67" for op in ops)
    options = ("--case", cases, "--workers", 1, "--json", "r.json", "--junit", "r.xml")
    done = run_here("conform", "--device", "noisy", *options, cwd=noisy)
    report = json.loads((noisy / "r.json").read_text())
    by_op = {finding["cause"].split()[0]: finding for finding in report["findings"]}
    return done.stdout, by_op, ElementTree.parse(noisy / "r.xml")


def test_a_crash_has_its_kernel_its_line_and_its_last_words(in_workers):
    printed, by_op, _ = in_workers

    assert by_op["exp"]["cause"] == "exp ends the process with SIGABRT"
    assert by_op["exp"]["through"] == ["sigmoid/float32/values"]
    assert by_op["exp"]["example"]["output"] == "from Python and from C"
    assert "  |     os.abort()\n  it printed\n  | from Python and from C\n" in printed


def test_a_crash_in_a_builder_names_its_op(in_workers):
    assert in_workers[1]["erf"]["through"] == ["gelu/float32/values"]


def test_sys_exit_names_its_op_its_line_and_its_message(in_workers):
    finding = in_workers[1]["divide"]

    assert finding["through"] == ["reciprocal/float32/values"]
    assert finding["example"]["output"].endswith(
        'sys.exit("not written yet")\nSystemExit: not written yet'
    )


def test_a_passing_kernels_output_is_shown_and_cannot_steer_the_terminal(in_workers):
    printed, _, xml = in_workers

    assert "abs/float32/values printed\n  | passing \\x1b[2J  (2 times)\n" in printed
    assert "\x1b" not in printed
    assert "passing" in xml.find(".//testcase[@name='abs/float32/values']/system-out").text


def test_a_flood_of_output_keeps_its_ends_in_every_report(in_workers):
    printed, by_op, xml = in_workers

    output = by_op["log"]["example"]["output"]
    assert (output[:8], output[-10:]) == ("start\n0\n", "\n99999\nend")
    assert len(output) < LONGEST_OUTPUT + 10
    assert len(printed.splitlines()) < 150
    for text in (printed, xml.find(".//testcase[@name='log/float32/values']/failure").text):
        assert 'return {}["axis"]' in text
        assert "99999" in text


def test_nothing_waits_for_input_in_a_worker(in_workers):
    _, by_op, _ = in_workers

    assert "--in-process" in by_op["sin"]["cause"]
    assert "--in-process" in by_op["cos"]["cause"]
    assert "EOFError" in by_op["tanh"]["cause"]


def test_an_error_on_loading_has_its_traceback(noisy):
    assert 'raise OSError("no driver")' in str(conformance.run("noisy:1", cases=EXP))


def test_a_worker_imports_neither_the_terminals_library_nor_the_debugger():
    script = "import sys, tensorproof.conformance.workers.forkserver; print(*sys.modules)"

    assert not {"rich", "pdb"} & {*output_of(script).split()}


def test_endless_output_does_not_fill_the_disk():
    notes = Notes.open()
    os.write(notes.output, b"first\n" + b"x\n" * 2**23 + b"last")

    notes.stem_a_flood()

    size, text = os.fstat(notes.output).st_size, notes.take_output()
    notes.close()
    assert size < 2**17
    assert (text[:5], text[-4:]) == ("first", "last")


def test_in_process_a_breakpoint_stops_and_quitting_ends_the_run(device_with, typing, capsys):
    def stopping(y):
        breakpoint()
        return y

    typing("p ('size', y.size)", "quit")

    report = conformance.run(
        device_with(exp=after(stopping)), cases=["exp/float32/values/67", LOG], in_process=True
    )

    assert "('size', 67)" in capsys.readouterr().out
    assert (report.ok, report.to_json()["summary"]["not-run"]) == (False, 2)


def test_pdb_stops_once_for_each_cause_at_an_error_or_in_a_wrong_kernel(
    device_with, typing, capsys
):
    device = device_with(exp=after(lambda seen: 1 // 0), log=after(uneven))
    typing("p ('raised', seen.dtype.name)", "c", "p ('stepped', arrays[0].dtype.name)", "c")

    report = conformance.run(device, cases=[SIGMOID, EXP, "log/float32/values"], pdb=True)

    shown = capsys.readouterr().out
    assert "('raised', 'float32')" in shown
    assert "('stepped', 'float32')" in shown
    assert shown.count("(Pdb)") == 4
    assert report.to_json()["summary"]["wrong"] == 3


@pytest.mark.slow
def test_breakpoint_works_at_a_terminal_with_no_progress_bar(noisy):
    screen, terminal = pty.openpty()
    options = ("--device", "noisy", "--case", "sin/float32/values/67", "--in-process")
    command = [sys.executable, "-m", "tensorproof", "conform", *options]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(command, cwd=noisy, **streams) as process, open(screen, "r+b", 0) as file:
        os.close(terminal)
        shown = b""
        while b"(Pdb)" not in shown:
            shown += file.read(4096)
        file.write(b"p x.shape\nquit\n")
        while b"not-run (" not in shown:
            shown += file.read(4096)

    assert process.returncode == 1
    assert b"(67,)" in shown
    assert b"Checking" not in shown


@pytest.mark.slow
def test_a_hang_shows_its_line_and_its_op(noisy, monkeypatch):
    monkeypatch.setattr(runner, "CASE_SECONDS", 2)

    (finding,) = conformance.run("noisy", cases="rsqrt/float32/values/67").to_json()["findings"]

    assert finding["cause"] == "sqrt hangs"
    assert "while True" in finding["example"]["traceback"]
    assert "spinning" in finding["example"]["output"]
