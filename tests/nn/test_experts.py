"""Layers of experts: against a loop over them, under capture, quantized, and in training."""

import copy
import pickle

import numpy as np
import pytest

import tensorproof as tp
from tensorproof import nn, optim
from tensorproof.conformance.contracts import blocks_cases
from tensorproof.conformance.contracts.block_layouts import LAYOUTS
from tensorproof.kernels.plan import intercept
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.nn.quantizer import quantized


class Mixture(nn.Module):
    def __init__(self):
        self.mixer = nn.Linear(32, 32)
        self.router = nn.Linear(32, 5)
        self.experts = nn.GatedExperts(5, 32, 16, bias=True)

    def forward(self, x):
        x = self.mixer(x)
        return self.experts(x, nn.route(self.router(x), 2))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def by_a_loop(module, x):
    own = {name: p.value.numpy().astype(np.float64) for name, p in module.named_parameters()}

    def linear(name, row, *expert):
        return own[f"{name}.weight"][expert] @ row + own[f"{name}.bias"][expert]

    def of_row(row):
        row = linear("mixer", row)
        chances = np.exp(linear("router", row))
        chosen, total = np.argsort(-chances)[:2], 0
        for e in chosen:
            gate, up = (linear(f"experts.{name}_proj", row, e) for name in ("gate", "up"))
            total += chances[e] * linear("experts.down_proj", gate / (1 + np.exp(-gate)) * up, e)
        return total / chances[chosen].sum()

    return np.array([of_row(row) for row in x])


@pytest.fixture
def mixture(device):
    nn.seed(0)
    return Mixture().to(device).eval()


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("rows", [1, 23])
def test_one_recording_serves_every_routing(mixture, device, rows, bits):
    if bits:
        nn.quantize(mixture, bits)
    runs = []
    step = tp.capture(lambda x: (runs.append(1), mixture(x))[1])

    for seed in range(5):
        x = normal(rows, 32, seed=seed)
        y = step(tp.asarray(x, device=device))

        np.testing.assert_allclose(y.numpy(), by_a_loop(mixture, x), atol=2e-6)
    assert len(runs) <= 2


@pytest.mark.parametrize("rows", [1, 23])
def test_a_bad_expert_is_refused_in_a_replay(device, rows):
    layer, x = nn.ExpertLinear(3, 4, 2, False, device), tp.ones((rows, 4), device=device)
    step = tp.capture(lambda experts: layer(x, experts))
    for _ in range(3):
        step(tp.ones((rows, 2), "int32", device)).numpy()

    with pytest.raises(IndexError, match=r"expert_matmul.* 3 "):
        step(tp.full((rows, 2), 3, "int32", device)).numpy()


def test_routing_takes_the_greatest_logits_and_the_first_of_equal_ones():
    logits = tp.log(tp.asarray([[1.0, 4, 1, 2], [1, 1, 1, 1]]))

    whole, part = nn.route(logits, 2), nn.route(logits, 2, normalize=False)

    assert whole.experts.tolist() == part.experts.tolist() == [[1, 3], [0, 1]]
    np.testing.assert_allclose(whole.weights.numpy(), [[2 / 3, 1 / 3], [0.5, 0.5]], 1e-6)
    np.testing.assert_allclose(part.weights.numpy(), [[0.5, 0.25], [0.25, 0.25]], 1e-6)
    # Their probabilities are both 0 in float32.
    assert nn.route(tp.asarray([-300.0, 0, -200]), 2).experts.tolist() == [1, 2]


def test_quantized_stacks_keep_their_shape_through_files_copies_and_moves(tmp_path):
    module, loaded, x = Mixture(), Mixture(), tp.asarray(normal(7, 32))
    nn.quantize(module, 8)
    tp.save(tmp_path / "state.safetensors", module.state_dict())
    loaded.load_state_dict(tp.load(tmp_path / "state.safetensors"))

    floats = [n for n, p in module.named_parameters() if p.ndim > 1 and not p.is_quantized]
    assert [name for name in floats if name.endswith("weight")] == ["router.weight"]
    assert module.state_dict()["experts.up_proj.codes"].shape == (5 * 16, 8)
    for twin in (loaded, pickle.loads(pickle.dumps(module)), copy.deepcopy(module).to("numpy")):
        weight = twin.experts.up_proj.weight
        assert (weight.is_quantized, weight.shape, weight.value.shape) == (True, *[(5, 16, 32)] * 2)
        np.testing.assert_allclose(twin(x.to(weight.device)).numpy(), module(x).numpy(), atol=1e-6)


