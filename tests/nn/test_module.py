"""A module as a tree: names, modes, moves and state dicts."""

import copy
import pickle
from collections import deque

import pytest
from modules import Tiny, assert_close, assert_same, differ, mlp, noise, some_ids

import tensorproof as tp
from tensorproof import nn, optim
from tensorproof.nn.dropout import rekey
from tensorproof.nn.module import in_mode


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(tp.ones(2))
        self.parts = {"a": [nn.Linear(2, 2, False), (nn.RMSNorm(2),)], "size": 3}
        self.again = self.parts["a"][0]
        self.seen = nn.Buffer(tp.zeros((), tp.int64))
        self.table = tp.ones(2)


def train_once(model):
    _, grads = nn.value_and_grad(model, model.loss)(some_ids(2, 5))
    optim.SGD(model, lr=0.1).update(grads)


def test_names_lead_through_lists_tuples_and_dicts_and_a_tied_parameter_counts_once():
    module = Mixed()
    names = ["gain", "parts.a.0.weight", "parts.a.1.0.weight"]

    assert [name for name, _ in module.named_parameters()] == names
    assert set(module.state_dict()) == {*names, "again.weight", "seen"}
    assert [buffer.dtype for buffer in module.buffers()] == [tp.int64]
    assert module.num_parameters() == 8
    assert module.get_submodule("again").freeze().num_parameters(only_trainable=True) == 0
    assert list(module.trainable_parameters()) == [names[0], names[2]]


def test_a_submodule_is_replaced_inside_a_tuple():
    module, new = Mixed(), nn.Identity()

    module.set_submodule("parts.a.1.0", new)

    assert module.parts["a"][1] == (new,)
    with pytest.raises(AttributeError, match=r"no submodule 'parts\.b'"):
        module.set_submodule("parts.b", new)


def test_a_sequence_is_indexed_and_sliced():
    model, x = mlp(), noise(2, 4)

    assert_same(model[2:](model[:2](x)), model(x))
    model[-1] = nn.Identity()
    model.append(nn.Linear(6, 1))
    assert (len(model), model(x).shape, "4.bias" in model.state_dict()) == (5, (2, 1), True)


@pytest.mark.parametrize("wrap", [tp.checkpoint, tp.capture])
def test_a_wrapped_submodule_is_still_trained_saved_and_moved(wrap):
    plain, model, ids = Tiny(), Tiny(), some_ids(2, 5)
    model.layers = wrapped = [wrap(layer) for layer in model.layers]
    first = wrapped[0]

    assert_close(*(nn.value_and_grad(m, m.loss)(ids) for m in (model, plain)))
    assert_same(model.to("f64").state_dict(), plain.to("f64").state_dict())
    assert model.layers[0] is first
    with pytest.raises(TypeError, match="would share the parameters of a wrapped submodule"):
        copy.deepcopy(model)


@pytest.mark.parametrize("hide", [set, deque, lambda layers: (layer for layer in layers)])
def test_parameters_cannot_be_put_where_they_would_be_lost(hide):
    with pytest.raises(TypeError, match="use a list, a tuple or a dict"):
        Mixed().layers = hide([nn.Linear(2, 2)])


def test_a_tensor_does_not_take_a_parameters_place_but_fills_a_buffer():
    module = Mixed()

    module.seen = module.seen + 2
    module.seen += 1
    for parameter in module.parameters():
        parameter *= 0

    assert module.state_dict()["seen"].item() == 3
    assert module.gain.tolist() == [0, 0]
    with pytest.raises(TypeError, match=r"use \.gain\.assign\(x\), or set it to nn\.Parameter"):
        module.gain = module.gain * 2


def test_printing_shows_the_tree_and_folds_repeats():
    module = nn.Module()
    module.layers, module.drop = [nn.Linear(2, 3) for _ in range(3)], nn.Dropout(0.1)
    module.itself = module

    assert repr(module).splitlines() == [
        "Module(",
        "  (layers.0-2): 3 x Linear(in_features=2, out_features=3, bias=True)",
        "  (drop): Dropout(p=0.1)",
        "  (itself): ...",
        ")",
    ]


def test_modes_reach_every_submodule():
    model = Tiny()

    assert {module.training for module in model.eval().modules()} == {False}
    assert {module.training for module in model.train().modules()} == {True}


def test_a_tied_weight_gets_the_sum_of_its_gradients(device):
    tied, apart, ids = Tiny(), Tiny(), some_ids(2, 5)
    apart.head.weight = nn.Parameter(apart.embed.weight)

    ours, theirs = (nn.value_and_grad(m, m.loss)(ids)[1] for m in (tied, apart))

    theirs["embed.weight"] += theirs.pop("head.weight")
    assert_close(ours, theirs)


