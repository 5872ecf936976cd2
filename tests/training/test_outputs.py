"""Where a run may write, and how it ends."""

import json
import stat

import pytest
from matplotlib.figure import Figure
from processes import run_here
from training.tiny_runs import TEXT, TINY, log_of

from tensorproof.cli import training_run
from tensorproof.models import load
from tensorproof.models.training import plot

pytestmark = pytest.mark.usefixtures("without_plots")


def train(text, *options):
    return run_here("train", text, *TINY, "--steps", 1, *options, cwd=text.parent)


def test_the_empty_working_directory_is_filled_and_keeps_its_mode(text, tmp_path):
    (out := tmp_path / "out").mkdir(0o700)
    before = out.stat()
    assert run_here("train", text, *TINY, "--out", ".", cwd=out).returncode == 0
    assert (out.stat().st_ino, stat.S_IMODE(out.stat().st_mode)) == (before.st_ino, 0o700)
    assert load(out).encode("1") != []


@pytest.mark.parametrize(
    "options",
    [
        "--out model.gguf",
        "--out out --json text.txt",
        "--out out --json out/config.json",
        "--out out --json out/checkpoint.safetensors",
    ],
)
def test_an_output_that_would_cost_a_file_is_refused(text, tmp_path, options):
    (tmp_path / "out").mkdir()
    assert train(text, *options.split()).returncode == 2
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "text.txt"}
    assert text.read_text(encoding="utf-8") == TEXT


def fails(*_, **__):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("failing", ["plot", "json", "stdout"])
def test_a_failure_at_the_end_costs_no_other_result(text, tmp_path, monkeypatch, failing):
    monkeypatch.setattr(plot, "find_spec", lambda _: True)
    monkeypatch.setattr(plot, "draw_losses", lambda records, path: path.write_text("plot"))
    places = {
        "plot": (plot, "draw_losses"),
        "json": (training_run, "write_json"),
        "stdout": (training_run.out, "print"),
    }
    monkeypatch.setattr(*places[failing], fails)
    done = train(text, "--out", "out", "--json", "report.json")
    assert "No space left" in done.stderr
    assert (done.returncode == 0) == (failing == "plot")
    assert (tmp_path / "out" / "loss.png").exists() == (failing != "plot")
    assert ("1 steps" in done.stdout) == (failing != "stdout")
    if failing != "json":
        report = json.loads((tmp_path / "report.json").read_text())
        assert report.items() >= log_of(tmp_path / "out")[-1].items()


def test_our_plot_is_told_from_a_users_of_the_same_size(tmp_path):
    Figure(figsize=(8, 4.5)).savefig(tmp_path / "mine.png", dpi=120)
    plot.draw_losses([{"step": 1, "loss": 2.0}], tmp_path / "ours.png")
    assert plot.is_loss_plot(tmp_path / "ours.png")
    assert not plot.is_loss_plot(tmp_path / "mine.png")
