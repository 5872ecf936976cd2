"""Comparing two saved runs."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from processes import run_here

import tensorproof as tp

RELEASED = Path(__file__).parents[1] / "release/e4b12a8/reports"


def timing(median, spread=0.02):
    return {"median": median, "spread": spread, "samples": 50}


def row(name="exp/8/float32", median=1.0, spread=0.02, **fields):
    return {"id": name, "ours": timing(median, spread), "peer": timing(2.0)} | fields


def run(*rows, **fields):
    facts = {"processor": "Zen", "threads": 2}
    report = {"format": 1, "kind": "ops", "device": "cpu", "environment": facts}
    return report | {"rows": [row("steady"), *rows]} | fields


WRONG = row(ours=None, peer=None, error="3 at [0], expected 4")


@pytest.mark.parametrize(
    ("old", "new", "status", "ok"),
    [
        (row(), row(median=1.09), "same", True),
        (row(), row(median=1.11), "slower", False),
        (row(), row(median=0.8), "faster", True),
        (row(spread=0.3), row(median=1.3, spread=0.3), "noisy", True),
        (row(spread=0.3), row(median=1.4, spread=0.3), "slower", False),
        (row(), row(median=100, spread=2.5), "slower", False),
        (row(median=100, spread=2.5), row(), "faster", True),
        (row(spread=None), row(median=1.2, spread=None), "slower", False),
        (row(), WRONG, "wrong", False),
        (None, WRONG, "wrong", False),
        (WRONG, WRONG, "still wrong", True),
        (WRONG, row(), "mended", True),
        (WRONG, None, "missing", False),
        (row(), row(peer=None, peer_error="1 at [0], expected 4"), "disagrees", False),
        (row(), row(peer=None), "same", True),
        (row(), None, "missing", False),
        (row(), row(ours=None, peer=None), "missing", False),
        (None, row(), "new", True),
    ],
)
def test_what_counts_as_a_regression(old, new, status, ok):
    found = tp.bench.diff(*(run(*filter(None, [side])) for side in (old, new)))

    assert [change.status for change in found.changes] == ["same", status]
    assert found.ok is bool(found) is ok
    assert str(found).endswith(f"{'No' if ok else '1'} regression, at a threshold of 10%.")


def test_a_threshold_that_looks_like_a_percentage_is_refused():
    with pytest.raises(ValueError, match=r"write 0\.15 for 15%"):
        tp.bench.diff(run(), run(), threshold=15)
    assert tp.bench.diff(run(row()), run(row(median=2.9)), threshold=2.0).ok


def test_a_word_when_the_runs_were_made_differently():
    other = run(environment={"processor": "Xeon", "threads": 8}, other_busy_cores=1.5)

    assert tp.bench.diff(run(), run()).notes == ()
    machine, load = tp.bench.diff(run(), other).notes
    assert "processor Zen -> Xeon; threads 2 -> 8" in machine
    assert "1.5 cores busy during the new run" in load


def test_a_models_rows_match_by_phase_and_length_of_prompt():
    def model(decode, long_prompt):
        phases = (("prefill", 256, 1), ("decode", 256, decode), ("long decode", long_prompt, 9))
        rows = [{"phase": p, "prompt_tokens": n, "ours": timing(s)} for p, n, s in phases]
        return run(kind="model", rows=rows)

    found = tp.bench.diff(model(1, 1983), model(2, 959))

    assert [change.status for change in found.changes] == ["same", "slower", "missing", "new"]


@pytest.fixture
def command(tmp_path):
    def command(old, new, *options):
        for name, report in (("old.json", old), ("new.json", new)):
            (tmp_path / name).write_text(report if isinstance(report, str) else json.dumps(report))
        return run_here("diff", "old.json", "new.json", *options, cwd=tmp_path)

    return command


def test_the_command_judges_a_run_of_the_last_release(command, tmp_path):
    old, new = (json.loads((RELEASED / "bench.json").read_text()) for _ in range(2))
    assert command(old, new).returncode == 0

    new["rows"][0]["ours"]["median"] *= 1.5
    outputs = "--json", "diff.json", "--junit", "diff.xml"
    finished = command(old, new, *outputs)

    assert finished.returncode == 1
    assert "argmax/16x50257/float32: 56.6 us ~9% -> 84.8 us ~9% (+50%" in finished.stdout
    assert json.loads((tmp_path / "diff.json").read_text())["summary"]["regressions"] == 1
    assert ElementTree.parse(tmp_path / "diff.xml").find(".//failure").get("type") == "slower"
    statuses = [command(old, new, "--threshold", t, *outputs).returncode for t in ("60%", "0.4")]
    assert statuses == [0, 1]


def test_the_command_can_let_rows_go(command):
    assert command(run(row()), run()).returncode == 1
    assert command(run(row()), run(), "--allow-lost-coverage").returncode == 0


@pytest.mark.parametrize(
    ("new", "options", "message"),
    [
        ('{"format": 1, "ki', (), "new.json: it is cut short or not JSON"),
        ((RELEASED / "conform.json").read_text(), (), "new.json: it is not a run of"),
        (run(format=2), (), "its format is 2"),
        (run(kind="training"), (), "timed ops and the new one a training step"),
        (run(rows=[row()]), (), "no row in common"),
        (run(row("steady")), (), "lists the row 'steady' twice"),
        (run(7), (), "row number 2 has no `id`"),
        (run(row(median=0)), (), "a timing needs a `median`"),
        (run(row(spread=float("nan"))), (), "a timing needs a `median`"),
        (run(), ("--threshold", "10"), "write 10%"),
        (run(), ("--threshold", "-5%"), "not a share"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_runs_that_cannot_be_compared_get_one_line(command, new, options, message):
    finished = command(run(), new, *options)

    assert (finished.returncode, finished.stdout) == (2, "")
    [line] = finished.stderr.splitlines()
    assert message in line
