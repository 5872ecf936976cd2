"""A whole training step is replayed, and gives what the plain calls give."""

import pytest
from captures import counted
from modules import Tiny, assert_close, assert_same, mlp, noise, some_ids, whole_step

import tensorproof as tp
from tensorproof import nn, optim


def test_a_whole_step_is_recorded_once_and_gives_the_plain_results(device):
    histories = []
    for is_captured in (False, True):
        *owners, plain = whole_step()
        step, runs = counted(plain)
        batches = [noise(8, 4) * (1e30 if n == 3 else 1) for n in range(8)]
        results = [(step if is_captured else plain)(x) for x in batches]
        assert [updated.item() for *_, updated in results] == [n != 3 for n in range(8)]
        histories.append([results[:3], results[4:], [owner.state_dict() for owner in owners]])

    assert len(runs) == 1
    assert_close(*histories, 1e-5 if device == "mlx-cpu" else 0)


def test_each_replay_has_a_fresh_mask_and_the_next_rate(device):
    nn.seed(0)
    model = nn.Module()
    model.weight, model.drop = nn.Parameter(tp.zeros(64)), nn.Dropout(0.5)
    optimizer = optim.SGD(model, lr=lambda step: 2**-step)
    with_gradients = nn.value_and_grad(model, lambda: -model.drop(model.weight).sum())
    step, runs = counted(lambda: optimizer.update(with_gradients()[1]))
    masks = set()

    for n in range(5):
        nn.init.zeros_(model.weight)
        step()
        assert model.weight.max().item() == pytest.approx(2 * 2**-n)
        masks.add(tuple((model.weight > 0).tolist()))

    assert (len(masks), len(runs)) == (5, 1)


def _restart(model, optimizer):
    model.load_state_dict(mlp(seed=1).state_dict())
    optimizer.load_state_dict(optim.AdamW(mlp()).state_dict())


CHANGES = {
    # Each with the number of recordings that it may cost.
    "lr": (lambda _, optimizer: setattr(optimizer, "lr", 0.5), 0),
    "weights": (lambda model, _: model.load_state_dict(mlp(seed=1).state_dict()), 0),
    "schedule": (lambda _, optimizer: setattr(optimizer, "lr", optim.linear_schedule(1, 9)), 1),
    "decay": (lambda _, optimizer: optimizer.param_groups[0].__setitem__("weight_decay", 2), 1),
    "betas": (lambda _, optimizer: setattr(optimizer, "betas", (0.1, 0.2)), 1),
    "dropout": (lambda model, _: setattr(model[2], "p", 0.75), 1),
    "eval": (lambda model, _: model.eval(), 1),
    "restart": (_restart, 1),
    "freeze": (lambda model, _: model[0].freeze(), 2),
    "layer": (lambda model, _: model.__setitem__(3, nn.Linear(6, 2)), 2),
    "lora": (lambda model, _: nn.add_lora(model, 2), 2),
    "dtype": (lambda model, _: model.to("bf16"), 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_takes_effect(name):
    change, cost = CHANGES[name]

    def run(wrap):
        model, x = mlp(0.25), noise(8, 4)
        optimizer = optim.AdamW(model, lr=0.1)
        with_gradients = nn.value_and_grad(model, lambda x: (model(x) ** 2).mean())
        step, runs = wrap(lambda x: optimizer.update(with_gradients(x)[1]))
        for n in range(8):
            if n == 3:
                change(model, optimizer)
            step(x)
        return [model.state_dict(), optimizer.state_dict()], runs

    state, runs = run(counted)

    assert_same(state, run(lambda fn: (fn, None))[0])
    assert len(runs) == 1 + cost


def test_what_an_ordinary_loop_does_between_steps_costs_no_recording(tmp_path):
    model, ids = Tiny(dropout=0.1, layers=2), some_ids(2, 6)
    model.layers[1] = tp.checkpoint(model.layers[1])
    nn.mixed_precision(model, "bf16")
    matrices = [p for p in model.parameters() if p.ndim == 2]
    muon = optim.Muon(model, params=matrices)
    adamw = optim.AdamW(model, params=[p for p in model.parameters() if p.ndim < 2])
    # In two parts, as with accumulation over several batches.
    backward, backward_runs = counted(nn.value_and_grad(model, model.loss))
    update, update_runs = counted(lambda grads: (muon.update(grads), adamw.update(grads)))
    evaluate, evaluate_runs = counted(model.loss)
    losses = []

    for n in range(6):
        model.train()
        for group in (*muon.param_groups, *adamw.param_groups):
            group["lr"], group["weight_decay"] = 0.05 / (n + 1), float("0.1")
        update(tp.tree.map(tp.add, backward(ids)[1], backward(ids)[1]))
        model.eval()
        losses.append(evaluate(ids).item())
        tp.save(tmp_path / "run", [model.state_dict(), adamw.state_dict(), adamw.lr, repr(model)])
        model(some_ids(1, n + 1))

    assert (len(backward_runs), len(update_runs), len(evaluate_runs)) == (1, 1, 1)
    assert losses == sorted(losses, reverse=True)


def test_a_step_follows_its_model_to_another_device():
    histories = []
    for other in ("cpu", "numpy"):
        model, _, _, plain = whole_step()
        step, runs = counted(plain)
        for device in ["cpu"] * 2 + [other] * 4:
            model.to(device)
            step(noise(8, 4).to(device))
        histories.append(model.state_dict())

    assert len(runs) == 3
    assert_close(*histories, 1e-5)


def test_a_rate_that_is_a_variable_is_read_on_each_update():
    weight, rate = tp.Variable(tp.zeros(())), tp.Variable(tp.ones(()))
    step, runs = counted(optim.SGD({"w": weight}, rate).update)

    for _ in range(3):
        rate *= 10
        step({"w": tp.asarray(-1.0)})

    assert (weight.item(), len(runs)) == (1110, 1)


def test_a_schedule_that_branches_in_python_is_told_what_to_use():
    optimizer = optim.SGD({"w": tp.Variable(tp.zeros(()))}, lambda step: 1 if step < 9 else 0)

    with pytest.raises(RuntimeError, match=r"choose with tp\.where"):
        tp.capture(optimizer.update)({"w": tp.ones(())})
