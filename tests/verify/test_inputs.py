"""The values, layouts and sizes that are tried, and what stays valid among them."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from verify.results import doubled, failure, statuses

from tensorproof.conformance import verify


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


def test_offsets_follow_the_axis_that_they_cut_up():
    def reference(x, starts):
        return torch.stack([x[a:b].sum(0) for a, b in itertools.pairwise(starts.tolist())])

    def kernel(x, starts):
        return x.new_zeros(3, 8).index_add(0, torch.repeat_interleave(starts.diff()), x)

    result = verify(kernel, reference, torch.randn(20, 8), torch.tensor([0, 3, 11, 20]), axes="t _")
    assert (result.ok, statuses(result)["size/t=65"]) == (True, "pass")
