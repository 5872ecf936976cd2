"""The contracts of the products by experts: a worked example, and flawed kernels to catch."""

import numpy as np
import pytest
from conformance.subjects import ArrayKernel, judge, sound

from tensorproof.conformance.contracts import CONTRACTS

F32 = np.float32
product, backward = sound("expert_matmul"), sound("expert_matmul_backward")
of_codes = sound("quantized_expert_matmul")
PLAIN, BACKWARD = "expert_matmul/float32/by-int64", "expert_matmul_backward/float32/by-int64"


def test_the_references_on_an_example_worked_by_hand():
    weights = np.array([[[1, 2]], [[np.nan, np.nan]], [[10, 100]]], F32)
    x, experts = np.array([[1, 1], [2, 3]], F32), np.array([[2, 0], [0, 0]])
    g = np.array([[[1], [2]], [[3], [4]]], F32)

    y = CONTRACTS["expert_matmul"].reference(x, weights, experts).value
    of_weights = CONTRACTS["expert_matmul_backward"].reference(g, x, experts, 3).value

    assert y.tolist() == [[[110], [3]], [[8], [8]]]
    assert of_weights.tolist() == [[[16, 23]], [[0, 0]], [[1, 1]]]


def masks_the_products_of_all_experts(x, weights, experts, **options):
    each = [product(x, weights, np.full_like(experts, e), **options) for e in range(len(weights))]
    return sum(y * (experts == e)[..., None] for e, y in enumerate(each))


def drops_what_is_past_a_capacity(x, weights, experts, **options):
    flat = experts.ravel()
    rank = np.tril(flat[:, None] == flat, -1).sum(1).reshape(experts.shape)
    capacity = 4 * -(-flat.size // len(weights))
    return product(x, weights, experts, **options) * (rank < capacity)[..., None]


def unsorts_by_the_sorting_order(x, weights, experts, **options):
    y, order = product(x, weights, experts, **options), np.argsort(experts.ravel(), kind="stable")
    return y.reshape(experts.size, -1)[order][order].reshape(y.shape)


def takes_the_stack_for_dense(x, weights, experts, **options):
    return product(x, weights.ravel("K").reshape(weights.shape), experts, **options)


def reads_the_expert_as_signed(x, weights, experts, **options):
    return product(x, weights, experts.view(np.int8).clip(0), **options)


def takes_the_first_experts_scales(x, experts, codes, *per_group, num_experts, **options):
    first = [np.tile(part[: len(part) // num_experts], (num_experts, 1)) for part in per_group]
    return of_codes(x, experts, codes, *first, num_experts=num_experts, **options)


def leaves_an_unused_experts_gradient_unwritten(g, x, experts, count, **options):
    sums = backward(g, x, experts, count, **options).copy()
    sums[np.bincount(experts.ravel(), minlength=count) == 0] = 1e-30
    return sums


def pads_only_the_gradient_with_zeros(g, x, experts, count, **options):
    return backward(g, x, experts, count, **options) + 0 * x.reshape(-1, x.shape[-1])[:1].sum(0)


def adds_rows_in_sixteen_bits(g, x, experts, count):
    sums = np.zeros((count, g.shape[-1], x.shape[-1]), g.dtype)
    np.add.at(sums, experts, g[..., None] * x[..., None, None, :])
    return sums


@pytest.mark.parametrize(
    ("kernel", "cell_id"),
    [
        (masks_the_products_of_all_experts, f"{PLAIN}/special/nan-in-unused-step-nk"),
        (drops_what_is_past_a_capacity, f"{PLAIN}/values/loads-nk"),
        (unsorts_by_the_sorting_order, "expert_matmul/bfloat16/by-int64/values"),
        (takes_the_stack_for_dense, "expert_matmul/float32/by-int8/values"),
        (reads_the_expert_as_signed, "expert_matmul/float32/by-uint8/overflow"),
        (takes_the_first_experts_scales, "quantized_expert_matmul/float16/by-int64/values"),
        (leaves_an_unused_experts_gradient_unwritten, f"{BACKWARD}/values/loads"),
        (pads_only_the_gradient_with_zeros, f"{BACKWARD}/special/odd-x-batch"),
        (adds_rows_in_sixteen_bits, "expert_matmul_backward/float16/by-int64/overflow/ones"),
    ],
)
def test_a_planted_fault_is_caught(kernel, cell_id):
    result = judge(cell_id, ArrayKernel(kernel))

    assert result.status == "wrong"
    assert all("are wrong" in failure.reason for failure in result.failures)


def test_a_kernel_that_clamps_a_bad_expert_is_caught():
    def clamping(x, weights, experts, **options):
        return product(x, weights, experts.clip(0, len(weights) - 1), **options)

    assert judge(f"{PLAIN}/errors", ArrayKernel(clamping)).status != "pass"
    assert judge(f"{PLAIN}/errors", ArrayKernel(product)).status == "pass"
