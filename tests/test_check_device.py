"""`checks/device.py`, on the processor and with a stand-in for compute-sanitizer."""

import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import device as script
import pytest
from hardware import gpt, replay, sanitizer, steps, subset, training
from hardware.session import Command, Finished, Outcome, Session, read_report
from processes import run_python

from tensorproof import kernels as tp
from tensorproof.bench.ops.summary import cuda_goals
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.kernels.quantized_matrix import dequantized
from tensorproof.models import Sizes
from tensorproof.nn import linear

CHECKS = Path(__file__).parents[1] / "checks"
BANNER = "========= COMPUTE-SANITIZER\n"
NO_ERRORS = f"{BANNER}========= ERROR SUMMARY: 0 errors\n"
CELLS = {"cells": 3, "cells_chosen": 9, "ops": 2, "failed_cells": []}
# Runs the program after its own eight words, as the real one does, and finds one hazard.
MOCK_SANITIZER = """#!/bin/sh
tool=$2; shift 8
echo "========= COMPUTE-SANITIZER"
[ "$TENSORPROOF_CUDA_EXACT_MEMORY" = 1 ] && "$@" || exit 3
if [ "$tool" = racecheck ]; then
  echo "========= Warning: Race reported between Write access at tp::reduce"
  echo "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"
else
  echo "========= ERROR SUMMARY: 0 errors"
fi
"""
# The script may count on none of these.
ABSENT = ("torch", "transformers", "safetensors", "tokenizers", "huggingface_hub", "matplotlib")
SMALL = Sizes(vocab_size=500, context=128, width=64, layers=2, heads=2, mlp_width=256)


def session(folder, device="cpu", **options):
    return replace(Session(device, folder, [], [], None), **options)


