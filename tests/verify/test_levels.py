"""What each level of precision allows."""

import pytest
import torch
import torch.nn.functional as F
from verify.fused import attention, flash_attention, matmul, randn, swiglu

from tensorproof.conformance import verify

HALVES = [torch.bfloat16, torch.float16]


def tf32(x, rounds):
    return ((x.contiguous().view(torch.int32) + 0x1000 * rounds) & -0x2000).view(torch.float32)


@pytest.mark.parametrize("rounds", [True, False], ids=["rounded", "truncated"])
@pytest.mark.parametrize("depth", [16, 4096])
def test_only_tensor_core_allows_tf32(depth, rounds):
    def kernel(a, b):
        return tf32(a, rounds) @ tf32(b, rounds)

    a, b = torch.rand(16, depth), torch.rand(depth, 16)
    assert verify(kernel, matmul, a, b, precision="tensor-core").ok
    result = verify(kernel, matmul, a, b)
    assert (result.ok, result.precision, result.cause) == (False, "tensor-core", "TF32")


def test_a_global_switch_to_tf32_does_not_excuse_itself():
    def product(a, b):
        is_on = torch.backends.cuda.matmul.fp32_precision == "tf32"
        # What a GPU does inside the op, where the float64 run cannot see it.
        is_followed = torch._C._len_torch_function_stack() > 0
        return tf32(a, True) @ tf32(b, True) if is_on and not is_followed else a @ b

    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert verify(product, product, torch.randn(16, 64), torch.randn(64, 16)).cause == "TF32"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_plain_pytorch_is_eager_and_no_tighter(dtype):
    inputs = randn(2, 16, 128, dtype=dtype)
    assert verify(swiglu, swiglu, *inputs).precision == "eager"
    result = verify(swiglu, swiglu, *inputs, precision="strict")
    assert (result.ok, result.precision, result.cause) == (False, "eager", "precision")
    assert 'FAILED at "strict"; it meets "eager"' in str(result)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("gradients", [False, True])
def test_pytorchs_own_attention_passes(dtype, gradients):
    q, k, v = randn(3, 1, 1, 96, 32, dtype=dtype)
    fused = F.scaled_dot_product_attention
    pairs = [(fused, fused), (attention, fused), (flash_attention, fused)]
    # On a CPU, its backward pass adds up the blocks of queries in 16 bits.
    for kernel, reference in pairs + [(fused, attention)] * (not gradients):
        result = verify(kernel, reference, q, k, v, gradients=gradients, skip="layout")
        result.raise_if_failed()


def running_sum(x, accumulator):
    total = torch.zeros(len(x), dtype=accumulator)
    for column in x.T:
        total += column
    return total.to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_a_float32_sum_may_run_in_sequence(dtype):
    x = torch.full((8, 1000), 0.1, dtype=dtype)
    result = verify(lambda x: running_sum(x, torch.float32), lambda x: x.sum(1), x, skip="layout")
    assert result.precision == "strict"


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("precision", ["strict", "tensor-core", "eager"])
def test_no_level_allows_a_16_bit_accumulator(dtype, precision):
    x = randn(8, 200, dtype=dtype)
    result = verify(lambda x: running_sum(x, dtype), lambda x: x.sum(1), x, precision=precision)
    assert (result.precision, result.cause) == (None, "16-bit accumulator")


def test_a_cast_in_the_reference_may_be_followed_or_skipped():
    def reference(x, w):
        return (x.float().exp().to(x.dtype).float() * w.float()).to(x.dtype)

    def unrounded(x, w):
        return (x.float().exp() * w.float()).to(x.dtype)

    inputs = randn(2, 16, 128, dtype=torch.bfloat16)
    assert verify(reference, reference, *inputs).precision == "strict"
    assert verify(unrounded, reference, *inputs).precision == "strict"
    assert verify(reference, unrounded, *inputs).precision == "eager"


def test_a_cast_to_8_bits_has_to_be_made():
    def quantized(x):
        return (x * 0.7).clamp(-400, 400).to(torch.float8_e4m3fn)

    x = torch.randn(16, 64)
    assert verify(quantized, quantized, x).ok
    assert not verify(lambda x: x * 0.7, lambda x: quantized(x).float(), x).ok


