import random
import sys
import threading

import numpy as np
import pytest
from captures import counted

import tensorproof as tp
from tensorproof.backends import placement
from tensorproof.kernels.capturing.function import MOST_RECORDINGS


def noise(shape, device, seed=0, dtype=tp.float32):
    return tp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype, device)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype is b.dtype and a.numpy().tobytes() == b.numpy().tobytes()


def test_replays_give_the_bits_of_plain_calls(device):
    weight = noise((24, 16), device, 9)

    def layer(x):
        wide = tp.gelu(tp.rms_norm(x) @ weight.T)
        values, indices = tp.topk(wide, 3)
        return {"both": (values, indices), "view": tp.softmax(wide)[::-1, 2::3].T, "width": 24}

    step, runs = counted(layer)
    results = [step(noise((5, 16), device, seed)) for seed in range(4)]
    assert len(runs) == 1
    # Compared only now, since a later replay must not reuse an earlier result's memory.
    for seed, got in enumerate(results):
        expected = layer(noise((5, 16), device, seed))
        assert all(map(same_bits, got["both"], expected["both"]))
        assert same_bits(got["view"], expected["view"])
        assert got["width"] == 24


STEPS = [
    lambda a, b: a + b,
    lambda a, b: tp.tanh(a) * 0.5,
    lambda a, b: a @ b / 8,
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: tp.broadcast_to(a[3], (8, 8)),
    lambda a, b: tp.concat([a[:, 5:], b[:, 1:6]], 1),
    lambda a, b: tp.slice_update(a, b[2:4], 5),
    lambda a, b: tp.reshape(tp.reshape(a, (64,))[::-1], (8, 8)),
    lambda a, b: tp.layer_norm(a, b[0]),
    lambda a, b: tp.index_select(a, tp.argsort(b[1])),
    lambda a, b: tp.cast(tp.cast(a, tp.bfloat16), tp.float32),
    lambda a, b: tp.zeros((8, 8), device=a.device) + tp.sum(b, axis=0),
]


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("seed", range(40))
def test_random_programs_replay_exactly(device, seed):
    def program(state, x, y):
        chooser, values = random.Random(seed), [x, y]
        for _ in range(25):
            a, b = chooser.choice(values), chooser.choice(values)
            match chooser.randrange(8):
                case 0:
                    state.write(a[:3], chooser.randrange(6))
                case 1:
                    values.append(state.value - a)
                case _:
                    values.append(chooser.choice(STEPS)(a, b))
        return chooser.sample(values, 4)

    plain, recorded = (tp.Variable(noise((8, 8), device)) for _ in range(2))
    step, runs = counted(lambda x, y: program(recorded, x, y))
    for call in range(3):
        x, y = noise((8, 8), device, call + 1), noise((8, 16), device, call + 5)[:, 1::2]
        assert all(map(same_bits, step(x, y), program(plain, x, y)))
        assert same_bits(recorded.value, plain.value)
    assert len(runs) == 1


def test_a_replay_on_the_cpu_calls_no_python_between_its_ops():
    def calls_in_a_replay(depth):
        def chain(x):
            for _ in range(depth):
                x = tp.softmax(x @ x.T)[:, ::-1] + 1
            return x

        step, x, calls = tp.capture(chain), noise((4, 4), "cpu"), []
        step(x), step(x)
        sys.setprofile(lambda *event: calls.append(event))
        try:
            step(x)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_in_a_replay(50) == calls_in_a_replay(2)


def test_variables_carry_state_from_replay_to_replay(device):
    log = tp.Variable(tp.zeros((4, 2), device=device))
    at = tp.Variable(tp.zeros((), tp.int64, device))

    @tp.capture
    def append(row):
        log.write(row, at.value)
        at.assign(at.value + 1)
        return tp.sum(log.value)

    rows = [tp.full((1, 2), n, tp.float32, device) for n in (1, 2, 3, 4, 5)]
    assert [append(row).item() for row in rows[:3]] == [2, 6, 12]
    before = log.value
    at.assign(tp.zeros((), tp.int64, device))
    assert append(rows[3]).item() == 18
    assert log.value[:, 0].tolist() == [4, 2, 3, 0]
    with pytest.raises(RuntimeError, match="written since"):
        before.tolist()


@pytest.mark.parametrize("use", ["plain", "keeps the old", "returns the new", "swaps", "turns"])
def test_an_adamw_step_replays_exactly_whatever_is_done_with_its_results(use):
    def run(wrap):
        weight, first, second, old = (tp.Variable(noise((9, 9), "cpu", n) ** 2) for n in range(4))

        def step(gradient):
            moved = list(tp.adamw(weight.value, gradient, first.value, second.value, 0.1, 3))
            if use == "keeps the old":
                old.assign(weight.value)
            elif use == "swaps":
                moved[:2] = moved[1], moved[0]
            elif use == "turns":
                moved[0] = moved[0].T
            for variable, value in zip((weight, first, second), moved, strict=True):
                variable.assign(value)
            return moved[0] if use == "returns the new" else gradient

        step = wrap(step)
        returned = [step(noise((9, 9), "cpu", seed)) for seed in range(4)]
        return [*returned, *(variable.value for variable in (weight, first, second, old))]

    assert all(map(same_bits, run(tp.capture), run(lambda step: step)))


