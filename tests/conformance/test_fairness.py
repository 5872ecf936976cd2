"""The bounds are fair: PyTorch's float32 kernels, which nobody here tuned, meet them."""

import pytest
from conformance.plain_kernels import attention_with_options
from conformance.subjects import ArrayKernel, judge

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x, weight=None, eps=1e-5):
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


FUNCTIONS = ("exp", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid")
KERNELS = {
    "matmul": torch.matmul,
    "softmax": lambda x, axis: torch.softmax(x, axis),
    "sum": lambda x, axis, keepdims=False: torch.sum(x, axis, keepdims),
    "layer_norm": layer_norm,
    "log_softmax": lambda x, axis: torch.log_softmax(x, axis),
    "mean": lambda x, axis, keepdims=False: torch.mean(x, axis, keepdims),
    "cumsum": lambda x, axis: torch.cumsum(x, axis),
    "rms_norm": rms_norm,
    "attention": attention_with_options,
    "silu": functional.silu,
    "gelu": lambda x, approximate=False: functional.gelu(
        x, approximate="tanh" if approximate else "none"
    ),
    **{name: getattr(torch, name) for name in FUNCTIONS},
}


@pytest.mark.parametrize("op", KERNELS)
def test_pytorch_passes_the_same_values_cases(op):
    def load(value):
        return torch.from_numpy(value) if hasattr(value, "dtype") else value

    def kernel(*args, **options):
        return KERNELS[op](*map(load, args), **{k: load(v) for k, v in options.items()}).numpy()

    result = judge(f"{op}/float32/values", ArrayKernel(kernel))

    assert result.status == "pass", result.failures
