"""A step of `nn` and `optim`, through a CUDA graph and Metal's replay."""

from captures import counted
from modules import assert_close, noise, whole_step

import tensorproof as tp


def history(device):
    with tp.default_device(device):
        *owners, plain = whole_step()
        batches = [noise(8, 4) * (1e30 if n == 2 else 1) for n in range(5)]
    step, runs = counted(plain)
    results = [step(x) for x in batches]
    assert len(runs) == 1
    return [results[:2], results[2][2], results[3:], [owner.state_dict() for owner in owners]]


def test_dropout_schedule_clipping_and_scaler_are_replayed_as_on_cpu(device):
    assert_close(history(device), history("cpu"), 1e-5)
