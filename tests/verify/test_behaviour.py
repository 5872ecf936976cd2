"""Faults that are not a matter of rounding."""

import itertools

import pytest
import torch
from torch import nn
from verify.results import doubled, failure

from tensorproof.conformance import verify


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


def test_a_compiled_kernel_runs_compiled():
    def backend(graph, inputs):
        return lambda *args: [result + 1 for result in graph(*args)]

    assert not verify(
        torch.compile(doubled, backend=backend), doubled, torch.randn(8), cases="example"
    ).ok
    assert verify(
        doubled, torch.compile(doubled, backend="eager"), torch.randn(8), cases="example"
    ).ok


def test_a_write_through_data_counts():
    def step(weights, gradient):
        weights.data.add_(gradient, alpha=-0.1)
        return gradient.norm()

    assert verify(step, step, *torch.randn(2, 8)).ok
    assert not verify(lambda weights, gradient: gradient.norm(), step, *torch.randn(2, 8)).ok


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


def test_a_parameter_among_the_inputs_leaves_the_others_their_gradients():
    inputs = torch.randn(4, 8), nn.Parameter(torch.randn(8))
    assert not verify(lambda x, w: x.detach() * w, torch.mul, *inputs, gradients=True).ok


def test_reshaping_an_input_in_place_fails():
    result = verify(lambda x: (x * 2, x.t_())[0], doubled, torch.randn(4, 8))
    assert "the strides of `x`" in failure(result)["reason"]


def test_a_compiled_kernel_stays_compiled_past_the_limit_of_recompilations():
    def backend(graph, inputs):
        return lambda *args: [result + (result.shape[-1] == 65) for result in graph(*args)]

    kernel = torch.compile(lambda x: x * 2, backend=backend, dynamic=False)
    result = verify(kernel, doubled, torch.randn(8, 32), axes="m n")
    assert failure(result)["case"] == "size/n=65"
    assert kernel(torch.zeros(5, 65)).all()
