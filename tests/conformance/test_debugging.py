"""What the matrix gives the author of a back end: causes, tracebacks, output and a debugger."""

import io
import itertools
import json
import os
import pty
import subprocess
import sys
from xml.etree import ElementTree

import flawed_devices
import numpy as np
import pytest
from processes import output_of, run_here

import tensorproof as tp
from tensorproof import conformance
from tensorproof.backends import Decline, Kernel, KernelTable, register_device
from tensorproof.backends.numpy import NumpyBackend
from tensorproof.backends.numpy.table import TABLE
from tensorproof.conformance.workers import runner
from tensorproof.conformance.workers.notes import LONGEST_OUTPUT, Notes
from tensorproof.kernels import devices

EXP, SIGMOID, LOG = (f"{op}/float32/special" for op in ("exp", "sigmoid", "log"))


@pytest.fixture(autouse=True)
def own_record(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORPROOF_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def flawed():
    with flawed_devices.registered():
        yield


@pytest.fixture
def device_with(request, tmp_path):
    """Registers the numpy device under a new name, with these builders in front of its own."""
    name = tmp_path.name.lower()

    def make(methods=None, **builders):
        table = KernelTable()
        for op, builder in builders.items():
            table.register(op, [tp.float32])(builder)
        members = {"device": name, "table": table.then(TABLE), **(methods or {})}
        register_device(name, lambda variant: type("Mine", (NumpyBackend,), members)())
        request.addfinalizer(lambda: devices._built_in.pop(name))
        return name

    return make


def after(change):
    """A builder whose kernel changes the sound result."""

    def build(call):
        sound = TABLE.build(call)[0].run
        return Kernel("mine", lambda *arrays: np.asarray(change(sound(*arrays))))

    return build


def uneven(y):
    with np.errstate(all="ignore"):
        return y * (1 + np.sin(y.clip(-9, 9)) / 100)


def findings(device, *cases):
    report = conformance.run(device, cases=cases, in_process=True).to_json()
    titles = {finding["cause"] for finding in report["findings"]}
    assert {f["cause"] for cell in report["cells"] for f in cell["failures"]} <= titles
    return {finding["cause"]: finding for finding in report["findings"]}


@pytest.mark.parametrize(
    ("flaw", "case", "cause"),
    [
        ("exp", "softmax/float32/special", "exp gives wrong values"),
        ("exp", "silu/float32/gradient/0d", "exp gives wrong values"),
        ("raises", SIGMOID, "exp raises KeyError: 'axis'"),
        ("builder", SIGMOID, "exp raises KeyError: 'axis'"),
        ("missing", SIGMOID, "exp has no kernel"),
        ("shape", "sigmoid/float32/values/large", "exp gives the wrong dtype or shape"),
        ("slice", "abs/float32/contiguity/5x19-stepped", "slice gives wrong values"),
        ("gradient", "silu/float32/gradient/0d", "silu_backward gives wrong values"),
    ],
)
def test_a_failed_cell_names_the_kernel_at_fault_whose_own_cells_did_not_run(
    flawed, flaw, case, cause
):
    found = findings(f"flawed:{flaw}", case)

    assert [*found] == [cause]
    assert found[cause]["through"] == found[cause]["cells"] == ["/".join(case.split("/")[:3])]


def test_one_flaw_is_one_cause_with_an_example_from_its_own_op(flawed):
    (finding,) = findings("flawed:exp", SIGMOID, "exp/float32/values/67", LOG).values()

    assert finding["cells"] == [SIGMOID, "exp/float32/values"]
    assert finding["through"] == [SIGMOID]
    assert finding["example"]["case"] == "exp/float32/values/67"


def test_a_fused_kernels_own_fault_and_a_second_flaw_are_not_folded(device_with):
    def fused(call):
        is_taken = call.output.size == 67
        return Kernel("fused", np.zeros_like) if is_taken else Decline("not this size")

    device = device_with(exp=after(uneven), log=after(uneven), sigmoid=fused)
    sigmoid, both = "sigmoid/float32/values", "logsumexp/float32/special"

    found = findings(device, f"{sigmoid}/67", f"{sigmoid}/129", both)

    assert {cause.split()[0]: (f["cells"], f["through"]) for cause, f in found.items()} == {
        "exp": ([sigmoid, both], []),
        "log": ([both], []),
        "sigmoid": ([sigmoid], []),
    }
    assert found["exp gives wrong values"]["partly_through"] == [sigmoid, both]


def test_a_flaw_that_a_case_survives_is_not_blamed_for_it(device_with):
    """Softmax divides out a constant factor of exp."""
    device = device_with(exp=after(lambda y: y * 2), divide=after(uneven))

    assert [*findings(device, "softmax/float32/values/67")] == ["divide gives wrong values"]


def test_a_lost_term_within_a_calls_own_bound_is_still_traced_to_its_op(flawed):
    found = findings("flawed:sum", "mean/float32/values/ones")

    assert "it passes once sum is correctly rounded" in found["sum gives wrong values"]["reason"]


def test_one_typo_is_one_cause_in_any_op_and_shape_and_two_are_two(device_with):
    def shared(call):
        def run(x):
            try:
                return call.attributes["axis"]
            except KeyError as error:
                raise RuntimeError(f"no axis for {x.shape}{', and so on' * 20}") from error

        return Kernel("mine", run)

    def apart(call):
        raise RuntimeError(f"no axis for {call.output.shape}")

    device = device_with(exp=shared, log=shared, sin=apart)

    first, second = findings(device, EXP, LOG, "exp/float32/errors", "sin/float32/special").values()

    assert first["cause"].startswith("exp and log raise RuntimeError: no axis for (")
    assert second["cause"].startswith("sin raises RuntimeError")
    traceback = first["example"]["traceback"]
    assert 'return call.attributes["axis"]' in traceback
    assert "KeyError: 'axis'\n\nThe above exception was the direct cause" in traceback
    files = [line for line in traceback.splitlines() if line.startswith("  File")]
    assert [__file__ in line for line in files] == [True, True]


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"to_numpy": lambda self, x: x.cpu()}, "to_numpy raises AttributeError"),
        ({"from_numpy": lambda self, x: x.to("gpu")}, "from_numpy raises AttributeError"),
        ({"from_numpy": lambda self, x: np.abs(x)}, "from_numpy or to_numpy changes the array"),
    ],
)
def test_a_fault_on_the_way_to_the_device_or_back_is_no_ops(device_with, methods, cause):
    ((title, finding),) = findings(device_with(methods), EXP, LOG).items()

    assert title.startswith(cause)
    assert finding["cells"] == [EXP, LOG]