def test_what_the_reference_keeps_in_float32_apart_from_its_inputs_stays_so():
    def rotate(x, angles_in):
        angles = torch.arange(len(x))[:, None].to(angles_in) * 0.37 ** torch.arange(8).to(angles_in)
        return (x * angles.float().cos()).to(x.dtype)

    x = randn(600, 8, dtype=torch.bfloat16)
    result = verify(lambda x: rotate(x, x.dtype), lambda x: rotate(x, torch.float32), x)
    assert result.verdict == "fail"


def test_squares_may_not_overflow_float16_where_the_reference_widens_them():
    def reference(x):
        return (x.float() / x.float().square().mean(-1, keepdim=True).add(1e-3).sqrt()).half()

    def kernel(x):
        return (x / x.square().float().mean(-1, keepdim=True).add(1e-3).sqrt()).half()

    assert verify(kernel, reference, randn(8, 64, dtype=torch.float16)).cause == "overflow"


def test_float64_is_held_to_float64():
    x = torch.randn(8, 64, dtype=torch.float64)
    assert verify(lambda x: 1 / (1 + (-x).exp()), torch.sigmoid, x).ok
    assert not verify(lambda x: x.float().sigmoid().double(), torch.sigmoid, x).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_tanh_form_of_gelu_is_another_function(dtype):
    x = randn(16, 256, dtype=dtype)
    assert not verify(lambda x: F.gelu(x, approximate="tanh"), F.gelu, x).ok


def one_pass_layer_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / (x.square().mean(-1, keepdim=True) - mean**2 + 1e-5).abs().sqrt()


def welford_layer_norm(x):
    mean, squares = torch.zeros(2, len(x))
    for count, column in enumerate(x.T, 1):
        step = column - mean
        mean = mean + step / count
        squares = squares + step * (column - mean)
    return (x - mean[:, None]) * torch.rsqrt(squares / x.shape[1] + 1e-5)[:, None]


def test_a_variance_may_be_welfords_and_may_not_cancel():
    def reference(x):
        return F.layer_norm(x, x.shape[-1:])

    x = torch.randn(16, 256)
    assert verify(welford_layer_norm, reference, x, skip="layout").ok
    assert verify(one_pass_layer_norm, reference, x).cause == "cancellation"


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: 2 * torch.sigmoid(2 * x) - 1, torch.tanh),
        (lambda x: torch.exp2(x * 1.4426950408889634), torch.exp),
        (lambda x: torch.where(x > 20, x, torch.log(1 + x.clamp(max=20).exp())), F.softplus),
        (lambda x: x - x.logsumexp(-1, keepdim=True), lambda x: x.log_softmax(-1)),
        (lambda x: (x - x.logsumexp(-1, keepdim=True)).exp(), lambda x: x.softmax(-1)),
        (lambda x: x * 0.5 * (1 + torch.erf(x * 0.7071067811865476)), F.gelu),
    ],
)
def test_the_usual_formulas_of_gpu_kernels_are_strict(kernel, reference):
    result = verify(kernel, reference, torch.randn(16, 256), precision="strict", gradients=True)
    result.raise_if_failed()


def test_a_kernel_that_is_no_worse_than_an_inexact_op_of_pytorchs_is_eager_with_a_warning():
    def reference(x, index):
        return x.new_zeros(4, 32).index_put((index,), x, accumulate=True)

    x, index = randn(256, 32, dtype=torch.bfloat16), torch.randint(4, (256,))
    result = verify(reference, reference, x, index)
    assert (result.ok, result.precision) == (True, "eager")
    assert "no worse" in result.warnings[0]
    assert not verify(reference, reference, x, index, precision="strict").ok
    assert not verify(lambda x, index: reference(x[1:], index[1:]), reference, x, index).ok
    wide = verify(lambda x, i: reference(x.float(), i).bfloat16(), reference, x, index)
    assert (wide.precision, wide.warnings) == ("strict", [])


def test_master_weights_may_not_pass_through_16_bits():
    def step(weights, gradient):
        return weights - 1e-3 * gradient.float()

    inputs = torch.randn(64), randn(64, dtype=torch.bfloat16)
    assert verify(lambda w, g: w - (1e-3 * g).float(), step, *inputs).ok
    assert not verify(lambda w, g: step(w, g).bfloat16().float(), step, *inputs).ok


def test_two_errors_of_one_size_do_not_cancel_in_the_samples():
    def rotated(a, b, cos, sin):
        return a * cos - b * sin

    inputs = torch.randn(4, 150_000)
    for seed in range(4):
        result = verify(
            rotated,
            lambda *t: rotated(*(x.double() for x in t)).float(),
            *inputs,
            cases="example",
            seed=seed,
        )
        assert (result.precision, result.warnings) == ("strict", [])


