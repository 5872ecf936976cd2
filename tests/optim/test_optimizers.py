"""The optimizers against PyTorch's, from the same gradients."""

import inspect

import numpy as np
import pytest
import torch
from modules import assert_close, assert_same, differ, mlp, noise, to_torch

import tensorproof as tp
from tensorproof import nn, optim

SHAPES = {"wide": (3, 5), "tall": (6, 2), "square": (4, 4)}
CASES = [
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.3}),
    ("SGD", {"lr": 0.05, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Muon", {"lr": 0.05}),
    ("Muon", {"lr": 0.05, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}),
]
EACH_KIND = [CASES[1], CASES[3], CASES[5]]


def matrices(dtype="float32"):
    module = nn.Module()
    for name, shape in SHAPES.items():
        setattr(module, name, nn.Parameter(noise(*shape, dtype=dtype)))
    return module


def gradients(step, dtype="float32"):
    return {name: noise(*shape, seed=step + 1, dtype=dtype) for name, shape in SHAPES.items()}


def groups(parameters):
    wide, tall, square = parameters
    return [{"params": [wide, tall]}, {"params": [square], "lr": 0.02, "weight_decay": 0.0}]


@pytest.fixture
def wide_muon(monkeypatch):
    """PyTorch's Muon iterates in bfloat16, whose error would hide one of ours."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


@pytest.mark.usefixtures("wide_muon")
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_many_steps_with_groups_and_freezing_follow_pytorch(kind, options, device):
    module = matrices()
    twins = {name: torch.nn.Parameter(x) for name, x in to_torch(module.state_dict()).items()}
    module.tall.requires_grad = False
    ours = getattr(optim, kind)(module, params=groups(module.parameters()), **options)
    theirs = getattr(torch.optim, kind)(groups(twins.values()), **options)
    start = module.state_dict()

    for step in range(20):
        module.tall.requires_grad, module.wide.requires_grad = step >= 4, not 8 <= step < 12
        if step == 14:
            for optimizer in (ours, theirs):
                optimizer.param_groups[0]["lr"] = 0.01
        ours.update(gradients(step))
        for name, gradient in to_torch(gradients(step)).items():
            twins[name].grad = gradient if getattr(module, name).requires_grad else None
        theirs.step()

    assert differ(module.state_dict(), start)
    assert_close(module.state_dict(), twins)
    for name, twin in twins.items():
        for slot, x in theirs.state[twin].items():
            assert_close(ours.state_dict()[f"{name}.{slot}"].astype("f32"), x)


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "Muon"])
def test_options_have_pytorchs_names_defaults_and_places(kind):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(lib, kind)).parameters.values()]
        for lib in (optim, torch.optim)
    )

    assert ours[1:-1] == theirs[1 : len(ours) - 1]


@pytest.mark.parametrize(("kind", "options"), EACH_KIND)
def test_a_resumed_run_gives_the_same_bits(kind, options, device, tmp_path):
    def start():
        module, rate = matrices(), optim.linear_schedule(0.1, 8, warmup=2)
        return module, getattr(optim, kind)(module, **options | {"lr": rate})

    def run(optimizer, steps):
        for step in steps:
            optimizer.update({n: g for n, g in gradients(step).items() if n != "tall" or step > 1})

    (first, optimizer), (second, resumed) = start(), start()
    run(optimizer, range(4))
    saved = first.state_dict(), optimizer.state_dict()
    run(optimizer, range(4, 7))

    tp.save(tmp_path / "run", saved)
    for owner, state in zip((second, resumed), tp.load(tmp_path / "run"), strict=True):
        owner.load_state_dict(state)
    run(resumed, range(4, 7))

    assert_same(second.state_dict(), first.state_dict())
    assert_same(resumed.state_dict(), optimizer.state_dict())


def test_a_state_dict_must_fit_but_need_not_hold_what_is_frozen():
    module = matrices()
    whole = optim.AdamW(module)
    state = optim.AdamW(module, params=[module.wide]).state_dict()

    with pytest.raises(ValueError, match=r"6 missing \(tall.step"):
        whole.load_state_dict(state)
    with pytest.raises(ValueError, match=r"does not fit this SGD: .*unexpected \(wide.exp_avg"):
        optim.SGD(module).load_state_dict(state)
    module.freeze().wide.requires_grad_()
    whole.load_state_dict(state)
    assert_same(whole.state_dict(), state)


@pytest.mark.parametrize(("kind", "options"), EACH_KIND)
def test_scale_multiplies_the_gradients_and_skip_changes_nothing(kind, options):
    modules = matrices(), matrices()
    plain, other = (getattr(optim, kind)(module, **options) for module in modules)

    for step in range(3):
        plain.update(tp.tree.map(lambda g: g * 0.25, gradients(step)))
        other.update(tp.tree.map(lambda g: g * np.nan, gradients(step)), skip=tp.asarray(True))
        other.update(gradients(step), scale=0.25, skip=tp.asarray(False))

    assert_close(*(module.state_dict() for module in modules))
    assert_close(other.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("kind", "options"), EACH_KIND)
def test_the_state_follows_a_move_and_stays_wide(kind, options):
    modules = matrices(), matrices()
    staying, moving = (getattr(optim, kind)(module, **options) for module in modules)

    for step, place in enumerate([("cpu", "f32"), ("numpy", "f64"), ("cpu", "f32")]):
        staying.update(gradients(step))
        modules[1].to(*place)
        with tp.default_device(place[0]):
            moving.update(gradients(step))

    assert_close(*(module.state_dict() for module in modules))
    modules[1].to("bf16")
    moving.update(gradients(3, "bf16"))
    assert {x.dtype.name for x in moving.state_dict().values()} == {"int64", "float32"}


def test_two_optimizers_share_one_dict_of_gradients():
    model = mlp()
    before = model.state_dict()
    chosen = {name: p for name, p in model.named_parameters() if p.ndim == 2}
    grads = tp.tree.map(tp.ones_like, before)

    optim.Muon(model, params=chosen).update(grads)

    assert [name for name, x in model.state_dict().items() if differ(x, before[name])] == [*chosen]


def test_an_option_is_read_and_set_on_the_optimizer_too():
    module = matrices()
    optimizer = optim.AdamW(module, lr=0.1, params=groups(module.parameters()))
    assert (optimizer.lr, optimizer.weight_decay) == (0.1, 0.01)

    optimizer.weight_decay, optimizer.lr = 0.5, 0.3

    assert [(g["lr"], g.weight_decay) for g in optimizer.param_groups] == [(0.3, 0.5)] * 2
    with pytest.raises(AttributeError, match="is `lr`"):
        optimizer.learning_rate = 0.1
    with pytest.raises(KeyError, match="no option 'decay', only lr, betas"):
        optimizer.param_groups[0]["decay"] = 0.1


def test_a_subclass_needs_only_a_rule_and_takes_a_dict_of_variables():
    class Sign(optim.Optimizer):
        def __init__(self, model, lr):
            super().__init__(model, None, lr=lr)

        def slots(self, name, parameter, group):
            return ("total",)

        def rule(self, parameter, gradient, state, group, update):
            total = state["total"] + gradient
            return parameter - update.lr * tp.sign(total), total

    weight = tp.Variable(tp.zeros(2))
    step = tp.capture(Sign({"w": weight}, 0.5).update)

    for gradient in ([3.0, -1.0], [-1.0, 2.0], [-1.0, 2.0]):
        step({"w": tp.asarray(gradient)})

    assert weight.tolist() == [-1.5, -0.5]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda m: optim.AdamW(m, lr=-1), "`lr`"),
        (lambda m: optim.AdamW(m, betas=(0.9, 1)), "`betas` must be two numbers below 1"),
        (lambda m: optim.SGD(m, nesterov=True), "needs a momentum"),
        (lambda m: optim.Muon(mlp()), r"only matrices, and 0.bias is \[6\]"),
        (lambda m: optim.SGD(m, params=mlp().parameters()), "parameters of the model"),
        (lambda m: optim.SGD(m, params=[{"params": m.wide}] * 2), "in two groups"),
        (lambda m: optim.SGD(m, params=[{"params": m.wide, "rate": 1}]), "no option 'rate'"),
        (lambda m: optim.SGD(m, params=[]), "is empty"),
        (lambda m: optim.SGD(m).update({"other": noise(1)}), "no parameter 'other'"),
        (lambda m: optim.SGD(m).update(gradients(0) | {"square": noise(4)}), "`square`"),
        (lambda m: optim.SGD(m).update([]), "a dict of gradients"),
        (lambda m: optim.SGD(m).update({}), "none of the gradients"),
        (lambda m: optim.SGD(m).update(gradients(0), skip=tp.asarray(1)), "0-d bool"),
        (lambda m: optim.SGD(m).update(gradients(0), scale=noise(1, 1)), "`scale`"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, words):
    module = matrices()

    with pytest.raises((TypeError, ValueError), match=words):
        mistake(module)

    assert_same(module.state_dict(), matrices().state_dict())


def test_a_variable_that_a_dict_holds_twice_takes_one_step_and_an_integer_has_no_state():
    tied = tp.Variable(tp.ones(()))
    weights = {"embed": tied, "head": tied}
    optimizer = optim.SGD(weights | {"seen": tp.Variable(tp.asarray(0))}, lr=0.25, momentum=0.5)

    optimizer.update(tp.value_and_grad(lambda w: w["embed"] + w["head"])(weights)[1])

    assert tied.item() == 0.5
    state = optimizer.state_dict()
    assert list(state) == ["updates", "embed.step", "embed.momentum_buffer"]
    optimizer.load_state_dict(state)


def test_what_is_no_state_dict_is_named():
    for owner in (optim.SGD(matrices()), optim.GradScaler()):
        with pytest.raises(TypeError, match="load_state_dict: needs a dict of tensors, got str"):
            owner.load_state_dict("run.safetensors")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["AdamW", "SGD", "Muon"])
def test_small_updates_add_up_in_a_16_bit_parameter_as_in_float32(kind, dtype, device):
    narrow, wide = matrices(dtype), matrices(dtype).to("float32")
    optimizers = [getattr(optim, kind)(module, lr=1e-4) for module in (narrow, wide)]
    grads, start = gradients(0, dtype), narrow.state_dict()
    updates = [tp.capture(optimizer.update) for optimizer in optimizers]
    for step in range(40):
        if step == 10:  # A write from outside wins over the master weight.
            for module in (narrow, wide):
                module.tall.assign(tp.ones_like(module.tall))
        if step == 20:
            optimizers[0].load_state_dict(optimizers[0].state_dict())
        for update in updates:
            update(grads)

    assert_same(narrow.state_dict(), {n: x.astype(dtype) for n, x in wide.state_dict().items()})
    assert differ(narrow.wide.value, start["wide"])
    states = [optimizer.state_dict() for optimizer in optimizers]
    for optimizer, others in zip(optimizers, reversed(states), strict=True):
        optimizer.load_state_dict(others)
    assert [set(optimizer.state_dict()) for optimizer in optimizers] == list(map(set, states))
