"""Faults that are not a matter of rounding, and the inputs that show them."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tensorproof.conformance import verify


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubled(x):
    return x * 2


def failure(result):
    assert result.verdict == "fail", result
    return result.to_json()["failure"]


def statuses(result):
    return {case["name"]: case["status"] for case in result.to_json()["cases"]}


def test_changing_an_input_fails_unless_it_is_named_or_the_reference_does_so():
    x = torch.randn(8, 8)
    kept = x.clone()
    assert verify(lambda x: x.mul_(2), doubled, x).cause == "mutation"
    assert verify(lambda x: x.mul_(2), doubled, x, mutates="x", gradients=True).ok
    assert verify(lambda x: x.add_(x), lambda x: x.mul_(2), x).ok
    assert "x after the call" in failure(verify(doubled, lambda x: x.mul_(2), x))["reason"]
    assert torch.equal(x, kept)


def test_a_kernel_may_fill_an_argument_and_return_nothing():
    def reference(x, out):
        out.copy_(x.exp())

    def kernel(x, out):
        torch.exp(x, out=out)

    assert verify(kernel, reference, torch.randn(8, 8), torch.zeros(8, 8)).ok


@pytest.mark.parametrize("key", [lambda x: x.shape, lambda x: x.data_ptr(), id])
def test_keeping_an_earlier_answer_fails(key):
    kept = {}

    def kernel(x):
        return kept.setdefault(key(x), (x, x * 2))[1]

    assert verify(kernel, doubled, torch.randn(8, 8)).cause == "stale result"


def upper_only(x):
    out = torch.empty_like(x)
    for row in range(len(x)):
        out[row, row:] = x[row, row:]
    return out


custom_upper_only = torch.library.custom_op(
    "verify_tests::upper_only", upper_only, mutates_args=(), schema="(Tensor x) -> Tensor"
)


@pytest.mark.parametrize("kernel", [upper_only, custom_upper_only], ids=["function", "custom op"])
def test_leaving_output_unwritten_fails_even_where_zeros_are_right(kernel):
    assert verify(kernel, torch.triu, torch.randn(8, 8)).cause == "unwritten"


def whole_tiles(x):
    return x.as_strided((-(-len(x) // 16) * 16,), (1,))


def test_a_write_past_the_end_fails():
    def kernel(x):
        out = torch.empty_like(x)
        whole_tiles(out).copy_(whole_tiles(x) * 2)
        return out

    assert verify(kernel, doubled, torch.randn(64), skip="layout").ok
    result = verify(kernel, doubled, torch.randn(64), axes="n", skip="layout")
    assert (result.cause, failure(result)["check"]) == ("last tile", "overrun")


def test_a_read_past_the_end_fails():
    result = verify(lambda x: whole_tiles(x).sum(), torch.sum, torch.randn(70))
    assert (result.cause, failure(result)["explanation"]) == (
        "last tile",
        "it reads past the end of an input",
    )


def test_differing_between_runs_fails_unless_allowed():
    turns = itertools.count()

    def kernel(x):
        return x.roll(next(turns), 1).cumsum(1)[:, -1]

    x = torch.randn(64, 64)
    assert (
        verify(lambda x: x.roll(next(turns), 1).sum(1), lambda x: x.sum(1), x).cause
        == "nondeterminism"
    )
    assert verify(
        lambda x: x.roll(next(turns), 1).sum(1), lambda x: x.sum(1), x, deterministic=False
    ).ok


def test_a_refused_layout_is_told_from_a_misread_one():
    def refusing(x):
        assert x.is_contiguous(), "contiguous only"
        return x * 2

    def misreading(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    x = torch.randn(8, 8)
    result = verify(refusing, doubled, x)
    assert (result.ok, statuses(result)["layout/transposed/x"]) == (True, "refused")
    assert "contiguous only" in str(result)
    assert verify(misreading, doubled, x).cause == "stride"
    assert verify(misreading, doubled, x.T).cause == "stride"
    assert failure(verify(refusing, doubled, x.T))["check"] == "exception"


def test_a_refused_size_is_told_from_an_accident():
    def refusing(x):
        assert len(x) % 16 == 0
        return x * 2

    x = torch.randn(64)
    assert statuses(verify(refusing, doubled, x, axes="n"))["size/n=17"] == "refused"
    tiled = lambda x: (x.reshape(-1, 16) * 2).flatten()  # noqa: E731
    assert verify(tiled, doubled, x, axes="n").cause == "last tile"
    assert verify(tiled, doubled, x, axes="n", sizes={"n": [16, 48]}).ok


def test_sizes_go_past_the_example():
    def kernel(x):
        return x[:, :1024].sum(1)

    result = verify(kernel, lambda x: x.sum(1), torch.randn(4, 512), axes={"x": "... n"})
    assert (failure(result)["case"], result.cause) == ("size/n=1025", "last tile")


def test_the_last_term_of_a_long_sum_counts():
    def reference(x):
        return x.abs().mean()

    x = torch.randn(64, 2048).bfloat16()
    assert verify(lambda x: x[:, :-1].abs().mean(), reference, x).cause == "last tile"


def test_padding_that_is_counted_is_not_taken_for_rounding():
    def kernel(x):
        centered = F.pad(x.float(), (0, -x.shape[1] % 64)) - x.float().mean(1, True)
        variance = centered.square().sum(1, True) / x.shape[1]
        return (centered * torch.rsqrt(variance + 1e-5))[:, : x.shape[1]].to(x.dtype)

    x = torch.randn(6, 100).half()
    assert verify(kernel, lambda x: F.layer_norm(x, x.shape[1:]), x).cause == "last tile"


def test_integers_and_masks_stay_valid():
    def kernel(logits, targets, keep, bias):
        assert ((targets >= 0) & (targets < logits.shape[1]) | (targets == -100)).all()
        assert set(keep.unique().tolist()) <= {0, 1}
        assert set(bias.unique().tolist()) <= {0, -1e9}
        return reference(logits, targets, keep, bias)

    def reference(logits, targets, keep, bias):
        return F.cross_entropy(logits + bias, targets, reduction="none") * keep

    targets = torch.tensor([99, -100, 5, 0, 64, 98])
    bias = torch.zeros(100).index_fill(0, torch.tensor([7]), -1e9)
    inputs = torch.randn(6, 100), targets, (targets != 5).float(), bias
    result = verify(kernel, reference, *inputs, axes="rows classes, rows, rows, classes")
    assert set(statuses(result).values()) == {"pass"}


def test_a_fixed_input_keeps_what_the_kernel_assumes_of_it():
    def kernel(x, table):
        return x * table[:4].repeat(2)

    inputs = torch.randn(8, 8), torch.randn(4).repeat(2)
    assert not verify(kernel, lambda x, table: x * table, *inputs).ok
    assert verify(kernel, lambda x, table: x * table, *inputs, fixed="table").ok


def test_a_warning_when_zeros_would_pass():
    def reference(x):
        return (x - 30).relu()

    result = verify(reference, reference, torch.rand(8, 8))
    assert result.warnings == ["on the example inputs, output cannot be told from zeros"]
    assert not verify(torch.zeros_like, reference, torch.rand(8, 8)).ok
    centered = verify(
        lambda x: 0 * x[:, 0], lambda x: (x - x.mean(1, True)).sum(1), torch.rand(8, 8)
    )
    assert "on no input" in centered.warnings[-1]


def test_it_reports_whether_rows_depend_on_their_batch():
    def by_size(x, w):
        return (x * w).sum(1) if len(x) > 1 else (x * w).view(1, 16, 16).sum(1).sum(1)

    def reference(x, w):
        return (x * w).sum(1)

    x, w = torch.randn(256, 256), torch.randn(256)
    quick = {"cases": ["example", "batch"]}
    assert verify(
        lambda x, w: reference(x.double(), w).float(), reference, x, w, **quick
    ).batch_invariant
    result = verify(by_size, reference, x, w, **quick)
    assert (result.ok, result.batch_invariant) == (True, False)
    assert verify(*[lambda x: x.softmax(0)] * 2, x, **quick).batch_invariant is None


def test_several_outputs_and_keyword_arguments_count():
    def reference(pair, *, bias, scale):
        return {"sum": pair[0] + pair[1] * scale, "rest": (bias.exp(), None, len(bias))}

    def kernel(pair, *, bias, scale):
        return {"rest": (bias.abs().exp(), None, len(bias)), "sum": pair[0] + pair[1] * scale}

    arguments = {"kwargs": {"bias": torch.rand(4), "scale": 0.3}}
    assert verify(reference, reference, list(torch.randn(2, 8)), **arguments).ok
    assert (
        "output['rest'][0]"
        in failure(verify(kernel, reference, list(torch.randn(2, 8)), **arguments))["reason"]
    )


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda x: x[:1] * 2, "has the shape (1, 8)"),
        (lambda x: (x * 2).float(), "is float32, and the reference's bfloat16"),
        (lambda x: (x * 2, x), "returns 2 tensors"),
        (lambda x: None, "returns 0 tensors"),
        (lambda x: "done", "is a str"),
        (lambda x: x.nope, "raises AttributeError"),
    ],
)
def test_a_result_of_another_form_fails(kernel, reason):
    assert reason in failure(verify(kernel, doubled, torch.randn(8, 8).bfloat16()))["reason"]


def test_a_reference_may_stay_in_float32():
    result = verify(doubled, lambda x: x.float() * 2, torch.randn(8, 8).bfloat16(), gradients=True)
    assert (result.ok, result.warnings) == (
        True,
        ["output is bfloat16, and the reference's float32"],
    )


def squared_with(backward):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Square.apply


@pytest.mark.parametrize(
    ("backward", "cause"),
    [
        (lambda g, x: g * x, "scale"),
        (lambda g, x: -2 * g * x, "sign"),
        (lambda g, x: 2 * x, "backward pass"),
        (lambda g, x: g.mul_(2 * x), "mutation"),
        (lambda g, x: 2 * x * g.as_strided(g.shape, (8, 1)), "stride"),
    ],
)
def test_a_wrong_backward_pass_fails(backward, cause):
    kernel, x = squared_with(backward), torch.randn(8, 8)
    assert verify(kernel, torch.square, x).ok
    assert verify(kernel, torch.square, x, gradients=True).cause == cause


def test_an_output_without_a_gradient_fails_unless_none_is_to_come_in():
    def kernel(x):
        return x * 2, x.sum().detach()

    x, reference = torch.randn(8), lambda x: (x * 2, x.sum())
    assert (
        "output[1] has no gradient"
        in failure(verify(kernel, reference, x, gradients=True))["reason"]
    )
    assert verify(kernel, reference, x, gradients=True, grad_outputs=[torch.ones(8), None]).ok


class Norm(nn.Module):
    def __init__(self, use=lambda weight: weight):
        super().__init__()
        self.gamma, self.beta, self.use = (
            nn.Parameter(torch.ones(16)),
            nn.Parameter(torch.zeros(16)),
            use,
        )

    def forward(self, x):
        return F.layer_norm(x, (16,), self.use(self.gamma), self.beta)


def test_parameters_are_paired_varied_and_differentiated():
    reference, x = nn.LayerNorm(16), torch.randn(8, 16)
    assert verify(Norm(), reference, x, gradients=True).ok
    assert verify(Norm(torch.ones_like), reference, x).cause == "parameters"
    detached = verify(Norm(torch.Tensor.detach), reference, x, gradients=True)
    assert "gradient of weight" in failure(detached)["reason"]
    assert reference.weight.grad is None
    assert torch.equal(reference.weight, torch.ones(16))


def test_a_kernel_module_is_lent_the_references_parameters():
    kernel, reference = nn.Linear(8, 8), nn.Linear(8, 8)
    own = kernel.weight.clone()
    assert verify(kernel, reference, torch.randn(4, 8), gradients=True).ok
    assert torch.equal(kernel.weight, own)


def test_parameters_are_not_varied_under_a_kernel_that_has_packed_them():
    class Packed(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "packed"):
                self.packed = self.weight.detach().T.contiguous()
            return x @ self.packed + self.bias

    reference, kernel = nn.Linear(8, 8), Packed(8, 8)
    kernel.load_state_dict(copy.deepcopy(reference.state_dict()))
    result = verify(kernel, reference, torch.randn(4, 8))
    assert result.ok
    assert "no parameter is varied" in result.warnings[0]


def test_a_function_that_uses_the_references_parameters_has_their_gradients_judged():
    reference, x = nn.Linear(8, 8), torch.randn(4, 8)
    assert verify(
        lambda x: x @ reference.weight.T + reference.bias, reference, x, gradients=True
    ).ok

    def kernel(x):
        return x @ reference.weight.T + 2 * reference.bias - reference.bias.detach()

    assert "gradient of bias" in failure(verify(kernel, reference, x, gradients=True))["reason"]


def test_a_compiled_kernel_runs_compiled():
    def backend(graph, inputs):
        return lambda *args: [result + 1 for result in graph(*args)]

    assert not verify(
        torch.compile(doubled, backend=backend), doubled, torch.randn(8), cases="example"
    ).ok
    assert verify(
        doubled, torch.compile(doubled, backend="eager"), torch.randn(8), cases="example"
    ).ok


@pytest.mark.parametrize("takes_fewer", [True, False])
def test_a_costly_example_has_its_values_varied_on_fewer_rows_if_the_kernel_takes_them(
    takes_fewer, monkeypatch
):
    monkeypatch.setattr("tensorproof.conformance.verification.verify.schedule._CHEAP", 1 << 11)

    def kernel(x, y):
        rows = len(x) if takes_fewer else 256
        return x.as_strided((rows, 64), x.stride()).clamp(max=10) + y

    result = verify(kernel, torch.add, *torch.randn(2, 256, 64))
    assert failure(result)["case"] == "values/outliers"
    assert failure(result)["inputs"][0].startswith(
        f"arg0: float32[{32 if takes_fewer else 256}, 64]"
    )


def test_a_write_through_data_counts():
    def step(weights, gradient):
        weights.data.add_(gradient, alpha=-0.1)
        return gradient.norm()

    assert verify(step, step, *torch.randn(2, 8)).ok
    assert not verify(lambda weights, gradient: gradient.norm(), step, *torch.randn(2, 8)).ok


def test_running_means_count_if_the_kernel_keeps_them():
    x = torch.randn(8, 4)
    wrong = verify(nn.BatchNorm1d(4, momentum=0.9), nn.BatchNorm1d(4), x)
    assert "running_mean after the call" in failure(wrong)["reason"]
    without = verify(nn.BatchNorm1d(4, track_running_stats=False), nn.BatchNorm1d(4), x)
    assert without.ok
    assert "running_mean after the call" in without.warnings[0]


def test_a_buffer_that_is_rebound_is_set_back():
    class Centered(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean

    kernel, reference = Centered(), Centered()
    assert verify(kernel, reference, torch.randn(8, 4)).ok
    assert not kernel.mean.any()
    assert not reference.mean.any()


def test_a_kernel_keeps_nothing_of_the_parameters_that_it_was_lent():
    class Packing(nn.Linear):
        packed = None

        def forward(self, x):
            self.packed = self.packed or [self.weight.detach().T.contiguous()]
            return x @ self.packed[0] + self.bias

    kernel, x = Packing(8, 8), torch.randn(4, 8)
    pending = F.linear(x.clone().requires_grad_(), kernel.weight).sum()
    assert verify(kernel, nn.Linear(8, 8), x).ok
    assert kernel.packed is None
    pending.backward()


def test_parameters_vary_under_the_callers_autocast():
    class Uncached(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight * 1, self.bias * 1)

    with torch.autocast("cpu", torch.bfloat16):
        assert verify(Uncached(8, 8), nn.Linear(8, 8), torch.randn(8, 8)).ok


def test_a_second_call_may_not_overwrite_what_the_first_returned_or_saved():
    kept = {}

    def reusing(x):
        return kept.setdefault(x.shape, torch.zeros(x.shape)).copy_(x * 2)

    def saving(x):
        kept["x"] = x.detach()
        return squared_with(lambda gradient, _: 2 * gradient * kept["x"])(x)

    x = torch.randn(8, 8)
    assert verify(reusing, doubled, x).cause == "shared buffer"
    assert verify(reusing, doubled, x, skip="interleave").ok
    assert verify(saving, torch.square, x, gradients=True).cause == "shared buffer"


def test_a_wrong_row_in_a_batch_of_one_is_a_warning():
    result = verify(lambda x: x * 2 * (len(x) > 1), doubled, torch.randn(8, 8))
    assert (result.batch_invariant, result.warnings[0][:15]) == (None, "on a batch of 1")


def test_an_example_may_overlap_itself():
    assert verify(doubled, doubled, torch.randn(32).unfold(0, 8, 4)).ok


def test_a_permutation_stays_one_at_other_sizes():
    def reference(x, order):
        return torch.zeros_like(x).index_put((order,), x)

    result = verify(
        lambda x, order: x[order.argsort()],
        reference,
        torch.randn(32),
        torch.randperm(32),
        axes="n, n",
    )
    assert set(statuses(result).values()) == {"pass"}


def test_a_mask_does_not_come_to_hide_a_whole_row():
    def kernel(x, keep):
        return x.masked_fill(~keep, -torch.inf).softmax(-1)

    keep = torch.ones(4, 32, dtype=torch.bool).index_fill(1, torch.arange(8), False)
    result = verify(
        kernel, lambda *a: kernel(*a).nan_to_num(), torch.randn(4, 32), keep, axes="_ n, _ n"
    )
    assert (result.ok, statuses(result)["size/n=3"]) == (True, "set-aside")


def test_a_buffer_may_be_resized():
    assert verify(
        lambda x: torch.mul(x, 2, out=torch.empty(1).resize_(x.shape)), doubled, torch.randn(8, 8)
    ).ok


@pytest.mark.parametrize("error", [NameError("strides"), torch.AcceleratorError("illegal access")])
def test_an_accident_on_a_layout_is_no_refusal(error):
    def kernel(x):
        if not x.is_contiguous():
            raise error
        return x * 2

    assert failure(verify(kernel, doubled, torch.randn(8, 8)))["case"] == "layout/transposed/x"


def test_a_parameter_among_the_inputs_leaves_the_others_their_gradients():
    inputs = torch.randn(4, 8), nn.Parameter(torch.randn(8))
    assert not verify(lambda x, w: x.detach() * w, torch.mul, *inputs, gradients=True).ok


def test_a_sparse_gradient_is_compared():
    assert verify(
        nn.Embedding(8, 4, sparse=True), nn.Embedding(8, 4), torch.arange(8), gradients=True
    ).ok


def test_reshaping_an_input_in_place_fails():
    result = verify(lambda x: (x * 2, x.t_())[0], doubled, torch.randn(4, 8))
    assert "the strides of `x`" in failure(result)["reason"]


def test_offsets_follow_the_axis_that_they_cut_up():
    def reference(x, starts):
        return torch.stack([x[a:b].sum(0) for a, b in itertools.pairwise(starts.tolist())])

    def kernel(x, starts):
        return x.new_zeros(3, 8).index_add(0, torch.repeat_interleave(starts.diff()), x)

    result = verify(kernel, reference, torch.randn(20, 8), torch.tensor([0, 3, 11, 20]), axes="t _")
    assert (result.ok, statuses(result)["size/t=65"]) == (True, "pass")


def test_a_compiled_kernel_stays_compiled_past_the_limit_of_recompilations():
    def backend(graph, inputs):
        return lambda *args: [result + (result.shape[-1] == 65) for result in graph(*args)]

    kernel = torch.compile(lambda x: x * 2, backend=backend, dynamic=False)
    result = verify(kernel, doubled, torch.randn(8, 32), axes="m n")
    assert failure(result)["case"] == "size/n=65"
    assert kernel(torch.zeros(5, 65)).all()
