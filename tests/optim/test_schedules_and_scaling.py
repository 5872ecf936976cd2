"""Schedules, clipping and loss scaling."""

import math

import numpy as np
import pytest
import torch
from modules import assert_close, assert_same, mlp, noise, to_torch
from torch.optim import lr_scheduler

import tensorproof as tp
from tensorproof import nn, optim


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("kind", ["cosine", "linear"])
def test_a_schedule_gives_pytorchs_rates_on_the_host_and_in_an_update(kind, warmup, device):
    theirs, span = torch.optim.SGD([torch.zeros(1)], lr=0.5), 12 - warmup
    fall = (
        lr_scheduler.CosineAnnealingLR(theirs, span, 0.05)
        if kind == "cosine"
        else lr_scheduler.LinearLR(theirs, 1, 0.1, span)
    )
    wanted = [0.5 * (step + 1) / (warmup + 1) for step in range(warmup)]
    for _ in range(span):
        wanted += fall.get_last_lr()
        fall.step()
    wanted += [0.05] * 3
    schedule = getattr(optim, f"{kind}_schedule")(0.5, 12, warmup, final=0.05)
    weight, announced, taken = tp.Variable(tp.zeros(())), [], []
    optimizer = optim.SGD({"w": weight}, lr=schedule)

    for _ in wanted:
        announced.append(optimizer.lr)
        weight.assign(tp.zeros(()))
        optimizer.update({"w": tp.asarray(-1.0)})
        taken.append(weight.item())

    for rates in (taken, announced, [schedule(step) for step in range(15)]):
        assert rates == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_is_pytorchs(max_norm, device):
    grads = {"a": noise(3, 4).T, "b": noise(), "none": noise(0)}
    twins = {name: torch.zeros(g.shape) for name, g in grads.items()}
    for name, gradient in to_torch(grads).items():
        twins[name].grad = gradient
    norm = torch.nn.utils.clip_grad_norm_(twins.values(), max_norm)

    clipped = optim.clip_grad_norm(grads, max_norm)

    assert_close(clipped, ({name: x.grad for name, x in twins.items()}, norm))
    assert_close(optim.global_norm(grads), norm)
    assert_same(optim.clip_grad_value(grads, 0.5)["a"], grads["a"].numpy().clip(-0.5, 0.5))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("f32", 1e-30), ("f32", 1e25), ("f32", 8e37), ("f16", 1e4), ("bf16", 1e30), ("f64", 1e300)],
)
def test_clipping_holds_where_the_squares_would_overflow_or_vanish(dtype, size, device):
    grads = [tp.asarray([3 * size, 0], dtype), tp.asarray([-4 * size], dtype)]
    tolerance = 1e-2 if "16" in dtype else 1e-6

    (first, second), norm = optim.clip_grad_norm(grads, 1.0)

    unit = min(size, 0.2)
    assert first.dtype == dtype
    assert first.tolist() + second.tolist() == pytest.approx([3 * unit, 0, -4 * unit], tolerance, 0)
    assert norm.item() == pytest.approx(math.inf if size == 8e37 else 5 * size, tolerance, 0)


def test_clipping_keeps_zeros_and_hides_no_overflow(device):
    assert_same(optim.clip_grad_norm([tp.zeros(2)], 1.0), ([tp.zeros(2)], tp.zeros(())))
    for bad in (np.inf, np.nan):
        (clipped,), norm = optim.clip_grad_norm([tp.asarray([1.0, bad])], 1.0)
        assert (math.isfinite(norm.item()), math.isfinite(clipped[1].item())) == (False, False)


def test_the_scaler_skips_and_adapts_as_pytorchs(device):
    nn.seed(0)
    model, twin = nn.Linear(4, 2), torch.nn.Linear(4, 2)
    twin.load_state_dict(to_torch(model.state_dict()))
    options = {"init_scale": 1024.0, "growth_interval": 3}
    scaler, their_scaler = optim.GradScaler(**options), torch.amp.GradScaler("cpu", **options)
    optimizer, theirs = optim.AdamW(model, lr=0.1), torch.optim.AdamW(twin.parameters(), lr=0.1)
    with_gradients = scaler.value_and_grad(model, lambda x: model(x).sum())

    for step in range(12):
        # Such a gradient overflows only once it is scaled.
        x = noise(3, 4, seed=step) * (1e37 if step in (1, 6, 7) else 1)
        loss, grads = with_gradients(x)
        has_updated = scaler.step(optimizer, optim.clip_grad_value(grads, 2.0))
        theirs.zero_grad()
        their_scaler.scale(their_loss := twin(to_torch(x)).sum()).backward()
        their_scaler.unscale_(theirs)
        torch.nn.utils.clip_grad_value_(twin.parameters(), 2.0)
        their_scaler.step(theirs)
        their_scaler.update()

        assert has_updated.item() == (step not in (1, 6, 7))
        assert scaler.get_scale() == their_scaler.get_scale()
        assert_close(loss, their_loss, 1e-4)
    assert_close(model.state_dict(), twin.state_dict())
    resumed = optim.GradScaler()
    resumed.load_state_dict(scaler.state_dict())
    assert tp.tree.map(float, resumed.state_dict()) == {"scale": 512, "sound_steps": 1}


def test_scaling_saves_gradients_that_float16_would_lose():
    model, x = mlp(), noise(3, 4)

    def gradient(owner):
        return owner.value_and_grad(model, lambda: model(x).sum() * 1e-8)()[1]["0.weight"]

    exact = gradient(nn)
    nn.mixed_precision(model, "f16")

    assert not gradient(nn).any()
    assert_close(gradient(optim.GradScaler()), exact, 3e-3)
    model, x = model.to("f16"), x.astype("f16")
    with pytest.raises(TypeError, match="keep the parameters in float32"):
        gradient(optim.GradScaler())


def test_an_infinite_max_norm_only_measures():
    grads, norm = optim.clip_grad_norm({"w": tp.asarray([3.0, 4.0])}, math.inf)

    assert (grads["w"].tolist(), norm.item()) == ([3, 4], 5)
