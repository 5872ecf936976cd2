"""`--profile` in `generate`, `train` and `finetune`."""

import re
from collections import Counter

import pytest
from processes import run_here
from profiles import slices_of, use_ceilings
from training.tiny_runs import TEXT, TINY

from tensorproof.kernels.detours import detours


@pytest.fixture(autouse=True)
def _quick(monkeypatch, without_plots, tmp_path):
    use_ceilings(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)


def test_generate_keeps_its_text_clean(tiny, tmp_path):
    command = ("generate", tiny, "--prompt", "A", "--max-tokens", 6, "--seed", 1, "--device", "cpu")

    plain, profiled = run_here(*command), run_here(*command, "--profile")
    traced = run_here(*command, "--profile-by", "layer,shape", "--profile-trace", "trace.json")

    assert (traced.returncode, profiled.stdout, traced.stdout) == (0, plain.stdout, plain.stdout)
    tables = [
        re.findall(r"^(\S.*?) +Time +Share", r.stderr, re.M) for r in (plain, profiled, traced)
    ]
    assert tables == [[], ["Op"], ["Layer", "Op, shape"]]
    assert re.search(r"^block 1/mlp .*%$", traced.stderr, re.M)
    names = Counter(event["name"] for _, event in slices_of((tmp_path / "trace.json").read_text()))
    assert (names["block 1"], names["sampling"]) == (6, 6)


@pytest.mark.parametrize("command", ["train", "finetune"])
def test_training_shows_its_steps_and_learns_the_same(command, tiny, tmp_path):
    start = ["train", "text.txt", *TINY]
    if command == "finetune":
        start = ["finetune", tiny, "text.txt", "--steps", 4, "--context", 8]

    run_here(*start, "--out", "plain")
    finished = run_here(*start, "--out", "run", "--profile-by", "layer", "--profile-trace", "t")

    assert finished.returncode == 0, finished.stderr
    assert (tmp_path / "run/log.jsonl").read_text() == (tmp_path / "plain/log.jsonl").read_text()
    assert re.search(r"^block 0/mlp, backward ", finished.stderr, re.M)
    names = Counter(event["name"] for _, event in slices_of((tmp_path / "t").read_text()))
    assert (names["optimizer"], names["(saving)"]) == (4, 1)
    assert "Wall time" not in finished.stdout


def test_a_resumed_run_shows_its_first_step(tmp_path):
    start = ["train", "text.txt", "--out", "run"]
    run_here(*start, *TINY)

    finished = run_here(*start, "--resume", "--steps", 5, "--profile-trace", "t")

    assert finished.returncode == 0, finished.stderr
    names = Counter(event["name"] for _, event in slices_of((tmp_path / "t").read_text()))
    assert names["optimizer"] == 1


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (ValueError, 1)])
def test_a_run_that_is_cut_short_has_a_profile_and_a_failure_none(
    error, status, tiny, tmp_path, monkeypatch
):
    def stop(generation, as_ids):
        next(generation.by_token())
        raise error

    monkeypatch.setattr("tensorproof.cli.writing.print_generation", stop)
    finished = run_here("generate", tiny, "--profile-trace", "t")

    assert finished.returncode == status
    assert ("matmul" in finished.stderr) == (tmp_path / "t").exists() == (status == 130)
    assert not detours


def test_an_unknown_grouping_is_refused_before_the_work(tmp_path):
    finished = run_here("train", "text.txt", "--out", "run", "--profile-by", "module")

    assert (finished.returncode, (tmp_path / "run").exists()) == (2, False)
    assert "--profile-by takes op, shape, layer, kernel, and not 'module'" in finished.stderr