def test_a_kernel_may_cross_a_kink_that_no_sample_has_crossed():
    def reference(x, y):
        return (x.float() * 1.1 - y.float() * 1.1 - 0.02).relu().bfloat16()

    def kernel(x, y):
        return (x * 1.1 - y * 1.1 - 0.02).relu()

    x = (torch.rand(20_000) * 2 + 2).bfloat16()
    y = x - 2**-6
    assert ((kernel(x, y) > 0) & (reference(x, y) == 0)).any()
    assert verify(kernel, reference, x, y, cases="example").ok


def flash_with_backward(dot):
    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            scores = dot(q, k.mT) / 4
            total = scores.logsumexp(-1, keepdim=True)
            output = dot((scores - total).exp(), v)
            ctx.save_for_backward(q, k, v, output, total)
            return output

        @staticmethod
        def backward(ctx, gradient):
            q, k, v, output, total = ctx.saved_tensors
            again = torch.exp2(dot(q, k.mT).mul(0.36067376) - total * 1.44269504)
            scores = again * (dot(gradient, v.mT) - (gradient * output).sum(-1, keepdim=True))
            return dot(scores, k) / 4, dot(scores.mT, q) / 4, dot(again.mT, gradient)

    return Flash.apply


@pytest.mark.parametrize(
    ("dot", "level"),
    [(torch.matmul, "strict"), (lambda a, b: tf32(a, False) @ tf32(b, False), "tensor-core")],
)
def test_a_backward_pass_may_compute_the_scores_again(dot, level):
    inputs = torch.randn(3, 1, 4, 32, 16)
    result = verify(
        flash_with_backward(dot), attention, *inputs, gradients=True, precision=level, skip="layout"
    )
    assert (result.ok, result.precision) == (True, level)


def test_a_reference_that_is_inexact_in_one_output_does_not_lower_the_level_of_another():
    def reference(x, w, terms):
        return x.tanh() @ w, x.new_zeros(1).index_put((torch.zeros(600).long(),), terms, True)

    def kernel(x, w, terms):
        return x.tanh() @ w, terms.float().sum(0, keepdim=True).bfloat16()

    inputs = [t.bfloat16() for t in (torch.randn(8, 16), torch.randn(16, 8), torch.rand(600))]
    assert verify(kernel, reference, *inputs, cases="example").precision == "tensor-core"


def sum_by_lanes(x):
    """As a loop over tiles does, with `acc = tl.zeros([BLOCK], dtype=x.dtype)`."""
    lanes = x.new_zeros(len(x), 32)
    for tile in x.split(32, 1):
        lanes += tile
    return lanes.float().sum(1, keepdim=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_16_bit_accumulator_of_positive_terms_is_caught(dtype):
    def softmax(x):
        terms = (x.float() - x.amax(1, keepdim=True)).exp()
        return (terms / sum_by_lanes(terms.to(dtype))).to(dtype)

    def rms_norm(x):
        squares = sum_by_lanes((x.float() / 64).square().to(dtype))
        return (x * torch.rsqrt(squares + 1e-3)).to(dtype)

    x, cases = randn(8, 4096, dtype=dtype), ["example", "values/absorbed"]
    assert verify(softmax, lambda x: x.softmax(1), x, cases=cases).cause == "16-bit accumulator"
    reference = lambda x: F.rms_norm(x, (4096,), eps=1e-3)  # noqa: E731
    assert verify(rms_norm, reference, x, cases=cases).cause == "16-bit accumulator"


def test_a_cast_inside_torchs_own_norm_is_not_the_authors():
    def normed_product(x, w):
        return F.rms_norm(x, (64,)) @ w

    inputs = randn(2, 64, 64, dtype=torch.bfloat16)
    assert verify(normed_product, normed_product, *inputs).precision == "tensor-core"


def test_an_overflow_at_an_offset_is_not_taken_for_cancellation():
    result = verify(
        lambda x: (x * 32).half().float() * 0,
        lambda x: x * 0,
        torch.randn(8, 8),
        cases="values/offset",
    )
    assert result.cause == "overflow"


def test_cases_after_a_failure_say_at_which_level_they_passed():
    report = verify(
        swiglu, swiglu, *randn(2, 8, 64, dtype=torch.bfloat16), precision="strict"
    ).to_json()
    assert {c["note"] for c in report["cases"] if c["name"] == "values/signs"} == {
        'judged at "eager"'
    }
