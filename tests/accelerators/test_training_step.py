"""A step of `nn` and `optim`, through a CUDA graph and Metal's replay."""

import runpy
from pathlib import Path

import pytest
from captures import counted
from modules import assert_close, noise, whole_step

import tensorproof as tp
from tensorproof import nn


def history(device):
    with tp.default_device(device):
        *owners, plain = whole_step()
        batches = [noise(8, 4) * (1e30 if n == 2 else 1) for n in range(5)]
    step, runs = counted(plain)
    results = [step(x) for x in batches]
    assert len(runs) == 1
    return [results[:2], results[2][2], results[3:], [owner.state_dict() for owner in owners]]


def test_dropout_schedule_clipping_and_scaler_are_replayed_as_on_cpu(device, monkeypatch):
    # Each device must take the whole step itself, and not kernel by kernel.
    monkeypatch.delattr("tensorproof.kernels.capturing.function.step_by_step")

    assert_close(history(device), history("cpu"), 1e-5)


@pytest.mark.parametrize("device", ["guarded-metal"], indirect=True)
def test_the_example_trains_and_writes_as_on_cpu(device, monkeypatch):
    monkeypatch.delattr("tensorproof.kernels.capturing.function.step_by_step")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_gpt.py"))

    def run(device):
        with tp.default_device(device):
            nn.seed(0)
            model = example["GPT"](context=8, width=16, layers=1)
            return list(example["train"](model, b"abcdefghijk", 3)), example["write"](
                model, b"abcd"
            )

    (losses, text), wanted = run(device), run("cpu")

    assert (pytest.approx(losses, rel=1e-5), text) == wanted