def test_only_the_nearest_layer_with_an_output_for_each_expert_is_the_router():
    module = nn.Sequential(nn.Linear(32, 5), Mixture())

    nn.quantize(module)

    assert (module[0].weight.is_quantized, module[1].router.weight.is_quantized) == (True, False)


def test_float16_compute_scales_a_row_that_it_cannot_hold():
    layer, experts = nn.ExpertLinear(3, 8, 4), tp.asarray([[0, 2], [1, 0]])
    x = tp.asarray(normal(2, 8) * [[1], [1e6]], "float32")
    exact = layer(x, experts).numpy()

    nn.mixed_precision(layer, "float16")

    error = np.abs(layer(x, experts).numpy() - exact).max((1, 2)) / np.abs(exact).max((1, 2))
    assert ((error > 0) & (error < 2e-3)).all()


def test_muon_takes_each_matrix_of_a_stack_by_itself():
    stack, gradient = nn.ExpertLinear(3, 6, 9, bias=False), normal(3, 9, 6)
    gradient *= np.array([1e25, 0, 1e-3], np.float32)[:, None, None]
    alone = [nn.Linear(6, 9, bias=False) for _ in range(3)]
    for layer, weight, own in zip(alone, stack.weight.value.numpy(), gradient, strict=True):
        layer.load_state_dict({"weight": weight})
        optim.Muon(layer, 0.1).update({"weight": tp.asarray(own)})

    optim.Muon(stack, 0.1).update({"weight": tp.asarray(gradient)})

    wanted = [layer.weight.value.numpy() for layer in alone]
    np.testing.assert_allclose(stack.weight.value.numpy(), wanted, atol=1e-5)


def stack_in(form, count, n, k):
    """A function of x and the experts, on cpu."""
    if form in LAYOUTS:
        rng = np.random.default_rng(0)
        parts = [part.draw(rng).values for part in blocks_cases.matrix(form, count * n, k)]
        codes = Quantized.of_blocks(form, *(tp.asarray(part, device="cpu") for part in parts))
    else:
        weights = normal(count, n, k)
        weights[0, 0, 0] = 1e-37  # with which bfloat16's pairs give up
        weights = tp.asarray(weights, device="cpu")
        if form != "4-bit":
            narrow = tp.cast(weights, form)
            return lambda x, experts: tp.expert_matmul(tp.cast(x, form), narrow, experts, "float32")
        codes = quantized(weights, 4)
    return lambda x, experts: codes.project_by_experts(x, experts, count)


@pytest.mark.parametrize("form", ["float32", "bfloat16", "4-bit", *LAYOUTS])
def test_cpu_fuses_each_format_and_no_bit_depends_on_the_threads(form, threads):
    product = stack_in(form, 3, 531, 256)
    for rows in (1, 5, 40):
        x = tp.asarray(normal(rows, 256), device="cpu")
        experts, results = tp.asarray(np.arange(2 * rows).reshape(-1, 2) % 3, device="cpu"), set()
        for count in (1, 2, 5):
            threads(count)
            results.add(product(x, experts).numpy().tobytes())

        assert len(results) == 1
    assert "by_experts" in str(tp.explain(product, x, experts))


def test_the_body_gathers_few_matrices_at_a_time_and_at_most_doubles_the_rows():
    weights, x = tp.zeros((8, 1024, 1024), device="numpy"), tp.zeros((20, 1024), device="numpy")
    experts = tp.asarray(np.random.default_rng(0).integers(0, 8, (20, 4)), device="numpy")
    calls = []

    with intercept(lambda plan, arguments, run: (calls.append(plan.call), run())[1]):
        tp.expert_matmul(x, weights, experts)

    assert max(c.output.size for c in calls if c.op == "index_select") <= weights.size // 2
    assert 80 * 1024 <= sum(c.output.size for c in calls if c.op == "matmul") <= 160 * 1024