def test_frozen_parameters_get_no_gradient_and_pass_on_the_others():
    model, ids = Tiny(), some_ids(2, 5)
    with_gradients = nn.value_and_grad(model, lambda: (model.loss(ids), "aux"), has_aux=True)
    whole = with_gradients()[1]
    model.layers[0].freeze()

    (_, aux), grads = with_gradients()

    assert aux == "aux"
    assert_same(grads, {"embed.weight": whole["embed.weight"]})
    model.freeze()
    with pytest.raises(ValueError, match="no parameter that is not frozen"):
        with_gradients()


def test_a_state_dict_and_a_copy_outlive_updates(device):
    model = Tiny()
    for _ in range(2):  # before the parameters have memory of their own, and after
        state, twins = model.state_dict(), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        arrays = tp.tree.map(lambda x: x.numpy(), state)

        train_once(model)

        assert differ(model.state_dict(), arrays)
        assert_same([state, *(twin.state_dict() for twin in twins)], [arrays] * 3)
        assert all(twin.head.weight is twin.embed.weight for twin in twins)


def test_training_changes_nothing_that_was_loaded():
    state = tp.tree.map(lambda x: x.numpy(), Tiny(seed=1).state_dict())
    tensors, model = tp.tree.map(lambda x: tp.asarray(x, copy=False), state), Tiny()

    model.load_state_dict(tensors)
    train_once(model)

    assert_same(state, Tiny(seed=1).state_dict())