@pytest.mark.parametrize("kind", [TypeError, ValueError, MemoryError])
def test_an_error_that_asarray_renames_keeps_the_back_ends_frames(
    device_with, kind, typing, capsys
):
    def from_numpy(self, array):
        raise kind("not here")

    typing("p ('local', array.dtype.name)", "c")

    report = conformance.run(device_with({"from_numpy": from_numpy}), cases=EXP, pdb=True).to_json()

    (finding,) = report["findings"]
    assert finding["cause"] == f"from_numpy raises {kind.__name__}: not here"
    for failure in (finding["example"], *report["cells"][0]["failures"]):
        assert 'raise kind("not here")' in failure["traceback"]
    assert "('local', 'float32')" in capsys.readouterr().out


def test_a_result_that_cannot_be_read_shows_where_to_numpy_failed(device_with):
    def to_numpy(self, array):
        return array.view()

    device = device_with({"to_numpy": to_numpy}, exp=lambda call: Kernel("mine", lambda x: [x]))

    ((title, finding),) = findings(device, EXP, SIGMOID).items()

    assert title == "exp returns what to_numpy cannot read"
    assert "return array.view()" in finding["example"]["traceback"]


def test_a_title_holds_no_address(device_with):
    (title,) = findings(device_with(exp=after(lambda y: {}[object()])), EXP)

    assert title == "exp raises KeyError: <object object>"


def test_a_changed_payload_inside_a_composite_shows_both_bit_patterns(device_with):
    device = device_with(concat=after(lambda y: np.where(np.isnan(y), np.float32("nan"), y)))

    example = findings(device, "roll/float32/values/3x5x19-two-axes")["concat gives wrong values"][
        "example"
    ]

    assert example["got"] == "nan (bits 0x7fc00000)"
    assert example["wanted"].startswith("nan (bits 0x")
    assert example["wanted"] != example["got"]


def test_a_builder_that_returns_nothing_is_named(device_with):
    def forgetful(call):
        Kernel("mine", np.exp)

    (title,) = findings(device_with(exp=forgetful), EXP, SIGMOID)

    assert title.startswith("exp raises TypeError: the builder test_a_builder_that_returns_nothing")


def test_a_kernel_that_returns_nothing_is_one_cause(device_with):
    device = device_with(exp=lambda call: Kernel("forgetful", lambda x: None))

    assert [*findings(device, EXP, SIGMOID)] == ["exp gives the wrong dtype or shape"]


