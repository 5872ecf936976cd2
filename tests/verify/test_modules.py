"""Kernels and references that are modules: their parameters and buffers."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from verify.results import failure

from tensorproof.conformance import verify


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


def test_a_sparse_gradient_is_compared():
    assert verify(
        nn.Embedding(8, 4, sparse=True), nn.Embedding(8, 4), torch.arange(8), gradients=True
    ).ok


def test_a_bias_does_not_hide_an_epsilon():
    def block(eps):
        return nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64, eps)).bfloat16()

    assert verify(block(2e-5), block(1e-5), torch.randn(8, 16).bfloat16()).cause == "epsilon"