def test_two_parameters_can_trade_values_in_one_load():
    model = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))
    optim.SGD(model)
    first, second = model.state_dict().values()

    model.load_state_dict({"0.weight": model[1].weight, "1.weight": model[0].weight})

    assert_same(list(model.state_dict().values()), [second, first])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"embed.weight": None, "head.weight": None}, ValueError, r"2 missing \(embed.weight, "),
        ({"other": tp.ones(1)}, ValueError, r"1 unexpected \(other\)"),
        ({"head.weight": tp.ones((16, 24))}, ValueError, r"is \[16, 24\] and not \[24, 16\]"),
        ({"head.weight": tp.ones((24, 16))}, ValueError, "tied in the module, and different"),
        ({"head.weight": tp.ones((24, 16), "i32")}, TypeError, "head.weight is int32"),
        ({"head.weight": tp.full((24, 16), 1e300, "f64")}, ValueError, "holds 1e\\+300"),
        ({"head.weight": "text"}, TypeError, "head.weight is no tensor"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(change, error, words):
    model = Tiny()
    state = {n: x for n, x in (Tiny(seed=1).state_dict() | change).items() if x is not None}

    with pytest.raises(error, match=words):
        model.load_state_dict(state)

    assert_same(model.state_dict(), Tiny().state_dict())


def test_a_loose_load_lists_what_did_not_match():
    module = Mixed()
    state = {"again.weight": tp.ones((2, 2), "bf16"), "seen": tp.asarray(7, "u64"), "x": 0}

    missing, unexpected = module.load_state_dict(state, strict=False)

    assert (missing, unexpected) == (["gain", "parts.a.1.0.weight"], ["x"])
    assert_same([module.again.weight, module.seen], [tp.ones((2, 2)), tp.asarray(7)])


def test_an_integer_that_its_buffer_cannot_hold_is_refused():
    module = nn.Module()
    module.count = nn.Buffer(tp.zeros((), tp.int8))

    with pytest.raises(ValueError, match="count holds 300, which int8 cannot"):
        module.load_state_dict({"count": tp.asarray(300)})


def test_a_module_without_weights_is_filled_by_a_load():
    with nn.without_weights():
        model = Tiny()

    with pytest.raises(RuntimeError, match="made without weights"):
        model(some_ids(1, 3))
    model.load_state_dict(Tiny().state_dict())
    assert_same(model(some_ids(1, 3)), Tiny()(some_ids(1, 3)))


def test_a_move_takes_everything_and_keeps_the_parameters():
    module = Mixed()
    gain = module.gain

    assert module.to("numpy", tp.bfloat16) is module

    assert module.gain is gain
    places = [(x.device, x.dtype.name) for x in (gain, module.table, module.seen)]
    assert places == [("numpy", "bfloat16")] * 2 + [("numpy", "int64")]


def test_a_move_that_would_overflow_changes_nothing():
    model = mlp()
    nn.init.constant_(model[3].bias, 1e6)

    with pytest.raises(ValueError, match=r"3.bias holds 1e\+06, which float16 cannot"):
        model.to("f16")

    assert {p.dtype for p in model.parameters()} == {tp.float32}


@pytest.mark.parametrize(
    ("habit", "remedy"),
    [
        (lambda: nn.ModuleList, "a plain list"),
        (lambda: tp.no_grad(), "outside value_and_grad"),
        (lambda: tp.value_and_grad(tp.sum)(mlp()), "is a module; use nn.value_and_grad"),
        (lambda: nn.functional, "tp.gelu"),
        (lambda: optim.Adam, "AdamW with weight_decay=0"),
        (lambda: mlp().register_buffer, "nn.Buffer"),
        (lambda: mlp().cuda(), r"\.to\(device\)"),
        (lambda: mlp()[0].weight.data, r"\.assign\(x\)"),
        (lambda: noise().backward(), "nn.value_and_grad"),
        (lambda: noise(2).view(1, 2), "x.reshape"),
        (lambda: optim.SGD(mlp()).step(), r"optimizer.update\(grads\)"),
        (lambda: optim.GradScaler().scale(noise()), "scaler.value_and_grad"),
        (lambda: optim.AdamW(mlp().parameters()), "pass the model itself"),
        (lambda: optim.clip_grad_norm(mlp().parameters(), 1), "not the parameters"),
        (lambda: optim.clip_grad_value([*mlp().parameters()], 1), "not the parameters"),
        (lambda: mlp().to(0), "such as 'cuda'"),
    ],
)
def test_a_habit_from_pytorch_is_told_what_to_write(habit, remedy):
    with pytest.raises((AttributeError, TypeError), match=remedy):
        habit()


def test_a_transposed_parameter_is_reversed_in_state_dicts_alone():
    class Conv1D(nn.Linear):
        transposed = ("weight",)

    layer, stored, x = Conv1D(2, 3, False), noise(2, 3), noise(4, 2)

    layer.load_state_dict({"weight": stored})

    assert_close(layer(x), x @ stored)
    assert_same(layer.state_dict(), {"weight": stored})


def test_checked_names_the_module_that_overflows():
    model = Tiny()
    nn.init.constant_(model.layers[0].mlp.up_proj.weight, 3e38)

    with pytest.raises(tp.NumericError) as caught, tp.checked():
        model(some_ids(2, 5))

    assert caught.value.layers == ("layers.0.mlp.up_proj",)


def test_a_passing_mode_gives_each_submodule_its_own_back():
    model = mlp()
    model[2].eval()

    with in_mode(model, training=False):
        assert not any(module.training for module in model.modules())

    assert [module.training for module in model] == [True, True, False, True]


def test_a_key_fixes_the_masks_and_a_seed_of_ours_spares_the_users():
    first, second, x = mlp(0.5), mlp(0.5), noise(8, 4)
    first(x)
    for model in (first, second, mlp()):
        rekey(model, tp.random.key(5))
    assert_same(first(x), second(x))

    nn.seed(0)
    with nn.init.seeded(1):
        ours = nn.Linear(4, 6)
    users = nn.Linear(4, 6)
    assert_same([ours.weight, users.weight], [mlp(seed=1)[0].weight, mlp()[0].weight])


def test_a_submodule_that_overrides_train_keeps_its_part_in_eval_mode():
    class WithFixedEncoder(nn.Module):
        def __init__(self):
            self.encoder, self.drop = nn.Dropout(), nn.Dropout()

        def train(self, mode=True):
            super().train(mode)
            self.encoder.eval()
            return self

    model = nn.Sequential(inner := WithFixedEncoder())
    inner.owner = model

    assert [part.training for part in model.train().modules()] == [True, True, False, True]
    assert not any(part.training for part in model.eval().modules())
    with pytest.raises(TypeError, match="train: `mode`"):
        model.train("eval")


def test_two_parameters_cannot_have_one_name():
    module = nn.Module()
    module.parts = {"a.b": nn.RMSNorm(1), "a": {"b": nn.RMSNorm(1)}}

    for use in (module.state_dict, module.trainable_parameters):
        with pytest.raises(ValueError, match=r"two parameters have the name 'parts\.a\.b\.weight'"):
            use()


def test_a_module_may_have_an_option_that_is_called_transposed():
    layer = nn.Linear(2, 3)
    layer.transposed = True

    assert layer.state_dict()["weight"].shape == (3, 2)


@pytest.mark.parametrize("hold", [tp.asarray, tp.Variable])
def test_a_plain_tensor_that_would_overflow_stops_a_move_before_anything_changes(hold):
    model = nn.Sequential(Mixed())
    model[0].table = hold(tp.full(2, 1e6))

    with pytest.raises(ValueError, match=r"0\.table holds 1e\+06, which float16 cannot"):
        model.to("float16")
    assert model[0].gain.dtype is model[0].table.dtype is tp.float32


@pytest.mark.parametrize("wrap", [lambda layer: layer, tp.checkpoint])
def test_a_loss_from_another_model_is_refused_and_an_unused_parameter_gets_zeros(wrap):
    model = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 1))
    twin = copy.deepcopy(model)

    for differentiate in (nn.value_and_grad, optim.GradScaler().value_and_grad):
        with pytest.raises(ValueError, match="the loss depends on no parameter of this Sequential"):
            differentiate(model, lambda: wrap(twin)(noise(2)).sum())()
        _, grads = differentiate(model, lambda: wrap(model[0])(noise(2)).sum())()
        assert (grads["0.bias"].item(), grads["1.bias"].item()) == (1, 0)