def test_a_kernel_that_does_not_repeat_is_named_inside_a_composite(device_with):
    sides = itertools.cycle(np.float32([np.inf, -np.inf]))
    device = device_with(exp=after(lambda y: np.nextafter(y, next(sides))))

    found = findings(device, "sigmoid/float32/values/67")

    assert [*found] == ["exp gives other bits on a second run"]


def test_a_back_end_that_fails_to_start_shows_where(device_with, tmp_path):
    device = device_with({"describe": lambda self: {}["version"]})

    done = run_here("conform", "--device", device, "--case", EXP, "--json", tmp_path / "r.json")

    environment = json.loads((tmp_path / "r.json").read_text())["environment"]
    assert done.returncode == 1
    assert '{}["version"]' in environment["traceback"]
    assert environment["traceback"] in done.stderr


def test_in_process_no_cell_runs_on_a_device_that_is_lost(device_with):
    strays = []
    device = device_with({"is_lost": lambda self: bool(strays)}, exp=after(strays.append))

    report = conformance.run(device, cases=[EXP, LOG], in_process=True)

    assert statuses(report) == {EXP: "crash", LOG: "not-run"}
    assert "crash exp leaves the device unusable" in str(report)


def test_a_name_is_registered_once(device_with):
    with pytest.raises(ValueError, match="registered already"):
        register_device(device_with(), lambda variant: NumpyBackend())


def test_a_device_of_this_process_alone_says_how_to_judge_it(device_with):
    with pytest.raises(ChildProcessError, match="pass in_process=True"):
        conformance.run(device_with(), cases=EXP)


PACKAGE = """
import ctypes, os, sys
import numpy as np
import tensorproof as tp
from tensorproof.backends import Kernel, KernelTable
from tensorproof.backends.numpy import NumpyBackend

def exp(x):
    print("from Python", end="")
    ctypes.CDLL(None).printf(b" and from C")
    os.abort()

def abs(x):
    print("passing \\x1b[2J", file=sys.stderr)
    return np.abs(x, order="C")

def log(x):
    print("start", *range(10**5), "end", sep="\\n")
    return {}["axis"]

def sin(x):
    breakpoint()

def cos(x):
    import pdb; pdb.set_trace()

def tanh(x):
    input()

def sqrt(x):
    while True: print("spinning")

def erf(call):
    os.abort()

def divide(x, y):
    sys.exit("not written yet")

def load(variant):
    if variant:
        raise OSError("no driver")
    backend, table, ops = NumpyBackend(), KernelTable(), "exp abs log sin cos tanh sqrt".split()
    table.register(ops, [tp.float32])(lambda call: Kernel("mine", globals()[call.op]))
    table.register("erf", [tp.float32])(erf)
    table.register("divide", [tp.float32])(lambda call: Kernel("mine", divide))
    backend.device, backend.table = "noisy", table.then(backend.table)
    return backend
"""


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A folder with that package, which this process and its workers find."""
    folder = tmp_path_factory.mktemp("noisy")
    (folder / "noisy.py").write_text(PACKAGE)
    (metadata := folder / "noisy-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: noisy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tensorproof.backends]\nnoisy = noisy:load\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORPROOF_CACHE_DIR", str(folder))
        patch.delenv("PYTHONBREAKPOINT", raising=False)
        patch.setattr(sys, "path", [str(folder), *sys.path])
        patch.setattr(devices, "_installed", devices._installed.__wrapped__)
        yield folder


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


@pytest.fixture
def typing(monkeypatch):
    """Gives pdb these commands. Under pytest, `pdb.set_trace` is pytest's own."""
    import pdb

    def set_trace():
        pdb.Pdb(nosigint=True, readrc=False).set_trace(sys._getframe(1))

    monkeypatch.setattr(sys, "breakpointhook", set_trace)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *lines: monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines) + "\n"))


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


def statuses(report):
    return {cell["id"]: cell["status"] for cell in report.to_json()["cells"]}


def test_exitfirst_leaves_the_rest_not_run_and_passes_over_what_is_waived(flawed):
    cases = [EXP, "abs/float32/special", SIGMOID, LOG]

    report = conformance.run(
        "flawed:raises", cases=cases, in_process=True, exitfirst=True, waivers=EXP
    )

    assert [*statuses(report).values()] == ["wrong", "pass", "wrong", "not-run"]
    assert "The run stopped" in str(report)


