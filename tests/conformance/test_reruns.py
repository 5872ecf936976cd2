"""Runs of a back end that is being mended: `-x`, `--last-failed` and `--waive`."""

from xml.etree import ElementTree

import pytest
from conformance.own_kernels import EXP, LOG, SIGMOID, after, statuses
from processes import run_here

from tensorproof import conformance

pytestmark = pytest.mark.usefixtures("own_record")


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