def test_a_returned_view_of_a_variable_expires_with_the_next_write(device):
    total = tp.Variable(tp.zeros(3, device=device))

    @tp.capture
    def add(x):
        total.assign(total.value + x)
        return total.value[1:]

    for count in (1, 2, 3):
        view = add(tp.ones(3, device=device))
        assert view.tolist() == [count, count]
    add(tp.ones(3, device=device))
    with pytest.raises(RuntimeError, match="written since"):
        view.tolist()


def test_an_argument_that_its_own_call_outdates_is_refused_as_without_capture(device):
    state = tp.Variable(tp.ones(3, device=device))

    @tp.capture
    def step(x):
        state.assign(state.value * 2)
        return x + 1

    for _ in range(2):
        step(tp.ones(3, device=device))
    with pytest.raises(RuntimeError, match="written since"):
        step(state.value)


def test_a_bad_index_in_a_replay_names_its_op_and_leaves_the_function_usable(device):
    table = noise((5, 3), device)

    @tp.capture
    def loss(ids, targets):
        return tp.cross_entropy(tp.index_select(table, ids), targets)

    def run(ids, targets):
        return loss(tp.asarray(ids, device=device), tp.asarray(targets, device=device)).tolist()

    first = run([0, 4], [1, 2])
    with pytest.raises(IndexError, match="index_select: 5 in `index`"):
        run([0, 5], [1, 2])
    with pytest.raises(IndexError, match="cross_entropy: 3 in `targets`"):
        run([0, 4], [1, 3])
    assert run([0, 4], [1, 2]) == first


def test_each_new_form_records_again_within_a_bounded_cache():
    step, runs = counted(lambda x, factor=1: x * factor)
    square = noise((2, 2), "cpu")
    for _ in range(2):
        step(square), step(square.T), step(tp.cast(square, tp.float16)), step(square, factor=2)
        assert np.signbit(step(tp.ones(1), factor=-0.0).item())
        assert not np.signbit(step(tp.ones(1), factor=0.0).item())
    assert len(runs) == 6
    for length in range(2, MOST_RECORDINGS + 2):
        step(tp.ones(length))
    runs.clear()
    step(tp.ones(2)), step(square)
    assert len(runs) == 1


def test_one_tensor_passed_twice_is_not_taken_for_one_argument(device):
    x, y = noise(3, device, 1), noise(3, device, 2)
    step = tp.capture(lambda a, b: a - b + x)
    step(x, x)
    assert same_bits(step(y, x), y - x + x)


def test_empty_tensors_replay(device):
    step = tp.capture(lambda x: tp.sum(x, axis=0) + 1)
    assert [step(tp.zeros((0, 2), device=device)).tolist() for _ in range(3)] == [[1, 1]] * 3


@pytest.mark.parametrize("read", [tp.Tensor.item, tp.Tensor.numpy, bool, float, np.from_dlpack])
def test_reading_a_value_while_recording_is_an_error(read):
    with pytest.raises(RuntimeError, match="a captured function cannot read a value"):
        tp.capture(lambda x: read(tp.sum(x)))(tp.ones(2))


def test_what_cannot_be_recorded_is_refused_by_name():
    with pytest.raises(RuntimeError, match="make it before the first call"):
        tp.capture(lambda x: tp.Variable(x).value)(tp.ones(2))
    with pytest.raises(TypeError, match="an argument holds a ndarray"):
        tp.capture(lambda x: x)(np.ones(2))
    with pytest.raises(TypeError, match="and no set"):
        tp.capture(lambda x: {1})(tp.ones(2))
    with pytest.raises(TypeError, match="must be a function"):
        tp.capture(3)


def test_gradients_work_inside_and_around_a_captured_function(device):
    def loss(w, x):
        return tp.sum(tp.tanh(x @ w))

    inside, around = tp.capture(tp.value_and_grad(loss)), tp.value_and_grad(tp.capture(loss))
    for seed in range(3):
        w, x = noise((4, 3), device, seed), noise((2, 4), device, seed + 7)
        expected = tp.value_and_grad(loss)(w, x)[1].numpy()
        for way in (inside, around):
            np.testing.assert_allclose(way(w, x)[1].numpy(), expected, atol=1e-6)


def test_a_captured_function_can_call_another():
    inner = tp.capture(lambda x: x * 2)
    outer = tp.capture(lambda x: inner(x) + inner(x + 1))
    assert [outer(tp.full((), n, tp.int32)).item() for n in range(3)] == [2, 6, 10]


def test_threads_can_replay_one_function_at_once():
    step = tp.capture(lambda x: tp.softmax(x @ x) @ x)
    inputs = [noise((96, 96), "cpu", seed) for seed in range(3)]
    expected, agreed = [step(x) for x in inputs], []

    def work(x, right):
        agreed.extend(same_bits(step(x), right) for _ in range(30))

    threads = [
        threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 90


@pytest.mark.parametrize("seed", range(10))
def test_planned_buffers_overlap_only_when_their_lives_do_not(seed):
    chooser = random.Random(seed)
    firsts = [chooser.randrange(60) for _ in range(80)]
    lives = [
        placement.LiveRange(at, at + chooser.randrange(4), chooser.randint(1, 999)) for at in firsts
    ]
    offsets, total = placement.pack(enumerate(lives), 64)
    for i, a in enumerate(lives):
        assert offsets[i] % 64 == 0
        assert offsets[i] + a.nbytes <= total
        for j, b in enumerate(lives[:i]):
            if a.first <= b.last and b.first <= a.last:
                assert offsets[i] + a.nbytes <= offsets[j] or offsets[j] + b.nbytes <= offsets[i]
    assert total < sum(life.nbytes for life in lives) / 3