def test_a_run_writes_each_report_and_fails_if_one_step_does(tmp_path):
    mock, out = tmp_path / "sanitizer", tmp_path / "a folder"
    mock.write_text(MOCK_SANITIZER)
    mock.chmod(0o755)
    hiding = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    options = "--device numpy --op max --dtype f32 --seconds 3000"
    chosen = "--steps sanitizer,doctor --steps compile,matrix,bench"

    finished = run_python(
        *(CHECKS / "device.py", *options.split(), *chosen.split(), "--sanitizer", mock),
        env={"OUT": str(out), "PYTHONPATH": str(tmp_path)},
    )

    summary = json.loads((out / "summary.json").read_text())
    assert (finished.returncode, summary["ok"]) == (1, False)
    assert {name: step["status"] for name, step in summary["steps"].items()} == {
        "doctor": "passed",
        "compile": "not run",
        "matrix": "passed",
        "bench": "passed",
        "sanitizer": "failed",
    }, finished.stdout
    tools = summary["steps"]["sanitizer"]["figures"]
    assert [tool for tool in sanitizer.TOOLS if tools[tool]["status"] != "passed"] == ["racecheck"]
    assert "Race reported" in finished.stdout
    assert "1 of 1 rows timed, without PyTorch" in finished.stdout
    assert "max/float32/values" in (out / "sanitizer.txt").read_text()
    written = {
        "summary.json",
        "log.txt",
        "doctor.json",
        "matrix.json",
        "bench.json",
        "sanitizer.txt",
    }
    assert {path.name for path in out.iterdir()} == written


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--steps matrx", "unknown step 'matrx'"),
        ("--op mx", "unknown op"),
        ("--seconds 0", "at least"),
    ],
)
def test_wrong_usage_gets_one_line(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["device.py", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        script.parse_arguments()
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("name", ["summary.json", "log.txt", "training.json", "bench.png"])
def test_only_an_earlier_checks_files_are_replaced(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["device.py", "--steps", "doctor", "--out", str(tmp_path)])
    (tmp_path / name).write_text('{"format": 1, "steps": 3}')
    with pytest.raises(SystemExit, match="2"):
        script.parse_arguments()
    assert f"{name} is from no earlier check" in capsys.readouterr().err

    script.run_steps({}, session(tmp_path), 1)
    assert script.parse_arguments().out == tmp_path


def test_steps_go_on_after_a_failure_and_inherit_the_time_saved(tmp_path):
    def broken(session, seconds):
        raise RuntimeError("no luck")

    def last(session, seconds):
        return Outcome("passed", [], json.loads((tmp_path / "summary.json").read_text()))

    (tmp_path / "old.json").write_text("{}")
    chosen = {"first": steps.Step(broken, 1, ("old.json",)), "last": steps.Step(last, 3)}

    assert not script.run_steps(chosen, session(tmp_path), 40_000)

    first, last = json.loads((tmp_path / "summary.json").read_text())["steps"].values()
    assert (first["status"], first["lines"]) == ("failed", ["RuntimeError: no luck"])
    assert (first["budget"], last["budget"]) == pytest.approx((10_000, 40_000), rel=0.01)
    assert [s["status"] for s in last["figures"]["steps"].values()] == ["failed", "not reached"]
    assert not (tmp_path / "old.json").exists()


def test_a_command_past_its_time_is_ended_with_all_that_it_started(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with Command(["sh", "-c", 'echo begun; sleep 999 > "$0" & wait', pipe], tmp_path / "log") as sh:
        reader = pipe.open()
        finished = sh.wait(time.monotonic())
    with reader:
        assert reader.read() == ""  # It ends only once the sleeper is gone.
    assert finished.failure().lines == ["stopped at its time limit", "begun"]


@pytest.mark.parametrize(
    ("status", "output", "cells", "wanted"),
    [
        (0, NO_ERRORS, CELLS, "passed"),
        (0, "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors", CELLS, "passed"),
        (0, f"{BANNER}========= ERROR SUMMARY: 10 errors", CELLS, "failed"),
        (0, BANNER, CELLS, "failed"),
        (0, NO_ERRORS, None, "failed"),
        (1, NO_ERRORS, CELLS, "failed"),
        (None, BANNER, None, "failed"),
        (0, NO_ERRORS, CELLS | {"failed_cells": ["sum"]}, "failed"),
        (0, NO_ERRORS, CELLS | {"cells": 0}, "not run"),
        (1, f"{BANNER}========= Error: Device not supported. Please refer", None, "not run"),
    ],
)
def test_the_sanitizer_is_clean_only_on_evidence(status, output, cells, wanted):
    assert sanitizer.verdict(Finished(status, output), cells).status == wanted


def test_an_absent_sanitizer_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sanitizer, "_TOOLKIT", str(tmp_path))
    assert sanitizer.sanitize(session(tmp_path, "cuda"), 9).status == "not run"
    assert sanitizer.sanitize(session(tmp_path, "cuda", sanitizer="typo"), 9).status == "failed"


def test_the_subset_reaches_every_op_first_and_stops_on_time():
    cells = subset.choose_cells()
    assert {cell.op for cell in cells[: len(CONTRACTS)]} == set(CONTRACTS) > set(subset.FIRST_OPS)
    assert len(set(cells)) == len(cells)
    assert subset.judge_until(0, "numpy", cells)["cells"] == 0


def judged(step, report, folder, monkeypatch, status=0):
    """The outcome of a step whose command wrote `report`."""
    [name, *_] = steps.STEPS[step].files
    (folder / name).write_text(json.dumps(report))
    monkeypatch.setattr(Session, "run", lambda *arguments: Finished(status, ""))
    return steps.STEPS[step].run(session(folder, "cuda"), 9)


def test_cells_that_were_not_reached_fail_the_matrix(tmp_path, monkeypatch):
    cells = [{"op": "sum", "status": "pass"}, {"op": "max", "status": "not-run"}]
    report = {"environment": {}, "summary": {"pass": 1, "cells": 2}, "cells": cells}
    outcome = judged("matrix", report, tmp_path, monkeypatch)
    assert (outcome.status, outcome.lines[1]) == ("failed", "1 not-run, in max")


@pytest.mark.parametrize("step", ["gpt", "quantized"])
@pytest.mark.parametrize(("kl", "wanted"), [(1e-6, "passed"), (2e-6, "failed"), (None, "failed")])
def test_the_gpt_is_held_to_its_bound(step, kl, wanted, tmp_path, monkeypatch):
    report = {"reference": "cpu", "mean_kl": kl}
    assert judged(step, report, tmp_path, monkeypatch).status == wanted


@pytest.mark.parametrize(
    ("timing", "ratio", "wanted"),
    [({}, 1.3, "passed"), ({}, 1.1, "failed"), (None, None, "failed")],
)
def test_a_missed_goal_or_an_untimed_row_fails_the_bench(
    timing, ratio, wanted, tmp_path, monkeypatch
):
    row = {"id": "a", "op": "sum", "shapes": "gpu", "ceiling": "compute", "error": None}
    rows = [row | {"ours": timing, "ratio": ratio}]
    empty = {"peer": None, "ceilings": {}, "summary": [], "bare_summary": []}
    report = empty | {"rows": rows, "goals": cuda_goals(rows)}
    assert judged("bench", report, tmp_path, monkeypatch).status == wanted


@pytest.mark.parametrize(("ratio", "wanted"), [(1, "passed"), (0.99, "failed"), (None, "not run")])
def test_training_is_held_to_eager_pytorchs_speed(ratio, wanted, tmp_path, monkeypatch):
    report = {"rows": [{"phase": "a step", "ours": {"median": 0.1}, "ratio": ratio}]}
    assert judged("training-speed", report, tmp_path, monkeypatch).status == wanted


@pytest.mark.parametrize("quantized", [False, True])
def test_the_gpt_agrees_and_would_show_products_in_tf32(quantized, tmp_path, monkeypatch):
    def mean_kl():
        gpt.compare("numpy", tmp_path / "gpt.json", SMALL, quantized)
        return json.loads((tmp_path / "gpt.json").read_text())

    def in_tf32(x, weight, compute):
        def rounded(x):  # float16 has TF32's ten bits
            return tp.cast(tp.cast(x, tp.float16), tp.float32)

        if x.device == "numpy":
            x, weight = rounded(x), rounded(dequantized(weight))
        return project(x, weight, compute)

    sound = mean_kl()
    assert sound["mean_kl"] < gpt.LARGEST_KL / 1000
    assert (sound["reference"], sound["speed"]["decode"]["tokens_per_second"] > 0) == ("cpu", True)

    project = linear._project
    monkeypatch.setattr(linear, "_project", in_tf32)
    flawed = mean_kl()
    assert flawed["mean_kl"] > gpt.LARGEST_KL
    assert "speed" not in flawed


def test_training_agrees_and_would_show_a_wrong_update(tmp_path, monkeypatch):
    def status():
        training.compare("numpy", tmp_path / "report", SMALL, time=16)
        return judged("training", read_report(tmp_path / "report"), tmp_path, monkeypatch).status

    def stuck_at_step_one(parameter, gradient, first, second, rate, step, **options):
        step = step * 0 + 1 if parameter.device == "numpy" else step
        return adamw(parameter, gradient, first, second, rate, step, **options)

    assert status() == "passed"
    adamw = tp.adamw
    monkeypatch.setattr(tp, "adamw", stuck_at_step_one)
    assert status() == "failed"


@pytest.mark.parametrize(
    "fault",
    [{"same_bits": False}, {"own_replay": False}, {"refuses_bad_index": False}, {"mean_kl": None}],
)
def test_a_replay_passes_only_with_no_fault(fault, tmp_path, monkeypatch):
    replay.compare("cpu", tmp_path / "report", SMALL, prompt=9, steps=3)
    report = read_report(tmp_path / "report")

    assert judged("replay", report, tmp_path, monkeypatch).status == "passed"
    assert judged("replay", report | fault, tmp_path, monkeypatch).status == "failed"