def test_exitfirst_ends_the_workers(noisy):
    cases = ("--case", f"abs/float32/values/67,sin/float32/values/67,{LOG},{EXP}")

    done = run_here("conform", "--device", "noisy", *cases, "--workers", 1, "-x")

    assert done.returncode == 1
    assert "1 of 4 cells pass, 1 wrong, 2 not-run" in done.stdout


@pytest.fixture
def mendable(device_with):
    """A function that runs a device, and the set of its ops that are broken for now."""
    broken = {"exp", "log"}
    builders = {op: after(lambda y, op=op: -y if op in broken else y) for op in broken}
    device = device_with(**builders)

    def run(**options):
        filters = {"ops": ["abs", "exp", "log"], "dtypes": "f32", "checks": "special"}
        return conformance.run(device, in_process=True, **filters | options)

    return run, broken


def test_last_failed_runs_what_has_not_passed_since(mendable):
    run, broken = mendable

    assert len(statuses(run(last_failed=True))) == 3  # There is no record yet.
    assert statuses(run(last_failed=True, exitfirst=True)) == {EXP: "wrong", LOG: "not-run"}
    assert [*statuses(run(last_failed=True, ops="log"))] == [LOG]
    broken.remove("exp")
    assert statuses(run(last_failed=True)) == {EXP: "pass", LOG: "wrong"}
    assert [*statuses(run(last_failed=True))] == [LOG]
    broken.clear()
    assert [len(statuses(run(last_failed=True))) for _ in range(2)] == [1, 3]


def test_one_passing_case_does_not_clear_its_cell(mendable):
    run, _ = mendable
    values = {"checks": "values", "ops": ["abs", "exp"]}
    run(cases="exp/float32/values/1", **values)

    assert run(cases="exp/float32/values/0", **values).ok
    assert [*statuses(run(last_failed=True, **values))] == ["exp/float32/values"]


def test_the_record_is_of_one_device_in_one_folder(mendable, tmp_path, monkeypatch):
    run, _ = mendable
    run()

    other = conformance.run("numpy", cases=[EXP, SIGMOID], in_process=True, last_failed=True)
    monkeypatch.chdir(tmp_path)

    assert (len(statuses(other)), len(statuses(run(last_failed=True)))) == (2, 3)


@pytest.mark.parametrize("damage", ["", "[]", '{"failed": [1, "gone/float32/values"]}'])
def test_a_damaged_record_runs_everything(mendable, tmp_path, damage):
    run, _ = mendable
    run()
    (record,) = (tmp_path / "cache/last-failed").iterdir()
    record.write_text(damage)

    assert len(statuses(run(last_failed=True))) == 3


def test_a_record_that_cannot_be_written_costs_only_a_warning(mendable, tmp_path, capsys):
    (tmp_path / "cache").write_text("no folder")

    assert statuses(mendable[0]())[EXP] == "wrong"
    assert "--last-failed is out of date" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fuzzed_failure_is_run_again_by_its_name(flawed):
    options = ("conform", "--device", "flawed:raises", "--in-process", "--op", "exp")
    first = run_here(*options, "--dtype", "f32", "--fuzz", "60", "-x")

    again = run_here(*options, "--lf")

    assert (first.returncode, again.returncode) == (1, 1)
    assert "Running the 1 cell that last failed" in again.stderr
    assert "--case exp/float32/fuzz/" in again.stdout


def test_waived_cells_keep_their_status_and_let_the_run_pass(flawed, tmp_path):
    (tmp_path / "known.txt").write_text(f"exp  # not written yet\n{LOG}\nsofmax\n")
    options = ("--case", f"{EXP},{LOG}", "--waive", "known.txt", "--junit", "r.xml")

    done = run_here("conform", "--device", "flawed:raises", "--in-process", *options, cwd=tmp_path)

    assert done.returncode == 0
    assert "1 of 2 cells pass, 1 wrong; 1 waived" in done.stdout
    assert "waived 1 cell: not written yet" in done.stdout
    assert f"waiver {LOG} is no longer needed" in done.stdout
    assert "waiver sofmax matches nothing" in done.stdout
    assert "KeyError" not in done.stdout
    skipped = ElementTree.parse(tmp_path / "r.xml").find(".//skipped")
    assert skipped.get("message") == "waived: not written yet"


def test_a_waiver_of_a_primitive_leaves_the_cells_that_fail_through_it(flawed):
    report = conformance.run("flawed:raises", cases=[EXP, SIGMOID], in_process=True, waivers="exp")

    with pytest.raises(AssertionError, match=r"(?s)exp raises KeyError.*1 cell of sigmoid"):
        report.raise_if_failed()
