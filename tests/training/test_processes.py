"""Runs in processes of their own: interrupted, killed, and several at once."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from processes import interrupted_once_it_shows
from safetensors.numpy import load_file
from training.tiny_runs import TINY, assert_same_weights, contents, log_of

from tensorproof import kernels as tp
from tensorproof.models.training.mpi import buckets
from tensorproof.models.training.store import Store

MPIEXEC = Path(sys.executable).with_name("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC.exists() and find_spec("mpi4py")), reason="needs mpi4py and the mpich wheel"
)
ENDLESS = ("--steps", "1000000", "--warmup", "999999", "--rate", "100")
# Each rank leaves its process id, and draws no plot.
RANK = """
import os, sys
open(f"rank{os.environ.get('PMI_RANK')}", "w").write(str(os.getpid()))
sys.modules["matplotlib"] = None
from tensorproof.cli.main import main
main()
"""


@contextmanager
def started(text, *options, ranks=None, through=()):
    launcher = [MPIEXEC, *through, "-n", str(ranks)] if ranks else []
    arguments = [*launcher, sys.executable, "-c", RANK, "train", text, "--out", "out", *TINY]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*arguments, *options], cwd=text.parent, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_steps(process, folder, steps):
    log = folder / "log.jsonl"
    while not log.exists() or log.read_bytes().count(b"\n") <= steps:
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def assert_resumes(train, text, *options, atol=0):
    """During the warm-up the rate does not depend on --steps, so any end can be chosen."""
    out, whole = text.parent / "out", text.parent / "whole"
    options = (*ENDLESS, *options, "--steps", Store(out, resume=True).saved.step + 3)
    train(text, *options, "--resume")
    train(text, *options, out="whole")
    assert_same_weights(*(load_file(f / "checkpoint.safetensors") for f in (out, whole)), atol)
    assert atol or contents(out) == contents(whole)


def test_ctrl_c_saves_the_step_in_progress(train, text, tmp_path):
    arguments = ("train", text, "--out", tmp_path / "out", *TINY, *ENDLESS)
    status, printed, shown = interrupted_once_it_shows(rb"Loss \d.*/1000000", *arguments)
    assert (status, printed) == (130, b"")
    assert f"saved after step {log_of(tmp_path / 'out')[-1]['step']};".encode() in shown
    assert_resumes(train, text)


@pytest.mark.parametrize(
    "delay", [0, *(pytest.param(n / 997, marks=pytest.mark.slow) for n in range(1, 13))]
)
def test_a_run_that_is_killed_while_it_saves_resumes(train, text, tmp_path, delay):
    with started(text, *ENDLESS, "--save-every", "1") as process:
        wait_for_steps(process, tmp_path / "out", 2)
        time.sleep(delay)
    assert process.returncode == -signal.SIGKILL
    assert_resumes(train, text, "--save-every", 50)


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN])
def test_a_hang_up_saves_the_step_unless_it_is_ignored(train, text, tmp_path, monkeypatch, handler):
    log = Store.log

    def hangs_up(store, record):
        log(store, record)
        if record["step"] == 2:
            assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
            signal.raise_signal(signal.SIGHUP)

    monkeypatch.setattr(Store, "log", hangs_up)
    before = signal.signal(signal.SIGHUP, handler)
    try:
        train(text, status=0 if handler == signal.SIG_IGN else 129)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert Store(tmp_path / "out", resume=True).saved.step == (
        4 if handler == signal.SIG_IGN else 2
    )


def test_gradients_travel_in_few_buckets():
    tensors = {name: tp.zeros((size,)) for name, size in zip("abcde", (9, 2, 2, 4, 1), strict=True)}
    assert ["".join(bucket) for bucket in buckets(tensors, 32)] == ["a", "bcd", "e"]


@needs_mpi
@pytest.mark.parametrize(
    "through", [["-pmi-port"], pytest.param([], marks=pytest.mark.slow)], ids=str
)
def test_two_ranks_equal_one_process_with_twice_the_batch(train, text, tmp_path, through):
    options = "--format", "lines", "--rate", "0.01"  # The ranks' targets differ in number.
    with started(text, *options, ranks=2, through=through) as job:
        printed, said = job.communicate(timeout=120)
    assert (job.returncode, len(printed.splitlines()), said.count("Step 4")) == (0, 1, 1), said
    train(text, *options, "--batch", 8, out="one")
    folders = (tmp_path / "out", tmp_path / "one")
    assert_same_weights(*(load_file(f / "model.safetensors") for f in folders), atol=1e-5)
    for ours, theirs in zip(*map(log_of, folders), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)


@needs_mpi
@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_killed_rank_ends_the_job_and_one_process_can_resume_it(train, text, tmp_path, rank):
    with started(text, *ENDLESS, "--save-every", "2", ranks=2) as job:
        wait_for_steps(job, tmp_path / "out", 3)
        os.kill(int((tmp_path / f"rank{rank}").read_text()), signal.SIGKILL)
        job.communicate(timeout=120)
    assert job.returncode != 0
    assert_resumes(train, text, "--accumulate", 2, "--save-every", 50, atol=1e-6)


@needs_mpi
@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (("--rate", "1e30"), 1, "not finite. It began in"),
        pytest.param(("--heads", "3"), 2, "do not divide", marks=pytest.mark.slow),
    ],
)
def test_one_rank_reports_a_failure(text, options, status, message):
    with started(text, *options, ranks=2) as job:
        _, said = job.communicate(timeout=120)
    assert (job.returncode, said.count(message), said.count("Traceback")) == (status, 1, 0), said


@needs_mpi
def test_ranks_that_a_script_starts_divide_the_cores_for_the_run(text):
    script = """
import sys
from tensorproof.backends import get_threads
from tensorproof.models import train
before, during = get_threads(), set()
sizes = dict(layers=1, width=16, heads=2, context=8, steps=2, plot=False, device="cpu")
result = train(sys.argv[1], out="out", progress=lambda _: during.add(get_threads()), **sizes)
assert get_threads() == before
if result.rank == 0:
    print(during == {max(1, before // 2)})
"""
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", script, text]
    done = subprocess.run(command, cwd=text.parent, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
